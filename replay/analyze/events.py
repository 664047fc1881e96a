"""When each event of each reply arrived, and whether those times show the pace at which the tokens were made.

Tokens can arrive together for two reasons. A proxy or the server held them back, and then the reply is *buffered*. Or
the client came late and read several at once, and then they are *merged*. `stamp_error_ns` tells the two apart: if the
client may have been away for the silence before a burst, the burst is its own doing.

For example, a server makes a token every 20 ms, and the client misses one. The gaps read 20, 40, 0, 20, 20. The 0 is
near zero, and it and its neighbours are *doubted*. ITL is taken from the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from replay.analyze.metrics import MS, Floats, Integers, Mask

STALL_MS = 100  # no calm client is ever this late
CALM_MS = 4  # `stamp_error_ns` is a bound, and comes near this in a perfect run
FEWEST_TO_TELL = 4  # tokens, events or episodes: fewer show no pattern
_TOKENS_AT_ONCE = 16  # more than speculative decoding or a usual stream interval puts in one event
_NEAR_ZERO_MS = 0.05, 0.8  # a tenth of a reply's pace, within these: a fast server's steady stream has no such gap
_DOUBT = 0.05  # the most that the client's lateness may move a value that is kept: it then moves no verdict


@dataclass(frozen=True)
class EventBatch:
    """The events of some consecutive requests."""

    counts: Integers  # for each request
    times_ns: Floats  # one request after another

    @property
    def starts(self) -> Integers:
        """Where each request's times begin."""
        return np.cumsum(self.counts) - self.counts

    @property
    def gap_counts(self) -> Integers:
        return np.maximum(self.counts - 1, 0)

    def gaps(self) -> Floats:
        """In ms: every gap between two events of a reply, one request after another."""
        within = np.ones(len(self.times_ns), bool)
        within[np.cumsum(self.counts)[self.counts > 0] - 1] = False
        return np.asarray(np.diff(self.times_ns)[within[:-1]] / MS)


class Events:
    """All of a run's. They outnumber its requests by far, so those of a large run are read again whenever needed."""

    def __init__(self, read: Callable[[], Iterable[EventBatch]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[tuple[slice, EventBatch]]:
        """Each batch, with the positions of its requests."""
        end = 0
        for batch in self._read():
            start, end = end, end + len(batch.counts)
            yield slice(start, end), batch

    def of(self, positions: Integers) -> Iterator[tuple[int, Floats]]:
        """The times in ms of each of a few requests, whose positions must be in order."""
        if not len(positions):
            return
        for rows, batch in self:
            starts = batch.starts
            for position in positions[slice(*np.searchsorted(positions, [rows.start, rows.stop]))].tolist():
                at = position - rows.start
                yield position, batch.times_ns[starts[at] : starts[at] + batch.counts[at]] / MS
            if rows.stop > positions[-1]:
                return


@dataclass(frozen=True)
class Delivery:
    """One value a request."""

    together: Integers  # its gaps that are near zero
    doubted: Integers  # those that a late read made, and their neighbours
    buffered: Mask
    packed: Mask  # it came in events of many tokens each, which TPOT allows for
    merged: Mask
    late_start: Mask  # its first event was read so late that TPOT is too low

    @classmethod
    def plain(cls, count: int) -> Self:
        none, never = np.zeros(count, np.int64), np.zeros(count, bool)
        return cls(none, none, never, never, never, never)


def delivery_of(events: EventBatch, shown: Floats, ttft: Floats, span: Floats, pace: Floats, late: Floats) -> Delivery:
    """From each reply's tokens, its time to its first event and from there to its last, its time a token, and how late
    its stamps may be. A reply that failed is given no tokens."""
    gaps, gap_counts = events.gaps(), events.gap_counts
    together = _count_by_request(_near_zero(gaps, gap_counts, pace), gap_counts)
    instants = events.counts - together  # at which anything of the reply arrived

    mostly_together = (together > gap_counts / 2) & (events.counts >= FEWEST_TO_TELL)
    all_at_once = (shown > _TOKENS_AT_ONCE / 2) & (instants == 1)
    many_at_once = shown >= _TOKENS_AT_ONCE * instants
    in_bursts = (shown >= FEWEST_TO_TELL) & (events.counts > 0) & (mostly_together | all_at_once | many_at_once)

    # The usual time before a burst. If the client may have been away for half of it, the burst is its own doing.
    silence = np.where(instants > 1, span / np.maximum(instants - 1, 1), np.minimum(ttft, 2 * STALL_MS))
    client_was_away = late >= silence / 2
    held_back = in_bursts & ~client_was_away
    buffered = held_back & (mostly_together | (instants == 1))
    merged = (shown > 0) & (together > 0) & client_was_away & ((late > CALM_MS) | (instants > FEWEST_TO_TELL))

    doubted, late_start = np.zeros_like(together), np.zeros_like(merged)
    if merged.any():
        doubted = _count_by_request(doubted_gaps(gaps, gap_counts, pace, merged, late), gap_counts)
        first_gaps = gaps[(np.cumsum(gap_counts) - gap_counts)[merged]]
        late_start[merged] = (first_gaps < _nearly_zero(pace[merged])) & (late > _DOUBT * span)[merged]
    return Delivery(together, doubted, buffered, held_back & ~buffered, merged, late_start)


def doubted_gaps(gaps: Floats, gap_counts: Integers, pace: Floats, merged: Mask, late: Floats) -> Mask:
    """The gaps within a late read, and those beside it that are too short for its lateness not to matter."""
    owners = np.repeat(np.arange(len(gap_counts)), gap_counts)
    within = _near_zero(gaps, gap_counts, pace) & merged[owners]
    same_reply, beside = owners[1:] == owners[:-1], np.zeros_like(within)
    beside[:-1] |= within[1:] & same_reply
    beside[1:] |= within[:-1] & same_reply
    return np.asarray(within | (beside & (late[owners] > _DOUBT * gaps)))


def _nearly_zero(pace: Floats) -> Floats:
    return np.clip(pace / 10, *_NEAR_ZERO_MS)


def _near_zero(gaps: Floats, gap_counts: Integers, pace: Floats) -> Mask:
    short = gaps < _NEAR_ZERO_MS[1]
    return gaps < np.repeat(_nearly_zero(pace), gap_counts) if short.any() else short


def _count_by_request(chosen: Mask, gap_counts: Integers) -> Integers:
    owners = np.searchsorted(np.cumsum(gap_counts), np.flatnonzero(chosen), "right")
    return np.bincount(owners, minlength=len(gap_counts))
