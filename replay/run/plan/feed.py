"""Deals a trace's conversations to the shards in turn, a few rows at a time and in the order in which they are due."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from replay.run.plan.scan import Integers, TraceScan, Turns
from replay.run.shard import Parcel, Row, Turn
from replay.trace.read import TraceFile
from replay.trace.rows import requests_in

_PARCEL_ROWS, _PARCEL_BYTES = 128, 128 << 10  # few enough to be unpacked between two sends
_READ_ROWS = 1024
_KEPT_BYTES = 16 << 20  # a smaller trace is read before the run, not during it
_MOST_QUEUED = 2048  # parcels that wait for a slow shard; beyond that the others wait too


class Feed:
    def __init__(self, trace: TraceFile, scan: TraceScan, loops: bool, shards: int) -> None:
        self._parcels = _parcels(trace, scan, loops, shards)
        self._queues: list[deque[Parcel]] = [deque() for _ in range(shards)]

    def rows_for(self, shard: int) -> Parcel:
        """Its next rows, or none if it must wait."""
        queues = self._queues
        while not queues[shard]:
            if sum(map(len, queues)) > _MOST_QUEUED:
                return Parcel()
            if not (parcel := next(self._parcels, None)):
                return Parcel(last=True)
            dealt: list[list[Row]] = [[] for _ in queues]
            for row in parcel.rows:
                dealt[row.conversation % len(queues)].append(row)
            for queue, rows in zip(queues, dealt, strict=True):
                if rows:
                    queue.append(Parcel(rows, parcel.size * len(rows) // len(parcel.rows), parcel.to_ns))
        return queues[shard].popleft()


def _parcels(trace: TraceFile, scan: TraceScan, loops: bool, shards: int) -> Iterator[Parcel]:
    columns = ["request_id", *trace.request_columns, *(["think_ns", "after"] if scan.turns else [])]

    def read() -> Iterable[pa.RecordBatch]:
        return trace.batches(columns, _PARCEL_BYTES * shards, max(_READ_ROWS, _PARCEL_ROWS * shards))

    kept = list(read()) if scan.order is not None or trace.unpacked_bytes() < _KEPT_BYTES else None
    if scan.order is not None:
        kept = pa.Table.from_batches(kept).take(scan.order).to_batches(_READ_ROWS)
    for lap in itertools.count() if loops else [0]:
        rank = 0
        for batch in kept or read():
            row_bytes = batch.nbytes // len(batch)
            step = max(1, min(_PARCEL_ROWS, _PARCEL_BYTES // row_bytes) * shards)
            for part in (batch.slice(at, step) for at in range(0, len(batch), step)):
                yield _parcel(part, np.arange(rank, rank + len(part)), row_bytes, scan, lap)
                rank += len(part)


def _parcel(batch: pa.RecordBatch, ranks: Integers, row_bytes: int, scan: TraceScan, lap: int) -> Parcel:
    """A later pass has the positions, conversations and times that a longer trace would go on with."""
    positions, offset = ranks if scan.order is None else scan.order[ranks], lap * scan.rows
    arrival_ns, conversations = scan.arrival_ns[positions], ranks
    turns: Sequence[Turn | None] = [None] * len(batch)
    to_ns = arrival_ns[-1]
    if scan.turns:
        conversations, to_ns = scan.turns.conversation[positions], scan.turns.needed_ns[positions[-1]]
        turns = _turns(batch, positions, scan.turns, offset)
        from_start_ns = [0 if turn.after else turn.think_ns for turn in turns if turn]
        arrival_ns = np.maximum(arrival_ns, scan.turns.start_ns[positions] + from_start_ns)
    numbers = positions + offset, conversations + lap * scan.conversations, arrival_ns + lap * scan.pass_ns
    rows = map(Row, *(each.tolist() for each in numbers), batch["request_id"].to_pylist(), requests_in(batch), turns)
    return Parcel(list(rows), row_bytes * len(batch), int(to_ns) + lap * scan.pass_ns)


def _turns(batch: pa.RecordBatch, positions: Integers, linked: Turns, offset: int) -> list[Turn]:
    turns, (starts, waited) = [], linked.waits
    columns = positions.tolist(), batch["think_ns"].to_pylist(), batch["after"].is_valid().to_pylist()
    for position, think_ns, says_after in zip(*columns, strict=True):
        after = (waited[starts[position] : starts[position + 1]] + offset).tolist()
        base = -1 if linked.bases is None or linked.bases[position] < 0 else int(linked.bases[position]) + offset
        turns.append(Turn(int(linked.of[position]), after, think_ns if after or says_after else 0, base))
    return turns
