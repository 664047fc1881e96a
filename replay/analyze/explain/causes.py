"""Splits each request's TTFT among its causes, from what a client can see of one server.

A prefill is taken to end at its request's first token, and to last as long as prompts of that length took at best. What
is left of a TTFT after the client's own delay and the request's own prefill was spent waiting. It is put down to the
prefills of others that ran meanwhile, then to a queue where there is a sign of one, and else to nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from replay.analyze.explain.spans import Level
from replay.analyze.explain.timings import Timings
from replay.analyze.metrics import Floats, Mask

_AT_BEST = 0.1  # the quantile of TTFT that stands for a prompt that nothing held up
_STEEPEST = 2  # times as long a token: the most that a longer prompt may take beside a shorter one
_LONG = 4  # times the median prefill
_STALL_STEPS = 4  # a gap of so many decode steps is a stall


class Cause(StrEnum):
    OWN_PROMPT = auto()
    OTHER_PREFILLS = auto()
    QUEUE = auto()
    CACHE_MISS = auto()
    CLIENT = auto()
    UNEXPLAINED = auto()


@dataclass(frozen=True)
class Split:
    """One entry a request, in ms."""

    parts: Floats  # a column for each cause; a row adds up to the felt TTFT
    prefill: Floats
    stalled: Mask  # whether its longest gap was a stall

    def of(self, cause: Cause) -> Floats:
        return self.parts[:, list(Cause).index(cause)]


def split(run: Timings, step: float) -> Split:
    """Each server of a fleet on its own: they hold up only their own requests. `step` is a decode step's ms."""
    whole = Split(np.zeros((len(run), len(Cause))), np.zeros(len(run)), np.zeros(len(run), bool))
    for server in np.unique(run.server):
        chosen = run.server == server
        part = _split(run[chosen], step)
        whole.parts[chosen], whole.prefill[chosen], whole.stalled[chosen] = part.parts, part.prefill, part.stalled
    return whole


def is_long(prefill: Floats) -> Mask:
    return prefill >= _LONG * float(np.median(prefill))


def _split(run: Timings, step: float) -> Split:
    ttft, wait = run.first - run.sent, run.sent - run.due
    cost = _prefill_cost(run, min(step, 0.9 * ttft.min()))
    lag, read_late = np.clip(run.lag, 0, wait), np.minimum(run.read_late, np.maximum(ttft - cost(run.uncached), 0))
    prefill = np.minimum(cost(run.uncached), ttft)
    missed = np.nan_to_num(np.clip(run.reusable - run.cached, 0, run.uncached))
    own = np.minimum(cost(run.uncached - missed), prefill)
    waited = ttft - prefill - read_late

    # Much of a short prompt's best TTFT is overhead, such as the network's, which holds nobody up.
    blocking = np.where(is_long(prefill), prefill, np.minimum(prefill, _blocking_pace(run, step) * run.uncached))
    # A request that later ones overtook was not waiting for their prefills, but only for those sent before it.
    in_turn, began = _in_turn(run), run.first - prefill
    until = np.where(in_turn, run.first, np.minimum(began, np.maximum.accumulate(np.append(0, run.first[:-1]))))
    others = np.clip(Level.of(run.first - blocking, run.first).within(run.sent, until) - blocking * in_turn, 0, waited)
    stalled = run.gap_end - run.gap_start > _STALL_STEPS * (step or np.inf)
    queued = np.minimum(_decoding(run, stalled).within(run.sent, began), waited - others) * in_turn
    parts = {
        Cause.OWN_PROMPT: own,
        Cause.OTHER_PREFILLS: others,
        Cause.QUEUE: queued + wait - lag,  # with the wait for one of the run's own slots, which the server kept taken
        Cause.CACHE_MISS: prefill - own,
        Cause.CLIENT: lag + read_late,
        Cause.UNEXPLAINED: waited - others - queued,
    }
    return Split(np.column_stack([parts[cause] for cause in Cause]), prefill, stalled)


def _prefill_cost(run: Timings, step: float) -> Callable[[Floats], Floats]:
    """The time that so many uncached tokens take: how much later than the shortest prompts such prompts got a token.

    That says nothing where all are as long, so it is at least what they take at the best pace that the server showed.
    """
    ttft, pace = run.first - run.sent, _best_pace(run, step)
    bands = np.floor(2 * np.log2(run.uncached))
    lengths, best = np.zeros((2, len(np.unique(bands))))
    for index, band in enumerate(np.unique(bands)):
        lengths[index] = np.median(run.uncached[bands == band])
        best[index] = np.quantile(ttft[bands == band], _AT_BEST, method="lower")
    # A band may have only requests that waited. A longer prompt that was quicker shows it, and so does a shorter one.
    best = np.minimum.accumulate(best[::-1])[::-1]
    best = np.minimum(best, _STEEPEST * lengths * np.minimum.accumulate(best / lengths))
    shortest = pace * lengths[0]
    longest = run.uncached.max() + 1
    costs = np.maximum(best - best[0] + shortest, pace * lengths)
    return lambda tokens: np.interp(tokens, [0, *lengths, longest], [0, *costs, costs[-1] * longest / lengths[-1]])


def _best_pace(run: Timings, step: float) -> float:
    """In ms a token. From a moment when nobody waited to any first token, all that were answered were prefilled."""
    calm = np.maximum.accumulate(np.where(run.ahead == 0, np.arange(len(run)), 0))  # the last such moment, for each
    order = np.argsort(run.first, kind="stable")
    prefilled = np.cumsum(run.uncached[order]) - (np.cumsum(run.uncached) - run.uncached)[calm[order]]
    paces = (run.first[order] - run.sent[calm[order]] - step) / np.maximum(prefilled, 1)
    return float(np.quantile(paces, 0.02, method="lower"))


def _blocking_pace(run: Timings, step: float) -> float:
    """The ms for which a prefilled token kept the server from other work: what streams lost beside plain steps."""
    streams, order = run[run.tpot > 0], np.argsort(run.first)
    prefilled = np.append(0, np.cumsum(run.uncached[order]))
    since, until = (prefilled[np.searchsorted(run.first[order], at, "right")] for at in (streams.first, streams.end))
    if not (tokens := (until - since).sum()):
        return np.inf
    lost = (streams.tpot - step) * (streams.replied - 1)
    return float(max(lost.sum(), 0) / tokens)


def _decoding(run: Timings, stalled: Mask) -> Level:
    """1 while the server was streaming replies, and most of them were moving."""
    moving = Level.of(
        np.concatenate([run.first, run.gap_start[stalled]]),
        np.concatenate([run.end, run.gap_end[stalled]]),
        np.repeat([1.0, -2.0], [len(run), stalled.sum()]),
    )
    return Level(moving.times, (moving.heights > 0).astype(float))


def _in_turn(run: Timings) -> Mask:
    """In a queue, few of those that come while a request waits are served before it."""
    position = np.arange(len(run))
    came_meanwhile = np.searchsorted(run.sent, run.first) - position - 1
    overtaken_by = np.searchsorted(np.sort(run.first), run.first - 1) - position  # by 1 ms: not within a step
    in_turn: Mask = overtaken_by <= np.maximum(came_meanwhile, 0) / 2
    return in_turn
