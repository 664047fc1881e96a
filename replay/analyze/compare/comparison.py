"""Reads each configuration's results, and groups them into points by their load."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from replay.analyze.capacity import Goal, assess, main_rate, queue_warning, read_course, verdict
from replay.analyze.caveats import Caveat
from replay.analyze.compare.document import Comparison
from replay.analyze.compare.points import Hardware, Point, mark_frontier
from replay.analyze.compare.trend import FEWEST_DATED, Trend, trend_of
from replay.analyze.diff import Difference, work_differences
from replay.analyze.metrics import Rate
from replay.analyze.report import Report, run_report
from replay.analyze.runs import open_runs, shared_workload
from replay.analyze.slo import Slo
from replay.errors import InputError, setting
from replay.settings import Load
from replay.sides import for_each
from replay.trace.read import TraceFile

_MOST = 1e9  # GPUs, or money an hour
_DAY_NS = 86_400 * 10**9


def compare(
    paths: Sequence[tuple[str | None, Path]],
    *,
    gpus: Sequence[float] = (),
    gpu_hour_price: Sequence[float] = (),
    slo: str | None = None,
    attainment: float = 0.99,
) -> Comparison:
    """Each path is a result, a folder of repeats or a sweep. Those with one name are one configuration."""
    goal = None if slo is None else Goal(Slo.parse(slo), attainment)
    if not paths:
        raise InputError("There is nothing to compare. Name some results, or folders of them.")
    names = [name or _name_of(path, [other for _, other in paths]) for name, path in paths]
    hardware = _hardware(names, gpus, gpu_hour_price)
    files: dict[str, dict[Path, TraceFile]] = {name: {} for name in names}
    for name, (_, path) in zip(names, paths, strict=True):
        files[name] |= {file.path.resolve(): file for file in open_runs(path)}
    every = [file for own in files.values() for file in own.values()]
    hashes = {file.path: file.hashes() for file in every}
    _check_workload({path: each["requests_hash"] for path, each in hashes.items()})
    reports = {file.path: run_report(file, goal.slo if goal else None) for file in every}
    tokens = main_rate(reports.values())

    notes: list[str] = []
    configurations: dict[str, list[Point]] = {name: [] for name in files}
    for name, own in files.items():
        by_load: dict[tuple[float, ...], list[TraceFile]] = {}
        for file in own.values():
            by_load.setdefault(_order(reports[file.path].findings.metadata.settings.load), []).append(file)
        for _, repeats in sorted(by_load.items()):
            notes += shared_workload(repeats).notes
            runs = [reports[file.path] for file in repeats]
            configurations[name].append(Point(name, hardware[name], tokens, runs, _meets(runs, goal) if goal else None))
    points = [point for own in configurations.values() for point in own]
    mark_frontier(points)

    differences = [*_differences(points, len({each["schedule_hash"] for each in hashes.values()}) > 1)]
    return Comparison(configurations, goal, _trends(points, tokens), differences, bool(gpus), notes)


def _name_of(path: Path, paths: list[Path]) -> str:
    """As short as tells it from the others."""

    def short(each: Path) -> str:
        return Path(os.path.abspath(each)).name.removesuffix(".parquet")

    return str(path) if any(other != path and short(other) == short(path) for other in paths) else short(path)


def _hardware(names: list[str], gpus: Sequence[float], prices: Sequence[float]) -> dict[str, Hardware]:
    distinct = list(dict.fromkeys(names))

    def by_name(name: str, values: Sequence[float]) -> dict[str, float]:
        if not all(isinstance(value, int | float) and 1 / _MOST <= value <= _MOST for value in values):
            raise InputError(f"{setting(name)} must be a number above 0, and at most {_MOST:,.0f}.")
        owners = distinct if len(values) == len(distinct) else names
        given = set(zip(owners, for_each(name, values, len(owners), "paths"), strict=True)) if values else set()
        if len(given) > len(distinct):
            raise InputError(f"{setting(name)} differs between paths of one name. Give each a name of its own.")
        return dict(given)

    counts, price = by_name("gpus", gpus), by_name("gpu_hour_price", prices)
    return {name: Hardware(counts.get(name, 1), price.get(name)) for name in distinct}


def _check_workload(hashes: dict[Path, str]) -> None:
    (first, ours), *others = hashes.items()
    for path, theirs in others:
        if theirs != ours:
            raise InputError(
                f"{first} and {path} hold different requests (requests_hash {ours[:8]} and {theirs[:8]}), so their "
                "speeds and costs cannot be compared. Replay one trace on every configuration."
            )


def _order(load: Load) -> tuple[float, ...]:
    """Runs that differ only in how long they lasted are at one load."""
    return load.concurrency or 0, load.rate or 0, load.speed or 1, load.max_in_flight or 0


def _meets(runs: list[Report], goal: Goal) -> bool | None:
    """As a sweep judges it. Of repeats, each must."""

    def meets(run: Report) -> bool | None:
        if not run.figures.completed:
            return False
        course, rate = read_course(run, goal.slo), run.findings.metadata.settings.load.rate
        if (met := verdict(course, goal)) and rate and rate < math.inf:
            level = assess(rate, course, goal)
            run.findings.warnings.extend(queue_warning(level))
            return level.held
        return met

    verdicts = list(map(meets, runs))
    unknown = None in verdicts or any(run.slo_unjudged for run in runs)
    return False if False in verdicts else None if unknown else True


def _trends(points: list[Point], tokens: Rate) -> list[Trend]:
    """Of each point's repeats. Lone runs that are alike but for their days, as from `nightly/*`, are a series too."""
    runs = [point.runs[0] for point in points]
    times_ns = [run.findings.metadata.started_unix_ns or 0 for run in runs]
    kinds = {(_order(point.load), point.hardware, point.runs[0].findings.metadata.settings.model) for point in points}
    lone_and_alike = len(kinds) == 1 and all(len(point.runs) == 1 for point in points)
    if lone_and_alike and len({time_ns // _DAY_NS for time_ns in times_ns}) >= FEWEST_DATED:
        series = {runs[0].findings.metadata.settings.model or "The server": runs}
    else:
        loads = Counter(point.name for point in points)
        series = {point.name + f" at {point.load_label}" * (loads[point.name] > 1): point.runs for point in points}
    return [trend for name, own in series.items() if (trend := trend_of(name, own, tokens))]


def _differences(points: list[Point], schedules_differ: bool) -> Iterator[Caveat]:
    first, *others = {point.name: point for point in points}.values()
    for other in others:
        if found := work_differences(*(TraceFile(Path(each.runs[0].path)) for each in (first, other))):
            advice = "They were asked for different work. Unless you are testing that, use the same flags."
            yield Caveat(Difference.SETTINGS, f"{first.name} and {other.name} differ in {', '.join(found)}. {advice}")
    if schedules_differ:
        yield Caveat(Difference.SCHEDULE, "The traces have the same requests, but other arrival or think times.")
