"""The driver's side of a run: hands out rows, journals the shards' news, and decides when all must stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from replay.errors import InputError, setting
from replay.run.plan import Feed
from replay.run.shard import NEVER, Plan, RowBatch, Slot, SlotChanges, Update
from replay.run.workers.slots import Slots
from replay.trace.journal import Journal, Kind, decode_record, frame, frames, journal_path
from replay.trace.outcome import Record, Status, Stop, StopReason

_OWN_LEAD_NS = 2_000_000  # a shard in this process sleeps for no longer than half of this
_FEWEST_FAILURES = 10  # to stop for: with fewer, chance would stop runs that fail half as often as the limit


@dataclass
class Progress:
    total: int | None  # None if the run loops
    duration_s: float | None = None  # after which nothing more is sent
    span_s: float | None = None  # by when the last request of an open loop arrives
    elapsed_s: float = 0.0
    finished: int = 0
    failed: int = 0
    in_flight: int = 0
    tokens: int = 0
    last_error: str = ""
    frames: bytes = b""

    def records(self, most: int | None = None) -> list[Record]:
        """Of the requests that have finished since the last call, or of the first so many."""
        return [*self.records_by_row(most).values()]

    def records_by_row(self, most: int | None = None) -> dict[int, Record]:
        """The same, by position in the result, where each pass of a loop follows the last."""
        records: dict[int, Record] = {}
        for _, row, start, end in frames(self.frames):
            if len(records) == most:
                break
            record = decode_record(self.frames[start:end])
            is_primer = (record.scheduled_ns or 0) < 0
            if record.status not in (Status.INTERRUPTED, Status.UNSENT) and not is_primer:
                records[row] = record
        return records


@dataclass(frozen=True)
class Watcher:
    """Those who follow a run. `progress` is called between sends, some fifty times a second, so it must be quick."""

    notify: Callable[[str], None] = lambda message: None
    progress: Callable[[Progress], Stop | None] = lambda progress: None  # a Stop ends the run


class Coordinator:
    def __init__(
        self,
        feed: Feed,
        plans: list[Plan],
        max_idle_ns: int | None,
        progress: Progress,
        watcher: Watcher,
        journal: Journal,
        before_start: Callable[[], None],
        most_failing: float | None,
    ) -> None:
        self.stop: Stop | None = None  # all shards must end now
        self.out_of_time: Stop | None = None  # each shard comes to this by itself, and lets its requests finish
        self.latest = [Update() for _ in plans]
        total, free = (plans[0].slots or 0, plans[0].free_slots) if plans[0].shared else (0, 0)
        self.slots = Slots(total, free, feed.dealing, plans[0].closed_loop)
        self.skipped_ns = 0  # by which the schedule is ahead of the clock
        self._max_idle_ns = max_idle_ns
        self._grants = [0] * len(plans)  # how many slots each shard has been given
        self.start_ns: int | None = None
        self.progress = progress
        self._feed, self._watcher, self._journal = feed, watcher, journal
        self._before_start, self._most_failing = before_start, most_failing
        self._finished_tokens = 0

    def halt(self, stop: Stop | None) -> None:
        self.stop = self.stop or stop

    def rows_for(self, shard: int) -> RowBatch:
        try:
            return self._feed.rows_for(shard)
        except InputError as error:
            self.halt(Stop(StopReason.BAD_TRACE, error.message))
            return RowBatch(last=True)

    def start(self, lead_ns: int) -> int:
        """Sets the start a little ahead, and gives it on this machine's monotonic clock."""
        self._before_start()
        self.start_ns, unix_ns = time.monotonic_ns() + lead_ns, time.time_ns() + lead_ns
        self.halt(self.keep(frame(Kind.METADATA, {"started_unix_ns": unix_ns})))
        return self.start_ns

    def schedule_ns(self) -> int | None:
        """The time on the shards' schedule, once the run has started."""
        return None if self.start_ns is None else time.monotonic_ns() - self.start_ns + self.skipped_ns

    def grants(self, lead_ns: int) -> dict[int, list[Slot]]:
        """The slots that each shard gets now, which are those that it needs within that time."""
        now_ns = self.schedule_ns()
        grants: dict[int, list[Slot]] = {}
        for shard, slot in self.slots.grants(-1 if now_ns is None else now_ns + lead_ns):
            grants.setdefault(shard, []).append(slot)
            self._grants[shard] += 1
        return grants

    def skip_idle_time(self, lead_ns: int) -> bool:
        """Moves the schedule ahead, if no shard has anything in flight and the wait would be too long.

        Old news does no harm: a shard sends nothing before the time that it named, unless it gets a slot. So all
        slots that can be granted must have been.
        """
        if self._max_idle_ns is None or self.start_ns is None:
            return False
        since_ns, due_ns = 0, NEVER
        for update, grants in zip(self.latest, self._grants, strict=True):
            if update.idleness is None or not (update.done or update.idleness.grants == grants):
                return False
            since_ns = max(since_ns, update.idleness.since_ns)
            if not update.done:
                due_ns = min(due_ns, update.idleness.due_ns)
        send_ns = max(since_ns + self._max_idle_ns, time.monotonic_ns() - self.start_ns + lead_ns)
        if due_ns == NEVER or due_ns - send_ns <= self.skipped_ns:
            return False
        self.skipped_ns = due_ns - send_ns
        return True

    def keep(self, data: bytes) -> Stop | None:
        """A journal that cannot be written is a reason to stop, not an exception in the middle of a send."""
        try:
            self._journal.append(data)
        except OSError as error:
            path = journal_path(self._journal.result)
            return Stop(StopReason.JOURNAL_FAILED, f"{path} could not be written ({error.strerror})")
        return None

    def take(self, shard: int, update: Update) -> None:
        self.latest[shard] = update
        self.halt(self.keep(update.frames))
        for note in update.notes:
            self._watcher.notify(note)
        if update.stop and update.stop.reason is StopReason.DURATION:
            self.out_of_time = update.stop
        elif update.stop and not update.in_flight:
            self.halt(update.stop)
        if self.start_ns is None:
            return
        self._finished_tokens += update.tokens
        progress = self.progress
        progress.elapsed_s = max(0, time.monotonic_ns() - self.start_ns) / 1e9
        progress.finished += update.finished
        progress.failed += update.failed
        progress.last_error, progress.frames = update.last_error or progress.last_error, update.frames
        progress.in_flight = sum(each.in_flight for each in self.latest)
        progress.tokens = self._finished_tokens + sum(each.streaming_tokens for each in self.latest)
        self.halt(self._watcher.progress(progress))
        if update.failed and self._most_failing is not None:
            self.halt(self._too_many_failures(self._most_failing))

    def _too_many_failures(self, share: float) -> Stop | None:
        """Those in flight count as sound, since failures come back sooner than replies do."""
        progress = self.progress
        failed, begun = progress.failed, progress.finished + progress.in_flight
        is_ending = self.out_of_time or begun == progress.total  # nothing more would be sent anyway
        if failed < _FEWEST_FAILURES or failed <= share * begun or is_ending:
            return None
        limit = setting("stop_at_error_rate", share)
        return Stop(StopReason.ERROR_RATE, f"{failed:,} of the first {begun:,} requests failed, which is over {limit}")


class DirectLink:
    """The link of the only shard, in the driver's own process."""

    wake_fd: int | None = None

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @property
    def skipped_ns(self) -> int:
        return self._coordinator.skipped_ns

    def rows(self) -> RowBatch:
        return self._coordinator.rows_for(0)

    def start_ns(self) -> int:
        return self._coordinator.start(_OWN_LEAD_NS)

    def sync_slots(self, changes: SlotChanges) -> list[Slot]:
        self._coordinator.slots.take(0, changes)
        return self._coordinator.grants(_OWN_LEAD_NS).get(0, [])

    def report(self, update: Update) -> Stop | None:
        self._coordinator.take(0, update)
        self._coordinator.skip_idle_time(_OWN_LEAD_NS)
        return self._coordinator.stop
