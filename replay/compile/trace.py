"""Compiles a recipe into a trace: select each class of traffic, lay all on one timeline, write the rows."""

import contextlib
import functools
import gc
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.compile.arrivals import arrivals_ns
from replay.compile.conversation import Feature, OnStep, sentences
from replay.compile.draws import Stream
from replay.compile.recipe import Recipe, Traffic, checked_recipe
from replay.compile.recipe_file import as_key, read_recipe
from replay.compile.rows import row_batches
from replay.compile.selection import Selection
from replay.compile.sources import is_counted, is_trace, tokenizer_of, write_calls
from replay.compile.spool import Spool
from replay.compile.text.generator import Words, despite_broken_rule
from replay.compile.text.tokenizer import WORDS, Tokenizer, load_tokenizer
from replay.compile.timeline import Entry, apportion, timeline
from replay.errors import InputError, ReplayError, setting, spell
from replay.trace.output import atomic_output, check_output
from replay.trace.read import TraceFile
from replay.trace.schema import (
    COMPACT_FIELDS,
    GRAPH_FIELDS,
    LEAVE_FIELDS,
    OPENING_CHARS,
    TENANT_HEADERS,
    TOOL_TOKENS,
    TRACE_SCHEMA,
)
from replay.trace.write import write_file

_CALLS_SUFFIXES = (".jsonl", ".ndjson")
_MISLEADING_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".gz", ".zst")
_REUSE_POINTS = 0.1  # a server also caches its own replies, and openings from before the log began
_FIELDS = {
    Feature.GRAPH: GRAPH_FIELDS,
    Feature.TOOLS: [TOOL_TOKENS],
    Feature.OPENING: [OPENING_CHARS],
    Feature.COMPACT: COMPACT_FIELDS,
    Feature.LEAVING: LEAVE_FIELDS,
    Feature.TENANTS: [TENANT_HEADERS],
}


@dataclass(frozen=True)
class Compiled:
    path: Path
    requests: int
    conversations: int
    total_input_tokens: int
    total_output_tokens: int
    span_s: float
    requests_hash: str
    schedule_hash: str
    notes: list[str]  # what was skipped or changed, and why; their settings are not yet spelled
    warnings: list[str]  # those of the notes that may well make the trace a wrong one


def compile_trace(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    overrides: Mapping[str, Any] | None = None,
    progress: OnStep = lambda step, done, total: None,
) -> Compiled:
    """Writes the trace of a recipe: a TOML file, or a mapping of the same shape. Prints nothing.

        compile_trace({"tokenizer": "words", "n": 100, "rate": 5,
                       "traffic": [{"input_tokens": "uniform:64,512", "output_tokens": 128}]}, "trace.parquet")

    An `output` that ends in .jsonl gets the plain format of calls. `overrides` replace the recipe's top-level keys.
    Bad input raises `InputError`, and leaves no file.
    """
    path = Path(output)
    if path.suffix.lower() in _MISLEADING_SUFFIXES:
        raise InputError(f"{path} would not be what its name says. End it in .parquet, or for plain calls in .jsonl.")
    mapping = recipe if isinstance(recipe, Mapping) else read_recipe(Path(recipe))
    check_output(path, force, [*_inputs(mapping, path), *([] if isinstance(recipe, Mapping) else [Path(recipe)])])
    try:
        checked = checked_recipe({**mapping, **(overrides or {})})
        # Beside the output, because the system's temporary folder is often held in memory.
        with contextlib.closing(Spool(str(path.parent))) as spool, _seldom_collecting():
            if path.suffix.lower() in _CALLS_SUFFIXES:
                return _compile_calls(checked, path, spool, progress)
            return _compile(checked, path, spool, progress)
    except InputError as error:
        if isinstance(recipe, Mapping):
            raise
        raise InputError(f"{recipe}: {spell(error.message, as_key)}") from None
    except OSError as error:
        raise ReplayError(f"Cannot write beside {path}: {error.strerror}. Free some space there.") from None


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Rows make many objects and no cycles. At Python's pace, looking for those takes a quarter of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _inputs(recipe: Mapping[str, Any], output: Path) -> list[Path]:
    """The files that a recipe reads. `output` is one if it lies in a source's folder, and is no trace of ours."""
    classes = recipe.get("traffic")
    tables = [recipe, *(each for each in classes if isinstance(each, Mapping))] if isinstance(classes, list) else []
    names = (table.get(key) for table in tables for key in ("source", "text", "tokenizer"))
    paths = [Path(name) for name in names if isinstance(name, str | os.PathLike) and os.path.exists(name)]
    is_inside = any(path.resolve() in output.resolve().parents for path in paths)
    return [*paths, output] if is_inside and not is_trace(Traffic(source=str(output))) else paths


def _sources(recipe: Recipe) -> list[str]:
    """The files whose text the trace may hold."""
    return [name for traffic in recipe.traffic for name in (traffic.source, traffic.text) if name]


def _compile_calls(recipe: Recipe, path: Path, spool: Spool, progress: OnStep) -> Compiled:
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=path.parent) as folder:
        compiled = _compile(recipe, Path(folder, "trace.parquet"), spool, progress)
        with atomic_output(path, _sources(recipe)) as temporary, temporary.open("wb") as file:
            write_calls(TraceFile(compiled.path), file)
    return replace(compiled, path=path)


def _compile(recipe: Recipe, path: Path, spool: Spool, progress: OnStep) -> Compiled:
    notes: list[str] = []
    seed = Stream(str(recipe.seed))
    starts_ns = arrivals_ns(recipe, recipe.n) if recipe.stages else None
    total = recipe.n if starts_ns is None else len(starts_ns)
    counts = apportion(total, [traffic.share or 1 for traffic in recipe.traffic]) if total else None

    asker = "the schedule of stages" if recipe.n is None else None
    if len(recipe.traffic) > 1:
        asker = f"its share of {asker or setting('n')}"

    progress("Loading the tokenizer", 0, None)
    name, tokenizer = _tokenizer(recipe, notes)
    words = functools.cache(lambda: Words(tokenizer, seed / "words"))

    def select(index: int, traffic: Traffic) -> Selection:
        recount = is_trace(traffic) and name not in (None, tokenizer_of(traffic))
        keeps_times = not (recipe.rate or recipe.stages)
        selection = Selection(traffic, seed / index, spool, tokenizer, words, progress, keeps_times, recount)
        if counts and not counts[index]:
            notes.append(f"{_label(index, traffic)}: its share of {total:,} rounds to no request.")
        else:
            selection.fill(counts[index] if counts else None, asker)
        if traffic.text and selection.offsets and not selection.prose:
            notes.append(f"{traffic.source} has text of its own, so {setting('text')} was not used.")
        return selection

    selections = [select(index, traffic) for index, traffic in enumerate(recipe.traffic)]
    counts = counts or [len(selection.offsets) for selection in selections]
    if recipe.rate:
        starts_ns = arrivals_ns(recipe, sum(counts))
    entries = timeline(selections, counts, starts_ns, seed / "classes")

    schema, metadata = _schema(recipe, selections), _metadata(recipe, name)

    def write() -> dict[str, Any]:
        batches = row_batches(entries, selections, schema, progress)
        return write_file(path, schema, batches, metadata, sources=_sources(recipe))

    stored = despite_broken_rule(write)
    if words.cache_info().currsize and words().checks_all:
        notes.append(f"{name} does not count joined words one by one, so every generated prompt was encoded to fit.")
    if any(traffic.think_time for traffic in recipe.traffic) and not entries[:, Entry._fields.index("turn")].any():
        cure = setting("turns", "all")
        notes.append(f"No conversation has a second turn, so {setting('think_time')} changed nothing. Try {cure}.")
    warnings: list[str] = []
    written = TraceFile(path)
    input_tokens, prefix_tokens = written.integers("input_tokens"), written.integers("prefix_tokens")
    for index, selection in enumerate(selections):
        label, own = _label(index, selection.traffic), entries[:, Entry._fields.index("traffic")] == index
        _check_reuse(selection, input_tokens[own], prefix_tokens[own])
        if selection.traffic.anonymize and "anonymized" not in metadata:
            selection.tally.warnings["Another class keeps its recorded text, so the trace is not anonymous."] = 1
        notes += [f"{label}: {note}" for note in sentences(selection.tally.remarks)]
        warnings += [f"{label}: {note}" for note in sentences(selection.tally.warnings)]
    return Compiled(
        path,
        requests=len(entries),
        conversations=int((written.integers("turn") == 0).sum()),
        total_input_tokens=int(input_tokens.sum()),
        total_output_tokens=int(written.integers("output_tokens").sum()),
        span_s=int(entries[-1, 0] - entries[0, 0]) / 1e9,
        requests_hash=stored["requests_hash"],
        schedule_hash=stored["schedule_hash"],
        notes=notes + warnings,
        warnings=warnings,
    )


def _check_reuse(selection: Selection, input_tokens: npt.NDArray[np.int64], repeated: npt.NDArray[np.int64]) -> None:
    """A cache can only find what an earlier prompt had, so a trace should repeat no less than its log found cached."""
    if selection.logged_tokens and input_tokens.any():
        logged, ours = selection.logged_cached / selection.logged_tokens, repeated.sum() / input_tokens.sum()
        if logged - ours > _REUSE_POINTS:
            selection.tally.say(
                f"The log found {logged:.0%} of its prompt tokens in the cache, but only {ours:.0%} of the trace's "
                "repeat an earlier prompt's. The rest came from calls that are not here, or from replies."
            )


def _schema(recipe: Recipe, selections: list[Selection]) -> pa.Schema:
    features = set().union(*(selection.features for selection in selections))
    if recipe.compact is not None:
        features = features | {Feature.COMPACT} if recipe.compact else features - {Feature.COMPACT}
    return pa.schema([*TRACE_SCHEMA, *(field for each in Feature if each in features for field in _FIELDS[each])])


def _metadata(recipe: Recipe, tokenizer: str | None) -> dict[str, Any]:
    if not any(traffic.anonymize for traffic in recipe.traffic):
        return {"tokenizer": tokenizer, "recipe": msgspec.to_builtins(recipe)}
    # A recipe is full of names and paths, so it is left out. So is a tokenizer that is a path.
    stored = {"tokenizer": None if os.path.exists(tokenizer or "") else tokenizer}
    has_recorded_text = any(traffic.source and not traffic.anonymize for traffic in recipe.traffic)
    return stored if has_recorded_text else stored | {"anonymized": True}


def _label(index: int, traffic: Traffic) -> str:
    return traffic.tag or traffic.source or f"Traffic {index + 1}"


def _tokenizer(recipe: Recipe, notes: list[str]) -> tuple[str | None, Tokenizer]:
    """The name to store, and the tokenizer to count with. A trace of ours brings its counts, and can do without."""
    stored = {tokenizer_of(traffic) for traffic in recipe.traffic if is_trace(traffic)}
    name = recipe.tokenizer or (stored.pop() if len(stored) == 1 else None)
    try:
        if name is None:
            raise InputError(
                f"Lengths need a tokenizer. Pass {setting('tokenizer')} with the Hugging Face name or folder of the "
                "model that the server runs, or `words` for the simulated server."
            )
        return name, load_tokenizer(name, recipe.trust_remote_code)
    except InputError:
        if recipe.tokenizer or not all(map(is_counted, recipe.traffic)):
            raise
    why = f"{name} cannot be loaded" if name else "is not recorded"
    notes.append(
        f"The trace's tokenizer {why}, so prefix_tokens "
        f"is estimated from shared words. Pass {setting('tokenizer')} for exact counts."
    )
    return name, WORDS
