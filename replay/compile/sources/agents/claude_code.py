"""Claude Code's session logs: a line a block of a message, without the system prompt or the tools."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from replay.compile.conversation import Skip
from replay.compile.sources.agents.fields import first, in_time_order, name, tokens
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record

_PROMPT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def recognises(record: Record) -> bool:
    return record.get("type") in ("user", "assistant") and record.keys() >= {"uuid", "sessionId", "message"}


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    log = _Log()
    for file in files:
        for time_ns, place, line in in_time_order(file, "ms", reading):
            with reading.at(place):
                log.take(line, time_ns)
    for call in log.calls.values():
        call.background = call.agent in log.in_background
        yield call
    absent = log.launched - {call.agent for call in log.calls.values()}
    reading.tally.remarks[
        "Sub-agents whose calls are in other files, and count as a pause here: {}. "
        "To have them, name the folder that holds the session's file and its `subagents` folder."
    ] = len(absent)


@dataclass
class _Log:
    calls: dict[str | None, LoggedCall] = field(default_factory=dict)  # by the id of the reply
    chain_of: dict[str | None, str | None] = field(default_factory=dict)  # a sub-agent's lines, to the first of them
    fed_ns: dict[str, int] = field(default_factory=dict)  # the time of each thread's latest message
    launched: set[str | None] = field(default_factory=set)
    in_background: set[str | None] = field(default_factory=set)

    def take(self, line: Record, time_ns: int) -> None:
        session, uuid, agent = name(line, "sessionId"), name(line, "uuid"), name(line, "agentId")
        is_sub_agent = str(line.get("isSidechain")).lower() == "true"
        if is_sub_agent:
            self.chain_of[uuid] = agent or self.chain_of.get(name(line, "parentUuid logicalParentUuid"), uuid)
        if line.get("type") not in ("user", "assistant"):
            return
        thread = f"{session}/{self.chain_of[uuid]}" if is_sub_agent else f"{session}"
        fed_ns = self.fed_ns.get(thread, time_ns)
        self.fed_ns[thread] = max(fed_ns, time_ns)
        if line["type"] == "user":
            self._note_sub_agent(line)
            return
        if line.get("isApiErrorMessage") or first(line, "message.model") == "<synthetic>":
            raise Skip("messages that no model wrote, such as errors")
        opened = LoggedCall(
            start_ns=min(fed_ns, time_ns),
            model=name(line, "message.model"),
            thread=thread,
            parent=session if is_sub_agent else None,
            agent=agent or "agent",
            resends_history=True,
        )
        # Each line of a reply repeats its usage, the early ones with too little output. A resumed log repeats lines.
        call, usage = (
            self.calls.setdefault(name(line, "message.id requestId uuid"), opened),
            first(line, "message.usage"),
        )
        call.input_tokens = max(call.input_tokens, sum(tokens(usage, key) or 0 for key in _PROMPT_COUNTS))
        call.cached_tokens = max(call.cached_tokens or 0, tokens(usage, "cache_read_input_tokens") or 0)
        call.output_tokens = max(call.output_tokens or 0, tokens(usage, "output_tokens") or 0)
        if call.thread == thread:
            call.end_ns = max(call.until_ns, time_ns)

    def _note_sub_agent(self, line: Record) -> None:
        result = line.get("toolUseResult")
        if isinstance(result, dict) and (agent := name(result, "agentId")):
            self.launched.add(agent)
            if result.get("status") == "async_launched":
                self.in_background.add(agent)
