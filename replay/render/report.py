"""A report as tables, and those in the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import CacheState, Failure, Figures, Report
from replay.analyze.sessions import Phase
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, number, percent
from replay.render.terminal import print_caveats, print_line, print_table
from replay.settings import Settings
from replay.trace.outcome import Status

_PERCENTILES = ("median", "p90", "p95", "p99")
_OF_A_GROUP: dict[str, Metric] = {
    "TTFT\nmedian": LatencyMetric("median", Latency.TTFT),
    "TTFT\np99": LatencyMetric("p99", Latency.TTFT),
    "TPOT\nmedian": LatencyMetric("median", Latency.TPOT),
    "E2E\nmedian": LatencyMetric("median", Latency.E2E),
    "E2E\np99": LatencyMetric("p99", Latency.E2E),
    "input\ntokens/s": Rate.INPUT,
    "output\ntokens/s": Rate.OUTPUT,
}
_CACHE_STATES = {
    CacheState.COLD: "; nothing was left from earlier runs",
    CacheState.WARM: "; warm from an earlier run",
    CacheState.UNKNOWN: "",
}
_MOST_CAUSES = 10


def print_report(report: Report, percentiles: Sequence[str] = ()) -> None:
    """The figures to stdout, then the warnings to stderr."""
    print_line(heading(report), "bold")
    for label, text in totals(report).items():
        print_line(f"{label:<11} {text}")
    tables = [table for table in (latency_table(report, percentiles), *detail_tables(report)) if table.rows]
    for table in tables:
        print_table(table)
    if any(cell.endswith(WEAK) for table in tables for row in table.rows for cell in row[1:]):
        print_line(WEAK_NOTE, "dim")
    print_caveats(report.findings.warnings, report.findings.notes)


def heading(report: Report) -> str:
    return describe(report.path, len(report.runs), report.findings.metadata.settings)


def describe(path: str, runs: int, settings: Settings) -> str:
    """The path, and what the metadata says of the run."""
    load = settings.load
    facts = [
        runs > 1 and f"{runs} runs",
        " at ".join(filter(None, (settings.model, ", ".join(settings.urls)))),
        load.concurrency and f"concurrency {load.concurrency}",
        load.rate and f"rate {load.rate:g}",
        load.speed not in (None, 1) and f"speed {load.speed:g}",
        load.max_in_flight and f"max in flight {load.max_in_flight}",
        load.duration_s and f"{'looped for' if load.loop else 'duration'} {load.duration_s:g} s",
    ]
    return f"{path} ({known})" if (known := ", ".join(fact for fact in facts if fact)) else path


def totals(report: Report) -> dict[str, str]:
    figures, statuses = report.figures, report.findings.statuses
    rates = {rate: number(value) for rate, value in figures.rates.items()}
    unfinished = "".join(f", {statuses[x]:,} {x}" for x in (Status.INTERRUPTED, Status.UNSENT) if x in statuses)
    error_rate = f" ({percent(figures.error_rate)})" if figures.failed else ""
    in_trace, has_output = figures.trace_input_tokens, figures.has(Rate.OUTPUT)
    lines = {
        "Requests": f"{figures.completed:,} ok, {figures.failed:,} failed{error_rate}{unfinished}, "
        f"in {number(figures.duration_s)} s, with {number(figures.mean_in_flight)} in flight on average",
        "Tokens": f"{figures.input_tokens:,} in"
        + (f" (the trace counts {in_trace:,})" if in_trace not in (None, figures.input_tokens) else "")
        + (f", {figures.output_tokens:,} out" if has_output else ""),
        "Throughput": f"{rates[Rate.REQUESTS]} requests/s, {rates[Rate.INPUT]} input"
        + (f" and {rates[Rate.OUTPUT]} output" if has_output else "")
        + " tokens/s",
    }
    if report.slo:
        lines["Goodput"] = f"{rates[Rate.GOODPUT]} requests/s; {percent(figures.attainment)} met {report.slo}"
    if has_output or figures.cache_hit_rate is not None:
        lines["Cache"] = cache_line(figures.cache_hit_rate, figures.ideal_cache_hit_rate, report.findings.cache)
    if total_ms := sum(report.phases.values()):
        shares = (f"{ms / total_ms:.0%} {name}" for name, ms in phases(report).items() if ms >= total_ms / 200)
        lines["Sessions"] = f"{number(total_ms / 1e3)} s on average: {', '.join(shares)}"
    return lines


def cache_line(hit: float | None, ideal: float | None, state: CacheState) -> str:
    found = "hit rate not reported" if hit is None else f"{percent(hit)} of prompt tokens hit"
    return f"{found}{'' if ideal is None else f' (ideal {percent(ideal)})'}{_CACHE_STATES[state]}"


def phases(report: Report) -> dict[str, float]:
    renamed = {} if report.figures.has(Latency.TTFT) else {Phase.FIRST_TOKENS: "replies"}
    return {renamed.get(phase, phase.label): ms for phase, ms in report.phases.items()}


def latency_table(report: Report, percentiles: Sequence[str] = ()) -> Table:
    """Without the latencies that have no sample, or would only repeat another."""
    figures, statistics = report.figures, ["mean", *(percentiles or _PERCENTILES), "max"]
    repeats = {
        Latency.TTFA: figures.latencies[Latency.TTFA] == figures.latencies[Latency.TTFT],
        Latency.SESSION: not report.phases,
    }
    rows = [
        [latency.label[0].upper() + latency.label[1:]]
        + [figure(figures, LatencyMetric(statistic, latency)) for statistic in statistics]
        for latency in Latency
        if figures.has(latency) and not repeats.get(latency)
    ]
    return Table("Latency, ms", ["", *statistics], rows)


def detail_tables(report: Report) -> list[Table]:
    tables = []
    if (steady := report.steady) and steady.figures.completed:
        title = f"Without ramp-up and drain: {number(steady.start_s)} to {number(steady.end_s)} s (latencies in ms)"
        tables.append(groups_table(title, "", {"steady": steady.figures}))
    runs = {Path(run.path).name: run.figures for run in report.runs}
    has_reuse = bool(report.figures.ideal_cache_hit_rate)
    for kind, groups in (*report.groups.items(), ("run", runs)):
        if len(groups) > 1:
            tables.append(groups_table(f"By {kind} (latencies in ms)", kind, groups, has_reuse))
    if report.findings.errors:
        tables.append(errors_table("Errors by cause", report.findings.errors))
    return tables


def groups_table(title: str, kind: str, groups: Mapping[str, Figures], with_cache: bool = False) -> Table:
    """One line for each set of figures, without the columns that none of them has."""
    lines = groups.values()
    streamed = any(each.has(Latency.TTFT) for each in lines)
    generated = any(each.output_tokens for each in lines)
    stand_ins = {"E2E\np99": streamed, "input\ntokens/s": generated}  # each is left out where its better is there
    columns = {"ok": [f"{each.completed:,}" for each in lines], "failed": [f"{each.failed:,}" for each in lines]}
    for name, metric in _OF_A_GROUP.items():
        if any(each.completed and each.has(metric) for each in lines) and not stand_ins.get(name):
            columns[name] = [figure(each, metric) for each in lines]
    shares = {
        "cache\nhit": [each.cache_hit_rate for each in lines if with_cache],
        "ideal\nhit": [each.ideal_cache_hit_rate for each in lines if with_cache],
        "met\nSLO": [each.attainment for each in lines],
    }
    columns |= {name: [*map(percent, values)] for name, values in shares.items() if set(values) - {None}}
    return Table(title, [kind, *columns], [[*cells] for cells in zip(groups, *columns.values(), strict=True)])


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
