"""TraceLab's rounds of coding agents: counts and times as JSON Lines, or counts and waits as CSV."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from replay.compile.conversation import Skip
from replay.compile.sources.agents.fields import first, instant_ns, name, objects, records_in, span_ns, tokens
from replay.compile.sources.agents.logged import LoggedCall, Wait
from replay.compile.sources.gathered import Gathered
from replay.compile.sources.guesses import snake
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow, count

_INPUT_EVENTS = ("user_message", "tool_result")
_SPAWNING_TOOLS = ("Task", "Agent")


class _Window(NamedTuple):
    """The time for which a session, or a tool call of one, lasted."""

    start_ns: int
    end_ns: int
    thread: str


def recognises_table(record: Record) -> bool:
    return _respelled(record).keys() >= {"prefix_len", "input_len", "output_len", "round_idx"}


def recognises_rounds(record: Record) -> bool:
    return record.keys() >= {"session_id", "prefix_tokens", "newly_append_tokens"}


def table_calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    sessions = Gathered[tuple[LoggedCall, int]]()  # with the wait after each
    for file in files:
        rounds: set[tuple[str, int]] = set()
        for place, record in file.records:
            with reading.at(place):
                row = _respelled(record)
                session, index = _session(row), count(row.get("round_idx"), "round_idx")
                if (session, index) in rounds:
                    raise BadRow(f"has round {index} of session {session} a second time")
                prefix = count(row.get("prefix_len"), "prefix_len")
                call = LoggedCall(
                    start_ns=span_ns(row, "arrival_time arrival_time_ms", reading.traffic.time_unit or "ms") or 0,
                    input_tokens=prefix + count(row.get("input_len"), "input_len"),
                    cached_tokens=prefix,
                    output_tokens=count(row.get("output_len"), "output_len"),
                )
                if not call.input_tokens:
                    raise Skip("calls with an empty prompt")
                sessions.add(session, index, (call, span_ns(row, "tool_wait_after_ms", "ms") or 0))
                rounds.add((session, index))
        sessions.end_file()
    for number, calls in enumerate(sessions):
        wait = Wait([])
        for call, wait_after_ns in calls:
            call.start_ns = wait.after[0].start_ns if wait.after else call.start_ns
            call.thread, call.wait, wait = str(number), wait, Wait([call], wait_after_ns)
            yield call


def round_calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    sessions: dict[str, list[LoggedCall]] = defaultdict(list)
    owners: dict[str, tuple[str | None, ...]] = {}
    spawns: list[_Window] = []
    for place, row in records_in(files):
        with reading.at(place):
            session, call = _session(row), _round(row, reading)
            for tool in objects(row.get("tools"), "tools"):
                times = [first(tool, "emitted_at"), first(tool, "result_at")]
                if tool.get("tool_name") in _SPAWNING_TOOLS and all(times):
                    start_ns, end_ns = (instant_ns(time, "s", reading) for time in times)
                    spawns.append(_Window(start_ns, end_ns, session))
            sessions[session].append(call)
            owners[session] = tuple(name(row, key) for key in ("provider", "user", "project"))
    # A sub-agent is a session of its own. It belongs to the shortest spawning tool call of its owner that holds it.
    lives: dict[tuple[str | None, ...], list[_Window]] = defaultdict(list)
    for session, calls in sorted(sessions.items(), key=lambda item: item[1][0].start_ns):
        lives[owners[session]].append(_Window(calls[0].start_ns, max(call.until_ns for call in calls), session))
    parents: dict[str, str] = {}
    for spawn in sorted(spawns, key=lambda spawn: spawn.start_ns - spawn.end_ns):
        own = lives[owners[spawn.thread]]
        low, high = (bisect.bisect_left(own, time, key=lambda life: life.start_ns) for time in spawn[:2])
        parents |= {
            life.thread: spawn.thread
            for life in own[low:high]
            if life.end_ns <= spawn.end_ns and life.thread != spawn.thread
        }
    for session, calls in sessions.items():
        for call in calls:
            call.parent = parents.get(session)
            yield call


def _respelled(record: Record) -> Record:
    """With a spreadsheet's `Prefix Len` as `prefix_len`."""
    return {snake(key): value for key, value in record.items()}


def _session(row: Record) -> str:
    if (session := name(row, "session_id id")) is None:
        raise BadRow("has no session_id")
    if session.lower() in ("total", "totals", "sum"):
        raise BadRow("is a row of totals")
    return session


def _round(row: Record, reading: Reading) -> LoggedCall:
    inputs: list[int] = []
    outputs: list[int] = []
    for event in objects(row.get("timing_events"), "timing_events"):
        if (time := first(event, "timestamp")) is not None:
            (inputs if event.get("event_type") in _INPUT_EVENTS else outputs).append(instant_ns(time, "s", reading))
    if not (inputs or outputs):
        raise Skip("calls with no times")
    answered_ns = min(outputs or [max(inputs)])
    prefix = tokens(row, "prefix_tokens") or 0
    return LoggedCall(
        id=(round_id := name(row, "round_id")) and f"{_session(row)}/{round_id}",
        start_ns=max((time for time in inputs if time <= answered_ns), default=answered_ns),
        end_ns=max(outputs, default=None),
        model=name(row, "model"),
        thread=_session(row),
        input_tokens=tokens(row, "input_tokens_total") or prefix + (tokens(row, "newly_append_tokens") or 0),
        cached_tokens=prefix,
        resends_history=True,
        output_tokens=tokens(row, "output_tokens"),
    )
