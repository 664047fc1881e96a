"""The report on a run, or on a folder of repeats."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from replay.analyze.account import ServerAccount, mean_power_w
from replay.analyze.checks import Audit, check, pooled
from replay.analyze.checks.cache import counts_only_in_metrics
from replay.analyze.distribution import QUANTILES, Quantiles
from replay.analyze.document import Hidden, IfAny, Inline
from replay.analyze.drift import drift_in
from replay.analyze.figures import FigureCalculator, Figures
from replay.analyze.findings import Code, Finding, warnings_in
from replay.analyze.groups import Grouping, groups_of
from replay.analyze.live import live_hit_rate
from replay.analyze.metrics import Latency, Metric, Quantity, Rate
from replay.analyze.recovery import Lapse, worst_lapse
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.analyze.runs import check_repeats
from replay.analyze.sessions import Activity, SessionTimes
from replay.analyze.slices import Slice, by_stage, slices_of, stages_of
from replay.analyze.slo import Slo
from replay.analyze.spoils import AS_TRACED, SPOILS, spoiled, untrue
from replay.analyze.standing import Standing, require_tags, standings
from replay.analyze.steady import ThinWindow, Window
from replay.errors import InputError, setting

_OF_EACH_REQUEST = (Latency.TTFT, Latency.TTFA, Latency.TPOT, Latency.E2E, Latency.WAIT, Latency.LAG)


class Steady(msgspec.Struct, frozen=True):
    start_s: float
    end_s: float
    figures: Inline[Figures]
    mean_power_w: IfAny[float | None] = None


class TtftOfWholeReplies(Finding, frozen=True):
    """No reply was streamed, so the SLO's limit on TTFT is held against E2E."""


class NoTpot(Finding, frozen=True):
    """The SLO limits TPOT or ITL, and no reply came in two events, which would bound them."""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    date: str | None  # this and the next four in the words of `vllm bench serve`
    model_id: str | None
    num_prompts: int
    request_rate: float
    max_concurrency: int | None
    figures: Inline[Figures]
    spoiled: dict[Metric, Code]
    session_split_ms: dict[Activity, float] | None  # of the mean conversation, unless each is one request
    live_cache_hit_rate: IfAny[float | None]  # the most that the server's own replies in later prompts could reach
    slo: Slo | None
    slo_limits: IfAny[list[Standing]]  # of an SLO with percentiles or tags
    by_tag: dict[str, Figures]
    by_turn: dict[str, Figures]
    by_agent: dict[str, Figures]
    by_url: dict[str, Figures]
    by_replica: dict[str, Figures]
    by_stage: dict[str, Slice]
    slices: list[Slice] = []
    lapse: Lapse | None  # the worst stretch in which the SLO was missed
    recovery_s: float | None  # None without a lapse, or without an end to it
    steady: Steady | None
    server_account: ServerAccount
    audit: Inline[Audit]
    calculator: Hidden[FigureCalculator]
    runs: IfAny[list["Report"]] = []  # of a folder, whose own figures pool them

    @property
    def groups(self) -> dict[Grouping, dict[str, Figures]]:
        return {grouping: getattr(self, f"by_{grouping}") for grouping in Grouping}

    @property
    def slo_unjudged(self) -> bool:
        """The SLO limits a figure that the run does not have."""
        return not self.calculator.can_judge

    @property
    def eased_by(self) -> list[Code]:
        """The warnings by which the server did less work than it was asked."""
        findings = (finding for run in self.runs or [self] for finding in run.audit.findings)
        return list(dict.fromkeys(finding.code for finding in findings if finding.code and finding.eased))

    @property
    def slo_eased_by(self) -> list[Code]:
        """Those of them that flatter a figure which the SLO limits."""
        limited = set(self.slo.latencies if self.slo else ())
        return [code for code in self.eased_by if not limited.isdisjoint(SPOILS[code].not_comparable)]

    @property
    def is_partial(self) -> bool:
        return self.audit.has(Code.PARTIAL)

    def steady_value(self, metric: Metric) -> float | None:
        """Without a steady window, a latency is that of the whole run, and a rate is unknown."""
        if self.steady:
            return self.steady.figures.values[metric]
        return None if isinstance(metric, Rate) else self.figures.values[metric]

    def meets(self, attainment: float) -> bool:
        """Whether the whole workload is known to have met each percentile, and so large a share the other limits."""
        if self.is_partial or self.slo_unjudged or self.slo_eased_by or not self.figures.completed:
            return False
        if self.slo_limits:
            return all(each.holds(attainment) for each in self.slo_limits)
        return round(self.figures.slo_attainment or 0, 12) >= attainment


def report_of(
    run: Run, slo: Slo | None = None, window_s: tuple[float, float] | None = None, quantiles: Quantiles = QUANTILES
) -> Report:
    """`window_s` sets the steady window, in seconds from the start of the run."""
    audit = check(run)
    withheld = set(untrue(audit.findings))
    if window_s:
        audit = msgspec.structs.replace(audit, findings=[x for x in audit.findings if not isinstance(x, ThinWindow)])
    if slo:
        if not set(slo.tags) <= set(run.names.get("tag", ())):
            require_tags(slo, run.path)
        notes = list(_slo_notes(run.requests, slo))
        if Latency.TPOT not in withheld:
            audit = audit.adding(notes)
        if NoTpot() in notes:
            withheld.update([Latency.TPOT, Latency.ITL])
    audit = audit.adding(_drift(run, window_s, withheld))
    return _report(str(run.path), [run], audit, FigureCalculator(slo, quantiles, withheld), window_s)


def report_on(
    path: str | Path,
    runs: Sequence[Run],
    slo: Slo | None = None,
    window_s: tuple[float, float] | None = None,
    more_quantiles: Quantiles | None = None,
    slice_s: float | None = None,
) -> Report:
    """`runs` are those of the path: a result, or a folder of repeats."""
    quantiles = {**QUANTILES, **(more_quantiles or {})}
    if Path(path) == runs[0].path:
        report = report_of(runs[0], slo, window_s, quantiles)
    else:
        report = _report_on_repeats(path, runs, slo, window_s, quantiles)
    if slice_s is None:
        return report
    return msgspec.structs.replace(report, slices=slices_of(runs, report.calculator, slice_s))


def _report_on_repeats(
    path: str | Path, runs: Sequence[Run], slo: Slo | None, window_s: tuple[float, float] | None, quantiles: Quantiles
) -> Report:
    notes = check_repeats(runs)
    reports = [report_of(run, slo, window_s, quantiles) for run in runs]
    calculator = FigureCalculator(slo, quantiles, {quantity for each in reports for quantity in each.calculator.untrue})
    audit = pooled([each.audit for each in reports]).adding(notes)
    return msgspec.structs.replace(_report(str(path), runs, audit, calculator, window_s), runs=reports)


def _report(
    path: str, runs: Sequence[Run], audit: Audit, calculator: FigureCalculator, window_s: tuple[float, float] | None
) -> Report:
    requests = Requests.joined([run.requests for run in runs])
    duration_s = round(sum(last - first for first, last in (run.span for run in runs)) / 1e3, 9)
    sessions = [run.sessions for run in runs if isinstance(run.sessions, SessionTimes)]
    if runs[0].conversations.have_turns:
        session_ms = np.concatenate([[], *(each.total for each in sessions)])
    else:
        session_ms = requests[requests.ok].e2el
    figures = calculator.figures(requests, duration_s, _OF_EACH_REQUEST).with_latencies(
        {
            Latency.ITL: calculator.gap_statistics([(run, run.requests.ok) for run in runs]),
            Latency.SESSION: calculator.statistics(Latency.SESSION, session_ms),
        }
    )
    account = ServerAccount.of(runs)
    if all(map(counts_only_in_metrics, runs)):
        figures = msgspec.structs.replace(figures, cache_hit_rate=account.cache_hit_rate)
    groups = {grouping: _by_group(runs, grouping, calculator, duration_s) for grouping in Grouping}
    doubts = spoiled(warnings_in(audit.findings), audit.work, AS_TRACED, calculator.slo)
    settings = audit.metadata.settings
    load = settings.load
    lapse = worst_lapse(requests, calculator, stages_of(runs[0]))
    return Report(
        path=path,
        date=f"{audit.started:%Y%m%d-%H%M%S}" if audit.started else None,
        model_id=settings.model,
        num_prompts=audit.owed,
        request_rate=math.inf if load.concurrency else load.rate or runs[0].arrival_rate * (load.speed or 1),
        max_concurrency=load.slots,
        figures=figures,
        spoiled={metric: doubts[metric.quantity] for metric in figures.values if metric.quantity in doubts},
        session_split_ms=_session_split(sessions),
        live_cache_hit_rate=live_hit_rate(runs),
        slo=calculator.slo,
        slo_limits=_slo_limits(runs, calculator),
        by_tag=groups[Grouping.TAG],
        by_turn=groups[Grouping.TURN],
        by_agent=groups[Grouping.AGENT],
        by_url=groups[Grouping.URL],
        by_replica=groups[Grouping.REPLICA],
        by_stage=by_stage(runs, calculator),
        lapse=lapse,
        recovery_s=lapse.recovery_s if lapse else None,
        steady=_steady(runs, calculator, window_s),
        server_account=account,
        audit=audit,
        calculator=calculator,
    )


def _slo_notes(requests: Requests, slo: Slo) -> Iterator[Finding]:
    ok = requests[requests.ok]
    if Latency.TTFT in slo.latencies and len(ok) and np.isnan(ok.first).all():
        yield TtftOfWholeReplies()
    if {Latency.TPOT, Latency.ITL} & {*slo.latencies} and (ok.tokens_out > 1).any() and not (ok.events > 1).any():
        yield NoTpot()


def _slo_limits(runs: Sequence[Run], calculator: FigureCalculator) -> list[Standing]:
    if calculator.slo is None or calculator.slo.is_plain:
        return []
    return standings(calculator.slo, [(run, run.owed) for run in runs], calculator.untrue)


def _drift(run: Run, window_s: tuple[float, float] | None, withheld: set[Quantity]) -> Iterator[Finding]:
    """E2E is the sum of the other two, so it stands in only where replies are not streamed."""
    window = _window_of(run, window_s)
    if isinstance(window, Window):
        requests = run.requests[window.holds(run.requests) & run.requests.ok]
        latencies = [Latency.E2E] if requests.unstreamed.all() else [Latency.TTFT, Latency.TPOT]
        yield from drift_in(requests, [latency for latency in latencies if latency not in withheld])


def _by_group(
    runs: Sequence[Run], grouping: Grouping, calculator: FigureCalculator, duration_s: float
) -> dict[str, Figures]:
    parts: dict[str, list[Requests]] = defaultdict(list)
    for run in runs:
        for name, requests in groups_of(run, grouping):
            parts[name].append(requests)
    return {name: calculator.figures(Requests.joined(parts.pop(name)), duration_s) for name in list(parts)}


def _session_split(sessions: list[SessionTimes]) -> dict[Activity, float] | None:
    count = sum(len(each.total) for each in sessions)
    if not count:
        return None
    return {name: round(sum(float(each.activities[name].sum()) for each in sessions) / count, 9) for name in Activity}


def _steady(runs: Sequence[Run], calculator: FigureCalculator, window_s: tuple[float, float] | None) -> Steady | None:
    found = [(run, _window_of(run, window_s)) for run in runs]
    windows = [(run, window) for run, window in found if isinstance(window, Window)]
    if not windows:
        return None
    start, end = min(window.start for _, window in windows), max(window.end for _, window in windows)
    powers = [watts for run, window in windows if (watts := mean_power_w(run, window)) is not None]
    power_w = sum(powers) / len(powers) if len(powers) == len(windows) else None
    return Steady(start / 1e3, end / 1e3, calculator.within(windows), power_w)


def _window_of(run: Run, window_s: tuple[float, float] | None) -> Window | ThinWindow | None:
    """The one that the user chose, or else the run's steady window."""
    if run.steady is None or not window_s:
        return run.steady
    first, last = float(np.nanmin(run.requests.when)), run.span[1]
    start, end = max(window_s[0] * 1e3, first), min(window_s[1] * 1e3, last)
    if start >= end:
        raise InputError(
            f"{setting('window')} holds none of {run.path}, which ran from {first / 1e3:.2f} s to {last / 1e3:.2f} s. "
            "Choose times between those."
        )
    return Window(start, end, closed_loop=bool(run.metadata.settings.load.slots))
