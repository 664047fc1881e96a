"""One trace at several loads: those of a list, or those that a capacity search chooses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from replay.analyze.capacity import (
    Axis,
    Doubt,
    Goal,
    Level,
    Step,
    Sweep,
    assess,
    lenient,
    queue_warning,
    read_course,
    verdict,
)
from replay.analyze.caveats import Caveat, Code
from replay.analyze.measures import measure_records
from replay.analyze.report import pooled
from replay.analyze.slo import Slo
from replay.errors import InputError
from replay.run import Progress
from replay.settings import Load
from replay.study import findings
from replay.study.runner import Study
from replay.study.search import Bracket, next_rate
from replay.trace.outcome import Stop, StopReason

_MOST_LEVELS = 1000


@dataclass(frozen=True)
class Ladder:
    """The levels to run. With neither list, they are searched for."""

    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    slo: str | None = None
    attainment: float = 0.99
    common: Load = field(default_factory=Load)  # what every level shares: its duration, and whether it loops

    def __post_init__(self) -> None:
        if self.concurrencies and self.rates:
            raise InputError("--concurrency and --rate are two kinds of sweep. Give one of them.")
        if not self.goal and self.is_search:
            raise InputError("Say what to sweep: --concurrency 1,2,4, --rate 1,2,4, or --slo ttft=500ms to search.")
        for flag, values in ("--concurrency", self.concurrencies), ("--rate", self.rates):
            if len(values) > _MOST_LEVELS:
                raise InputError(f"{flag} lists {len(values):,} levels. The most is {_MOST_LEVELS:,}.")
            if not all(0 < value < math.inf for value in values) or len(set(values)) < len(values):
                raise InputError(f"{flag} needs finite numbers above 0, each only once. Write it like {flag} 1,2,4.")
            for value in values:
                self.load_at(value)  # which refuses what is out of range

    def load_at(self, value: float) -> Load:
        if self.concurrencies:
            return replace(self.common, concurrency=int(value))
        return replace(self.common, rate=value)

    def requests_at(self, rate: float, rows: int) -> int:
        """About how many a level sends."""
        return math.ceil(min(math.inf if self.common.loop else rows, rate * (self.common.duration_s or math.inf)))

    @property
    def is_search(self) -> bool:
        return not (self.concurrencies or self.rates)

    @property
    def task(self) -> str:
        """A list's runs serve any other list, but a search cuts its runs short by its own goal."""
        return f"search for {self.goal}" if self.is_search else "sweep"

    @property
    def goal(self) -> Goal | None:
        return None if self.slo is None else Goal(Slo.parse(self.slo), self.attainment)


def sweep(study: Study, ladder: Ladder) -> Sweep:
    goal, axis = ladder.goal, Axis.CONCURRENCY if ladder.concurrencies else Axis.RATE
    if ladder.is_search and study.requests < 2 and not ladder.common.loop:
        raise InputError("A trace of one request has no rate to search for. Use a trace of a few hundred.")
    steps: list[Step] = []
    levels: list[Level] = []
    for value in ladder.concurrencies or ladder.rates or _search(levels, max(study.requests, 2)):
        cutoff = _cutoff(goal, ladder.requests_at(value, study.requests)) if goal and ladder.is_search else None
        report = study.result(study.folder.path / f"{axis}-{value:.15g}.parquet", 0, ladder.load_at(value), cutoff)
        if not goal:
            steps.append(Step(value, report))
            continue
        if report.slo_unjudged:
            raise InputError(f"No reply of {report.path} has a TPOT, so --slo cannot be judged. Limit e2e instead.")
        course = read_course(report, goal.slo)
        steps.append(Step(value, report, verdict(course, goal)))
        if axis is Axis.RATE:
            levels.append(assess(value, course, goal))
            report.findings.warnings.extend(queue_warning(levels[-1]))
        study.notify(f"At {axis} {value:g}: {_outcome(steps[-1])}.")
    steps.sort(key=lambda step: step.load)

    warnings: list[Caveat] = []
    if not goal:
        best, conclusion = None, findings.throughput_conclusion(steps, axis)
    elif axis is Axis.RATE:
        held = Bracket.of(levels).best
        best, conclusion = held.rate if held else None, findings.rate_conclusion(levels, goal)
        warnings += findings.rate_warnings(levels, goal, ladder.is_search)
    else:
        best = max((step.load for step in steps if step.meets_slo), default=None)
        conclusion = findings.concurrency_conclusion(best, steps, goal)
    if max(ladder.concurrencies, default=0) > study.requests and not ladder.common.loop:
        message = f"The trace has only {study.requests:,} requests, so no level had more in flight. Try --loop."
        warnings.append(Caveat(Doubt.SHORT_TRACE, message))
    # That a hopeless level was cut is no fault of the sweep, and stays with that level.
    of_all = pooled([step.report.findings for step in steps])
    of_levels = [each for each in of_all.warnings if each.code is not Code.PARTIAL]
    warnings += study.warnings + of_levels
    return Sweep(str(study.trace), axis, steps, goal, ladder.attainment, best, conclusion, warnings)


def _search(levels: list[Level], requests: int) -> Iterator[float]:
    """The caller adds each level before it asks for the next rate."""
    while rate := next_rate(levels, requests):
        yield rate


def _cutoff(goal: Goal, requests: int) -> Callable[[Progress], Stop | None]:
    """Watches one run. Misses that the client's own lateness could explain do not count."""
    misses, worst_lag_ms = 0, 0.0

    def watch(progress: Progress) -> Stop | None:
        nonlocal misses, worst_lag_ms
        if records := progress.records():
            new = measure_records(records)
            worst_lag_ms = new.lag.max(where=new.lag > 0, initial=worst_lag_ms)
            misses += int(((new.ok | new.failed) & ~new.meets(lenient(goal.slo, worst_lag_ms))).sum())
        # If all have failed, that is no matter of latency, and the run's own check will name the cause.
        if misses < goal.misses_hopeless(requests) or progress.finished in (progress.total, progress.failed):
            return None
        return Stop(StopReason.HOPELESS, f"{misses:,} requests had already missed the SLO")

    return watch


def _outcome(step: Step) -> str:
    if step.meets_slo is None:
        return "the client lagged, so nothing is known"
    if step.meets_slo:
        return f"met the SLO{', but the queue grew' if step.report.findings.has(Doubt.QUEUE_GREW) else ''}"
    return f"missed the SLO{', and was cut short' if step.report.findings.broken_off else ''}"
