"""The driver's side of a run: hands out rows, takes in the shards' news, and decides when all must stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from replay.errors import InputError
from replay.run.plan.feed import Feed
from replay.run.shard.messages import Row, Stop, Timing, Update

_LOCAL_STOPS = ("duration",)  # each shard comes to these by itself, and lets its requests finish


@dataclass
class Progress:
    total: int
    elapsed_s: float = 0.0
    finished: int = 0
    failed: int = 0
    in_flight: int = 0
    tokens: int = 0
    last_error: str = ""
    timings: list[Timing] = field(default_factory=list)  # of the requests that finished since the last call


@dataclass(frozen=True)
class Watcher:
    """Those who follow a run. `progress` is called between sends, some fifty times a second, so it must be quick."""

    notify: Callable[[str], None] = lambda message: None
    progress: Callable[[Progress], Stop | None] = lambda progress: None  # a Stop ends the run


class Hub:
    def __init__(
        self, feed: Feed, shards: int, total: int, watcher: Watcher, keep: Callable[[bytes], Stop | None]
    ) -> None:
        self.stop: Stop | None = None  # all shards must end now
        self.local_stop: Stop | None = None
        self.bad_input: InputError | None = None
        self.latest = [Update() for _ in range(shards)]
        self.start_ns: int | None = None
        self.on_start: Callable[[int], None] = lambda unix_ns: None
        self.progress = Progress(total)
        self._feed, self._watcher, self._keep = feed, watcher, keep

    def halt(self, stop: Stop | None) -> None:
        self.stop = self.stop or stop

    def rows_for(self, shard: int) -> list[Row] | None:
        try:
            return self._feed.rows_for(shard)
        except InputError as error:
            self.bad_input = error
            self.halt(Stop("bad_trace", str(error)))
            return None

    def start(self, lead_ns: int) -> int:
        """Sets the start a little ahead, and gives it on this machine's monotonic clock."""
        self.start_ns, unix_ns = time.monotonic_ns() + lead_ns, time.time_ns() + lead_ns
        self.on_start(unix_ns)
        return self.start_ns

    def take(self, shard: int, update: Update) -> None:
        self.latest[shard] = update
        self.halt(self._keep(update.frames))
        if update.stop and update.stop.reason in _LOCAL_STOPS:
            self.local_stop = update.stop
        elif update.stop and not update.in_flight:
            self.halt(update.stop)
        if self.start_ns is None:
            return
        progress = self.progress
        progress.elapsed_s = max(0, time.monotonic_ns() - self.start_ns) / 1e9
        progress.finished += len(update.timings)
        errors = [timing.error for timing in update.timings if timing.error]
        progress.failed += len(errors)
        progress.last_error = errors[-1] if errors else progress.last_error
        progress.in_flight = sum(each.in_flight for each in self.latest)
        progress.tokens = sum(each.tokens for each in self.latest)
        progress.timings = update.timings
        self.halt(self._watcher.progress(progress))


class DirectLink:
    """The link of a shard in the driver's own process."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def rows(self) -> list[Row] | None:
        return self._hub.rows_for(0)

    def start_ns(self) -> int:
        return self._hub.start(lead_ns=3_000_000)

    def report(self, update: Update) -> Stop | None:
        self._hub.take(0, update)
        return self._hub.stop
