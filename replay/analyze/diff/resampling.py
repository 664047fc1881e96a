"""A side's figures in each resample of its blocks. Several runs count as one: their blocks are laid over each other.

Blocks are contiguous in time, since neighbours share their luck, unless they are `dealt` out like cards.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, read_batches
from replay.analyze.diff.side import Run
from replay.analyze.diff.statistics import BLOCKS, resampled_quantiles, resampled_ratio
from replay.analyze.distribution import QUANTILES, Histogram
from replay.analyze.metrics import Floats, Integers, Latency, LatencyMetric, Metric, Rate

_SUMS = {  # each rate is the sum of these fields, a second
    Rate.REQUESTS: ("ok",),
    Rate.INPUT: ("tokens_in",),
    Rate.OUTPUT: ("tokens_out",),
    Rate.TOTAL: ("tokens_in", "tokens_out"),
    Rate.GOODPUT: ("good",),
}


def resample(runs: Sequence[Run], metrics: Collection[Metric], draws: Integers, dealt: bool) -> dict[Metric, Floats]:
    wanted = {metric.latency for metric in metrics if isinstance(metric, LatencyMetric)}
    histograms = {latency: [Histogram() for _ in range(BLOCKS)] for latency in wanted}
    for run in runs:
        for latency, block, values in _samples(run, wanted, dealt):
            histograms[latency][block].add(values)
    figures = _resample_rates(runs, draws)
    for name in wanted:
        tables = [each.table() for each in histograms[name]]
        sums, counts = np.array([(values @ counts, counts.sum()) for values, counts in tables]).T
        figures[LatencyMetric("mean", name)] = resampled_ratio(draws, sums, counts)
        quantiles = resampled_quantiles(draws, tables, [*QUANTILES.values()])
        figures |= {LatencyMetric(which, name): each for which, each in zip(QUANTILES, quantiles, strict=True)}
    return figures


def _samples(run: Run, latencies: set[Latency], dealt: bool) -> Iterator[tuple[Latency, int, Floats]]:
    of_row, end = np.full(run.file.num_rows, -1), 0
    of_row[run.compared] = _blocks(len(run.compared), dealt)
    for rows in read_batches(run.file, METRIC_COLUMNS):
        blocks = of_row[end : (end := end + len(rows))]
        for block in np.unique(blocks[blocks >= 0]):
            yield from ((each, block, rows.samples(each, blocks == block)) for each in latencies - {Latency.SESSION})
    if Latency.SESSION in latencies:
        blocks = _blocks(len(run.tasks.total_ms), dealt)
        yield from ((Latency.SESSION, block, run.tasks.total_ms[blocks == block]) for block in np.unique(blocks))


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


def _blocks(count: int, dealt: bool = False) -> Integers:
    return np.arange(count) % BLOCKS if dealt else np.arange(count) * BLOCKS // max(count, 1)
