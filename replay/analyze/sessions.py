"""How long each conversation took, from its first send to its last token, and where that time went.

The time is split along the critical path: from the request that ended last, back through whichever request each one
waited for longest. Sub-agents that ran beside that path cost the user nothing, and count for nothing.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from replay.analyze.batch import Batch, read_arrays
from replay.analyze.metrics import MS, Floats, Integers, Mask
from replay.trace.graph import waits
from replay.trace.read import TraceFile

_COLUMNS = ("session_id", "pass", "status", "scheduled_ns", "sent_ns", "first_token_ns", "last_token_ns", "end_ns")


class Phase(StrEnum):
    THINKING = auto()  # and tools: the trace's own pauses
    WAITING = auto()  # for a slot, a connection or the client
    FIRST_TOKENS = auto()  # all of a reply that was not streamed
    DECODING = auto()

    @property
    def label(self) -> str:
        return "thinking and tools" if self == Phase.THINKING else self.replace("_", " ")


@dataclass(frozen=True)
class SessionTimes:
    """One value, in ms, for each conversation whose requests all succeeded. The phases add up to the total."""

    session_id: Integers
    passes: Integers
    start_ns: Floats  # its first send
    total: Floats
    phases: dict[Phase, Floats]
    of_row: Integers  # for each row of the file, the index of its conversation here, or -1
    critical: Mask  # the rows on a critical path
    left_out: int  # conversations that began, and then failed or were cut off


def session_times(file: TraceFile) -> SessionTimes:
    keys, ids, passes, ok, due, sent, first, last, end = read_arrays(file, _COLUMNS, _times_in)
    _, a_row, own = np.unique(keys, return_index=True, return_inverse=True)
    whole = np.bincount(own, ~ok) == 0
    start = np.full(len(a_row), np.nan)
    np.fmin.at(start, own, sent)

    final = _latest(own, last, np.arange(len(own)), len(a_row))[whole]
    edges = waits(file)
    before = _latest(np.repeat(np.arange(len(own)), np.diff(edges.starts)), end[edges.rows], edges.rows, len(own))
    critical, rows = np.zeros(len(own), bool), final
    while len(rows):
        critical[rows] = True
        rows = before[rows][before[rows] >= 0]

    end[final] = last[final]
    spent = {
        Phase.WAITING: sent - np.fmax(due, start[own]),
        Phase.FIRST_TOKENS: first - sent,
        Phase.DECODING: end - first,
    }
    phases = {phase: np.bincount(own, np.where(critical, ns, 0))[whole] / MS for phase, ns in spent.items()}
    total = (last[final] - start[whole]) / MS
    return SessionTimes(
        ids[a_row[whole]],
        passes[a_row[whole]],
        start[whole],
        total,
        {Phase.THINKING: np.maximum(total - sum(phases.values()), 0), **phases},
        of_row=np.where(whole, whole.cumsum() - 1, -1)[own],
        critical=critical,
        left_out=int((~whole & ~np.isnan(start)).sum()),
    )


def _times_in(rows: Batch) -> tuple[Integers | Mask | Floats, ...]:
    last = np.where(np.isnan(rows["last_token_ns"]), rows["end_ns"], rows["last_token_ns"])
    times = rows["scheduled_ns"], rows["sent_ns"], np.fmin(rows["first_token_ns"], last), last, rows["end_ns"]
    return rows.conversation, rows.integers("session_id"), rows.passes, rows.ok & (last >= rows["sent_ns"]), *times


def _latest(owners: Integers, times: Floats, rows: Integers, count: int) -> Integers:
    """For each of `count` owners, the one of its rows with the latest time, or -1 if it has none."""
    order = np.lexsort((times, owners))
    is_last = np.diff(owners[order], append=count) > 0
    latest = np.full(count, -1)
    latest[owners[order][is_last]] = rows[order][is_last]
    return latest
