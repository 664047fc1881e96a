"""A summary as tables, and those in the terminal."""

from pathlib import Path
from typing import Any

from replay.render.table import NAMES, NONE, WEAK, WEAK_NOTE, Table, number, percent
from replay.render.terminal import print_caveats, print_line, print_table

Summary = dict[str, Any]

_STATISTICS = ("mean", "median", "p90", "p95", "p99", "max")
_MOST_CAUSES = 10


def print_report(summary: Summary) -> None:
    """The figures to stdout, then the warnings to stderr."""
    print_line(describe(summary), "bold")
    for label, text in totals(summary).items():
        print_line(f"{label:<11} {text}")
    tables = report_tables(summary)
    for table in tables:
        print_table(table)
    if any(cell.endswith(WEAK) for table in tables for row in table.rows for cell in row[1:]):
        print_line(WEAK_NOTE, "dim")
    print_caveats(summary["warnings"], summary["notes"])


def describe(summary: Summary) -> str:
    """The path, and what the metadata says of the run."""
    settings = summary["settings"] if isinstance(summary["settings"], dict) else {}
    load = settings["load"] if isinstance(settings.get("load"), dict) else {}
    runs = len(summary.get("runs", ()))
    facts = [
        runs > 1 and f"{runs} runs",
        " at ".join(str(settings[name]) for name in ("model", "url") if settings.get(name)),
        *(
            f"{name.replace('_', ' ')} {value}"
            for name, value in load.items()
            if value and (name, value) != ("speed", 1)
        ),
    ]
    return (
        f"{summary['path']} ({known})" if (known := ", ".join(fact for fact in facts if fact)) else str(summary["path"])
    )


def totals(summary: Summary) -> dict[str, str]:
    statuses = summary["statuses"]
    unfinished = "".join(f", {statuses[name]:,} {name}" for name in ("interrupted", "unsent") if name in statuses)
    error_rate = f" ({percent(summary['error_rate'])})" if summary["failed"] else ""
    lines = {
        "Requests": f"{summary['completed']:,} ok, {summary['failed']:,} failed{error_rate}{unfinished}, "
        f"in {number(summary['duration'])} s",
        "Tokens": f"{summary['total_input_tokens']:,} in, {summary['total_output_tokens']:,} out",
        "Throughput": f"{number(summary['request_throughput'])} requests/s, {number(summary['output_throughput'])} "
        f"output tokens/s, {number(summary['total_token_throughput'])} total tokens/s",
    }
    if summary["slo"]:
        met = f"{percent(summary['slo_attainment'])} met {summary['slo']}"
        lines["Goodput"] = f"{number(summary['request_goodput'])} requests/s; {met}"
    return lines | {"Cache": summary["cache"]}


def report_tables(summary: Summary) -> list[Table]:
    latencies = [[name, *(figure(summary, f"{s}_{metric}_ms") for s in _STATISTICS)] for metric, name in NAMES.items()]
    tables = [Table("Latency, ms", ["", *_STATISTICS], latencies)]
    if (steady := summary["steady"]) and steady["completed"]:
        title = (
            f"Without ramp-up and drain: {number(steady['start_s'])} to {number(steady['end_s'])} s (latencies in ms)"
        )
        tables.append(groups_table(title, "", {"steady": steady}))
    runs = {Path(run["path"]).name: run for run in summary.get("runs", ())}
    for kind, groups in ("tag", summary["by_tag"]), ("turn", summary["by_turn"]), ("run", runs):
        if len(groups) > 1:
            tables.append(groups_table(f"By {kind} (latencies in ms)", kind, groups))
    if summary["errors"]:
        tables.append(errors_table("Errors by cause", summary["errors"]))
    return tables


def groups_table(title: str, kind: str, groups: dict[str, Summary]) -> Table:
    """One line for each set of figures."""
    keys = {"TTFT\nmedian": "median_ttft_ms", "TTFT\np99": "p99_ttft_ms", "TPOT\nmedian": "median_tpot_ms"}
    keys |= {"E2E\nmedian": "median_e2el_ms", "output\ntokens/s": "output_throughput"}
    has_slo = any(group["slo_attainment"] is not None for group in groups.values())
    rows = [
        [name, f"{group['completed']:,}", f"{group['failed']:,}", *(figure(group, key) for key in keys.values())]
        + [percent(group["slo_attainment"])] * has_slo
        for name, group in groups.items()
    ]
    return Table(title, [kind, "ok", "failed", *keys] + ["met\nSLO"] * has_slo, rows)


def levels_table(levels: list[Summary], load: str) -> Table:
    """A sweep's levels, each with the codes of its warnings."""
    outcomes = {True: "met", False: "missed", None: "unknown"}
    judged = any("meets_slo" in level for level in levels)
    table = groups_table("Levels", load, {str(index): level for index, level in enumerate(levels)})
    for cells, level in zip(table.rows, levels, strict=True):
        cells[0] = f"{level[load]:g}"
        cells += [outcomes[level.get("meets_slo")]] * judged + [", ".join(each["code"] for each in level["warnings"])]
    header = [*table.header, *["verdict"] * judged, "warnings"]
    return Table(table.title, header, table.rows, (0, *range(len(table.header), len(header))))


def errors_table(title: str, causes: list[dict[str, Any]]) -> Table:
    rows = [
        [f"{cause['count']:,}", cause["status"], str(cause["http_status"] or NONE), cause["message"]]
        for cause in causes[:_MOST_CAUSES]
    ]
    rest = sum(cause["count"] for cause in causes[_MOST_CAUSES:])
    caption = f"{rest:,} more failed for rarer causes, which `replay report --json` lists." if rest else ""
    return Table(title, ["count", "status", "HTTP", "first message"], rows, (3,), caption)


def figure(summary: Summary, key: str) -> str:
    return number(summary[key]) + WEAK * (key in summary["weak"])
