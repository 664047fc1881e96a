"""What `replay tune` found."""

from enum import StrEnum, auto

import msgspec

from replay.analyze.capacity import Axis, Goal
from replay.analyze.compare import Comparison, Point
from replay.analyze.document import Hidden, Inline
from replay.analyze.findings import Finding
from replay.analyze.verify import Soundness, Verification

Values = dict[str, str | int | float | bool]


class TrialOutcome(StrEnum):
    MEASURED = auto()
    DROPPED = auto()  # it missed the SLO just above the leader's load, so its own limit was not looked for
    MISSED_SLO = auto()  # at every load
    NOT_STARTED = auto()
    FAILED = auto()  # it started, but a run on it could not be finished
    REJECTED = auto()  # its replies are corrupt, or it met the SLO with cut prompts or short replies


class Confirmation(StrEnum):
    """What fresh runs at the winner's load showed."""

    CONFIRMED = auto()
    TOO_CLOSE = auto()
    UNFINISHED = auto()  # a server failed in them
    UNOPPOSED = auto()  # no other configuration could be run


class Trial(msgspec.Struct, kw_only=True):
    values: Values
    outcome: TrialOutcome
    capacity: float | None = None  # the most users, or the highest rate, within the SLO
    below: float | None = None  # the lowest load at which it missed
    runs: int = 0
    verify: Soundness | None = None
    error: str | None = None
    log_end: str | None = None
    command: str
    folder: str
    name: Hidden[str]
    load: Hidden[float] = 0  # that was asked for when it got its `capacity`
    promise: Hidden[tuple[float, float]] = (0, 0)  # its capacity or a guess at that, and its throughput there
    verification: Hidden[Verification | None] = None


class Winner(msgspec.Struct, frozen=True):
    values: Values
    command: str
    capacity: float | None
    confirmation: Confirmation
    runner_up: Values | None
    fresh_runs_missed: int  # of those that were to confirm it: in how many it missed the SLO itself
    point: Inline[Point | None]


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    best: Winner | None
    trials: list[Trial]
    axis: Axis
    goal: Hidden[Goal]
    winner: Hidden[Trial | None]
    runner_up: Hidden[Trial | None]
    comparison: Hidden[Comparison | None]
    findings: Hidden[list[Finding]]  # the studies' own, such as a server that died
