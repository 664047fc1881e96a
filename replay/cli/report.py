"""`replay report` and `replay diff`."""

from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, OUTPUT, Force, Html, Json, MaxRegression, Slo, option
from replay.errors import InputError
from replay.trace.output import check_output

app = typer.Typer()


@app.command(epilog="Example: replay report result.parquet --slo ttft=500ms,tpot=50ms --html report.html")
def report(
    result: Annotated[Path, typer.Argument(metavar="RESULT|DIR", help="A result, or a folder of repeats.")],
    slo: Slo = None,
    window: Annotated[
        str | None, option(MAIN, "START,END", "The steady window, in seconds. Default: all but ramp-up and drain.")
    ] = None,
    json: Json = False,
    html: Html = None,
    csv: Annotated[Path | None, option(OUTPUT, "FILE", "Also write one line a request.")] = None,
    force: Force = False,
) -> None:
    """Show a result's latency, throughput and warnings."""
    from replay.analyze.report.summary import summarize
    from replay.render.csv import write_csv
    from replay.render.html import write_report_html
    from replay.render.report import print_report
    from replay.render.terminal import print_caveats

    _check_outputs([html, csv], force)
    summary = summarize(result, slo=slo, window_s=None if window is None else _parse_window(window))
    if json:
        print_json(summary)
        print_caveats(summary["warnings"], summary["notes"])
    else:
        print_report(summary)
    for path, write in (html, write_report_html), (csv, write_csv):
        if path:
            write(summary, path)
            say(f"Wrote {path}")


@app.command(epilog="Example: replay diff before.parquet after.parquet --max-regression p99_ttft_ms=5%")
def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline: a result, or a folder of repeats.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What to compare with it.")],
    max_regression: MaxRegression = None,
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
    from replay.analyze.diff.comparison import diff
    from replay.render.diff import gate_sentence, print_diff
    from replay.render.html import write_diff_html
    from replay.render.markdown import diff_markdown
    from replay.render.terminal import print_caveats

    if json and markdown:
        raise InputError("--json and --markdown both print to stdout. Choose one.")
    _check_outputs([html], force)
    document = diff(a, b, slo=slo, max_regression=max_regression or (), allow_different=allow_different)
    if json:
        print_caveats(document["warnings"], document["notes"])
        print_json(document)
    elif markdown:
        print_caveats(document["warnings"])
        print(diff_markdown(document))
    else:
        print_diff(document)
    if html:
        write_diff_html(document, html)
        say(f"Wrote {html}")
    if gate := document["gate"]:
        say(gate_sentence(gate))
        raise typer.Exit(0 if gate["passed"] else 1)


def _check_outputs(paths: list[Path | None], force: bool) -> None:
    wanted = [path for path in paths if path]
    if len({path.resolve() for path in wanted}) < len(wanted):
        raise InputError(f"--html and --csv both name {wanted[0]}. Give each a file of its own.")
    for path in wanted:
        if path.suffix == ".parquet":
            raise InputError(f"{path} is named like a result, which a report must not replace. Choose another name.")
        check_output(path, force)


def _parse_window(text: str) -> tuple[float, float]:
    try:
        first, last = (part.strip().removesuffix("s") for part in text.replace(":", ",").split(","))
        start, end = float(first or 0), float(last or "inf")
    except ValueError:
        start = end = 0
    if not 0 <= start < end:
        raise InputError(f"--window {text!r} is not START,END in seconds, with START first. Write it like 10,60.")
    return start, end
