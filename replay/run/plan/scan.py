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

_CHECKED_BYTES = 64 << 20  # a larger trace would hold up the launch, so its values are checked as they are reached
_TYPICAL_TOKEN_NS = 10_000_000
_LONGEST_RUN_NS = 10**18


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
    at_once: int  # the most requests that are sure to be in flight together
    likely_streams: int  # the most, if each streams at a typical speed


def scan_trace(trace: TraceFile, settings: Settings) -> TraceScan:
    rows, load = trace.num_rows, settings.load
    if not rows:
        raise InputError(f"{trace.path} has no rows, so there is nothing to send. Loosen the filter that made it.")
    trace.verify()
    models, endpoints = _check_values(trace, settings)
    _check_unique(trace, trace.integers("request_id"))
    arrivals, spacing_ns = _rescaled(trace.integers("arrival_ns"), load)
    order = np.argsort(arrivals, kind="stable") if (arrivals[1:] < arrivals[:-1]).any() else None
    turns, starts = None, arrivals
    if "after" in trace.columns or _has_twins(trace.integers("session_id")):
        turns, order = _link_turns(trace, arrivals, closed_loop=bool(load.concurrency))
        starts = turns.start_ns[np.unique(turns.conversation, return_index=True)[1]]
    at_once, likely_streams = _crowding(trace, arrivals, starts, load)
    return TraceScan(
        *(rows, len(starts), models, endpoints, arrivals, order, turns, spacing_ns, int(arrivals.min())),
        *(_pass_ns(trace, arrivals, spacing_ns, load) if load.loop else 0, at_once, likely_streams),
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
    """Sorts them."""
    values.sort()
    return bool((values[1:] == values[:-1]).any())


def _rescaled(arrivals: Integers, load: Load) -> tuple[Integers, float]:
    rows, span_ns, spacing_ns = len(arrivals), int(np.ptp(arrivals)), 0.0
    if load.rate is None:
        stretch = 1 / (load.speed or 1)
    elif span_ns or math.isinf(load.rate):
        stretch = (rows - 1) * 1e9 / load.rate / (span_ns or 1)
    else:
        arrivals, stretch = np.arange(rows), (spacing_ns := 1e9 / load.rate)
    if max(int(arrivals.max()), 1) * stretch > _LONGEST_RUN_NS:
        raise InputError(f"At this {setting('rate')} or {setting('speed')} the run would take decades. Raise it.")
    return arrivals if stretch == 1 else np.rint(arrivals * stretch).astype(np.int64), spacing_ns


def _pass_ns(trace: TraceFile, arrivals: Integers, spacing_ns: float, load: Load) -> int:
    """The next pass follows the last arrival by the mean gap between two."""
    instants = len(np.unique(arrivals))
    pass_ns = int(np.ptp(arrivals)) * instants // (instants - 1) if instants > 1 else round(spacing_ns)
    if not (pass_ns or load.slots):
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


def _crowding(trace: TraceFile, arrivals: Integers, starts: Integers, load: Load) -> tuple[int, int]:
    most = min(load.slots or len(starts), _LONGEST_RUN_NS if load.loop else len(starts))
    if load.concurrency:
        return most, most
    ends = trace.integers("output_tokens")
    ends *= _TYPICAL_TOKEN_NS
    ends += arrivals
    ends.sort()
    starts = np.sort(starts)
    return min(most, _most_open(starts, starts)), min(most, _most_open(np.sort(arrivals), ends))


def _most_open(starts: Integers, ends: Integers) -> int:
    """The most spans that overlap, given their sorted starts and sorted ends."""
    most = 0
    for at in range(0, len(starts), 65536):
        some = starts[at : at + 65536]
        most = max(most, int((np.arange(at + 1, at + 1 + len(some)) - np.searchsorted(ends, some)).max()))
    return most
