"""A finished sweep, and its JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from replay.analyze.capacity.goal import Goal
from replay.analyze.capacity.level import Level
from replay.analyze.caveats import Caveat
from replay.analyze.metrics import Rate
from replay.analyze.report import Report


class Axis(StrEnum):
    """The setting that a sweep varies."""

    RATE = auto()
    CONCURRENCY = auto()


class Doubt(StrEnum):
    """The codes of a study's own warnings."""

    NO_FRESH_CACHE = auto()
    NOT_DRAINED = auto()
    QUEUE_GREW = auto()
    SHORT_TRACE = auto()
    CLIENT_LIMIT = auto()
    CLIENT_HICCUP = auto()
    WIDE_BRACKET = auto()
    UNSTEADY = auto()


@dataclass(frozen=True)
class Step:
    """The run at one load."""

    load: float
    report: Report
    meets_slo: bool | None = None  # None without an SLO, or if the client lagged so that nothing is known


@dataclass(frozen=True)
class Sweep:
    trace: str
    axis: Axis
    steps: list[Step]  # in order of load
    goal: Goal | None
    attainment: float
    best: float | None  # the highest load that held
    conclusion: str
    warnings: list[Caveat]

    @property
    def tokens(self) -> Rate:
        return main_rate(step.report for step in self.steps)

    def as_json(self) -> dict[str, Any]:
        def level(step: Step) -> dict[str, Any]:
            judged = {"meets_slo": step.meets_slo} if self.goal else {}
            return {self.axis.value: step.load, **step.report.as_json(), **judged}

        return {
            "conclusion": self.conclusion,
            "trace": self.trace,
            "slo": self.goal and str(self.goal.slo),
            "attainment": self.attainment,
            **({"max_rate": None, f"max_{self.axis}": self.best} if self.goal else {}),
            "warnings": [warning.as_json() for warning in self.warnings],
            "levels": list(map(level, self.steps)),
        }


def queue_warning(level: Level) -> Iterator[Caveat]:
    if level.meets_slo and level.queue_grew:
        message = (
            f"The SLO was met only because the trace ended: the server got through about {level.pace:.3g} of the "
            f"{level.rate:g} requests/s, and its queue kept growing. A longer trace would miss the SLO, so this rate "
            "does not count as held."
        )
        yield Caveat(Doubt.QUEUE_GREW, message)


def main_rate(reports: Iterable[Report]) -> Rate:
    """The tokens by which such work is measured."""
    return Rate.INPUT if any(report.figures.main_rate is Rate.INPUT for report in reports) else Rate.OUTPUT
