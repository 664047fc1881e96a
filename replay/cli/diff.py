"""`replay diff`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, OUTPUT, Force, Html, Json, MaxRegression, Slo, option
from replay.cli.report import check_outputs, write_text
from replay.errors import InputError

if TYPE_CHECKING:
    from replay.analyze.diff import Diff, Gate

app = typer.Typer()

Strict = Annotated[bool, option(MAIN, "", "Exit 3 if --max-regression can be neither passed nor failed.", "--strict")]


@app.command(epilog="Example: replay diff before.parquet after.parquet --max-regression p99_ttft_ms=5%")
def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline: a result, or a folder of repeats.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What to compare with it.")],
    max_regression: MaxRegression = None,
    strict: Strict = False,
    slo: Slo = None,
    allow_different: Annotated[
        bool, option(MAIN, "", "Compare results of different requests.", "--allow-different")
    ] = False,
    json: Json = False,
    markdown: Annotated[bool, option(OUTPUT, "", "Print Markdown, for a pull request.", "--markdown")] = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Say whether B is slower than A, by how much, where, and how sure that is."""
    from replay.analyze.diff import diff
    from replay.render.diff import gate_sentence, print_diff
    from replay.render.markdown import diff_markdown
    from replay.render.terminal import print_caveats

    if json and markdown:
        raise InputError("--json and --markdown both print to stdout. Choose one.")
    check_strict(strict, max_regression)
    check_outputs([html], force)
    found = diff(a, b, slo=slo, max_regression=max_regression or (), allow_different=allow_different)
    if html:
        write_diff_html(found, html)
    if json:
        print_caveats(found.warnings, found.notes)
        print_json(found.as_json())
    elif markdown:
        print_caveats(found.warnings)
        print(diff_markdown(found))
    else:
        print_diff(found)
    if html:
        say(f"Wrote {html}")
    if found.gate:
        say(gate_sentence(found.gate))
        exit_by([found.gate], strict)


def check_strict(strict: bool, max_regression: list[str] | None) -> None:
    if strict and not max_regression:
        raise InputError("--strict needs a gate. Add a limit, such as --max-regression p99_ttft_ms=5%.")


def exit_by(gates: Iterable["Gate"], strict: bool) -> None:
    from replay.analyze.diff import State

    states = {gate.state for gate in gates}
    raise typer.Exit(1 if State.FAILED in states else 3 if strict and State.INCONCLUSIVE in states else 0)


def write_diff_html(diff: "Diff", path: Path) -> None:
    from replay.analyze.diff import diff_charts
    from replay.render.diff_page import diff_page

    write_text(path, diff_page(diff, *diff_charts(diff)))
