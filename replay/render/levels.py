"""A sweep in the terminal."""

from collections.abc import Sequence

from replay.analyze.capacity import Sweep
from replay.analyze.report import Report
from replay.render.report import groups_table
from replay.render.table import WEAK, WEAK_NOTE, Table
from replay.render.terminal import print_caveats, print_line, print_table

OUTCOMES = {True: "met", False: "missed", None: "unknown"}


def print_sweep(sweep: Sweep) -> None:
    """The table to stdout, the warnings to stderr, and last the conclusion."""
    table = levels_table(sweep)
    print_table(table)
    weak = any(cell.endswith(WEAK) for row in table.rows for cell in row)
    print_line(f"Latencies are in ms.{f' {WEAK_NOTE}' if weak else ''}", "dim")
    print_line()
    print_caveats(sweep.warnings)
    print_line(sweep.conclusion, "bold")


def levels_table(sweep: Sweep) -> Table:
    """Each level, with the codes of its warnings."""
    judged = sweep.goal is not None
    table = groups_table("Levels", sweep.axis, {f"{step.load:.15g}": step.report.figures for step in sweep.steps})
    for cells, step in zip(table.rows, sweep.steps, strict=True):
        cells += [OUTCOMES[step.meets_slo]] * judged + [", ".join(each.code for each in step.report.findings.warnings)]
    header = [*table.header, *["verdict"] * judged, "warnings"]
    return Table(table.title, header, table.rows, (0, *range(len(table.header), len(header))))


def server_and_dates(runs: Sequence[Report]) -> tuple[str, str]:
    """Each is empty where the files do not say."""
    run, dates = runs[0].findings.metadata, sorted(filter(None, (each.findings.date for each in runs)))
    server = " at ".join(filter(None, (run.settings.model, ", ".join(run.settings.urls))))
    engine = f" ({run.server.engine})" if run.server.engine else ""
    return server + engine, " to ".join(dict.fromkeys(dates[:1] + dates[-1:]))
