"""The `diff --json` document: how B differs from A, and how sure that is."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.diff.gate import apply_limits, parse_limits
from replay.analyze.diff.pairs import Pairs, describe_pairs, pair_up
from replay.analyze.diff.side import Run
from replay.analyze.diff.verdicts import FEWEST_ROWS, FEWEST_RUNS, KEYS, LEAST_CHANGE, judge, losing_side, method_for
from replay.analyze.metrics import Integers
from replay.analyze.report import pooled, run_report
from replay.analyze.requests import Records, load_requests
from replay.analyze.runs import differences as differing
from replay.analyze.runs import open_runs, shared_workload
from replay.analyze.slo import Slo
from replay.errors import InputError
from replay.settings import Role
from replay.trace.read import TraceFile


def diff(
    a: str | Path,
    b: str | Path,
    *,
    slo: str | None = None,
    max_regression: Sequence[str] = (),
    allow_different: bool = False,
) -> dict[str, Any]:
    """Compares B with the baseline A. Each is a result, or a folder of repeats.

    `slo` adds goodput to the metrics. `max_regression` holds limits such as `p99_ttft_ms=5%`; `gate` has their outcome.
    """
    objective = None if slo is None else Slo.parse(slo)
    limits = parse_limits(max_regression, [key for key in KEYS if objective or key != "request_goodput"])
    files_a, files_b = open_runs(a), open_runs(b)
    work_a, work_b = shared_workload(files_a), shared_workload(files_b)
    same_requests = work_a.requests_hash == work_b.requests_hash
    if not same_requests and not allow_different:
        raise InputError(
            f"{a} and {b} hold different requests ({files_a[0].num_rows:,} and {files_b[0].num_rows:,} rows; "
            f"requests_hash {work_a.requests_hash[:8]} and {work_b.requests_hash[:8]}), so a change could be the "
            "workload's. Replay one trace on both sides, or pass --allow-different."
        )
    schedules = ["arrival times"] if work_a.schedule_hashes != work_b.schedule_hashes else []
    differences = {
        "requests": [] if same_requests else ["requests_hash"],
        "schedule": [*schedules, *differing(files_a[0], files_b[0], Role.LOAD).values()],
        "settings": [*differing(files_a[0], files_b[0], Role.WORK).values()],
    }

    runs_a, runs_b, pairs = _load(files_a, files_b, objective)
    sides = {"a": _describe_side(a, runs_a), "b": _describe_side(b, runs_b)}
    metrics, loser = judge(runs_a, runs_b, paired=pairs is not None), losing_side(runs_a, runs_b)
    document = {
        "same_requests": same_requests,
        "same_schedule": not differences["schedule"],
        "warnings": [*_side_warnings(sides), *_difference_warnings(differences)],
        "method": method_for(runs_a, runs_b),
        "slo": objective and str(objective),
        "metrics": metrics,
        "gate": apply_limits(limits, metrics, loser == "b") if limits else None,
        "lost_more": loser,
        "pairs": pairs and describe_pairs(pairs),
        **sides,
    }
    return {"conclusion": _conclusion(document), **document, "notes": [*_notes(document), *work_a.notes, *work_b.notes]}


def _load(a: list[TraceFile], b: list[TraceFile], slo: Slo | None) -> tuple[list[Run], list[Run], Pairs | None]:
    """Latencies are compared over the requests that succeeded everywhere, so that failing a slow one gains nothing."""
    loaded = [load_requests(file, slo) for file in (*a, *b)]
    pairs = pair_up(loaded[: len(a)], loaded[len(a) :])
    compared = pairs.positions if pairs else [_ok_in_order(each.records) for each in loaded]
    runs = [
        Run(file, run_report(file, slo), each.records, rows)
        for file, each, rows in zip((*a, *b), loaded, compared, strict=True)
    ]
    return runs[: len(a)], runs[len(a) :], pairs


def _ok_in_order(records: Records) -> Integers:
    order = np.argsort(records["sent_ns"], kind="stable")
    return order.compress(records["ok"][order])


def _describe_side(path: str | Path, runs: list[Run]) -> dict[str, Any]:
    summaries = [run.summary for run in runs]
    totals = {
        key: sum(summary[key] for summary in summaries)
        for key in ("completed", "failed", "total_input_tokens", "total_output_tokens")
    }
    return {
        "path": str(path),
        "runs": [summary["path"] for summary in summaries],
        **totals,
        **pooled([run.report for run in runs]).as_json(),
    }


def _side_warnings(sides: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Both sides' own warnings, led by a warm cache."""
    warnings = []
    for name, other in ("a", "b"), ("b", "a"):
        for warning in sides[name]["warnings"]:
            lead = f"{name.upper()}: "
            if warning["code"] == "warm_cache" and sides[other]["cache"] != "warm":
                only = "Only " if sides[other]["cache"] == "cold" else ""
                lead = f"{only}{name.upper()} had a warm cache, which may be all of its advantage. "
            warnings.append({"code": warning["code"], "message": lead + warning["message"], "side": name})
    return sorted(warnings, key=lambda warning: warning["code"] != "warm_cache")


def _difference_warnings(differences: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    advice = {
        "requests": "Any change may be the workload's. Replay one trace on both sides.",
        "schedule": "Latency and throughput follow the load. To compare servers, use the same load on both.",
        "settings": "The servers were asked for different work. Unless you are testing that, use the same flags.",
    }
    for kind, found in differences.items():
        if found:
            message = f"A and B differ in their {kind}: {', '.join(found)}. {advice[kind]}"
            yield {"code": f"different_{kind}", "message": message, "side": None}


def _conclusion(document: dict[str, Any]) -> str:
    headline = {key: metric for key, metric in document["metrics"].items() if metric["headline"]}
    # A change that only another metric shows is named too, or the table would contradict this sentence.
    clear = {key: metric for key, metric in headline.items() if metric["verdict"] != "unclear"}
    others = [key for key, metric in document["metrics"].items() if metric["verdict"] != "unclear"]
    claims = []
    for verdict in ("worse", "better"):
        moved = [
            f"{metric_name(key)} ({each['change']:+.1%})" for key, each in clear.items() if each["verdict"] == verdict
        ]
        if moved:
            claims.append(f"{verdict} in {_listed(moved)}")
    if claims:
        sentences = [f"B is {', but '.join(claims)}."]
    elif all(metric["low"] is None for metric in headline.values()):
        sentences = [
            f"There is too little to tell: a verdict needs {FEWEST_ROWS} requests that succeeded on both sides."
        ]
    elif others:
        sentences = [
            f"No headline metric clearly differs, but see {_listed([metric_name(key) for key in others[:3]])}."
        ]
    else:
        sentences = ["There is no clear difference between A and B."]
    if loser := document["lost_more"]:
        sentences.append(f"{loser.upper()} lost more of its requests, so it cannot win.")
    if document["warnings"]:
        sentences.append("Read the warnings before you trust this.")
    return " ".join(sentences)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def metric_name(key: str) -> str:
    """A key as people say it: `p99_e2el_ms` is p99 E2E."""
    if not key.endswith("_ms"):
        return key.replace("_", " ")
    statistic, latency, _ = key.split("_")
    return f"{statistic} {latency if latency == 'wait' else latency.upper().replace('E2EL', 'E2E')}"


def _notes(document: dict[str, Any]) -> Iterator[str]:
    least, pairs = LEAST_CHANGE[document["method"]], document["pairs"]
    runs = [len(document[side]["runs"]) for side in "ab"]
    if document["method"] == "welch":
        yield (
            f"Intervals are over {runs[0]} and {runs[1]} runs (Welch's t). A verdict needs significance after Holm's "
            f"correction, and a change of {least:.0%} or more."
        )
    else:
        yield (
            f"{'Each side counts as one run' if max(runs) > 1 else 'There is one run a side'}, so intervals leave out "
            f"run-to-run variation, and a verdict needs the whole interval beyond {least:.0%}. To include it, diff "
            f"folders of {FEWEST_RUNS} or more runs each; `replay ab` makes them."
        )
    if not pairs:
        yield "The sides share no set of successful requests to pair, so each side's figures are over its own."
    elif any(pairs["count"] * count != document[side]["completed"] for side, count in zip("ab", runs, strict=True)):
        yield f"Latencies are over the {pairs['count']:,} requests that succeeded in every run of both sides."
    for note in dict.fromkeys(document["a"]["notes"] + document["b"]["notes"]):
        yield f"{' and '.join(side.upper() for side in 'ab' if note in document[side]['notes'])}: {note}"
