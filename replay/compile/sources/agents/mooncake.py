"""Mooncake's rows of lengths with links between them: AIPerf's sessions, and both forms of Dynamo's graphs.

These files state what each row waits for, and for how long.
"""

import graphlib
import heapq
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from replay.compile.conversation import Conversation, Skip
from replay.compile.sources.agents.conversations import Groups, conversations
from replay.compile.sources.agents.fields import block_ids, first, name, objects, span_ns, tokens
from replay.compile.sources.agents.logged import LoggedCall, Wait
from replay.compile.sources.logs import read_log
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow, as_json, column, is_number, name_in, nested, shown, time_ns
from replay.errors import InputError, setting

_GRAPH_KEYS = {"wait_for", "dependencies", "not_before_ms"}
_OF_OTHER_FORMATS = re.compile(
    r"(messages|text_input|payload|turns|prompt|chat_id|time|ts|timestamp_.s)$|arriv|start_time"
)
_DIALECT = {"timestamp", "input_length", "output_length", "hash_ids", "session_id", "extra"}
_HEADER_VERSION = 2
_ACCUMULATED = (
    "Later turns whose length is taken as new input, on top of the history: {}. "
    f"If each is a whole prompt, pass {column('session', 'session_id')}."
)


class _Edge(NamedTuple):
    request: str | None
    delay_ns: int
    on_dispatch: bool = False


class _Row(NamedTuple):
    place: str
    call: LoggedCall
    hash_ids: object  # as the file has them
    time_ns: int | None
    delay_ns: int | None
    edges: list[_Edge] | None  # None: the row is not of a graph
    play: str | None
    is_floor: bool  # whether its time holds even when it waits for others


def recognises(record: Record) -> bool:
    keys = record.keys()
    is_of_graph = bool(keys & _GRAPH_KEYS and keys & {"input_length", "input_tokens"})
    has_delay = bool(keys & {"delay", "delay_ms"}) and not any(map(_OF_OTHER_FORMATS.match, keys))
    # Any log may have these names too, and with columns of its own it is read as one.
    has_no_others = keys <= _DIALECT and is_number(record.get("timestamp", 0))
    is_of_session = keys >= {"input_length", "session_id"} and (has_delay or has_no_others)
    return _is_header(record) or is_of_graph or is_of_session


def read(files: Iterator[File], reading: Reading) -> Iterator[Conversation]:
    rows = list(_rows(files, reading))
    timed = any(row.time_ns is not None for row in rows)
    if any(row.edges is not None for row in rows):
        return conversations(_graph(rows, reading), reading, timed=timed)
    if _is_plain(rows, reading):
        return _plain(rows, reading)
    return conversations(_sessions(rows, reading), reading, timed=timed)


def _is_header(record: Record) -> bool:
    return record.keys() >= {"version", "block_size", "hash_id_scope"} and "requests" not in record


def _rows(files: Iterator[File], reading: Reading) -> Iterator[_Row]:
    for file in files:
        block_tokens = 512
        for place, record in file.records:
            with reading.at(place):
                if not _is_header(record):
                    yield _row(place, record, reading.traffic.block_tokens or block_tokens, reading)
                elif (tokens(record, "version") or 0) > _HEADER_VERSION:
                    raise InputError(f"has version {record['version']}, which is newer than we read. Upgrade replay.")
                else:
                    block_tokens = tokens(record, "block_size") or 0


def _row(place: str, record: Record, block_tokens: int, reading: Reading) -> _Row:
    traffic = reading.traffic
    if (input_tokens := tokens(record, "input_length input_tokens")) is None:
        raise BadRow("has no input_length")
    if not input_tokens:
        raise Skip("calls with an empty prompt")
    if (output_tokens := tokens(record, "output_length output_tokens")) is None and not traffic.supplies_lengths:
        raise BadRow(f"has no output_length ({setting('default_output_tokens', 'DIST')} supplies one)")
    if not isinstance(extra := nested(record.get("extra"), "extra") or {}, dict):
        raise BadRow(f"has {shown(extra)} as its extra, which is not an object")
    time = first(record, "not_before_ms timestamp created_time")
    call = LoggedCall(
        id=name(record, "request_id"),
        start_ns=0,
        model=name(record, "tag type model"),
        thread=name(record, "session_id"),
        blocks=block_ids(record.get("hash_ids"), input_tokens, block_tokens),
        block_tokens=block_tokens,
        input_tokens=input_tokens,
        extra=as_json(extra),
        output_tokens=output_tokens,
    )
    delay_ns = span_ns(record, "delay delay_ms", "ms")
    edges = _edges(record, (delay_ns or 0) + (span_ns(record, "tool_wait_ms", "ms") or 0))
    at_ns = None if time is None else time_ns(time, traffic.time_unit or "ms", traffic.date_order)
    return _Row(
        place, call, record.get("hash_ids"), at_ns, delay_ns, edges, name(record, "play_id"), "not_before_ms" in record
    )


def _edges(record: Record, delay_ns: int) -> list[_Edge] | None:
    if not record.keys() & _GRAPH_KEYS:
        return None
    if not isinstance(awaited := nested(record.get("wait_for"), "wait_for") or [], list):
        raise BadRow(f"has {shown(awaited)} as its wait_for, which is not a list")
    return [_Edge(name_in(each), delay_ns) for each in awaited] + [
        _Edge(name(each, "request_id"), span_ns(each, "delay_ms", "ms") or 0, each.get("trigger") == "dispatch")
        for each in objects(record.get("dependencies"), "dependencies")
    ]


def _is_plain(rows: Sequence[_Row], reading: Reading) -> bool:
    """Whether it is a log like any other, of whole prompts, that only says whose they are."""
    timed = {row.time_ns is not None for row in rows}
    if len(timed) > 1 or any(row.delay_ns is not None or row.call.extra for row in rows):
        return False
    latest: dict[str | None, LoggedCall] = {}
    shares_blocks, only_grows = False, True
    for call in (row.call for row in rows if row.call.thread):
        if before := latest.get(call.thread):
            shares_blocks |= _is_whole(call, before)
            only_grows &= call.input_tokens >= before.input_tokens + (before.output_tokens or 0)
        latest[call.thread] = call
    return shares_blocks or only_grows or reading.traffic.time_unit is not None


def _plain(rows: Sequence[_Row], reading: Reading) -> Iterator[Conversation]:
    reading.tally.say(
        "Each row's length is taken as its whole prompt. With a `delay` it would add to its session's history."
    )
    for row in rows:
        call, reading.block_tokens = row.call, row.call.block_tokens
        with reading.at(row.place):
            lengths = {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
            stated = {role: length for role, length in lengths.items() if length is not None}
            conversation = read_log(stated | {"blocks": row.hash_ids, "session": call.thread}, reading)
            conversation.time_ns, conversation.turns[0].tag = row.time_ns, call.model
            yield conversation


def _sessions(rows: Sequence[_Row], reading: Reading) -> Iterator[LoggedCall]:
    """Each row follows the one before in its session. Its length is of the new input, unless its ids show otherwise."""
    latest: dict[str | None, tuple[LoggedCall, LoggedCall]] = {}  # as the file has it, and as it is replayed
    origin_ns = min((row.time_ns for row in rows if row.time_ns is not None), default=0)
    for row in rows:
        call = msgspec.structs.replace(row.call, id=None)
        at_ns = origin_ns if row.time_ns is None else row.time_ns
        if call.thread is None or call.thread not in latest:
            call.start_ns, call.wait = at_ns, Wait([], row.delay_ns or 0)
        else:
            stated, before = latest[call.thread]
            call.start_ns = before.start_ns
            call.wait = Wait([before], row.delay_ns or 0, max(0, at_ns - before.start_ns))
            if not _is_whole(call, stated):
                reading.tally.remarks[_ACCUMULATED] += 1
                call.input_tokens += before.input_tokens + (before.output_tokens or 0)
                call.blocks, call.resends_history = (), True
        latest[call.thread] = (row.call, call)
        yield call


def _is_whole(call: LoggedCall, before: LoggedCall) -> bool:
    return bool(call.blocks) and call.blocks[:1] == before.blocks[:1]


def _graph(rows: Sequence[_Row], reading: Reading) -> Iterator[LoggedCall]:
    """A conversation is a play, or the sessions that wait for one another. The one that begins it is the main agent."""
    groups, by_id = Groups(), {row.call.id: row.call for row in rows}
    ordered = list(_in_order(rows))
    for row in ordered:
        session = row.call.thread and (row.play, row.call.thread)
        for other in (row.play, session, *(by_id[edge.request] for edge in row.edges or ())):
            groups.join(row.call, other or row.call)
    row_of = {row.call: row for row in ordered}
    for number, calls in enumerate(groups.among(row_of)):
        each = [row_of[call] for call in calls]
        start_ns, main = each[0].time_ns or 0, each[0].call.thread
        for row in each:
            call = row.call
            call.start_ns, call.wait = start_ns, _wait(row, by_id, start_ns, reading)
            call.agent, call.thread = call.thread, f"{number}/{call.thread or main}"
            call.parent = None if call.agent in (main, None) else f"{number}/{main}"
            yield call


def _wait(row: _Row, by_id: dict[str | None, LoggedCall], start_ns: int, reading: Reading) -> Wait:
    offset_ns = max(0, (row.time_ns or 0) - start_ns)
    if not row.edges:
        return Wait([], offset_ns)
    # An edge that fires when a call is sent becomes a longer wait for what that call waited for.
    waits = []
    for edge in row.edges:
        cause = by_id[edge.request]
        awaited = cause.wait if edge.on_dispatch and cause.wait else Wait([cause])
        waits.append(Wait(awaited.after, awaited.think_ns + edge.delay_ns, awaited.floor_ns))
    delays = {wait.think_ns for wait in waits}
    reading.tally.remarks["Rows whose dependencies differ in delay, which wait the longest after the last: {}."] += (
        len(delays) > 1
    )
    floor_ns = max(offset_ns * row.is_floor, *(wait.floor_ns for wait in waits))
    return Wait(list(dict.fromkeys(call for wait in waits for call in wait.after)), max(delays), floor_ns)


def _in_order(rows: Sequence[_Row]) -> Iterator[_Row]:
    """By time, and each after all that it waits for."""
    index_of: dict[str | None, int] = {}
    for index, row in enumerate(rows):
        if row.call.id and index_of.setdefault(row.call.id, index) != index:
            raise InputError(f"{row.place} has the request_id {shown(row.call.id)} a second time. Give each its own.")
    sorter = graphlib.TopologicalSorter[int]()
    for index, row in enumerate(rows):
        if unknown := [edge.request for edge in row.edges or () if edge.request not in index_of]:
            raise InputError(f"{row.place} waits for {shown(unknown[0])}, which no row is. Add it, or remove the wait.")
        sorter.add(index, *(index_of[edge.request] for edge in row.edges or ()))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InputError(f"{rows[error.args[1][0]].place} waits for itself, by way of others. Remove a wait.") from None
    ready: list[tuple[int, int]] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, (rows[index].time_ns or 0, index))
        _, index = heapq.heappop(ready)
        sorter.done(index)
        yield rows[index]
