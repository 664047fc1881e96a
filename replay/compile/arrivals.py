"""When conversations start."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from replay.compile.conversation import Tally
from replay.compile.draws import Stream, gap_variation, gaps
from replay.compile.recipe import MOST_CONVERSATIONS, Recipe, Stage, Traffic
from replay.errors import InputError, setting
from replay.trace.schema import LATEST_NS

# A clock makes bursts worth a note if it ticks this slowly, and so many rows share a tick. Finer ones lie within a step
# or two of a server, and a few ties are chance.
_COARSE_NS, _MANY_TIES = 10**8, 0.05


def arrivals_ns(recipe: Recipe, count: int | None) -> npt.NDArray[np.int64]:
    """`count` times at the recipe's rate, the first at 0; with no count, as many as its stages hold."""
    spaced = gaps(gap_variation(recipe.arrival or "poisson"), Stream(f"{recipe.seed}/arrivals"))
    beats = itertools.accumulate(spaced, initial=0.0)  # the times at a rate of 1
    if sum(_expected(stage) for stage in recipe.stages) > MOST_CONVERSATIONS and count is None:
        raise InputError(f"The stages hold over {MOST_CONVERSATIONS:,} arrivals. Shorten them or lower their rates.")
    rate = recipe.rate
    seconds = (beat / rate for beat in beats) if rate else _through_stages(beats, recipe.stages)
    times = np.fromiter(itertools.islice(seconds, count), np.float64)
    if len(times) < (count or 1):
        cure = "Lengthen them or raise their rates" + (f", or lower {setting('n')}." if count else ".")
        raise InputError(f"The stages hold {len(times):,} arrivals, and {count or 1:,} are needed. {cure}")
    if times[-1] > LATEST_NS / 1e9:
        raise InputError(f"At this rate the trace would last over ten years. Raise {setting('rate')}.")
    return np.rint(times * 1e9).astype(np.int64)


def spread(times: npt.NDArray[np.int64], traffic: Traffic, stream: Stream, tally: Tally) -> npt.NDArray[np.int64]:
    """Sorted times from a log. If asked, those that a coarse clock made equal get random places in their tick."""
    ticks, firsts, counts = np.unique(times, return_index=True, return_counts=True)
    if not 1 < len(ticks) < len(times):
        if traffic.spread:
            tally.say(f"No clock tick has several rows, so {setting('spread', True)} changed nothing.")
        return times
    gaps_ns = np.diff(ticks)
    tick_ns = int(np.sort(gaps_ns)[len(gaps_ns) // 10])  # not the least: such clocks wobble
    ties = len(times) - len(ticks)
    clock = f"Its clock ticks every {tick_ns / 1e9:.3g} s, with up to {counts.max():,} rows a tick"
    if not traffic.spread:
        if tick_ns >= _COARSE_NS and ties / len(times) >= _MANY_TIES:
            tally.say(f"{clock}, which will arrive as bursts. {setting('spread', True)} spreads them over their tick.")
        return times
    tally.say(f"{clock}. They are spread over their tick.")
    shares = np.fromiter(stream.uniforms(), np.float64, len(times))
    shares[firsts] = 0
    widths = np.repeat(np.minimum(np.append(gaps_ns, tick_ns), tick_ns), counts)
    return np.sort(times + (shares * widths).astype(np.int64))


def _expected(stage: Stage) -> float:
    return sum(stage.rates) / 2 * stage.seconds


def _through_stages(beats: Iterator[float], stages: list[Stage]) -> Iterator[float]:
    """Each beat falls where the area under the rate's curve reaches it."""
    start_s, passed, beat = 0.0, 0.0, next(beats)
    for stage in stages:
        first, last = stage.rates
        slope, expected = (last - first) / stage.seconds, _expected(stage)
        while (area := max(0, beat - passed)) < expected - 1e-9:
            rate_then = math.sqrt(max(0, first * first + 2 * slope * area))
            yield start_s + (2 * area / (first + rate_then) if area else 0)
            beat = next(beats)
        start_s += stage.seconds
        passed += expected
