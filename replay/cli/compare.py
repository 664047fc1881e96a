"""`replay compare`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, OUTPUT, Force, Html, Json, option, share
from replay.cli.report import check_outputs, write_text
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
    json: Json = False,
    html: Html = None,
    csv: Annotated[Path | None, option(OUTPUT, "FILE", "Also write one line for each configuration and load.")] = None,
    force: Force = False,
) -> None:
    """Say which configuration is cheapest within an SLO, or where one changed over time."""
    from replay.analyze.compare import compare
    from replay.render.compare import comparison_csv, print_comparison
    from replay.render.compare_page import compare_page
    from replay.render.terminal import print_caveats

    check_outputs([html, csv], force)
    found = compare(
        list(map(_named, paths)),
        gpus=gpus or (),
        gpu_hour_price=gpu_hour_price or (),
        slo=slo,
        attainment=share("--attainment", attainment),
    )
    files = [(path, view) for path, view in ((html, compare_page), (csv, comparison_csv)) if path]
    for path, view in files:
        write_text(path, view(found))
    if json:
        print_caveats(found.warnings, found.notes)
        print_json(found.as_json())
    else:
        print_comparison(found)
    for path, _ in files:
        say(f"Wrote {path}")


def _named(text: str) -> tuple[str | None, Path]:
    """A name or a path may itself hold `=`, as in tp=2, so it is split where what follows exists."""
    splits = [("", text), *((text[:at], text[at + 1 :]) for at, each in enumerate(text) if each == "=")]
    splits = [(name, os.path.expanduser(path)) for name, path in splits]
    name, path = next((split for split in splits if os.path.lexists(split[1])), splits[min(1, len(splits) - 1)])
    if not path:
        raise InputError(f"{text!r} names no path. Write it like fast=results/fast.")
    return name.strip() or None, Path(path)
