"""Turns the timeline into rows: generates their text, and counts what each shares with those before.

A row costs only what its prompt adds to an earlier one of its conversation, however long that has become.
"""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
from msgspec.structs import replace

from replay.compile.conversation import NO_PART, Conversation, OnStep, Turn, message_of
from replay.compile.prefixes import PrefixTree, TreePlace
from replay.compile.selection import Selection
from replay.compile.text.generator import write_text
from replay.compile.timeline import Entry
from replay.trace.rows import Message, Request, columns_of, compacted, request_hash

# Enough to share the cost of each call into Arrow, and few enough to keep the memory flat.
_BATCH_ROWS, _BATCH_CHARACTERS = 4096, 2_000_000
_AHEAD_ROWS, _AHEAD_TOKENS = 1024, 100_000  # short prompts are generated many at a time, which is ten times as fast
_COLUMNS = (
    *("request_id", "arrival_ns", "session_id", "turn", "think_ns", "after", "agent", "tag"),
    *("input_tokens", "prefix_tokens", "tool_tokens", "opening_chars", "request_hash"),
    *("leave_tokens", "leave_ns", "tenant_headers"),
)
_encode = msgspec.msgpack.Encoder().encode


class _Row(msgspec.Struct, gc=False):
    stored: Request
    request_hash: str
    prefix_tokens: int


class _Written(NamedTuple):
    """The latest turn to add a message, or to part from others just after it."""

    turn: int
    length: int  # of its prompt, in messages, up to and with that one
    following: list[Message]  # its next message, if it has one
    extra: str | None


class _Path:
    """One agent's latest prompt, also as the bytes that its hash covers."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._indexes: list[int] = []
        self._encoded, self._ends = bytearray(), [0]

    def move_to(self, last: int, depths: dict[int, _Written], conversation: Conversation) -> None:
        new = []
        while last != NO_PART and self._indexes[depths[last].length - 1 : depths[last].length] != [last]:
            new.append(last)
            last = conversation.before(last)
        kept = 0 if last == NO_PART else depths[last].length
        del self.messages[kept:], self._indexes[kept:], self._ends[kept + 1 :], self._encoded[self._ends[kept] :]
        for index in reversed(new):
            self._indexes.append(index)
            self.messages.append(message_of(conversation.parts[index]))
            self._encoded += _encode(self.messages[-1])
            self._ends.append(len(self._encoded))

    def hash_of(self, turn: Turn) -> str:
        count = len(self.messages)
        head = _encode([None] * count)[:-count] if count else _encode([])  # of a list that long
        encoded: Any = msgspec.Raw(head + self._encoded)
        return request_hash(Request(encoded, turn.output_tokens, turn.model, turn.endpoint, turn.extra))


class _Session:
    """A conversation of several turns that has rows still to be written."""

    def __init__(self, conversation: Conversation, selection: Selection, earlier: PrefixTree) -> None:
        self.conversation, self._selection, self._earlier = conversation, selection, earlier
        self._written: dict[int, _Written] = {}  # by part
        self._paths: dict[str | None, _Path] = {}  # by agent
        self._places: dict[str | None, dict[int, tuple[TreePlace, int]]] = {}  # by model and part, with its tokens

    def row(self, number: int, compact: bool) -> _Row:
        turn = self.conversation.turns[number]
        known, new = self._back_to(self._written, turn)
        parts = [self.conversation.parts[index] for index in new]
        if any(part.generated for part in parts):
            write_text(parts, self._selection.writer())
        added = Request(list(map(message_of, parts)), turn.output_tokens, turn.model, turn.endpoint, turn.extra)
        base = self._written.get(known)
        length = base.length if base else 0
        for count, index in enumerate([known, *new]):
            self._written[index] = _Written(number, length + count, added.messages[count : count + 1], turn.extra)
        path = self._paths.get(turn.agent) or self._paths.setdefault(turn.agent, _Path())
        path.move_to(turn.stop - 1, self._written, self.conversation)
        if compact and base and base.turn < number:
            stored = compacted(added, Request(base.following, 0, extra=base.extra), base.turn)
            assert stored.base
            stored.base.messages += length
        else:
            stored = replace(added, messages=list(path.messages))
        return _Row(stored, path.hash_of(turn), self._prefix_tokens(turn))

    def _prefix_tokens(self, turn: Turn) -> int:
        places = self._places.setdefault(turn.model, {NO_PART: (self._earlier.root(turn.model), 0)})
        known, new = self._back_to(places, turn)
        place, tokens = places[known]
        shared = tokens
        for index in new:
            ids = self.conversation.parts[index].ids
            step = self._earlier.add(place, ids)
            place, shared, tokens = step.place, shared + step.shared, tokens + len(ids) // 4
            places[index] = (place, tokens)
        return _as_counted(shared, tokens, turn)

    def _back_to(self, seen: Container[int], turn: Turn) -> tuple[int, list[int]]:
        """The last part of the turn's prompt that was seen, and those after it."""
        index, new = turn.stop - 1, []
        while index != NO_PART and index not in seen:
            new.append(index)
            index = self.conversation.before(index)
        return index, new[::-1]


def row_batches(
    entries: npt.NDArray[np.int64], selections: Sequence[Selection], schema: pa.Schema, progress: OnStep
) -> Iterator[pa.RecordBatch]:
    compact, has_openings = "added" in schema.names, "opening_chars" in schema.names
    earlier = PrefixTree(selections[0].spool)
    rows_left = Counter(entries[entries[:, 2] > 0, 1].tolist())  # after its first, by session
    sessions: dict[int, tuple[_Session, int | None]] = {}
    rows: list[tuple[Any, ...]] = []
    requests: list[Request] = []
    characters = 0
    for request_id, (entry, begun, opening) in enumerate(_ahead(entries, selections, has_openings)):
        arrival_ns, session_id, number, traffic, _ = entry
        if begun and begun.is_one_prompt:
            turn, row = begun.turns[0], _only_row(begun, earlier)
        else:
            if begun:
                sessions[session_id] = _Session(begun, selections[traffic], earlier), opening
            session, opening = sessions[session_id]
            turn, row = session.conversation.turns[number], session.row(number, compact)
            if not begun:
                rows_left[session_id] -= 1
            if not rows_left[session_id]:
                del sessions[session_id]
        requests.append(row.stored)
        timing = (request_id, arrival_ns, session_id, number, turn.think_ns if number else 0, turn.after, turn.agent)
        rest = (turn.tag, turn.input_tokens, row.prefix_tokens, turn.tool_tokens, opening, row.request_hash)
        rows.append((*timing, *rest, turn.leave_tokens, turn.leave_ns, turn.tenant_headers))
        characters += len(row.stored.extra or "")
        for message in row.stored.messages:
            characters += len(message.content or "") + len(message.extra or "")
        if len(rows) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS or request_id + 1 == len(entries):
            columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)) | columns_of(requests, compact)
            yield pa.RecordBatch.from_pydict(columns, schema.append(pa.field("request_hash", pa.string())))
            progress("Writing", request_id + 1, len(entries))
            rows, requests, characters = [], [], 0


def _ahead(
    entries: npt.NDArray[np.int64], selections: Sequence[Selection], has_openings: bool
) -> Iterator[tuple[Sequence[int], Conversation | None, int | None]]:
    """Each entry. The first of a conversation comes with that, and with the length of its prefix from a pool."""
    slices = (entries[start : start + _AHEAD_ROWS].tolist() for start in range(0, len(entries), _AHEAD_ROWS))
    upcoming = itertools.chain.from_iterable(slices)
    openings: dict[tuple[str, int], int] = {}
    turn_at, traffic_at, offset_at = map(Entry._fields.index, ("turn", "traffic", "offset"))
    while True:
        ready: list[tuple[Sequence[int], Conversation | None, int | None]] = []
        unwritten: list[list[Any]] = [[] for _ in selections]
        tokens = 0
        for entry in itertools.islice(upcoming, _AHEAD_ROWS):
            if entry[turn_at]:
                ready.append((entry, None, None))
                continue
            selection = selections[entry[traffic_at]]
            conversation = selection.spool.get(entry[offset_at])
            opening = _opening_chars(conversation, selection, openings) if has_openings else None
            ready.append((entry, conversation, opening))
            if conversation.is_one_prompt:
                unwritten[entry[traffic_at]] += conversation.parts
            tokens += conversation.turns[-1].input_tokens
            if tokens > _AHEAD_TOKENS:
                break
        if not ready:
            return
        for selection, parts in zip(selections, unwritten, strict=True):
            if any(part.passages or part.padding for part in parts):
                write_text(parts, selection.writer())
        yield from ready


def _only_row(conversation: Conversation, earlier: PrefixTree) -> _Row:
    [turn], parts = conversation.turns, conversation.parts
    request = Request(list(map(message_of, parts)), turn.output_tokens, turn.model, turn.endpoint, turn.extra)
    ids = parts[0].ids if len(parts) == 1 else b"".join([part.ids for part in parts])
    shared = earlier.add(earlier.root(turn.model), ids).shared
    return _Row(request, request_hash(request), _as_counted(shared, len(ids) // 4, turn))


def _as_counted(shared: int, tokens: int, turn: Turn) -> int:
    """The shared tokens by the turn's own count, which differs only in a trace rewritten without its tokenizer."""
    return shared * turn.input_tokens // max(1, tokens)


def _opening_chars(conversation: Conversation, selection: Selection, known: dict[tuple[str, int], int]) -> int | None:
    """The length of its prefix from a pool. `known` has those of the prefixes so far."""
    prefix = conversation.prefix
    if not prefix:
        return conversation.opening_chars
    key = prefix.space, prefix.numbers[0]
    if key not in known:
        known[key] = len(selection.writer().write([prefix])[0])
    return known[key]
