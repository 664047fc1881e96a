"""How well the capacity search does on seeded simulated queues: python -m tools.capacity_study [QUEUES]"""

import sys

import numpy as np

from replay.study.search import Bracket
from tests.study.queues import random_queue


def main(count: int) -> None:
    rows = []
    for seed in range(count):
        queue = random_queue(seed)
        levels = queue.search()
        best, seconds, limit = Bracket.of(levels).best, queue.seconds, queue.limit()
        rows.append(((best.rate if best else 0) / limit, len(levels), seconds / (queue.requests / limit)))
    found, runs, passes = np.array(rows).T
    print(f"within 10% of the limit: {(abs(found - 1) <= 0.1).sum()} of {count}")
    print(f"max_rate over the limit: {found.min():.2f} to {found.max():.2f}, median {np.median(found):.2f}")
    print(f"runs: mean {runs.mean():.1f}, most {runs.max():.0f}")
    print(f"time, in passes of the trace at the limit: median {np.median(passes):.1f}, most {passes.max():.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
