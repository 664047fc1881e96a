"""`replay explain`."""

from pathlib import Path
from typing import Annotated

import typer

from replay.cli.console import print_json, say
from replay.cli.flags import Force, Html, Json
from replay.cli.report import check_outputs, write_text

app = typer.Typer()


@app.command(epilog="Example: replay explain result.parquet --html why.html")
def explain(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The result of one run.")],
    json: Json = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Say why the slowest requests were slow, and how large the server's prefix cache is."""
    from replay.analyze.explain import explain
    from replay.render.explain import print_explanation
    from replay.render.explain_page import explain_page
    from replay.render.terminal import print_caveats

    check_outputs([html], force)
    found = explain(result)
    if html:
        write_text(html, explain_page(found))
    if json:
        print_json(found.as_json())
    else:
        print_explanation(found)
    print_caveats(found.report.findings.warnings, found.notes)
    if html:
        say(f"Wrote {html}")
