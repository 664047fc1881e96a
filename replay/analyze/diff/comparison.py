"""Reads both sides, checks that they can be compared, and compares them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from replay.analyze.caveats import Code
from replay.analyze.diff.document import Diff, Difference, SideCaveat
from replay.analyze.diff.gate import apply_limits, parse_limits
from replay.analyze.diff.pairs import pair_up
from replay.analyze.diff.side import Run, Side
from replay.analyze.diff.tasks import Tasks, tasks_of
from replay.analyze.diff.verdicts import METRICS, judge
from replay.analyze.metrics import Integers, Rate
from replay.analyze.report import CacheState, run_report
from replay.analyze.requests import Records, Requests, load_requests
from replay.analyze.runs import differences, open_runs, shared_workload
from replay.analyze.slo import Slo
from replay.errors import InputError, setting
from replay.settings import Role
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile

_ADVICE = {
    Difference.REQUESTS: "Any change may be the workload's. Replay one trace on both sides.",
    Difference.SCHEDULE: "Latency and throughput follow the load. To compare servers, use the same load on both.",
    Difference.SETTINGS: "The servers were asked for different work. Unless you are testing that, use the same flags.",
}


def diff(
    a: str | Path,
    b: str | Path,
    *,
    slo: str | None = None,
    max_regression: Sequence[str] = (),
    allow_different: bool = False,
) -> Diff:
    """Compares B with the baseline A. Each is a result, or a folder of repeats. `slo` adds goodput to the metrics."""
    objective = None if slo is None else Slo.parse(slo)
    limits = parse_limits(max_regression, objective is not None)
    files_a, files_b = open_runs(a), open_runs(b)
    work_a, work_b = shared_workload(files_a), shared_workload(files_b)
    same_requests = work_a.requests_hash == work_b.requests_hash
    if not same_requests and not allow_different:
        raise InputError(
            f"{a} and {b} hold different requests ({files_a[0].num_rows:,} and {files_b[0].num_rows:,} rows; "
            f"requests_hash {work_a.requests_hash[:8]} and {work_b.requests_hash[:8]}), so a change could be the "
            f"workload's. Replay one trace on both sides, or pass {setting('allow_different', True)}."
        )
    schedules = ["arrival times"] if work_a.schedule_hashes != work_b.schedule_hashes else []
    found = {
        Difference.REQUESTS: [] if same_requests else ["requests_hash"],
        Difference.SCHEDULE: [*schedules, *differences(files_a[0], files_b[0], Role.LOAD).values()],
        Difference.SETTINGS: work_differences(files_a[0], files_b[0]),
    }

    # Latencies are compared over the requests that succeeded everywhere, so that failing a slow one gains nothing.
    files, split = files_a + files_b, len(files_a)
    loaded = [load_requests(file, objective) for file in files]
    pairs = pair_up(loaded[:split], loaded[split:])
    compared = pairs.positions if pairs else [_ok_in_order(each.records) for each in loaded]
    reports = [run_report(file, objective) for file in files]
    if pairs and len({reports[first].findings.metadata.settings.salt for first in (0, split)}) > 1:
        pairs = replace(pairs, outputs_compared=0, outputs_differ=0)  # they answer other prompts
    if all(report.phases for report in reports):
        tasks = tasks_of(files, paired=pairs is not None)
    else:
        tasks = [
            tasks_of([file], paired=False)[0] if report.phases else _lone_tasks(requests, rows)
            for file, report, requests, rows in zip(files, reports, loaded, compared, strict=True)
        ]
    runs = list(map(Run, files, reports, loaded, compared, tasks))
    sides = Side("a", str(a), runs[:split]), Side("b", str(b), runs[split:])

    changes = judge(*sides, [each for each in METRICS if objective or each is not Rate.GOODPUT], pairs is not None)
    gate = apply_limits(limits, changes, *sides, pairs is not None) if limits else None
    warnings = sorted(_side_warnings(*sides), key=lambda warning: warning.code is not Code.WARM_CACHE)
    warnings += [
        SideCaveat(kind, f"A and B differ in their {kind.name.lower()}: {', '.join(names)}. {_ADVICE[kind]}")
        for kind, names in found.items()
        if names
    ]
    return Diff(*sides, objective, changes, gate, pairs, warnings, work_a.notes + work_b.notes)


def work_differences(a: TraceFile, b: TraceFile) -> list[str]:
    """How what was really sent differs. Two salts that are there only to avoid the cache are the same work."""
    runs = RunMetadata.read(a.metadata), RunMetadata.read(b.metadata)
    found = runs[0].work_differences(runs[1])
    if all(run.settings.fresh_cache and run.settings.salt for run in runs):
        found.pop("salt", None)
    return list(found.values())


def _lone_tasks(requests: Requests, compared: Integers) -> Tasks:
    """Where each request is a conversation. If they are not, no conversation could be timed."""
    e2e_ms = requests.records["e2el"][compared]
    return Tasks(e2e_ms[~np.isnan(e2e_ms) & ~requests.records["turn"].any()], {})


def _ok_in_order(records: Records) -> Integers:
    order = np.argsort(records["sent_ns"], kind="stable")
    return order.compress(records["ok"][order])


def _side_warnings(a: Side, b: Side) -> Iterator[SideCaveat]:
    for side, other in (a, b.findings.cache), (b, a.findings.cache):
        for warning in side.findings.warnings:
            lead = f"{side.label}: "
            if warning.code is Code.WARM_CACHE and other is not CacheState.WARM:
                only = "Only " if other is CacheState.COLD else ""
                lead = f"{only}{side.label} had a warm cache, which may be all of its advantage. "
            yield SideCaveat(warning.code, lead + warning.message, side.name)
