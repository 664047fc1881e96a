"""The requests whose long prefills held others up, and what the run would have been without them."""

from dataclasses import dataclass

import numpy as np

from replay.analyze.explain.causes import Split
from replay.analyze.explain.prefill import is_long
from replay.analyze.explain.spans import Spans
from replay.analyze.explain.timings import Timings
from replay.analyze.metrics import Floats, Integers, Mask

_LEAST_BLAME = 0.02  # of the worst culprit's
_FEWEST_UNTOUCHED, _LEAST_UNTOUCHED_SHARE = 20, 0.25


@dataclass(frozen=True)
class Culprit:
    request_id: int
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
    for server in np.unique(run.server):
        own = run.server == server
        delayed[own], stalled[own], cost[own] = _harm(run[own], split.prefill[own], held[own], split.stalled[own])
    guilty = suspect & (cost >= max(least_ms, _LEAST_BLAME * cost[suspect].max(initial=0)))

    held_by, touched, froze = np.full(len(run), -1), np.zeros(len(run), bool), 0
    for server in np.unique(run.server[guilty]):
        own = np.flatnonzero(run.server == server)
        part, starts = run[own], (run.first - split.prefill)[own][guilty[own]]
        ends = part.first[guilty[own]]
        order = np.argsort(ends)
        next_to_end = own[guilty[own]][order][np.minimum(np.searchsorted(ends[order], part.sent), len(ends) - 1)]
        prefills = Spans.of(starts, ends)
        waited_for_one = ~guilty[own] & (held[own] > 0) & (prefills.within(part.sent, part.first) > 0)
        held_by[own] = np.where(waited_for_one, next_to_end, -1)
        froze += int((split.stalled[own] & (prefills.within(part.gap_start, part.gap_end) > 0)).sum())
        touched[own] = Spans.of(starts, _recovered(part, ends)).within(part.sent, part.first) > 0

    culprits = [
        Culprit(
            *(int(run.ids[at]), int(run.uncached[at]), run.sent[at].item() / 1e3, split.prefill[at].item()),
            *(int(delayed[at]), int(stalled[at]), cost[at].item()),
        )
        for at in np.flatnonzero(guilty)[np.argsort(-cost[guilty], kind="stable")]
    ]
    # Those that came at other times met the same server and load, but no culprit: they show the run without any.
    is_known = culprits and (~touched).sum() >= max(_FEWEST_UNTOUCHED, _LEAST_UNTOUCHED_SHARE * len(run))
    without = float(np.percentile(run.felt[~touched], 99)) if is_known else None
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
