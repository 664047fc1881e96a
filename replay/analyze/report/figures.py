"""The figures of a set of requests. In JSON they have the keys of `vllm bench serve`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.analyze.batch import Batch
from replay.analyze.distribution import Quantiles, Statistics, statistics_of
from replay.analyze.metrics import Floats, Latency, LatencyMetric, Mask, Metric, Rate
from replay.analyze.slo import Slo


@dataclass(frozen=True)
class Figures:
    completed: int
    failed: int
    duration_s: float
    mean_in_flight: float
    input_tokens: int  # as the server counted them
    trace_input_tokens: int | None
    output_tokens: int
    cache_hit_rate: float | None  # the share of prompt tokens that the server found cached, if it says
    ideal_cache_hit_rate: float | None  # the share that repeats an earlier prompt, if the trace says
    attainment: float | None  # the share that met the SLO, if there is one
    rates: dict[Rate, float | None]
    latencies: dict[Latency, Statistics]

    @property
    def error_rate(self) -> float:
        return self.failed / max(self.completed + self.failed, 1)

    @property
    def main_rate(self) -> Rate:
        """Embeddings and reranking have no output."""
        return Rate.INPUT if self.completed and not self.output_tokens else Rate.OUTPUT

    def has(self, metric: Metric | Latency) -> bool:
        """Whether it means anything for these requests: a reply that is not streamed has no TTFT, for one."""
        if isinstance(metric, Rate):
            return self.rates[metric] is not None and (metric != Rate.OUTPUT or self.main_rate == Rate.OUTPUT)
        latency = metric if isinstance(metric, Latency) else metric.latency
        return latency in self.latencies and self.latencies[latency].count > 0

    def value(self, metric: Metric) -> float | None:
        if isinstance(metric, Rate):
            return self.rates[metric]
        return self.latencies[metric.latency].values[metric.statistic]

    def is_weak(self, metric: Metric) -> bool:
        return isinstance(metric, LatencyMetric) and self.latencies[metric.latency].is_weak(metric.statistic)

    def as_json(self) -> dict[str, Any]:
        latencies = {latency: self.latencies[latency] for latency in Latency if latency in self.latencies}
        metrics = [LatencyMetric(name, latency) for latency, each in latencies.items() for name in each.values]
        return {
            "completed": self.completed,
            "failed": self.failed,
            "error_rate": self.error_rate,
            "duration": self.duration_s,
            "mean_in_flight": self.mean_in_flight,
            "total_input_tokens": self.input_tokens,
            "trace_input_tokens": self.trace_input_tokens,
            "total_output_tokens": self.output_tokens,
            "cache_hit_rate": self.cache_hit_rate,
            "ideal_cache_hit_rate": self.ideal_cache_hit_rate,
            **{rate.key: value for rate, value in self.rates.items()},
            "slo_attainment": self.attainment,
            **{metric.key: self.value(metric) for metric in metrics},
            "samples": {latency.value: each.count for latency, each in latencies.items()},
            "weak": [metric.key for metric in metrics if self.is_weak(metric)],
        }


class Collector:
    """Gathers the totals and latencies of some of each batch's rows. Collectors share a batch's latencies."""

    def __init__(self, latencies: Sequence[Latency], slo: Slo | None, quantiles: Quantiles) -> None:
        self._slo, self._quantiles = slo, quantiles
        self._totals: Counter[str] = Counter()
        self._latencies: dict[Latency, list[Floats]] = {latency: [] for latency in latencies}
        self._chosen: list[npt.NDArray[np.unsignedinteger]] = []

    def add(self, rows: Batch, chosen: Mask) -> None:
        ok = chosen & rows.ok
        cached, length, repeated, of = (each[ok] for each in (rows["cached_tokens"], rows["input_tokens"], *rows.reuse))
        found = {
            "completed": ok,
            "failed": rows.failed[chosen],
            "good": rows.meets(self._slo)[chosen] if self._slo else np.empty(0),
            "open_ns": rows["end_ns"][chosen] - rows["sent_ns"][chosen],
            "tokens_in": rows.tokens_in[ok],
            "tokens_out": rows.tokens_out[ok],
            "cache_known": cached >= 0,  # once is enough: some servers leave out a count of none
            "cached": cached,
            "reuse_unknown": np.isnan(repeated),
            "prefix": repeated,
            "reusable": of,
            "length_unknown": np.isnan(length),
            "length": length,
            "tools": rows["tool_tokens"][ok],
        }
        self._totals.update({name: int(np.nansum(values)) for name, values in found.items()})
        self._chosen.append(np.flatnonzero(ok).astype(np.min_scalar_type(len(rows))))
        for latency, parts in self._latencies.items():
            parts.append(getattr(rows, latency))

    def _samples(self, latency: Latency) -> Floats:
        parts = (values[chosen] for values, chosen in zip(self._latencies[latency], self._chosen, strict=True))
        return np.concatenate([[], *(part[~np.isnan(part)] for part in parts)])

    def figures(self, duration_s: float) -> Figures:
        totals = self._totals
        good, tokens_in = totals["good"] if self._slo else None, totals["tokens_in"]
        reuse_known = totals["length"] and not totals["reuse_unknown"]
        return Figures(
            totals["completed"],
            totals["failed"],
            duration_s,
            totals["open_ns"] / max(duration_s * 1e9, 1),
            tokens_in,
            None if totals["length_unknown"] else totals["length"] + totals["tools"],
            totals["tokens_out"],
            cache_hit_rate=totals["cached"] / tokens_in if totals["cache_known"] and tokens_in else None,
            ideal_cache_hit_rate=totals["prefix"] / totals["reusable"] if reuse_known else None,
            attainment=None if good is None else good / max(totals["completed"] + totals["failed"], 1),
            rates=rates_of(totals["completed"], good, tokens_in, totals["tokens_out"], duration_s),
            latencies={each: statistics_of(self._samples(each), self._quantiles) for each in self._latencies},
        )


def rates_of(
    requests: float, good: float | None, tokens_in: float, tokens_out: float, duration_s: float
) -> dict[Rate, float | None]:
    totals = requests, good, tokens_in, tokens_out, tokens_in + tokens_out
    return {
        rate: 0.0 if total == 0 else total / duration_s if total and duration_s > 0 else None
        for rate, total in zip(Rate, totals, strict=True)
    }
