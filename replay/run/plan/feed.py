"""Deals a trace's rows to the shards, a few at a time and in order of arrival."""

from collections import deque
from collections.abc import Iterable, Iterator

import pyarrow as pa

from replay.run.plan.scan import TraceScan
from replay.run.shard.messages import Row
from replay.trace.read import TraceFile
from replay.trace.rows import Request, requests_in

_COLUMNS = ("request_id", "arrival_ns", "think_ns", *Request.__struct_fields__)
_BATCH_ROWS = 32  # small enough to be read and encoded between two sends
_BATCH_BYTES = 128 << 10
_MOST_QUEUED = 2048  # batches that wait for a slow shard; beyond that the others wait too

Batch = list[tuple[int, Row]]  # each row with its conversation's number


class Feed:
    def __init__(self, batches: Iterable[Batch], shards: int, slots: int | None) -> None:
        self._batches = iter(batches)
        self._queues: list[deque[list[Row]]] = [deque() for _ in range(shards)]
        self._turns = slots or shards  # conversations go round the slots, so a shard with more slots gets more
        self._ended = False

    def rows_for(self, shard: int) -> list[Row] | None:
        """Its next rows: none if it must wait, and None after its last."""
        queues = self._queues
        while not queues[shard] and not self._ended:
            if sum(map(len, queues)) > _MOST_QUEUED:
                return []
            batch = next(self._batches, [])
            self._ended = not batch
            dealt: list[list[Row]] = [[] for _ in queues]
            for number, row in batch:
                dealt[number % self._turns % len(queues)].append(row)
            for queue, rows in zip(queues, dealt, strict=True):
                if rows:
                    queue.append(rows)
        return queues[shard].popleft() if queues[shard] else None


def slots_of(shard: int, shards: int, slots: int | None) -> int | None:
    return None if slots is None else len(range(shard, slots, shards))


def trace_batches(trace: TraceFile, scan: TraceScan, shards: int) -> Iterator[Batch]:
    rank, talks = 0, scan.conversations
    for batch in _in_order(trace, scan, shards):
        ranks = range(rank, rank := rank + len(batch))
        positions = ranks if scan.order is None else scan.order[ranks.start : ranks.stop].tolist()
        if talks:
            after, last, numbers = (column[positions].tolist() for column in (talks.after, talks.last, talks.number))
        else:
            after, last, numbers = [-1] * len(batch), [True] * len(batch), ranks
        arrivals = map(scan.rescale, batch["arrival_ns"].to_pylist(), ranks)
        ids, thinks = batch["request_id"].to_pylist(), batch["think_ns"].to_pylist()
        rows = map(Row, positions, ids, arrivals, thinks, after, last, requests_in(batch))
        yield list(zip(numbers, rows, strict=True))


def _in_order(trace: TraceFile, scan: TraceScan, shards: int) -> Iterable[pa.RecordBatch]:
    if scan.order is None:
        return trace.batches(_COLUMNS, _BATCH_BYTES * shards, _BATCH_ROWS * shards)
    batches: list[pa.RecordBatch] = trace.read(_COLUMNS).take(scan.order).to_batches(_BATCH_ROWS * shards)
    return batches
