"""How some requests stand against each clause of an SLO.

A request's *strain* is its latency as a multiple of its limit, the highest if it has several. Above 1 it has missed,
and one that failed has an infinite strain. A clause holds if the strain at its share of the requests is at most 1.
"""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
import numpy as np

from replay.analyze.document import Hidden
from replay.analyze.metrics import Floats, Latency, Mask, Quantity, known
from replay.analyze.requests import Requests
from replay.analyze.run import Run, gap_statistics
from replay.analyze.slo import Clause, Limit, Slo, misses_allowed
from replay.errors import InputError, setting
from replay.trace.read import TraceFile

Parts = Sequence[tuple[Run, Mask]]  # the chosen requests of each run

_MOST_NAMED = 10  # tags in an error, which should fit a line or two


class Standing(msgspec.Struct, frozen=True, kw_only=True):
    limits: Slo
    tag: str | None
    requests: int
    attainment: float | None  # the share of them that kept the limits
    value_ms: float | None  # of a percentile, unless failed requests reach it
    met: bool | None  # of a percentile; the others are met by the attainment that is asked for
    clause: Hidden[Clause]
    is_known: Hidden[bool]  # it has requests, and the run has the figures that it limits

    def holds(self, attainment: float) -> bool:
        if self.clause.percentile:
            return bool(self.met)
        return self.is_known and round(self.attainment or 0, 12) >= attainment


def can_judge(slo: Slo, untrue: Collection[Quantity]) -> bool:
    """An unknown TTFT is judged by the first event, which came no sooner than the first token."""
    return not any(latency in untrue for latency in slo.latencies if latency is not Latency.TTFT)


def standings(slo: Slo, parts: Parts, untrue: Collection[Quantity]) -> list[Standing]:
    found = []
    for clause in slo.clauses():
        values, limit = known(strains(clause, parts)), clause.percentile
        is_known = len(values) > 0 and can_judge(clause.slo, untrue)
        strain = strain_at(values, clause.share(1)) if is_known and limit else math.inf
        of_requests = is_known and not (limit and limit.is_of_gaps)
        found.append(
            Standing(
                limits=clause.slo,
                tag=clause.tag,
                requests=len(values),
                attainment=float(np.mean(values <= 1)) if of_requests else None,
                value_ms=round(strain * limit.ms, 6) if limit and strain < math.inf else None,
                met=strain <= 1 if is_known and limit else None,
                clause=clause,
                is_known=is_known,
            )
        )
    return found


def strains(clause: Clause, parts: Parts) -> Floats:
    """Of all the runs' requests, with NaN for those that the clause is not about."""
    if (limit := clause.percentile) and limit.is_of_gaps:
        return _gap_strains(limit, clause.share(1), parts)
    return np.concatenate([np.where(chosen, strains_of(clause, run.requests), np.nan) for run, chosen in parts])


def strains_of(clause: Clause, requests: Requests) -> Floats:
    """A reply of one token has no TPOT. It keeps a limit on each request's, and is no part of a percentile."""
    values, about = requests.strain(clause.slo), requests.decided
    if clause.percentile:
        return np.where(about & requests.under(clause.percentile), values, np.nan)
    if clause.tag:
        about = about & requests.tagged(clause.tag)
    return np.where(about, np.fmax(values, 0), np.nan)


def strain_at(values: Floats, share: float) -> float:
    """The percentile by nearest rank: the highest strain that is left when the allowed misses are set aside."""
    rank = max(len(values) - 1 - misses_allowed(len(values), share), 0)
    return float(np.partition(values, rank)[rank])


def _gap_strains(limit: Limit, share: float, parts: Parts) -> Floats:
    """Each request gets the strain of all their gaps together."""
    chosen = [(run, own & run.requests.under(limit) & run.requests.ok) for run, own in parts]
    value = gap_statistics(chosen, {limit.name: share}).values[limit.name]
    strain = np.nan if value is None else value / limit.ms
    return np.where(np.concatenate([own for _, own in chosen]), strain, np.nan)


def require_tags(slo: Slo, path: Path) -> None:
    """Refuses a tag that the trace or result lacks: a limit on a misspelt one would be kept by all."""
    if not slo.tags:
        return
    tags = {tag for tag in TraceFile(path).distinct("tag") if tag}
    for tag in slo.tags:
        if tag not in tags:
            cure = f"Its tags are {', '.join(sorted(tags)[:_MOST_NAMED])}." if tags else "It has none: leave that out."
            raise InputError(f"{setting('slo')} limits the tag {tag!r}, which no request of {path} has. {cure}")
