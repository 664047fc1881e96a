"""The figures of a set of requests. In JSON they have the keys of `vllm bench serve`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from replay.analyze.distribution import QUANTILES, Quantiles, Statistics, statistics_of
from replay.analyze.document import Inline
from replay.analyze.metrics import Floats, Latency, LatencyMetric, Mask, Metric, Quantity, Rate, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run, gap_statistics
from replay.analyze.slo import Slo
from replay.analyze.standing import can_judge
from replay.analyze.steady import Window, shares_within

OF_A_PART = (Latency.TTFT, Latency.TPOT, Latency.E2E)  # the latencies that a group or a window gets


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    completed: int
    failed: int
    cancelled: int  # their users left,
    gave_up: int  # so many of them for want of a first token
    lost_turns: int  # never sent, since their conversation had failed
    error_rate: float
    duration: float  # in seconds
    mean_in_flight: float
    total_input_tokens: int  # as the server counted them
    trace_input_tokens: int | None
    total_output_tokens: int
    cache_hit_rate: float | None  # the share of prompt tokens that the server found cached, if it says
    ideal_cache_hit_rate: float | None  # the share that repeats an earlier prompt, if the trace says
    slo_attainment: float | None
    p90_interactivity: float | None = None  # the tokens a second that nine replies in ten reach
    values: Inline[dict[Metric, float | None]]
    samples: dict[Latency, int]
    weak: list[Metric]

    @property
    def main_rate(self) -> Rate:
        """Embeddings and reranking have no output."""
        return Rate.INPUT if self.completed and not self.total_output_tokens else Rate.OUTPUT

    def has(self, quantity: Quantity) -> bool:
        """Whether it is known and means anything here: a reply that is not streamed has no TTFT, for one."""
        if isinstance(quantity, Rate):
            return self.values[quantity] is not None and (quantity != Rate.OUTPUT or self.main_rate == Rate.OUTPUT)
        return self.samples.get(quantity, 0) > 0

    def with_latencies(self, latencies: Mapping[Latency, Statistics]) -> "Figures":
        values, samples = dict(self.values), dict(self.samples)
        weak = [metric for metric in self.weak if metric.quantity not in latencies]
        for latency, statistics in latencies.items():
            samples[latency] = statistics.count
            values |= {LatencyMetric(name, latency): value for name, value in statistics.values.items()}
            weak += [LatencyMetric(name, latency) for name in statistics.values if statistics.is_weak(name)]
        slow_tpot = values.get(LatencyMetric("p90", Latency.TPOT))
        interactivity = 1000 / slow_tpot if slow_tpot else None
        return msgspec.structs.replace(self, values=values, samples=samples, weak=weak, p90_interactivity=interactivity)


@dataclass(frozen=True)
class FigureCalculator:
    """How to measure: by which SLO, at which percentiles, and what to withhold as untrue."""

    slo: Slo | None = None
    quantiles: Quantiles = field(default_factory=lambda: QUANTILES)
    untrue: Collection[Quantity] = ()

    @property
    def can_judge(self) -> bool:
        return self.slo is None or can_judge(self.slo, self.untrue)

    def good(self, requests: Requests) -> Mask:
        """Those that meet the SLO. No request meets a limit on a figure that is untrue."""
        return requests.meets(self.slo) if self.slo and self.can_judge else np.zeros(len(requests), bool)

    def figures(self, requests: Requests, duration_s: float, latencies: Iterable[Latency] = OF_A_PART) -> Figures:
        ok, failed, cancelled = requests[requests.ok], total(requests.failed), total(requests.cancelled)
        good, tokens_in, tokens_out = total(self.good(requests)), total(ok.tokens_in), total(ok.tokens_out)
        repeated, length = ok.reuse
        reuse_known = total(length) > 0 and not np.isnan(repeated).any()
        reported_tokens = total(ok.tokens_in, ok.cached >= 0)
        in_flight_ms = np.sum(requests.end - requests.sent, where=requests.connected & (requests.end >= 0))
        in_trace = None if np.isnan(ok.input_tokens).any() else total(ok.input_tokens) + total(ok.tool_tokens)
        counts = Figures(
            completed=len(ok),
            failed=failed,
            cancelled=cancelled,
            gave_up=total(requests.gave_up),
            lost_turns=total(requests.lost),
            error_rate=failed / max(len(ok) + failed + cancelled, 1),
            duration=duration_s,
            mean_in_flight=float(in_flight_ms) / max(duration_s * 1e3, 1e-6),
            total_input_tokens=tokens_in,
            trace_input_tokens=in_trace,
            total_output_tokens=tokens_out,
            cache_hit_rate=total(ok.cached) / reported_tokens if reported_tokens else None,
            ideal_cache_hit_rate=total(repeated) / total(length) if reuse_known else None,
            slo_attainment=good / max(total(requests.decided), 1) if self.slo else None,
            values=self._rates(len(ok), good, tokens_in, tokens_out, duration_s),
            samples={},
            weak=[],
        )
        return counts.with_latencies({name: self.statistics(name, ok.latency(name)) for name in latencies})

    def statistics(self, latency: Latency, values: Floats) -> Statistics:
        return statistics_of(values[:0] if latency in self.untrue else known(values), self.quantiles)

    def gap_statistics(self, parts: Sequence[tuple[Run, Mask]]) -> Statistics:
        """ITL, over the chosen requests of each run."""
        if Latency.ITL in self.untrue:
            return statistics_of(np.empty(0), self.quantiles)
        return gap_statistics(parts, self.quantiles)

    def within(self, parts: Sequence[tuple[Run, Window]]) -> Figures:
        """Counts and latencies are of the requests that began in the windows, and rates of what was made in them."""
        duration_s = sum(window.end - window.start for _, window in parts) / 1e3
        begun = Requests.joined([run.requests[window.holds(run.requests)] for run, window in parts])
        made = np.sum([self._made_within(run, window) for run, window in parts], axis=0)
        return self.with_made(self.figures(begun, duration_s), made.tolist())

    def with_made(self, figures: Figures, made: Sequence[float]) -> Figures:
        """With the rates of what was made in their time, whichever requests that was for."""
        requests, good, tokens_in, tokens_out, in_flight_ms = made
        duration_s = figures.duration
        values = figures.values | self._rates(requests, good, tokens_in, tokens_out, duration_s)
        return msgspec.structs.replace(figures, values=values, mean_in_flight=in_flight_ms / 1e3 / duration_s)

    def _made_within(self, run: Run, window: Window) -> list[float]:
        """A reply that the end of the run cut off counts for as much as had come: the server did make that."""
        requests = run.requests
        shares = shares_within(window, requests, run.events) * (requests.ok | requests.interrupted)
        tokens_out = float(shares @ requests.tokens_out)
        cut = requests.interrupted
        shares[cut] *= np.minimum(requests.tokens_out[cut] / np.maximum(requests.asked[cut], 1), 1)
        sent, end = (times.clip(window.start, window.end) for times in (requests.sent, requests.end))
        in_flight_ms = float(np.sum(end - sent, where=requests.connected & (end > sent)))
        good = float(shares.sum(where=self.good(requests)))
        return [float(shares.sum()), good, float(shares @ requests.tokens_in), tokens_out, in_flight_ms]

    def _rates(
        self, requests: float, good: float, tokens_in: float, tokens_out: float, duration_s: float
    ) -> dict[Metric, float | None]:
        totals = {
            Rate.REQUESTS: requests,
            Rate.GOODPUT: good if self.slo else None,
            Rate.INPUT: tokens_in,
            Rate.OUTPUT: tokens_out,
            Rate.TOTAL: tokens_in + tokens_out,
        }
        rates: dict[Metric, float | None] = {}
        for rate, amount in totals.items():
            if amount is None or rate in self.untrue or (amount and duration_s <= 0):
                rates[rate] = None
            else:
                rates[rate] = amount / duration_s if amount else 0.0
        return rates
