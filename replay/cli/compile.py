"""`synth`, `convert` and `compile`: three ways to write a recipe and compile it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from replay.cli import inspect
from replay.cli.console import print_json, say
from replay.cli.flags import MAIN, OUTPUT, Force, Json, option
from replay.errors import InputError, as_flag, spell
from replay.printable import printable
from replay.units import counted
from replay.wire import APIS

app = typer.Typer()
app.add_typer(inspect.app)

_READING, _SHAPE, _FILTERS, _ARRIVALS = "Reading the source", "Shape", "Filters", "Arrivals"
_DIST = "DIST is 512, uniform:128,1024, normal:2048,1024 or lognormal:MEAN,SD, with an optional ,min=N,max=N."
_COMMAND_KEYS = {"output", "force", "as_json", "recipe"}
_TOP_KEYS = {"tokenizer", "seed", "n", "rate", "arrival", "compact", "trust_remote_code"}


Output = Annotated[Path, option(MAIN, "TRACE", "The trace to write; FILE.jsonl for plain calls.", "--output", "-o")]
Tokenizer = Annotated[
    str | None, option(MAIN, "T", "The model's Hugging Face name, folder or GGUF file, or `words`.", "--tokenizer")
]
Count = Annotated[
    int | None, option(MAIN, "N", "How many conversations; a lone request is one.", "-n", "--num-prompts")
]
Seed = Annotated[int | None, option(MAIN, "S", "The same seed gives the same trace. Default 0.")]
Model = Annotated[str | None, option(MAIN, "M", "A model or LoRA adapter for every row.")]
Tag = Annotated[str | None, option(MAIN, "NAME", "A traffic class for every row.")]
Rate = Annotated[
    float | None, option(_ARRIVALS, "R", "Conversations a second; a lone request is one.", "--rate", "--request-rate")
]
Arrival = Annotated[str | None, option(_ARRIVALS, "KIND", "poisson (default), constant or gamma:CV.")]
ThinkTime = Annotated[str | None, option(_SHAPE, "DIST", "Seconds from a reply to the next turn.")]
PrefixTokens = Annotated[str | None, option(_SHAPE, "DIST", "Add a shared prefix this long.")]
Prefixes = Annotated[int | None, option(_SHAPE, "N", "How many prefixes. Default 1.")]
PrefixPick = Annotated[str | None, option(_SHAPE, "HOW", "even (default), zipf or zipf:EXPONENT.")]
Text = Annotated[Path | None, option(_SHAPE, "FILE", "Cut generated text from this prose.")]
Compact = Annotated[
    bool | None,
    option(OUTPUT, "", "Store only what a prompt adds (default for agents).", "--compact/--whole-prompts"),
]
TrustRemoteCode = Annotated[bool, option(MAIN, "", "Let the tokenizer run its own code.", "--trust-remote-code")]
Endpoint = Annotated[str | None, option(_SHAPE, "API", f"For every row: {', '.join(APIS)}.")]
Batch = Annotated[int | None, option(_SHAPE, "N", "Texts in each embeddings request, or documents in each rerank.")]
FitContext = Annotated[int | None, option(_SHAPE, "N", "Scale generated prompts down until all requests fit N tokens.")]
MaxTotal = Annotated[int | None, option(_FILTERS, "N", "Skip requests with more, prompt and reply together.")]


@app.command(
    epilog=f"{_DIST}\n\nExample: replay synth -o trace.parquet --tokenizer gpt2 -n 500 "
    "--input-tokens normal:2048,512 --output-tokens 128 --rate 5"
)
def synth(
    context: typer.Context,
    output: Output,
    n: Count,
    input_tokens: Annotated[str, option(MAIN, "DIST", "Tokens in each user message, after any prefix.")],
    output_tokens: Annotated[str | None, option(MAIN, "DIST", "Tokens in each reply.")] = None,
    with_template: Annotated[
        bool, option(MAIN, "", "Count the chat template in --input-tokens, as the server does.", "--with-template")
    ] = False,
    tokenizer: Tokenizer = None,
    seed: Seed = None,
    model: Model = None,
    tag: Tag = None,
    force: Force = False,
    as_json: Json = False,
    compact: Compact = None,
    trust_remote_code: TrustRemoteCode = False,
    rate: Rate = None,
    arrival: Arrival = None,
    turns: Annotated[str | None, option(_SHAPE, "DIST", "Turns a conversation. Default 1.")] = None,
    think_time: ThinkTime = None,
    prefix_tokens: PrefixTokens = None,
    prefixes: Prefixes = None,
    prefix_pick: PrefixPick = None,
    text: Text = None,
    endpoint: Endpoint = None,
    batch: Batch = None,
    images: Annotated[int | None, option(_SHAPE, "N", "Images in each user message.")] = None,
    image_size: Annotated[str | None, option(_SHAPE, "WxH", "Their size in pixels. Default 512x512.")] = None,
    image_pool: Annotated[int | None, option(_SHAPE, "N", "Reuse N images. Default: each is new.")] = None,
    max_total_tokens: MaxTotal = None,
) -> None:
    """Make a trace of generated prompts with exact lengths."""
    _compile(_recipe(context.params), output, force, as_json)


@app.command(
    epilog=f"{_DIST}\n\nExample: replay convert sharegpt.json -o trace.parquet --tokenizer gpt2 -n 500 --rate 5"
)
def convert(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a folder, a trace, or hf:NAME.")],
    output: Output,
    tokenizer: Tokenizer = None,
    n: Count = None,
    repeat: Annotated[bool, option(MAIN, "", "Make copies if -n asks for more than there are.", "--repeat")] = False,
    seed: Seed = None,
    model: Model = None,
    tag: Tag = None,
    force: Force = False,
    as_json: Json = False,
    compact: Compact = None,
    trust_remote_code: TrustRemoteCode = False,
    rate: Rate = None,
    arrival: Arrival = None,
    turns: Annotated[
        str | None,
        option(_SHAPE, "first|all|calls", "A chat's first exchange (default), each user turn, or each model call."),
    ] = None,
    think_time: ThinkTime = None,
    max_pause: Annotated[str | None, option(_SHAPE, "S", "Cap each think time: 10 or 1min.")] = None,
    fit_context: FitContext = None,
    anonymize: Annotated[
        bool, option(_SHAPE, "", "Generate all text; keep lengths, times and sharing.", "--anonymize")
    ] = False,
    spread: Annotated[
        bool, option(_ARRIVALS, "", "Spread the rows of one coarse clock tick over it.", "--spread")
    ] = False,
    default_output_tokens: Annotated[
        str | None, option(_SHAPE, "DIST", "Reply lengths for rows that record none.")
    ] = None,
    output_tokens: Annotated[str | None, option(_SHAPE, "DIST", "Reply lengths, in place of the source's.")] = None,
    prefix_tokens: PrefixTokens = None,
    prefixes: Prefixes = None,
    prefix_pick: PrefixPick = None,
    text: Text = None,
    endpoint: Endpoint = None,
    batch: Batch = None,
    window: Annotated[str | None, option(_FILTERS, "START,END", "Keep these times: 600,900 or 2h,3h.")] = None,
    min_input_tokens: Annotated[int | None, option(_FILTERS, "N", "Skip shorter prompts.")] = None,
    max_input_tokens: Annotated[int | None, option(_FILTERS, "N", "Skip longer prompts.")] = None,
    min_output_tokens: Annotated[int | None, option(_FILTERS, "N", "Skip shorter replies.")] = None,
    max_output_tokens: Annotated[int | None, option(_FILTERS, "N", "Skip longer replies.")] = None,
    max_total_tokens: MaxTotal = None,
    format: Annotated[str | None, option(_READING, "F", "Only if it is recognised wrongly.")] = None,
    columns: Annotated[
        list[str] | None,
        option(
            _READING,
            "ROLE=NAME",
            "Name a column; repeatable; an empty NAME turns a role off. Roles: prompt, passage, context, choices, "
            "reply, system, messages, images, extra, time, session, delay, input_tokens, output_tokens, blocks, "
            "model, tag.",
            "--column",
        ),
    ] = None,
    time_unit: Annotated[str | None, option(_READING, "UNIT", "Of numeric times: s, ms, us or ns.")] = None,
    date_order: Annotated[str | None, option(_READING, "dmy|mdy", "For dates such as 01/02/2024.")] = None,
    block_tokens: Annotated[int | None, option(_READING, "N", "Tokens that each block id stands for.")] = None,
    lengths: Annotated[
        str | None,
        option(_READING, "whole|added", "What a later turn's input length counts, where the file does not say."),
    ] = None,
    split: Annotated[str | None, option(_READING, "NAME", "Of a Hugging Face dataset. Default train.")] = None,
    config: Annotated[str | None, option(_READING, "NAME", "Of a Hugging Face dataset.")] = None,
    encoding: Annotated[str | None, option(_READING, "NAME", "If not UTF-8 or UTF-16: cp1252, say.")] = None,
    skip_bad_rows: Annotated[bool, option(_READING, "", "Count malformed rows and go on.", "--skip-bad-rows")] = False,
) -> None:
    """Make a trace of a chat dataset, prompts, a production log or another trace."""
    if malformed := [pair for pair in columns or () if "=" not in pair]:
        raise InputError(f"--column {malformed[0]} names no role. Write ROLE=NAME, such as prompt={malformed[0]}.")
    named = dict(pair.split("=", 1) for pair in columns or ())
    _compile(_recipe(context.params | {"columns": named}), output, force, as_json)


@app.command("compile", epilog="Example: replay compile traces/chat.toml -o trace.parquet --tokenizer gpt2")
def compile_recipe(
    context: typer.Context,
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML file; docs/recipes.md has its keys.")],
    output: Output,
    tokenizer: Tokenizer = None,
    n: Count = None,
    seed: Seed = None,
    force: Force = False,
    as_json: Json = False,
    compact: Compact = None,
    trust_remote_code: TrustRemoteCode = False,
    rate: Rate = None,
    arrival: Arrival = None,
) -> None:
    """Make a trace from a recipe that mixes classes of traffic.

    Flags replace the recipe's values.
    """
    overrides = _given(context.params | {"trust_remote_code": trust_remote_code or None})
    if rate is not None:
        overrides["stages"] = []
    _compile(recipe, output, force, as_json, overrides)


def _given(params: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were passed, which are named as the recipe's keys are."""
    given = {key: value for key, value in params.items() if key not in _COMMAND_KEYS and value is not None}
    if given.get("rate") == float("inf"):  # vLLM's way to say all at once
        given["rate"] = None
    return given


def _recipe(params: Mapping[str, Any]) -> dict[str, Any]:
    given = _given(params)
    traffic = {key: value for key, value in given.items() if key not in _TOP_KEYS}
    return {key: value for key, value in given.items() if key in _TOP_KEYS} | {"traffic": [traffic]}


def _compile(
    recipe: Path | dict[str, Any], output: Path, force: bool, as_json: bool, overrides: dict[str, Any] | None = None
) -> None:
    from replay.cli.steps import showing_steps
    from replay.compile import compile_trace

    with showing_steps() as progress:
        done = compile_trace(recipe, output, force=force, overrides=overrides, progress=progress)
    for note in done.notes:
        say(f"{'warning' if note in done.warnings else 'note'}: {note}")
    if as_json:
        said = {key: [spell(note, as_flag) for note in getattr(done, key)] for key in ("notes", "warnings")}
        print_json(vars(done) | said | {"path": str(output)})
        return
    size = counted(done.requests, "request")
    is_grouped = done.conversations < done.requests
    if is_grouped:
        size += f" in {counted(done.conversations, 'conversation')}"
    said_of_it = [
        size,
        f"{done.total_input_tokens:,} input and {done.total_output_tokens:,} output tokens",
    ]
    if done.span_s:
        said_of_it.append(f"over {done.span_s:,.3f} s")
    elif done.conversations > 1:
        said_of_it.append("all starting at once" if is_grouped else "all due at once")
    print(printable(f"Wrote {output}: {', '.join(said_of_it)}."))
