"""`replay report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replay import units
from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, OUTPUT, Force, Html, Json, Slo, option, share
from replay.errors import InputError, ReplayError
from replay.trace.output import atomic_output, check_output

if TYPE_CHECKING:
    from replay.analyze.report import Report

app = typer.Typer()


@app.command(epilog="Example: replay report result.parquet --slo ttft=500ms,tpot=50ms --html report.html")
def report(
    result: Annotated[Path, typer.Argument(metavar="RESULT|DIR", help="A result, or a folder of repeats.")],
    slo: Slo = None,
    window: Annotated[
        str | None, option(MAIN, "START,END", "The steady window, in seconds. Default: all but ramp-up and drain.")
    ] = None,
    attainment: Annotated[
        str | None, option(MAIN, "SHARE", "Exit 1 if fewer requests than this meet the SLO, such as 99%.")
    ] = None,
    percentiles: Annotated[
        str | None, option(OUTPUT, "50,99.9", "The percentiles to show. JSON gains them too.", "--percentiles")
    ] = None,
    json: Json = False,
    html: Html = None,
    csv: Annotated[Path | None, option(OUTPUT, "FILE", "Also write one line a request.")] = None,
    force: Force = False,
) -> None:
    """Show a result's latency, throughput and warnings."""
    check_outputs([html, csv], force)
    if attainment is not None and slo is None:
        raise InputError("--attainment is the share of requests that must meet an SLO. Add one, like --slo ttft=500ms.")
    least = None if attainment is None else share("--attainment", attainment)
    shown = show_report(result, json, slo, html, csv, window, percentiles)
    if least is not None:
        _gate(shown, least)


def show_report(
    result: Path,
    as_json: bool,
    slo: str | None = None,
    html: Path | None = None,
    csv: Path | None = None,
    window: str | None = None,
    percentiles: str | None = None,
) -> "Report":
    """Writes the files, which `check_outputs` has allowed, and then prints."""
    from replay.analyze import slo as slos
    from replay.analyze.batch import read_batches
    from replay.analyze.distribution import parse_percentiles
    from replay.analyze.report import report_on
    from replay.analyze.runs import open_runs
    from replay.render.csv import CSV_COLUMNS, write_csv
    from replay.render.report import print_report
    from replay.render.terminal import print_caveats

    window_s = None if window is None else _parse_window(window)
    quantiles = {} if percentiles is None else parse_percentiles(percentiles)
    report = report_on(result, None if slo is None else slos.Slo.parse(slo), window_s, quantiles)
    if html:
        write_text(html, _page(report, [*quantiles]))
    if csv:
        with atomic_output(csv) as temporary, temporary.open("w", encoding="utf-8", newline="") as out:
            write_csv(out, {file.path.name: read_batches(file, CSV_COLUMNS) for file in open_runs(result)}, report.slo)
    if as_json:
        print_json(report.as_json())
        print_caveats(report.findings.warnings, report.findings.notes)
    else:
        print_report(report, [*quantiles])
    for path in filter(None, (html, csv)):
        say(f"Wrote {path}")
    return report


def _page(report: "Report", percentiles: list[str]) -> str:
    from replay.analyze.charts import run_charts, slowest_conversation
    from replay.analyze.explain import explain_run
    from replay.analyze.requests import load_requests
    from replay.analyze.runs import open_runs
    from replay.render.explain_page import explain_sections
    from replay.render.report_page import report_page

    files = open_runs(report.path)
    requests = load_requests(files[0])
    conversation = slowest_conversation(files[0], requests) if report.phases else None
    why = explain_sections(explain_run(files[0], (report.runs or [report])[0]), first_of=len(files))
    return report_page(report, run_charts(files, requests), conversation, percentiles, why)


def _gate(report: "Report", least: float) -> None:
    from replay.analyze.caveats import Code
    from replay.render.table import percent

    met = f"{percent(report.figures.attainment)} of the requests met {report.slo}, and {least * 100:.10g}% must"
    if report.findings.has(Code.PARTIAL):
        raise ReplayError(f"The gate failed: the run was cut short. Until then, {met}.")
    if report.slo_unjudged:
        raise ReplayError(
            "The gate failed: no reply has a TPOT, so the limit on it cannot be judged. Limit e2e instead."
        )
    if round(report.figures.attainment or 0, 12) < least:
        raise ReplayError(f"The gate failed: {met}.")
    say(f"The gate passed: {met}.")


def write_text(path: Path, text: str) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(text, "utf-8")


def check_outputs(paths: list[Path | None], force: bool) -> None:
    wanted = [path for path in paths if path]
    if len({path.resolve() for path in wanted}) < len(wanted):
        raise InputError(f"--html and --csv both name {wanted[0]}. Give each a file of its own.")
    for path in wanted:
        if path.suffix == ".parquet":
            raise InputError(f"{path} is named like a result, which a report must not replace. Choose another name.")
        check_output(path, force)


def _parse_window(text: str) -> tuple[float, float]:
    try:
        return units.span_s(text)
    except ValueError as error:
        raise InputError(f"--window {text!r} is not START,END: {error}. Write it like 10,60 or 30s,5min.") from None
