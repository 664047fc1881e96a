"""The report on a result, or on a folder of repeats."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.checks import Check
from replay.analyze.checks.cache import Cache
from replay.analyze.checks.lateness import Lateness
from replay.analyze.checks.outcomes import Outcomes
from replay.analyze.checks.prompts import Prompts
from replay.analyze.checks.replies import Replies
from replay.analyze.distribution import Statistics, statistics_by_rereading
from replay.analyze.metrics import Floats, Latency, Mask
from replay.analyze.report.figures import Collector, Figures, rates_of
from replay.analyze.report.findings import Findings, pooled
from replay.analyze.report.groups import Grouping, Layout, lay_out
from replay.analyze.runs import open_runs, shared_workload
from replay.analyze.slo import Slo
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile

_GAP_COLUMNS = ("status", "chunk_ns")
_OF_A_GROUP = (Latency.TTFT, Latency.TPOT, Latency.E2E)
_OF_A_RUN = (*_OF_A_GROUP, Latency.WAIT, Latency.LAG)

Groups = dict[Grouping, dict[str, Figures]]


@dataclass(frozen=True)
class Steady:
    """Counts and latencies are of the requests sent in the window, and rates of what arrived in it."""

    start_s: float
    end_s: float
    figures: Figures


@dataclass(frozen=True)
class Report:
    path: str
    slo: Slo | None
    figures: Figures
    steady: Steady | None
    groups: Groups
    findings: Findings
    runs: Sequence["Report"] = ()  # of a folder, whose own figures pool them

    def as_json(self) -> dict[str, Any]:
        steady = self.steady
        return {
            "path": self.path,
            **self.figures.as_json(),
            "slo": self.slo and str(self.slo),
            **{f"by_{kind}": {name: each.as_json() for name, each in of.items()} for kind, of in self.groups.items()},
            "steady": steady and {"start_s": steady.start_s, "end_s": steady.end_s, **steady.figures.as_json()},
            **self.findings.as_json(),
            **({"runs": [run.as_json() for run in self.runs]} if self.runs else {}),
        }


def report_on(result: str | Path, slo: Slo | None = None, window_s: tuple[float, float] | None = None) -> Report:
    """`window_s` sets the steady window, in seconds from the start of the run."""
    files = open_runs(result)
    layouts = [lay_out(file, window_s) for file in files]
    if not Path(result).is_dir():
        return run_report(files[0], slo, layouts[0])
    notes = shared_workload(files).notes
    runs = [run_report(file, slo, layout) for file, layout in zip(files, layouts, strict=True)]
    findings = pooled(runs)
    findings = replace(findings, notes=notes + findings.notes)
    return Report(str(result), slo, *_measure(files, layouts, slo), findings, runs)


def run_report(file: TraceFile, slo: Slo | None, layout: Layout | None = None) -> Report:
    """Without a layout it has no groups and no steady window."""
    run = RunMetadata.read(file.metadata)
    outcomes, cache, replies = Outcomes(run), Cache(run), Replies(run)
    checks: list[Check] = [outcomes, cache, Lateness(run), replies, Prompts(run)]
    measured = _measure([file], [layout or Layout(lay_out(file).duration_s)], slo, checks)
    findings = Findings(
        outcomes.statuses,
        outcomes.causes(),
        cache.state,
        metadata=run,
        warnings=[warning for check in checks for warning in check.warnings()],
        notes=cache.notes() + replies.notes(),
    )
    return Report(str(file.path), slo, *measured, findings)


def latencies_of(file: TraceFile, chosen: Mask) -> dict[Latency, Statistics]:
    """Over those of a file's rows that are chosen and succeeded."""

    def batches(columns: Sequence[str]) -> Iterator[tuple[Batch, Mask]]:
        end = 0
        for rows in read_batches(file, columns):
            yield rows, rows.ok & chosen[end : (end := end + len(rows))]

    collector = Collector(_OF_A_RUN, None)
    for rows, wanted in batches(METRIC_COLUMNS):
        collector.add(rows, wanted)
    gaps = statistics_by_rereading(lambda: (rows.samples(Latency.ITL, ok) for rows, ok in batches(_GAP_COLUMNS)))
    return collector.figures(0).latencies | {Latency.ITL: gaps}


def _measure(
    files: list[TraceFile], layouts: list[Layout], slo: Slo | None, checks: Sequence[Check] = ()
) -> tuple[Figures, Steady | None, Groups]:
    whole, in_window = Collector(_OF_A_RUN, slo), Collector(_OF_A_GROUP, slo)
    parts: dict[tuple[Grouping, str], Collector] = defaultdict(lambda: Collector(_OF_A_GROUP, slo))
    delivered = np.zeros(4)
    columns = [*METRIC_COLUMNS, "tag", "turn", *(column for check in checks for column in check.columns)]
    for file, layout in zip(files, layouts, strict=True):
        for rows in read_batches(file, columns):
            whole.add(rows, np.ones(len(rows), bool))
            in_window.add(rows, layout.in_window(rows["sent_ns"]))
            delivered += _delivered_in_window(rows, layout, slo)
            for kind, name, chosen in layout.groups(rows):
                parts[kind, name].add(rows, chosen)
            for check in checks:
                check.add(rows)

    duration_s = sum(layout.duration_s for layout in layouts)
    figures = whole.figures(duration_s)
    latencies = figures.latencies | {Latency.ITL: statistics_by_rereading(lambda: _gaps(files))}
    groups: Groups = {kind: {} for kind in Grouping}
    for kind, name in sorted(parts, key=lambda key: key[1].rstrip("+").zfill(9) if key[0] == Grouping.TURN else key[1]):
        groups[kind][name] = parts[kind, name].figures(duration_s)
    steady = _steady(in_window, layouts, delivered, slo)
    return replace(figures, latencies={each: latencies[each] for each in Latency}), steady, groups


def _gaps(files: list[TraceFile]) -> Iterator[Floats]:
    return (rows.samples(Latency.ITL, rows.ok) for file in files for rows in read_batches(file, _GAP_COLUMNS))


def _delivered_in_window(rows: Batch, layout: Layout, slo: Slo | None) -> Floats:
    """The requests, good requests, tokens in and tokens out that arrived in the window, whenever they were sent."""
    ended = rows.ok & layout.in_window(rows["end_ns"])
    tokens_in = rows.tokens_in.sum(where=rows.ok & layout.in_window(rows["first_token_ns"]))
    tokens_out = rows.event_tokens @ layout.in_window(rows.event_ns)
    return np.round([ended.sum(), rows.meets(slo)[ended].sum() if slo else 0, tokens_in, tokens_out])


def _steady(sent_in_window: Collector, layouts: list[Layout], delivered: Floats, slo: Slo | None) -> Steady | None:
    if not (windows := [layout.window_ns for layout in layouts if layout.window_ns]):
        return None
    duration_s = sum(end - start for start, end in windows) / 1e9
    requests, good, tokens_in, tokens_out = delivered.tolist()
    rates = rates_of(requests, good if slo else None, tokens_in, tokens_out, duration_s)
    starts, ends = zip(*windows, strict=True)
    return Steady(min(starts) / 1e9, max(ends) / 1e9, replace(sent_in_window.figures(duration_s), rates=rates))
