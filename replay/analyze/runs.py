"""Finds the results that a path names, and what their metadata says of how they were run."""

import json
from pathlib import Path
from typing import Any

from replay.errors import InputError
from replay.trace.read import TraceFile

_WORK_SETTINGS = ("endpoint", "force_length", "extra_body", "salt", "fresh_cache")


def open_runs(path: str | Path) -> list[TraceFile]:
    """One result, or each in a folder of repeats. A trace that lies among them is no repeat."""
    path = Path(path)
    files = _results_in(path) if path.is_dir() else [TraceFile(path)]
    for file in files:
        file.require_result()
    return files


def check_repeats(files: list[TraceFile]) -> dict[str, str]:
    """The hashes that the runs share. Figures over runs of different work would describe none of them."""
    first, *others = files
    hashes = first.hashes()
    for file in others:
        differences = [f"`{name}`" for name, value in file.hashes().items() if value != hashes[name]]
        if differences := differences or load_differences(first, file):
            raise InputError(
                f"{first.path} and {file.path} are not repeats of one run: they differ in {', '.join(differences)}. "
                "Name one result, or give each workload and load a folder of its own."
            )
    return hashes


def recorded(file: TraceFile, *keys: str) -> Any:
    """A nested value of the metadata, or None: other tools drop all or part of it."""
    value: Any = file.metadata
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def load_differences(a: TraceFile, b: TraceFile) -> list[str]:
    loads = [_load(file) for file in (a, b)]
    if loads[0] is None or loads[1] is None:
        return []
    return _differences(loads[0], loads[1], sorted(loads[0] | loads[1]))


def work_differences(a: TraceFile, b: TraceFile) -> list[str]:
    """The settings that change what a server is asked to do, where both files record them."""
    first, second = (recorded(file, "settings") for file in (a, b))
    if not isinstance(first, dict) or not isinstance(second, dict):
        return []
    return _differences(first, second, [name for name in _WORK_SETTINGS if name in first and name in second])


def _load(file: TraceFile) -> dict[str, Any] | None:
    load = recorded(file, "settings", "load")
    if not isinstance(load, dict):
        return None
    return {name: value for name, value in load.items() if (name, value) != ("speed", 1)}


def _differences(a: dict[str, Any], b: dict[str, Any], names: list[str]) -> list[str]:
    return [
        f"{name} ({json.dumps(a.get(name))} and {json.dumps(b.get(name))})"
        for name in names
        if (a.get(name) or None) != (b.get(name) or None)
    ]


def _results_in(folder: Path) -> list[TraceFile]:
    # Opening the result of a killed run says how to recover it.
    killed = (journal.with_suffix("") for journal in folder.glob("*.parquet.journal"))
    paths = sorted(path for path in {*folder.glob("*.parquet"), *killed} if not path.name.startswith("."))
    if results := [file for file in map(TraceFile, paths) if file.is_result]:
        return results
    deeper = sorted({str(path.parent) for path in folder.glob("*/*.parquet")})
    cure = f"Name one of its folders: {', '.join(deeper[:5])}." if deeper else "Name a result, or a folder of them."
    raise InputError(f"{folder} holds no result (*.parquet). {cure}")
