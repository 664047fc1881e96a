"""The requests whose long prefills held others up, and what the run would have been without them."""

from dataclasses import dataclass

import msgspec
import numpy as np

from replay.analyze.document import Hidden, Inline
from replay.analyze.explain.causes import Split
from replay.analyze.explain.prefill import is_long
from replay.analyze.explain.spans import Spans
from replay.analyze.explain.timings import Named, Timings
from replay.analyze.metrics import Floats, Integers, Mask

_LEAST_BLAME = 0.02  # of the worst culprit's cost: the many small ones would bury it
# Requests that met no culprit: fewer cannot stand for the run without any.
_FEWEST_UNTOUCHED, _LEAST_UNTOUCHED_SHARE = 20, 0.25


class Culprit(msgspec.Struct, frozen=True):
    request: Inline[Named]
    position: Hidden[int]  # among the timings
    uncached_tokens: int
    sent_s: float
    prefill_ms: float
    delayed: int  # requests whose first token it held up
    stalled: int  # streams that stood still meanwhile
    cost_ms: float  # what those lost together


@dataclass(frozen=True)
class Blame:
    culprits: list[Culprit]  # worst first
    delayed: int
    stalled: int
    p99_without_ms: float | None  # None where too few requests were out of their way
    held_by: Integers  # for each request, the position of the culprit that it waited for, or -1


def blame(run: Timings, split: Split, least_ms: float) -> Blame:
    """A culprit has a prefill of `least_ms` or more, and cost others as much. A shorter wait is no delay."""
    suspect = is_long(run, split.prefill) & (split.prefill >= least_ms)
    held = np.where(split.behind >= least_ms, split.behind, 0)
    delayed, stalled, cost = np.zeros((3, len(run)))
    for own, core in run.stretches():
        harms = _harm(run[own], split.prefill[own], held[own], split.stalled[own])
        delayed[own[core]], stalled[own[core]], cost[own[core]] = (each[core] for each in harms)
    guilty = suspect & (cost >= max(least_ms, _LEAST_BLAME * cost[suspect].max(initial=0)))

    held_by, touched, froze = np.full(len(run), -1), np.zeros(len(run), bool), 0
    for own, core in run.stretches():
        if not guilty[own].any():
            continue
        part, theirs = run[own], own[guilty[own]]
        ends = run.first[theirs]
        starts, order = ends - split.prefill[theirs], np.argsort(ends)
        next_to_end = theirs[order][np.minimum(np.searchsorted(ends[order], part.sent), len(ends) - 1)]
        prefills = Spans.of(starts, ends)
        waited_for_one = ~guilty[own] & (held[own] > 0) & (prefills.within(part.sent, part.first) > 0)
        held_by[own[core]] = np.where(waited_for_one, next_to_end, -1)[core]
        froze += int((split.stalled[own] & (prefills.within(part.gap_start, part.gap_end) > 0))[core].sum())
        touched[own[core]] = Spans.of(starts, _recovered(part, ends)).within(part.sent, part.first)[core] > 0

    culprits = [
        Culprit(
            request=run.named(at),
            position=int(at),
            uncached_tokens=int(run.uncached[at]),
            sent_s=float(run.sent[at]) / 1e3,
            prefill_ms=float(split.prefill[at]),
            delayed=int(delayed[at]),
            stalled=int(stalled[at]),
            cost_ms=float(cost[at]),
        )
        for at in np.flatnonzero(guilty)[np.argsort(-cost[guilty], kind="stable")]
    ]
    # Those that came at other times met the same server and load, but no culprit: they show the run without any.
    is_known = culprits and (~touched).sum() >= max(_FEWEST_UNTOUCHED, _LEAST_UNTOUCHED_SHARE * len(run))
    without = None
    if is_known:  # the p99 of fewer requests may be the higher one, but taking culprits away slows nobody
        without = float(min(np.percentile(run.felt[~touched], 99), np.percentile(run.felt, 99)))
    return Blame(culprits, int((held_by >= 0).sum()), froze, without, held_by)


def _harm(run: Timings, prefill: Floats, held: Floats, stalled: Mask) -> tuple[Floats, Floats, Floats]:
    """For each request's prefill: the delays and the stalls that it overlapped, and its share of their time."""
    starts, ends = run.first - prefill, run.first
    prefills, waiting = Spans.of(starts, ends), held > 0
    spans = (run.sent[waiting], starts[waiting]), (run.gap_start[stalled], run.gap_end[stalled])
    lost = held[waiting], (run.gap_end - run.gap_start)[stalled]
    counts, cost = [], np.zeros(len(run))
    for (since, until), time in zip(spans, lost, strict=True):
        shares = np.minimum(time / np.maximum(prefills.within(since, until), 1e-6), 1)  # prefills may run side by side
        cost += Spans.of(since, until, shares).within(starts, ends)
        counts.append(np.searchsorted(np.sort(since), ends) - np.searchsorted(np.sort(until), starts, "right"))
    return counts[0].astype(float), counts[1].astype(float), cost


def _recovered(run: Timings, times: Floats) -> Floats:
    """When, after each of these times, no more were waiting than usual."""
    calm = np.append(run.sent[run.ahead <= np.quantile(run.ahead, 0.25)], run.first.max())
    return np.take(calm, np.searchsorted(calm, times), mode="clip")
