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
_HICCUP_MS = 20  # any busy machine holds up every slot this long now and then
_SATURATED = 0.9  # of a core
_LATE_MS, _LATE_SHARE = 50, 0.02
_COLUMNS = ("status", "scheduled_ns", "released_ns", "started_ns", "sent_ns", "end_ns")


class Bottleneck(Enum):
    CLIENT = auto()  # it was late, or left slots idle
    CONNECTING = auto()  # connections were slow to open
    TRACE = auto()  # it holds too little for the load


@dataclass(frozen=True)
class Shortfall:
    cause: Bottleneck
    message: str


@dataclass(frozen=True)
class _Sends:
    """One value a row. Times are in ns, and NaN for a row that never began."""

    failed: Mask
    unsent: Mask
    lag: Floats
    connecting: Floats
    due: Floats
    sent: Floats  # or, if it failed before that, began: `errors` speaks for those
    end: Floats


@dataclass(frozen=True)
class _Conversations:
    first_due: Floats
    last_end: Floats
    cut: Mask  # it had more to send when the run stopped
    held_ns: float  # the sum of the time in which each was in flight or thinking


def shortfalls(file: TraceFile, run: RunMetadata, has_turns: bool) -> list[Shortfall]:
    sends, load = _Sends(*read_arrays(file, _COLUMNS, _sends_in)), run.settings.load
    begun = ~np.isnan(sends.sent)
    if not begun.any():
        return []
    sends.end[begun & np.isnan(sends.end)] = np.nanmax(sends.sent)  # in flight when the client died
    late, absent = [] if load.concurrency else [*_late_sends(sends, run)], [*_short_run(sends, run)]
    open_ns = float(np.sum(sends.end - sends.sent, where=begun))
    if users := load.concurrency:
        each = _conversations(file, sends) if has_turns else _Conversations(sends.due, sends.end, sends.unsent, open_ns)
        absent += _idle_slots(*_users_time(each, users, _stop_ns(sends, run)), sends, run)
        absent += _too_few(len(each.cut), users)
    elif cap := load.max_in_flight:
        absent += _idle_slots(_time_in_slots(sends.due[begun], sends.end[begun], cap), open_ns, sends, run)
    # Rows that someone has since filtered out would look like load that was never sent.
    if absent and file.metadata.get("requests_hash") not in (None, file.hashes()["requests_hash"]):
        return late
    return late + absent


def load_warnings(found: list[Shortfall]) -> list[Caveat]:
    return [Caveat(Code.LOAD_NOT_HELD, " ".join(each.message for each in found))] if found else []


def _sends_in(rows: Batch) -> tuple[Mask | Floats, ...]:
    sent = np.fmax(rows["sent_ns"], rows["started_ns"])
    delays = np.array([rows.lag * MS, sent - rows["started_ns"]], np.float32)
    return rows.failed, rows.among("status", Status.UNSENT), *delays, rows["scheduled_ns"], sent, rows["end_ns"]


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


def _idle_slots(wanted_ns: float, held_ns: float, sends: _Sends, run: RunMetadata) -> Iterator[Shortfall]:
    load, slots, begun = run.settings.load, run.settings.load.slots or 0, ~np.isnan(sends.sent)
    lost_ns = wanted_ns - held_ns
    excused_ns = 0 if (run.client.busy or 0) >= _SATURATED else _HANDOVER_MS * MS * begun.sum()
    if lost_ns > max(_TOLERANCE * wanted_ns, excused_ns, _HICCUP_MS * MS * slots):
        lag_ns, connecting_ns = np.nansum(sends.lag), np.nansum(sends.connecting)
        cause, why = _blame(lag_ns, connecting_ns, lost_ns - lag_ns - connecting_ns, run)
        share = lost_ns / wanted_ns
        size = (
            f"On average {slots * (1 - share):,.1f} of the {slots:,} users were in flight or thinking"
            if load.concurrency
            else f"Requests waited while slots of the {slots:,} allowed stood empty"
        )
        yield Shortfall(cause, f"{size}, so the server got {share:.0%} less load than was asked for. {why}")


def _stop_ns(sends: _Sends, run: RunMetadata) -> float:
    """When the run stopped sending."""
    time_was_up = run.stopped and run.stopped.reason == StopReason.DURATION
    return (run.settings.load.duration_s or 0) * 1e9 if time_was_up else float(np.nanmax(sends.sent))


def _conversations(file: TraceFile, sends: _Sends) -> _Conversations:
    keys, think = read_arrays(file, ("session_id", "pass", "think_ns"), lambda x: (x.conversation, x["think_ns"]))
    ids, own = np.unique(keys, return_inverse=True)
    first_due, last_end = np.full((2, len(ids)), np.nan)
    np.fmin.at(first_due, own, sends.due)
    np.fmax.at(last_end, own, sends.end)
    cut = (np.bincount(own, sends.unsent) > 0) & (np.bincount(own, sends.failed) == 0)
    thought = think > 0
    in_flight, thinking = (own, sends.sent, sends.end), (own[thought], (sends.due - think)[thought], sends.due[thought])
    return _Conversations(first_due, last_end, cut, _time_covered(*map(np.append, in_flight, thinking)))


def _users_time(each: _Conversations, users: int, stop_ns: float) -> tuple[float, float]:
    """How long a closed loop's conversations wanted a slot, and how long they used one. One that began and was cut
    was thinking until the stop."""
    handed_over = np.nan_to_num(np.sort(each.first_due)[:users])  # a warm-up gives up its slots one by one
    wanted_from = np.pad(handed_over, (0, len(each.cut) - len(handed_over)), constant_values=handed_over.max(initial=0))
    wanted_until = np.fmax(each.last_end, each.cut * stop_ns)
    held_ns = each.held_ns + float(np.nansum(wanted_until - each.last_end))
    return _time_in_slots(wanted_from, wanted_until, users), held_ns


def _time_in_slots(starts: Floats, ends: Floats, slots: int) -> float:
    """The sum over time of the spans that are open, counting no more than `slots` at once. It reuses the arrays."""
    starts.sort()
    ends.sort()
    np.maximum(starts[slots:], ends[:-slots], out=starts[slots:])
    return float(np.sum(ends - starts, where=ends > starts))


def _time_covered(owners: Integers, starts: Floats, ends: Floats) -> float:
    """The sum, over owners, of the time in which any of that owner's spans is open."""
    known = ends > starts
    apart = owners[known] * (np.nanmax(ends) - np.nanmin(starts))  # lays the owners end to end
    order = np.argsort(starts := starts[known] + apart)
    starts, reach = starts[order], np.maximum.accumulate((ends[known] + apart)[order])
    starts[1:] = np.maximum(starts[1:], reach[:-1])
    return float((reach - starts).sum())


def _short_run(sends: _Sends, run: RunMetadata) -> Iterator[Shortfall]:
    load, length_s = run.settings.load, np.nanmax(sends.end) / 1e9
    if not run.stopped and length_s < (1 - _TOLERANCE) * (load.duration_s or 0) < math.inf:
        yield Shortfall(
            Bottleneck.TRACE,
            f"The trace ran out after {length_s:,.1f} s of the {load.duration_s:,g} s that `--duration` asked for. "
            "Add `--loop` to go round it, or compile a longer one.",
        )


def _too_few(conversations: int, users: int) -> Iterator[Shortfall]:
    if conversations < (1 - _TOLERANCE) * users:
        yield Shortfall(
            Bottleneck.TRACE,
            f"At most {conversations:,} of the {users:,} users had work, since the trace holds only that "
            "many conversations. Compile a longer one, or lower `--concurrency`.",
        )


def _blame(lag_ns: float, connecting_ns: float, idle_ns: float, run: RunMetadata) -> tuple[Bottleneck, str]:
    if connecting_ns > max(lag_ns, idle_ns):
        return Bottleneck.CONNECTING, (
            "Most of that time went on waiting for a connection. Look at how quickly the server, or a proxy before "
            "it, accepts connections and TLS, and whether it keeps them alive."
        )
    if idle_ns > lag_ns:
        return (
            Bottleneck.CLIENT,
            "The client had work for the free slots, and left them idle. Try `--workers 1`.",
        )
    return Bottleneck.CLIENT, f"The client fell behind. {workers_advice(run.client)}"
