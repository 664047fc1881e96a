"""An SLO with the share of requests that must meet it, and the point at which a run no longer can."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from replay.analyze.metrics import measure_records
from replay.analyze.slo import Slo
from replay.run import Progress
from replay.trace.outcome import Stop, StopReason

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
        misses, worst_lag_ms = 0, 0.0

        def watch(progress: Progress) -> Stop | None:
            nonlocal misses, worst_lag_ms
            ended = measure_records(progress.records())
            worst_lag_ms = float(ended.lag.max(initial=worst_lag_ms))
            ttft_ms, e2e_ms = (limit and limit + worst_lag_ms for limit in (self.slo.ttft_ms, self.slo.e2e_ms))
            misses += int((~ended.meets(Slo(ttft_ms, self.slo.tpot_ms, e2e_ms))).sum())
            if misses < self.misses_hopeless(progress.total) or progress.finished == progress.total:
                return None
            # If all have failed, that is no matter of latency, and the run's own check will name the cause.
            if progress.failed == progress.finished:
                return None
            return Stop(StopReason.HOPELESS, f"{misses:,} requests had already missed the SLO")

        return watch
