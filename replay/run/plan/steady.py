"""Starts each user of a closed loop in the middle of a conversation, as a server that has run for hours has them.

The conversations are laid end to end on a line, each as long as it would take at a typical speed. The line is cut into
one stretch for each user, who starts at a seeded point of its stretch. So a conversation that lasts twice as long has
twice as many users, each in a copy of its own:

    |A0 ... A1|B0 ...... B1 ...... B2 ...... B3|C0|      a request takes time, and so does the pause before it
         ^         ^            ^         ^
       A, pass 0   B, pass 0    B, pass 1   B, pass 2

Requests that have ended by a user's point are not measured. Of those, the ones that later requests build on are sent
before the start, for one token each, so that the server has the history in its cache: they are *primers*. The third
user above sends B1 as a primer, waits out the rest of its pause, and goes on with B2.

Users then take the conversations of pass 0 that nobody started in, and after those the first pass that nobody did.
The points depend only on the trace and the number of users, so they are the same on every server.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from replay.run.plan.scan import Integers, Turns
from replay.settings import STEADY_RAMP_SHARE
from replay.trace.read import TraceFile

Mask = npt.NDArray[np.bool_]

# A typical speed. Any fixed one serves: it only weighs replies against pauses.
_TOKEN_NS, _FIRST_TOKEN_NS = 10_000_000, 50_000_000

_NOBODY = -1  # in place of the point at which a conversation's user starts


@dataclass(frozen=True)
class Seats:
    """The users who start in one pass. Each array has a value for each row of the trace."""

    taken: Mask  # a user starts in its conversation
    past: Mask  # and it has ended by then
    primers: Mask
    due_ns: Integers  # if it waits only for rows that are past


class SteadyStart:
    def __init__(self, trace: TraceFile, turns: Turns, users: int, duration_ns: int) -> None:
        self._turns, self._ramp_ns = turns, duration_ns * STEADY_RAMP_SHARE
        self._turn, self._streams = trace.integers("turn"), _streams(trace, turns)
        self._begins, self._ends = _timeline(trace, turns)
        lengths = np.zeros(turns.conversation.max() + 1)
        np.maximum.at(lengths, turns.conversation, self._ends)
        borders = lengths.cumsum()
        points = (np.arange(users) + np.random.default_rng(0).random(users)) * borders[-1] / users
        self._conversations = len(lengths)
        # These three have a value for each user.
        self._conversation = np.searchsorted(borders, points, side="right").clip(max=len(lengths) - 1)
        length = lengths[self._conversation]
        self._point_ns = (points - borders[self._conversation] + length).clip(0, length - 1)
        self._pass = np.arange(users) - np.searchsorted(self._conversation, self._conversation)
        self.passes = int(self._pass.max()) + 1

    def seats(self, number: int) -> Seats:
        points = np.full(self._conversations, float(_NOBODY))
        points[self._conversation[self._pass == number]] = self._point_ns[self._pass == number]
        point = points[self._turns.conversation]
        taken, past = point != _NOBODY, self._ends <= point
        length = self._ends - self._begins
        # A request that is under way at its user's point is sent whole, within the ramp.
        under_way_ns = (self._ends - point) / length * np.minimum(length, self._ramp_ns)
        due_ns = np.where(self._begins >= point, self._begins - point, under_way_ns)
        return Seats(taken, past, past & self._built_on(taken & ~past, past), due_ns.astype(np.int64))

    def unmeasured(self) -> tuple[Integers, Integers]:
        """The positions in the result of the primers, and of the rows that are not sent at all."""
        primers, skipped = [], []
        for number in range(self.passes):
            seats, first = self.seats(number), number * len(self._turn)
            left_out = seats.past & ~seats.primers
            if number:  # only of the first pass are the other conversations sent later
                left_out |= ~seats.taken
            primers.append(first + np.flatnonzero(seats.primers))
            skipped.append(first + np.flatnonzero(left_out))
        return np.concatenate(primers), np.concatenate(skipped)

    def _built_on(self, coming: Mask, past: Mask) -> Mask:
        """A compact trace says which prompt each one extends. In another, an agent extends its own latest."""
        found = np.zeros(len(coming), bool)
        if (bases := self._turns.bases) is not None:
            found[bases[coming & (bases >= 0)]] = True
            return found
        latest = np.full(self._streams.max() + 1, -1)
        np.maximum.at(latest, self._streams[past], self._turn[past])
        found[self._turn == latest[self._streams]] = True
        found[~np.isin(self._streams, self._streams[coming])] = False
        return found


def _timeline(trace: TraceFile, turns: Turns) -> tuple[npt.NDArray[np.float64], npt.NDArray[np.float64]]:
    """When each request would begin and end, from the start of its conversation."""
    lasts = (trace.integers("output_tokens") * float(_TOKEN_NS) + _FIRST_TOKEN_NS).tolist()
    think, turn = trace.integers("think_ns").tolist(), trace.integers("turn")
    starts, waited = (each.tolist() for each in turns.waits)
    ends = [0.0] * len(lasts)
    for row in np.argsort(turn, kind="stable").tolist():
        ready = max((ends[earlier] for earlier in waited[starts[row] : starts[row + 1]]), default=0)
        ends[row] = ready + (think[row] if turn[row] else 0) + lasts[row]
    return np.array(ends) - lasts, np.array(ends)


def _streams(trace: TraceFile, turns: Turns) -> Integers:
    """A number for each agent of each conversation."""

    numbers: dict[tuple[int, str | None], int] = {}
    pairs = zip(turns.conversation.tolist(), trace.values("agent"), strict=True)
    return np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs], np.int64)
