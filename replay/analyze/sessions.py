"""A run's conversations: which requests make up each, how long it took, and where that time went.

The time is split along the critical path: from the request that ended last, back through whichever request each one
waited for longest. Sub-agents that ran beside that path cost the user nothing, and count for nothing.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self, TypeVar

import numpy as np

from replay.analyze.metrics import Floats, Integers, Mask, elapsed
from replay.analyze.requests import Requests
from replay.trace.graph import Waits

_LARGE_ODD = 0x4F1BBCDCBFA53E0B  # its multiples wrap round to values far from each other

Values = TypeVar("Values", Floats, Mask)


def conversation_keys(session_ids: Integers, passes: Integers) -> Integers:
    """Each pass of a loop has conversations of its own, though it keeps the trace's ids."""
    return session_ids + passes.astype(np.int64) * _LARGE_ODD


@dataclass(frozen=True)
class Conversations:
    """Each method turns one value a request into one value a conversation."""

    count: int
    of_request: Integers | None  # None where each request is a conversation

    @classmethod
    def of(cls, requests: Requests) -> Self:
        if not requests.turn.any():
            return cls(len(requests), None)
        keys, of_request = np.unique(conversation_keys(requests.session_id, requests.passes), return_inverse=True)
        return cls(len(keys), of_request)

    @property
    def have_turns(self) -> bool:
        return self.of_request is not None

    def earliest(self, times: Floats) -> Floats:
        return self._reduced(np.fmin, times)

    def latest(self, times: Floats) -> Floats:
        return self._reduced(np.fmax, times)

    def any(self, chosen: Mask) -> Mask:
        return chosen if self.of_request is None else np.bincount(self.of_request[chosen], minlength=self.count) > 0

    def spread(self, values: Values) -> Values:
        """The other way: each request gets its conversation's value."""
        return values if self.of_request is None else values.take(self.of_request)

    def held_until(self, requests: Requests, stop: float) -> Floats:
        """When each gave up its user. One that had more to send when the run stopped was thinking until then."""
        cut = self.any((requests.unsent & ~requests.lost) | requests.interrupted)
        ends = self.latest(requests.end)
        return np.where(cut, np.fmax(ends, stop), ends)

    def _reduced(self, choose: np.ufunc, times: Floats) -> Floats:
        if self.of_request is None:
            return times
        chosen = np.full(self.count, np.nan)
        choose.at(chosen, self.of_request, times)
        return chosen


class Activity(StrEnum):
    THINKING = auto()  # and tools: the trace's own pauses
    WAITING = auto()  # for a slot, a connection, the client or a retry
    FIRST_TOKENS = auto()  # all of a reply that was not streamed
    DECODING = auto()


@dataclass(frozen=True)
class SessionTimes:
    """One value, in ms, for each conversation whose requests all succeeded. The activities add up to the total."""

    keys: Integers
    final: Integers  # the request that ended it
    start: Floats  # its first send
    total: Floats
    activities: dict[Activity, Floats]
    critical: Mask  # for each request, whether it is on a critical path
    left_out: int  # conversations that began, and then failed or were cut off


def session_times(requests: Requests, conversations: Conversations, waits: Waits, joined_late: Mask) -> SessionTimes:
    """`joined_late` are the requests of conversations whose start was not measured, which cannot be timed."""
    own = np.arange(len(requests)) if conversations.of_request is None else conversations.of_request
    last = np.where(np.isnan(requests.last), requests.end, requests.last)
    finished = ~conversations.any(~(requests.ok & (last >= requests.sent)))
    whole = finished & ~conversations.any(joined_late)
    start = conversations.earliest(requests.began)

    final = _latest(own, last, np.arange(len(own)), conversations.count)[whole]
    waiting = np.repeat(np.arange(len(own)), np.diff(waits.starts))
    before = _latest(waiting, requests.end[waits.rows], waits.rows, len(own))  # what each waited for longest
    critical, rows = np.zeros(len(own), bool), final
    while len(rows):
        critical[rows] = True
        rows = before[rows][before[rows] >= 0]

    first, end = np.fmin(requests.first, last), requests.end.copy()
    end[final] = last[final]
    spans = {
        Activity.WAITING: (np.fmax(requests.due, start[own]), requests.sent),
        Activity.FIRST_TOKENS: (requests.sent, first),
        Activity.DECODING: (first, end),
    }
    spent: dict[Activity, Any] = {
        name: np.bincount(own, np.where(critical, elapsed(*span), 0))[whole] for name, span in spans.items()
    }
    total = elapsed(start[whole], last[final])
    return SessionTimes(
        keys=conversation_keys(requests.session_id[final], requests.passes[final]),
        final=final,
        start=start[whole],
        total=total,
        activities={Activity.THINKING: np.maximum(total - sum(spent.values()), 0), **spent},
        critical=critical,
        left_out=int((~finished & ~np.isnan(start)).sum()),
    )


def _latest(owners: Integers, times: Floats, rows: Integers, count: int) -> Integers:
    """For each of `count` owners, the one of its rows with the latest time, or -1 if it has none."""
    latest_time, latest = np.full(count, np.nan), np.full(count, -1)
    np.fmax.at(latest_time, owners, times)
    is_latest = times == latest_time[owners]
    latest[owners[is_latest]] = rows[is_latest]
    return latest
