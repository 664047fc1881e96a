"""The functions that `replay` exports. Their names and arguments stay; every other module is private."""

import contextlib
import difflib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from replay import compile as compiling
from replay.analyze import compare as comparing
from replay.analyze import diff as diffing
from replay.analyze import explain as explaining
from replay.analyze.report import report_on
from replay.analyze.runs import read_runs
from replay.analyze.slo import Slo
from replay.errors import InputError, as_keyword, spell
from replay.render.documents import ab_json, as_json
from replay.run import Watcher, run
from replay.settings import ABOUT, DEFAULT_TIMEOUT_S, Settings, settings_of
from replay.study import ab as turns
from replay.study import sweep as sweeping
from replay.study import verify as verifying
from replay.study.runner import Interrupted, StudyPlan, open_study
from replay.study.server import commands_for
from replay.trace.journal import journal_path
from replay.trace.outcome import StopReason
from replay.trace.read import TraceFile
from replay.trace.remote import check_apart, fetched, uploaded
from replay.trace.schema import METADATA_KEY

PathLike = str | os.PathLike[str]

_log = logging.getLogger("replay")


def compile_trace(recipe: PathLike | Mapping[str, Any], output: PathLike, *, force: bool = False) -> Path:
    """Writes the trace of a recipe, a TOML file or a mapping of the same shape, and returns its path."""
    compiled = compiling.compile_trace(recipe, output, force=force)
    for note in compiled.notes:
        _note(note)
    return compiled.path


def load(path: PathLike, columns: Sequence[str] | None = None) -> pa.Table:
    """A trace or a result, checked for damage. Its metadata is JSON under `table.schema.metadata[b"replay"]`."""
    with fetched(path) as local:
        file = TraceFile(local)
        return file.read(columns).replace_schema_metadata({METADATA_KEY: json.dumps(file.metadata)})


def run_trace(
    trace: PathLike | pa.Table,
    output: PathLike,
    *,
    url: str | Sequence[str] | None = None,
    rate: float | None = None,
    speed: float | None = None,
    max_in_flight: int | None = None,
    concurrency: int | None = None,
    duration_s: float | None = None,
    loop: bool = False,
    start: str | None = None,
    max_idle_s: float | None = None,
    model: str | None = None,
    endpoint: str | None = None,
    engine: str | None = None,
    force_length: bool = True,
    stream: bool = True,
    extra_body: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    session_header: str | None = None,
    mark_cache: bool = False,
    history: str = "fixed",
    fresh_cache: bool = True,
    salt: str | None = None,
    labels: Mapping[str, str] | None = None,
    warmup: int = 0,
    cancel: float | None = None,
    patience_s: float | None = None,
    retry: str = "none",
    stop_at_error_rate: float | None = None,
    api_key_env: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    wait_s: float = 0,
    check: bool = True,
    save_text: bool = False,
    server_metrics: bool = True,
    metrics_url: str | Sequence[str] = (),
    replica_header: str | None = None,
    transport: str = "auto",
    ca_cert: str | None = None,
    insecure: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    force: bool = False,
) -> pa.Table:
    """Replays a trace, writes the result to `output`, and returns it. The keywords are the flags of `replay run`.

    It blocks until the run ends, and may be called from any thread or from a running event loop. Failed requests are
    rows, not exceptions. Ctrl-C raises KeyboardInterrupt once the partial result is written.
    """
    settings = settings_of(locals())
    check_apart(output, [trace])
    with uploaded(output, force) as local:
        return _run(trace, local, settings, force)


def _run(trace: PathLike | pa.Table, output: Path, settings: Settings, force: bool) -> pa.Table:
    with _as_file(trace, f"{output.name[:200]}.trace") as path:
        try:
            output, stopped = run(path, output, settings, Watcher(notify=_note), force)
        except BaseException:
            beside = output.parent / path.name  # where `replay recover` looks for a trace that has gone
            with contextlib.suppress(OSError):
                if isinstance(trace, pa.Table) and journal_path(output).exists() and not beside.exists():
                    shutil.move(path, beside)
            raise
    if stopped and stopped.reason is StopReason.INTERRUPTED:
        raise KeyboardInterrupt
    if stopped and stopped.reason is not StopReason.DURATION:
        _note(f"The run stopped early: {stopped.message}")
    try:
        return load(output)
    except InputError:  # its whole prompts are too large to load
        return load(output, TraceFile(output).columns)


def summarize(result: PathLike | pa.Table, *, slo: str | None = None, slice_s: float | None = None) -> dict[str, Any]:
    """What `replay report --json` prints, for a result or a folder of repeats."""
    with _as_file(result) as path:
        return as_json(report_on(path, read_runs(path), None if slo is None else Slo.parse(slo), slice_s=slice_s))


def diff(
    a: PathLike | pa.Table,
    b: PathLike | pa.Table,
    *,
    slo: str | None = None,
    max_regression: str | Sequence[str] = (),
    strict: bool = False,
    allow_different: bool = False,
) -> dict[str, Any]:
    """What `replay diff --json` prints. Each side is a result or a folder of repeats."""
    limits = [max_regression] if isinstance(max_regression, str) else max_regression
    with _as_file(a) as path_a, _as_file(b) as path_b:
        return as_json(
            diffing.diff_results(
                path_a, path_b, slo=slo, max_regression=limits, strict=strict, allow_different=allow_different
            )
        )


def explain(result: PathLike | pa.Table) -> dict[str, Any]:
    """What `replay explain --json` prints, for the result of one run."""
    with _as_file(result) as path:
        return as_json(explaining.explain_result(path))


def compare(
    configurations: Mapping[str, PathLike] | Sequence[PathLike] | PathLike,
    *,
    gpus: float | Sequence[float] = (),
    gpu_hour_price: float | Sequence[float] = (),
    slo: str | None = None,
    attainment: float = 0.99,
    target_users: int | None = None,
    target_rate: float | None = None,
) -> dict[str, Any]:
    """What `replay compare --json` prints. Each path is a result or a folder of them, by name or not."""
    paths = [configurations] if isinstance(configurations, str | os.PathLike) else configurations
    named = paths.items() if isinstance(paths, Mapping) else ((None, path) for path in paths)

    found = comparing.compare(
        [(name, Path(path)) for name, path in named],
        gpus=_listed(gpus),
        gpu_hour_price=_listed(gpu_hour_price),
        slo=slo,
        attainment=attainment,
        target_users=target_users,
        target_rate=target_rate,
    )
    return as_json(found)


def ab(
    trace: PathLike | pa.Table,
    output: PathLike,
    *,
    url: Sequence[str | Sequence[str]],
    runs: int = 5,
    launch: str | Sequence[str] = (),
    slo: str | None = None,
    max_regression: str | Sequence[str] = (),
    strict: bool = False,
    force: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """What `replay ab --json` prints. `url` has one entry a side, and the `settings` are those of `run_trace`.

    `model`, `endpoint`, `api_key_env` and `metrics_url` may have one entry a side. A failed gate raises nothing.
    """
    own = {name: _listed(settings.pop(name, None)) for name in ("model", "endpoint", "api_key_env", "metrics_url")}
    common, urls = _settings(settings), _listed(url)
    rounds = turns.Rounds(len(urls), runs, common.load, slo, _listed(max_regression), strict)
    servers, commands = turns.sides_of(common, urls, **own), commands_for(_listed(launch), len(urls))
    with _study_files(trace, output, force) as (path, folder):
        study_plan = StudyPlan(path, folder, servers, force=force, commands=commands, restart=True)
        with open_study(study_plan, "ab", Watcher(notify=_note)) as study:
            return ab_json(turns.compare(study, rounds))


def sweep(
    trace: PathLike | pa.Table,
    output: PathLike,
    *,
    concurrency: int | Sequence[int] | Literal["auto"] = (),
    rate: float | Sequence[float] = (),
    slo: str | None = None,
    attainment: float = 0.99,
    launch: str | None = None,
    force: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """What `replay sweep --json` prints. The `settings` are those of `run_trace`."""
    common, finds_users = _settings(settings), concurrency == "auto"
    users = [] if finds_users else _listed(concurrency)
    if not all(isinstance(each, int | float) for each in (*users, *_listed(rate))):
        raise InputError('`concurrency` and `rate` must be lists of numbers, or `concurrency="auto"`.')
    sweep_plan = sweeping.SweepPlan(users, _listed(rate), slo, attainment, common.load, finds_users).looped_if_needed()
    server, commands = replace(common, load=sweep_plan.any_level), commands_for(_listed(launch), 1)
    with _study_files(trace, output, force) as (path, folder):
        study_plan = StudyPlan(path, folder, [server], force=force, commands=commands)
        with open_study(study_plan, sweep_plan.task, Watcher(notify=_note), sweep_plan.goal) as study:
            return as_json(sweeping.sweep(study, sweep_plan))


def verify(
    trace: PathLike | pa.Table,
    output: PathLike,
    *,
    reference: str | None = None,
    reference_model: str | None = None,
    concurrency: int = verifying.USERS,
    sample: int = verifying.SAMPLE,
    pressure: int = verifying.PRESSURE,
    seed: int | None = None,
    force: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """What `replay verify --json` prints. The `settings` are those of `run_trace` that say how to reach the server."""
    server, plan = _settings(settings), verifying.VerifyPlan(concurrency, sample, pressure, seed)
    other = replace(server, url=reference, model=reference_model or server.model) if reference else None
    with _study_files(trace, output, force) as (path, folder):
        return as_json(verifying.verify(path, folder, server, plan, Watcher(notify=_note), other, force))


def _settings(given: Mapping[str, Any]) -> Settings:
    if unknown := next((name for name in given if name not in ABOUT), None):
        nearest = difflib.get_close_matches(unknown, ABOUT, n=1, cutoff=0)[0]
        raise InputError(f"`{unknown}` is not a setting. Did you mean `{nearest}`?")
    return settings_of(given)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | int | float) else list(value)


@contextlib.contextmanager
def _study_files(trace: PathLike | pa.Table, output: PathLike, force: bool) -> Iterator[tuple[Path, Path]]:
    try:
        with _as_file(trace) as path, uploaded(output, force, folder=True) as folder:
            yield path, folder
    except Interrupted:
        raise KeyboardInterrupt from None


def _note(message: str) -> None:
    _log.warning(spell(message, as_keyword))


@contextlib.contextmanager
def _as_file(source: PathLike | pa.Table, name: str = "table.parquet") -> Iterator[Path]:
    """A table goes through a file, and so through the same checks as any other."""
    if isinstance(source, str | os.PathLike):
        with fetched(source) as path:
            yield path
        return
    if not isinstance(source, pa.Table):
        raise InputError(f"A {type(source).__name__} is no path or Arrow table. Convert it with `pyarrow.table(...)`.")
    with tempfile.TemporaryDirectory(prefix="replay-") as folder:
        path = Path(folder, name)
        pq.write_table(source, path)
        yield path
