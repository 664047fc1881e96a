"""Mooncake's rows of lengths with links between them: AIPerf's sessions, and both forms of Dynamo's graphs.

In a session, a later row's length is its whole prompt for some writers, and only what it adds for others, AIPerf among
them. The lengths themselves never decide which. The file says `whole` by repeating the block ids of the row before, and
`added` by having AIPerf's `delay`. If it says neither, or both, the user must.
"""

import re
from collections.abc import Iterator, Sequence

from replay.compile.conversation import Note, Skip
from replay.compile.sources.advice import Cure, Refusal
from replay.compile.sources.blocks import UNSHARED, block_ids, message_of_length
from replay.compile.sources.call import Call, Edge, Found, Wait
from replay.compile.sources.dialects import Translation, sendable
from replay.compile.sources.logs.fields import name, objects, span_ns
from replay.compile.sources.logs.reader import LogReader, Options
from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    as_json,
    first,
    is_number,
    name_in,
    nested,
    shown,
    time_ns,
    tokens,
)
from replay.errors import InputError, setting

_GRAPH_KEYS = {"wait_for", "dependencies", "not_before_ms"}
_OF_OTHER_FORMATS = re.compile(
    r"(messages|text_input|payload|turns|prompt|chat_id|time|ts|timestamp_.s)$|arriv|start_time"
)
_DIALECT = {"timestamp", "input_length", "output_length", "hash_ids", "session_id", "extra"}
_HEADER_VERSION = 2  # the newest of Dynamo's that is known here
_USUAL_BLOCK_TOKENS = 512  # that of Mooncake's own traces, for a file with no header
_ADDED = (
    "Later turns whose length is taken as new input, on top of the history: {}. "
    f"If each is a whole prompt, pass {setting('lengths', 'whole')}."
)
_WHOLE = "Each row's length is taken as its whole prompt."


class Mooncake(LogReader):
    name = "mooncake"
    keys = " ".join([*_DIALECT, *_GRAPH_KEYS, "delay delay_ms request_id play_id tool_wait_ms"])

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._calls: list[Call] = []
        self._ids: set[str] = set()
        self._block_tokens = _USUAL_BLOCK_TOKENS
        self._is_graph = self._has_delays = False

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        keys = record.keys()
        is_of_graph = bool(keys & _GRAPH_KEYS and keys & {"input_length", "input_tokens"})
        has_delay = bool(keys & {"delay", "delay_ms"}) and not any(map(_OF_OTHER_FORMATS.match, keys))
        # Any log may have these names too, and with columns of its own it is read as one.
        has_no_others = keys <= _DIALECT and is_number(record.get("timestamp", 0))
        is_of_session = keys >= {"input_length", "session_id"} and (has_delay or has_no_others)
        return _is_header(record) or is_of_graph or is_of_session

    def read(self, record: SourceRecord) -> list[Found]:
        if not _is_header(record):
            self._calls.append(self._call(record))
        elif (tokens(record, "version") or 0) > _HEADER_VERSION:
            raise InputError(f"has version {record['version']}, which is newer than we read. Upgrade replay.")
        else:
            self._block_tokens = tokens(record, "block_size") or 0
        return []

    def end_file(self) -> list[Found]:
        self._block_tokens = _USUAL_BLOCK_TOKENS
        return []

    def end(self) -> Iterator[Found]:
        if self._is_graph:  # whose rows are whole prompts
            for call in self._calls:
                if call.wait and call.wait.edges is None:
                    call.wait = Wait([])
            yield from self._calls
            return
        pairs = _consecutive(self._calls)
        adds = bool(pairs) and (self.options.lengths or self._stated_lengths(pairs)) == "added"
        if adds:
            yield Note(_ADDED, len(pairs))
        elif pairs:
            yield Note(_WHOLE if any(call.blocks for call in self._calls) else f"{_WHOLE} {UNSHARED}")
        for call in self._calls:
            call.messages = [message_of_length(call.input_tokens, call.blocks, call.block_tokens)]
            call.id, call.blocks, call.is_exact, call.adds = None, (), True, adds
            yield call

    def _call(self, record: SourceRecord) -> Call:
        if (input_tokens := tokens(record, "input_length input_tokens")) is None:
            raise BadRow("has no input_length")
        if not input_tokens:
            raise Skip("calls with an empty prompt")
        if not isinstance(extra := nested(record.get("extra"), "extra") or {}, dict):
            raise BadRow(f"has {shown(extra)} as its extra, which is not an object")
        time, delay_ns = first(record, "not_before_ms timestamp created_time"), span_ns(record, "delay delay_ms", "ms")
        edges = _edges(record, (delay_ns or 0) + (span_ns(record, "tool_wait_ms", "ms") or 0))
        block_tokens = self.options.block_tokens or self._block_tokens
        call = Call(
            place=self.place,
            id=name(record, "request_id"),
            start_ns=0 if time is None else time_ns(time, self.options.time_unit or "ms", self.options.date_order),
            is_timed=time is not None,
            wait=Wait(None, delay_ns or 0) if edges is None else Wait(edges, is_floor="not_before_ms" in record),
            session=name(record, "session_id"),
            scope=name(record, "play_id"),
            blocks=block_ids(record.get("hash_ids"), input_tokens, block_tokens),
            block_tokens=block_tokens,
            input_tokens=input_tokens,
            extra=as_json(sendable(extra, self.translation)),
            tag=name(record, "tag type model"),
            output_tokens=tokens(record, "output_length output_tokens"),
        )
        if call.id and edges is not None:
            if call.id in self._ids:
                raise BadRow(f"has the request_id {shown(call.id)} a second time")
            self._ids.add(call.id)
        self._is_graph |= edges is not None
        self._has_delays |= delay_ns is not None
        return call

    def _stated_lengths(self, pairs: Sequence[tuple[Call, Call]]) -> str:
        with_ids = [(before, call) for before, call in pairs if before.blocks and call.blocks]
        repeats = any(before.blocks[0] == call.blocks[0] for before, call in with_ids)
        # A first block that is not full gets another id as it grows, so only a full one can show a difference.
        full = [(before, call) for before, call in with_ids if before.input_tokens >= before.block_tokens]
        differs = any(before.blocks[0] != call.blocks[0] for before, call in full)
        if repeats and not (differs and self._has_delays):
            return "whole"
        if self._has_delays and not repeats:
            return "added"
        raise Refusal(
            f"{pairs[0][1].place} continues a session, and the file does not say what its input_length counts",
            Cure("pass {} if it is the whole prompt", {"lengths": "whole"}),
            Cure("{} if it is only what the turn adds, as in AIPerf", {"lengths": "added"}),
        )


def _is_header(record: SourceRecord) -> bool:
    return record.keys() >= {"version", "block_size", "hash_id_scope"} and "requests" not in record


def _edges(record: SourceRecord, delay_ns: int) -> list[Edge] | None:
    if not record.keys() & _GRAPH_KEYS:
        return None
    if not isinstance(awaited := nested(record.get("wait_for"), "wait_for") or [], list):
        raise BadRow(f"has {shown(awaited)} as its wait_for, which is not a list")
    edges = [Edge(name_in(each) or "", delay_ns) for each in awaited]
    for each in objects(record.get("dependencies"), "dependencies"):
        on_dispatch = each.get("trigger") == "dispatch"
        edges.append(Edge(name(each, "request_id") or "", span_ns(each, "delay_ms", "ms") or 0, on_dispatch))
    return edges


def _consecutive(calls: Sequence[Call]) -> list[tuple[Call, Call]]:
    """Each later row of a session, after the one before it."""
    latest: dict[str | None, Call] = {}
    pairs = []
    for call in calls:
        if call.session and (before := latest.get(call.session)):
            pairs.append((before, call))
        latest[call.session] = call
    return pairs
