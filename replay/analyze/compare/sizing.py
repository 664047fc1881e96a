"""How many replicas of a configuration a target needs: the target over the most that one held within the SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from replay.analyze.capacity import Axis
from replay.analyze.compare.points import Point
from replay.analyze.document import Hidden
from replay.analyze.metrics import Rate
from replay.errors import InputError, setting

_MOST = 1e12  # users, or requests a second: far above real use


@dataclass(frozen=True)
class TargetLoad:
    axis: Axis
    load: float

    @classmethod
    def of(cls, users: int | None, rate: float | None, has_slo: bool) -> Self | None:
        if users is not None and rate is not None:
            raise InputError(f"{setting('target_users')} and {setting('target_rate')} are two targets. Give one.")
        name, load = ("target_rate", rate) if users is None else ("target_users", users)
        if load is None:
            return None
        if not (isinstance(load, int | float) and 0 < load <= _MOST and (users is None or load == int(load))):
            kind = "number" if users is None else "whole number"
            raise InputError(f"{setting(name)} must be a {kind} above 0, and at most {_MOST:,.0f}.")
        if not has_slo:
            raise InputError(
                f"{setting(name)} needs an SLO, since a replica holds any load if it may be slow. Add the sweep's, "
                f"like {setting('slo', 'p95_ttft=2s')}."
            )
        return cls(Axis.RATE if users is None else Axis.CONCURRENCY, load)


class Sizing(msgspec.Struct, frozen=True):
    """All is None if no point of the configuration answers the target."""

    load_per_replica: float | None = None
    replicas_needed: int | None = None
    gpus_needed: float | None = None
    cost_per_hour: float | None = None
    point: Hidden[Point | None] = None  # that showed it

    @property
    def dearness(self) -> float:
        return self.cost_per_hour or self.gpus_needed or math.inf


def size(target: TargetLoad, points: Sequence[Point]) -> Sizing:
    """`points` are a configuration's that met the SLO, and can be ranked."""
    if target.axis is Axis.CONCURRENCY:
        held = [(point.users, point) for point in points if point.users]
    else:
        # A closed loop's users wait for a slow server, and arrivals do not. So its rate is a last resort.
        open_loops = [point for point in points if point.has_arrivals]
        held = [(rate, point) for point in open_loops or points if (rate := _rate(point))]
    if not held:
        return Sizing()
    load, point = max(held, key=lambda each: each[0])
    replicas = max(math.ceil(round(target.load / load, 9)), 1)
    gpus, price = replicas * point.hardware.gpus, point.hardware.gpu_hour_price
    return Sizing(load, replicas, gpus, round(gpus * price, 9) if price else None, point)


def _rate(point: Point) -> float | None:
    return point.rate if point.rate and point.rate < math.inf else point.values[Rate.REQUESTS]
