"""Servers with a known capacity, simulated without sockets or a clock, and a search run on them."""

import heapq
from dataclasses import dataclass

import numpy as np

from replay.analyze.capacity import Goal, assess
from replay.analyze.capacity.level import Course
from replay.analyze.slo import Slo
from replay.study.search import next_rate


@dataclass
class Queue:
    """So many slots, first come first served. A request's first token comes a twentieth into its mean service."""

    capacity: float
    slots: int
    requests: int
    patience: float  # the TTFT limit, in mean service times
    poisson: bool = False
    spread: float = 0.0  # of the lengths
    seed: int = 0

    def __post_init__(self):
        random = np.random.default_rng(self.seed)
        gaps = random.exponential(size=self.requests - 1) if self.poisson else np.ones(self.requests - 1)
        self.arrivals = np.append(0, np.cumsum(gaps) / gaps.mean())
        lengths = random.lognormal(0, self.spread, self.requests)
        self.lengths = lengths / lengths.mean()
        self.service_s = self.slots / self.capacity
        self.goal = Goal(Slo(ttft_ms=self.patience * self.service_s * 1000), 0.99)
        self.seconds = 0.0

    def level(self, rate, cut=True):
        due, service = self.arrivals / rate, self.lengths * self.service_s
        free, start = [0.0] * self.slots, np.empty(self.requests)
        for index in range(self.requests):
            start[index] = max(due[index], free[0])
            heapq.heapreplace(free, start[index] + service[index])
        first, end = start + np.minimum(self.service_s / 20, service), start + service
        missed = first - due > self.patience * self.service_s
        misses, enough = np.sort(end[missed]), self.goal.misses_hopeless(self.requests)
        stop = misses[enough - 1] if cut and len(misses) >= enough else end.max()
        self.seconds += stop
        finished = end <= stop
        course = Course(
            np.where(due <= stop, due, np.nan),
            np.where(first <= stop, first, np.nan),
            np.where(due <= stop, np.minimum(end, stop), np.nan),
            service,
            np.clip(stop - start, 0, service),
            finished,
            missed & finished,
            missed & finished,
            np.zeros(self.requests, bool),
            cut=not finished.all(),
        )
        return assess(rate, course, self.goal)

    def search(self, spoil=lambda level, index: level, choose=next_rate):
        levels = []
        while rate := choose(levels, self.requests):
            levels.append(spoil(self.level(rate), len(levels)))
        return levels

    def limit(self):
        """The highest rate that meets the SLO and is within the capacity, by brute force."""
        low, high = self.capacity / 1000, self.capacity
        for _ in range(12):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self.level(middle, cut=False).meets_slo else (low, middle)
        return low


def random_queue(seed):
    random = np.random.default_rng(seed)
    slots = int(random.choice([1, 2, 4, 16, 64]))
    capacity = 0.3 * 10 ** random.uniform(0, 4)
    requests = int(min(max(random.choice([100, 200, 500]), slots * 10, capacity), 3000))
    patience, poisson, spread = random.choice([0.5, 1, 3, 10]), random.random() < 0.5, random.choice([0, 0.5])
    return Queue(capacity, slots, requests, patience, poisson, spread, seed)
