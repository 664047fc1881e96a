"""`inspect`: what a trace holds."""

from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, Json, option

app = typer.Typer()


@app.command(epilog="Example: replay inspect trace.parquet --request 0")
def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A trace or a result.")],
    request: Annotated[int | None, option(MAIN, "ID", "Show this request's body, as it would be sent.")] = None,
    model: Annotated[str, option(MAIN, "M", "The model in that body, if the row names none.")] = "MODEL",
    as_json: Json = False,
) -> None:
    """Show a trace's lengths, arrivals, prefix reuse and hashes, or one of its requests."""
    from replay.analyze.workload import describe_workload, find_request
    from replay.trace.read import TraceFile

    trace = TraceFile(file)
    if request is not None:
        from replay.wire.body import PATHS, BodyOptions, build_body, endpoint_of

        found, row = find_request(trace, request)
        options = BodyOptions(model=model)
        say(", ".join(f"{name} {value}" for name, value in row.items() if value is not None))
        say(f"POST /v1{PATHS[endpoint_of(found, options)]} (the fields that force the length depend on the engine)")
        print_json(build_body(found, options))
    elif as_json:
        print_json(describe_workload(trace))
    else:
        from replay.render.workload import print_workload

        print_workload(str(file), describe_workload(trace))
