"""`uneven_replicas`: a replica that hangs, fails or is slow, which a fleet's pooled figures hide."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from replay.analyze.findings import Code, Finding
from replay.analyze.groups import Grouping, groups_of
from replay.analyze.metrics import Latency, Mask, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run

# Times the typical peer's figure. Less would blame a replica for its mix of requests, and more would hide a slow one.
_WORSE = 1.3
_LEAST_MS = {Latency.TTFT: 5, Latency.TPOT: 1, Latency.E2E: 5}  # a smaller difference is a machine's jitter
_LEAST_SHARE = 0.01  # of its requests, by which it must lose more
_STANDARD_ERRORS = 4  # replicas get different requests, so their latencies differ by chance
_FALSE_ALARMS = 0.01  # for a fleet whose replicas all lose requests equally often
_FEWEST_REQUESTS = 5  # with fewer, a replica's spread is unknown
_HUNG, _LEAST_HUNG_MS = 3, 1000  # it had been silent for so many times the slowest reply when the run was stopped


class Outlier(msgspec.Struct, frozen=True):
    url: str  # or its name behind one
    latency: Latency | None  # whose median this is; None for the share of requests that it lost
    own: float
    peer: float
    hung: bool = False  # most of those that it lost got no answer


class UnevenReplicas(Finding, frozen=True):
    code = Code.UNEVEN_REPLICAS
    outliers: list[Outlier]


class _Reading(NamedTuple):
    median: float
    mean: float
    error: float  # of the mean


def check_replicas(run: Run) -> Iterator[Finding]:
    outliers: list[Outlier] = []
    for grouping in Grouping.URL, Grouping.REPLICA:
        if len(replicas := dict(groups_of(run, grouping))) > 1:
            outliers += _losing(run.requests, replicas)
            outliers += (each for latency in _LEAST_MS for each in _slow(replicas, latency))
    if outliers:
        yield UnevenReplicas(outliers)


def _losing(fleet: Requests, replicas: Mapping[str, Requests]) -> Iterator[Outlier]:
    """Each is held against the middle replica, or the better of two."""
    patience = max(_HUNG * np.fmax.reduce(fleet.e2el, where=fleet.ok, initial=0), _LEAST_HUNG_MS)
    stop = np.fmax.reduce(np.fmax(fleet.end, fleet.sent), initial=0)

    def unanswered(requests: Requests) -> Mask:
        heard = np.fmax(requests.last, requests.sent)
        return np.asarray(requests.timed_out | requests.gave_up | (requests.interrupted & (stop - heard > patience)))

    counts = {}
    for url, requests in replicas.items():
        lost = total(requests.failed | unanswered(requests))
        if lost or requests.ok.any():
            counts[url] = lost, lost + total(requests.ok)
    if len(counts) < 2:
        return
    by_share_lost = sorted(counts.values(), key=lambda each: each[0] / each[1])
    peer_lost, peer_count = by_share_lost[(len(counts) - 1) // 2]
    peer = peer_lost / peer_count
    for url, (lost, count) in counts.items():
        is_large = lost / count > max(_WORSE * peer, peer + _LEAST_SHARE)
        if is_large and _chance_of(lost, count, peer_lost, peer_count) < _FALSE_ALARMS / len(counts):
            yield Outlier(url, None, lost / count, peer, hung=2 * total(unanswered(replicas[url])) > lost)


def _chance_of(lost: int, count: int, peer_lost: int, peer_count: int) -> float:
    """That one of two equal replicas gets so many of their losses, or more: Fisher's exact test."""

    def log_ways(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    both = lost + peer_lost
    log_all = log_ways(count + peer_count, both)
    splits = range(lost, min(both, count) + 1)
    return sum(math.exp(log_ways(count, own) + log_ways(peer_count, both - own) - log_all) for own in splits)


def _slow(replicas: Mapping[str, Requests], latency: Latency) -> Iterator[Outlier]:
    readings = {}
    for url, requests in replicas.items():
        values = known(requests[requests.ok].latency(latency))
        if len(values) >= _FEWEST_REQUESTS:
            error = float(values.std()) / math.sqrt(len(values))
            readings[url] = _Reading(float(np.median(values)), float(values.mean()), error)
    if not readings:
        return
    peer = sorted(readings.values())[(len(readings) - 1) // 2]
    for url, own in readings.items():
        is_large = own.median > max(_WORSE * peer.median, peer.median + _LEAST_MS[latency])
        if is_large and own.mean - peer.mean > _STANDARD_ERRORS * math.hypot(own.error, peer.error):
            yield Outlier(url, latency, own.median, peer.median)
