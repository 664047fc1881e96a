"""Reads a result some rows at a time, as NumPy arrays.

Arrow's `to_numpy` and its scalars import pandas, which costs more time and memory than all the rest of a report, so
columns go through a tensor or DLPack.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.analyze.measures import Measures
from replay.analyze.metrics import MS, Floats, Integers, Latency, Mask
from replay.trace.read import TraceFile

NO_TAG = "(no tag)"
_LARGE_ODD = 0x4F1BBCDCBFA53E0B  # its multiples wrap round to values far from each other
METRIC_COLUMNS = (
    *("status", "scheduled_ns", "released_ns", "started_ns", "sent_ns", "first_token_ns", "last_token_ns"),
    *("chunk_ns", "end_ns", "input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens"),
    *("first_answer_ns", "cached_tokens", "prefix_tokens", "tool_tokens"),
    *("finish_reason", "reasoning_tokens", "first_chunk_tokens"),
)


def read_batches(file: TraceFile, columns: Sequence[str]) -> Iterator["Batch"]:
    stored = [name for name in dict.fromkeys(columns) if name != "pass" or name in file.columns]
    return map(Batch, file.batches(stored))


def read_arrays(
    file: TraceFile, columns: Sequence[str], arrays_in: Callable[["Batch"], Sequence[npt.NDArray[Any]]]
) -> list[npt.NDArray[Any]]:
    """The arrays that a function gives of each batch, with one value a row, for the whole file."""
    nothing = Batch(pa.RecordBatch.from_arrays([pa.nulls(0, each.type) for each in file.schema(columns)], columns))
    wholes, end = [np.empty(file.num_rows, each.dtype) for each in arrays_in(nothing)], 0
    for rows in read_batches(file, columns):
        end += len(rows)
        for whole, part in zip(wholes, arrays_in(rows), strict=True):
            whole[end - len(rows) : end] = part
    return wholes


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
    def reasoning_events(self) -> Integers:
        if not (self["first_answer_ns"] > self["first_token_ns"]).any():
            return np.zeros(len(self), np.int64)
        early = self.event_ns < np.repeat(self["first_answer_ns"], self.events)
        return np.bincount(np.repeat(np.arange(len(self)), self.events)[early], minlength=len(self))

    @cached_property
    def passes(self) -> Integers:
        return self.integers("pass") if "pass" in self.batch.schema.names else np.zeros(len(self), np.int64)

    @cached_property
    def conversation(self) -> Integers:
        """A key of each row's conversation. Each pass of a loop has its own, though it keeps the trace's ids."""
        return self.integers("session_id") + self.passes * _LARGE_ODD

    @cached_property
    def tokens_in(self) -> Floats:
        counted = self["server_input_tokens"]
        return np.where(counted > 0, counted, np.nan_to_num(self["input_tokens"]))

    @cached_property
    def reuse(self) -> tuple[Floats, Floats]:
        """The trace's count of each prompt's tokens that repeat an earlier prompt, and of all its tokens.

        Tool definitions come before any prefix. They count as far as the server counted them.
        """
        length, prefix = self["input_tokens"], self["prefix_tokens"]
        tools = np.clip(self.tokens_in - length, 0, np.nan_to_num(self["tool_tokens"]))
        return prefix + tools * (prefix > 0), length + tools

    @cached_property
    def event_ns(self) -> Floats:
        """The arrival of every event, one row after another."""
        return _floats(self.batch["chunk_ns"].flatten())

    @cached_property
    def output(self) -> tuple[Floats, Floats]:
        """When the output of successful replies arrived, and how many tokens each time: an equal part with each
        event, or all at the end of a reply that was not streamed."""
        shares = np.repeat(np.where(self.ok, self.tokens_out / np.maximum(self.events, 1), 0), self.events)
        whole = self.ok & (self.events == 0)
        return np.append(self.event_ns, self["last_token_ns"][whole]), np.append(shares, self.tokens_out[whole])

    @cached_property
    def gaps(self) -> Integers:
        """How many of `itl`'s values each row has."""
        return np.maximum(self.events - 1, 0)

    @cached_property
    def itl(self) -> Floats:
        """Every gap between two events of a reply, one row after another."""
        within = np.ones(len(self.event_ns), bool)
        within[np.cumsum(self.events)[self.events > 0] - 1] = False
        return np.asarray(np.diff(self.event_ns)[within[:-1]] / MS)

    def samples(self, latency: Latency, chosen: Mask) -> Floats:
        """The chosen rows' values of a latency."""
        values: Floats = getattr(self, latency)
        if not chosen.all():
            values = values.compress(np.repeat(chosen, self.gaps) if latency == Latency.ITL else chosen)
        return values.compress(~np.isnan(values))


def _floats(column: pa.Array) -> Floats:
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if not column.null_count:
        return np.from_dlpack(column).astype(np.float64)
    tensor = pa.record_batch([column.cast(pa.float64(), safe=False)], [""]).to_tensor(null_to_nan=True)
    return np.asarray(tensor.to_numpy()).ravel()
