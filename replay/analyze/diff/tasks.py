"""The time that whole conversations took, over those that every run finished."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from replay.analyze.metrics import Floats
from replay.analyze.requests import Records
from replay.analyze.sessions import Phase, session_times
from replay.trace.read import TraceFile


class Tasks(NamedTuple):
    total_ms: Floats  # of each, in the order in which A's first run began them
    phases: dict[Phase, float]  # the mean ms of each part; none where a conversation is one request


def tasks_of(files: list[TraceFile], paired: bool) -> list[Tasks]:
    times = list(map(session_times, files))
    keys: list[Records] = [np.rec.fromarrays([each.passes, each.session_id]) for each in times]
    rows = [np.argsort(each.start_ns, kind="stable") for each in times]
    if paired:
        common = reduce(np.intersect1d, keys)
        rows = [np.intersect1d(common, own, return_indices=True)[2] for own in keys]
        order = np.argsort(times[0].start_ns[rows[0]], kind="stable")
        rows = [own[order] for own in rows]
    return [
        Tasks(each.total[own], {phase: float(ms[own].mean()) for phase, ms in each.phases.items() if len(own)})
        for each, own in zip(times, rows, strict=True)
    ]
