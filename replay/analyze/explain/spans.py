"""Sums over many stretches of time, without comparing each with each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from replay.analyze.metrics import Floats


@dataclass(frozen=True)
class Spans:
    """The weight of the spans that are open: `heights[i]` from `times[i]` on, and 0 before and after them all."""

    times: Floats
    heights: Floats

    @classmethod
    def of(cls, starts: Floats, ends: Floats, weights: Floats | float = 1.0) -> Self:
        rises = np.broadcast_to(weights, starts.shape)
        times = np.concatenate([[0], starts, np.maximum(ends, starts)])
        order = np.argsort(times, kind="stable")
        return cls(times[order], np.cumsum(np.concatenate([[0], rises, -rises])[order]))

    def at(self, times: Floats) -> Floats:
        return np.concatenate([[0], self.heights])[np.searchsorted(self.times, times, "right")]

    def within(self, starts: Floats, ends: Floats) -> Floats:
        """Its integral over each of these spans."""
        area = np.concatenate([[0], np.cumsum(self.heights[:-1] * np.diff(self.times))])
        sums: Floats = np.maximum(np.interp(ends, self.times, area) - np.interp(starts, self.times, area), 0)
        return sums
