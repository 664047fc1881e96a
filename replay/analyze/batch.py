"""Some stored rows, or some records of a running journal, as NumPy arrays. `requests` makes its columns of these.

Arrow's `to_numpy` and its scalars import pandas, which costs more time and memory than all the rest of a report, so
columns go through a tensor or DLPack.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.analyze.events import Delivery, EventBatch, delivery_of
from replay.analyze.metrics import MS, Floats, Integers, Mask
from replay.analyze.tokens import Tokens, balance
from replay.trace.outcome import Record, Status
from replay.trace.read import TraceFile

Codes = dict[str, dict[str | None, int]]  # for each column of text, the number of each of its values; None is 0

_MEASURED = (None, "measured")  # the values of `phase` in the rows that count
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 16_384  # enough to share each call's cost, and few enough for a CPU's cache


def read_batches(file: TraceFile, columns: Sequence[str], codes: Codes | None = None) -> Iterator["Batch"]:
    """The measured rows. A column that the file lacks reads as null."""
    present, end = set(file.columns), 0
    wanted = [name for name in dict.fromkeys([*columns, "phase"]) if name in present]
    for stored in file.batches(wanted, _BATCH_BYTES, _BATCH_ROWS):
        start, end = end, end + len(stored)
        batch = Batch(stored, np.arange(start, end), codes)
        measured = batch.among("phase", *_MEASURED)
        if not measured.all():
            phase = stored["phase"].cast(pa.string())
            kept = stored.filter(pc.or_kleene(phase.is_null(), pc.match_like(phase, _MEASURED[1])))
            batch = Batch(kept, batch.positions[measured], codes)
        if len(batch):
            yield batch


class Batch:
    """A missing value is NaN, which fails every comparison."""

    def __init__(self, stored: pa.RecordBatch, positions: Integers, codes: Codes | None = None) -> None:
        self.positions = positions  # in the file
        self._stored, self._present = stored, set(stored.schema.names)
        self._codes = {} if codes is None else codes
        self._labels: dict[str, tuple[list[Any], Integers]] = {}
        self._floats: dict[str, Floats] = {}

    @staticmethod
    def empty(codes: Codes) -> "Batch":
        return Batch(pa.record_batch([], names=[]), np.arange(0), codes)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, column: str) -> Floats:
        if column not in self._floats:
            self._floats[column] = _floats(self._stored[column]) if self._has(column) else np.full(len(self), np.nan)
        return self._floats[column]

    def ms(self, column: str) -> Floats:
        return np.asarray(self[column] / MS)

    def between(self, since: str, until: str) -> Floats:
        return np.asarray((self[until] - self[since]) / MS)

    def integers(self, column: str) -> Integers:
        """A column that has no nulls, exactly: an id may be too large for a float."""
        return _integers(self._stored[column]) if self._has(column) else np.zeros(len(self), np.int64)

    def values(self, column: str) -> list[Any]:
        return list(self._stored[column].to_pylist()) if self._has(column) else [None] * len(self)

    def has(self, column: str) -> bool:
        """Whether the file has it at all. An older one may not."""
        return column in self._present

    def labels(self, column: str) -> tuple[list[Any], Integers]:
        """A text column's distinct values, None among them, and each row's index into those."""
        if not self._has(column):
            return [None], np.zeros(len(self), np.int32)
        if column not in self._labels:
            encoded = self._stored[column].cast(pa.string()).dictionary_encode(null_encoding="encode")
            self._labels[column] = encoded.dictionary.to_pylist(), _integers(encoded.indices)
        return self._labels[column]

    def codes(self, column: str) -> Integers:
        """A number for each row's text, the same in all batches of the file."""
        numbers = self._codes.setdefault(column, {None: 0})
        labels, indices = self.labels(column)
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int32).take(indices)

    def among(self, column: str, *values: str | None) -> Mask:
        labels, indices = self.labels(column)
        return np.array([label in values for label in labels], bool).take(indices)

    def fingerprints(self, column: str) -> Integers:
        """A number that is equal for equal texts, and 0 for none."""
        if not self._has(column):
            return np.zeros(len(self), np.int64)
        return np.array([hash(text) if text else 0 for text in self.values(column)], np.int64)

    @cached_property
    def events(self) -> EventBatch:
        if not self._has("chunk_ns"):
            return EventBatch(np.zeros(len(self), np.int64), np.empty(0))
        lists = self._stored["chunk_ns"]
        return EventBatch(np.nan_to_num(_floats(lists.value_lengths())).astype(np.int64), _floats(lists.flatten()))

    @cached_property
    def tokens(self) -> Tokens:
        endings = self.among("finish_reason", "stop"), self.among("finish_reason", "tool_calls")
        return balance(self.__getitem__, self._event_counts(), self._thoughts(), *endings)

    @cached_property
    def delivery(self) -> Delivery:
        tokens = self.tokens
        return delivery_of(
            self.events,
            shown=np.where(self.among("status", Status.OK) & ~tokens.held, tokens.shown, 0),
            ttft=self.between("sent_ns", "first_token_ns"),
            span=self.between("first_token_ns", "last_token_ns"),
            pace=(tokens.last_ns - self["sent_ns"]) / MS / np.maximum(tokens.output, 1),
            late=np.fmax(self.ms("stamp_error_ns"), 0),
        )

    def _has(self, column: str) -> bool:
        return column in self._present and self._stored[column].null_count < len(self)

    def _event_counts(self) -> Integers:
        return self.events.counts

    def _thoughts(self) -> Integers:
        """How many of each reply's events came before its first answer; 0 if there was none."""
        if not (self["first_answer_ns"] > self["first_token_ns"]).any():
            return np.zeros(len(self), np.int64)
        counts = self.events.counts
        early = self.events.times_ns < np.repeat(self["first_answer_ns"], counts)
        return np.bincount(np.repeat(np.arange(len(self)), counts)[early], minlength=len(self))


class JournalBatch(Batch):
    """It is measured between two sends, so it never goes through a reply's events one by one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.positions, self._records = np.arange(len(records)), records

    def __getitem__(self, column: str) -> Floats:
        return np.array([getattr(record, column, None) for record in self._records], float)

    def among(self, column: str, *values: str | None) -> Mask:
        return np.array([getattr(record, column) in values for record in self._records], bool)

    @cached_property
    def delivery(self) -> Delivery:
        return Delivery.plain(len(self))

    def _event_counts(self) -> Integers:
        return np.array([len(record.chunk_ns or ()) for record in self._records], np.int64)

    def _thoughts(self) -> Integers:
        return np.array([bisect_left(r.chunk_ns or (), r.first_answer_ns or 0) for r in self._records], np.int64)


def _integers(column: pa.Array) -> Integers:
    return cast(Integers, np.from_dlpack(column))


def _floats(column: pa.Array) -> Floats:
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if not (column.null_count or pa.types.is_boolean(column.type)):
        return np.from_dlpack(column).astype(np.float64)
    tensor = pa.record_batch([column.cast(pa.float64(), safe=False)], [""]).to_tensor(null_to_nan=True)
    return np.asarray(tensor.to_numpy()).ravel()
