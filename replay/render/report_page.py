"""The HTML page of a report. It opens with the conclusion and the warnings."""

from collections.abc import Sequence
from pathlib import Path

from replay.analyze.charts import RunCharts, Waterfall
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Report
from replay.render import page, plots
from replay.render.report import detail_tables, figure, heading, latency_table, phases, totals
from replay.render.table import WEAK_NOTE, number, percent

DISTRIBUTIONS = "The share of values at or below each latency: further left is quicker."
FIRST_RUN = "Of the first run only."
_SESSIONS = "From first send to last token, along the critical path: the chain of calls that each waited for the last."


def report_page(
    report: Report,
    charts: RunCharts,
    conversation: Waterfall | None = None,
    percentiles: Sequence[str] = (),
    more_sections: Sequence[str] = (),
) -> str:
    sides, which = {"": charts}, FIRST_RUN if charts.runs > 1 else ""
    latencies = page.row(*plots.distributions(sides)), page.row(latency_table(report, percentiles))
    conversations = (
        [plots.shares("Where the average conversation's time went", phases(report))] if report.phases else []
    )
    conversations += [plots.waterfall(conversation)] if conversation else []
    parts = [
        page.opening("report", _conclusion(report, charts.first), report.findings.warnings),
        page.tiles(_tiles(report, charts.first)),
        page.facts({"Result": ", ".join(filter(None, [heading(report), report.findings.date])), **totals(report)}),
        page.notes(report.findings.notes),
        page.section(
            "Latency", *latencies, page.notes([WEAK_NOTE] * report.figures.has(Latency.E2E)), note=DISTRIBUTIONS
        ),
        *more_sections,
        page.section("Conversations", *map(page.row, conversations), note=_SESSIONS),
        page.section("Over time", page.row(plots.over_time(sides, None if which else report.steady)), note=which),
        page.section("Requests", page.row(plots.timeline(charts.timeline), plots.ttft_by_prompt(sides)), note=which),
        page.section("Details", *map(page.row, detail_tables(report))),
    ]
    return page.document(f"replay report: {Path(report.path).name}", parts)


def _tiles(report: Report, first: Latency) -> dict[str, str]:
    figures = report.figures
    metrics: list[Metric] = [LatencyMetric("median", first), LatencyMetric("p99", first)]
    metrics += [LatencyMetric("median", Latency.TPOT), LatencyMetric("median", Latency.E2E)]
    tiles = {f"{each.label}, ms".replace("median", "Median"): each for each in metrics}
    tiles["Output tokens/s" if figures.has(Rate.OUTPUT) else "Input tokens/s"] = figures.main_rate
    tiles |= {"Goodput, requests/s": Rate.GOODPUT} if report.slo else {"Requests/s": Rate.REQUESTS}
    return {name: figure(figures, metric) for name, metric in tiles.items() if figures.has(metric)}


def _conclusion(report: Report, first: Latency) -> str:
    figures = report.figures
    done = f"{figures.completed:,} of {report.findings.asked:,} requests succeeded"
    if figures.has(first):
        tokens = f"{number(figures.rates[figures.main_rate])} {figures.main_rate.name.lower()} tokens/s"
        done += (
            f", at {tokens} and a median {first.label} of {number(figures.value(LatencyMetric('median', first)))} ms"
        )
    return f"{done}; {percent(figures.attainment)} met the SLO." if report.slo else f"{done}."
