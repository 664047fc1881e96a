"""An SLO with the share of requests that must meet it, and the point at which a run no longer can."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from replay.analyze.slo import Slo
from replay.run.shard.messages import Stop, Timing
from replay.run.workers.coordinator import Progress

_SPARE_MISSES = 10  # a run is cut only well after it has failed, so that it still shows the server's pace


@dataclass(frozen=True)
class Goal:
    slo: Slo
    attainment: float

    def __str__(self) -> str:
        return f"{self.slo} for {self.attainment * 100:.10g}% of requests"

    def misses_allowed(self, requests: int) -> int:
        return math.floor(round(requests * (1 - self.attainment), 6))

    def misses_hopeless(self, requests: int) -> int:
        return self.misses_allowed(requests) + _SPARE_MISSES

    def cutoff(self) -> Callable[[Progress], Stop | None]:
        """Watches one run. Misses that the client's own lateness could explain do not count."""
        misses = worst_lag_ns = 0

        def watch(progress: Progress) -> Stop | None:
            nonlocal misses, worst_lag_ns
            for timing in progress.timings:
                worst_lag_ns = max(worst_lag_ns, timing.lag_ns)
                misses += self._missed(timing, timing.wait_ns - worst_lag_ns)
            if misses < self.misses_hopeless(progress.total) or progress.finished == progress.total:
                return None
            # If all have failed, that is no matter of latency, and the run's own check will name the cause.
            if progress.failed == progress.finished:
                return None
            return Stop("hopeless", f"{misses:,} requests had already missed the SLO")

        return watch

    def _missed(self, timing: Timing, wait_ns: int) -> bool:
        limits = (
            (timing.ttft_ns, wait_ns, self.slo.ttft_ms),
            (timing.tpot_ns, 0, self.slo.tpot_ms),
            (timing.e2e_ns, wait_ns, self.slo.e2e_ms),
        )
        return timing.error is not None or any(ns and ms and ns + wait > ms * 1e6 for ns, wait, ms in limits)
