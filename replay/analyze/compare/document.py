"""A finished comparison, what it says in words, and its JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.analyze.capacity import Goal
from replay.analyze.caveats import Caveat
from replay.analyze.compare.points import TTFT, Point, price
from replay.analyze.compare.trend import Trend
from replay.analyze.metrics import Latency, Rate

_CLOSE = 0.05  # two runs of one configuration may differ by as much


@dataclass(frozen=True)
class Comparison:
    configurations: dict[str, list[Point]]  # each in order of load
    goal: Goal | None
    trends: list[Trend]
    differences: list[Caveat]  # between the configurations' work
    gpus_known: bool
    workload_notes: list[str]

    @property
    def points(self) -> list[Point]:
        return [point for points in self.configurations.values() for point in points]

    @property
    def warnings(self) -> list[Caveat]:
        return self.differences + [
            Caveat(each.code, f"{point.name} at {point.load_label}: {each.message}")
            for point in self.points
            for each in point.warnings
        ]

    @property
    def notes(self) -> list[str]:
        return [*self.workload_notes, *([] if self.leads_with_trend else _notes(self))]

    @property
    def unit(self) -> str:
        return "output tokens" if self.points[0].tokens is Rate.OUTPUT else "input tokens"

    @property
    def first_latency(self) -> Latency:
        """What a user waits for first."""
        return Latency.TTFT if any(point.value(TTFT) is not None for point in self.points) else Latency.E2E

    @property
    def ranking(self) -> list[Point]:
        """The cheapest point within the SLO of each configuration that has one, the cheapest first."""
        fit = (point for point in self.points if point.is_candidate and (point.meets_slo or not self.goal))
        best: dict[str, Point] = {}
        for point in sorted(fit, key=_dearness):
            best.setdefault(point.name, point)
        return list(best.values())

    @property
    def leads_with_trend(self) -> bool:
        """All its runs are one series, and no question of cost or of an SLO was asked."""
        runs = sum(len(point.runs) for point in self.points)
        is_one_series = len(self.trends) == 1 and len(self.trends[0].runs) == runs
        return is_one_series and not self.goal and self.points[0].cost is None

    @property
    def conclusion(self) -> str:
        sentences = [] if self.leads_with_trend else [*_choice(self)]
        sentences += [_trend_sentence(trend) for trend in self.trends if trend.steps or self.leads_with_trend]
        deciding = self.points if self.leads_with_trend else self.ranking[:2] or self.points
        if self.differences or any(point.warnings for point in deciding):
            sentences.append("Read the warnings before you trust this.")
        return " ".join(sentences)

    def as_json(self) -> dict[str, Any]:
        best = next(iter(self.ranking), None)
        return {
            "conclusion": self.conclusion,
            "best": best and {"name": best.name, **best.as_json()},
            "slo": self.goal and str(self.goal.slo),
            "attainment": self.goal and self.goal.attainment,
            "tokens": self.unit.split()[0],
            "configurations": [
                {"name": name, **vars(points[0].hardware), "points": [point.as_json() for point in points]}
                for name, points in self.configurations.items()
            ],
            "trends": [trend.as_json() for trend in self.trends],
            "warnings": [warning.as_json() for warning in self.warnings],
            "notes": self.notes,
        }


def _dearness(point: Point) -> float:
    return point.cost or 1 / point.per_gpu


def _choice(comparison: Comparison) -> Iterator[str]:
    goal, ranking, unit = comparison.goal, comparison.ranking, comparison.unit
    if not ranking:
        yield f"No configuration is known to meet {goal}, at any load that was run." if goal else "No run is whole."
        return
    best, *others = ranking
    figure = f"{best.per_gpu:,.0f} {unit}/s per GPU"
    if best.cost:
        figure = f"{price(best.cost)} per million {unit}"
    claim = "is the cheapest" if best.cost else "does the most with a GPU"
    if len(comparison.configurations) == 1:
        claim = "does best"
    yield f"{best.name} {claim}{' within the SLO' if goal else ''}: {figure}, at {best.load_label}."
    if others:
        extra = _dearness(others[0]) / _dearness(best) - 1
        close = ", which is too close to be sure of" if extra < _CLOSE else ""
        more = f"costs {extra:.0%} more" if best.cost else f"needs {extra:.0%} more GPU time"
        yield f"{others[0].name} {more}{close}."


def _notes(comparison: Comparison) -> Iterator[str]:
    if not comparison.gpus_known:
        yield "Each configuration counts as one GPU; --gpus gives the true numbers."
    if names := [name for name, own in comparison.configurations.items() if own[0].runs[0].slo_unjudged]:
        yield f"No reply of {', '.join(names)} has a TPOT, so the limit on it cannot be judged. Limit e2e instead."
    if not comparison.goal:
        yield "With no --slo, the heaviest load usually wins, however slow it is for each user."
    elif names := [point.name for point in comparison.ranking if point is comparison.configurations[point.name][-1]]:
        yield f"{', '.join(names)} met the SLO at the highest load that was run, and may be cheaper at a higher one."


def _trend_sentence(trend: Trend) -> str:
    if not trend.steps:
        return f"{trend.name} shows no step in {len(trend.runs)} runs, from {trend.date(0)} to {trend.date(-1)}."
    clauses = []
    for at in dict.fromkeys(step.at for step in trend.steps):
        moved = ", ".join(f"{step.metric.label} {step.change:+.0%}" for step in trend.steps if step.at == at)
        latest = ", its latest run" if at == len(trend.runs) - 1 else ""
        clauses.append(f"on {trend.date(at)} ({Path(trend.runs[at].path).name}{latest}): {moved}")
    return f"{trend.name} stepped {'; and '.join(clauses)}."
