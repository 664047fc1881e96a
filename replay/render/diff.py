"""A diff as tables, and those in the terminal."""

from replay.analyze.diff import MOST_RUNS_NEEDED, Change, Diff, Gate, Reason, State, Verdict
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.render.report import cache_line, describe, errors_table
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, change, number, percent
from replay.render.terminal import print_caveats, print_line, print_table

_USUAL_LATENCIES = Latency.TTFT, Latency.TTFA, Latency.TPOT, Latency.ITL, Latency.E2E, Latency.SESSION
_USUAL: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in _USUAL_LATENCIES for statistic in ("mean", "median", "p99")),
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT, Rate.GOODPUT),
)
_EXCUSES: dict[Reason | None, str] = {  # for an `unclear` beside an interval that looks clear
    Reason.CLIENT: " (client)",
    Reason.A_LOST: " (A lost more)",
    Reason.B_LOST: " (B lost more)",
}
_UNITS: dict[Metric, str] = {rate: "req/s" if rate in (Rate.REQUESTS, Rate.GOODPUT) else "tok/s" for rate in Rate}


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
    lines = {}
    for side in diff.a, diff.b:
        totals = side.totals
        output = "" if Rate.INPUT in diff.telling else f" and {totals.total_output_tokens:,} output"
        tokens = f"{totals.total_input_tokens:,} input{output}"
        run = describe(side.path, len(side.runs), side.findings.metadata.settings)
        lines[side.label] = f"{run}: {totals.completed:,} ok, {totals.failed:,} failed, {tokens} tokens"
        lines[f"Cache {side.label}"] = cache_line(*side.hit_rates, side.findings.cache)
    lines = dict(sorted(lines.items()))
    if (pairs := diff.pairs) and pairs.outputs_compared:
        lines["Outputs"] = f"{pairs.outputs_differ:,} of {pairs.outputs_compared:,} differ"
    return lines


def gate_sentence(gate: Gate) -> str:
    if gate.state is State.PASSED:
        return "The gate passed."
    why, needed = "; ".join(gate.texts(gate.state)), gate.runs_needed
    if gate.state is State.FAILED:
        return f"The gate failed: {why}."
    if needed is None:
        return f"The gate is inconclusive: {why}."
    cure = f"About {needed} runs a side would decide; `replay ab --runs {needed}` makes them"
    if needed >= MOST_RUNS_NEEDED:
        cure = f"It would take {needed} runs a side or more: use a longer trace, a quieter machine or another limit"
    return f"The gate is inconclusive: {why}. {cure}."


def shown_changes(diff: Diff) -> dict[Metric, Change]:
    """The usual metrics and the gated ones. Any other with a verdict is added unless a relative already shows it."""
    telling = diff.telling
    shown = (telling.keys() & _USUAL) | {*(diff.gate.limits if diff.gate else ())}

    def finding(metric: Metric) -> tuple[Latency | None, Verdict]:
        return None if isinstance(metric, Rate) else metric.latency, diff.changes[metric].verdict

    told = set(map(finding, shown))
    return {
        metric: each
        for metric, each in diff.changes.items()
        if metric in shown
        or (metric in telling and each.verdict is not Verdict.UNCLEAR and finding(metric) not in told)
    }


def metrics_table(diff: Diff) -> Table:
    changes = shown_changes(diff)
    rows = [
        [
            f"{metric.label}{WEAK * each.weak}, {_UNITS.get(metric, 'ms')}",
            *(number(each.a), number(each.b), change(each.change)),
            NONE if each.low is None else f"{change(each.low)} to {change(each.high)}",
            each.verdict + _EXCUSES.get(each.reason, ""),
        ]
        for metric, each in changes.items()
    ]
    caption = WEAK_NOTE if any(each.weak for each in changes.values()) else ""
    return Table("B against A", ["", "A", "B", "change", "95% interval", "verdict"], rows, (0, 5), caption)


def detail_tables(diff: Diff) -> list[Table]:
    phases = [[phase.label, number(a), number(b), f"{b - a:+z,.0f}"] for phase, (a, b) in diff.phases.items()]
    tables = [Table("Where a conversation's time went (mean, ms)", ["", "A", "B", "B - A"], phases), _cache_table(diff)]
    if pairs := diff.pairs:
        known = [latency for latency in pairs.a if LatencyMetric("mean", latency) in diff.telling]
        where = [
            ["" if index else kind.replace("_", " "), name, f"{size:,}", *(change(changes[each]) for each in known)]
            for kind, groups in pairs.groups().items()
            if len(groups) > 1
            for index, (name, size, changes) in enumerate(groups)
        ]
        header = ["by", "", "requests", *(latency.label for latency in known)]
        tables.append(Table("Where it changed (median change of a request)", header, where, (0, 1)))

        timed = [latency for latency in known if latency is not Latency.TPOT]
        sizes = {"in": "input_tokens"} | ({"out": "output_tokens"} if Rate.OUTPUT in diff.telling else {})
        movers = [
            [
                *(str(columns["request_id"]), *(_count(columns[size]) for size in sizes.values())),
                *(number(ms) for latency in timed for ms in latencies[latency]),
            ]
            for columns, latencies in pairs.moved_most()
        ]
        header = ["request", *sizes, *(f"{latency.label} {side}" for latency in timed for side in "AB")]
        tables.append(Table("Requests that moved most, ms", header, movers, ()))
    tables += [errors_table(f"Failures of {side.label}", side.findings.errors) for side in (diff.a, diff.b)]
    return [table for table in tables if table.rows]


def _cache_table(diff: Diff) -> Table:
    a, b = diff.a.hit_rates_by_turn, diff.b.hit_rates_by_turn
    rows = [
        [turn, *map(percent, (a[turn].cache_hit_rate, b[turn].cache_hit_rate, a[turn].ideal_cache_hit_rate))]
        for turn in a
        if turn in b and (a[turn].cache_hit_rate, b[turn].cache_hit_rate) != (None, None)
    ]
    return Table("Cache hit rate by turn", ["turn", "A", "B", "ideal"], rows)


def _count(tokens: int | None) -> str:
    return NONE if tokens is None else f"{tokens:,}"
