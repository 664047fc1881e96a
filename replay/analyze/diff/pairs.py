"""The same request on both sides: where a change lives, and what moved most."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay.analyze.metrics import Floats, Integers, Latency, Mask
from replay.analyze.requests import Records, Requests

PAIRED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.E2E)
_KEYS = ("turn", "session_id", "pass")
_BINS = 4
_MOST_TAGS = 12
_MOVERS = 5


class Group(NamedTuple):
    name: str
    size: int
    changes: dict[Latency, float | None]  # the median change of a request


class Mover(NamedTuple):
    columns: dict[str, int | None]
    latencies: dict[Latency, tuple[float | None, float | None]]  # in A and in B


@dataclass(frozen=True)
class Pairs:
    """The requests that succeeded in every run of both sides, in the order in which A's first run sent them."""

    positions: list[Integers]  # for each run, A's first: the row of each pair
    requests: Records  # as in A's first run
    tags: list[str]
    a: dict[Latency, Floats]  # each latency, as the mean over a side's runs
    b: dict[Latency, Floats]
    outputs_compared: int  # between the first runs
    outputs_differ: int

    @property
    def count(self) -> int:
        return len(self.requests)

    def groups(self) -> dict[str, list[Group]]:
        requests = self.requests
        tags, counts = np.unique(requests["tag"], return_counts=True)
        commonest = tags[np.argsort(-counts, kind="stable")[:_MOST_TAGS]]
        kinds = {
            "prompt_length": _quarters(requests["input_tokens"], ",.0f", "tokens"),
            "output_length": _quarters(requests["output_tokens"], ",.0f", "tokens"),
            "tag": {self.tags[tag]: requests["tag"] == tag for tag in commonest},
            "time": _quarters(requests["sent_ns"] / 1e9, ",.1f", "s"),
        }
        if len(tags) > _MOST_TAGS:
            kinds["tag"]["(other tags)"] = ~np.isin(requests["tag"], commonest)
        return {kind: [_group(self, *each) for each in members.items()] for kind, members in kinds.items()}

    def moved_most(self) -> list[Mover]:
        moved = np.nan_to_num(np.abs(self.b[Latency.E2E] - self.a[Latency.E2E]))
        return [_mover(self, index) for index in np.argsort(-moved, kind="stable")[:_MOVERS] if moved[index]]

    def as_json(self) -> dict[str, Any]:
        def group(each: Group) -> dict[str, Any]:
            return {"group": each.name, "count": each.size, **{key.value: by for key, by in each.changes.items()}}

        return {
            "count": self.count,
            "outputs_compared": self.outputs_compared,
            "outputs_differ": self.outputs_differ,
            "by": {kind: list(map(group, groups)) for kind, groups in self.groups().items()},
            "moved_most": [
                columns | {f"{name}_ms": {"a": a, "b": b} for name, (a, b) in latencies.items()}
                for columns, latencies in self.moved_most()
            ],
        }


def pair_up(a: list[Requests], b: list[Requests]) -> Pairs | None:
    """None unless all runs hold the same conversations and turns, and some of those succeeded in all."""
    runs = [run.records for run in (*a, *b)]
    last_pass = min(run["pass"].max(initial=0) for run in runs)  # looped runs may have got unequally far
    orders = [np.lexsort([run[key] for key in _KEYS])[: (run["pass"] <= last_pass).sum()] for run in runs]

    def column(name: str) -> list[Records]:
        return [run[name][order] for run, order in zip(runs, orders, strict=True)]

    if any(not np.array_equal(keys[0], other) for keys in map(column, _KEYS) for other in keys):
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


def _group(pairs: Pairs, name: str, chosen: Mask) -> Group:
    changes = {}
    for latency, a in pairs.a.items():
        both = chosen & (a > 0) & (pairs.b[latency] >= 0)
        changes[latency] = float(np.median(pairs.b[latency][both] / a[both]) - 1) if both.any() else None
    return Group(name, int(chosen.sum()), changes)


def _mover(pairs: Pairs, index: int) -> Mover:
    def known(value: Any, kind: type) -> Any:
        return None if np.isnan(value) else kind(value)

    names = "request_id", "session_id", "turn", "input_tokens", "output_tokens"
    latencies = {each: (known(pairs.a[each][index], float), known(pairs.b[each][index], float)) for each in pairs.a}
    return Mover({name: known(pairs.requests[index][name], int) for name in names}, latencies)
