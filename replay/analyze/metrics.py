"""The metrics' names, and the kinds of array that hold them. `measures` defines them."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

MS = 1e6  # nanoseconds


class Latency(StrEnum):
    """The value is its name in JSON keys, and the attribute of `Measures` that holds it."""

    TTFT = "ttft"
    TTFA = "ttfa"  # to the first output that is not reasoning
    TPOT = "tpot"
    ITL = "itl"
    E2E = "e2el"
    SESSION = "session"  # of a conversation, so it is in `sessions` and not in `Measures`
    WAIT = "wait"
    LAG = "lag"

    @property
    def label(self) -> str:
        return self.value if self in (Latency.SESSION, Latency.WAIT, Latency.LAG) else self.name


class Rate(StrEnum):
    REQUESTS = "request_throughput"
    GOODPUT = "request_goodput"
    INPUT = "input_throughput"
    OUTPUT = "output_throughput"
    TOTAL = "total_token_throughput"

    @property
    def key(self) -> str:
        return self.value

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")


@dataclass(frozen=True)
class LatencyMetric:
    statistic: str  # such as `mean` or `p99`
    latency: Latency

    @property
    def key(self) -> str:
        return f"{self.statistic}_{self.latency}_ms"

    @property
    def label(self) -> str:
        return f"{self.statistic} {self.latency.label}"


Metric = LatencyMetric | Rate
