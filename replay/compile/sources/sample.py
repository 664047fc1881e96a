"""Finds the usable chats of a large file without building them, so that `-n` builds only those that it takes.

Whether a plain chat gives a request, and what is noted of it, depends only on the order of its speakers. So the file
is scanned for that order, and the ordinary reader is asked once for each order that comes up. It also gets every row
that is not plain. At any fault the scan gives up, and the ordinary pass over the file says what and where.
"""

import contextlib
import functools
import json
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, OnStep, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.datasets import Format, RowReader, names_label, shaping_role, unfolded
from replay.compile.sources.dialects import PLAIN_SPEAKERS
from replay.compile.sources.files import Chunk, JsonChunks, tables
from replay.compile.sources.read import finished
from replay.compile.sources.reading import Reading
from replay.compile.sources.recognise import Candidates
from replay.compile.sources.side_by_side import cores, side_by_side
from replay.compile.sources.values import SourceRecord
from replay.errors import InputError

_FORMATS = ("sharegpt", "openai")
_AS_SHAREGPT, _AS_OPENAI = {"speaker": "from", "text": "value"}, {"speaker": "role", "text": "content"}
_Label = Annotated[str, msgspec.Meta(max_length=100)] | int | None
_Order = str  # the speakers of a chat, in turn. Empty for one that is not plain, or has a blank message
_speaker_of, _text_of = attrgetter("speaker"), attrgetter("text")


class ChatIndex(NamedTuple):
    size: int
    chat: Callable[[int], Conversation]  # by its place among the usable ones


@contextlib.contextmanager
def index_chats(traffic: Traffic, tally: Tally, on_step: OnStep) -> Iterator[ChatIndex | None]:
    """None for a source that has to be read in the ordinary way."""
    has_options = (
        traffic.columns or traffic.encoding or traffic.window or traffic.batch or traffic.split or traffic.config
    )
    if has_options or traffic.spread or traffic.endpoint in WITHOUT_OUTPUT or not os.path.isfile(traffic.source or ""):
        yield None
        return
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(traffic.source or "", "rb"))
            scan = _Scan(traffic, JsonChunks(file.fileno()))
            index = scan.index(on_step)
            tally.absorb(scan.tally)
        except (ValueError, RecursionError, OSError, msgspec.DecodeError, InputError):
            index = None
        yield index


class _Scan:
    def __init__(self, traffic: Traffic, chunks: JsonChunks) -> None:
        self.tally = Tally()
        self._chunks, self._reading = chunks, Reading(msgspec.structs.replace(traffic, skip_bad_rows=False), self.tally)
        candidates = Candidates.left_by(traffic)
        for table in tables([Path(traffic.source or "")], traffic, candidates.hints, Tally(), lambda *_: None):
            found, table = candidates.recognise(table)
            if not isinstance(found, Format) or found.name not in _FORMATS or table.unwrapped:
                raise ValueError("no file of chats")
            self._plain_row = _plain_row(found, next(table.rows)[1])
            self._reader = RowReader(table, found, candidates.formats, self._reading)
        self._verdicts: dict[_Order, tuple[bool, Tally]] = {}  # whether such a chat is usable, and its notes

    def index(self, on_step: OnStep) -> ChatIndex:
        first, *others = self._chunks.stretches(cores())
        surveys = side_by_side(
            lambda: self._survey(first, lambda done: on_step("Reading", done, first.end)),
            [functools.partial(self._survey, stretch, lambda _: None) for stretch in others],
        )
        chunks: list[Chunk] = []
        in_chunk, in_row = array("q"), array("q")  # where each usable chat is
        times: Counter[_Order] = Counter()
        for chunk, orders in chain.from_iterable(surveys):
            usable = self._usable(chunk, orders)
            in_row.extend(usable)
            in_chunk.extend([len(chunks)] * len(usable))
            chunks.append(chunk)
            times.update(orders)
            on_step("Checking", chunk.end, self._chunks.size)
        for order, (_, tally) in self._verdicts.items():
            self.tally.absorb(tally, times[order])
        self._reading.tally = self.tally
        self._reader.balance.check()
        self._reading.tell_what_is_unsent()
        return ChatIndex(len(in_row), lambda index: self._chat(chunks[in_chunk[index]], in_row[index]))

    def _survey(self, stretch: Chunk, reached: Callable[[int], None]) -> list[tuple[Chunk, list[_Order]]]:
        """For each row of each chunk, the order of its speakers."""
        survey = []
        one_of_each: dict[_Order, _Order] = {}
        for chunk, data in self._chunks.within(stretch):
            orders = _orders_in(self._plain_rows(data))
            survey.append((chunk, list(map(one_of_each.setdefault, orders, orders))))
            reached(chunk.end)
        return survey

    def _usable(self, chunk: Chunk, orders: list[_Order]) -> list[int]:
        usable, raw_rows = [], None
        for number, order in enumerate(orders):
            if not (verdict := self._verdicts.get(order)):
                raw_rows = raw_rows or self._raw_rows(chunk)
                verdict = self._verdict(raw_rows[number])
                self.tally.absorb(verdict[1], 0 if order else 1)  # 0 keeps the notes in the order of the file
                if order:
                    self._verdicts[order] = verdict
            if verdict[0]:
                usable.append(number)
        return usable

    def _raw_rows(self, chunk: Chunk) -> list[msgspec.Raw]:
        return self._chunks.rows(self._chunks.again(chunk), msgspec.Raw)

    def _plain_rows(self, data: bytes) -> list[Any]:
        """With None for each row that is not plain."""
        try:
            return self._chunks.rows(data, self._plain_row)
        except msgspec.ValidationError:
            return list(map(self._plain_or_none, self._chunks.rows(data, msgspec.Raw)))

    def _plain_or_none(self, raw: msgspec.Raw) -> Any:
        try:
            return msgspec.json.decode(raw, type=self._plain_row)
        except msgspec.ValidationError:
            return None

    def _verdict(self, raw: msgspec.Raw) -> tuple[bool, Tally]:
        self._reading.tally = Tally()
        [(_, value)] = unfolded([("", json.loads(bytes(raw).decode()))], self._reading.traffic)
        read, row = self._reader.read("", value)
        if "session" in row or "time" in row or not isinstance(read, Conversation | None):
            raise ValueError("its rows do not stand for themselves")
        return read is not None, self._reading.tally

    def _chat(self, chunk: Chunk, number: int) -> Conversation:
        self._reading.tally = Tally()  # the row's notes have been counted
        [(_, value)] = unfolded([("", json.loads(bytes(self._raw_rows(chunk)[number])))], self._reading.traffic)
        chat = self._reader.read_again(value)
        assert isinstance(chat, Conversation)
        return finished(chat)


def _plain_row(found: Format, example: SourceRecord) -> type:
    """A struct for rows like this one: labels, and messages that are each a speaker and a text."""
    binding = found.bind(example, {}) if isinstance(example, dict) else {}
    if binding.keys() != {"messages"}:
        raise ValueError("its other columns have roles")
    [key] = binding["messages"]
    labels = [name for name in example if name != key]
    if not all(names_label(name) and not shaping_role(name) for name in labels):
        raise ValueError("its other columns must be weighed")
    spelling = _AS_OPENAI if "'role'" in repr(example[key])[:200] else _AS_SHAREGPT
    fields = [("speaker", Literal[tuple(PLAIN_SPEAKERS)]), ("text", str)]
    message = msgspec.defstruct("Message", fields, rename=spelling, forbid_unknown_fields=True, gc=False)
    names = {"messages": key} | {f"label_{number}": name for number, name in enumerate(labels)}
    columns: list[Any] = [("messages", list[message]), *((name, _Label, None) for name in list(names)[1:])]  # type: ignore[valid-type]
    return msgspec.defstruct("Row", columns, rename=names, forbid_unknown_fields=True, gc=False)


def _orders_in(rows: list[Any]) -> list[_Order]:
    chats: list[list[Any]] = [row.messages if row else [] for row in rows]
    if _has_a_blank(chain.from_iterable(chats)):
        chats = [[] if _has_a_blank(chat) else chat for chat in chats]
    return [" ".join(map(_speaker_of, chat)) for chat in chats]


def _has_a_blank(messages: Iterable[Any]) -> bool:
    texts = list(map(_text_of, messages))
    return not all(texts) or any(map(str.isspace, texts))
