"""The pages of a result, a diff and a sweep. Each opens with the conclusion and the warnings."""

from pathlib import Path
from typing import Any

from replay.analyze.charts import diff_charts, run_charts
from replay.analyze.diff.verdicts import LEAST_CHANGE
from replay.analyze.slo import Slo
from replay.render import page, plots
from replay.render.diff import Diff, detail_tables, facts, gate_sentence, metrics_table, shown_metrics
from replay.render.report import Summary, describe, figure, levels_table, report_tables, totals
from replay.render.table import WEAK_NOTE, number, percent

_DISTRIBUTIONS = "The share of values at or below each latency: further left is quicker."
_FIRST_RUN = "Of the first run only."


def write_report_html(summary: Summary, path: str | Path) -> None:
    """Takes what `summarize` gave, and reads the rows again for the charts."""
    charts = run_charts(summary["path"])
    sides, which = {"": charts}, _FIRST_RUN if charts.runs > 1 else ""
    latencies, *details = report_tables(summary)
    names = {"median_ttft_ms": "Median TTFT, ms", "p99_ttft_ms": "p99 TTFT, ms", "median_tpot_ms": "Median TPOT, ms"}
    names |= {"median_e2el_ms": "Median E2E, ms", "output_throughput": "Output tokens/s"}
    names |= {"request_goodput": "Goodput, requests/s"} if summary["slo"] else {"request_throughput": "Requests/s"}
    parts = [
        page.opening("report", _conclusion(summary), summary["warnings"]),
        page.facts({"Result": describe(summary), **totals(summary)}),
        page.notes(summary["notes"]),
        page.tiles({name: figure(summary, key) for key, name in names.items()}),
        page.section("Latency", page.row(*plots.distributions(sides)), page.row(latencies), note=_DISTRIBUTIONS),
        page.section("Over time", page.row(plots.over_time(sides, None if which else summary["steady"])), note=which),
        page.section("Requests", page.row(plots.timeline(charts.timeline), plots.ttft_by_prompt(sides)), note=which),
        page.section("Details", *map(page.row, details)),
        page.notes([WEAK_NOTE]),
    ]
    page.write_page(path, f"replay report: {Path(summary['path']).name}", parts)


def write_diff_html(document: Diff, path: str | Path) -> None:
    """Takes what `diff` gave, and reads the rows again for the charts."""
    a, b, paired = diff_charts(document["a"]["path"], document["b"]["path"])
    sides, which = {"A": a, "B": b}, _FIRST_RUN if max(a.runs, b.runs) > 1 else ""
    gate = {"Gate": gate_sentence(document["gate"])} if document["gate"] else {}
    changes = plots.changes(shown_metrics(document), LEAST_CHANGE[document["method"]])
    scatters = [plots.paired(latency, sample) for latency, sample in paired.items() if sample.of]
    parts = [
        page.opening("diff", document["conclusion"], document["warnings"]),
        page.facts(gate | facts(document)),
        page.row(metrics_table(document), changes),
        page.notes(document["notes"]),
        page.section("Latency", page.row(*plots.distributions(sides)), note=_DISTRIBUTIONS),
        page.section(
            "Request by request",
            page.row(*scatters),
            page.row(*detail_tables(document)),
            note="Each point is one request on both sides. Above the line, B was slower." if scatters else "",
        ),
        page.section(
            "Over time and by prompt",
            page.row(plots.over_time(sides)),
            page.row(plots.ttft_by_prompt(sides)),
            note=f"A is blue and B is orange. {which}",
        ),
    ]
    page.write_page(
        path, f"replay diff: {Path(document['a']['path']).name} and {Path(document['b']['path']).name}", parts
    )


def write_sweep_html(sweep: dict[str, Any], path: str | Path) -> None:
    """Takes the `sweep --json` document."""
    load = "concurrency" if any(level.get("concurrency") for level in sweep["levels"]) else "rate"
    levels = sorted(sweep["levels"], key=lambda level: level[load])
    slo, target = (Slo.parse(sweep["slo"]), sweep["attainment"]) if sweep.get("slo") else (Slo(), None)
    note = f"Each point is a level, labelled with its {load}."
    if target is not None:
        note += " The SLO also counts each request's wait, which these latencies leave out."
    parts = [
        page.opening("sweep", sweep["conclusion"], sweep["warnings"]),
        page.facts({} if target is None else {"SLO": f"{slo}, for {percent(target)} of requests"}),
        page.notes(dict.fromkeys(line for level in levels for line in level["notes"])),
        page.section("Latency against throughput", page.row(*plots.latency_curves(levels, load, slo)), note=note),
        page.section(
            "Under load", page.row(*plots.load_curves(levels, load, target)), page.row(levels_table(levels, load))
        ),
        page.notes([WEAK_NOTE]),
    ]
    page.write_page(path, "replay sweep", parts)


def _conclusion(summary: Summary) -> str:
    done = f"{summary['completed']:,} of {summary['requests']:,} requests succeeded"
    if summary["median_ttft_ms"] is not None:
        done += f", at {number(summary['output_throughput'])} output tokens/s and a median TTFT of "
        done += f"{number(summary['median_ttft_ms'])} ms"
    return f"{done}; {percent(summary['slo_attainment'])} met the SLO." if summary["slo"] else f"{done}."
