"""The report on a result, or on a folder of repeats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.checks.cache import Cache
from replay.analyze.checks.lateness import Lateness
from replay.analyze.checks.load import load_warnings, shortfalls
from replay.analyze.checks.outcomes import Outcomes
from replay.analyze.checks.prompts import PromptCounts
from replay.analyze.checks.replies import Replies
from replay.analyze.distribution import QUANTILES, Quantiles, statistics_of
from replay.analyze.metrics import Latency
from replay.analyze.report.figures import Figures
from replay.analyze.report.findings import Findings, pooled
from replay.analyze.report.groups import Grouping, Layout, lay_out
from replay.analyze.report.measure import Groups, Steady, measure
from replay.analyze.report.replicas import replica_warnings, silent_on_cache, with_known_hit_rates
from replay.analyze.runs import open_runs, shared_workload
from replay.analyze.sessions import Phase, session_times
from replay.analyze.slo import Slo
from replay.errors import InputError
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile


@dataclass(frozen=True)
class Report:
    path: str
    slo: Slo | None
    figures: Figures
    steady: Steady | None
    groups: Groups
    phases: dict[Phase, float]  # the mean conversation's ms in each; empty unless conversations have several turns
    arrival_rate: float
    findings: Findings
    runs: Sequence["Report"] = ()  # of a folder, whose own figures pool them

    @property
    def slo_unjudged(self) -> bool:
        """It limits TPOT, and replies had several tokens, yet none came in two events, which would bound it."""
        several_tokens = self.figures.output_tokens > self.figures.completed
        return bool(self.slo and self.slo.tpot_ms) and several_tokens and not self.figures.has(Latency.ITL)

    def as_json(self) -> dict[str, Any]:
        steady = self.steady
        return {
            "path": self.path,
            **self._set_up(),
            **self.figures.as_json(),
            "session_split_ms": {phase.value: ms for phase, ms in self.phases.items()} or None,
            "slo": self.slo and str(self.slo),
            **{f"by_{kind}": {name: each.as_json() for name, each in of.items()} for kind, of in self.groups.items()},
            "steady": steady and {"start_s": steady.start_s, "end_s": steady.end_s, **steady.figures.as_json()},
            **self.findings.as_json(),
            **({"runs": [run.as_json() for run in self.runs]} if self.runs else {}),
        }

    def _set_up(self) -> dict[str, Any]:
        """In the words of `vllm bench serve`."""
        settings, started = self.findings.metadata.settings, self.findings.started
        load = settings.load
        rate = math.inf if load.concurrency else load.rate or self.arrival_rate * (load.speed or 1)
        return {
            "date": started and f"{started:%Y%m%d-%H%M%S}",
            "model_id": settings.model,
            "num_prompts": self.findings.asked,
            "request_rate": rate if rate < math.inf else "inf",
            "max_concurrency": load.slots,
        }


def report_on(
    result: str | Path,
    slo: Slo | None = None,
    window_s: tuple[float, float] | None = None,
    more_quantiles: Quantiles | None = None,
) -> Report:
    """`window_s` sets the steady window, in seconds from the start of the run."""
    files, quantiles = open_runs(result), {**QUANTILES, **(more_quantiles or {})}
    layouts = [lay_out(file, window_s) for file in files]
    if not Path(result).is_dir():
        return run_report(files[0], slo, layouts[0], quantiles)
    notes = shared_workload(files).notes
    runs = [run_report(file, slo, layout, quantiles) for file, layout in zip(files, layouts, strict=True)]
    figures, steady, groups = with_known_hit_rates(*measure(files, layouts, slo, quantiles))
    phases, _ = _add_sessions(figures, files, layouts[0], quantiles)
    findings = pooled([run.findings for run in runs])
    findings = replace(findings, notes=notes + findings.notes)
    return Report(str(result), slo, figures, steady, groups, phases, layouts[0].arrival_rate, findings, runs)


def run_report(
    file: TraceFile, slo: Slo | None, layout: Layout | None = None, quantiles: Quantiles = QUANTILES
) -> Report:
    run, layout = RunMetadata.read(file.metadata), layout or lay_out(file)
    missing_load = shortfalls(file, run, layout.has_turns)
    outcomes, cache, lateness, replies = Outcomes(run), Cache(run), Lateness(run), Replies(run)
    prompts = PromptCounts(run, file)
    measured = measure([file], [layout], slo, quantiles, [outcomes, cache, lateness, replies, prompts])
    figures, steady, groups = with_known_hit_rates(*measured)
    phases, session_notes = _add_sessions(figures, [file], layout, quantiles)
    warnings = [
        *outcomes.warnings(),
        *cache.warnings(),
        *load_warnings(missing_load),
        *lateness.warnings(figures.mean_in_flight),
        *replies.warnings(),
        *prompts.warnings(),
        *replica_warnings(groups[Grouping.URL]),
    ]
    findings = Findings(
        file.path.name,
        outcomes.statuses,
        outcomes.causes(),
        cache.state,
        frozenset(each.cause for each in missing_load),
        run,
        warnings=warnings,
        notes=[
            *cache.notes(),
            *lateness.notes(),
            *replies.notes(),
            *session_notes,
            *_missing_figures(figures, groups, slo),
        ],
    )
    return Report(str(file.path), slo, figures, steady, groups, phases, layout.arrival_rate, findings)


def _add_sessions(
    figures: Figures, files: list[TraceFile], layout: Layout, quantiles: Quantiles
) -> tuple[dict[Phase, float], list[str]]:
    """Adds the conversations' time to the figures, and returns its phases and any notes."""
    if not layout.has_turns:
        figures.latencies[Latency.SESSION] = figures.latencies[Latency.E2E]
        return {}, []
    try:
        runs = [session_times(file) for file in files]
    except InputError as error:  # rows were edited since the run
        figures.latencies[Latency.SESSION] = statistics_of(np.empty(0), quantiles)
        return {}, [f"The conversations cannot be timed: {error.message}"]
    totals, left_out = np.concatenate([run.total for run in runs]), sum(run.left_out for run in runs)
    figures.latencies[Latency.SESSION] = statistics_of(totals, quantiles)
    phases = {
        phase: sum(float(run.phases[phase].sum()) for run in runs) / len(totals) for phase in Phase if len(totals)
    }
    note = (
        f"Session times are of the {len(totals):,} conversations that finished. {left_out:,} more began, and failed "
        "or were cut off, as long ones are more likely to be."
    )
    return phases, [note] if left_out else []


def _missing_figures(figures: Figures, groups: Groups, slo: Slo | None) -> Iterator[str]:
    if silent := silent_on_cache(groups[Grouping.URL]):
        yield f"{', '.join(silent)} gave no `cached_tokens`, so the hit rate is that of the other replicas."
    first_tokens, answers = (figures.latencies[each].count for each in (Latency.TTFT, Latency.TTFA))
    if 0 < answers < first_tokens:
        yield f"{first_tokens - answers:,} of {first_tokens:,} replies were all reasoning, so TTFA leaves them out."
    if slo and slo.ttft_ms and figures.completed and not first_tokens:
        yield "No reply was streamed, so the SLO's limit on TTFT is held against the whole reply."
    if slo and slo.tpot_ms and figures.completed and not figures.has(Latency.TPOT):
        yield "No reply has a TPOT, so the SLO's limit on that was not judged."
