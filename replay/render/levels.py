"""A sweep in the terminal."""

from typing import Any

from replay.render.report import levels_table
from replay.render.table import WEAK, WEAK_NOTE
from replay.render.terminal import print_caveats, print_line, print_table


def print_sweep(document: dict[str, Any]) -> None:
    """The table to stdout, the warnings to stderr, and last the conclusion."""
    levels = document["levels"]
    table = levels_table(levels, "rate" if "rate" in levels[0] else "concurrency")
    print_table(table)
    weak = any(cell.endswith(WEAK) for row in table.rows for cell in row)
    print_line(f"Latencies are in ms.{f' {WEAK_NOTE}' if weak else ''}", "dim")
    print_line()
    print_caveats(document["warnings"])
    print_line(document["conclusion"], "bold")
