"""One configuration's runs in order of date, and where a figure stepped."""

from collections.abc import Sequence

import msgspec
import numpy as np

from replay.analyze.compare.points import E2E, TPOT, TTFT
from replay.analyze.document import Hidden, Inline
from replay.analyze.metrics import Floats, Metric, Rate
from replay.analyze.report import Report
from replay.analyze.spoils import comparable

FEWEST_DATED = 4  # runs: a step needs some before it to show the noise
_LEAST_STEP = 0.05  # a smaller one may be real, but is not worth a line in a report
_LEAST_NOISE = 0.01  # a few runs may agree by luck
_FALSE_ALARMS = 0.05  # over all the places and figures of a trend


class DatedRun(msgspec.Struct, frozen=True):
    path: str
    date: str
    values: Inline[dict[Metric, float]]
    started_ms: Hidden[int]


class Shift(msgspec.Struct, frozen=True):
    metric: Metric
    path: str  # of the first run after it
    date: str
    before: float  # the median since the step before, and up to the next
    after: float
    change: float


class Trend(msgspec.Struct, frozen=True):
    name: str
    runs: list[DatedRun]
    steps: list[Shift]

    @property
    def latest_paths(self) -> list[str]:
        """Of the runs since the last step."""
        paths = [run.path for run in self.runs]
        return paths[paths.index(self.steps[-1].path) :] if self.steps else paths


def trend_of(name: str, reports: Sequence[Report], tokens: Rate) -> Trend | None:
    dated = [each for each in reports if each.figures.completed and not each.audit.broken_off and each.audit.started]
    if len(dated) < FEWEST_DATED:
        return None
    dated.sort(key=lambda each: each.audit.metadata.started_unix_ns or 0)
    all_steady = all(each.steady for each in dated)  # or else the series would mix two meanings
    figures = {
        metric: [(each.steady_value(metric) if all_steady else each.figures.values[metric]) or 0 for each in dated]
        for metric in (TTFT, TPOT, E2E, tokens)
    }
    series = {metric: values for metric, values in figures.items() if min(values) > 0}
    runs = [
        DatedRun(
            each.path,
            f"{each.audit.started:%Y-%m-%d %H:%M} UTC",
            {metric: values[at] for metric, values in series.items()},
            (each.audit.metadata.started_unix_ns or 0) // 10**6,
        )
        for at, each in enumerate(dated)
    ]
    doubts = comparable([(each.audit.findings, each.audit.work) for each in dated], slo=None)
    steps = []
    for metric, values in series.items():
        # A run that did other work, or shared its server, shows no change of the server.
        sound = np.flatnonzero([metric.quantity not in doubted for doubted in doubts])
        if len(sound) < FEWEST_DATED:
            continue
        kept = np.take(values, sound)
        places = step_places(np.log(kept), _FALSE_ALARMS / len(series))
        levels = [float(np.median(part)) for part in np.split(kept, places)]
        for at, before, after in zip(sound[places].tolist(), levels, levels[1:], strict=False):
            steps.append((at, Shift(metric, runs[at].path, runs[at].date, before, after, after / before - 1)))
    return Trend(name, runs, [step for _, step in sorted(steps, key=lambda each: each[0])])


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
