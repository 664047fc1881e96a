"""A finished sweep, and its JSON."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from replay.analyze.capacity.goal import Goal
from replay.analyze.caveats import Caveat
from replay.analyze.report import Report


class Axis(StrEnum):
    """The setting that a sweep varies."""

    RATE = auto()
    CONCURRENCY = auto()


@dataclass(frozen=True)
class Step:
    """The run at one load."""

    load: float
    report: Report
    meets_slo: bool | None = None  # None without an SLO, or if the client lagged so that nothing is known


@dataclass(frozen=True)
class Sweep:
    axis: Axis
    steps: list[Step]  # in order of load
    goal: Goal | None
    attainment: float
    best: float | None  # the highest load that held
    conclusion: str
    warnings: list[Caveat]

    def as_json(self) -> dict[str, Any]:
        def level(step: Step) -> dict[str, Any]:
            judged = {"meets_slo": step.meets_slo} if self.goal else {}
            return {self.axis.value: step.load, **step.report.as_json(), **judged}

        return {
            "conclusion": self.conclusion,
            "slo": self.goal and str(self.goal.slo),
            "attainment": self.attainment,
            **({"max_rate": None, f"max_{self.axis}": self.best} if self.goal else {}),
            "warnings": [warning.as_json() for warning in self.warnings],
            "levels": list(map(level, self.steps)),
        }
