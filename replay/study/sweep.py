"""One trace at several loads: those of a list, or those that a capacity search chooses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replay.analyze.caveats import Caveat
from replay.analyze.report import pooled, report_on
from replay.analyze.slo import Slo
from replay.errors import InputError
from replay.settings import Load
from replay.study import findings
from replay.study.goal import Goal
from replay.study.level import Level, assess, has_lagged, read_course, verdict
from replay.study.runner import Study, Summary
from replay.study.search import Bracket, next_rate


@dataclass(frozen=True)
class Ladder:
    """The levels to run. With neither list, they are searched for."""

    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    slo: str | None = None
    attainment: float = 0.99

    def __post_init__(self) -> None:
        if self.concurrencies and self.rates:
            raise InputError("--concurrency and --rate are two kinds of sweep. Give one of them.")
        if not self.goal and self.is_search:
            raise InputError("Say what to sweep: --concurrency 1,2,4, --rate 1,2,4, or --slo ttft=500ms to search.")
        if not 0 < self.attainment <= 1:
            raise InputError("--attainment must be above 0 and at most 100%. Write it like --attainment 99%.")
        for flag, values in ("--concurrency", self.concurrencies), ("--rate", self.rates):
            if not all(0 < value < math.inf for value in values) or len(set(values)) < len(values):
                raise InputError(f"{flag} needs finite numbers above 0, each only once. Write it like {flag} 1,2,4.")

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


def sweep(study: Study, ladder: Ladder) -> dict[str, Any]:
    """Makes the runs. Returns the `sweep --json` document, whose levels are in order of load."""
    goal, kind = ladder.goal, "concurrency" if ladder.concurrencies else "rate"
    if ladder.is_search and study.requests < 2:
        raise InputError("A trace of one request has no rate to search for. Use a trace of a few hundred.")
    summaries: list[Summary] = []
    levels: list[Level] = []
    for value in ladder.concurrencies or ladder.rates or _search(levels, study.requests):
        load = Load(concurrency=int(value)) if ladder.concurrencies else Load(rate=value)
        cutoff = goal.cutoff() if goal and ladder.is_search else None
        summary = {kind: value, **study.result(study.folder.path / f"{kind}-{value:.15g}.parquet", 0, load, cutoff)}
        summaries.append(summary)
        if goal:
            run = read_course(summary, goal.slo), goal, has_lagged(summary), bool(summary["stopped"])
            summary["meets_slo"] = verdict(*run)
            if kind == "rate":
                levels.append(assess(value, *run))
                summary["warnings"] += findings.queue_warning(levels[-1])
            study.notify(f"At {kind} {value:g}: {_outcome(summary)}.")
    summaries.sort(key=lambda summary: summary[kind])

    document: dict[str, Any] = {"slo": goal and str(goal.slo), "attainment": ladder.attainment}
    doubts: list[tuple[str, str]] = []
    if not goal:
        conclusion = findings.throughput_conclusion(summaries, kind, [*map(has_lagged, summaries)])
    elif kind == "rate":
        best = Bracket.of(levels).best
        document["max_rate"] = best and best.rate
        conclusion = findings.rate_conclusion(levels, goal)
        doubts += findings.rate_warnings(levels, goal, study.requests, ladder.is_search)
    else:
        most = max((summary[kind] for summary in summaries if summary["meets_slo"]), default=None)
        document |= {"max_rate": None, "max_concurrency": most}
        conclusion = findings.concurrency_conclusion(most, summaries, goal)
    if max(ladder.concurrencies, default=0) > study.requests:
        message = f"The trace has only {study.requests:,} requests, so no level had more in flight. Use a longer one."
        doubts.append(("short_trace", message))
    warnings = [{"code": code, "message": message} for code, message in doubts]
    warnings += study.warnings + _level_warnings(summaries)
    return {"conclusion": conclusion, **document, "warnings": warnings, "levels": summaries}


def _search(levels: list[Level], requests: int) -> Iterator[float]:
    """The caller adds each level before it asks for the next rate."""
    while rate := next_rate(levels, requests):
        yield rate


def _outcome(summary: Summary) -> str:
    if summary["meets_slo"] is None:
        return "the client lagged, so nothing is known"
    if summary["meets_slo"]:
        grew = any(warning["code"] == "queue_grew" for warning in summary["warnings"])
        return f"met the SLO{', but the queue grew' if grew else ''}"
    return f"missed the SLO{', and was cut short' if summary['stopped'] else ''}"


def _level_warnings(summaries: list[Summary]) -> list[dict[str, str]]:
    """Each kind once. That a hopeless level was cut is no fault of the sweep, and stays with that level."""
    reports = [report_on(summary["path"]) for summary in summaries]
    for report, summary in zip(reports, summaries, strict=True):
        report.findings.warnings[:] = [Caveat(**each) for each in summary["warnings"]]
    warnings = [{"code": str(each.code), "message": each.message} for each in pooled(reports).warnings]
    return [warning for warning in warnings if warning["code"] != "partial"]
