"""Reads each configuration's results one at a time, and groups them into points by their load."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from replay.analyze.capacity import Axis, Goal, Step, judge_level, main_rate
from replay.analyze.compare.points import E2E, TTFT, Hardware, Point, load_label, mark_frontier
from replay.analyze.compare.sizing import Sizing, TargetLoad, size
from replay.analyze.compare.trend import FEWEST_DATED, Trend, trend_of
from replay.analyze.diff import DRIFT, DifferentSchedule, DifferentSettings
from replay.analyze.document import Hidden, IfAny, Inline
from replay.analyze.drift import Drift
from replay.analyze.findings import Finding
from replay.analyze.metrics import Latency, Rate
from replay.analyze.report import NoTpot
from replay.analyze.run import Run
from replay.analyze.runs import result_paths
from replay.analyze.slo import Slo
from replay.analyze.spoils import comparable, spoils_slo
from replay.analyze.steady import ThinWindow
from replay.errors import InputError, setting
from replay.settings import for_each

_MOST = 1e9  # GPUs, or money an hour: far above real use, and small enough for every product to stay finite
_DAY_NS = 86_400 * 10**9


class NotRepeats(Finding, frozen=True):
    """The results in a folder are of several configurations, and are listed as such."""

    folder: str
    configurations: int
    by_figures: bool  # nothing but their figures tells them apart


class Configuration(msgspec.Struct, frozen=True):
    name: str
    hardware: Inline[Hardware]
    points: list[Point]  # in order of load
    sizing: Inline[Sizing | None] = None  # with a target


class Best(msgspec.Struct, frozen=True):
    name: str
    point: Inline[Point]
    sizing: Inline[Sizing | None]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    best: Best | None
    slo: Slo | None
    attainment: float | None
    target_users: IfAny[float | None]
    target_rate: IfAny[float | None]
    tokens: str  # `output` or `input`
    configurations: list[Configuration]
    trends: list[Trend]
    goal: Hidden[Goal | None]
    target: Hidden[TargetLoad | None]
    sizings: Hidden[dict[str, Sizing]]  # of the configurations in the ranking
    ranking: Hidden[list[Point]]  # the cheapest point within the SLO of each configuration that has one, in order
    differences: Hidden[list[Finding]]  # between the configurations, and within their folders
    gpus_known: Hidden[bool]

    @property
    def points(self) -> list[Point]:
        return [point for each in self.configurations for point in each.points]

    @property
    def findings(self) -> list[Finding]:
        """Its own, and each point's warnings."""
        return self.differences + [
            msgspec.structs.replace(finding, owner=f"{point.name} at {point.load}")
            for point in self.points
            for finding in point.audit.findings
            if finding.is_warning
            or isinstance(finding, ThinWindow | NoTpot)
            or (isinstance(finding, Drift) and point.meets_slo is not False)
        ]

    @property
    def first_latency(self) -> Latency:
        """What a user waits for first."""
        return Latency.TTFT if any(point.values[TTFT] is not None for point in self.points) else Latency.E2E

    @property
    def split_a_folder(self) -> bool:
        return any(isinstance(each, NotRepeats) for each in self.differences)

    @property
    def leads_with_trend(self) -> bool:
        """All its runs are one series, and no question of cost or of an SLO was asked."""
        if len(self.trends) != 1 or self.goal or self.split_a_folder:
            return False
        in_series = {run.path for run in self.trends[0].runs}
        is_one_series = all(path in in_series for point in self.points for path in point.runs)
        return is_one_series and self.points[0].hardware.gpu_hour_price is None


@dataclass(frozen=True)
class _Result:
    """What is kept of a run, so that thousands can be compared."""

    step: Step
    path: Path
    hashes: dict[str, str]

    @property
    def load(self) -> tuple[float, ...]:
        """Runs that differ only in how long they lasted are at one load."""
        load = self.step.report.audit.metadata.settings.load
        return load.concurrency or 0, load.rate or 0, load.speed or 1, load.max_in_flight or 0

    @property
    def server(self) -> tuple[str | None, ...]:
        settings = self.step.report.audit.metadata.settings
        return settings.model, settings.endpoint, *settings.urls, *map("=".join, sorted(settings.labels.items()))

    @property
    def day(self) -> int:
        return (self.step.report.audit.metadata.started_unix_ns or 0) // _DAY_NS


def compare(
    paths: Sequence[tuple[str | None, Path]],
    *,
    gpus: Sequence[float] = (),
    gpu_hour_price: Sequence[float] = (),
    slo: str | None = None,
    attainment: float = 0.99,
    target_users: int | None = None,
    target_rate: float | None = None,
) -> Comparison:
    """Each path is a result, a folder of repeats or a sweep. Those with one name are one configuration."""
    goal = None if slo is None else Goal(Slo.parse(slo), attainment)
    target = TargetLoad.of(target_users, target_rate, goal is not None)
    if not paths:
        raise InputError("There is nothing to compare. Name some results, or folders of them.")
    names = [name or _name_of(path, [other for _, other in paths]) for name, path in paths]
    hardware = _hardware(names, gpus, gpu_hour_price)
    read = [[_read(each, goal) for each in result_paths(path)] for _, path in paths]
    every = [result for results in read for result in results]
    _check_workload(every)
    tokens = main_rate(result.step.report for result in every)

    differences: list[Finding] = []
    given: dict[str, dict[Path, _Result]] = {name: {} for name in names}
    found: dict[str, dict[Path, _Result]] = {}
    for name, (_, path), results in zip(names, paths, read, strict=True):
        given[name] |= {each.path.resolve(): each for each in results}
        parts = _configurations_in(results)
        if len(parts) > 1:
            differences.append(NotRepeats(str(path), len(parts), len({each.server for each in results}) == 1))
        for part in parts:
            own_name = name if len(parts) == 1 else f"{name}/{part[0].path.stem}"
            hardware[own_name] = hardware[name]
            found.setdefault(own_name, {}).update({each.path.resolve(): each for each in part})

    trends = _trends({name: list(own.values()) for name, own in given.items()}, hardware, tokens)
    configurations = [
        Configuration(name, hardware[name], [*_points(name, hardware[name], tokens, own.values(), trends)])
        for name, own in found.items()
    ]
    points = [point for each in configurations for point in each.points]
    doubts = comparable([(point.audit.findings, point.audit.work) for point in points], goal.slo if goal else None)
    for point, doubted in zip(points, doubts, strict=True):
        point.spoiled = {metric: doubted[metric.quantity] for metric in point.values if metric.quantity in doubted}
        point.slo_spoiled = goal is not None and spoils_slo(doubted, goal.slo)
    mark_frontier(points)

    eligible = [x for x in points if x.is_candidate and (goal is None or (x.meets_slo and not x.slo_spoiled))]
    best: dict[str, Point] = {}
    for point in sorted(eligible, key=lambda point: point.dearness):
        best.setdefault(point.name, point)
    ranking = list(best.values())
    sizings: dict[str, Sizing] = {}
    if target:
        configurations = _sized(configurations, target, eligible)
        sizings = {each.name: each.sizing for each in configurations if each.sizing}
        ranking = [sizing.point for sizing in sizings.values() if sizing.point]
        ranking.sort(key=lambda point: (sizings[point.name].dearness, point.dearness))
    return Comparison(
        best=Best(ranking[0].name, ranking[0], sizings.get(ranking[0].name)) if ranking else None,
        slo=goal.slo if goal else None,
        attainment=goal.attainment if goal else None,
        target_users=target_users,
        target_rate=target_rate,
        tokens="input" if tokens is Rate.INPUT else "output",
        configurations=configurations,
        trends=trends,
        goal=goal,
        target=target,
        sizings={point.name: sizings[point.name] for point in ranking if target},
        ranking=ranking,
        differences=[*_differences(configurations, every), *differences],
        gpus_known=bool(gpus),
    )


def _sized(configurations: list[Configuration], target: TargetLoad, eligible: list[Point]) -> list[Configuration]:
    has_users = any(point.concurrency for each in configurations for point in each.points)
    if target.axis is Axis.CONCURRENCY and not has_users:
        raise InputError(
            f"{setting('target_users')} needs runs with a number of users, and these were all sent on a schedule. "
            f"Give {setting('target_rate')}, or sweep with --concurrency auto."
        )
    return [
        msgspec.structs.replace(each, sizing=size(target, [point for point in eligible if point.name == each.name]))
        for each in configurations
    ]


def _read(path: Path, goal: Goal | None) -> _Result:
    run = Run.read(path)
    return _Result(judge_level(run, goal), path, run.hashes)


def _name_of(path: Path, paths: list[Path]) -> str:
    """The shortest name that tells the path from the others."""

    def short(each: Path) -> str:
        return Path(os.path.abspath(each)).name.removesuffix(".parquet")

    return str(path) if any(other != path and short(other) == short(path) for other in paths) else short(path)


def _hardware(names: list[str], gpus: Sequence[float], prices: Sequence[float]) -> dict[str, Hardware]:
    distinct = list(dict.fromkeys(names))

    def by_name(name: str, values: Sequence[float]) -> dict[str, float]:
        if not all(isinstance(value, int | float) and 1 / _MOST <= value <= _MOST for value in values):
            raise InputError(f"{setting(name)} must be a number above 0, and at most {_MOST:,.0f}.")
        owners = distinct if len(values) == len(distinct) else names
        if not values:
            return {}
        given = set(zip(owners, for_each(name, values, len(owners), "paths"), strict=True))
        if len(given) > len(distinct):
            raise InputError(f"{setting(name)} differs between paths of one name. Give each a name of its own.")
        return dict(given)

    counts, price = by_name("gpus", gpus), by_name("gpu_hour_price", prices)
    return {name: Hardware(counts.get(name, 1), price.get(name)) for name in distinct}


def _check_workload(results: list[_Result]) -> None:
    first, ours = results[0], results[0].hashes["requests_hash"]
    for other in results:
        if (theirs := other.hashes["requests_hash"]) != ours:
            raise InputError(
                f"{first.path} and {other.path} hold different requests (requests_hash {ours[:8]} and {theirs[:8]}), "
                "so their speeds and costs cannot be compared. Replay one trace on every configuration."
            )


def _grouped(results: Iterable[_Result], key: Callable[[_Result], Hashable]) -> list[list[_Result]]:
    groups: dict[Hashable, list[_Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return list(groups.values())


def _is_over_days(results: list[_Result]) -> bool:
    return len({result.day for result in results}) >= FEWEST_DATED


def _configurations_in(results: list[_Result]) -> list[list[_Result]]:
    """A folder is one configuration, unless its runs had other servers, or are too far apart to be repeats.

    A server is often started again at the same URL with other flags, which only the figures show.
    """
    if _is_over_days(results):
        return [results]
    parts = []
    for of_server in _grouped(results, lambda each: each.server):
        if all(map(_are_repeats, _grouped(of_server, lambda each: each.load))):
            parts.append(of_server)
        else:
            parts += [[result] for result in of_server]
    return parts


def _are_repeats(results: list[_Result]) -> bool:
    figures = [result.step.report.figures for result in results]
    for metric in (E2E, figures[0].main_rate):
        values = [value for each in figures if (value := each.values[metric])]
        if values and max(values) > DRIFT * min(values):
            return False
    return True


def _points(
    name: str, hardware: Hardware, tokens: Rate, results: Iterable[_Result], trends: list[Trend]
) -> Iterator[Point]:
    """A server that has changed over the days is what its runs have shown since."""
    latest = {path for trend in trends for path in trend.latest_paths}
    outdated = {run.path for trend in trends for run in trend.runs} - latest
    for repeats in sorted(_grouped(results, lambda each: each.load), key=lambda group: group[0].load):
        steps = [each.step for each in repeats]
        current = [step for step in steps if step.report.path not in outdated] if _is_over_days(repeats) else steps
        yield Point.of(name, hardware, tokens, current or steps)


def _trends(given: dict[str, list[_Result]], hardware: dict[str, Hardware], tokens: Rate) -> list[Trend]:
    """Of each name's runs at each load. Lone runs that differ only in their days, as `nightly/*` do, are one too."""
    every = [result for results in given.values() for result in results]
    kinds = {(each.load, hardware[name], each.step.report.model_id) for name, own in given.items() for each in own}
    series: list[tuple[str, list[_Result]]]
    if len(kinds) == 1 and len(every) == len(given) and _is_over_days(every):
        series = [(every[0].step.report.model_id or "The server", every)]
    else:
        series = [(name, group) for name, own in given.items() for group in _grouped(own, lambda each: each.load)]
    loads = Counter(name for name, _ in series)
    trends = []
    for name, results in series:
        reports = [result.step.report for result in results]
        label = name if loads[name] == 1 else f"{name} at {load_label(reports[0].audit.metadata.settings.load)}"
        if len({report.model_id for report in reports}) == 1 or _is_over_days(results):
            trends.append(trend_of(label, reports, tokens))
    return [trend for trend in trends if trend]


def _differences(configurations: list[Configuration], results: list[_Result]) -> Iterator[Finding]:
    first, *others = configurations
    for other in others:
        if found := first.points[-1].audit.work_differences(other.points[-1].audit):
            yield DifferentSettings((first.name, other.name), found)
    for result in results:
        if result.hashes["schedule_hash"] != results[0].hashes["schedule_hash"]:
            yield DifferentSchedule((str(results[0].path), str(result.path)), arrivals=True, settings=[])
            return
