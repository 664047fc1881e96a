"""Cuts a level of a search short once it can no longer meet the SLO."""

import math
from collections.abc import Sequence

import numpy as np

from replay.analyze.capacity import Goal
from replay.analyze.metrics import Latency, total
from replay.analyze.requests import measure_records
from replay.analyze.slo import misses_allowed
from replay.analyze.standing import strains_of
from replay.run import Progress
from replay.settings import Load
from replay.trace.outcome import Stop, StopReason

SPARE_MISSES = 10  # a run is cut only well after it has failed, so that it still shows the server's pace
OPEN_RAMP = 0.1  # of an open loop: the most that is taken for its ramp-up, which otherwise ends with the first reply
CLOSED_LEAST = 0.25  # of a closed loop: it runs for at least this long, since its users start in step


class Cutoff:
    """Watches one run. Misses in its ramp-up do not count, nor those that the client's own lateness could explain."""

    def __init__(self, goal: Goal, load: Load, rows: int, tags: Sequence[str | None] = ()) -> None:
        """`tags` are those of the trace's rows, if the SLO needs them."""
        self._goal, self._load, self._tags = goal, load, tags
        self._rows = math.inf if load.loop else rows
        self._slo = goal.slo.only(lambda limit: limit.latency is not Latency.ITL)  # gaps take too long to go through
        self._shares = [clause.share(goal.attainment) for clause in self._slo.clauses()]
        self._about, self._missed, self._missed_in_ramp = np.zeros((3, len(self._shares)), int)  # for each clause
        self._ended, self._worst_lag_ms = 0, 0.0
        self._ramp_ms = self._expected(0) / load.rate * OPEN_RAMP * 1e3 if load.rate else math.inf

    def __call__(self, progress: Progress) -> Stop | None:
        if not self._count(progress):
            return None
        # If all have failed, that is no matter of latency, and the run's own check will name the cause.
        if progress.finished in (progress.total, progress.failed):
            return None
        expected = max(self._expected(progress.elapsed_s), self._ended + progress.in_flight)
        # A run that was all ramp-up has no steady window, and is judged whole. Its drain would be the longest of all.
        was_all_ramp = min(progress.elapsed_s, self._ramp_ms / 1e3) >= (self._load.duration_s or math.inf)
        misses = self._missed + self._missed_in_ramp if was_all_ramp else self._missed
        if self._load.concurrency and self._ended < CLOSED_LEAST * expected and not was_all_ramp:
            return None
        for share, about, missed in zip(self._shares, self._about, misses, strict=True):
            if missed >= misses_allowed(math.ceil(expected * about / self._ended), share) + SPARE_MISSES:
                return Stop(StopReason.HOPELESS, f"{missed:,} requests had already missed the SLO")
        return None

    def _count(self, progress: Progress) -> bool:
        """Counts the requests that have ended since the last call, and says whether there were any."""
        if not (records := progress.records_by_row()):
            return False
        tags = [self._tags[row % len(self._tags)] for row in records] if self._tags else []
        new = measure_records([*records.values()], tags)
        self._worst_lag_ms = new.lag.max(where=new.lag > 0, initial=self._worst_lag_ms)
        self._ended += len(new)
        if self._ended >= (self._load.concurrency or 1):
            self._ramp_ms = float(np.fmin(self._ramp_ms, np.fmax.reduce(new.end)))
        for index, clause in enumerate(self._slo.lenient(self._worst_lag_ms).clauses()):
            strains = strains_of(clause, new)
            self._about[index] += total(~np.isnan(strains))
            self._missed[index] += total((strains > 1) & (new.due >= self._ramp_ms))
            self._missed_in_ramp[index] += total((strains > 1) & (new.due < self._ramp_ms))
        return True

    def _expected(self, elapsed_s: float) -> float:
        """About how many requests the whole run sends."""
        duration_s = self._load.duration_s or math.inf
        rate = self._load.rate or self._ended / max(elapsed_s, 1e-9)
        return max(min(self._rows, rate * duration_s), self._ended)
