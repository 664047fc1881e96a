"""The order in which a trace's requests would reach a server."""

import heapq

import numpy as np

from replay.analyze.metrics import Integers
from replay.trace.graph import waits
from replay.trace.read import TraceFile

TOKENS_A_SECOND = 50  # later turns wait for replies, so some speed must be assumed


def planned_order(trace: TraceFile, concurrency: int | None = None) -> Integers:
    """Positions in the file, by when each row is due: on the trace's schedule, or with so many users."""
    arrivals = trace.integers("arrival_ns")
    due: list[float] = [0] * len(arrivals) if concurrency else arrivals.tolist()
    think, lasts = trace.integers("think_ns").tolist(), trace.integers("output_tokens") * (1e9 / TOKENS_A_SECOND) + 1
    starts, awaited = (each.tolist() for each in waits(trace))
    for row in np.argsort(trace.integers("turn"), kind="stable").tolist():
        for earlier in awaited[starts[row] : starts[row + 1]]:
            due[row] = max(due[row], due[earlier] + lasts[earlier] + think[row])
    times = np.array(due, float)
    if concurrency:
        _, first_rows, sessions = np.unique(trace.integers("session_id"), return_index=True, return_inverse=True)
        lengths, begins = np.zeros((2, len(first_rows)))
        np.maximum.at(lengths, sessions, times + lasts)
        free = [0.0] * min(concurrency, len(first_rows))  # when each user is done
        for session in np.lexsort([first_rows, arrivals[first_rows]]):
            begins[session] = heapq.heapreplace(free, free[0] + lengths[session])
        times += begins[sessions]
    return np.argsort(times, kind="stable")
