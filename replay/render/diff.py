"""A diff as tables, and those in the terminal."""

from replay.analyze.diff import Change, Diff, Gate, Verdict
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.render.report import describe, errors_table
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, change, number
from replay.render.terminal import print_caveats, print_line, print_table

_USUAL_LATENCIES = Latency.TTFT, Latency.TPOT, Latency.ITL, Latency.E2E
_USUAL: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in _USUAL_LATENCIES for statistic in ("mean", "median", "p99")),
    *(Rate.REQUESTS, Rate.OUTPUT, Rate.GOODPUT),
)
_UNITS: dict[Metric, str] = {Rate.REQUESTS: "req/s", Rate.GOODPUT: "req/s", Rate.OUTPUT: "tok/s", Rate.TOTAL: "tok/s"}


def print_diff(diff: Diff) -> None:
    """The warnings to stderr, then the figures to stdout, ending with the conclusion."""
    print_caveats(diff.warnings)
    for label, text in facts(diff).items():
        print_line(f"{label:<8} {text}")
    for table in (metrics_table(diff), *detail_tables(diff)):
        print_table(table)
    print_line()
    print_caveats([], diff.notes)
    print_line(diff.conclusion, "bold")


def facts(diff: Diff) -> dict[str, str]:
    lines = {
        side.label: f"{describe(side.path, len(side.runs), side.findings.metadata.settings)}: "
        f"{side.totals.completed:,} ok, {side.totals.failed:,} failed, "
        f"{side.totals.total_output_tokens:,} output tokens, cache {side.findings.cache}"
        for side in (diff.a, diff.b)
    }
    if (pairs := diff.pairs) and pairs.outputs_compared:
        lines["Outputs"] = f"{pairs.outputs_differ:,} of {pairs.outputs_compared:,} differ"
    return lines


def gate_sentence(gate: Gate) -> str:
    if gate.tripped:
        return f"The gate failed: {'; '.join(gate.tripped)}."
    return f"The gate passed{', but could not judge ' if gate.unjudged else ''}{', '.join(gate.unjudged)}."


def shown_changes(diff: Diff) -> dict[Metric, Change]:
    """The usual metrics and the gated ones. Any other with a verdict is added unless a relative already shows it."""
    shown = {*_USUAL, *(diff.gate.limits if diff.gate else ())} & diff.changes.keys()

    def finding(metric: Metric) -> tuple[Latency | None, Verdict]:
        return None if isinstance(metric, Rate) else metric.latency, diff.changes[metric].verdict

    told = set(map(finding, shown))
    return {
        metric: each
        for metric, each in diff.changes.items()
        if metric in shown or (each.verdict is not Verdict.UNCLEAR and finding(metric) not in told)
    }


def metrics_table(diff: Diff) -> Table:
    changes = shown_changes(diff)
    rows = [
        [
            f"{metric.label}{WEAK * each.weak}, {_UNITS.get(metric, 'ms')}",
            *(number(each.a), number(each.b), change(each.change)),
            NONE if each.low is None else f"{change(each.low)} to {change(each.high)}",
            each.verdict,
        ]
        for metric, each in changes.items()
    ]
    caption = WEAK_NOTE if any(each.weak for each in changes.values()) else ""
    return Table("B against A", ["", "A", "B", "change", "95% interval", "verdict"], rows, (0, 5), caption)


def detail_tables(diff: Diff) -> list[Table]:
    tables = []
    if pairs := diff.pairs:
        where = [
            ["" if index else kind.replace("_", " "), name, f"{size:,}", *map(change, changes.values())]
            for kind, groups in pairs.groups().items()
            if len(groups) > 1
            for index, (name, size, changes) in enumerate(groups)
        ]
        movers = [
            [
                *(str(columns["request_id"]), _count(columns["input_tokens"]), _count(columns["output_tokens"])),
                *map(number, latencies[Latency.TTFT] + latencies[Latency.E2E]),
            ]
            for columns, latencies in pairs.moved_most()
        ]
        header = ["by", "", "requests", *(latency.label for latency in pairs.a)]
        tables.append(Table("Where it changed (median change of a request)", header, where, (0, 1)))
        header = ["request", "in", "out", "TTFT A", "TTFT B", "E2E A", "E2E B"]
        tables.append(Table("Requests that moved most, ms", header, movers, ()))
    tables += [errors_table(f"Failures of {side.label}", side.findings.errors) for side in (diff.a, diff.b)]
    return [table for table in tables if table.rows]


def _count(tokens: int | None) -> str:
    return NONE if tokens is None else f"{tokens:,}"
