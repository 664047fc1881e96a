"""One side of a diff: each run's figures over the requests compared, and those figures resampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.diff.statistics import BLOCKS, resampled_quantiles, resampled_ratio
from replay.analyze.distribution import QUANTILES, Histogram
from replay.analyze.metrics import Floats, Integers, Latency
from replay.analyze.report import Report, latencies_of
from replay.analyze.requests import Records
from replay.trace.read import TraceFile

COMPARED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.ITL, Latency.E2E, Latency.WAIT)
RATES = {  # each is the sum of these fields, a second
    "request_throughput": ("ok",),
    "output_throughput": ("tokens_out",),
    "total_token_throughput": ("tokens_in", "tokens_out"),
    "request_goodput": ("good",),
}


@dataclass(frozen=True)
class Run:
    file: TraceFile
    report: Report
    records: Records
    compared: Integers  # the rows whose latencies are compared, in order of time

    @property
    def summary(self) -> dict[str, Any]:
        return self.report.as_json()

    def figures(self) -> dict[str, Any]:
        """The summary, with its latencies taken over the compared requests only."""
        if len(self.compared) == self.summary["completed"]:
            return self.summary
        latencies = latencies_of(self.file, np.isin(np.arange(len(self.records)), self.compared))
        return replace(self.report.figures, latencies=latencies).as_json()

    def rows_in_blocks(self) -> Iterator[tuple[Batch, Integers]]:
        """The rows, and which of the equal, contiguous blocks each is in; -1 if it is not compared."""
        blocks, start = np.full(len(self.records), -1), 0
        blocks[self.compared] = _blocks(len(self.compared))
        for rows in read_batches(self.file, METRIC_COLUMNS):
            yield rows, blocks[start : start + len(rows)]
            start += len(rows)


def resample(runs: Sequence[Run], draws: Integers) -> dict[str, Floats]:
    """Each compared figure in every resample. Several runs count as one: their blocks are laid over each other."""
    return _resample_latencies(runs, draws) | _resample_rates(runs, draws)


def _resample_latencies(runs: Sequence[Run], draws: Integers) -> dict[str, Floats]:
    tallies = {name: [Histogram() for _ in range(BLOCKS)] for name in COMPARED_LATENCIES}
    for run in runs:
        for rows, blocks in run.rows_in_blocks():
            for block in np.unique(blocks[blocks >= 0]):
                for name in COMPARED_LATENCIES:
                    tallies[name][block].add(rows.samples(name, blocks == block))
    figures = {}
    for name in COMPARED_LATENCIES:
        tables = [tally.table() for tally in tallies[name]]
        sums, counts = np.array([(values @ counts, counts.sum()) for values, counts in tables]).T
        if counts.any():
            figures[f"mean_{name}_ms"] = resampled_ratio(draws, sums, counts)
            quantiles = resampled_quantiles(draws, tables, [*QUANTILES.values()])
            figures |= {f"{statistic}_{name}_ms": each for statistic, each in zip(QUANTILES, quantiles, strict=True)}
    return figures


def _resample_rates(runs: Sequence[Run], draws: Integers) -> dict[str, Floats]:
    """A block is a tenth of the replies, in the order in which they ended, and the time that this tenth took."""
    durations, totals = np.zeros(BLOCKS), {key: np.zeros(BLOCKS) for key in RATES}
    for run in runs:
        records = run.records
        ended = np.flatnonzero(records["ok"] & ~np.isnan(records["end_ns"]))
        ended = ended[np.argsort(records["end_ns"][ended], kind="stable")]
        blocks, start = _blocks(len(ended)), np.fmin.reduce(records["sent_ns"], initial=np.inf)
        durations += np.bincount(blocks, np.diff(records["end_ns"][ended], prepend=start), BLOCKS)
        for key, fields in RATES.items():
            totals[key] += sum(np.bincount(blocks, records[field][ended], BLOCKS) for field in fields)
    return {key: resampled_ratio(draws, total, durations / 1e9) for key, total in totals.items()}


def _blocks(count: int) -> Integers:
    return np.arange(count) * BLOCKS // max(count, 1)
