"""`load_not_held`: the load that the server got, against the load that was asked for, whatever came between them.

Three things are weighed: the time that slots were in use against the time that work wanted them, each send against
when it could have left, and the run's length against its duration.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from replay.analyze.batch import Batch, read_arrays
from replay.analyze.caveats import Caveat, Code
from replay.analyze.checks.lateness import workers_advice
from replay.analyze.metrics import MS, Floats, Integers, Mask
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import Status, StopReason
from replay.trace.read import TraceFile

_TOLERANCE = 0.1  # of the slots' time, and of the duration
_HANDOVER_MS = 1  # what a client with time to spare may take to refill a slot
_SATURATED = 0.9  # of a core
_LATE_MS, _LATE_SHARE = 50, 0.02
_COLUMNS = (
    "status",
    "session_id",
    "pass",
    "think_ns",
    "scheduled_ns",
    "released_ns",
    "started_ns",
    "sent_ns",
    "end_ns",
)


class Cause(Enum):
    CLIENT = auto()  # it was late, or left slots idle
    CONNECTING = auto()  # connections were slow to open
    TRACE = auto()  # it holds too little for the load


@dataclass(frozen=True)
class Shortfall:
    cause: Cause
    message: str


@dataclass(frozen=True)
class _Sends:
    """Times in ns, NaN for a row that never began."""

    conversation: Integers
    failed: Mask
    unsent: Mask
    think: Floats
    due: Floats
    lag: Floats
    connecting: Floats
    sent: Floats  # or, if it failed before that, began: `errors` speaks for those
    end: Floats


def shortfalls(file: TraceFile, run: RunMetadata) -> list[Shortfall]:
    sends, load = _Sends(*read_arrays(file, _COLUMNS, _sends_in)), run.settings.load
    if np.isnan(sends.sent).all():
        return []
    late = [] if load.concurrency else [*_late_sends(sends, run)]
    absent = [*_idle_slots(sends, run), *_short_trace(sends, run)]
    # Rows that someone has since filtered out would look like load that was never sent.
    if absent and file.metadata.get("requests_hash") not in (None, file.hashes()["requests_hash"]):
        return late
    return late + absent


def load_warnings(found: list[Shortfall]) -> list[Caveat]:
    return [Caveat(Code.LOAD_NOT_HELD, " ".join(each.message for each in found))] if found else []


def _sends_in(rows: Batch) -> tuple[Integers | Mask | Floats, ...]:
    started = rows["started_ns"]
    sent = np.fmax(rows["sent_ns"], started)
    times = rows["think_ns"], rows["scheduled_ns"], started - rows["released_ns"], sent - started, sent
    return rows.conversation, rows.failed, rows.among("status", Status.UNSENT), *times, rows["end_ns"]


def _late_sends(sends: _Sends, run: RunMetadata) -> Iterator[Shortfall]:
    late_ms = (sends.lag + sends.connecting) / MS
    late, begun = late_ms > _LATE_MS, int((~np.isnan(late_ms)).sum())
    if late.sum() >= max(_LATE_SHARE * begun, 2):
        cause, why = _blame(sends.lag[late].sum(), sends.connecting[late].sum(), 0, run)
        yield Shortfall(
            cause,
            f"{late.sum():,} of {begun:,} requests left more than {_LATE_MS} ms late, and up to "
            f"{np.nanmax(late_ms):,.0f} ms, so the server did not get the schedule that was asked for. {why}",
        )


def _idle_slots(sends: _Sends, run: RunMetadata) -> Iterator[Shortfall]:
    load, begun = run.settings.load, ~np.isnan(sends.sent)
    if not (slots := load.slots) or slots < 0:
        return
    end = np.where(np.isnan(sends.end) & begun, np.nanmax(sends.sent), sends.end)  # in flight when the client died
    if load.concurrency:
        wanted_ns, held_ns = _users_time(sends, end, run, slots)
    else:
        wanted_ns, held_ns = _time_in_slots(sends.due[begun], end[begun], slots), np.nansum(end - sends.sent)
    lost_ns = wanted_ns - held_ns
    excused_ns = 0 if (run.client.busy or 0) >= _SATURATED else _HANDOVER_MS * MS * begun.sum()
    if lost_ns > max(_TOLERANCE * wanted_ns, excused_ns):
        lag_ns, connecting_ns = np.nansum(sends.lag), np.nansum(sends.connecting)
        cause, why = _blame(lag_ns, connecting_ns, lost_ns - lag_ns - connecting_ns, run)
        share = lost_ns / wanted_ns
        size = (
            f"On average {slots * (1 - share):,.1f} of the {slots:,} users were in flight or thinking"
            if load.concurrency
            else f"Requests waited while slots of the {slots:,} allowed stood empty"
        )
        yield Shortfall(cause, f"{size}, so the server got {share:.0%} less load than was asked for. {why}")


def _users_time(sends: _Sends, end: Floats, run: RunMetadata, users: int) -> tuple[float, float]:
    """How long a closed loop's conversations wanted a slot, and how long they were in flight or thinking."""
    ids, own = np.unique(sends.conversation, return_inverse=True)
    first_due, last_end = np.full((2, len(ids)), np.nan)
    np.fmin.at(first_due, own, sends.due)
    np.fmax.at(last_end, own, end)
    timed_out = run.stopped and run.stopped.reason == StopReason.DURATION
    stop_ns = (run.settings.load.duration_s or 0) * 1e9 if timed_out else np.nanmax(sends.sent)
    cut = (np.bincount(own, sends.unsent) > 0) & (np.bincount(own, sends.failed) == 0)
    wanted_until = np.where(cut, np.fmax(last_end, stop_ns), last_end)
    handed_over = np.nan_to_num(np.sort(first_due)[:users])  # a warm-up gives up its slots one by one
    wanted_from = np.pad(handed_over, (0, len(ids) - len(handed_over)), constant_values=handed_over.max())

    thought = sends.think > 0
    spans = (
        (own, sends.sent, end),
        (own[thought], (sends.due - sends.think)[thought], sends.due[thought]),
        (np.flatnonzero(cut), last_end[cut], wanted_until[cut]),  # thinking when the run stopped
    )
    held_ns = _time_covered(*(np.concatenate(parts) for parts in zip(*spans, strict=True)))
    return _time_in_slots(wanted_from, np.nan_to_num(wanted_until), users), held_ns


def _time_in_slots(starts: Floats, ends: Floats, slots: int) -> float:
    """The sum over time of the spans that are open, counting no more than `slots` at once."""
    starts, ends = np.sort(starts), np.sort(ends)
    starts[slots:] = np.maximum(starts[slots:], ends[:-slots])
    return float(np.maximum(ends - starts, 0).sum())


def _time_covered(owners: Integers, starts: Floats, ends: Floats) -> float:
    """The sum, over owners, of the time in which any of that owner's spans is open."""
    known = ends > starts
    apart = owners[known] * (np.nanmax(ends) - np.nanmin(starts))  # lays the owners end to end
    order = np.argsort(starts := starts[known] + apart)
    starts, reach = starts[order], np.maximum.accumulate((ends[known] + apart)[order])
    starts[1:] = np.maximum(starts[1:], reach[:-1])
    return float((reach - starts).sum())


def _short_trace(sends: _Sends, run: RunMetadata) -> Iterator[Shortfall]:
    load, length_s = run.settings.load, np.nanmax(np.fmax(sends.end, sends.sent)) / 1e9
    if not run.stopped and length_s < (1 - _TOLERANCE) * (load.duration_s or 0) < math.inf:
        yield Shortfall(
            Cause.TRACE,
            f"The trace ran out after {length_s:,.1f} s of the {load.duration_s:,g} s that `--duration` asked for. "
            "Add `--loop` to go round it, or compile a longer one.",
        )
    conversations = len(np.unique(sends.conversation)) if load.concurrency else 0
    if load.concurrency and conversations < (1 - _TOLERANCE) * load.concurrency:
        yield Shortfall(
            Cause.TRACE,
            f"At most {conversations:,} of the {load.concurrency:,} users had work, since the trace holds only that "
            "many conversations. Compile a longer one, or lower `--concurrency`.",
        )


def _blame(lag_ns: float, connecting_ns: float, idle_ns: float, run: RunMetadata) -> tuple[Cause, str]:
    if connecting_ns > max(lag_ns, idle_ns):
        return Cause.CONNECTING, (
            "Most of that time went on waiting for a connection. Look at how quickly the server, or a proxy before "
            "it, accepts connections and TLS, and whether it keeps them alive."
        )
    if idle_ns > lag_ns:
        return Cause.CLIENT, "The client had work for the free slots and did not give it to them. Try `--workers 1`."
    return Cause.CLIENT, f"The client fell behind. {workers_advice(run.client)}"
