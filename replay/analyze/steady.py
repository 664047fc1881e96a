"""The steady window: the stretch of a run in which the server had the whole load, without ramp-up and drain.

**A closed loop** has the whole load for as long as every user is busy. Of 100 conversations for 32 users, the first 68
to end are each replaced, so the 69th end closes the window, however long the last ones go on. It opens when the
pile-up of the first requests is over: each of them has its first token, and at least half have ended. If each request
takes 1 s, the users move in step: the window runs from 1 s to 3 s, and leaves out the last four requests' second.

Two other runs are treated as closed loops. One is a cap that holds most requests back. The other is a steady start,
after which every user is busy from the first moment to the last. As a user may be in a pause for all that time, its
first requests are those of the run's first twentieth.

**An open loop** has the whole load once the conversations that would have begun before the run would have little left
to do. So the window opens when the first tokens have come, and then as much later as it takes a conversation to make
97% of its tokens. It closes when the last conversation gets its first token: until then, nobody misses the arrivals
that did not follow, and a queue keeps the server full. Say that 300 requests come 0.1 s apart, and each has its first
token after 0.2 s and its last 2 s later. Then the window runs from 2.2 s to 30.1 s, though the run lasts 32.1 s.

A request that straddles an edge counts by the share of its reply that was made inside. So a window of few requests, or
of users who move in step, still gives the server's true pace.
"""

import math
from dataclasses import dataclass

import numpy as np

from replay.analyze.events import Events
from replay.analyze.findings import Finding
from replay.analyze.metrics import Floats, Mask, known, total
from replay.analyze.requests import Requests
from replay.analyze.sessions import Conversations
from replay.settings import STEADY_RAMP_SHARE, Load

_LEAST_LATENCIES = 1.5  # a closed loop's window, in median E2Es: one wave of users in step is no steady load
_FEWEST_CLOSED, _FEWEST_OPEN = 5, 20  # requests in a window; an open loop's load also varies by chance
# The share of the load that an open loop may still lack when its window opens. Waiting for all of it would let one very
# long conversation use up the run.
_LATE_TOKENS = 0.03
_SPARE = 0.25  # of what a window has to spare: the most that it gives up to let the first requests all end
_HELD_BACK_MS = 1  # a request that waited longer than this for a slot found them all taken
_TOKEN_PLACES = 33  # at which a reply's tokens are taken to be made: enough to find the last 3% of them
_LAST_FEW = 5  # conversations, whose median wait stands for that of the last
_SAMPLE = 10_000  # requests are enough to find a ramp's length
_ADVISED_RAMPS = 5  # a run of so many ramps spends most of its time in the window


@dataclass(frozen=True)
class Window:
    start: float  # in ms
    end: float
    closed_loop: bool

    def holds(self, requests: Requests) -> Mask:
        when = requests.when
        return (when >= self.start) & (when < self.end)


class ThinWindow(Finding, frozen=True):
    """The run has no steady window, but a longer one would."""

    advised_s: int
    has_pace: bool  # it has users or a schedule, and was not all due at once


def steady_window(requests: Requests, conversations: Conversations, load: Load, stop: float) -> Window | ThinWindow:
    """Some request must have succeeded. `stop` is when the run stopped sending."""
    when = requests.when
    starts = conversations.earliest(when)
    opens = when == conversations.spread(starts)  # the first request of each conversation
    if load.start == "steady" and load.duration_s:
        ramp_end = STEADY_RAMP_SHARE * load.duration_s * 1e3  # as if one user held one slot from then to the stop
        return _closed(requests, opens, np.array([ramp_end]), np.array([stop]), slots=1)
    if load.concurrency:
        ends = np.fmax(conversations.held_until(requests, stop), starts)[~np.isnan(starts)]
        return _closed(requests, opens, known(starts), ends, load.concurrency)
    if load.max_in_flight:
        for_a_slot_ms = requests.wait - requests.retrying - requests.lag - requests.connecting
        held_back = for_a_slot_ms > _HELD_BACK_MS
        if total(held_back) >= total(~np.isnan(when)) / 2:
            in_line = when <= when[held_back].max()
            ends = np.fmax(requests.end, np.where(requests.interrupted, stop, when))[in_line]
            return _closed(requests, in_line, when[in_line], ends, load.max_in_flight)
    return _open(requests, conversations, opens)


def _closed(requests: Requests, takes_slot: Mask, starts: Floats, ends: Floats, slots: int) -> Window | ThinWindow:
    """`starts` and `ends` are of whatever holds a slot: conversations, or under a cap requests."""
    slots = min(slots, len(starts))
    end = _nth_smallest(ends, len(ends) - slots)  # the first whose slot nobody took
    all_begun = _nth_smallest(starts, slots - 1)
    first_wave = requests[takes_slot & requests.ok & (requests.began <= all_begun)]
    earliest = max(np.fmax.reduce(first_wave.first, initial=all_begun), _median(first_wave.end))

    latency = _median(np.where(requests.ok, requests.end - requests.sent, np.nan))
    spare = end - earliest - _LEAST_LATENCIES * latency
    all_ended = np.fmax.reduce(first_wave.end, initial=earliest)
    window = Window(float(min(all_ended, earliest + _SPARE * spare)), end, closed_loop=True)
    if spare > 0 and total(window.holds(requests)) >= _FEWEST_CLOSED:
        return window
    ramp = max(earliest - starts.min(), latency)
    return _thin(_ADVISED_RAMPS * ramp + 2 * _FEWEST_CLOSED * latency / slots, has_pace=True)


def _open(requests: Requests, conversations: Conversations, opens: Mask) -> Window | ThinWindow:
    # When each reply's first sign came: its first token, or else the whole of it.
    heard = np.where(requests.ok, np.fmin(np.fmin(requests.first, requests.last), requests.end), np.nan)
    starts = requests.when[opens]
    order = np.argsort(starts, kind="stable")
    starts, waits = starts[order], (heard[opens] - starts)[order]

    # The first tenth shows how long a first token takes before any queue has grown.
    early_waits = known(waits[: len(waits) // 10 + 1])
    ramp = float(np.quantile(early_waits, 0.9)) if len(early_waits) else 0
    ramp += _age_of_late_tokens(requests, heard, conversations.spread(conversations.earliest(heard)))
    start, end = starts[0] + ramp, starts[-1] + _median(waits[-_LAST_FEW:])
    gap = (starts[-1] - starts[0]) / max(len(starts) - 1, 1)
    if gap > 0 and end > start:
        start += (end - start) % gap  # whole gaps, so that even arrivals lose no part of a request at an edge

    window = Window(float(start), float(end), closed_loop=False)
    if end - start > ramp and total(window.holds(requests)) >= _FEWEST_OPEN:
        return window
    return _thin(_ADVISED_RAMPS * ramp + 2 * _FEWEST_OPEN * gap, has_pace=bool(np.ptp(known(requests.due[opens]))))


def _age_of_late_tokens(requests: Requests, heard: Floats, conversation_heard: Floats) -> float:
    """How long after its conversation's first token all but the last few tokens of the run are made."""
    rows = np.flatnonzero(heard >= 0)
    if not len(rows):
        return 0
    if len(rows) > _SAMPLE:
        rows = rows[np.random.default_rng(0).integers(len(rows), size=_SAMPLE)]
    first, last = heard[rows], np.fmax(requests.last[rows], heard[rows])
    steps = np.linspace(0, 1, _TOKEN_PLACES)  # each reply's tokens, as if evenly spread over it
    ages = (first - conversation_heard[rows])[:, None] + (last - first)[:, None] * steps
    tokens = np.repeat(np.maximum(requests.tokens_out[rows], 1).astype(float), len(steps))
    return float(np.quantile(ages.ravel(), 1 - _LATE_TOKENS, weights=tokens, method="inverted_cdf"))


def _nth_smallest(values: Floats, index: int) -> float:
    return float(np.partition(values, index)[index])


def _median(values: Floats) -> float:
    values = known(values)
    return float(np.median(values)) if len(values) else 0


def _thin(advised_ms: float, has_pace: bool) -> ThinWindow:
    """The advice is rounded up to one digit, since it is a rough guess."""
    seconds = max(advised_ms / 1e3, 1)
    unit = 10 ** math.floor(math.log10(seconds))
    return ThinWindow(math.ceil(seconds / unit) * unit, has_pace)


def shares_within(window: Window, requests: Requests, events: Events) -> Floats:
    """How much of each reply was made in the window. A token is taken to be made during the gap before it.

    In an open loop the wait for the first may be a queue's, in which nothing is made, so that counts when it comes.
    """
    edges, last = (window.start, window.end), np.fmax(requests.last, requests.first)
    shares = ((requests.sent >= window.start) & (last <= window.end)).astype(float)
    straddles = np.zeros(len(requests), bool)
    for edge in edges:
        straddles |= (requests.sent < edge) & (last > edge)
    rows = np.flatnonzero(straddles)
    some, last = requests[rows], last[rows]

    at_once = some.buffered | (some.events < 2)
    first, steps = np.where(at_once, last, some.first), np.where(at_once, 1, some.events)
    done = np.zeros((len(rows), 2))  # the share of each that was made by the window's start, and by its end
    for index, edge in enumerate(edges):
        towards_first = np.clip((edge - some.sent) / np.maximum(first - some.sent, 1e-6), 0, 1) * window.closed_loop
        done[:, index] = np.where(edge >= last, 1, towards_first / steps)
    # That holds before a reply's first event and after its last. Between the two, its events say.
    streaming = (first[:, None] <= edges) & (last[:, None] > edges)
    for position, times in events.of(rows[streaming.any(axis=1)]):
        at = np.searchsorted(rows, position)
        made = np.arange(1, len(times) + 1) / (some.tokens_out[at] if some.silent[at] else len(times))
        by_events = np.interp(edges, np.append(times, last[at]), np.append(made, 1))
        done[at] = np.where(streaming[at], by_events, done[at])
    shares[rows] = done[:, 1] - done[:, 0]
    return shares
