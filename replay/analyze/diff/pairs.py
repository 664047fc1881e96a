"""The same request on both sides: which they are, where a change lives, and what moved most."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import msgspec
import numpy as np

from replay.analyze.charts import some_of
from replay.analyze.diff.side import Side
from replay.analyze.document import Hidden, Inline
from replay.analyze.groups import NO_TAG
from replay.analyze.metrics import Floats, Integers, Latency, Mask, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.analyze.sessions import SessionTimes

_PAIRED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.E2E)
# As many rows as a reader takes in at a glance.
_BINS = 4
_MOST_TAGS = 12
_MOVERS = 5


class Both(msgspec.Struct, frozen=True):
    a: float | None
    b: float | None


class Group(msgspec.Struct, frozen=True):
    group: str
    count: int
    changes: Inline[dict[Latency, float | None]]  # the median change of a request


class Mover(msgspec.Struct, frozen=True):
    request_id: int
    session_id: int
    turn: int
    input_tokens: int | None
    output_tokens: int
    ttft_ms: Both
    tpot_ms: Both
    e2el_ms: Both


class PairSample(NamedTuple):
    """Some pairs' latencies, for a chart."""

    a: Floats
    b: Floats
    request_ids: Integers
    of: int


class Pairs(msgspec.Struct, frozen=True):
    """The requests that succeeded in every run of both sides. A latency is the mean over a side's runs."""

    count: int
    outputs_compared: int  # between the first runs
    outputs_differ: int
    by: dict[str, list[Group]]
    moved_most: list[Mover]
    samples: Hidden[dict[Latency, PairSample]]


def paired_rows(runs: Sequence[Run]) -> list[Integers] | None:
    """For each run, the requests that succeeded in all, in the order in which the first sent them.

    None unless there are some, and all runs hold the same conversations and turns.
    """
    last_pass = min(run.requests.passes.max(initial=0) for run in runs)  # looped runs may have got unequally far
    orders = []
    for run in runs:
        order = np.lexsort([run.requests.turn, run.requests.session_id, run.requests.passes])
        orders.append(order[: total(run.requests.passes <= last_pass)].astype(np.int32))
    for name in ("passes", "session_id", "turn"):
        first, *others = (getattr(run.requests, name)[order] for run, order in zip(runs, orders, strict=True))
        if not all(np.array_equal(first, other) for other in others):
            return None
    common = np.flatnonzero(np.all([run.requests.ok[order] for run, order in zip(runs, orders, strict=True)], axis=0))
    common = common[np.argsort(runs[0].requests.sent[orders[0][common]], kind="stable")]
    return [order[common] for order in orders] if len(common) else None


def own_rows(run: Run) -> Integers:
    """Where there are no pairs: those that succeeded, in order of sending."""
    order = np.argsort(run.requests.sent, kind="stable")
    return order[run.requests.ok[order]]


def timed_conversations(runs: Sequence[Run], paired: bool) -> list[Integers | None]:
    """For each run, those of its `sessions` that are compared, in the order in which they began."""
    timed = [run.sessions for run in runs if isinstance(run.sessions, SessionTimes)]
    if paired and len(timed) == len(runs):
        common = reduce(np.intersect1d, (each.keys for each in timed))
        chosen = [np.intersect1d(common, each.keys, return_indices=True)[2] for each in timed]
        order = np.argsort(timed[0].start[chosen[0]], kind="stable")
        return [own[order] for own in chosen]
    sessions = (run.sessions for run in runs)
    return [np.argsort(each.start, kind="stable") if isinstance(each, SessionTimes) else None for each in sessions]


def describe_pairs(a: Side, b: Side, spoiled: Sequence[Latency], same_prompts: bool) -> Pairs:
    """A spoiled latency shows no change. Outputs are compared only where they answer the same prompts."""
    first = a.compared[0]
    groups = {kind: list(members) for kind, members in _groups(first.run, first.rows)}
    movers = _moved_most(_mean(a, Latency.E2E), _mean(b, Latency.E2E))

    changes: dict[Latency, dict[str, list[float | None]]] = {}
    samples, moved = {}, {}
    for latency in _PAIRED_LATENCIES:
        before, after = _mean(a, latency), _mean(b, latency)
        moved[latency] = [Both(_or_none(before[at]), _or_none(after[at])) for at in movers]
        ratios = after / np.where((before > 0) & (latency not in spoiled), before, np.nan)
        changes[latency] = {kind: [_change(ratios[chosen]) for _, chosen in own] for kind, own in groups.items()}
        shown = some_of(~np.isnan(ratios))
        ids = first.run.requests.request_id[first.rows[shown]]
        samples[latency] = PairSample(before[shown], after[shown], ids, total(~np.isnan(ratios)))

    ours, theirs = (side.compared[0].run.requests.output[side.compared[0].rows] for side in (a, b))
    comparable = (ours != 0) & (theirs != 0) & same_prompts
    by = {
        kind: [
            Group(name, total(chosen), {latency: changes[latency][kind][index] for latency in changes})
            for index, (name, chosen) in enumerate(members)
        ]
        for kind, members in groups.items()
    }
    moved_most = _movers(first.run.requests[first.rows[movers]], moved)
    return Pairs(len(first.rows), total(comparable), total(comparable & (ours != theirs)), by, moved_most, samples)


def _mean(side: Side, latency: Latency) -> Floats:
    return np.asarray(sum(each.values(latency) for each in side.compared) / len(side.compared))


def _change(ratios: Floats) -> float | None:
    ratios = known(ratios)
    return float(np.median(ratios) - 1) if len(ratios) else None


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _groups(run: Run, rows: Integers) -> Iterator[tuple[str, Iterator[tuple[str, Mask]]]]:
    requests = run.requests
    yield "prompt_length", _quarters(requests.input_tokens[rows], ",.0f", "tokens")
    yield "output_length", _quarters(requests.asked[rows], ",.0f", "tokens")
    yield "tag", _tags(requests.tag[rows], run.names["tag"])
    yield "time", _quarters(requests.sent[rows] / 1e3, ",.1f", "s")


def _tags(tags: Integers, names: list[str | None]) -> Iterator[tuple[str, Mask]]:
    counts = np.bincount(tags)
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    for tag in commonest[:_MOST_TAGS]:
        yield names[tag] or NO_TAG, tags == tag
    if len(commonest) > _MOST_TAGS:
        yield "(other tags)", np.isin(tags, commonest[_MOST_TAGS:])


def _quarters(values: Floats, form: str, unit: str) -> Iterator[tuple[str, Mask]]:
    """Up to four ranges with about equal counts. Values that print the same stay together."""
    values = values.astype(float).round(1)
    if np.isnan(values).all():
        return
    edges = np.quantile(known(values), np.arange(1, _BINS) / _BINS, method="lower")
    for low, high in zip([-np.inf, *edges], [*edges, np.inf], strict=True):
        if (chosen := (values > low) & (values <= high)).any():
            ends = dict.fromkeys(format(end(values[chosen]), form) for end in (np.min, np.max))
            yield f"{' to '.join(ends)} {unit}", chosen


def _moved_most(before: Floats, after: Floats) -> Integers:
    moved = np.nan_to_num(np.abs(after - before))
    most = np.flatnonzero((moved > 0) & (moved >= np.sort(moved)[-_MOVERS:][0]))
    return most[np.argsort(-moved[most], kind="stable")[:_MOVERS]]


def _movers(requests: Requests, moved: dict[Latency, list[Both]]) -> list[Mover]:
    return [
        Mover(
            request_id=int(requests.request_id[at]),
            session_id=int(requests.session_id[at]),
            turn=int(requests.turn[at]),
            input_tokens=None if np.isnan(requests.input_tokens[at]) else int(requests.input_tokens[at]),
            output_tokens=int(requests.asked[at]),
            ttft_ms=moved[Latency.TTFT][at],
            tpot_ms=moved[Latency.TPOT][at],
            e2el_ms=moved[Latency.E2E][at],
        )
        for at in range(len(requests))
    ]
