"""The figures of a set of requests. In JSON they have the keys of `vllm bench serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.distribution import Statistics, statistics_of
from replay.analyze.metrics import Floats, Latency, LatencyMetric, Mask, Metric, Rate
from replay.analyze.slo import Slo


@dataclass(frozen=True)
class Figures:
    completed: int
    failed: int
    duration_s: float
    input_tokens: int
    output_tokens: int
    attainment: float | None  # the share that met the SLO, if there is one
    rates: dict[Rate, float | None]
    latencies: dict[Latency, Statistics]

    @property
    def error_rate(self) -> float:
        return self.failed / max(self.completed + self.failed, 1)

    def value(self, metric: Metric) -> float | None:
        if isinstance(metric, Rate):
            return self.rates[metric]
        return self.latencies[metric.latency].values[metric.statistic]

    def is_weak(self, metric: Metric) -> bool:
        return isinstance(metric, LatencyMetric) and self.latencies[metric.latency].is_weak(metric.statistic)

    def as_json(self) -> dict[str, Any]:
        metrics = [LatencyMetric(name, latency) for latency, each in self.latencies.items() for name in each.values]
        return {
            "completed": self.completed,
            "failed": self.failed,
            "error_rate": self.error_rate,
            "duration": self.duration_s,
            "total_input_tokens": self.input_tokens,
            "total_output_tokens": self.output_tokens,
            **{rate.key: value for rate, value in self.rates.items()},
            "slo_attainment": self.attainment,
            **{metric.key: self.value(metric) for metric in metrics},
            "samples": {latency.value: each.count for latency, each in self.latencies.items()},
            "weak": [metric.key for metric in metrics if self.is_weak(metric)],
        }


class Collector:
    """Gathers the totals and latencies of some of each batch's rows."""

    def __init__(self, latencies: Sequence[Latency], slo: Slo | None) -> None:
        self._slo = slo
        self._completed = self._failed = self._good = self._tokens_in = self._tokens_out = 0
        self._samples: dict[Latency, list[Floats]] = {latency: [np.empty(0)] for latency in latencies}

    def add(self, rows: Batch, chosen: Mask) -> None:
        ok = chosen & rows.ok
        self._completed += int(ok.sum())
        self._failed += int(rows.failed[chosen].sum())
        self._good += int(rows.meets(self._slo)[chosen].sum()) if self._slo else 0
        self._tokens_in += int(rows.tokens_in.sum(where=ok))
        self._tokens_out += int(rows.tokens_out.sum(where=ok))
        for latency, parts in self._samples.items():
            parts.append(rows.samples(latency, ok))

    def figures(self, duration_s: float) -> Figures:
        good = self._good if self._slo else None
        return Figures(
            self._completed,
            self._failed,
            duration_s,
            self._tokens_in,
            self._tokens_out,
            attainment=None if good is None else good / max(self._completed + self._failed, 1),
            rates=rates_of(self._completed, good, self._tokens_in, self._tokens_out, duration_s),
            latencies={latency: statistics_of(np.concatenate(parts)) for latency, parts in self._samples.items()},
        )


def rates_of(
    requests: float, good: float | None, tokens_in: float, tokens_out: float, duration_s: float
) -> dict[Rate, float | None]:
    totals = {Rate.REQUESTS: requests, Rate.GOODPUT: good, Rate.OUTPUT: tokens_out, Rate.TOTAL: tokens_in + tokens_out}
    return {
        rate: 0.0 if total == 0 else total / duration_s if total and duration_s > 0 else None
        for rate, total in totals.items()
    }
