"""The metrics' names, and the kinds of array that hold them. `requests` defines them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.floating[Any]]
Integers = npt.NDArray[np.signedinteger[Any]]
Mask = npt.NDArray[np.bool_]

MS = 1e6  # nanoseconds


class Latency(StrEnum):
    """The value is its name in JSON keys, and the attribute of `Requests` that holds it."""

    TTFT = "ttft"
    TTFA = "ttfa"  # to the first output that is not reasoning
    TPOT = "tpot"
    ITL = "itl"
    E2E = "e2el"
    SESSION = "session"  # of a conversation, so it is in `sessions` and not in `Requests`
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
    def quantity(self) -> "Rate":
        return self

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
    def quantity(self) -> Latency:
        return self.latency

    @property
    def label(self) -> str:
        return f"{self.statistic} {self.latency.label}"

    def __str__(self) -> str:
        return self.key


Metric = LatencyMetric | Rate
Quantity = Latency | Rate  # what a metric measures, whichever statistic it takes of that


def total(counts: Floats | Integers | Mask, where: Mask | bool = True) -> int:
    """The exact sum of counts, of which an unknown one adds nothing."""
    if counts.dtype == bool:
        return int(np.count_nonzero(counts if where is True else np.logical_and(counts, where)))
    if where is True:
        everything = counts.sum(dtype=np.float64)  # which is quicker, where none is unknown
        if not np.isnan(everything):
            return round(float(everything))
    return round(float(counts.sum(dtype=np.float64, where=~np.isnan(counts) & where)))


def all_hold(verdicts: Iterable[bool | None]) -> bool | None:
    """As `all`, where None is unknown: one that is False decides, and otherwise one that is unknown does."""
    seen = set(verdicts)
    if False in seen:
        return False
    return None if None in seen else True


def known(values: Floats) -> Floats:
    """Without the NaNs."""
    missing = np.isnan(values)
    return values[~missing] if missing.any() else values


def elapsed(since: Floats, until: Floats) -> Floats:
    """Between two times in ms, to the nanosecond at which they were stored: 200 ms never becomes 200.00000000001."""
    difference = until - since
    return difference.round(6, out=difference)
