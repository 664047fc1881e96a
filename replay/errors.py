"""Failures that a user can mend. Each message names the place, the cause and the cure.

A message never spells a setting itself. It holds `setting("duration_s", 30)`, which the command line shows as
`--duration 30`, and Python as `duration_s=30`. Notes that pass through a front end do the same.
"""

import json
import re
import shlex
from collections.abc import Callable

Value = str | float | bool | None
Spelling = Callable[[str, Value], str]

_MARK = re.compile('\ufdd0(\\w+) ("(?:[^"\\\\]|\\\\.)*"|true|false|null|-?\\d+(?:\\.\\d+)?(?:e[+-]\\d+)?)\ufdd1')
_ODD_FLAGS = {"n": "-n", "output": "-o", "columns": "--column", "headers": "--header", "labels": "--label"}


def setting(name: str, value: Value = None) -> str:
    """Stands in a message for a keyword of the Python API, or a key of a recipe, with a value to give it."""
    return f"\ufdd0{name} {json.dumps(value)}\ufdd1"  # between two code points that Unicode keeps for internal use


def spell(message: str, spelling: Spelling) -> str:
    return _MARK.sub(lambda mark: spelling(mark[1], json.loads(mark[2])), message)


def as_flag(name: str, value: Value = None) -> str:
    dashes = "--no-" if value is False else "--"
    flag = _ODD_FLAGS.get(name) or dashes + name.removesuffix("_s").replace("_", "-")
    return flag if value is None or isinstance(value, bool) else f"{flag} {shlex.quote(str(value))}"


def as_keyword(name: str, value: Value = None) -> str:
    if name == "columns" and value:
        field, _, column = str(value).partition("=")
        columns = {field: column}
        return f"`columns={columns}`"
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


def one_line(error: BaseException, most_characters: int = 200) -> str:
    """A library's error, to be quoted in one of ours. Some run to pages."""
    return " ".join(str(error).split())[:most_characters]


class ReplayError(Exception):
    """The work could not be done: the server was not usable, or the machine failed."""

    exit_code = 1

    @property
    def message(self) -> str:
        """With its settings not yet spelled: for a front end, or for another message that quotes this one."""
        return super().__str__()

    def __str__(self) -> str:
        return spell(self.message, as_keyword)


class InputError(ReplayError):
    """A file, flag or argument is wrong."""

    exit_code = 2
