"""A service level objective: limits on latency, for each request or for a percentile, and for all tags or one.

A percentile is a limit that only a share of the requests must keep: `p95_ttft=2s` holds when 95% of them are within
2 s. So an SLO falls into *clauses*, each a set of limits and the requests of which a share must keep them:

    ttft=1s,p50_tpot=30ms,gold:ttft=200ms

    ttft=1s,gold:ttft=200ms    of all requests, the share that the attainment asks for
    gold:ttft=200ms            the same share of those tagged gold, who may be too few to show among all
    p50_tpot=30ms              half of all requests
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from replay import units
from replay.analyze.metrics import Latency
from replay.errors import InputError, setting

_EXAMPLE = "ttft=500ms,tpot=50ms or p95_ttft=2s,gold:e2e=10s"
_NAMES = {Latency.TTFT: "ttft", Latency.TPOT: "tpot", Latency.ITL: "itl", Latency.E2E: "e2e"}
_LATENCIES = {name: latency for latency, name in _NAMES.items()} | {"e2el": Latency.E2E}
_NAME = re.compile(rf"(?:(?:p(?P<percent>\d+(?:\.\d+)?)|(?P<median>median))[_ -])?(?P<latency>{'|'.join(_LATENCIES)})")
_MOST_LIMITS = 100  # far above real use, and each is a pass over the requests


@dataclass(frozen=True)
class Limit:
    """TTFT and E2E count from when a request was due, so they include its wait. A request's ITL is its longest gap."""

    latency: Latency
    ms: float
    percentile: float | None = None  # such as 95
    tag: str | None = None
    exempt: tuple[str, ...] = ()  # the tags that have a looser limit of the same name

    @property
    def name(self) -> str:
        if self.percentile is None:
            return _NAMES[self.latency]
        return f"p{self.percentile:.10g}_{_NAMES[self.latency]}"

    @property
    def is_of_gaps(self) -> bool:
        """A percentile of ITL is of all gaps together, and so says nothing of any one request."""
        return self.latency is Latency.ITL and self.percentile is not None

    def __str__(self) -> str:
        time = f"{self.ms:.12g}ms" if self.ms % 1000 else f"{self.ms / 1000:.0f}s"
        tag = f"{self.tag}:" if self.tag else ""
        return f"{tag}{self.name}={time}"


@dataclass(frozen=True)
class Slo:
    limits: tuple[Limit, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise InputError(f"{setting('slo')} must be text, such as {_EXAMPLE}.")
        if text.count(",") >= _MOST_LIMITS:
            raise InputError(f"{setting('slo')} has {text.count(',') + 1:,} limits. The most is {_MOST_LIMITS}.")
        limits: dict[tuple[str | None, str], Limit] = {}
        for part in text.split(","):
            limit = _parse_limit(part, setting("slo", text))
            if (limit.tag, limit.name) in limits:
                raise InputError(f"{setting('slo', text)} limits {limit.name} twice. Keep one.")
            limits[limit.tag, limit.name] = limit
        ordered = sorted(limits.values(), key=lambda x: (x.tag or "", [*_NAMES].index(x.latency), x.percentile or 0))
        return cls(tuple(_with_exemptions(limit, ordered) for limit in ordered))

    @property
    def latencies(self) -> list[Latency]:
        """Those that it limits."""
        return list(dict.fromkeys(limit.latency for limit in self.limits))

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(limit.tag for limit in self.limits if limit.tag))

    @property
    def is_plain(self) -> bool:
        """One share says all: that of the requests which keep every limit."""
        return not any(limit.tag or limit.percentile for limit in self.limits)

    def only(self, keep: Callable[[Limit], object]) -> "Slo":
        return Slo(tuple(filter(keep, self.limits)))

    def lenient(self, late_ms: float, gaps: float = math.inf) -> "Slo":
        """Allows a request the client's lateness, which TPOT spreads over so many gaps."""
        return Slo(
            tuple(
                replace(limit, ms=limit.ms + (late_ms / gaps if limit.latency is Latency.TPOT else late_ms))
                for limit in self.limits
            )
        )

    def clauses(self) -> Iterator["Clause"]:
        """The first is of all requests. If it has no limits, it still asks that they succeed."""
        of_each = self.only(lambda limit: not limit.percentile)
        yield Clause(of_each)
        for tag in of_each.tags:
            yield Clause(Slo(tuple(limit for limit in of_each.limits if limit.tag == tag)), tag)
        for limit in self.limits:
            if limit.percentile:
                yield Clause(Slo((limit,)), limit.tag, limit)

    def __str__(self) -> str:
        return ",".join(map(str, self.limits))


@dataclass(frozen=True)
class Clause:
    slo: Slo
    tag: str | None = None  # of the requests that it is about
    percentile: Limit | None = None  # its only limit, if that is on a percentile

    def share(self, attainment: float) -> float:
        """How many of its requests must keep it."""
        return self.percentile.percentile / 100 if self.percentile and self.percentile.percentile else attainment


def _parse_limit(text: str, where: str) -> Limit:
    name, value = text.rsplit("=", 1) if "=" in text else (text, "")
    tag, colon, name = (piece.strip() for piece in name.rpartition(":"))
    if not (match := _NAME.fullmatch(name.lower())):
        raise InputError(
            f"{where}: {name!r} is not ttft, tpot, itl or e2e, or a percentile of one. Write it like {_EXAMPLE}."
        )
    if colon and not tag:
        raise InputError(f"{where}: no tag comes before the colon. Write it like gold:ttft=200ms.")
    percentile: float | None = None
    if match["median"]:
        percentile = 50
    elif match["percent"]:
        percentile = round(float(match["percent"]), 4)
    if percentile is not None and not 0 < percentile <= 100:
        raise InputError(f"{where}: a percentile lies above 0 and at most at 100, as in p99.9_ttft=2s.")
    try:
        ms = round(units.seconds(value, needs_unit=True) * 1000, 9)
    except ValueError:
        ms = 0
    if not 0 < ms < math.inf:
        raise InputError(f"{where}: {name} needs a time above zero with its unit, as in {_EXAMPLE}.")
    return Limit(_LATENCIES[match["latency"]], ms, percentile, tag or None)


def _with_exemptions(limit: Limit, limits: list[Limit]) -> Limit:
    """`ttft=1s,batch:ttft=1min` gives batch a minute, or its limit would mean nothing."""
    looser = tuple(each.tag for each in limits if each.tag and each.name == limit.name and each.ms > limit.ms)
    return limit if limit.tag else replace(limit, exempt=looser)


def misses_allowed(requests: int, share: float) -> int:
    return math.floor(round(requests * (1 - share), 6))
