"""`replay compare`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import say
from replay.cli.flags import MAIN, OUTPUT, Force, Html, Json, option, share
from replay.cli.output import Form, check_outputs, show, write_page, write_text
from replay.errors import InputError

app = typer.Typer()


@app.command(epilog="Example: replay compare tp2=sweep2 tp4=sweep4 --gpus 2 --gpus 4 --gpu-hour-price 3 --slo ttft=1s")
def compare(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]PATH...", help="Each a result, a folder of repeats or dated runs, or a sweep."),
    ],
    gpus: Annotated[list[float] | None, option(MAIN, "N", "Once, or once for each PATH. Default: 1.")] = None,
    gpu_hour_price: Annotated[list[float] | None, option(MAIN, "X", "Likewise: a GPU's price for an hour.")] = None,
    slo: Annotated[str | None, option(MAIN, "SLO", "Choose among the loads that meet this.", "--slo")] = None,
    attainment: Annotated[str, option(MAIN, "SHARE", "How many must meet the SLO.", show_default=True)] = "99%",
    target_users: Annotated[int | None, option(MAIN, "N", "Say how many replicas hold this many users.")] = None,
    target_rate: Annotated[float | None, option(MAIN, "R", "Or this many requests a second.")] = None,
    json: Json = False,
    html: Html = None,
    csv: Annotated[Path | None, option(OUTPUT, "FILE", "Also write one line for each configuration and load.")] = None,
    force: Force = False,
) -> None:
    """Say which configuration is cheapest within an SLO, how many replicas a load needs, or what changed over time."""
    from replay.analyze.compare import compare
    from replay.render.compare import compare_view
    from replay.render.documents import comparison_csv

    named = list(map(_named, paths))
    sources = [path for _, path in named]
    check_outputs([html, csv], force, sources)
    found = compare(
        named,
        gpus=gpus or (),
        gpu_hour_price=gpu_hour_price or (),
        slo=slo,
        attainment=share("--attainment", attainment),
        target_users=target_users,
        target_rate=target_rate,
    )
    if html:
        write_page(html, compare_view(found, with_charts=True), sources)
    if csv:
        write_text(csv, comparison_csv(found), sources)
    show(found, compare_view(found), Form.of(json))
    for path in filter(None, (html, csv)):
        say(f"Wrote {path}")


def _named(text: str) -> tuple[str | None, Path]:
    """A name or a path may itself hold `=`, as in tp=2, so it is split where what follows exists."""
    splits = [("", text), *((text[:at], text[at + 1 :]) for at, each in enumerate(text) if each == "=")]
    splits = [(name, os.path.expanduser(path)) for name, path in splits]
    existing = [(name, path) for name, path in splits if os.path.lexists(path)]
    at_first_sign = splits[1] if "=" in text else splits[0]
    name, path = existing[0] if existing else at_first_sign
    if not path:
        raise InputError(f"{text!r} names no path. Write it like fast=results/fast.")
    return name.strip() or None, Path(path)
