"""The requests of a run that got a first token, in order of sending."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from replay.analyze.account import series_of
from replay.analyze.document import IfAny
from replay.analyze.events import EventBatch
from replay.analyze.metrics import MS, Floats, Integers, Mask, elapsed
from replay.analyze.requests import Requests
from replay.analyze.run import Run

_MOST_STEPS, _STEPS_A_STREAM = 1_000_000, 32  # gaps that are sampled, in all and of one reply: a million take 16 MB
_STRETCH, _CONTEXT = 100_000, 10_000  # requests that are worked on at a time, and the neighbours that go with them


class Named(msgspec.Struct, frozen=True):
    """A request. Each pass of a loop has the trace's ids again."""

    request_id: int
    in_pass: IfAny[int | None] = msgspec.field(default=None, name="pass")


@dataclass(frozen=True)
class Timings:
    """A view of a run's requests, which copies a column only when it is used. Times are in ms."""

    requests: Requests  # all of the run's, as the next two
    longest_gaps: Floats  # when each stream's began and ended
    some_gaps: Floats  # the same of some of its gaps, evenly spread
    preemptions: tuple[Floats, Floats]  # when the server was asked, and how many it had counted by then
    looped: bool
    rows: Integers

    @classmethod
    def of(cls, run: Run) -> Self:
        requests = run.requests
        steps = int(np.clip(_MOST_STEPS // max(len(requests), 1), 1, _STEPS_A_STREAM))
        longest, some = np.zeros((2, len(requests))), np.zeros((2, len(requests), steps))
        for rows, batch in run.events:
            longest[:, rows], some[:, rows] = _longest_gaps(batch), _some_gaps(batch, steps)
        answered = np.flatnonzero(requests.ok & (requests.ttft >= 0))
        in_order = answered[np.argsort(requests.sent[answered], kind="stable")]
        gauges, looped = run.metadata.gauges, bool(run.metadata.settings.load.loop or requests.passes.any())
        return cls(requests, longest, some, series_of(gauges, gauges.preemptions), looped, in_order)

    def __getitem__(self, chosen: Mask | Integers) -> Self:
        return replace(self, rows=self.rows[chosen])

    def __len__(self) -> int:
        return len(self.rows)

    def stretches(self) -> Iterator[tuple[Integers, slice]]:
        """Some requests of one server at a time, and which of them are not there only as the others' neighbours.

        The servers of a fleet hold up only their own requests.
        """
        servers = self.requests.server[self.rows]
        for server in np.flatnonzero(np.bincount(servers)):
            own = np.flatnonzero(servers == server)
            for start in range(0, len(own), _STRETCH):
                lead = min(start, _CONTEXT)
                yield own[start - lead : start + _STRETCH + _CONTEXT], slice(lead, lead + _STRETCH)

    def named(self, at: int) -> Named:
        row = self.rows[at]
        return Named(int(self.requests.request_id[row]), int(self.requests.passes[row]) if self.looped else None)

    @cached_property
    def sent(self) -> Floats:
        return self.requests.sent[self.rows]

    @cached_property
    def first(self) -> Floats:
        return np.asarray(self.requests.first[self.rows] - self.requests.held_first[self.rows])

    @property
    def server_queue(self) -> Floats:
        """0 where its reply does not say."""
        return self.requests.server_queue[self.rows]

    @property
    def saw_preemption(self) -> Mask:
        """The server's count rose between its last reading before the send, and its first after the first token."""
        times, counts = self.preemptions
        if not len(counts):
            return np.zeros(len(self), bool)
        before = counts.take(np.searchsorted(times, self.sent, "right") - 1, mode="clip")
        return np.asarray(counts.take(np.searchsorted(times, self.first), mode="clip") > before)

    @property
    def due(self) -> Floats:
        return np.fmin(self.requests.due[self.rows], self.sent)

    @property
    def end(self) -> Floats:
        return np.fmax(self.requests.end[self.rows], self.first)

    @property
    def felt(self) -> Floats:
        """TTFT as a user feels it: from when the request was due."""
        return elapsed(self.due, self.first)

    @property
    def lag(self) -> Floats:
        return np.nan_to_num(self.requests.lag[self.rows])

    @property
    def read_late(self) -> Floats:
        """How late its first token may have been read, at most."""
        return self.requests.stamp_error[self.rows]

    @property
    def ahead(self) -> Integers:
        """How many others were waiting for their first token when each was sent."""
        return np.maximum(np.arange(len(self)) - np.searchsorted(np.sort(self.first), self.sent, "right"), 0)

    @property
    def gap_start(self) -> Floats:
        return np.asarray(self.longest_gaps[0, self.rows])

    @property
    def gap_end(self) -> Floats:
        return np.asarray(self.longest_gaps[1, self.rows])

    @property
    def steps(self) -> Floats:
        """The starts and the ends of `some_gaps`."""
        return self.some_gaps[:, self.rows]

    @property
    def cached(self) -> Floats:
        """NaN where the server never says."""
        return self.requests.cached[self.rows]

    @property
    def reusable(self) -> Floats:
        """The prompt tokens that repeat an earlier prompt, as the server counts."""
        own = self.requests[self.rows]
        repeated, length = map(np.nan_to_num, own.reuse)
        return np.asarray(own.tokens_in * np.minimum(repeated / np.maximum(length, 1), 1))

    @cached_property
    def uncached(self) -> Floats:
        cached = self.cached
        if np.isnan(cached).any():
            cached = np.where(np.isnan(cached), self.reusable, cached)
        return np.maximum(self.requests.tokens_in[self.rows] - cached, 1).astype(float)


def _some_gaps(batch: EventBatch, count: int) -> tuple[Floats, Floats]:
    """When each began and ended. A short reply gives some twice, and one with no gap gives zeros."""
    gap_counts = batch.gap_counts[:, None]
    phases = np.random.default_rng(0).random(gap_counts.shape)  # so that streams are not all sampled at one age
    at = batch.starts[:, None] + (gap_counts * (np.arange(count) + phases) / count).astype(int)
    times = np.append(batch.times_ns, [0, 0]) / MS
    has_gaps = gap_counts > 0
    return np.where(has_gaps, times[at], 0), np.where(has_gaps, times[at + 1], 0)


def _longest_gaps(batch: EventBatch) -> tuple[Floats, Floats]:
    """When each began and ended. Both are 0 for a reply with no gap."""
    gaps, gap_counts = batch.gaps(), batch.gap_counts
    start, length, streamed = np.zeros(len(gap_counts)), np.zeros(len(gap_counts)), np.flatnonzero(gap_counts)
    if len(streamed):
        firsts = (np.cumsum(gap_counts) - gap_counts)[streamed]
        length[streamed] = np.maximum.reduceat(gaps, firsts)
        longest = np.flatnonzero(gaps == np.repeat(length, gap_counts))
        within = longest[np.searchsorted(longest, firsts)] - firsts
        start[streamed] = batch.times_ns[batch.starts[streamed] + within] / MS
    return start, start + length
