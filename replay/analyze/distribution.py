"""Exact percentiles of any number of values, in bounded memory, for the price of reading them again.

Values are counted in a table of limited size, which rounds them off when it fills. That shows which buckets hold the
wanted ranks, and the next reading counts only the values in those. Equal values take one place, so ties cost nothing.
"""

import math

import numpy as np

from replay.analyze.metrics import Floats, Integers

QUANTILES = {"median": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
STATISTICS = ("mean", "std", "min", *QUANTILES, "max")
_MOST_DISTINCT = 1 << 14
_FEWEST_BEYOND = 5


def is_weak(statistic: str, count: int) -> bool:
    """Whether so few values lie beyond a percentile that one or two of them decide it."""
    return statistic in QUANTILES and round(count * (1 - QUANTILES[statistic]), 6) < _FEWEST_BEYOND


class Tally:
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


class Distribution:
    """Give it every value with `add`, then call `end_reading`; repeat both until `settled`."""

    def __init__(self) -> None:
        self.count = 0
        self.settled = False
        self._mean, self._squares, self._min, self._max = 0.0, 0.0, math.inf, -math.inf
        self._tally = Tally()
        self._buckets: Floats | None = None  # after the first reading: where the value of each wanted rank lies
        self._bucket_bits = 0
        self._ranks: Integers = np.empty(0, np.int64)  # among the values in those buckets

    def add(self, values: Floats) -> None:
        if not len(values):
            return
        if self._buckets is None:
            self._add_moments(values)
        else:
            values = values[np.isin(_rounded(values, self._bucket_bits), np.unique(self._buckets))]
        self._tally.add(values)

    def end_reading(self) -> None:
        if self.settled or not self.count:
            self.settled = True
            return
        if self._buckets is None:
            positions = self._positions()
            self._ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
        values, counts = self._tally.table()
        places = np.searchsorted(np.cumsum(counts), self._ranks, "right")
        left_out = counts.copy()
        left_out[places] = 0
        self._ranks = self._ranks - np.cumsum(left_out)[places]
        self._buckets, self._bucket_bits = values[places], self._tally.lost_bits
        self.settled = self._bucket_bits == 0
        self._tally = Tally()

    def statistics(self) -> dict[str, float | None]:
        """As NumPy's defaults: percentiles interpolate linearly, and `std` is the population's."""
        if self._buckets is None:
            return dict.fromkeys(STATISTICS)
        below, above = np.split(self._buckets, 2)
        percentiles = below + (above - below) * (self._positions() % 1)
        values = self._mean, math.sqrt(self._squares / self.count), self._min, *percentiles, self._max
        return dict(zip(STATISTICS, map(float, values), strict=True))

    def _positions(self) -> Floats:
        return np.array([quantile * (self.count - 1) for quantile in QUANTILES.values()])

    def _add_moments(self, values: Floats) -> None:
        """Chan's update, which unlike a sum of squares stays accurate when the spread is small."""
        count, mean = self.count + len(values), float(values.mean())
        shift = mean - self._mean
        self._squares += len(values) * (float(values.var()) + shift**2 * self.count / count)
        self._mean += shift * (len(values) / count)
        self._min, self._max, self.count = min(self._min, values.min()), max(self._max, values.max()), count


def _first_of_each(ordered: Floats) -> Integers:
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(is_first)


def _rounded(values: Floats, bits: int) -> Floats:
    """Towards zero, by clearing the lowest bits. That keeps their order."""
    return (values.view(np.int64) & -(1 << bits)).view(np.float64) if bits else values
