"""Claude Code's session logs: a line a block of a message. Prompts are generated to its counts."""

from collections.abc import Iterator
from typing import NamedTuple

from replay.compile.conversation import Note, Skip
from replay.compile.sources.call import Call, Found
from replay.compile.sources.dialects import Translation, read_usage
from replay.compile.sources.logs.fields import name
from replay.compile.sources.logs.reader import LogReader, Options, take_usage
from replay.compile.sources.values import SourceRecord, first

_ABSENT = (
    "Sub-agents whose calls are in other files, and count as a pause here: {}. "
    "To have them, name the folder that holds the session's file and its `subagents` folder."
)


class _Line(NamedTuple):
    time_ns: int
    session: str | None
    uuid: str | None
    follows: str | None  # the line before it
    is_sub_agent: bool
    agent: str | None
    is_message: bool
    reply: Call | None  # what the line says of the call that it is a block of
    request: str | None  # the id of that call's `api-request` line


class ClaudeCode(LogReader):
    name = "claude-code"
    keys = "type uuid parentUuid sessionId isSidechain agentId timestamp message requestId toolUseResult"

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._lines: list[_Line] = []  # of the file that is being read
        self._calls: dict[str | None, Call] = {}  # by the id of the reply
        self._sent_ns: dict[str | None, int] = {}  # by the id of the request
        self._chain_of: dict[str | None, str | None] = {}  # a sub-agent's lines, to the first of them
        self._fed_ns: dict[str, int] = {}  # the time of each session's latest message
        self._launched: set[str | None] = set()
        self._in_background: set[str | None] = set()

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return record.get("type") in ("user", "assistant") and record.keys() >= {"uuid", "sessionId", "message"}

    def read(self, record: SourceRecord) -> Iterator[Found]:
        kind, is_sub_agent = record.get("type"), str(record.get("isSidechain")).lower() == "true"
        is_message = kind in ("user", "assistant")
        if not (is_message or (record.get("timestamp") and (is_sub_agent or kind == "api-request"))):
            return  # bookkeeping, of which each version has new kinds
        time_ns, reply = self.instant_ns(record.get("timestamp"), "ms"), None
        if kind == "api-request":
            self._sent_ns[name(record, "id")] = time_ns
        elif kind == "user":
            self._note_sub_agent(record.get("toolUseResult"))
        elif record.get("isApiErrorMessage") or first(record, "message.model") == "<synthetic>":
            yield Skip("messages that no model wrote, such as errors")
        elif kind == "assistant":
            reply = Call(id=name(record, "message.id requestId uuid"), tag=name(record, "message.model"))
            take_usage(reply, read_usage(first(record, "message.usage")))
            reply.reply = self.reply_in([{"content": first(record, "message.content")}])
        line = _Line(
            time_ns,
            session=name(record, "sessionId"),
            uuid=name(record, "uuid"),
            follows=name(record, "parentUuid logicalParentUuid"),
            is_sub_agent=is_sub_agent,
            agent=name(record, "agentId"),
            is_message=is_message,
            reply=reply,
            request=name(record, "requestRef"),
        )
        self._lines.append(line)

    def end_file(self) -> list[Found]:
        for line in sorted(self._lines, key=lambda line: line.time_ns):
            self._follow(line)
        self._lines.clear()
        return []

    def end(self) -> Iterator[Found]:
        for call in self._calls.values():
            call.background = call.agent in self._in_background
            yield call
        yield Note(_ABSENT, len(self._launched - {call.agent for call in self._calls.values()}))

    def _follow(self, line: _Line) -> None:
        if line.is_sub_agent:
            self._chain_of[line.uuid] = line.agent or self._chain_of.get(line.follows, line.uuid)
        if not line.is_message:
            return
        session = f"{line.session}/{self._chain_of[line.uuid]}" if line.is_sub_agent else f"{line.session}"
        fed_ns = self._fed_ns.get(session, line.time_ns)
        self._fed_ns[session] = max(fed_ns, line.time_ns)
        if not (block := line.reply):
            return
        call = self._calls.setdefault(block.id, block)
        if call is block:
            sent_ns = self._sent_ns.get(line.request, fed_ns) if line.request else fed_ns
            call.start_ns, call.session, call.resends_history = min(sent_ns, line.time_ns), session, True
            if line.is_sub_agent:
                call.parent, call.agent = line.session, line.agent or "agent"
        # Each line of a reply repeats its usage, the early ones with too little output. A resumed log repeats lines.
        call.input_tokens = max(call.input_tokens, block.input_tokens)
        call.cached_tokens = max(call.cached_tokens or 0, block.cached_tokens or 0)
        call.output_tokens = max(call.output_tokens or 0, block.output_tokens or 0)
        call.reply = [*call.reply, *(part for part in block.reply if part not in call.reply)]
        if call.session == session:
            call.end_ns = max(call.until_ns, line.time_ns)

    def _note_sub_agent(self, result: object) -> None:
        if isinstance(result, dict) and (agent := name(result, "agentId")):
            self._launched.add(agent)
            if result.get("status") == "async_launched":
                self._in_background.add(agent)
