"""Finds the results that a path names, and what their metadata says of how they were run."""

import json
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Workload:
    """What the runs of a folder share, and the `notes` on what they do not."""

    requests_hash: str
    schedule_hashes: frozenset[str]
    notes: list[str]


def shared_workload(files: list[TraceFile]) -> Workload:
    """Refuses runs of other requests or another load, since figures over those would describe none of them."""
    first, hashes = files[0], [file.hashes() for file in files]
    requests_hash, schedules = hashes[0]["requests_hash"], frozenset(each["schedule_hash"] for each in hashes)
    varying = {"arrival times": len(schedules) > 1}
    for file, own in zip(files, hashes, strict=True):
        if (
            differences := ["their requests"]
            if own["requests_hash"] != requests_hash
            else load_differences(first, file)
        ):
            raise InputError(
                f"{first.path} and {file.path} are not repeats of one run: they differ in {', '.join(differences)}. "
                "Name one result, or give each workload and load a folder of its own."
            )
    for name in ("url", "model", *_WORK_SETTINGS):
        varying[name] = len({json.dumps(recorded(file, "settings", name), sort_keys=True) for file in files}) > 1
    names = ", ".join(
        name for name, varies in varying.items() if varies and name != "salt"
    )  # a new salt avoids the cache
    notes = [f"The runs in {first.path.parent} count as repeats, though they differ in {names}."] if names else []
    return Workload(requests_hash, schedules, notes)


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
