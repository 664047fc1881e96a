"""What a fleet's pooled figures hide: a replica that is clearly worse than its peers, or that says less than they."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from replay.analyze.caveats import Caveat, Code
from replay.analyze.metrics import Latency
from replay.analyze.report.figures import Figures
from replay.analyze.report.groups import Grouping
from replay.analyze.report.measure import Groups, Steady

_WORSE = 1.3  # times the typical peer's figure
_LEAST_MS = {Latency.TTFT: 5, Latency.TPOT: 1, Latency.E2E: 5}  # a smaller difference is a machine's jitter
_STANDARD_ERRORS = 4  # replicas get different requests, so their figures differ by chance
_FEWEST_REQUESTS = 5


@dataclass(frozen=True, order=True)
class _Reading:
    typical: float
    mean: float
    error: float  # of the mean


def replica_warnings(replicas: Mapping[str, Figures]) -> list[Caveat]:
    if not (found := [*_faults(replicas)]):
        return []
    advice = "The run's figures pool all replicas, and so describe none of them. Look at that server."
    return [Caveat(Code.UNEVEN_REPLICAS, f"{' '.join(found)} {advice}")]


def silent_on_cache(replicas: Mapping[str, Figures]) -> list[str]:
    """The replicas that gave no `cached_tokens`, if others did."""
    silent = [url for url, figures in replicas.items() if figures.completed and figures.cache_hit_rate is None]
    return silent if any(figures.cache_hit_rate is not None for figures in replicas.values()) else []


def with_known_hit_rates(
    whole: Figures, steady: Steady | None, groups: Groups
) -> tuple[Figures, Steady | None, Groups]:
    """A silent replica's prompts are no misses. The run gets the others' hit rate, and a part that mixes them none."""
    replicas = groups[Grouping.URL]
    if not silent_on_cache(replicas):
        return whole, steady, groups
    known = [(each.cache_hit_rate, each.input_tokens) for each in replicas.values() if each.cache_hit_rate is not None]
    hit_rate = sum(rate * tokens for rate, tokens in known) / sum(tokens for _, tokens in known)
    unknown = partial(replace, cache_hit_rate=None)
    parts = {kind: {name: unknown(each) for name, each in own.items()} for kind, own in groups.items()}
    steady = steady and replace(steady, figures=unknown(steady.figures))
    return replace(whole, cache_hit_rate=hit_rate), steady, parts | {Grouping.URL: replicas}


def _faults(replicas: Mapping[str, Figures]) -> Iterator[str]:
    failures = {url: _failures(figures) for url, figures in replicas.items()}
    faults = {
        url: [f"{own:.0%} of its requests failed, against {peer:.0%}"] for url, own, peer in _outliers(failures, 0.01)
    }
    for latency, least_ms in _LEAST_MS.items():
        readings = {url: _latency(figures, latency) for url, figures in replicas.items()}
        for url, own, peer in _outliers(readings, least_ms):
            faults.setdefault(url, []).append(f"its median {latency.label} is {own:,.1f} ms, against {peer:,.1f}")
    for url, own_faults in faults.items():
        yield f"{url} stands out from the other replicas: {'; '.join(own_faults)}."


def _outliers(readings: Mapping[str, _Reading | None], least: float) -> Iterator[tuple[str, float, float]]:
    """Each replica that is clearly worse than the middle one, or than the better of two, with both figures."""
    known = {url: reading for url, reading in readings.items() if reading}
    for url, own in known.items():
        peer = sorted(known.values())[(len(known) - 1) // 2]
        is_large = own.typical > max(_WORSE * peer.typical, peer.typical + least)
        if is_large and own.mean - peer.mean > _STANDARD_ERRORS * math.hypot(own.error, peer.error):
            yield url, own.typical, peer.typical


def _failures(figures: Figures) -> _Reading | None:
    count, share = figures.completed + figures.failed, figures.error_rate
    return _Reading(share, share, math.sqrt(share * (1 - share) / count)) if count >= _FEWEST_REQUESTS else None


def _latency(figures: Figures, latency: Latency) -> _Reading | None:
    statistics = figures.latencies[latency]
    if statistics.count < _FEWEST_REQUESTS:
        return None
    median, mean, std = (statistics.values[name] or 0 for name in ("median", "mean", "std"))
    return _Reading(median, mean, std / math.sqrt(statistics.count))
