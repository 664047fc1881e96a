"""Exact statistics of a latency, as NumPy's defaults: percentiles interpolate, and `std` is the population's."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from replay.analyze.metrics import Floats, Integers
from replay.errors import InputError, setting

Quantiles = Mapping[str, float]

QUANTILES = {"median": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
_MOST_PERCENTILES = 100  # far above real use
_MOST_DISTINCT = 1 << 14  # values in a histogram: more take memory, and fewer take more readings to be exact
_FEWEST_BEYOND = 5  # values beyond a percentile, so that it is not the luck of one or two: a p99 takes 500


@dataclass(frozen=True)
class Statistics:
    count: int
    values: dict[str, float | None]  # `mean`, `std`, `min`, each quantile and `max`; None where there is no sample
    quantiles: Quantiles

    def is_weak(self, statistic: str) -> bool:
        """Whether so few values lie beyond a percentile that one or two of them decide it."""
        share = self.quantiles.get(statistic, 0)
        return 0 < round(self.count * min(share, 1 - share), 6) < _FEWEST_BEYOND


def parse_percentiles(text: str) -> Quantiles:
    try:
        percents = {float(part.strip().lower().removeprefix("p").removesuffix("%")) for part in text.split(",")}
    except ValueError:
        percents = {0}
    if len(percents) > _MOST_PERCENTILES or not all(0 < percent < 100 for percent in percents):
        raise InputError(
            f"{setting('percentiles', text)} must be up to {_MOST_PERCENTILES} numbers between 0 and 100, with commas "
            "between them, like 50,90,99.9."
        )
    return {f"p{percent:.10g}": percent / 100 for percent in sorted(percents)}


def statistics_of(values: Floats, quantiles: Quantiles = QUANTILES) -> Statistics:
    if not len(values):
        return _statistics(0, [None] * (len(quantiles) + 4), quantiles)
    ordered = np.sort(values)  # which is quicker than NumPy's own selection of several ranks
    positions = np.array([*quantiles.values()]) * (len(ordered) - 1)
    below, above = ordered[np.floor(positions).astype(int)], ordered[np.ceil(positions).astype(int)]
    found = values.mean(), values.std(), ordered[0], *(below + (above - below) * (positions % 1)), ordered[-1]
    return _statistics(len(values), np.array(found).tolist(), quantiles)


def _statistics(count: int, values: list[float | None], quantiles: Quantiles) -> Statistics:
    return Statistics(count, dict(zip(("mean", "std", "min", *quantiles, "max"), values, strict=True)), quantiles)


def statistics_by_rereading(read: Callable[[], Iterable[Floats]], quantiles: Quantiles = QUANTILES) -> Statistics:
    """For the gaps between tokens, which are too many to hold. A histogram shows which buckets hold the wanted ranks,
    and the next reading counts only the values in those, until no value had to be rounded."""
    histogram, parts = Histogram(), []
    for part in filter(len, read()):
        histogram.add(part)
        parts.append((len(part), part.mean(), part.var(), part.min(), part.max()))
    if not parts:
        return statistics_of(np.empty(0), quantiles)
    sizes, means, variances, lows, highs = np.array(parts).T
    mean = np.average(means, weights=sizes)
    std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    positions = np.array([*quantiles.values()]) * (sizes.sum() - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)])
    while True:
        values, counts = histogram.table()
        places = np.searchsorted(np.cumsum(counts), ranks, "right")
        bits = histogram.lost_bits
        if not bits:
            break
        counts[places] = 0  # what is left are the values that the next reading passes over
        ranks = ranks - np.cumsum(counts)[places]
        histogram = Histogram()
        for part in read():
            histogram.add(part[np.isin(_rounded(part, bits), np.unique(values[places]))])
    below, above = np.split(values[places], 2)
    found = mean, std, lows.min(), *(below + (above - below) * (positions % 1)), highs.max()
    return _statistics(int(sizes.sum()), np.array(found).tolist(), quantiles)


class Histogram:
    """How often each value occurs. When there are too many different ones, they lose their lowest bits."""

    def __init__(self) -> None:
        self.lost_bits = 0
        self._values: Floats = np.empty(0)
        self._counts: Integers = np.empty(0, np.int64)
        self._pending: list[Floats] = []
        self._pending_count = 0

    def add(self, values: Floats) -> None:
        self._pending.append(values)
        self._pending_count += len(values)
        if self._pending_count > 2 * _MOST_DISTINCT:
            self._merge()

    def table(self) -> tuple[Floats, Integers]:
        """The values in order, and their counts."""
        if self._pending:
            self._merge()
        return self._values, self._counts

    def _merge(self) -> None:
        new, new_counts = np.unique(_rounded(np.concatenate(self._pending), self.lost_bits), return_counts=True)
        self._pending, self._pending_count = [], 0
        values, counts = np.concatenate([self._values, new]), np.concatenate([self._counts, new_counts])
        order = np.argsort(values, kind="stable")
        values, counts = values[order], counts[order]
        while len(starts := _first_of_each(values)) > _MOST_DISTINCT:
            self.lost_bits += 1
            values = _rounded(values, self.lost_bits)
        self._values, self._counts = values[starts], np.add.reduceat(counts, starts)


def _first_of_each(ordered: Floats) -> Integers:
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(is_first)


def _rounded(values: Floats, bits: int) -> Floats:
    """Towards zero, by clearing the lowest bits. That keeps their order."""
    return (values.view(np.int64) & -(1 << bits)).view(np.float64) if bits else values
