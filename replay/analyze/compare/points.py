"""A configuration at one load: its speed and cost in the steady window, and whether it met the SLO."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import msgspec

from replay.analyze.capacity import Step
from replay.analyze.checks import Audit, pooled
from replay.analyze.document import Hidden, IfAny, Inline
from replay.analyze.findings import Code
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate, all_hold
from replay.analyze.report import Report
from replay.settings import Load

TTFT, TPOT, E2E = (LatencyMetric("median", each) for each in (Latency.TTFT, Latency.TPOT, Latency.E2E))
_EXPORTED: tuple[Metric, ...] = (
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT),
    *(LatencyMetric(statistic, each.latency) for each in (TTFT, TPOT, E2E) for statistic in ("median", "p99")),
)


class Hardware(msgspec.Struct, frozen=True):
    gpus: float
    gpu_hour_price: float | None


class Point(msgspec.Struct, kw_only=True):
    """Its figures are the means of its runs'. Without a steady window it has latencies, but no throughput or cost."""

    name: Hidden[str]  # of its configuration
    hardware: Hidden[Hardware]
    tokens: Hidden[Rate]  # those that are paid for: the output, or for work that has none the input
    labels: IfAny[dict[str, str] | None] = None
    load: str
    concurrency: int | None
    users: Hidden[float | None]  # of those, as many as the trace had conversations for
    rate: float | None  # that the server got
    tokens_per_s_per_user: float | None
    p90_interactivity: float | None
    tokens_per_s_per_gpu: float | None
    cost_per_million_tokens: float | None
    joules_per_million_tokens: float | None
    on_frontier: bool = False
    meets_slo: bool | None
    slo_attainment: float | None
    values: Inline[dict[Metric, float | None]]
    error_rate: float
    spoiled: dict[Metric, Code] = {}  # beside the other points
    slo_spoiled: Hidden[bool] = False  # the SLO limits one of those
    runs: list[str]
    reports: Hidden[list[Report]]
    audit: Hidden[Audit]

    @classmethod
    def of(cls, name: str, hardware: Hardware, tokens: Rate, steps: Sequence[Step]) -> Self:
        reports = [step.report for step in steps]
        values = {metric: _mean([report.steady_value(metric) for report in reports]) for metric in _EXPORTED}
        throughput, tpot, price = values[tokens], values[TPOT], hardware.gpu_hour_price
        per_gpu = None if throughput is None else throughput / hardware.gpus
        power_w = _mean([report.steady.mean_power_w for report in reports if report.steady])
        audit = pooled([report.audit for report in reports])
        load, got = audit.metadata.settings.load, min((step.got for step in steps if step.got), default=None)
        judged = [report.steady.figures if report.steady else report.figures for report in reports]
        return cls(
            name=name,
            hardware=hardware,
            tokens=tokens,
            labels=dict(audit.metadata.settings.labels) or None,
            load=load_label(load, got),
            concurrency=load.concurrency,
            users=got if load.concurrency else None,
            rate=load.rate and (got or load.rate),
            tokens_per_s_per_user=1000 / tpot if tpot else None,
            p90_interactivity=_mean([figures.p90_interactivity for figures in judged]),
            tokens_per_s_per_gpu=per_gpu,
            cost_per_million_tokens=price / (per_gpu * 3600) * 1e6 if price and per_gpu else None,
            joules_per_million_tokens=power_w / throughput * 1e6 if power_w and throughput else None,
            meets_slo=all_hold(step.meets_slo for step in steps),  # of repeats, each must
            slo_attainment=_mean([figures.slo_attainment for figures in judged]),
            values=values,
            error_rate=fmean(report.figures.error_rate for report in reports),
            runs=[report.path for report in reports],
            reports=reports,
            audit=audit,
        )

    @property
    def is_steady(self) -> bool:
        return any(report.steady for report in self.reports)

    @property
    def has_arrivals(self) -> bool:
        """Its requests came on a schedule, and not as users or slots fell free."""
        return self.reports[0].request_rate < math.inf

    @property
    def eased_by(self) -> list[Code]:
        return list(dict.fromkeys(code for report in self.reports for code in report.eased_by))

    @property
    def is_candidate(self) -> bool:
        """Its throughput can be held against the others'. A run that was broken off shows only its quicker requests."""
        return bool(self.tokens_per_s_per_gpu) and not self.audit.broken_off and self.tokens not in self.spoiled

    @property
    def dearness(self) -> float:
        """Of a candidate: its cost or, without a price, the GPU time of a token."""
        return self.cost_per_million_tokens or 1 / (self.tokens_per_s_per_gpu or 1)


def load_label(load: Load, got: float | None = None) -> str:
    """`got` is the rate or the users that the server got."""
    if got and got < (asked := load.concurrency or load.rate or 0):
        return f"{got:g} {'users' if load.concurrency else 'requests/s'} (of {asked:g} asked)"
    parts = {
        "1 user" if load.concurrency == 1 else "{:,} users": load.concurrency,
        "{:g} requests/s": load.rate,
        "speed {:g}": load.speed,
        "a cap of {:,} in flight": load.max_in_flight,
    }
    return ", ".join(form.format(value) for form, value in parts.items() if value) or "the trace's own times"


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mark_frontier(points: list[Point]) -> None:
    """Those that no other beats both for each user and for each GPU. Where no point has a TPOT, E2E stands in."""
    latency = TPOT if any(point.tokens_per_s_per_user for point in points) else E2E
    scores = [
        (point, -ms, point.tokens_per_s_per_gpu or 0)
        for point in points
        if point.is_candidate and latency not in point.spoiled and (ms := point.values[latency])
    ]
    for point, speed, per_gpu in scores:
        point.on_frontier = not any(
            (other, more) != (speed, per_gpu) and other >= speed and more >= per_gpu for _, other, more in scores
        )
