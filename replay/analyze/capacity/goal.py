"""An SLO with the share of requests that must meet it, and the point at which a run no longer can."""

import math
from dataclasses import dataclass

from replay.analyze.slo import Slo
from replay.errors import InputError, setting

_SPARE_MISSES = 10  # a run is cut only well after it has failed, so that it still shows the server's pace


@dataclass(frozen=True)
class Goal:
    slo: Slo
    attainment: float

    def __post_init__(self) -> None:
        if not 0 < self.attainment <= 1:
            raise InputError(f"{setting('attainment')} must be above 0 and at most 100%, such as 0.99.")

    def __str__(self) -> str:
        return f"{self.slo} for {self.attainment * 100:.10g}% of requests"

    def misses_allowed(self, requests: int) -> int:
        return math.floor(round(requests * (1 - self.attainment), 6))

    def misses_hopeless(self, requests: int) -> int:
        return self.misses_allowed(requests) + _SPARE_MISSES
