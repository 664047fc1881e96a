"""Finds the results that a path names, and what their metadata says of how they were run."""

from dataclasses import dataclass
from pathlib import Path

from replay.errors import InputError
from replay.settings import Role
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile


def open_runs(path: str | Path) -> list[TraceFile]:
    """One result, or each in a folder of repeats. A trace that lies among them is no repeat."""
    path = Path(path)
    files = _results_in(path) if path.is_dir() else [TraceFile(path)]
    for file in files:
        file.require_result()
    return files


@dataclass(frozen=True)
class SharedWorkload:
    """What the runs of a folder share, and the `notes` on what they do not."""

    requests_hash: str
    schedule_hashes: frozenset[str]
    notes: list[str]


def shared_workload(files: list[TraceFile]) -> SharedWorkload:
    """Refuses runs of other requests or another load, since figures over those would describe none of them."""
    first, hashes = files[0], [file.hashes() for file in files]
    requests_hash, schedules = hashes[0]["requests_hash"], frozenset(each["schedule_hash"] for each in hashes)
    for file, own in zip(files, hashes, strict=True):
        other_requests = own["requests_hash"] != requests_hash
        if found := ["their requests"] if other_requests else [*differences(first, file, Role.LOAD).values()]:
            raise InputError(
                f"{first.path} and {file.path} are not repeats of one run: they differ in {', '.join(found)}. "
                "Name one result, or give each workload and load a folder of its own."
            )
    varying = {name for file in files for name in differences(first, file, Role.SERVER, Role.WORK)}
    varying.discard("salt")  # a new one avoids the cache
    names = ", ".join(["arrival times"] * (len(schedules) > 1) + sorted(varying))
    notes = [f"The runs in {first.path.parent} count as repeats, though they differ in {names}."] if names else []
    return SharedWorkload(requests_hash, schedules, notes)


def differences(a: TraceFile, b: TraceFile, *roles: Role) -> dict[str, str]:
    return RunMetadata.read(a.metadata).differences(RunMetadata.read(b.metadata), *roles)


def _results_in(folder: Path) -> list[TraceFile]:
    # Opening the result of a killed run says how to recover it.
    killed = (journal.with_suffix("") for journal in folder.glob("*.parquet.journal"))
    paths = sorted(path for path in {*folder.glob("*.parquet"), *killed} if not path.name.startswith("."))
    if results := [file for file in map(TraceFile, paths) if file.is_result]:
        return results
    deeper = sorted({str(path.parent) for path in folder.glob("*/*.parquet")})
    cure = f"Name one of its folders: {', '.join(deeper[:5])}." if deeper else "Name a result, or a folder of them."
    raise InputError(f"{folder} holds no result (*.parquet). {cure}")
