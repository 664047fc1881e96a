"""`replay ab` and `replay sweep`."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from replay.cli import flags
from replay.cli.config import Config, Configurable
from replay.cli.console import print_json, say
from replay.cli.diff import Strict, check_strict, exit_by, write_diff_page
from replay.cli.flags import (
    MAIN,
    OUTPUT,
    Details,
    Html,
    Json,
    Junit,
    Markdown,
    MaxErrorRate,
    MaxRegression,
    Slo,
    Trace,
    Url,
    option,
    share,
    takes,
)
from replay.cli.options import load_flags, settings_flags
from replay.cli.output import Form, show, write_junit, write_page
from replay.errors import InputError, ReplayError
from replay.settings import Load, Settings

if TYPE_CHECKING:
    from replay.analyze.diff import Diff
    from replay.study.sweep import SweepPlan

app = typer.Typer()

_LEVELS = "Levels"
_BETWEEN_URLS = re.compile(r",\s*(?=https?://|[\w.-]+:\d+(?:[/,]|$)|\[)")  # a password or a query may hold a comma too
Number = TypeVar("Number", int, float)
Output = Annotated[Path, option(MAIN, "DIR", "Where the results go. Those it has are kept.", "-o", "--output")]
Sides = Annotated[
    list[str],
    option(MAIN, "URL[,URL]", "Once for each side, the baseline first. Commas join a fleet.", "--url", "--base-url"),
]
Force = Annotated[bool, option(OUTPUT, "", "Delete the results that replay made in DIR, and start afresh.", "--force")]


@app.command(
    cls=Configurable, epilog="Example: replay ab chat.parquet --url http://old:8000 --url http://new:8000 -o upgrade"
)
@takes("settings", settings_flags)
@takes("load", load_flags)
def ab(
    trace: Trace,
    urls: Sides,
    output: Output,
    load: Load,
    settings: Settings,
    model: Annotated[list[str] | None, option(MAIN, "NAME", "Once, or once for each --url. Default: its only.")] = None,
    endpoint: Annotated[list[str] | None, option(MAIN, "API", "Likewise. Default: each row's.")] = None,
    api_key_env: Annotated[list[str] | None, option(MAIN, "NAME", "Likewise: the variable that holds a key.")] = None,
    launch: Annotated[list[str] | None, option(MAIN, "COMMAND", "Likewise: starts the server for each run.")] = None,
    runs: Annotated[int, option(MAIN, "N", "Runs on each server.", show_default=True)] = 5,
    force: Force = False,
    max_regression: MaxRegression = None,
    strict: Strict = False,
    max_error_rate: MaxErrorRate = "1%",
    slo: Slo = None,
    config: Config = None,
    details: Details = False,
    as_json: Json = False,
    markdown: Markdown = False,
    html: Html = None,
    junit: Junit = None,
) -> None:
    """Replay a trace on two or more servers in turns, and diff each against the first.

    Run it again to go on from where it stopped.
    """
    from replay.cli.live import live_view
    from replay.render.diff import checks_of, error_check
    from replay.study.ab import SIDES, Rounds, compare, sides_of
    from replay.study.runner import StudyPlan, open_study
    from replay.study.server import commands_for

    form = Form.of(as_json, markdown, details)
    rounds = Rounds(len(urls), runs, load, slo, max_regression or (), strict)
    check_strict(strict, max_regression)
    tolerated = share("--max-error-rate", max_error_rate)
    fleets = [_BETWEEN_URLS.split(url) for url in urls]
    servers = sides_of(replace(settings, load=load), fleets, model=model, endpoint=endpoint, api_key_env=api_key_env)
    watched = _metrics_urls(settings, urls)
    servers = [replace(server, metrics_url=own) for server, own in zip(servers, watched, strict=True)]
    pages = []
    if html:  # the first diff gets that name, and each further one its side's letter too
        pages = [html, *(html.parent / f"{html.stem}-{side}{html.suffix}" for side in SIDES[2 : len(urls)])]
    if junit and junit.resolve() in [page.resolve() for page in pages]:
        raise InputError(f"--html and --junit both name {junit}. Give each a file of its own.")
    files = [*pages, junit] if junit else pages
    commands = commands_for(launch or [], len(urls))
    study_plan = StudyPlan(trace, output, servers, files, force, commands, restart=True)
    with live_view() as watcher, open_study(study_plan, "ab", watcher) as study:
        diffs = compare(study, rounds)
        for page, diff in zip(pages, diffs.values(), strict=False):
            with study.making_page(page):
                write_diff_page(diff, page)
        if junit:
            suites = {f"ab {side}": [*checks_of(diff), error_check(diff, tolerated)] for side, diff in diffs.items()}
            with study.making_page(junit):
                write_junit(junit, suites, [trace])
    say(f"Results are in {output}, a folder for each server.")
    _show_diffs(diffs, form)
    for page in pages:
        say(f"Wrote {page}")
    _apply_gates(diffs, tolerated)


def level_flags(
    concurrency: Annotated[
        str | None, option(_LEVELS, "1,2,4|auto", "Numbers of users, or auto to find the most.")
    ] = None,
    rate: Annotated[
        str | None, option(_LEVELS, "1,2,4", "Run at each of these requests a second.", "--rate", "--request-rate")
    ] = None,
    duration: Annotated[str | None, option(_LEVELS, "S", "Stop each level after this long: 90, 30s, 5min.")] = None,
    loop: Annotated[bool, option(_LEVELS, "", "Go round the trace until --duration is over.", "--loop")] = False,
    start: Annotated[str | None, option(_LEVELS, "WHERE", "steady or beginning, as for run.")] = None,
    max_idle: Annotated[str | None, option(_LEVELS, "S", "When nothing is in flight, wait no longer.")] = None,
    slo: Annotated[
        str | None,
        option(_LEVELS, "SLO", "Such as p95_ttft=2s. Alone: find the highest rate within it.", "--slo"),
    ] = None,
    attainment: Annotated[str, option(_LEVELS, "SHARE", "How many must meet the SLO.", show_default=True)] = "99%",
) -> "SweepPlan":
    from replay.study.sweep import SweepPlan

    finds_users = (concurrency or "").strip().lower() == "auto"
    users = [] if finds_users else _numbers("--concurrency", concurrency, int)
    rates = _numbers("--rate", rate, float)
    duration_s = None if duration is None else flags.duration("--duration", duration)
    max_idle_s = None if max_idle is None else flags.duration("--max-idle", max_idle)
    common = Load(duration_s=duration_s, loop=loop, start=start, max_idle_s=max_idle_s)
    return SweepPlan(users, rates, slo, share("--attainment", attainment), common, finds_users).looped_if_needed()


@app.command(
    cls=Configurable,
    epilog="Example: replay sweep chat.parquet --url http://localhost:8000 -o capacity --slo ttft=500ms",
)
@takes("settings", settings_flags)
@takes("sweep_plan", level_flags)
def sweep(
    trace: Trace,
    output: Output,
    sweep_plan: "SweepPlan",
    settings: Settings,
    url: Url = None,
    force: Force = False,
    launch: Annotated[str | None, option(MAIN, "COMMAND", "Start the server with this, and stop it after.")] = None,
    config: Config = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Replay a trace at several loads, or find the highest rate or the most users within an SLO.

    Run it again to go on from where it stopped.
    """
    from replay.cli.live import live_view
    from replay.render.sweep import sweep_view
    from replay.study.runner import StudyPlan, open_study
    from replay.study.server import commands_for
    from replay.study.sweep import sweep

    server = replace(settings, url=url, load=sweep_plan.any_level)
    study_plan = StudyPlan(
        trace, output, [server], [html] if html else [], force, commands_for([launch] if launch else [], 1)
    )
    with live_view() as watcher, open_study(study_plan, sweep_plan.task, watcher, sweep_plan.goal) as study:
        found = sweep(study, sweep_plan)
        if html:
            with study.making_page(html):
                write_page(html, sweep_view(found), [trace])
    say(f"Results are in {output}.")
    show(found, sweep_view(found), Form.of(as_json))
    if html:
        say(f"Wrote {html}")


def _metrics_urls(settings: Settings, urls: list[str]) -> list[list[str]]:
    """For each side. A run adds up its pages, so it must not get those of another side's workers or GPUs."""
    given = [_BETWEEN_URLS.split(text) for text in settings.metrics_urls]
    if len(given) <= 1 or len(set(urls)) == 1:
        return [[page for pages in given for page in pages]] * len(urls)
    if len(given) != len(urls):
        raise InputError(
            f"--metrics-url is given {len(given)} times for {len(urls)} servers, so it is unclear whose each page is. "
            "Give it once for each --url, in their order, with commas between the pages of one side."
        )
    return given


def _show_diffs(diffs: dict[str, "Diff"], form: Form) -> None:
    from replay.render.diff import diff_view
    from replay.render.documents import ab_json
    from replay.render.terminal import print_doubts, print_line

    for diff in diffs.values():
        view = diff_view(diff, with_gate=form is Form.MARKDOWN)
        if form is Form.JSON:
            print_doubts(view.doubts)
        else:
            print_line()
            show(diff, view, form)
    if form is Form.JSON:
        print_json(ab_json(diffs))


def _apply_gates(diffs: dict[str, "Diff"], tolerated: float) -> None:
    from replay.render.diff import error_check, gate_sentence
    from replay.render.junit import CaseOutcome

    gates = {diff.b.path: diff.gate for diff in diffs.values() if diff.gate}
    for path, gate in gates.items():
        say(f"{path}: {gate_sentence(gate)}")
    for check in (error_check(diff, tolerated) for diff in diffs.values()):
        if check.outcome is CaseOutcome.FAILED:
            raise ReplayError(check.message)
    exit_by(gates.values())


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number]:
    try:
        return [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} is {text!r}. Give {what} with commas between them, like {flag} 1,2,4.") from None
