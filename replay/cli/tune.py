"""`replay tune`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replay.cli.config import Configurable, own_table
from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, Details, Html, Json, Url, option, takes
from replay.cli.options import settings_flags
from replay.cli.output import Form, check_outputs, show, write_page, write_text
from replay.cli.study import Force, Output, level_flags
from replay.settings import Settings

if TYPE_CHECKING:
    from replay.study.sweep import SweepPlan

app = typer.Typer()


class _WithGrid(Configurable):
    own_tables = ("grid",)


@app.command(cls=_WithGrid, epilog="Example: replay tune study.toml -o tuned --html tuned.html")
@takes("settings", settings_flags)
@takes("sweep_plan", level_flags)
def tune(
    config: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="These flags, and a table `grid` of values.")],
    output: Output,
    trace: Annotated[Path, option(MAIN, "TRACE", "The trace to replay.")],
    launch: Annotated[str, option(MAIN, "COMMAND", "Starts the server, with a {name} for each name of the grid.")],
    sweep_plan: "SweepPlan",
    settings: Settings,
    url: Url = None,
    dry_run: Annotated[bool, option(MAIN, "", "List the trials, and start nothing.", "--dry-run")] = False,
    force: Force = False,
    details: Details = False,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Start a server in each configuration of a grid, and find the one that holds the most within an SLO.

    Run it again to go on from where it stopped. Exits 1 if there is none.
    """
    from replay.cli.live import live_view
    from replay.render.documents import as_json as document_of
    from replay.render.terminal import print_line
    from replay.render.tune import tune_view
    from replay.study.grid import candidates_of
    from replay.study.server import ServerCommand
    from replay.study.tune import TunePlan, tune
    from replay.study.tune_folder import FINDINGS, open_tune_folder, start_afresh
    from replay.trace.read import TraceFile

    candidates = candidates_of(own_table(config, "grid"), ServerCommand.parse(launch))
    plan = TunePlan(trace, output, replace(settings, url=url, load=sweep_plan.any_level), sweep_plan, candidates, force)
    TraceFile(trace).verify()
    if dry_run:
        if as_json:
            return print_json({"trials": [{"values": x.values, "command": x.command.shown} for x in candidates]})
        for candidate in candidates:
            print_line(f"{candidate.name}  {candidate.command.shown}")
        return

    findings = output / FINDINGS
    with open_tune_folder(plan) as folder:
        check_outputs([html], force or bool(html and folder.made(html)), [trace])
        if force:
            start_afresh(plan, folder)
        with live_view() as watcher:
            found = tune(plan, watcher)
        with folder.making(findings):
            write_text(findings, json.dumps(document_of(found), indent=2), [trace])
        say(f"Results are in {output}.")
        show(found, tune_view(found), Form.of(as_json, details=details))
        if html:
            check_outputs([html], force or folder.made(html))  # one may have appeared meanwhile
            with folder.making(html, force=True):
                write_page(html, tune_view(found, with_charts=True), [trace])
            say(f"Wrote {html}")
    raise typer.Exit(0 if found.best else 1)
