"""The configurations that `tune` tries: every combination of a grid's values, filled into one command."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.errors import InputError
from replay.study.server import ServerCommand

Value = str | int | float | bool
_MOST_CONFIGURATIONS = 1000  # each takes minutes
_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+-]")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Value]  # as they may be shown
    command: ServerCommand

    @property
    def labels(self) -> dict[str, str]:
        return {name: _argument(value) for name, value in self.values.items()}

    @property
    def name(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.labels.items())

    @property
    def folder_name(self) -> str:
        """Its name, where that is safe in a path. A value that is hidden there needs the command to tell it apart."""
        safe = _UNSAFE.sub("_", self.name)[:_LONGEST_NAME]
        digest = hashlib.sha256(f"{self.name} {self.command.identity}".encode()).hexdigest()[:6]
        return safe if safe == self.name else f"{safe}-{digest}"


def candidates_of(grid: Any, command: ServerCommand) -> list[Candidate]:
    """In the grid's order, with its last name changing fastest."""
    if not (isinstance(grid, Mapping) and grid):
        raise InputError("The study has no table [grid]. Add one with each name's values, such as seqs = [32, 64].")
    if unfilled := sorted(command.placeholders - set(grid)):
        raise InputError(f"`launch` has {{{unfilled[0]}}}, which is not in [grid]. Add its values there.")
    columns = {name: values if isinstance(values, list) else [values] for name, values in grid.items()}
    for name, values in columns.items():
        if name not in command.placeholders:
            cure = "If it is a setting, move it above the line [grid]."
            raise InputError(f"[grid] has `{name}`, but `launch` has no {{{name}}}, so it would change nothing. {cure}")
        if not values or not all(_is_value(each) for each in values):
            raise InputError(f"`{name}` in [grid] must be a list of strings, finite numbers, or true and false.")
        if len(set(map(_argument, values))) < len(values):
            raise InputError(f"`{name}` in [grid] has a value twice. Remove one.")
    if (count := math.prod(map(len, columns.values()))) > _MOST_CONFIGURATIONS:
        raise InputError(f"[grid] makes {count:,} configurations. The most is {_MOST_CONFIGURATIONS:,}.")
    found = []
    for combination in itertools.product(*columns.values()):
        chosen = dict(zip(columns, combination, strict=True))
        filled = command.filled({name: _argument(value) for name, value in chosen.items()})
        shown = {name: filled.scrub(value) if isinstance(value, str) else value for name, value in chosen.items()}
        found.append(Candidate(shown, filled))
    return found


def _is_value(value: Any) -> bool:
    if isinstance(value, str):
        return "\x00" not in value
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _argument(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
