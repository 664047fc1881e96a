"""A diff as tables, and those in the terminal."""

from typing import Any

from replay.analyze.caveats import Caveat
from replay.analyze.diff.comparison import metric_name
from replay.analyze.report import Failure
from replay.render.report import describe, errors_table
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, change, number
from replay.render.terminal import print_caveats, print_line, print_table
from replay.trace.metadata import RunMetadata

Diff = dict[str, Any]

_USUAL = (
    *(f"{statistic}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2el") for statistic in ("mean", "median", "p99")),
    *("request_throughput", "output_throughput", "request_goodput"),
)
_UNITS = {"request": "req/s", "output": "tok/s", "total": "tok/s"}


def print_diff(document: Diff) -> None:
    """The warnings to stderr, then the figures to stdout, ending with the conclusion."""
    print_caveats(caveats_in(document))
    for label, text in facts(document).items():
        print_line(f"{label:<8} {text}")
    for table in (metrics_table(document), *detail_tables(document)):
        print_table(table)
    print_line()
    print_caveats([], document["notes"])
    print_line(document["conclusion"], "bold")


def facts(document: Diff) -> dict[str, str]:
    lines = {}
    for name in "ab":
        side = document[name]
        run = describe(side["path"], len(side["runs"]), RunMetadata.read(side).settings)
        lines[name.upper()] = (
            f"{run}: {side['completed']:,} ok, {side['failed']:,} failed, "
            f"{side['total_output_tokens']:,} output tokens, cache {side['cache']}"
        )
    if (pairs := document["pairs"]) and pairs["outputs_compared"]:
        lines["Outputs"] = f"{pairs['outputs_differ']:,} of {pairs['outputs_compared']:,} differ"
    return lines


def gate_sentence(gate: dict[str, Any]) -> str:
    if not gate["passed"]:
        return f"The gate failed: {'; '.join(gate['tripped'])}."
    return f"The gate passed{', but could not judge ' if gate['unjudged'] else ''}{', '.join(gate['unjudged'])}."


def shown_metrics(document: Diff) -> dict[str, dict[str, Any]]:
    """The usual metrics and the gated ones. Any other with a verdict is added unless a relative already shows it."""
    metrics = document["metrics"]
    shown = {*_USUAL, *(document["gate"]["limits"] if document["gate"] else ())} & metrics.keys()

    def finding(key: str) -> tuple[str, str]:
        return key.split("_")[-2] if key.endswith("_ms") else "rate", metrics[key]["verdict"]

    told = set(map(finding, shown))
    return {
        key: metric
        for key, metric in metrics.items()
        if key in shown or (metric["verdict"] != "unclear" and finding(key) not in told)
    }


def metrics_table(document: Diff) -> Table:
    metrics = shown_metrics(document)
    rows = [
        [
            f"{metric_name(key)}{WEAK * metric['weak']}, {_UNITS.get(key.split('_')[0], 'ms')}",
            number(metric["a"]),
            number(metric["b"]),
            change(metric["change"]),
            NONE if metric["low"] is None else f"{change(metric['low'])} to {change(metric['high'])}",
            metric["verdict"],
        ]
        for key, metric in metrics.items()
    ]
    caption = WEAK_NOTE if any(metric["weak"] for metric in metrics.values()) else ""
    return Table("B against A", ["", "A", "B", "change", "95% interval", "verdict"], rows, (0, 5), caption)


def detail_tables(document: Diff) -> list[Table]:
    tables = []
    if pairs := document["pairs"]:
        where = [
            [kind.replace("_", " ") if index == 0 else "", group["group"], f"{group['count']:,}"]
            + [change(group[name]) for name in ("ttft", "tpot", "e2el")]
            for kind, groups in pairs["by"].items()
            if len(groups) > 1
            for index, group in enumerate(groups)
        ]
        movers = [
            [str(each["request_id"]), *(_count(each[f"{name}_tokens"]) for name in ("input", "output"))]
            + [number(each[key][side]) for key in ("ttft_ms", "e2el_ms") for side in "ab"]
            for each in pairs["moved_most"]
        ]
        header = ["by", "", "requests", "TTFT", "TPOT", "E2E"]
        tables.append(Table("Where it changed (median change of a request)", header, where, (0, 1)))
        header = ["request", "in", "out", "TTFT A", "TTFT B", "E2E A", "E2E B"]
        tables.append(Table("Requests that moved most, ms", header, movers, ()))
    tables += [
        errors_table(f"Failures of {name.upper()}", [Failure(**each) for each in document[name]["errors"]])
        for name in "ab"
    ]
    return [table for table in tables if table.rows]


def _count(tokens: int | None) -> str:
    return NONE if tokens is None else f"{tokens:,}"


def caveats_in(document: dict[str, Any]) -> list[Caveat]:
    return [Caveat(each["code"], each["message"]) for each in document["warnings"]]
