"""The rules that turn two sides' figures into `worse`, `better` or `unclear`.

Repeats show how much runs vary, and a verdict needs a change beyond that. One run a side cannot show it: its interval
holds only the noise within the runs, while the same server can be tens of percent slower a minute later. So there a
verdict needs the whole interval beyond `DRIFT`, and a smaller change is only said to have happened.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import msgspec

from replay.analyze.diff.resampling import resample
from replay.analyze.diff.side import COMPARED_LATENCIES, FEWEST_ROWS, Compared, Side
from replay.analyze.diff.statistics import ALPHA, BLOCKS, Estimate, block_draws, bootstrap, holm, welch
from replay.analyze.distribution import QUANTILES
from replay.analyze.document import Hidden
from replay.analyze.findings import Code
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.spoils import Spoiled, broke_more, lost_more

METRICS: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in COMPARED_LATENCIES for statistic in ("mean", *QUANTILES)),
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT, Rate.TOTAL, Rate.GOODPUT),
)
HEADLINE: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, each) for each in (Latency.TTFT, Latency.TPOT) for statistic in ("median", "p99")),
    *(LatencyMetric("median", Latency.E2E), Rate.OUTPUT),
)
FEWEST_RUNS = 3  # a side, for Welch's test: two runs say next to nothing of how much runs vary
DRIFT = 1.4  # two runs of one server on busy cores can differ by this factor: see tools/same_server_study.py
_LEAST_WAIT_MS = 5  # a smaller change of the wait is the client's jitter, however large as a share
_B_LOSES, _A_LOSES = 0.001, 0.01  # of the requests. A gets more room, lest a flake there hide a regression


class Method(StrEnum):
    BOOTSTRAP = "bootstrap"
    WELCH = "welch"

    @property
    def least_change(self) -> float:
        """The smallest change that is worth a word."""
        return 0.02 if self is Method.WELCH else 0.05

    @property
    def band(self) -> tuple[float, float]:
        """The changes that are too small for a verdict."""
        return (-self.least_change, self.least_change) if self is Method.WELCH else (1 / DRIFT - 1, DRIFT - 1)


class Verdict(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"


class Reason(StrEnum):
    """Why a change is unclear, unless a finding spoils it. The first three leave it with no interval."""

    NO_VALUE = "no value"
    ZERO = "a value of zero"
    TOO_FEW = "too few requests"
    SMALL = "a small change"
    NOISE = "too much noise"
    ONE_RUN = "one run a side"
    A_LOST = "A lost more requests"
    B_LOST = "B lost more requests"
    BROKEN = "more broken replies"
    CLIENT = "the client may have caused it"


class Change(msgspec.Struct):
    """One metric on both sides. The change and its 95% interval are fractions of A."""

    a: float | None
    b: float | None
    change: float | None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = Verdict.UNCLEAR
    reason: Reason | Code | None = None
    weak: bool = False
    headline: bool = False
    estimate: Hidden[Estimate | None] = None

    @property
    def is_spoiled(self) -> bool:
        return isinstance(self.reason, Code)


@dataclass(frozen=True)
class Contest:
    a: Side
    b: Side
    paired: bool
    spoiled: Spoiled

    @property
    def runs(self) -> list[Compared]:
        return self.a.compared + self.b.compared

    @property
    def method(self) -> Method:
        return Method.WELCH if min(len(self.a.runs), len(self.b.runs)) >= FEWEST_RUNS else Method.BOOTSTRAP

    @property
    def loser(self) -> Side | None:
        """The side that failed or cut off clearly more of its requests, and so cannot win."""
        a, b = self.a.audit.work, self.b.audit.work
        if lost_more(b, a, _B_LOSES):
            return self.b
        return self.a if lost_more(a, b, _A_LOSES) else None

    @cached_property
    def broken(self) -> Side | None:
        """The side with clearly more broken replies, which cannot win either."""
        a, b = self.a.audit.work, self.b.audit.work
        if broke_more(b, a):
            return self.b
        return self.a if broke_more(a, b) else None

    @cached_property
    def headline(self) -> tuple[Metric, ...]:
        for figures in (run.figures for run in self.runs):
            if figures.has(Latency.E2E) and not figures.has(Latency.TTFT):  # its replies came whole
                return LatencyMetric("median", Latency.E2E), LatencyMetric("p99", Latency.E2E), figures.main_rate
        return HEADLINE

    def estimates(self, metrics: list[Metric], dealt: bool = False) -> dict[Metric, Estimate]:
        """Of those metrics that are above zero in every run."""
        a, b = self.a, self.b
        metrics = [metric for metric in metrics if all(min(side.values(metric), default=0) > 0 for side in (a, b))]
        if self.method is Method.WELCH or not metrics:
            return {metric: welch(a.values(metric), b.values(metric)) for metric in metrics}
        of_a = resample(a.compared, metrics, block_draws(0), dealt)
        of_b = resample(b.compared, metrics, block_draws(0 if self.paired else 1), dealt)
        blocks = min(BLOCKS, *(run.samples(metric) for run in self.runs for metric in metrics))
        ratios = {metric: math.log((b.value(metric) or 1) / (a.value(metric) or 1)) for metric in metrics}
        found = {metric: bootstrap(ratios[metric], of_a[metric], of_b[metric], blocks) for metric in metrics}
        return {metric: each for metric, each in found.items() if each}


def judge(contest: Contest, metrics: list[Metric]) -> dict[Metric, Change]:
    changes = {metric: _change(metric, contest) for metric in metrics}
    estimates = contest.estimates([metric for metric, each in changes.items() if not each.reason])
    # Every other metric is held to the strictest of Holm's steps.
    p_values = {metric: len(contest.headline) * found.p_value() for metric, found in estimates.items()}
    p_values |= holm({metric: estimates[metric].p_value() if metric in estimates else 1 for metric in contest.headline})
    for metric, each in changes.items():
        if metric in estimates:
            each.estimate = estimates[metric]
            each.low, each.high = each.estimate.interval()
            each.verdict, each.reason = _verdict(metric, each, p_values[metric], contest)
        else:
            each.reason = each.reason or Reason.ZERO
    if contest.method is Method.BOOTSTRAP:
        _doubt_lone_tails(changes)
    return changes


def _change(metric: Metric, contest: Contest) -> Change:
    before, after = contest.a.value(metric), contest.b.value(metric)
    return Change(
        before,
        after,
        change=after / before - 1 if before and after is not None else None,
        reason=_why_no_interval(metric, contest),
        weak=any(metric in run.figures.weak for run in contest.runs),
        headline=metric in contest.headline,
    )


def _why_no_interval(metric: Metric, contest: Contest) -> Reason | Code | None:
    if metric.quantity in contest.spoiled:
        return contest.spoiled[metric.quantity]
    values = [run.figures.values[metric] for run in contest.runs]
    if None in values:
        return Reason.NO_VALUE
    if 0 in values:
        return Reason.ZERO
    enough = sum if contest.method is Method.WELCH else min
    if any(enough(run.samples(metric) for run in side.compared) < FEWEST_ROWS for side in (contest.a, contest.b)):
        return Reason.TOO_FEW
    return None


def _verdict(metric: Metric, each: Change, p_value: float, contest: Contest) -> tuple[Verdict, Reason | None]:
    assert each.a and each.b and each.change is not None and each.low is not None and each.high is not None
    a, b, least = contest.a, contest.b, contest.method.least_change
    if abs(each.change) < least or is_jitter(metric, abs(each.b - each.a)):
        return Verdict.UNCLEAR, Reason.SMALL
    beyond_least = each.low > least or each.high < -least
    is_clear = p_value < ALPHA if contest.method is Method.WELCH else beyond_least
    if not is_clear:
        return Verdict.UNCLEAR, Reason.NOISE
    b_is_better = each.change > 0 if isinstance(metric, Rate) else each.change < 0
    winner, other = (b, a) if b_is_better else (a, b)
    if winner is contest.broken:
        return Verdict.UNCLEAR, Reason.BROKEN
    if winner is contest.loser:
        return Verdict.UNCLEAR, Reason.A_LOST if winner is a else Reason.B_LOST
    if abs(each.change) - client_share(metric, other, winner) < least:
        return Verdict.UNCLEAR, Reason.CLIENT
    low, high = contest.method.band
    if contest.method is Method.BOOTSTRAP and each.low <= high and each.high >= low:
        return Verdict.UNCLEAR, Reason.ONE_RUN
    return Verdict.BETTER if winner is b else Verdict.WORSE, None


def _doubt_lone_tails(changes: dict[Metric, Change]) -> None:
    """In one run, a few slow moments of the machine decide a weak percentile. It stands only with its median."""
    for metric, each in changes.items():
        if isinstance(metric, Rate) or not each.weak or each.verdict is Verdict.UNCLEAR:
            continue
        if changes[LatencyMetric("median", metric.latency)].verdict is not each.verdict:
            each.verdict, each.reason = Verdict.UNCLEAR, Reason.ONE_RUN


def is_jitter(metric: Metric, difference_ms: float) -> bool:
    return metric.quantity is Latency.WAIT and difference_ms < _LEAST_WAIT_MS


def client_share(metric: Metric, side: Side, other: Side) -> float:
    """By how much the client, and not its server, may have made `side` look worse than `other`, as a fraction."""
    is_rate = isinstance(metric, Rate)
    holds_the_clients_time = is_rate or metric.quantity in (Latency.WAIT, Latency.SESSION)
    had_the_heavier_load = other.audit.client_lost_load and not side.audit.client_lost_load
    if (side.audit.client_lost_load and holds_the_clients_time) or (had_the_heavier_load and not is_rate):
        return math.inf
    if isinstance(metric, Rate) or metric.latency is Latency.SESSION:  # a sum of many requests
        return side.lateness_ms("mean", per_token=False) / (side.value(LatencyMetric("mean", Latency.E2E)) or math.inf)
    late_ms = side.lateness_ms(metric.statistic, per_token=metric.latency is Latency.TPOT)
    return late_ms / (min(side.value(metric) or 0, other.value(metric) or 0) or math.inf)
