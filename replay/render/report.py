"""A report as tables, and those in the terminal."""

from collections.abc import Mapping
from pathlib import Path

from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Failure, Figures, Report
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, number, percent
from replay.render.terminal import print_caveats, print_line, print_table
from replay.settings import Settings
from replay.trace.outcome import Status

_STATISTICS = ("mean", "median", "p90", "p95", "p99", "max")
_OF_A_GROUP: dict[str, Metric] = {
    "TTFT\nmedian": LatencyMetric("median", Latency.TTFT),
    "TTFT\np99": LatencyMetric("p99", Latency.TTFT),
    "TPOT\nmedian": LatencyMetric("median", Latency.TPOT),
    "E2E\nmedian": LatencyMetric("median", Latency.E2E),
    "output\ntokens/s": Rate.OUTPUT,
}
_MOST_CAUSES = 10


def print_report(report: Report) -> None:
    """The figures to stdout, then the warnings to stderr."""
    print_line(heading(report), "bold")
    for label, text in totals(report).items():
        print_line(f"{label:<11} {text}")
    tables = report_tables(report)
    for table in tables:
        print_table(table)
    if any(cell.endswith(WEAK) for table in tables for row in table.rows for cell in row[1:]):
        print_line(WEAK_NOTE, "dim")
    print_caveats(report.findings.warnings, report.findings.notes)


def heading(report: Report) -> str:
    return describe(report.path, len(report.runs), report.findings.metadata.settings)


def describe(path: str, runs: int, settings: Settings) -> str:
    """The path, and what the metadata says of the run."""
    load = {name: value for name, value in vars(settings.load).items() if value and (name, value) != ("speed", 1)}
    facts = [
        runs > 1 and f"{runs} runs",
        " at ".join(filter(None, (settings.model, settings.url))),
        *(f"{name.replace('_', ' ')} {value}" for name, value in load.items()),
    ]
    return f"{path} ({known})" if (known := ", ".join(fact for fact in facts if fact)) else path


def totals(report: Report) -> dict[str, str]:
    figures, statuses = report.figures, report.findings.statuses
    rates = {rate: number(value) for rate, value in figures.rates.items()}
    unfinished = "".join(
        f", {statuses[name]:,} {name}" for name in (Status.INTERRUPTED, Status.UNSENT) if name in statuses
    )
    error_rate = f" ({percent(figures.error_rate)})" if figures.failed else ""
    lines = {
        "Requests": f"{figures.completed:,} ok, {figures.failed:,} failed{error_rate}{unfinished}, "
        f"in {number(figures.duration_s)} s",
        "Tokens": f"{figures.input_tokens:,} in, {figures.output_tokens:,} out",
        "Throughput": f"{rates[Rate.REQUESTS]} requests/s, {rates[Rate.OUTPUT]} output tokens/s, "
        f"{rates[Rate.TOTAL]} total tokens/s",
    }
    if report.slo:
        lines["Goodput"] = f"{rates[Rate.GOODPUT]} requests/s; {percent(figures.attainment)} met {report.slo}"
    return lines | {"Cache": report.findings.cache.value}


def report_tables(report: Report) -> list[Table]:
    latencies = [
        [latency.label[0].upper() + latency.label[1:]]
        + [figure(report.figures, LatencyMetric(statistic, latency)) for statistic in _STATISTICS]
        for latency in report.figures.latencies
    ]
    tables = [Table("Latency, ms", ["", *_STATISTICS], latencies)]
    if (steady := report.steady) and steady.figures.completed:
        title = f"Without ramp-up and drain: {number(steady.start_s)} to {number(steady.end_s)} s (latencies in ms)"
        tables.append(groups_table(title, "", {"steady": steady.figures}))
    runs = {Path(run.path).name: run.figures for run in report.runs}
    for kind, groups in (*report.groups.items(), ("run", runs)):
        if len(groups) > 1:
            tables.append(groups_table(f"By {kind} (latencies in ms)", kind, groups))
    if report.findings.errors:
        tables.append(errors_table("Errors by cause", report.findings.errors))
    return tables


def groups_table(title: str, kind: str, groups: Mapping[str, Figures]) -> Table:
    """One line for each set of figures."""
    has_slo = any(group.attainment is not None for group in groups.values())
    rows = [
        [name, f"{group.completed:,}", f"{group.failed:,}", *(figure(group, each) for each in _OF_A_GROUP.values())]
        + [percent(group.attainment)] * has_slo
        for name, group in groups.items()
    ]
    return Table(title, [kind, "ok", "failed", *_OF_A_GROUP] + ["met\nSLO"] * has_slo, rows)


def errors_table(title: str, causes: list[Failure]) -> Table:
    rows = [
        [f"{cause.count:,}", cause.status, str(cause.http_status or NONE), cause.message]
        for cause in causes[:_MOST_CAUSES]
    ]
    rest = sum(cause.count for cause in causes[_MOST_CAUSES:])
    caption = f"{rest:,} more failed for rarer causes, which `replay report --json` lists." if rest else ""
    return Table(title, ["count", "status", "HTTP", "first message"], rows, (3,), caption)


def figure(figures: Figures, metric: Metric) -> str:
    return number(figures.value(metric)) + WEAK * figures.is_weak(metric)
