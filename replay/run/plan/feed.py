"""Deals a trace's conversations to the shards, a few rows at a time and in the order in which they are due."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from replay.run.plan.dealing import Dealing
from replay.run.plan.leaving import Leaving
from replay.run.plan.prepare import RunSetup
from replay.run.plan.scan import Integers, Turns
from replay.run.plan.steady import Mask, Seats, SteadyStart
from replay.run.shard import PlannedRow, RowBatch, TurnLinks
from replay.trace.outcome import Phase
from replay.trace.rows import requests_in
from replay.trace.schema import TENANT_HEADERS
from replay.units import as_ns

_BATCH_ROWS, _BATCH_BYTES = 128, 128 << 10  # few enough to be unpacked between two sends
_READ_ROWS = 1024  # of the file at a time: fewer cost more a row, and more hold up a send
_KEPT_BYTES = 16 << 20  # a smaller trace is read before the run, not during it
_MOST_QUEUED = 2048  # batches that wait for a slow shard; beyond that the others wait too


@dataclass(frozen=True)
class _Reading:
    """One time through the file. A steady start reads only some conversations of its first passes."""

    pass_number: int
    first: int  # the number that its first conversation gets
    chosen: Mask | None = None  # by row, like the next
    numbers: Integers | None = None  # of its conversation among the chosen ones
    seats: Seats | None = None
    past_turns: Integers | None = None  # how many its conversation has


class Feed:
    def __init__(self, setup: RunSetup, shards: int) -> None:
        scan, load = setup.scan, setup.settings.load
        self.dealing = Dealing(shards, len(setup.replicas), scan.conversations, load.loop)
        self.steady = None
        if setup.starts_steady and scan.turns and load.concurrency:
            self.steady = SteadyStart(setup.trace, scan.turns, load.concurrency, as_ns(load.duration_s or 0))
        self._setup, self._scan = setup, scan
        self._leaving = Leaving(setup.trace, setup.settings.cancel)
        self._has_tenants = len(setup.tenants.headers) > 1
        self._row_batches = self._read_row_batches()
        self._queues: list[deque[RowBatch]] = [deque() for _ in range(shards)]

    def rows_for(self, shard: int) -> RowBatch:
        """Its next rows, or none if it must wait."""
        queues, shard_of, replicas = self._queues, self.dealing.shard_of, self.dealing.replicas
        if len(queues) == 1:
            return next(self._row_batches, None) or RowBatch(last=True)
        while not queues[shard]:
            if sum(map(len, queues)) > _MOST_QUEUED:
                return RowBatch()
            row_batch = next(self._row_batches, None)
            if not row_batch:
                return RowBatch(last=True)
            dealt: list[list[PlannedRow]] = [[] for _ in queues]
            for row in row_batch.rows:
                dealt[shard_of(row.replica, row.conversation // replicas)].append(row)
            for queue, rows in zip(queues, dealt, strict=True):
                if rows:
                    queue.append(RowBatch(rows, row_batch.size * len(rows) // len(row_batch.rows), row_batch.to_ns))
        return queues[shard].popleft()

    def primers(self) -> Counter[int]:
        """How many each shard gets."""
        counts: Counter[int] = Counter()
        for reading in self._readings() if self.steady else ():
            if reading.seats is None or reading.numbers is None:
                break
            numbers = reading.first + reading.numbers[reading.seats.primers]
            indexes, replicas = numbers // self.dealing.replicas, self.dealing.replica_of(numbers)
            counts.update(map(self.dealing.shard_of, replicas.tolist(), indexes.tolist()))
        return counts

    def _readings(self) -> Iterator[_Reading]:
        first, next_pass = 0, 0
        if self.steady and self._scan.turns:
            conversation = self._scan.turns.conversation
            for number in range(self.steady.passes):
                seats = self.steady.seats(number)
                numbers, count = _numbered(conversation, seats.taken)
                past_turns = np.bincount(conversation, seats.past).astype(np.int64)[conversation]
                yield _Reading(number, first, seats.taken, numbers, seats, past_turns)
                first += count
            others = ~self.steady.seats(0).taken
            numbers, count = _numbered(conversation, others)
            yield _Reading(0, first, others, numbers)
            first, next_pass = first + count, self.steady.passes
        for number in itertools.count(next_pass) if self.dealing.loops else [0]:
            yield _Reading(number, first)
            first += self._scan.conversations

    def _read_row_batches(self) -> Iterator[RowBatch]:
        trace, scan, shards = self._setup.trace, self._scan, self.dealing.shards
        columns = ["request_id", *trace.request_columns, *(["think_ns", "after"] if scan.turns else [])]
        columns += [*self._leaving.columns, *([TENANT_HEADERS.name] if self._has_tenants else [])]

        def read() -> Iterable[pa.RecordBatch]:
            return trace.batches(columns, _BATCH_BYTES * shards, max(_READ_ROWS, _BATCH_ROWS * shards))

        kept = list(read()) if scan.order is not None or trace.unpacked_bytes() < _KEPT_BYTES else None
        if scan.order is not None:
            kept = pa.Table.from_batches(kept).take(scan.order).to_batches(_READ_ROWS)
        for reading in self._readings():
            rank = 0
            for batch in kept or read():
                row_bytes, ranks = batch.nbytes // len(batch), np.arange(rank, rank + len(batch))
                rank += len(batch)
                if reading.chosen is not None:
                    chosen = reading.chosen[self._positions(ranks)]
                    batch, ranks = batch.filter(chosen), ranks[chosen]
                step = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes) * shards)
                for at in range(0, len(batch), step):
                    yield self._row_batch(batch.slice(at, step), ranks[at : at + step], row_bytes, reading)

    def _positions(self, ranks: Integers) -> Integers:
        return ranks if self._scan.order is None else self._scan.order[ranks]

    def _row_batch(self, batch: pa.RecordBatch, ranks: Integers, row_bytes: int, reading: _Reading) -> RowBatch:
        """A later pass has the positions, conversations and times that a longer trace would go on with."""
        scan, positions = self._scan, self._positions(ranks)
        offset, shift_ns = reading.pass_number * scan.rows, reading.pass_number * scan.pass_ns
        arrival_ns, conversations = scan.arrival_ns[positions], ranks
        turns: Sequence[TurnLinks | None] = [None] * len(batch)
        to_ns = arrival_ns[-1]
        if scan.turns:
            numbers = scan.turns.conversation if reading.numbers is None else reading.numbers
            conversations, to_ns = numbers[positions], scan.turns.needed_ns[positions[-1]]
            turns = _turns(batch, positions, scan.turns, self._setup.continued, offset)
            from_start_ns = [0 if turn.after else turn.think_ns for turn in turns if turn]
            arrival_ns = np.maximum(arrival_ns, scan.turns.start_ns[positions] + from_start_ns)
        conversations = conversations + reading.first
        columns = (each.tolist() for each in (positions + offset, conversations, arrival_ns + shift_ns))
        replicas = self.dealing.replica_of(conversations).tolist()
        rows = list(map(PlannedRow, *columns, batch["request_id"].to_pylist(), requests_in(batch), turns, replicas))
        self._leaving.mark(rows, batch, positions, reading.pass_number)
        if self._has_tenants:
            for row, headers in zip(rows, batch[TENANT_HEADERS.name].to_pylist(), strict=True):
                row.tenant = self._setup.tenants.numbers[headers]
        if reading.seats and reading.past_turns is not None:
            for row in rows:
                _seat(row, reading.seats, int(reading.past_turns[row.position - offset]), offset)
        return RowBatch(rows, row_bytes * len(batch), int(to_ns) + shift_ns)


def _numbered(conversation: Integers, chosen: Mask) -> tuple[Integers, int]:
    """For each row, the number of its conversation among the chosen ones; and how many those are."""
    kept = np.unique(conversation[chosen])
    return np.searchsorted(kept, conversation), len(kept)


def _turns(
    batch: pa.RecordBatch, positions: Integers, linked: Turns, continued: Integers | None, offset: int
) -> list[TurnLinks]:
    def earlier(rows: Integers | None, position: int) -> int:
        return -1 if rows is None or rows[position] < 0 else int(rows[position]) + offset

    turns = []
    starts, waited = linked.waits
    columns = positions.tolist(), batch["think_ns"].to_pylist(), batch["after"].is_valid().to_pylist()
    for position, think_ns, says_after in zip(*columns, strict=True):
        after = (waited[starts[position] : starts[position + 1]] + offset).tolist()
        links = earlier(linked.bases, position), earlier(continued, position)
        turns.append(TurnLinks(int(linked.of[position]), after, think_ns if after or says_after else 0, *links))
    return turns


def _seat(row: PlannedRow, seats: Seats, past_turns: int, offset: int) -> None:
    """Makes the row one of a conversation that begins at its user's point."""
    turn, position = row.turn, row.position - offset
    assert turn
    turn.of, turn.past = turn.of - past_turns, past_turns
    if seats.past[position]:
        turn.phase = Phase.PRIMER if seats.primers[position] else Phase.SKIPPED
        row.request.output_tokens = min(row.request.output_tokens, 1)
        return
    turn.after = [each for each in turn.after if not seats.past[each - offset]]
    if not turn.after:
        turn.think_ns = int(seats.due_ns[position])
