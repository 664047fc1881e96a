"""A batch of a result's rows as NumPy arrays, and each metric's definition.

A missing value is NaN, which fails every comparison. Arrays are made from Arrow's buffers, because pyarrow's own
conversions import pandas, which costs more time and memory than all the rest of a report.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.analyze.slo import Slo
from replay.trace.read import TraceFile

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

MS = 1e6  # nanoseconds
NOT_FAILURES = ("ok", "interrupted", "unsent")
METRIC_COLUMNS = (
    *("status", "scheduled_ns", "released_ns", "started_ns", "sent_ns", "first_token_ns", "last_token_ns"),
    *("chunk_ns", "end_ns", "input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens"),
)


def read_rows(file: TraceFile, columns: Sequence[str]) -> Iterator["Rows"]:
    return map(Rows, file.batches(list(dict.fromkeys(columns))))


class Rows:
    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._floats: dict[str, Floats] = {}
        self._labels: dict[str, tuple[list[Any], Integers]] = {}

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, column: str) -> Floats:
        if column not in self._floats:
            self._floats[column] = _floats(self.batch[column])
        return self._floats[column]

    def integers(self, column: str) -> Integers:
        """A column that has no nulls, exactly: an id may be too large for a float."""
        return _stored(self.batch[column]).astype(np.int64)

    def labels(self, column: str) -> tuple[list[Any], Integers]:
        """A text column's distinct values, None among them, and each row's index into those."""
        if column not in self._labels:
            encoded = self.batch[column].dictionary_encode(null_encoding="encode")
            self._labels[column] = encoded.dictionary.to_pylist(), _stored(encoded.indices).astype(np.int64)
        return self._labels[column]

    def among(self, column: str, *values: str | None) -> Mask:
        labels, codes = self.labels(column)
        return np.array([label in values for label in labels], bool)[codes]

    @cached_property
    def ok(self) -> Mask:
        return self.among("status", "ok")

    @cached_property
    def failed(self) -> Mask:
        return ~self.among("status", *NOT_FAILURES)

    @cached_property
    def events(self) -> Integers:
        """How many events with output each reply had."""
        return np.nan_to_num(_floats(self.batch["chunk_ns"].value_lengths())).astype(np.int64)

    @cached_property
    def event_ns(self) -> Floats:
        """The arrival of every event, one row after another."""
        return _floats(self.batch["chunk_ns"].flatten())

    @cached_property
    def event_tokens(self) -> Floats:
        """What each of those events adds to the output: an equal part of its reply's tokens, or 0 if that failed."""
        return np.repeat(np.where(self.ok, self.tokens_out / np.maximum(self.events, 1), 0), self.events)

    @cached_property
    def gaps(self) -> Integers:
        """How many of `itl`'s values each row has."""
        return np.maximum(self.events - 1, 0)

    @cached_property
    def has_usage(self) -> Mask:
        """Some servers fill `usage` with zeros, which is no count of a reply that had output."""
        return self["server_output_tokens"] >= np.minimum(self.events, 1)

    @cached_property
    def tokens_out(self) -> Floats:
        return np.where(self.has_usage, self["server_output_tokens"], self.events)

    @cached_property
    def tokens_in(self) -> Floats:
        counted = self["server_input_tokens"]
        return np.where(counted > 0, counted, np.nan_to_num(self["input_tokens"]))

    @cached_property
    def ttft(self) -> Floats:
        return self.ms("sent_ns", "first_token_ns")

    @cached_property
    def e2el(self) -> Floats:
        return self.ms("sent_ns", "last_token_ns")

    @cached_property
    def tpot(self) -> Floats:
        decode = self.ms("first_token_ns", "last_token_ns")
        return decode / np.where((decode > 0) & (self.tokens_out > 1), self.tokens_out - 1, np.nan)

    @cached_property
    def itl(self) -> Floats:
        """Every gap between two events of a reply, one row after another."""
        within = np.ones(len(self.event_ns), bool)
        within[np.cumsum(self.events)[self.events > 0] - 1] = False
        return np.diff(self.event_ns)[within[:-1]] / MS

    @cached_property
    def wait(self) -> Floats:
        return self.ms("scheduled_ns", "sent_ns")

    @cached_property
    def lag(self) -> Floats:
        return self.ms("released_ns", "started_ns")

    def ms(self, since: str, until: str) -> Floats:
        return (self[until] - self[since]) / MS

    def samples(self, metric: str, chosen: Mask) -> Floats:
        """The chosen rows' values of a latency, in ms."""
        values: Floats = getattr(self, metric)
        if not chosen.all():
            values = values.compress(np.repeat(chosen, self.gaps) if metric == "itl" else chosen)
        return values[~np.isnan(values)]

    def meets(self, slo: Slo) -> Mask:
        """A reply whose tokens had no text is judged by its end, and one with no TPOT meets any limit on that."""
        due = np.where(np.isnan(self["scheduled_ns"]), self["sent_ns"], self["scheduled_ns"])
        stamps = self["first_token_ns"], self["last_token_ns"]
        first, last = (np.where(np.isnan(stamp), self["end_ns"], stamp) for stamp in stamps)
        good = self.ok & (self.tokens_out > 0)
        for felt, limit in ((first - due) / MS, slo.ttft_ms), (self.tpot, slo.tpot_ms), ((last - due) / MS, slo.e2e_ms):
            if limit is not None:
                good &= ~(felt > limit)
        return good


def _stored(column: pa.Array) -> npt.NDArray[np.signedinteger]:
    """The integers in the column's buffer; those under a null are arbitrary."""
    values = np.frombuffer(column.buffers()[1] or b"", f"<i{column.type.byte_width}", column.offset + len(column))
    return values[column.offset :]


def _floats(column: pa.Array) -> Floats:
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    values = _stored(column).astype(np.float64)
    if column.null_count:
        valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
        values[valid[column.offset :][: len(column)] == 0] = np.nan
    return values
