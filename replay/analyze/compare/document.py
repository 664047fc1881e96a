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
    warnings: list[Caveat]
    notes: list[str]

    @property
    def points(self) -> list[Point]:
        return [point for points in self.configurations.values() for point in points]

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
        sentences += [trend_sentence(trend) for trend in self.trends if trend.steps or self.leads_with_trend]
        doubted = self.points if self.leads_with_trend else self.ranking[:2] or self.points
        if self.warnings and (any(point.warnings for point in doubted) or not any(p.warnings for p in self.points)):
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
        yield f"{best.name} does best {f'within {goal} ' if goal else ''}at {best.load_label}: {figure}."
    elif goal:
        yield f"Of those that meet {goal}, {best.name} {claim}: {figure}, at {best.load_label}."
    else:
        yield f"With no SLO to meet, {best.name} {claim}: {figure}, at {best.load_label}."
    if others:
        extra = _dearness(others[0]) / _dearness(best) - 1
        close = ", which is too close to be sure of" if extra < _CLOSE else ""
        more = f"costs {extra:.0%} more" if best.cost else f"needs {extra:.0%} more GPU time"
        yield f"{others[0].name} {more}{close}."


def trend_sentence(trend: Trend) -> str:
    if not trend.steps:
        return f"{trend.name} shows no step in {len(trend.runs)} runs, from {trend.date(0)} to {trend.date(-1)}."
    clauses = []
    for at in dict.fromkeys(step.at for step in trend.steps):
        moved = ", ".join(f"{step.metric.label} {step.change:+.0%}" for step in trend.steps if step.at == at)
        latest = ", its latest run" if at == len(trend.runs) - 1 else ""
        clauses.append(f"on {trend.date(at)} ({Path(trend.runs[at].path).name}{latest}): {moved}")
    return f"{trend.name} stepped {'; and '.join(clauses)}."
