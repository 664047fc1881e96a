"""A configuration at one load: its speed, its cost, and whether it met the SLO."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from replay.analyze.caveats import Caveat
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Report, pooled
from replay.settings import Load

TTFT, TPOT, E2E = (LatencyMetric("median", each) for each in (Latency.TTFT, Latency.TPOT, Latency.E2E))
_EXPORTED: tuple[Metric, ...] = (
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT),
    *(LatencyMetric(statistic, each.latency) for each in (TTFT, TPOT, E2E) for statistic in ("median", "p99")),
)


@dataclass(frozen=True)
class Hardware:
    gpus: float
    gpu_hour_price: float | None


@dataclass
class Point:
    """Its figures are the means of its runs'."""

    name: str  # of its configuration
    hardware: Hardware
    tokens: Rate  # those that are paid for: the output, or for work that has none the input
    runs: list[Report]
    meets_slo: bool | None
    on_frontier: bool = False

    @property
    def load(self) -> Load:
        return self.runs[0].findings.metadata.settings.load

    @property
    def load_label(self) -> str:
        load = self.load
        parts = {
            "1 user" if load.concurrency == 1 else "{:,} users": load.concurrency,
            "{:g} requests/s": load.rate,
            "speed {:g}": load.speed,
            "a cap of {:,} in flight": load.max_in_flight,
        }
        return ", ".join(form.format(value) for form, value in parts.items() if value) or "the trace's own times"

    @cached_property
    def warnings(self) -> list[Caveat]:
        return pooled([run.findings for run in self.runs]).warnings

    @property
    def is_candidate(self) -> bool:
        """A run that was broken off shows only its quicker requests."""
        return bool(self.per_gpu) and not any(run.findings.broken_off for run in self.runs)

    def value(self, metric: Metric) -> float | None:
        values = [value for run in self.runs if (value := run.figures.value(metric)) is not None]
        return fmean(values) if values else None

    @property
    def attainment(self) -> float | None:
        return fmean(run.figures.attainment or 0 for run in self.runs) if self.runs[0].slo else None

    @property
    def per_user(self) -> float | None:
        return 1000 / tpot_ms if (tpot_ms := self.value(TPOT)) else None

    @property
    def per_gpu(self) -> float:
        return (self.value(self.tokens) or 0) / self.hardware.gpus

    @property
    def cost(self) -> float | None:
        """Of a million tokens."""
        price = self.hardware.gpu_hour_price
        return price / (self.per_gpu * 3600) * 1e6 if price and self.per_gpu else None

    def as_json(self) -> dict[str, Any]:
        return {
            "load": self.load_label,
            "concurrency": self.load.concurrency,
            "rate": "inf" if self.load.rate == math.inf else self.load.rate,
            "tokens_per_s_per_user": self.per_user,
            "tokens_per_s_per_gpu": self.per_gpu,
            "cost_per_million_tokens": self.cost,
            "on_frontier": self.on_frontier,
            "meets_slo": self.meets_slo,
            "slo_attainment": self.attainment,
            **{metric.key: self.value(metric) for metric in _EXPORTED},
            "error_rate": fmean(run.figures.error_rate for run in self.runs),
            "runs": [run.path for run in self.runs],
            "warnings": [warning.as_json() for warning in self.warnings],
        }


def price(cost: float) -> str:
    """In no currency: it is that of the user's price."""
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:#.3g}"


def mark_frontier(points: list[Point]) -> None:
    """Those that no other beats both for each user and for each GPU. Where no point has a TPOT, E2E stands in."""
    latency = TPOT if any(point.per_user for point in points) else E2E
    scores = [(point, -ms, point.per_gpu) for point in points if point.is_candidate and (ms := point.value(latency))]
    for point, speed, yield_ in scores:
        point.on_frontier = not any(
            (other, more) != (speed, yield_) and other >= speed and more >= yield_ for _, other, more in scores
        )
