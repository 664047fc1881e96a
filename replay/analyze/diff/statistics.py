"""Is a change real? Estimates of log(B / A), and the tests on them. Pure: numbers in, numbers out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from replay.analyze.metrics import Floats, Integers

ALPHA = 0.05  # the chance of a false alarm: the usual 5%, which goes with 95% intervals
BLOCKS = 10  # of a run. More would be too short to be independent, and fewer would widen the interval
_RESAMPLES = 2000  # their spread is then within about 2% of what infinitely many would give

Key = TypeVar("Key")


@dataclass(frozen=True)
class Estimate:
    log_ratio: float
    standard_error: float
    degrees_of_freedom: float

    def interval(self) -> tuple[float, float]:
        """The 95% interval of the change, as fractions of A."""
        from scipy.special import stdtrit  # here, so that only a diff pays for loading SciPy

        margin = self.standard_error * stdtrit(self.degrees_of_freedom, 1 - ALPHA / 2)
        return math.expm1(self.log_ratio - margin), math.expm1(self.log_ratio + margin)

    def runs_to_exclude(self, log_bound: float, runs: int, choices: range) -> int:
        """The fewest runs a side whose interval would leave the bound out, if change and noise stayed as they are."""
        from scipy.special import stdtrit

        counts = np.array(choices or [runs + 1])
        margins = self.standard_error * np.sqrt(runs / counts) * stdtrit(2 * counts - 2, 1 - ALPHA / 2)
        return int(counts[margins < abs(self.log_ratio - log_bound)].min(initial=counts[-1]))

    def p_value(self) -> float:
        from scipy.special import stdtr

        if not self.standard_error:
            return 0.0 if self.log_ratio else 1.0
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.log_ratio) / self.standard_error))


def geometric_mean(values: Sequence[float]) -> float:
    """Relative to the first value, so that equal values give exactly themselves."""
    return values[0] * math.exp(np.log(np.divide(values, values[0])).mean())


def welch(a: Sequence[float], b: Sequence[float]) -> Estimate:
    """From one value a run. Runs that agree exactly, which `scipy.stats.ttest_ind` cannot take, give a point."""
    variances = np.array([np.log(np.divide(side, side[0])).var(ddof=1) / len(side) for side in (a, b)])
    spread = (variances**2 / [len(a) - 1, len(b) - 1]).sum()
    freedom = variances.sum() ** 2 / spread if spread else 1
    return Estimate(math.log(geometric_mean(b) / geometric_mean(a)), math.sqrt(variances.sum()), freedom)


def holm(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Adjusted so that the chance of any false alarm in the family stays within ALPHA."""
    adjusted, highest = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        tests_left = len(p_values) - rank
        highest = max(highest, min(1.0, p_values[key] * tests_left))
        adjusted[key] = highest
    return adjusted


def block_draws(seed: int) -> Integers:
    """How often each resample takes each block. Two sides that share a seed are paired."""
    drawn = np.random.PCG64(seed).random_raw((_RESAMPLES, BLOCKS)) % BLOCKS  # raw output is the same in every NumPy
    return np.stack([(drawn == block).sum(axis=1) for block in range(BLOCKS)], axis=1)


def bootstrap(log_ratio: float, a: Floats, b: Floats, blocks: int = BLOCKS) -> Estimate | None:
    """From each side's figure in every resample, of so many blocks that hold anything.

    The resamples' own percentiles are too close together when there are only ten blocks, so their spread is used as
    a standard error, with Student's t.
    """
    usable = (a > 0) & (b > 0)
    if usable.mean() < 0.5:
        return None
    spread = np.log(b[usable] / a[usable]).std() * math.sqrt(blocks / (blocks - 1))
    return Estimate(log_ratio, float(spread), blocks - 1)


def resampled_ratio(draws: Integers, numerators: Floats, denominators: Floats) -> Floats:
    """A mean or a rate in every resample, from each block's totals."""
    below = draws @ denominators
    return np.asarray(draws @ numerators / np.where(below > 0, below, np.nan))


def resampled_quantiles(
    draws: Integers, blocks: Sequence[tuple[Floats, Integers]], quantiles: Sequence[float]
) -> Floats:
    """Each quantile in every resample, from each block's sorted values and their counts, by bisection."""
    grid = np.unique(np.concatenate([values for values, _ in blocks]))
    up_to = np.stack(
        [np.append(0, counts.cumsum())[values.searchsorted(grid, "right")] for values, counts in blocks], 1
    )
    wanted = np.outer(quantiles, draws @ up_to[-1])
    low, high = np.zeros(wanted.shape, int), np.full(wanted.shape, len(grid) - 1)
    while (low < high).any():
        middle = (low + high) // 2
        enough = np.einsum("qrb,rb->qr", up_to[middle], draws) >= wanted
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return np.where(wanted > 0, grid[low], np.nan)
