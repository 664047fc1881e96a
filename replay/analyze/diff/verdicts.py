"""The rules that turn two sides' figures into `worse`, `better` or `unclear`."""

import math
from dataclasses import dataclass
from enum import StrEnum

from replay.analyze.diff.side import COMPARED_LATENCIES, Side, resample
from replay.analyze.diff.statistics import ALPHA, BLOCKS, Estimate, block_draws, bootstrap, holm, welch
from replay.analyze.distribution import QUANTILES
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate

METRICS: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in COMPARED_LATENCIES for statistic in ("mean", *QUANTILES)),
    *(Rate.REQUESTS, Rate.OUTPUT, Rate.TOTAL, Rate.GOODPUT),
)
HEADLINE: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, each) for each in (Latency.TTFT, Latency.TPOT) for statistic in ("median", "p99")),
    *(LatencyMetric("median", Latency.E2E), Rate.OUTPUT),
)
FEWEST_RUNS = 3
FEWEST_ROWS = 2 * BLOCKS
_LEAST_WAIT_MS = 5  # a smaller change of the wait is the client's jitter, however large as a share


class Method(StrEnum):
    BOOTSTRAP = "bootstrap"
    WELCH = "welch"

    @property
    def least_change(self) -> float:
        return 0.02 if self is Method.WELCH else 0.05


class Verdict(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"


class Reason(StrEnum):
    """Why a change is unclear. The first three leave it with no interval."""

    NO_VALUE = "no value"
    ZERO = "a value of zero"
    TOO_FEW = "too few requests"
    SMALL = "a small change"
    NOISE = "too much noise"
    A_LOST = "A lost more requests"
    B_LOST = "B lost more requests"


@dataclass
class Change:
    """One metric on both sides. The change and its 95% interval are fractions of A."""

    a: float | None
    b: float | None
    change: float | None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = Verdict.UNCLEAR
    reason: Reason | None = None
    weak: bool = False
    headline: bool = False


def method_for(a: Side, b: Side) -> Method:
    return Method.WELCH if min(len(a.runs), len(b.runs)) >= FEWEST_RUNS else Method.BOOTSTRAP


def losing_side(a: Side, b: Side) -> Side | None:
    """The one that failed or cut off clearly more of its requests. A gets more room, lest a flake hide a regression."""
    extra = b.lost_share() - a.lost_share()
    return b if extra > 0.001 else a if -extra > 0.01 else None


def judge(a: Side, b: Side, metrics: list[Metric], paired: bool) -> dict[Metric, Change]:
    method, changes = method_for(a, b), {metric: _change(metric, a, b) for metric in metrics}
    estimates = _estimates({metric: each for metric, each in changes.items() if not each.reason}, a, b, paired)
    # Every other metric is held to the strictest of Holm's steps.
    p_values = {metric: len(HEADLINE) * estimate.p_value() for metric, estimate in estimates.items()}
    p_values |= holm({metric: estimates[metric].p_value() if metric in estimates else 1 for metric in HEADLINE})
    for metric, each in changes.items():
        if metric in estimates:
            each.low, each.high = low, high = estimates[metric].interval()
            beyond_least = low > method.least_change or high < -method.least_change
            significant = p_values[metric] < ALPHA if method is Method.WELCH else beyond_least
            each.verdict, each.reason = _verdict(metric, each, significant, a, b)
        else:
            each.reason = each.reason or Reason.ZERO
    return changes


def _change(metric: Metric, a: Side, b: Side) -> Change:
    """With the reason why no interval can be given, if none can."""
    values = [run.figures.value(metric) for run in (*a.runs, *b.runs)]
    enough = sum if method_for(a, b) is Method.WELCH else min
    too_few = any(enough(run.samples(metric) for run in side.runs) < FEWEST_ROWS for side in (a, b))
    reason = Reason.NO_VALUE if None in values else Reason.ZERO if 0 in values else Reason.TOO_FEW if too_few else None
    before, after = a.value(metric), b.value(metric)
    change = after / before - 1 if before and after is not None else None
    weak = any(run.figures.is_weak(metric) for run in (*a.runs, *b.runs))
    return Change(before, after, change, reason=reason, weak=weak, headline=metric in HEADLINE)


def _estimates(changes: dict[Metric, Change], a: Side, b: Side, paired: bool) -> dict[Metric, Estimate]:
    if method_for(a, b) is Method.WELCH or not changes:
        return {metric: welch(a.values(metric), b.values(metric)) for metric in changes}
    of_a, of_b = resample(a.runs, block_draws(0)), resample(b.runs, block_draws(0 if paired else 1))
    found = {key: bootstrap(math.log1p(each.change or 0), of_a[key], of_b[key]) for key, each in changes.items()}
    return {metric: estimate for metric, estimate in found.items() if estimate}


def _verdict(metric: Metric, each: Change, significant: bool, a: Side, b: Side) -> tuple[Verdict, Reason | None]:
    assert each.a and each.b and each.change is not None
    is_wait = isinstance(metric, LatencyMetric) and metric.latency is Latency.WAIT
    if abs(each.change) < method_for(a, b).least_change or (is_wait and abs(each.b - each.a) < _LEAST_WAIT_MS):
        return Verdict.UNCLEAR, Reason.SMALL
    if not significant:
        return Verdict.UNCLEAR, Reason.NOISE
    winner = b if (each.change > 0) == isinstance(metric, Rate) else a
    if winner is losing_side(a, b):
        return Verdict.UNCLEAR, Reason.A_LOST if winner is a else Reason.B_LOST
    return Verdict.BETTER if winner is b else Verdict.WORSE, None
