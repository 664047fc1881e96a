"""The same request on both sides: where a change lives, and what moved most."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.analyze.metrics import Floats, Integers, Mask
from replay.analyze.requests import Records, Requests

PAIRED_LATENCIES = ("ttft", "tpot", "e2el")
_BINS = 4
_MOST_TAGS = 12
_MOVERS = 5


@dataclass(frozen=True)
class Pairs:
    """The requests that succeeded in every run of both sides, in the order in which A's first run sent them."""

    positions: list[Integers]  # for each run, A's first: the row of each pair
    requests: Records  # as in A's first run
    tags: list[str]
    a: dict[str, Floats]  # each latency, as the mean over a side's runs
    b: dict[str, Floats]
    outputs_compared: int  # between the first runs
    outputs_differ: int


def pair_up(a: list[Requests], b: list[Requests]) -> Pairs | None:
    """None unless all runs hold the same conversations and turns, and some of those succeeded in all."""
    runs = [run.records for run in (*a, *b)]
    orders = [np.lexsort((run["turn"], run["session_id"])) for run in runs]

    def column(name: str) -> list[Records]:
        return [run[name][order] for run, order in zip(runs, orders, strict=True)]

    if any(not np.array_equal(keys[0], other) for keys in map(column, ("session_id", "turn")) for other in keys):
        return None
    common = np.flatnonzero(np.all(column("ok"), axis=0))
    if not len(common):
        return None
    common = common[np.argsort(column("sent_ns")[0][common], kind="stable")]
    orders = [order[common] for order in orders]
    latencies, outputs = {name: column(name) for name in PAIRED_LATENCIES}, column("output")
    known = (outputs[0] != 0) & (outputs[len(a)] != 0)
    return Pairs(
        positions=orders,
        requests=runs[0][orders[0]],
        tags=a[0].tags,
        a={name: np.mean(values[: len(a)], axis=0) for name, values in latencies.items()},
        b={name: np.mean(values[len(a) :], axis=0) for name, values in latencies.items()},
        outputs_compared=int(known.sum()),
        outputs_differ=int((known & (outputs[0] != outputs[len(a)])).sum()),
    )


def describe_pairs(pairs: Pairs) -> dict[str, Any]:
    requests = pairs.requests
    tags, counts = np.unique(requests["tag"], return_counts=True)
    commonest = tags[np.argsort(-counts, kind="stable")[:_MOST_TAGS]]
    groups = {
        "prompt_length": _quarters(requests["input_tokens"], ",.0f", "tokens"),
        "output_length": _quarters(requests["output_tokens"], ",.0f", "tokens"),
        "tag": {pairs.tags[tag]: requests["tag"] == tag for tag in commonest},
        "time": _quarters(requests["sent_ns"] / 1e9, ",.1f", "s"),
    }
    if len(tags) > _MOST_TAGS:
        groups["tag"]["(other tags)"] = ~np.isin(requests["tag"], commonest)
    moved = np.nan_to_num(np.abs(pairs.b["e2el"] - pairs.a["e2el"]))
    return {
        "count": len(requests),
        "outputs_compared": pairs.outputs_compared,
        "outputs_differ": pairs.outputs_differ,
        "by": {
            kind: [{"group": name, **_median_changes(pairs, chosen)} for name, chosen in members.items()]
            for kind, members in groups.items()
        },
        "moved_most": [_mover(pairs, index) for index in np.argsort(-moved, kind="stable")[:_MOVERS] if moved[index]],
    }


def _quarters(values: Floats, form: str, unit: str) -> dict[str, Mask]:
    """Up to four ranges with about equal counts. Values that print the same stay together."""
    known = ~np.isnan(values)
    if not known.any():
        return {}
    values = values.round(1)
    edges = np.quantile(values[known], np.arange(1, _BINS) / _BINS, method="lower")
    bins = np.where(known, np.searchsorted(edges, values), -1)
    ranges = {}
    for each in np.unique(bins[known]):
        ends = dict.fromkeys(format(end(values[bins == each]), form) for end in (np.min, np.max))
        ranges[f"{' to '.join(ends)} {unit}"] = bins == each
    return ranges


def _median_changes(pairs: Pairs, chosen: Mask) -> dict[str, Any]:
    changes: dict[str, Any] = {"count": int(chosen.sum())}
    for name in PAIRED_LATENCIES:
        both = chosen & (pairs.a[name] > 0) & (pairs.b[name] >= 0)
        changes[name] = float(np.median(pairs.b[name][both] / pairs.a[name][both]) - 1) if both.any() else None
    return changes


def _mover(pairs: Pairs, index: int) -> dict[str, Any]:
    def known(value: Any, kind: type) -> Any:
        return None if np.isnan(value) else kind(value)

    request = pairs.requests[index]
    names = "request_id", "session_id", "turn", "input_tokens", "output_tokens"
    return {name: known(request[name], int) for name in names} | {
        f"{name}_ms": {"a": known(pairs.a[name][index], float), "b": known(pairs.b[name][index], float)}
        for name in PAIRED_LATENCIES
    }
