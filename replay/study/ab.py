"""One trace on several servers, in turns."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import msgspec

from replay.analyze.capacity import Step
from replay.analyze.diff import Diff, diff_results, parse_limits
from replay.analyze.slo import Slo
from replay.analyze.standing import require_tags
from replay.errors import InputError
from replay.settings import Load, Settings, for_each
from replay.study.folder import make_folder
from replay.study.runner import Study

SIDES = ascii_lowercase
_MOST_RUNS = 1000  # far above real use


@dataclass(frozen=True)
class Rounds:
    sides: int
    runs: int
    load: Load
    slo: str | None = None
    max_regression: Sequence[str] = ()
    strict: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.sides <= len(SIDES):
            raise InputError(f"ab compares 2 to {len(SIDES)} servers. Give --url for each, the baseline first.")
        if not 1 <= self.runs <= _MOST_RUNS:
            raise InputError(f"--runs must be 1 or more, and at most {_MOST_RUNS:,}. Five find a change of about 5%.")
        slo = None if self.slo is None else Slo.parse(self.slo)  # both are refused now, not after the runs
        parse_limits(self.max_regression, has_slo=slo is not None)


def turns(sides: int, runs: int) -> list[tuple[int, int]]:
    """Pairs of round and side. Every other round is mirrored (A B, B A), so over two a steady drift cancels."""
    pairs = []
    for run in range(runs):
        order = reversed(range(sides)) if run % 2 else range(sides)
        pairs += [(run, side) for side in order]
    return pairs


def sides_of(common: Settings, urls: Sequence[str | Sequence[str]], **own: Sequence[str] | None) -> list[Settings]:
    """Each side's settings. Each of its `own` is given once, or once for each side."""
    columns: dict[str, Sequence[Any]] = {"url": urls}
    columns |= {name: for_each(name, values, len(urls), "servers") for name, values in own.items() if values}
    return [replace(common, **{name: each[side] for name, each in columns.items()}) for side in range(len(urls))]


def take_turns(study: Study, rounds: Rounds) -> list[list[Step]]:
    """Makes the runs. Returns those of each side."""
    folders = [study.folder.path / name for name in SIDES[: rounds.sides]]
    paths = {(run, side): folders[side] / f"run-{run + 1:02}.parquet" for run, side in turns(rounds.sides, rounds.runs)}
    for folder in folders:
        make_folder(folder)
        _check_strays(study, folder, set(paths.values()))
    steps: list[list[Step]] = [[] for _ in folders]
    for (_, side), path in paths.items():
        steps[side].append(study.result(path, side, rounds.load))
    return steps


def compare(study: Study, rounds: Rounds) -> dict[str, Diff]:
    """Makes the runs. Returns the diff of each further side against the first, by the name of its folder."""
    if rounds.slo:
        require_tags(Slo.parse(rounds.slo), study.trace)
    take_turns(study, rounds)
    study.stop_server()
    folders = [study.folder.path / name for name in SIDES[: rounds.sides]]
    flags = [*(["--slo", rounds.slo] if rounds.slo else []), *(["--strict"] if rounds.strict else [])]
    flags += [word for limit in rounds.max_regression for word in ("--max-regression", limit)]
    study.require_news(shlex.join(["replay", "diff", *map(str, folders[:2]), *flags]))
    diffs = {}
    for folder in folders[1:]:
        found = diff_results(
            folders[0], folder, slo=rounds.slo, max_regression=rounds.max_regression, strict=rounds.strict
        )
        diffs[folder.name] = msgspec.structs.replace(found, findings=[*found.findings, *study.findings])
    return diffs


def _check_strays(study: Study, folder: Path, planned: set[Path]) -> None:
    """A diff takes every result in a folder for a repeat."""
    for path in sorted({*folder.glob("*.parquet"), *(each.with_suffix("") for each in folder.glob("*.journal"))}):
        study.folder.check(path)
        if path not in planned:
            raise InputError(f"{path} is from a study with more runs. Raise --runs, or pass --force to start afresh.")
