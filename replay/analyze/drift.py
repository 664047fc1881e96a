"""Whether a figure was still moving in the steady window, so that a longer run would give another.

The window's requests are cut, in order, into twelve groups. A figure drifts if a line through the groups' values
slopes beyond their scatter, and the last four groups are clearly apart from the first four.
"""

import math
from collections.abc import Iterator

import numpy as np

from replay.analyze.findings import Finding
from replay.analyze.metrics import Floats, Latency, known, total
from replay.analyze.requests import Requests

_GROUPS, _FEWEST_A_GROUP = 12, 5  # fewer groups show no slope, and a smaller one has no steady median
_LEAST_T = 3.5  # Student's t of the slope: a figure that stands still passes it in 6 runs of 1,000
_LEAST_CHANGE = 0.1  # what a short run is promised to be within
_LEAST_MS = {Latency.TTFT: 10, Latency.TPOT: 1, Latency.E2E: 10}  # a busy machine moves them by less
_LEAST_HIT_RATE = 0.05  # a hit rate moves by less with the mix of prompts alone


class Drift(Finding, frozen=True):
    """Each pair is the figure in the window's first third, and in its last."""

    medians_ms: dict[Latency, tuple[float, float]]
    hit_rate: tuple[float, float] | None


def drift_in(requests: Requests, latencies: list[Latency]) -> Iterator[Drift]:
    """`requests` are those of the window that succeeded."""
    requests = requests[np.argsort(requests.sent, kind="stable")]
    medians = {}
    for latency in latencies:
        values = known(requests.latency(latency))
        if len(values) < _GROUPS * _FEWEST_A_GROUP:
            continue
        ends = _ends(np.array([np.median(group) for group in np.array_split(values, _GROUPS)]))
        if ends and abs(ends[1] - ends[0]) > max(_LEAST_CHANGE * min(ends), _LEAST_MS[latency]):
            medians[latency] = ends
    hit_rate = _hit_rates(requests[(requests.cached >= 0) & (requests.tokens_in > 0)])
    if medians or hit_rate:
        yield Drift(medians, hit_rate)


def _hit_rates(requests: Requests) -> tuple[float, float] | None:
    if len(requests) < _GROUPS * _FEWEST_A_GROUP:
        return None
    groups = zip(np.array_split(requests.cached, _GROUPS), np.array_split(requests.tokens_in, _GROUPS), strict=True)
    ends = _ends(np.array([total(cached) / total(tokens) for cached, tokens in groups]))
    return ends if ends and abs(ends[1] - ends[0]) > _LEAST_HIT_RATE else None


def _ends(values: Floats) -> tuple[float, float] | None:
    """The means of the first and of the last third of the groups' values, or None if they have no trend."""
    if not np.ptp(values):
        return None
    correlation = np.corrcoef(np.arange(_GROUPS), values)[0, 1]
    least_correlation = _LEAST_T / math.sqrt(_LEAST_T**2 + _GROUPS - 2)  # the one whose slope has that t
    if abs(correlation) < least_correlation:
        return None
    return float(values[: _GROUPS // 3].mean()), float(values[-_GROUPS // 3 :].mean())
