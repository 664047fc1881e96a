"""The HTML page of a report. It opens with the conclusion and the warnings."""

from pathlib import Path

from replay.analyze.charts import RunCharts
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Report
from replay.render import page, plots
from replay.render.report import figure, heading, report_tables, totals
from replay.render.table import WEAK_NOTE, number, percent

DISTRIBUTIONS = "The share of values at or below each latency: further left is quicker."
FIRST_RUN = "Of the first run only."
_MEDIAN_TTFT = LatencyMetric("median", Latency.TTFT)
_TILES: dict[str, Metric] = {
    "Median TTFT, ms": _MEDIAN_TTFT,
    "p99 TTFT, ms": LatencyMetric("p99", Latency.TTFT),
    "Median TPOT, ms": LatencyMetric("median", Latency.TPOT),
    "Median E2E, ms": LatencyMetric("median", Latency.E2E),
    "Output tokens/s": Rate.OUTPUT,
}


def report_page(report: Report, charts: RunCharts) -> str:
    sides, which = {"": charts}, FIRST_RUN if charts.runs > 1 else ""
    latencies, *details = report_tables(report)
    tiles = _TILES | ({"Goodput, requests/s": Rate.GOODPUT} if report.slo else {"Requests/s": Rate.REQUESTS})
    parts = [
        page.opening("report", _conclusion(report), report.findings.warnings),
        page.facts({"Result": heading(report), **totals(report)}),
        page.notes(report.findings.notes),
        page.tiles({name: figure(report.figures, metric) for name, metric in tiles.items()}),
        page.section("Latency", page.row(*plots.distributions(sides)), page.row(latencies), note=DISTRIBUTIONS),
        page.section("Over time", page.row(plots.over_time(sides, None if which else report.steady)), note=which),
        page.section("Requests", page.row(plots.timeline(charts.timeline), plots.ttft_by_prompt(sides)), note=which),
        page.section("Details", *map(page.row, details)),
        page.notes([WEAK_NOTE]),
    ]
    return page.document(f"replay report: {Path(report.path).name}", parts)


def _conclusion(report: Report) -> str:
    figures = report.figures
    done = f"{figures.completed:,} of {report.findings.requests:,} requests succeeded"
    if (ttft := figures.value(_MEDIAN_TTFT)) is not None:
        done += f", at {number(figures.rates[Rate.OUTPUT])} output tokens/s and a median TTFT of {number(ttft)} ms"
    return f"{done}; {percent(figures.attainment)} met the SLO." if report.slo else f"{done}."
