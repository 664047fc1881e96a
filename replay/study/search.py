"""Chooses the next load of a capacity search. Pure: the same levels give the same load, so a search can be resumed.

It leaps up until a level fails, since an overloaded run is cut short and shows where the limit is, while a run that is
far too gentle takes long and shows little. It then tries just under that estimate, and closes in from both sides.
Rates and users differ only in what an overloaded run shows.

**At a rate**, it shows the server's *pace*, which no rate can exceed for long. Say that 10 requests/s hold, and the
leap to 80 fails at a pace of 30. Next is 28.8, just under the pace. If that holds, 31.4 follows, just over it.

**With users**, the queue cannot grow without end. Once the server is full, each further user adds about the same time
to every request, so the *strain* (the SLO's figure over its limit) is a line, and the limit is where that crosses 1.
Say that 16 users have a strain of 0.2 at 8 requests/s, and 128 a strain of 3.4 at 24 requests/s. The server fills
at about 16 * 24 / 8 = 48 users, and the line from (48, 0.2) to (128, 3.4) crosses 1 at 68. So 65 users are next.

Below, `low` is the highest level that held, and `high` the lowest above it that did not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from replay.analyze.capacity import CLOSE, PROMISED, Axis, Bracket, Level

MOST_RUNS = 8  # each may take minutes. Two find a leap that fails, and five halve it to `PROMISED`, so one is spare
_FIRST_SPAN_S = 4  # the first rate sends the trace in this time: a quick run, whether it holds or fails
_HIGHEST_FIRST_RATE = 1000  # above this, a first run would test the client as much as the server
_FIRST_USERS = 16  # fewer would spend runs on leaps, and more would swamp a small server for long
_LEAP = 8  # up, while nothing has failed
_SHORT_LEAP = 2  # from a first load that is said to be near the limit
_NEAR = 0.5  # a strain from which twice the users may already be too many
_UNDER = 0.96  # of an estimate: the likeliest load to hold
_INSIDE = 0.99  # keeps a rate inside a bound once it is rounded to three digits
_NUDGE = 0.995  # moves a rate off one that was tried, since each has one result
_OVERLOAD = 1.2  # a rate this far over the pace shows that the server had no more to give
_IDLE = 0.02  # requests in flight, on average: a rate under that is no load at all


@dataclass(frozen=True)
class Search:
    axis: Axis
    requests: int  # of the trace
    most: float = math.inf
    first: float | None = None  # a guess at the limit
    floor: float | None = None  # a limit below this is of no interest

    def next_load(self, levels: Sequence[Level]) -> float | None:
        """None when the search is over."""
        bracket = Bracket.of(levels)
        if len(levels) >= MOST_RUNS or bracket.is_below(self.floor):
            return None
        load = self._choose(levels, bracket) if levels else (self.first or self._usual_first())
        if load is None:
            return None
        tried = {level.load for level in levels}
        if self.floor and (floor := self.axis.rounded(self.floor)) not in tried:
            load = max(load, floor)
        if self.axis is Axis.CONCURRENCY:
            return _untried_users(max(round(min(load, self.most)), 1), tried, bracket)
        while self.axis.rounded(load) in tried:
            load *= _NUDGE
        return self.axis.rounded(load)

    def _usual_first(self) -> float:
        if self.axis is Axis.CONCURRENCY:
            return _FIRST_USERS
        return min((self.requests - 1) / _FIRST_SPAN_S, _HIGHEST_FIRST_RATE)

    def _choose(self, levels: Sequence[Level], bracket: Bracket) -> float | None:
        low = max((level for level in levels if level.held), key=lambda level: level.load, default=None)
        if bracket.unknown == [levels[-1]]:  # once may be a hiccup; twice is the client's own limit
            return levels[-1].load
        high = bracket.unknown[0] if len(bracket.unknown) > 1 else bracket.failed
        if high is None:
            assert low
            if low.at_once or low.load >= self.most:
                return None
            return low.load * self._leap(low, len(levels))
        if self.axis is Axis.CONCURRENCY:
            return _users_between(low, high, levels)
        if low and high.load <= low.load * CLOSE:
            is_in_doubt = bracket.best and bracket.best.lagged  # the client had a hiccup, so that is run again
            return low.load if is_in_doubt else None
        return _rate_between(low, high)

    def _leap(self, low: Level, runs: int) -> float:
        if self.first and runs == 1:
            return _SHORT_LEAP
        # Each user's history is primed and its last reply drained, so far too many of them take long even if cut.
        return _LEAP / 2 if self.axis is Axis.CONCURRENCY and low.strain > _NEAR else _LEAP


def _rate_between(low: Level | None, high: Level) -> float | None:
    if low is None:
        lowest = _IDLE / high.latency_s
        if high.beyond_reach or high.load <= lowest:
            return None
        return max(_rate_below(high), lowest * _INSIDE)
    if _overloaded(high) and low.load < high.pace * PROMISED:  # the limit is near its pace: just under, then just over
        return min(max(high.pace * _UNDER, low.load * PROMISED * _INSIDE), high.load / CLOSE)
    return math.sqrt(low.load * high.load)


def _rate_below(high: Level) -> float:
    """While nothing has held: just under the server's pace, or lower if many missed without an overload."""
    if _overloaded(high):
        return high.pace * _UNDER
    # With k requests in flight, the chance that one must queue falls about as the k-th power of the load.
    thinning: float = high.excess ** (1 / (high.pace * high.latency_s + 1))
    return min(high.pace * _UNDER, high.load / max(PROMISED, thinning))


def _overloaded(level: Level) -> bool:
    return level.load > level.pace * _OVERLOAD


def _users_between(low: Level | None, high: Level, levels: Sequence[Level]) -> float | None:
    """Each run lasts as long as any other, so it stops at the promised ratio, and aims at ending there."""
    estimate = _users_estimate(low, high, levels)
    just_under = min(math.ceil(high.load / PROMISED), high.load - 1)
    if low is None:
        return None if high.load == 1 else min(estimate * _UNDER, just_under)
    just_over = max(math.floor(low.load * PROMISED), low.load + 1)
    if just_over >= high.load:
        return None
    # However wrong the estimate, the runs that are left must be enough to finish by halving.
    widest = PROMISED ** (2 ** (MOST_RUNS - len(levels) - 1))
    least, most = sorted((high.load / widest, low.load * widest))
    aim = just_under if estimate >= just_under else estimate * _UNDER
    if high.load > low.load * widest**2:
        aim = math.sqrt(low.load * high.load)
    aim = _clamped(aim, least, most)
    return _clamped(aim, just_over, max(just_under, just_over))


def _clamped(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


def _users_estimate(low: Level | None, high: Level, levels: Sequence[Level]) -> float:
    """Where the strain crosses 1. Where it tells nothing, as when requests fail, the middle of what is left."""
    floor = low.load if low else 0
    # The line runs through `high` and a second point. The best is another overloaded level, since that lies on it.
    points: list[tuple[float, float]] = []
    failed = [level for level in levels if level.meets_slo is False and level.load > high.load]
    if failed:
        nearest = min(failed, key=lambda level: level.load)
        points.append((nearest.load, nearest.strain))
    if low:
        full_at = low.load * max(high.pace / low.pace, 1)
        points.append((full_at if full_at < high.load else low.load, low.strain))
    else:
        points.append((0, 0))
    for users, strain in points:
        slope = (high.strain - strain) / (high.load - users)
        if 0 < slope < math.inf:
            crossing = high.load - (high.strain - 1) / slope
            if floor < crossing < high.load:
                return crossing
    return math.sqrt(low.load * high.load) if low else high.load / _LEAP


def _untried_users(users: int, tried: set[float], bracket: Bracket) -> int | None:
    """A level is tried again with one user less, since each has one result. One more, if that has been tried too."""
    low, high = bracket.best.load if bracket.best else 0, bracket.failed.load if bracket.failed else math.inf
    return next((each for each in (users, users - 1, users + 1) if low < each < high and each not in tried), None)
