"""A finished sweep: the highest load that held, and the reasons to doubt it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from replay.analyze.capacity.level import Axis, Goal, Level, Step
from replay.analyze.checks import pooled
from replay.analyze.checks.outcomes import Partial, UnfinishedConversations
from replay.analyze.document import Hidden, Inline
from replay.analyze.drift import Drift
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Rate
from replay.analyze.report import Report
from replay.analyze.slo import Slo
from replay.analyze.spoils import comparable
from replay.analyze.standing import Standing

PROMISED = 1.1  # the ratio of a failing load to a passing one at which the limit counts as found
CLOSE = 1.05  # and the ratio at which more runs are not worth their time
_STEADY_LATENCIES = 3  # a run shorter than this many requests' time is mostly ramp-up


@dataclass(frozen=True)
class Bracket:
    best: Level | None  # the highest that held, or one close to it without a hiccup of the client
    failed: Level | None  # the lowest above it that the server did not hold
    unknown: list[Level]  # between the two, in order of load

    @classmethod
    def of(cls, levels: Sequence[Level]) -> Self:
        ordered = sorted(levels, key=lambda level: level.load)
        held = [level for level in ordered if level.held]
        clean = [level for level in held if not level.lagged and level.load * CLOSE >= held[-1].load]
        best = (clean or held)[-1] if held else None
        above = [level for level in ordered if not level.held and (not best or level.load > best.load)]
        failed = next((level for level in above if level.meets_slo is not None), None)
        unknown = [level for level in above if not failed or level.load < failed.load]
        return cls(best, failed, unknown)

    @property
    def is_tight(self) -> bool:
        if not (self.best and self.failed):
            return False
        are_neighbours = self.best.axis is Axis.CONCURRENCY and self.failed.load == self.best.load + 1
        return are_neighbours or self.failed.load <= self.best.load * PROMISED

    @property
    def held_back(self) -> bool:
        """At the best level, the server got less load than was asked for."""
        return self.best is not None and self.best.got < self.best.load

    def is_below(self, floor: float | None) -> bool:
        """Whether the limit is shown to be under that load, to the precision with which a search sets one."""
        return bool(floor and self.failed and self.failed.load <= self.failed.axis.rounded(floor))


class NotDrained(Finding, frozen=True):
    code = Code.NOT_DRAINED
    url: str
    held: float
    result: str


class ServerDied(Finding, frozen=True):
    """One that the study had launched."""

    code = Code.ERRORS
    exit_code: int | None  # None if its command went on, and only stopped listening
    result: str


class HeldBack(Finding, frozen=True):
    code = Code.SHORT_TRACE
    level: Level


class NeverSettled(Finding, frozen=True):
    code = Code.SHORT_TRACE
    level: Level


class NeverOverloaded(Finding, frozen=True):
    code = Code.SHORT_TRACE
    slo: Slo
    rate: float


class FewerRequestsThanUsers(Finding, frozen=True):
    code = Code.SHORT_TRACE
    requests: int


class TooFewUsers(Finding, frozen=True):
    """A search that does not loop had as many users as its trace keeps busy."""

    code = Code.SHORT_TRACE
    users: float


class ClientLimit(Finding, frozen=True):
    code = Code.CLIENT_LIMIT
    axis: Axis
    loads: list[float]


class ClientHiccup(Finding, frozen=True):
    code = Code.CLIENT_HICCUP
    axis: Axis
    load: float


class WideBracket(Finding, frozen=True):
    code = Code.WIDE_BRACKET
    axis: Axis
    held: float
    failed: float


class Unsteady(Finding, frozen=True):
    code = Code.UNSTEADY
    axis: Axis
    missed: list[float]
    held: float


class _Row(msgspec.Struct, frozen=True):
    """A level as a sweep's JSON has it."""

    load: Inline[dict[Axis, float]]
    got: Inline[dict[str, float | None]]  # `offered_rate`
    report: Inline[Report]
    verdict: Inline[dict[str, bool | list[Standing] | None]]


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    trace: str
    slo: Slo | None
    attainment: float
    limits: Inline[dict[str, float | None]]  # `max_rate` and `max_concurrency`
    levels: list[_Row]
    axis: Hidden[Axis]
    goal: Hidden[Goal | None]
    steps: Hidden[dict[float, Step]]  # in order of load
    best: Hidden[float | None]  # the highest load that met the goal or, without one, that of the highest throughput
    capacity: Hidden[float | None]  # what the server got at the highest that met the goal
    below_floor: Hidden[bool]  # the search stopped, since the limit is below what is of interest
    bracket: Hidden[Bracket]
    tokens: Hidden[Rate]
    findings: Hidden[list[Finding]]


def sweep_of(
    trace: str,
    axis: Axis,
    steps: dict[float, Step],
    goal: Goal | None,
    attainment: float,
    searched: bool = False,
    findings: Iterable[Finding] = (),
    floor: float | None = None,
) -> Sweep:
    """`findings` are the study's own."""
    steps = dict(sorted(steps.items()))
    reports = [step.report for step in steps.values()]
    levels = [step.level for step in steps.values() if step.level]
    bracket, tokens = Bracket.of(levels), main_rate(reports)
    own: list[Finding] = []
    looped, requests = reports[0].audit.metadata.settings.load.loop, reports[0].audit.requests
    capacity = bracket.best.got if bracket.best else None
    if goal is None:
        best = _highest_throughput(steps, tokens)
    else:
        best = bracket.best.load if bracket.best else None
        own += search_findings(axis, levels, goal, searched and not bracket.is_below(floor), looped)
    if axis is Axis.CONCURRENCY and max(steps) > requests and not looped:
        own.append(FewerRequestsThanUsers(requests))
    # These stay with their levels: a hopeless one is cut, one beyond the limit drifts, and no session time is shown.
    pooled_findings = pooled([report.audit for report in reports]).findings
    of_levels = [each for each in pooled_findings if not isinstance(each, Partial | Drift | UnfinishedConversations)]
    if best:
        of_best = steps[best].report.audit
        own += [msgspec.structs.replace(x, runs=(of_best.name,)) for x in of_best.findings if isinstance(x, Drift)]
    return Sweep(
        trace=trace,
        slo=goal.slo if goal else None,
        attainment=attainment,
        limits={"max_rate": None, f"max_{axis}": capacity} if goal else {},
        levels=[_row(axis, load, step, goal) for load, step in steps.items()],
        axis=axis,
        goal=goal,
        steps=steps,
        best=best,
        capacity=capacity,
        below_floor=bracket.is_below(floor),
        bracket=bracket,
        tokens=tokens,
        findings=[*own, *findings, *of_levels],
    )


def _row(axis: Axis, load: float, step: Step, goal: Goal | None) -> _Row:
    verdict: dict[str, bool | list[Standing] | None] = {"meets_slo": step.meets_slo} if goal else {}
    if goal and not goal.slo.is_plain:
        verdict["judged"] = step.standings
    return _Row({axis: load}, {"offered_rate": step.got} if axis is Axis.RATE else {}, step.report, verdict)


def main_rate(reports: Iterable[Report]) -> Rate:
    """The tokens by which such work is measured."""
    return Rate.INPUT if any(report.figures.main_rate is Rate.INPUT for report in reports) else Rate.OUTPUT


def _highest_throughput(steps: dict[float, Step], tokens: Rate) -> float | None:
    """The load with the highest throughput, of those that have a steady window and did the same work."""
    audits = [step.report.audit for step in steps.values()]
    doubts = comparable([(audit.findings, audit.work) for audit in audits], None)
    throughputs = {
        load: step.report.steady.figures.values[tokens]
        for (load, step), doubted in zip(steps.items(), doubts, strict=True)
        if step.report.steady and tokens not in doubted
    }
    known = {load: throughput for load, throughput in throughputs.items() if throughput}
    return max(known, key=known.__getitem__, default=None)


def search_findings(
    axis: Axis, levels: Sequence[Level], goal: Goal, searched: bool, looped: bool = False
) -> Iterator[Finding]:
    bracket = Bracket.of(levels)
    best, failed = bracket.best, bracket.failed
    if axis is Axis.RATE:
        yield from _short_for_a_rate(levels, bracket, goal, searched)
    elif searched and best and not (failed or bracket.unknown or looped):
        yield TooFewUsers(best.load)
    elif searched and (thin := [level for level in (best, failed) if level and not (level.steady or level.cut)]):
        yield NeverSettled(thin[0])
    if bracket.unknown and not bracket.is_tight:
        yield ClientLimit(axis, [level.load for level in bracket.unknown])
    elif searched and best and failed and not bracket.is_tight:
        yield WideBracket(axis, best.load, failed.load)
    if best and best.lagged:
        yield ClientHiccup(axis, best.load)
    if best and (lower := [level.load for level in levels if level.load < best.load and level.meets_slo is False]):
        yield Unsteady(axis, sorted(lower), best.load)


def _short_for_a_rate(levels: Sequence[Level], bracket: Bracket, goal: Goal, searched: bool) -> Iterator[Finding]:
    best = bracket.best
    if best and best.got * PROMISED < best.load:
        yield HeldBack(best)
    elif best and best.span_s < _STEADY_LATENCIES * best.latency_s:
        yield NeverSettled(best)
    elif searched and all(level.meets_slo for level in levels):
        yield NeverOverloaded(goal.slo, max(level.got for level in levels))
