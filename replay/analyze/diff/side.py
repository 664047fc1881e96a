"""One side of a diff: each run's figures over the requests compared, and those figures resampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.diff.statistics import BLOCKS, geometric_mean, resampled_quantiles, resampled_ratio
from replay.analyze.distribution import QUANTILES, Histogram
from replay.analyze.metrics import Floats, Integers, Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Figures, Findings, Report, latencies_of, pooled
from replay.analyze.requests import Requests
from replay.trace.outcome import Status, StopReason
from replay.trace.read import TraceFile

COMPARED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.ITL, Latency.E2E, Latency.WAIT)
_SUMS = {  # each rate is the sum of these fields, a second
    Rate.REQUESTS: ("ok",),
    Rate.OUTPUT: ("tokens_out",),
    Rate.TOTAL: ("tokens_in", "tokens_out"),
    Rate.GOODPUT: ("good",),
}


class Totals(NamedTuple):
    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int


@dataclass(frozen=True)
class Run:
    file: TraceFile
    report: Report
    requests: Requests
    compared: Integers  # the rows whose latencies are compared, in order of time

    @cached_property
    def figures(self) -> Figures:
        """The report's, with the latencies taken over the compared requests only."""
        if len(self.compared) == self.report.figures.completed:
            return self.report.figures
        latencies = latencies_of(self.file, np.isin(np.arange(self.file.num_rows), self.compared))
        return replace(self.report.figures, latencies=latencies)

    def samples(self, metric: Metric) -> int:
        """How many requests it rests on. One reply's many gaps are not independent, so they count as one."""
        if isinstance(metric, Rate):
            return self.figures.completed
        return self.figures.latencies[Latency.TPOT if metric.latency is Latency.ITL else metric.latency].count

    def owed(self) -> int:
        """The requests that it tried, or all if it was stopped by anything but its duration."""
        findings = self.report.findings
        broken_off = findings.metadata.stopped and findings.metadata.stopped.reason != StopReason.DURATION
        return findings.requests - (0 if broken_off else findings.statuses[Status.UNSENT])

    def rows_in_blocks(self) -> Iterator[tuple[Batch, Integers]]:
        """The rows, and which of the equal, contiguous blocks each is in; -1 if it is not compared."""
        blocks, start = np.full(self.file.num_rows, -1), 0
        blocks[self.compared] = _blocks(len(self.compared))
        for rows in read_batches(self.file, METRIC_COLUMNS):
            yield rows, blocks[start : start + len(rows)]
            start += len(rows)


@dataclass(frozen=True)
class Side:
    name: str  # `a` or `b`
    path: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.name.upper()

    @cached_property
    def findings(self) -> Findings:
        return pooled([run.report for run in self.runs])

    @cached_property
    def totals(self) -> Totals:
        figures = (run.report.figures for run in self.runs)
        counts = [(each.completed, each.failed, each.input_tokens, each.output_tokens) for each in figures]
        return Totals(*np.sum(counts, axis=0).tolist())

    def values(self, metric: Metric) -> list[float]:
        """Of each run, or none unless all have one."""
        values = [value for run in self.runs if (value := run.figures.value(metric)) is not None]
        return values if len(values) == len(self.runs) else []

    def value(self, metric: Metric) -> float | None:
        values = self.values(metric)
        return (geometric_mean(values) if min(values) > 0 else sum(values) / len(values)) if values else None

    def lost_share(self) -> float:
        owed = sum(run.owed() for run in self.runs)
        return 1 - self.totals.completed / owed if owed else 1

    def as_json(self) -> dict[str, Any]:
        paths = [run.report.path for run in self.runs]
        return {"path": self.path, "runs": paths, **self.totals._asdict(), **self.findings.as_json()}


def resample(runs: Sequence[Run], draws: Integers) -> dict[Metric, Floats]:
    """Each compared figure in every resample. Several runs count as one: their blocks are laid over each other."""
    return _resample_latencies(runs, draws) | _resample_rates(runs, draws)


def _resample_latencies(runs: Sequence[Run], draws: Integers) -> dict[Metric, Floats]:
    histograms = {name: [Histogram() for _ in range(BLOCKS)] for name in COMPARED_LATENCIES}
    for run in runs:
        for rows, blocks in run.rows_in_blocks():
            for block in np.unique(blocks[blocks >= 0]):
                for name in COMPARED_LATENCIES:
                    histograms[name][block].add(rows.samples(name, blocks == block))
    figures: dict[Metric, Floats] = {}
    for name in COMPARED_LATENCIES:
        tables = [each.table() for each in histograms[name]]
        sums, counts = np.array([(values @ counts, counts.sum()) for values, counts in tables]).T
        if counts.any():
            figures[LatencyMetric("mean", name)] = resampled_ratio(draws, sums, counts)
            quantiles = resampled_quantiles(draws, tables, [*QUANTILES.values()])
            figures |= {LatencyMetric(which, name): each for which, each in zip(QUANTILES, quantiles, strict=True)}
    return figures


def _resample_rates(runs: Sequence[Run], draws: Integers) -> dict[Metric, Floats]:
    """A block is a tenth of the replies, in the order in which they ended, and the time that this tenth took."""
    durations, totals = np.zeros(BLOCKS), {key: np.zeros(BLOCKS) for key in _SUMS}
    for run in runs:
        records = run.requests.records
        ended = np.flatnonzero(records["ok"] & ~np.isnan(records["end_ns"]))
        ended = ended[np.argsort(records["end_ns"][ended], kind="stable")]
        blocks, start = _blocks(len(ended)), np.fmin.reduce(records["sent_ns"], initial=np.inf)
        durations += np.bincount(blocks, np.diff(records["end_ns"][ended], prepend=start), BLOCKS)
        for key, fields in _SUMS.items():
            totals[key] += sum(np.bincount(blocks, records[field][ended], BLOCKS) for field in fields)
    return {key: resampled_ratio(draws, total, durations / 1e9) for key, total in totals.items()}


def _blocks(count: int) -> Integers:
    return np.arange(count) * BLOCKS // max(count, 1)
