"""WEKA's traces (kv-cache-tester, AgentX): an object a conversation, with block ids and nested sub-agents."""

from collections.abc import Iterator
from dataclasses import dataclass

from replay.compile.conversation import Note, Skip
from replay.compile.sources.blocks import block_ids
from replay.compile.sources.call import Boundary, Call, Found
from replay.compile.sources.logs.fields import name, objects, span_ns
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import MOST_DEPTH, TOO_DEEP, BadRow, SourceRecord, first, shown, tokens

_ROUNDING_NS = 10**9  # many files give starts and pauses in whole seconds


class Weka(LogReader):
    name = "weka"
    keys = "requests block_size hash_id_scope models tool_tokens system_tokens"
    has_clock = False

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return "requests" in record and bool(record.keys() & {"block_size", "hash_id_scope", "models"})

    def read(self, record: SourceRecord) -> Iterator[Found]:
        if (scope := name(record, "hash_id_scope")) not in ("local", "global", None):
            raise BadRow(f"has {shown(scope)} as its hash_id_scope, which is neither local nor global")
        session = _Session(self.options.block_tokens or tokens(record, "block_size") or 64, scope != "global")
        if not (calls := session.calls(record, ("main",), 0)):
            raise Skip("without requests")
        if not scope:
            yield Note("Conversations with no hash_id_scope, whose ids are taken as their own: {}.")
        yield Note(
            "Sub-agents whose `t` is read as their end, which fits their parent's calls: {}.", session.read_as_ends
        )
        yield from calls
        yield Boundary()


@dataclass
class _Session:
    block_tokens: int
    local_blocks: bool
    read_as_ends: int = 0

    def calls(self, agent: SourceRecord, path: tuple[str, ...], origin_ns: int) -> list[Call]:
        """Those of an agent, and then those of its sub-agents. Its entries' times count from `origin_ns`."""
        if len(path) > MOST_DEPTH:
            raise BadRow(TOO_DEEP)
        own: list[Call] = []
        spawned: list[tuple[int, SourceRecord]] = []  # each after so many of its parent's calls
        for entry in objects(agent.get("requests"), "requests"):
            if entry.get("type") == "subagent":
                spawned.append((len(own), entry))
                continue
            call = self._call(entry, agent, path, origin_ns)
            follows_at_once = bool(own) and not (spawned and spawned[-1][0] == len(own))
            if follows_at_once and (think_ns := span_ns(entry, "think_time", "s")) is not None:
                _end_near(own[-1], call.start_ns - think_ns)
            own.append(call)
        _share_opening(own, agent)

        gaps = [(own[at - 1].until_ns if at else origin_ns, own[at] if at < len(own) else None) for at, _ in spawned]
        starts = self._starts([entry for _, entry in spawned], gaps, origin_ns)
        inner: list[Call] = []
        for number, ((_, entry), (_, awaiting), start_ns) in enumerate(zip(spawned, gaps, starts, strict=True)):
            first_ns = min((_t(each) for each in objects(entry.get("requests"), "requests")), default=0)
            counts_from_session = first_ns > start_ns / 2
            calls = self.calls(entry, (*path, str(number)), 0 if counts_from_session else start_ns)
            for call in calls:
                if awaiting and call.start_ns < awaiting.start_ns < call.until_ns:
                    _end_near(call, awaiting.start_ns)
            inner += calls
        return own + inner

    def _call(self, entry: SourceRecord, agent: SourceRecord, path: tuple[str, ...], origin_ns: int) -> Call:
        if (input_tokens := tokens(entry, "in input_tokens")) is None:
            raise BadRow(f"has a request with no `in`: {shown(entry)}")
        start_ns, took_ns = origin_ns + _t(entry), span_ns(entry, "api_time", "s")
        return Call(
            start_ns=start_ns,
            end_ns=None if took_ns is None else start_ns + took_ns,
            tag=name(entry, "model"),
            session="/".join(path),
            parent="/".join(path[:-1]) or None,
            agent=name(agent, "agent_id subagent_type") or "agent",
            background=agent.get("status") == "async_launched",
            blocks=block_ids(entry.get("hash_ids"), input_tokens, self.block_tokens, all_named=False),
            block_tokens=self.block_tokens,
            local_blocks=self.local_blocks,
            input_tokens=input_tokens,
            output_tokens=tokens(entry, "out output_tokens"),
        )

    def _starts(self, entries: list[SourceRecord], gaps: list[tuple[int, Call | None]], origin_ns: int) -> list[int]:
        """A completed sub-agent's `t` should be its start, but is its end in kv-cache-tester's own files.

        The reading that puts more sub-agents between their parent's calls is the file's.
        """
        lengths = [span_ns(entry, "duration_ms", "ms") or 0 for entry in entries]
        as_starts = [origin_ns + _t(entry) for entry in entries]
        as_ends = [time - length for time, length in zip(as_starts, lengths, strict=True)]

        def fitting(starts: list[int]) -> int:
            """How many of their starts and ends lie within their gaps."""
            fits = []
            for start, length, (opens, then) in zip(starts, lengths, gaps, strict=True):
                fits.append(start >= opens - _ROUNDING_NS)
                fits.append(not then or start + length <= then.start_ns + _ROUNDING_NS)
            return fits.count(True)

        if min(as_ends, default=0) < 0 or fitting(as_starts) > fitting(as_ends):
            return as_starts
        self.read_as_ends += sum(map(bool, lengths))
        return as_ends


def _t(entry: SourceRecord) -> int:
    if (time_ns := span_ns(entry, "t", "s")) is None:
        raise BadRow(f"has a request with no `t`: {shown(entry)}")
    return time_ns


def _end_near(call: Call, end_ns: int) -> None:
    """Moves a call's end to where the next call says that it was, unless more than rounding parts the two."""
    if end_ns > call.start_ns and abs(end_ns - (call.end_ns or end_ns)) <= _ROUNDING_NS:
        call.end_ns = end_ns


def _share_opening(calls: list[Call], agent: SourceRecord) -> None:
    """Tools and system prompt open every conversation, which ids that are local to one cannot show."""
    opening = (tokens(agent, "tool_tokens") or 0) + (tokens(agent, "system_tokens") or 0)
    if opener := next((call for call in calls if call.input_tokens > opening), None):
        opener.opening = (str(first(agent, "subagent_type") or bool(opener.parent)), opening)
