"""What a run must know of a trace before its first request: when each row is due, and in what order to read them."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from replay.errors import InputError, setting
from replay.settings import Load, Settings
from replay.trace.graph import Waits, bases, waits
from replay.trace.read import TraceFile
from replay.trace.rows import requests_in
from replay.wire import BodyOptions, refusal_of

Integers = npt.NDArray[np.int64]

_CHECKED_BYTES = 64 << 20  # a larger trace would hold up the start, so its values are checked as they are reached
_QUICK_TOKEN_NS = 1_000_000  # a stream's speed is not known before the run, so the client is sized for the quickest
_LONGEST_RUN_NS = 10**18  # 32 years: times up to here, and their sums, fit 64 bits
_SPANS_AT_ONCE = 65_536  # so that a trace of millions needs no further arrays of its size


@dataclass(frozen=True)
class Turns:
    """How rows form conversations. All are by position in the file."""

    conversation: Integers  # its number, in the order in which conversations start
    of: Integers  # how many turns that has
    start_ns: Integers  # when that starts
    needed_ns: Integers  # the first arrival among this turn and those after it
    waits: Waits
    bases: Integers | None  # of a compact trace


@dataclass(frozen=True)
class TraceScan:
    rows: int
    conversations: int
    models: set[str | None]
    endpoints: set[str]
    arrival_ns: Integers  # as rescaled for this run
    order: Integers | None  # the positions in the order in which they are needed, if the file is not in it
    turns: Turns | None  # unless each row is a conversation
    spacing_ns: float  # if not 0, the arrivals were all one, and are spaced evenly instead
    first_ns: int
    pass_ns: int  # how long one pass of a loop lasts
    closed_loop: bool
    at_once: int  # the most requests that are sure to be in flight together
    peak_tokens_s: float  # the most that a quick server would send


def scan_trace(trace: TraceFile, settings: Settings) -> TraceScan:
    rows, load = trace.num_rows, settings.load
    if not rows:
        raise InputError(f"{trace.path} has no rows, so there is nothing to send. Loosen the filter that made it.")
    trace.verify()
    models, endpoints = _check_values(trace, settings)
    _check_unique(trace, trace.integers("request_id"))
    arrivals, spacing_ns = _rescaled(trace.integers("arrival_ns"), load)
    order = np.argsort(arrivals, kind="stable") if (arrivals[1:] < arrivals[:-1]).any() else None
    pass_ns = _pass_ns(trace, arrivals, load) if load.loop else 0
    closed_loop = bool(load.concurrency) or (load.loop and not pass_ns)
    turns, starts = None, arrivals
    if "after" in trace.columns or _has_twins(trace.integers("session_id")):
        turns, order = _link_turns(trace, arrivals, closed_loop)
        starts = turns.start_ns[np.unique(turns.conversation, return_index=True)[1]]
    at_once, streams = _crowding(trace, arrivals, starts, load, closed_loop, pass_ns)
    return TraceScan(
        rows=rows,
        conversations=len(starts),
        models=models,
        endpoints=endpoints,
        arrival_ns=arrivals,
        order=order,
        turns=turns,
        spacing_ns=spacing_ns,
        first_ns=int(arrivals.min()),
        pass_ns=pass_ns,
        closed_loop=closed_loop,
        at_once=at_once,
        peak_tokens_s=streams * 1e9 / _QUICK_TOKEN_NS,
    )


def _check_values(trace: TraceFile, settings: Settings) -> tuple[set[str | None], set[str]]:
    """Refuses a row that its API cannot take. Returns the models and the APIs that the rows use."""
    models: set[str | None] = set()
    endpoints: set[str] = set()
    all_plain = bool(trace.integers("output_tokens").all())
    for batch in trace.batches(None if trace.unpacked_bytes() < _CHECKED_BYTES else ["model", "endpoint", "extra"]):
        models.update(batch["model"].unique().to_pylist())
        endpoints.update(settings.endpoint or name or "chat" for name in batch["endpoint"].unique().to_pylist())
        all_plain &= batch["extra"].null_count == len(batch)
    if endpoints != {"chat"} or not all_plain:
        options = BodyOptions(endpoint=settings.endpoint, fields=dict(settings.extra_body))
        for batch in trace.batches(["request_id", *trace.request_columns]):
            for index, request in enumerate(requests_in(batch)):
                if why := refusal_of(request, options):
                    raise InputError(f"{trace.path}, request {batch['request_id'][index]}: {why}")
    return models, endpoints


def _check_unique(trace: TraceFile, ids: Integers) -> None:
    if _has_twins(ids):
        twice = ids[np.argmax(ids[1:] == ids[:-1])]
        raise InputError(f"{trace.path} has request_id {twice} more than once. Number the rows afresh.")


def _has_twins(values: Integers) -> bool:
    """Whether any value is there twice. It sorts them in place."""
    values.sort()
    return bool((values[1:] == values[:-1]).any())


def _rescaled(arrivals: Integers, load: Load) -> tuple[Integers, float]:
    rows, span_ns, spacing_ns = len(arrivals), int(np.ptp(arrivals)), 0.0
    if load.rate is None:
        stretch = 1 / (load.speed or 1)
    elif span_ns and load.loop:  # a pass lasts one mean gap longer than its arrivals, and it is what has the rate
        instants = len(np.unique(arrivals))
        stretch = rows * 1e9 / load.rate * (instants - 1) / instants / span_ns
    elif span_ns or math.isinf(load.rate):
        stretch = (rows - 1) * 1e9 / load.rate / (span_ns or 1)
    else:
        spacing_ns = 1e9 / load.rate
        arrivals, stretch = np.arange(rows), spacing_ns
    if max(int(arrivals.max()), 1) * stretch > _LONGEST_RUN_NS:
        raise InputError(f"At this {setting('rate')} or {setting('speed')} the run would take decades. Raise it.")
    return arrivals if stretch == 1 else np.rint(arrivals * stretch).astype(np.int64), spacing_ns


def _pass_ns(trace: TraceFile, arrivals: Integers, load: Load) -> int:
    """The next pass follows the last arrival by the mean gap between two.

    Arrivals that are all at once give a loop no pace. A cap then serves as so many users: if it counted requests, new
    conversations without end would be due before any second turn.
    """
    instants = len(np.unique(arrivals))
    if load.rate:
        pass_ns = round(len(arrivals) * 1e9 / load.rate)
    else:
        pass_ns = int(np.ptp(arrivals)) * instants // max(instants - 1, 1)
    cap_can_serve = load.max_in_flight and "after" not in trace.columns  # sub-agents would exceed it
    if not (pass_ns or load.concurrency or cap_can_serve):
        raise InputError(
            f"The requests of {trace.path} are all due at once, so {setting('loop', True)} would send them without "
            f"end or pause. Give it a pace with {setting('rate')} or {setting('concurrency')}."
        )
    return pass_ns


def _link_turns(trace: TraceFile, arrivals: Integers, closed_loop: bool) -> tuple[Turns, Integers | None]:
    """A turn is read no later than any that follows it, and a closed loop reads whole conversations in a row."""
    rows, sessions, turns = len(arrivals), trace.integers("session_id"), trace.integers("turn")
    by_arrival, by_turn = np.argsort(arrivals, kind="stable"), np.lexsort((turns, sessions))
    session = np.unique(sessions, return_inverse=True)[1]
    # The least rank by arrival among a turn and those after it. The offsets keep each session's minimum to itself.
    offset_ranks = (np.argsort(by_arrival) + session * rows)[by_turn]
    needed = np.empty(rows, np.int64)
    needed[by_turn] = np.minimum.accumulate(offset_ranks[::-1])[::-1] % rows
    sizes = np.bincount(session)
    first_needed = needed[by_turn[sizes.cumsum() - sizes]]
    number = np.argsort(np.argsort(first_needed))[session]
    order = np.lexsort((turns, number if closed_loop else needed))
    start_ns, needed_ns = arrivals[by_arrival[first_needed]][session], arrivals[by_arrival[needed]]
    linked = Turns(
        number, sizes[session], start_ns, needed_ns, waits(trace), bases(trace) if trace.is_compact else None
    )
    return linked, order if (order[1:] < order[:-1]).any() else None


def _crowding(
    trace: TraceFile, arrivals: Integers, starts: Integers, load: Load, closed_loop: bool, pass_ns: int
) -> tuple[int, float]:
    """The most requests that are sure to be in flight together, and the most that stream together on a quick server."""
    most = load.slots or _LONGEST_RUN_NS
    ends = trace.integers("output_tokens")
    ends *= _QUICK_TOKEN_NS
    streaming_ns = ends.sum(dtype=float)
    if closed_loop:
        users = most if load.loop else min(most, len(starts))
        return users, users * streaming_ns / max(1, streaming_ns + trace.integers("think_ns").sum(dtype=float))
    ends += arrivals
    ends.sort()
    starts = np.sort(starts)
    in_one_pass = min(len(starts), _most_open(np.sort(arrivals), ends))
    across_passes = streaming_ns / pass_ns if pass_ns else 0
    return min(most, _most_open(starts, starts)), min(most, max(in_one_pass, across_passes))


def _most_open(starts: Integers, ends: Integers) -> int:
    """The most spans that overlap, given their sorted starts and sorted ends."""
    most = 0
    for at in range(0, len(starts), _SPANS_AT_ONCE):
        some = starts[at : at + _SPANS_AT_ONCE]
        begun, ended = np.arange(at + 1, at + 1 + len(some)), np.searchsorted(ends, some)
        most = max(most, int((begun - ended).max()))
    return most
