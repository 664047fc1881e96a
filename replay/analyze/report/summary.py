"""The `report --json` document of a result, or of a folder of repeats. Memory does not grow with the rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.checks import Check
from replay.analyze.checks.cache import Cache
from replay.analyze.checks.outcomes import Outcomes
from replay.analyze.checks.prompts import Prompts
from replay.analyze.checks.replies import Replies
from replay.analyze.checks.timing import Timing
from replay.analyze.metrics import METRIC_COLUMNS, Rows, read_rows
from replay.analyze.report.figures import LATENCIES, Figures, per_second
from replay.analyze.report.groups import Layout, survey
from replay.analyze.runs import open_runs, recorded, shared_workload
from replay.analyze.slo import Slo
from replay.trace.read import TraceFile

_COLUMNS = (*METRIC_COLUMNS, "tag", "turn")
_GROUP_LATENCIES = ("ttft", "tpot", "e2el")


def summarize(
    result: str | Path, *, slo: str | None = None, window_s: tuple[float, float] | None = None
) -> dict[str, Any]:
    """Every figure and warning of a result. For a folder, the figures pool its runs, and `runs` has each one's own.

    `slo` is text such as `ttft=500ms,e2e=10s`. `window_s` sets the steady window, in seconds from the start of the run.
    """
    objective = None if slo is None else Slo.parse(slo)
    files = open_runs(result)
    layouts = [survey(file, window_s) for file in files]
    if not Path(result).is_dir():
        return summarize_run(files[0], layouts[0], objective)
    notes = shared_workload(files).notes
    runs = [summarize_run(file, layout, objective) for file, layout in zip(files, layouts, strict=True)]
    figures, findings = _measure(files, layouts, objective), pooled_findings(runs)
    return {"path": str(result), **figures, **findings, "notes": notes + findings["notes"], "runs": runs}


def summarize_run(file: TraceFile, layout: Layout, slo: Slo | None) -> dict[str, Any]:
    outcomes, cache, replies = Outcomes(file), Cache(file), Replies(file)
    checks: list[Check] = [outcomes, cache, Timing(file), replies, Prompts(file)]
    return {
        "path": str(file.path),
        **_measure([file], [layout], slo, checks),
        "requests": file.num_rows,
        "statuses": dict(outcomes.statuses.most_common()),
        "errors": outcomes.causes(),
        "cache": cache.state,
        **{name: recorded(file, name) for name in ("settings", "server", "client", "stopped")},
        "warnings": [{"code": code, "message": message} for check in checks for code, message in check.warnings()],
        "notes": cache.notes() + replies.notes(),
    }


def pooled_findings(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """What the checks found in any of the runs. A warning is given once, with the names of the runs that have it."""
    statuses: Counter[str] = Counter()
    errors: Counter[tuple[Any, ...]] = Counter()
    warned: dict[str, list[tuple[str, str]]] = {}
    for run in runs:
        statuses.update(run["statuses"])
        errors.update({(each["status"], each["http_status"], each["message"]): each["count"] for each in run["errors"]})
        for warning in run["warnings"]:
            warned.setdefault(warning["code"], []).append((Path(run["path"]).name, warning["message"]))

    def message(cases: list[tuple[str, str]]) -> str:
        (name, text), others = cases[0], ", ".join(name for name, _ in cases[1:])
        return text if len(runs) == 1 else f"In {name}{f' (and likewise {others})' if others else ''}: {text}"

    return {
        "requests": statuses.total(),
        "statuses": dict(statuses.most_common()),
        "errors": [
            {"status": status, "http_status": http_status, "message": text, "count": count}
            for (status, http_status, text), count in errors.most_common()
        ],
        "cache": min((run["cache"] for run in runs), key=("warm", "unknown", "cold").index),
        **{name: runs[0][name] for name in ("settings", "server", "client")},
        "stopped": next((run["stopped"] for run in runs if run["stopped"]), None),
        "warnings": [{"code": code, "message": message(cases)} for code, cases in warned.items()],
        "notes": list(dict.fromkeys(note for run in runs for note in run["notes"])),
    }


def _measure(
    files: list[TraceFile], layouts: list[Layout], slo: Slo | None, checks: Sequence[Check] = ()
) -> dict[str, Any]:
    """Reads the rows until every percentile is exact: once for a small run, two or three times for a large one."""
    whole = Figures(LATENCIES, slo)
    groups: dict[tuple[str, str], Figures] = {}
    in_window: Counter[str] = Counter()
    first_reading = True
    while not all(figures.settled for figures in (whole, *groups.values())):
        columns = [*_COLUMNS, *(column for check in checks for column in check.columns if first_reading)]
        for file, layout in zip(files, layouts, strict=True):
            for rows in read_rows(file, columns):
                whole.add(rows, np.ones(len(rows), bool))
                for kind, name, chosen in layout.groups(rows):
                    groups.setdefault((kind, name), Figures(_GROUP_LATENCIES, slo)).add(rows, chosen)
                if first_reading:
                    in_window.update(_delivered_in_window(rows, layout, slo))
                    for check in checks:
                        check.add(rows)
        for figures in (whole, *groups.values()):
            figures.end_reading()
        first_reading = False

    duration_s = sum(layout.duration_s for layout in layouts)
    document = whole.as_dict(duration_s)
    document |= {"slo": slo and str(slo), "by_tag": {}, "by_turn": {}, "steady": None}
    if steady := groups.pop(("steady", ""), None):
        document["steady"] = _steady(steady, layouts, in_window)
    for kind, name in sorted(groups, key=lambda key: key[1].rstrip("+").zfill(9) if key[0] == "by_turn" else key[1]):
        document[kind][name] = groups[kind, name].as_dict(duration_s)
    return document


def _delivered_in_window(rows: Rows, layout: Layout, slo: Slo | None) -> dict[str, int]:
    """What arrived while the window was open, whenever it was sent."""
    ended = rows.ok & layout.in_window(rows["end_ns"])
    tokens_out = rows.event_tokens @ layout.in_window(rows.event_ns)
    tokens_in = rows.tokens_in.sum(where=rows.ok & layout.in_window(rows["first_token_ns"]))
    totals = {
        "request_throughput": ended.sum(),
        "output_throughput": tokens_out,
        "total_token_throughput": tokens_in + tokens_out,
        **({"request_goodput": rows.meets(slo)[ended].sum()} if slo else {}),
    }
    return {key: round(total) for key, total in totals.items()}


def _steady(sent_in_window: Figures, layouts: list[Layout], delivered: Counter[str]) -> dict[str, Any]:
    windows = [layout.window_ns for layout in layouts if layout.window_ns]
    duration_s = sum(end - start for start, end in windows) / 1e9
    return {
        "start_s": min(start for start, _ in windows) / 1e9,
        "end_s": max(end for _, end in windows) / 1e9,
        **sent_in_window.as_dict(duration_s),
        **{key: per_second(total, duration_s) for key, total in delivered.items()},
    }
