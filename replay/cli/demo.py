"""`replay demo`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from replay.errors import InputError, ReplayError, as_flag
from replay.trace.outcome import StopReason

app = typer.Typer()

_FOLDER = Path("replay-demo")
_RECIPE = """\
tokenizer = "words"
n = 30
rate = 6

[[traffic]]
prefix_tokens = 600
input_tokens = "uniform:20,80"
output_tokens = "uniform:8,16"
subagents = "uniform:0,2"
tool_steps = "uniform:1,2"
tool_result_tokens = "uniform:100,400"
tool_time = "uniform:20ms,100ms"
"""
_SERVERS: dict[str, dict[str, Any]] = {
    "a": {"prefill_ms": 0.04},
    "b": {"prefill_ms": 0.04, "cache_tokens": 0},
}


@app.command(epilog="Example: replay demo -o /tmp/demo")
def demo(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where its files go.")] = _FOLDER,
) -> None:
    """See it all work offline: one trace, two simulated servers, their diff and its cause."""
    from replay.analyze.diff import diff_results
    from replay.analyze.explain import explain
    from replay.cli.diff import write_diff_page
    from replay.cli.live import live_view
    from replay.cli.output import write_text
    from replay.compile import compile_trace
    from replay.render.diff import diff_view
    from replay.render.explain import cache_conclusion, tail_conclusion
    from replay.render.terminal import print_line, print_view
    from replay.run import run
    from replay.settings import Settings
    from replay.sim.child import simulated_server
    from replay.study.folder import open_folder

    os.environ["no_proxy"] = "*"  # a proxy could not reach servers on this machine's loopback
    recipe, trace, page = output / "agents.toml", output / "trace.parquet", output / "diff.html"
    results = {name: output / f"{name}.parquet" for name in _SERVERS}
    with open_folder(output, {"task": "demo"}) as folder:
        if folder.differences():
            raise InputError(f"{output} holds the results of a study. Choose another folder with -o.")
        for path in (recipe, trace, *results.values(), page):
            folder.check(path)
        folder.clear()

        with folder.making(recipe):
            write_text(recipe, _RECIPE)
        _step("Compile 30 agents, with tool calls and sub-agents, into one exact trace", "compile", recipe, "-o", trace)
        with folder.making(trace):
            compile_trace(recipe, trace)

        for name, result in results.items():
            with simulated_server(**_SERVERS[name]) as url, folder.making(result), live_view() as watcher:
                server = shlex.join(["replay", "sim", *_flags(_SERVERS[name])])
                _step(f"Replay it on server {name.upper()} ({server})", "run", trace, "--url", url, "-o", result)
                stopped = run(trace, result, Settings(url), watcher).stop
            if stopped and stopped.reason is StopReason.INTERRUPTED:
                raise typer.Exit(130)
            if stopped:
                raise ReplayError(f"The run stopped early: {stopped.message}")

        _step("Compare the two, request by request", "diff", *results.values(), "--html", page)
        document = diff_results(results["a"], results["b"])
        print_view(diff_view(document))
        with folder.making(page):
            write_diff_page(document, page)
    why = explain(document.b.compared[0].run, document.b.compared[0].report)
    print_line(f"\n# Why was B slow? (from {shlex.join(['replay', 'explain', str(results['b'])])})", "dim")
    print_line(f"{tail_conclusion(why)} {cache_conclusion(why)}", "bold")
    print_line(f"\nOpen {page} for the charts.")
    print_line("For your own servers, change the URLs, and give --tokenizer your model's Hugging Face name.")


def _step(title: str, *command: object) -> None:
    from replay.render.terminal import print_line

    print_line(f"# {title}", "dim")
    print_line(f"$ {shlex.join(['replay', *map(str, command)])}", "bold cyan")


def _flags(values: dict[str, Any]) -> list[str]:
    return [word for key, value in values.items() for word in (as_flag(key), str(value))]
