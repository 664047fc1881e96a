"""A sweep in the terminal."""

from typing import Any

from replay.render.diff import caveats_in
from replay.render.table import WEAK, WEAK_NOTE, Table, number, percent
from replay.render.terminal import print_caveats, print_line, print_table


def print_sweep(document: dict[str, Any]) -> None:
    """The table to stdout, the warnings to stderr, and last the conclusion."""
    levels = document["levels"]
    table = levels_table(levels, "rate" if "rate" in levels[0] else "concurrency")
    print_table(table)
    weak = any(cell.endswith(WEAK) for row in table.rows for cell in row)
    print_line(f"Latencies are in ms.{f' {WEAK_NOTE}' if weak else ''}", "dim")
    print_line()
    print_caveats(caveats_in(document))
    print_line(document["conclusion"], "bold")


def groups_table(title: str, kind: str, groups: dict[str, dict[str, Any]]) -> Table:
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


def levels_table(levels: list[dict[str, Any]], load: str) -> Table:
    """A sweep's levels, each with the codes of its warnings."""
    outcomes = {True: "met", False: "missed", None: "unknown"}
    judged = any("meets_slo" in level for level in levels)
    table = groups_table("Levels", load, {str(index): level for index, level in enumerate(levels)})
    for cells, level in zip(table.rows, levels, strict=True):
        cells[0] = f"{level[load]:g}"
        cells += [outcomes[level.get("meets_slo")]] * judged + [", ".join(each["code"] for each in level["warnings"])]
    header = [*table.header, *["verdict"] * judged, "warnings"]
    return Table(table.title, header, table.rows, (0, *range(len(table.header), len(header))))


def figure(summary: dict[str, Any], key: str) -> str:
    return number(summary[key]) + WEAK * (key in summary["weak"])
