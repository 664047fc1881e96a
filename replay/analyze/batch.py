"""Reads a result some rows at a time, as NumPy arrays.

Arrow's `to_numpy` and its scalars import pandas, which costs more time and memory than all the rest of a report, so
columns go through a tensor or DLPack.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from replay.analyze.metrics import MS, Floats, Integers, Latency, Mask, Measures
from replay.trace.read import TraceFile

NO_TAG = "(no tag)"
METRIC_COLUMNS = (
    *("status", "scheduled_ns", "released_ns", "started_ns", "sent_ns", "first_token_ns", "last_token_ns"),
    *("chunk_ns", "end_ns", "input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens"),
)


def read_batches(file: TraceFile, columns: Sequence[str]) -> Iterator["Batch"]:
    return map(Batch, file.batches(list(dict.fromkeys(columns))))


class Batch(Measures):
    """Adds to the measures what only a file has: the trace's columns, and the time of every event."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._labels: dict[str, tuple[list[Any], Integers]] = {}
        self._floats: dict[str, Floats] = {}

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, column: str) -> Floats:
        if column not in self._floats:
            self._floats[column] = _floats(self.batch[column])
        return self._floats[column]

    def integers(self, column: str) -> Integers:
        """A column that has no nulls, exactly: an id may be too large for a float."""
        return np.from_dlpack(self.batch[column]).astype(np.int64)

    def labels(self, column: str) -> tuple[list[Any], Integers]:
        """A text column's distinct values, None among them, and each row's index into those."""
        if column not in self._labels:
            encoded = self.batch[column].dictionary_encode(null_encoding="encode")
            self._labels[column] = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices).astype(np.int64)
        return self._labels[column]

    def among(self, column: str, *values: str | None) -> Mask:
        labels, codes = self.labels(column)
        return np.array([label in values for label in labels], bool)[codes]

    @cached_property
    def events(self) -> Integers:
        return np.nan_to_num(_floats(self.batch["chunk_ns"].value_lengths())).astype(np.int64)

    @cached_property
    def tokens_in(self) -> Floats:
        counted = self["server_input_tokens"]
        return np.where(counted > 0, counted, np.nan_to_num(self["input_tokens"]))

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
    def itl(self) -> Floats:
        """Every gap between two events of a reply, one row after another."""
        within = np.ones(len(self.event_ns), bool)
        within[np.cumsum(self.events)[self.events > 0] - 1] = False
        return np.diff(self.event_ns)[within[:-1]] / MS

    def samples(self, latency: Latency, chosen: Mask) -> Floats:
        """The chosen rows' values of a latency."""
        values: Floats = getattr(self, latency)
        if not chosen.all():
            values = values.compress(np.repeat(chosen, self.gaps) if latency == Latency.ITL else chosen)
        return values[~np.isnan(values)]


def _floats(column: pa.Array) -> Floats:
    tensor = pa.record_batch([column.cast(pa.float64(), safe=False)], [""]).to_tensor(null_to_nan=True)
    return np.asarray(tensor.to_numpy()).ravel()
