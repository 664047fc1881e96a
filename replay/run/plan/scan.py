"""What a run must know of a trace before its first request. It reads only columns of numbers and names."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from replay.errors import InputError, setting
from replay.settings import Load
from replay.trace.read import TraceFile

Integers = npt.NDArray[np.int64]

_CHECKED_BYTES = 64 << 20  # a larger trace would hold up the launch, so its values are checked as they are reached
_TYPICAL_TOKEN_NS = 10_000_000
_LONGEST_RUN_NS = 10**18


@dataclass(frozen=True)
class Conversations:
    """For each row of the file."""

    after: Integers  # the position of the turn before, or -1
    last: npt.NDArray[np.bool_]
    number: Integers  # its conversation's, from 0 with no gaps


@dataclass(frozen=True)
class TraceScan:
    rows: int
    models: set[str | None]
    order: Integers | None  # the positions in order of arrival, if the file is not in it
    conversations: Conversations | None  # if any has several turns
    stretch: float  # arrivals are multiplied by this,
    spacing_ns: float  # or, if this is not 0, replaced by an even spacing
    first_ns: int
    at_once: int  # the most requests that are sure to be in flight together
    likely_streams: int  # the most, if each streams at a typical speed

    def rescale(self, arrival_ns: int, rank: int) -> int:
        if self.spacing_ns:
            return round(rank * self.spacing_ns)
        return arrival_ns if self.stretch == 1 else round(arrival_ns * self.stretch)


def scan_trace(trace: TraceFile, load: Load) -> TraceScan:
    rows = trace.num_rows
    if not rows:
        raise InputError(f"{trace.path} has no rows, so there is nothing to send. Loosen the filter that made it.")
    trace.verify()
    models: set[str | None] = set()
    for batch in trace.batches(None if trace.unpacked_bytes() < _CHECKED_BYTES else ["model"]):
        models.update(batch["model"].unique().to_pylist())
    _check_unique(trace, trace.integers("request_id"))
    conversations = _link_turns(trace)
    arrivals = trace.integers("arrival_ns")
    order = np.argsort(arrivals, kind="stable") if (arrivals[1:] < arrivals[:-1]).any() else None
    stretch, spacing_ns = _rescaling(rows, int(np.ptp(arrivals)), load)
    if max(int(arrivals.max()) * stretch, rows * spacing_ns) > _LONGEST_RUN_NS:
        raise InputError(f"At this {setting('rate')} or {setting('speed')} the run would take decades. Raise it.")
    if spacing_ns:
        arrivals = np.arange(rows, dtype=np.int64)
    np.multiply(arrivals, spacing_ns or stretch, out=arrivals, casting="unsafe")
    first_ns = int(arrivals.min())
    starts = arrivals if conversations is None else arrivals[conversations.after < 0]
    ends = trace.integers("output_tokens")
    ends *= _TYPICAL_TOKEN_NS
    ends += arrivals
    for times in (arrivals, starts, ends):
        times.sort()
    if load.concurrency:
        at_once = likely_streams = min(load.concurrency, len(starts))
    else:
        most = min(load.max_in_flight or rows, len(starts))
        at_once, likely_streams = min(most, _most_open(starts, starts)), min(most, _most_open(arrivals, ends))
    return TraceScan(rows, models, order, conversations, stretch, spacing_ns, first_ns, at_once, likely_streams)


def count_over(trace: TraceFile, context_tokens: int, models: list[str | None] | None) -> tuple[int, int]:
    """How many requests, for these models or for all, do not fit the context; and the longest."""
    totals = trace.integers("input_tokens")
    totals += trace.integers("output_tokens")
    if models:
        totals *= [name in models for batch in trace.batches(["model"]) for name in batch["model"].to_pylist()]
    return int((totals > context_tokens).sum()), int(totals.max())


def _rescaling(rows: int, span_ns: int, load: Load) -> tuple[float, float]:
    if load.rate is None:
        return 1 / (load.speed or 1), 0
    if math.isinf(load.rate):
        return 0, 0
    return ((rows - 1) * 1e9 / load.rate / span_ns, 0) if span_ns else (1, 1e9 / load.rate)


def _most_open(starts: Integers, ends: Integers) -> int:
    """The most spans that overlap, given their sorted starts and sorted ends."""
    most = 0
    for at in range(0, len(starts), 65536):
        some = starts[at : at + 65536]
        most = max(most, int((np.arange(at + 1, at + 1 + len(some)) - np.searchsorted(ends, some)).max()))
    return most


def _check_unique(trace: TraceFile, ids: Integers) -> None:
    ids.sort()
    if len(twice := ids[1:][ids[1:] == ids[:-1]]):
        raise InputError(f"{trace.path} has request_id {twice[0]} more than once. Number the rows afresh.")


def _link_turns(trace: TraceFile) -> Conversations | None:
    sessions = trace.integers("session_id")
    sessions.sort()
    if not (sessions[1:] == sessions[:-1]).any():
        return None
    sessions, turns = trace.integers("session_id"), trace.integers("turn")
    order = np.lexsort((turns, sessions))
    sessions, turns = sessions[order], turns[order]
    follows = sessions[1:] == sessions[:-1]
    if len(twice := np.flatnonzero(follows & (turns[1:] == turns[:-1]))):
        raise InputError(
            f"{trace.path} has turn {turns[twice[0]]} of session_id {sessions[twice[0]]} more than once. "
            "Give each conversation a session_id of its own."
        )
    after, last, number = turns, np.ones(len(order), np.bool_), sessions  # their memory serves again
    after[:] = -1
    after[order[1:][follows]] = order[:-1][follows]
    last[order[:-1][follows]] = False
    number[order[0]], number[order[1:]] = 0, np.cumsum(~follows)
    return Conversations(after, last, number)
