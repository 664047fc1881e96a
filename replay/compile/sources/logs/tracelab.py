"""TraceLab's rounds of coding agents: counts and times as JSON Lines, or counts and waits as CSV."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from replay.compile.conversation import Skip
from replay.compile.sources.call import Call, Found, Wait
from replay.compile.sources.dialects import Translation
from replay.compile.sources.gathered import Gathered
from replay.compile.sources.logs.fields import name, objects, span_ns
from replay.compile.sources.logs.reader import LogReader, Options
from replay.compile.sources.values import BadRow, SourceRecord, count, first, tokens

_INPUT_EVENTS = ("user_message", "tool_result")
_SPAWNING_TOOLS = ("Task", "Agent")


class _Window(NamedTuple):
    """The time for which a session, or a tool call of one, lasted."""

    start_ns: int
    end_ns: int
    session: str


class TraceLabTable(LogReader):
    name = "tracelab-csv"
    keys = "session_id id arrival_time arrival_time_ms round_idx prefix_len input_len output_len tool_wait_after_ms"

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._sessions = Gathered[tuple[Call, int]]()  # with the wait after each
        self._rounds: set[tuple[str, int]] = set()  # of the file that is being read

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return record.keys() >= {"prefix_len", "input_len", "output_len", "round_idx"}

    def read(self, record: SourceRecord) -> list[Found]:
        session, index = _session(record), count(record.get("round_idx"), "round_idx")
        if (session, index) in self._rounds:
            raise BadRow(f"has round {index} of session {session} a second time")
        prefix = count(record.get("prefix_len"), "prefix_len")
        start_ns = span_ns(record, "arrival_time arrival_time_ms", self.options.time_unit or "ms")
        call = Call(
            place=self.place,
            start_ns=start_ns or 0,
            is_timed=start_ns is not None,
            input_tokens=prefix + count(record.get("input_len"), "input_len"),
            cached_tokens=prefix,
            output_tokens=count(record.get("output_len"), "output_len"),
        )
        if not call.input_tokens:
            raise Skip("calls with an empty prompt")
        self._sessions.add(session, index, (call, span_ns(record, "tool_wait_after_ms", "ms") or 0))
        self._rounds.add((session, index))
        return []

    def end_file(self) -> list[Found]:
        self._sessions.end_file()
        self._rounds.clear()
        return []

    def end(self) -> Iterator[Found]:
        for number, rounds in enumerate(self._sessions):
            opener, think_ns = rounds[0][0], 0
            for turn, (call, wait_after_ns) in enumerate(rounds):
                call.start_ns, call.is_timed = opener.start_ns, opener.is_timed  # the time is the session's
                call.session, call.turn, call.wait = str(number), turn, Wait(think_ns=think_ns)
                think_ns = wait_after_ns
                yield call


class TraceLabRounds(LogReader):
    name = "tracelab"
    keys = "session_id round_id model prefix_tokens newly_append_tokens output_tokens timing_events tools"

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._sessions: dict[str, list[Call]] = defaultdict(list)
        self._owners: dict[str, tuple[str | None, ...]] = {}
        self._spawns: list[_Window] = []

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return record.keys() >= {"session_id", "prefix_tokens", "newly_append_tokens"}

    def read(self, record: SourceRecord) -> list[Found]:
        session, call = _session(record), self._call(record)
        for tool in objects(record.get("tools"), "tools"):
            times = [first(tool, "emitted_at"), first(tool, "result_at")]
            if tool.get("tool_name") in _SPAWNING_TOOLS and all(times):
                start_ns, end_ns = (self.instant_ns(time, "s") for time in times)
                self._spawns.append(_Window(start_ns, end_ns, session))
        self._owners[session] = tuple(name(record, key) for key in ("provider", "user", "project"))
        self._sessions[session].append(call)
        return []

    def end(self) -> Iterator[Found]:
        """A sub-agent is a session of its own. It belongs to the shortest spawning tool call that holds it."""
        lives: dict[tuple[str | None, ...], list[_Window]] = defaultdict(list)  # by owner
        for session, calls in sorted(self._sessions.items(), key=lambda item: item[1][0].start_ns):
            end_ns = max(call.until_ns for call in calls)
            lives[self._owners[session]].append(_Window(calls[0].start_ns, end_ns, session))
        parents: dict[str, str] = {}
        for spawn in sorted(self._spawns, key=lambda spawn: spawn.start_ns - spawn.end_ns):
            own = lives[self._owners.get(spawn.session, ())]
            low, high = (bisect.bisect_left(own, time, key=lambda life: life.start_ns) for time in spawn[:2])
            for life in own[low:high]:
                if life.end_ns <= spawn.end_ns and life.session != spawn.session:
                    parents[life.session] = spawn.session
        for session, calls in self._sessions.items():
            for call in calls:
                call.parent = parents.get(session)
                yield call

    def _call(self, record: SourceRecord) -> Call:
        inputs: list[int] = []
        outputs: list[int] = []
        for event in objects(record.get("timing_events"), "timing_events"):
            if (time := first(event, "timestamp")) is not None:
                (inputs if event.get("event_type") in _INPUT_EVENTS else outputs).append(self.instant_ns(time, "s"))
        if not (inputs or outputs):
            raise Skip("calls with no times")
        answered_ns = min(outputs or [max(inputs)])
        prefix = tokens(record, "prefix_tokens") or 0
        round_id = name(record, "round_id")
        return Call(
            id=round_id and f"{_session(record)}/{round_id}",
            start_ns=max((time for time in inputs if time <= answered_ns), default=answered_ns),
            end_ns=max(outputs, default=None),
            tag=name(record, "model"),
            session=_session(record),
            input_tokens=tokens(record, "input_tokens_total") or prefix + (tokens(record, "newly_append_tokens") or 0),
            cached_tokens=prefix,
            resends_history=True,
            output_tokens=tokens(record, "output_tokens"),
        )


def _session(record: SourceRecord) -> str:
    if (session := name(record, "session_id id")) is None:
        raise BadRow("has no session_id")
    if session.lower() in ("total", "totals", "sum"):
        raise BadRow("is a row of totals")
    return session
