"""The rules that turn two sides' figures into `worse`, `better` or `unclear`."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from replay.analyze.diff.resampling import resample
from replay.analyze.diff.side import COMPARED_LATENCIES, FEWEST_ROWS, Side
from replay.analyze.diff.statistics import ALPHA, BLOCKS, Estimate, block_draws, bootstrap, holm, welch
from replay.analyze.distribution import QUANTILES
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate

METRICS: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in COMPARED_LATENCIES for statistic in ("mean", *QUANTILES)),
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT, Rate.TOTAL, Rate.GOODPUT),
)
HEADLINE: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, each) for each in (Latency.TTFT, Latency.TPOT) for statistic in ("median", "p99")),
    *(LatencyMetric("median", Latency.E2E), Rate.OUTPUT),
)
FEWEST_RUNS = 3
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
    CLIENT = "the client may have caused it"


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
    estimate: Estimate | None = None

    def as_json(self) -> dict[str, Any]:
        return {name: msgspec.to_builtins(value) for name, value in vars(self).items() if name != "estimate"}


def method_for(a: Side, b: Side) -> Method:
    return Method.WELCH if min(len(a.runs), len(b.runs)) >= FEWEST_RUNS else Method.BOOTSTRAP


def losing_side(a: Side, b: Side) -> Side | None:
    """The one that failed or cut off clearly more of its requests. A gets more room, lest a flake hide a regression."""
    extra = b.lost_share() - a.lost_share()
    return b if extra > 0.001 else a if -extra > 0.01 else None


def judge(a: Side, b: Side, metrics: list[Metric], paired: bool) -> dict[Metric, Change]:
    method, headline = method_for(a, b), _headline(a, b)
    changes = {metric: _change(metric, a, b, metric in headline) for metric in metrics}
    estimates = estimate([metric for metric, each in changes.items() if not each.reason], a, b, paired)
    # Every other metric is held to the strictest of Holm's steps.
    p_values = {metric: len(headline) * found.p_value() for metric, found in estimates.items()}
    p_values |= holm({metric: estimates[metric].p_value() if metric in estimates else 1 for metric in headline})
    for metric, each in changes.items():
        if metric in estimates:
            each.estimate = estimates[metric]
            each.low, each.high = low, high = estimates[metric].interval()
            beyond_least = low > method.least_change or high < -method.least_change
            significant = p_values[metric] < ALPHA if method is Method.WELCH else beyond_least
            each.verdict, each.reason = _verdict(metric, each, significant, a, b)
        else:
            each.reason = each.reason or Reason.ZERO
    return changes


def _headline(a: Side, b: Side) -> tuple[Metric, ...]:
    for figures in (run.figures for run in (*a.runs, *b.runs)):
        if figures.has(Latency.E2E) and not figures.has(Latency.TTFT):  # its replies came whole
            return LatencyMetric("median", Latency.E2E), LatencyMetric("p99", Latency.E2E), figures.main_rate
    return HEADLINE


def _change(metric: Metric, a: Side, b: Side, headline: bool) -> Change:
    """With the reason why no interval can be given, if none can."""
    values = [run.figures.value(metric) for run in (*a.runs, *b.runs)]
    enough = sum if method_for(a, b) is Method.WELCH else min
    too_few = any(enough(run.samples(metric) for run in side.runs) < FEWEST_ROWS for side in (a, b))
    reason = Reason.NO_VALUE if None in values else Reason.ZERO if 0 in values else Reason.TOO_FEW if too_few else None
    before, after = a.value(metric), b.value(metric)
    change = after / before - 1 if before and after is not None else None
    weak = any(run.figures.is_weak(metric) for run in (*a.runs, *b.runs))
    return Change(before, after, change, reason=reason, weak=weak, headline=headline)


def estimate(metrics: list[Metric], a: Side, b: Side, paired: bool, dealt: bool = False) -> dict[Metric, Estimate]:
    """Of those metrics that are above zero in every run."""
    metrics = [metric for metric in metrics if all(min(side.values(metric), default=0) > 0 for side in (a, b))]
    if method_for(a, b) is Method.WELCH or not metrics:
        return {metric: welch(a.values(metric), b.values(metric)) for metric in metrics}
    of_a = resample(a.runs, metrics, block_draws(0), dealt)
    of_b = resample(b.runs, metrics, block_draws(0 if paired else 1), dealt)
    blocks = min(BLOCKS, *(run.samples(metric) for run in (*a.runs, *b.runs) for metric in metrics))
    ratios = {metric: math.log((b.value(metric) or 1) / (a.value(metric) or 1)) for metric in metrics}
    found = {metric: bootstrap(ratios[metric], of_a[metric], of_b[metric], blocks) for metric in metrics}
    return {metric: each for metric, each in found.items() if each}


def is_jitter(metric: Metric, difference_ms: float) -> bool:
    return isinstance(metric, LatencyMetric) and metric.latency is Latency.WAIT and difference_ms < _LEAST_WAIT_MS


def client_share(metric: Metric, side: Side, other: Side) -> float:
    """By how much the client, and not its server, may have made `side` look worse than `other`, as a fraction."""
    latency = None if isinstance(metric, Rate) else metric.latency
    holds_the_clients_time = latency in (None, Latency.WAIT, Latency.SESSION)
    had_the_heavier_load = other.load_spoilt and not side.load_spoilt
    if (side.load_spoilt and holds_the_clients_time) or (latency and had_the_heavier_load):
        return math.inf
    if isinstance(metric, Rate) or latency is Latency.SESSION:  # a sum of many requests
        return side.lateness_ms("mean", per_token=False) / (side.value(LatencyMetric("mean", Latency.E2E)) or math.inf)
    late_ms = side.lateness_ms(metric.statistic, per_token=metric.latency is Latency.TPOT)
    return late_ms / (min(side.value(metric) or 0, other.value(metric) or 0) or math.inf)


def _verdict(metric: Metric, each: Change, significant: bool, a: Side, b: Side) -> tuple[Verdict, Reason | None]:
    assert each.a and each.b and each.change is not None
    least = method_for(a, b).least_change
    if abs(each.change) < least or is_jitter(metric, abs(each.b - each.a)):
        return Verdict.UNCLEAR, Reason.SMALL
    if not significant:
        return Verdict.UNCLEAR, Reason.NOISE
    winner = b if (each.change > 0) == isinstance(metric, Rate) else a
    if winner is losing_side(a, b):
        return Verdict.UNCLEAR, Reason.A_LOST if winner is a else Reason.B_LOST
    if abs(each.change) - client_share(metric, a if winner is b else b, winner) < least:
        return Verdict.UNCLEAR, Reason.CLIENT
    return Verdict.BETTER if winner is b else Verdict.WORSE, None
