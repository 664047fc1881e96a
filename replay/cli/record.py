"""`replay record`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import say
from replay.cli.flags import MAIN, option
from replay.errors import ReplayError
from replay.units import counted

app = typer.Typer()


@app.command(epilog="Example: replay record --url http://localhost:8000 -o calls.jsonl")
def record(
    url: Annotated[str, option(MAIN, "URL", "The server that the application uses now.", "--url", "--base-url")],
    output: Annotated[Path, option(MAIN, "FILE", "The recording; one that exists is added to.", "-o", "--output")],
    port: Annotated[int, option(MAIN, "P", "0 picks a free one.", min=0, max=65535, show_default=True)] = 8100,
    host: Annotated[str, option(MAIN, "ADDRESS", "Where to listen.", show_default=True)] = "127.0.0.1",
) -> None:
    """Record an application's calls, through a proxy, for `convert`.

    It prints its own URL. Give the application that in place of the server's; nothing else changes.
    """
    from replay.record import record

    def ready(own_url: str) -> None:
        print(own_url, flush=True)
        say(f"Recording to {output}, prompts and all. Point the application at the URL above; Ctrl-C stops.")

    recording = record(url, output, host, port, ready, say)
    for cause, count in recording.left_out.items():
        say(f"Not recorded ({count:,}): {cause}.")
    convert = f"replay convert {shlex.quote(str(output))} -o trace.parquet --tokenizer YOUR_MODEL"
    next_step = f" Next: {convert}" if recording.calls else ""
    say(f"Recorded {counted(recording.calls, 'call')} in {output}.{next_step}")
    if recording.failure:
        raise ReplayError(f"The recording stopped early: {recording.failure}.")
