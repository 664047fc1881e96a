"""One configuration's runs in order of date, and where a figure stepped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay.analyze.compare.points import E2E, TPOT, TTFT
from replay.analyze.metrics import Floats, Metric, Rate
from replay.analyze.report import Report

FEWEST_DATED = 4
_LEAST_STEP = 0.05
_LEAST_NOISE = 0.01  # a few runs may agree by luck
_FALSE_ALARMS = 0.05  # over all the places and figures of a trend


class Shift(NamedTuple):
    metric: Metric
    at: int  # the first run after it
    before: float  # the median since the step before, and up to the next
    after: float

    @property
    def change(self) -> float:
        return self.after / self.before - 1


@dataclass(frozen=True)
class Trend:
    name: str
    runs: list[Report]
    series: dict[Metric, list[float]]
    steps: list[Shift]

    def date(self, index: int) -> str:
        return self.runs[index].findings.date or ""

    def as_json(self) -> dict[str, Any]:
        def run(index: int) -> dict[str, str]:
            return {"path": self.runs[index].path, "date": self.date(index)}

        return {
            "name": self.name,
            "runs": [
                run(index) | {metric.key: values[index] for metric, values in self.series.items()}
                for index in range(len(self.runs))
            ],
            "steps": [
                {"metric": step.metric.key, **run(step.at), "before": step.before, "after": step.after}
                | {"change": step.change}
                for step in self.steps
            ],
        }


def trend_of(name: str, runs: Sequence[Report], tokens: Rate) -> Trend | None:
    whole = (run for run in runs if run.figures.completed and not run.findings.broken_off)
    dated = [run for run in whole if run.findings.date]
    if len(dated) < FEWEST_DATED:
        return None
    dated.sort(key=lambda run: run.findings.metadata.started_unix_ns or 0)
    figures = {metric: [run.figures.value(metric) or 0 for run in dated] for metric in (TTFT, TPOT, E2E, tokens)}
    series = {metric: values for metric, values in figures.items() if min(values) > 0}
    steps = []
    for metric, values in series.items():
        places = step_places(np.log(values), _FALSE_ALARMS / len(series))
        levels = [float(np.median(part)) for part in np.split(values, places)]
        steps += [Shift(metric, at, *levels[index : index + 2]) for index, at in enumerate(places)]
    return Trend(name, dated, series, sorted(steps, key=lambda step: step.at))


def step_places(logs: Floats, false_alarms: float) -> list[int]:
    """Splits the series where its two parts differ most, if that is beyond its noise, and then each part likewise."""
    from scipy.special import stdtrit

    # The differences between neighbours show the noise, whatever the steps: their median is 0.954 deviations.
    noise = max(float(np.median(np.abs(np.diff(logs)))) / 0.954, _LEAST_NOISE)
    threshold = noise * stdtrit(len(logs) - 2, 1 - false_alarms / 2 / len(logs))
    # One odd run is no step, unless it is the latest.
    smooth = np.median([np.append(logs[2], logs[:-1]), logs, np.append(logs[1:], logs[-1])], axis=0)

    def split(start: int, end: int) -> list[int]:
        left = np.arange(1, end - start)
        right, sums = end - start - left, smooth[start:end].cumsum()
        gaps = np.abs(sums[:-1] / left - (sums[-1] - sums[:-1]) / right)
        scores = gaps / np.sqrt(1 / left + 1 / right)
        if not len(left) or scores.max() < threshold or gaps[scores.argmax()] < _LEAST_STEP:
            return []
        at = start + int(left[scores.argmax()])
        return [*split(start, at), at, *split(at, end)]

    return split(0, len(logs))
