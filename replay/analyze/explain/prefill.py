"""How long a server's prefill takes for a prompt of any length, from the TTFTs of those that nothing held up."""

from collections.abc import Callable

import numpy as np

from replay.analyze.explain.timings import Timings
from replay.analyze.metrics import Floats, Mask

_AT_BEST = 0.1  # the quantile of TTFT that stands for a prompt that nothing held up
_AT_VERY_BEST = 0.02  # the same of the paces of a server's busy spells
_STEEPEST = 2  # times as long a token: the most that a longer prompt may take beside a shorter one
_LONG = 4  # times the median prefill, in tokens and in time: beyond the usual spread of one workload's prompts


def is_long(run: Timings, prefill: Floats) -> Mask:
    return (prefill >= _LONG * float(np.median(prefill))) & (run.uncached >= _LONG * float(np.median(run.uncached)))


def prefill_cost(run: Timings, step: float) -> Callable[[Floats], Floats]:
    """The time that so many uncached tokens take: how much later than the shortest prompts such prompts got a token.

    That says nothing where all are as long, so it is at least what they take at the best pace that the server showed.
    """
    ttft = run.first - run.sent
    pace = _best_pace(run, min(step, 0.9 * ttft.min()))
    bands = np.floor(2 * np.log2(run.uncached))  # two for each doubling of the length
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
    best = np.full(len(run), np.inf)  # of each busy spell: if the batch is small, only its start is free of decoding
    np.minimum.at(best, calm[order], paces)
    return float(np.quantile(best[best < np.inf], _AT_VERY_BEST, method="lower"))
