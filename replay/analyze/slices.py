"""Figures for each stretch of a run, beside the load that was offered in it: equal slices, or a recipe's stages.

A stretch's counts, latencies and attainment are of the requests that came *due* in it, however late they were served.
Its rates are of what the server *delivered* in it. So under a spike the offered rate jumps, the delivered one stays at
the server's capacity, and the latencies show what each user of that moment was in for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from replay.analyze.charts import in_flight_between, output_between, sums_between
from replay.analyze.document import Inline
from replay.analyze.figures import FigureCalculator, Figures
from replay.analyze.metrics import Floats, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.errors import InputError, setting

_MOST_SLICES = 2000  # more than anyone reads, and each gets all the figures
_SLIVER = 0.25  # of a slice: one request that ends in the last 10 ms of a run is no rate of 100 a second
_AFTER = "after"  # the stages, where later turns may still come due


class Slice(msgspec.Struct, frozen=True):
    start_s: float
    end_s: float
    offered: int  # the requests that came due
    offered_rate: float
    retries: int  # of those requests
    figures: Inline[Figures]


@dataclass(frozen=True)
class TimedStage:
    """Of a recipe, on the clock of a run. The rates at its start and its end are the recipe's own."""

    start: float  # in ms
    end: float
    rates: tuple[float, float]


class _StoredStage(msgspec.Struct):
    seconds: float
    rate: float | tuple[float, float]


class _StoredRecipe(msgspec.Struct):
    stages: list[_StoredStage] = []
    n: int | None = None


def slices_of(runs: Sequence[Run], calculator: FigureCalculator, width_s: float) -> list[Slice]:
    """Equal slices from the start of the run. The last ends with the run, and takes in a sliver beyond it."""
    if not (isinstance(width_s, int | float) and 0 < width_s < math.inf):
        raise InputError(f"{setting('slice_s')} must be a time above 0, such as 10 seconds.")
    end = max(map(_end_of, runs))
    count = math.ceil(min(end / 1e3 / width_s, _MOST_SLICES + 1))
    if count > _MOST_SLICES:
        raise InputError(
            f"{setting('slice_s', width_s)} cuts a run of {end / 1e3:,.1f} s into over {_MOST_SLICES:,} slices. "
            "Choose a longer one."
        )
    if count > 1 and end / 1e3 / width_s < count - 1 + _SLIVER:
        count -= 1
    return _between(runs, calculator, np.append(np.arange(count) * width_s * 1e3, end)) if count else []


def by_stage(runs: Sequence[Run], calculator: FigureCalculator) -> dict[str, Slice]:
    """A slice for each stage of the recipe, by its number from 1."""
    if not (stages := stages_of(runs[0])):
        return {}
    edges, names = [0, *(stage.end for stage in stages)], [str(number) for number in range(1, len(stages) + 1)]
    if any((run.requests.due > edges[-1]).any() for run in runs):
        edges, names = [*edges, max(map(_end_of, runs))], [*names, _AFTER]
    return dict(zip(names, _between(runs, calculator, np.array(edges, float)), strict=True))


def stages_of(run: Run) -> list[TimedStage]:
    """The stages that it reached. There are none unless it kept to the trace's own times, at any speed."""
    load = run.metadata.settings.load
    if load.concurrency or load.loop or run.metadata.client.skipped_idle_ns:
        return []
    try:
        recipe = msgspec.convert(run.metadata.stored.get("recipe") or {}, _StoredRecipe)
    except msgspec.ValidationError:
        return []
    ms_a_second = 1e3 * run.arrival_rate / load.rate if load.rate else 1e3 / (load.speed or 1)
    if not 0 < ms_a_second < math.inf:
        return []
    reached = _end_of(run) if run.metadata.stopped or recipe.n else math.inf
    if run.ran_its_duration and load.duration_s:
        reached = load.duration_s * 1e3
    stages, start = [], 0.0
    for each in recipe.stages:
        end = min(start + each.seconds * ms_a_second, reached)
        if end > start:
            stages.append(TimedStage(start, end, each.rate if isinstance(each.rate, tuple) else (each.rate, each.rate)))
            start = end
    return stages


def _end_of(run: Run) -> float:
    return float(np.fmax.reduce(np.fmax(run.requests.end, run.requests.due), initial=0))


def _between(runs: Sequence[Run], calculator: FigureCalculator, edges: Floats) -> list[Slice]:
    """The figures of repeats are pooled."""
    requests = Requests.joined([run.requests for run in runs])
    order = np.argsort(requests.due, kind="stable")[: len(known(requests.due))]
    parts = np.split(order, np.searchsorted(requests.due[order], edges[1:-1]))
    made = np.sum([_delivered(run, calculator, edges) for run in runs], axis=0)
    slices = []
    for index, rows in enumerate(parts):
        start, end = edges[index : index + 2].tolist()
        due, duration_s = requests[rows], len(runs) * (end - start) / 1e3
        figures = calculator.with_made(calculator.figures(due, duration_s), made[:, index].tolist())
        offered = total(~due.lost)
        slices.append(Slice(start / 1e3, end / 1e3, offered, offered / duration_s, total(due.retries), figures))
    return slices


def _delivered(run: Run, calculator: FigureCalculator, edges: Floats) -> list[Floats]:
    """The sums that `with_made` takes. A request counts when it ends, and its prompt with its first token."""
    requests = run.requests
    ok, timed = requests[requests.ok], requests[requests.connected & (requests.end >= requests.sent)]
    return [
        np.histogram(ok.end, edges)[0].astype(float),
        np.histogram(requests.end[calculator.good(requests)], edges)[0].astype(float),
        sums_between(edges, np.fmin(ok.first, ok.end), ok.tokens_in),
        output_between(run, edges),
        in_flight_between(edges, timed.sent, timed.end),
    ]
