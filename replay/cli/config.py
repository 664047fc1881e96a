"""`--config FILE.toml`: a command's flags in a file.

The keys are the command's own flags with underscores, and so follow from `Settings` as those do. The file gives the
flags their defaults, so each value is read and checked by the same code as one that was typed.
"""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer.core import TyperCommand

from replay.cli.flags import MAIN, is_path, option
from replay.errors import InputError
from replay.toml_file import read_toml
from replay.trace.remote import is_remote

Config = Annotated[
    Path | None, option(MAIN, "FILE.toml", "Any of these flags, by its name with underscores. Flags override it.")
]

_PACES = ("rate", "speed", "concurrency")  # a run has only one, so a flag for any of them overrides all in the file
_TABLE_ENTRIES = {"headers": "{}: {}", "labels": "{}={}"}  # how a table's entry is typed
# Repeatable flags that each set one named entry, and what ends its name. Such a flag overrides only that entry.
_NAME_ENDS = {"headers": "[:=]", "labels": "=", "max_regression": "="}
_FILES = ("ca_cert",)  # besides the flags that take a Path


class _Key(NamedTuple):
    parameter: Any
    negated: bool = False  # `check = false` is `--no-check`


class Configurable(TyperCommand):
    """A command that has `--config`."""

    own_tables: tuple[str, ...] = ()  # keys that are no flags, and that the command reads itself

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        if isinstance(given.get("config"), str) and not given.get("help"):
            path = Path(given["config"])
            defaults = defaults_from(read_settings(path), self, path)
            if given.get("concurrency"):
                defaults.pop("max_in_flight", None)
            if any(given.get(name) for name in _PACES):
                defaults = {name: value for name, value in defaults.items() if name not in _PACES}
            ctx.default_map = defaults
            args = [*self._entries_left(defaults, given), *args]
        return super().parse_args(ctx, args)

    def _entries_left(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
        """As flags: the file's entries that no flag names. A default is dropped whole once its flag is given."""
        flags = []
        for parameter in self.params:
            name = parameter.name or ""
            if name in _NAME_ENDS and given.get(name):
                overridden = {_name_of(entry, name) for entry in given[name]}
                left = [entry for entry in defaults.get(name, []) if _name_of(entry, name) not in overridden]
                flags += [word for entry in left for word in (parameter.opts[0], entry)]
        return flags


def _name_of(entry: str, parameter: str) -> str:
    return re.split(_NAME_ENDS[parameter], entry, maxsplit=1)[0].strip().lower()


def own_table(path: Path, name: str) -> Any:
    return next((value for key, value in read_settings(path).items() if _plain(key) == name), None)


def _plain(key: str) -> str:
    return key.lower().lstrip("-").replace("-", "_")


def read_settings(path: Path) -> dict[str, Any]:
    return read_toml(
        path,
        if_unreadable="Name a TOML file of settings.",
        kind="TOML",
        if_malformed='Write each setting like `duration = "30s"`.',
    )


def defaults_from(table: Mapping[str, Any], command: Configurable, path: Path) -> dict[str, Any]:
    """The file's values by the names of the command's parameters. Its paths start from its own folder."""
    keys, defaults = _keys_of(command), {}
    taken: dict[str, str] = {}  # by parameter: the key that set it, as that was written
    for written, value in table.items():
        name = _plain(written)
        if name not in keys and name not in command.own_tables:
            near = difflib.get_close_matches(name, [*keys, *command.own_tables], n=1)
            guess = f"Did you mean `{near[0]}`? " if near else ""
            raise InputError(
                f"{path} has the key `{written}`, which is not a setting here. {guess}"
                f"The keys are the flags of `replay {command.name} --help`, with underscores."
            )
        target = keys[name].parameter.name if name in keys else name
        if taken.setdefault(target, written) != written:
            raise InputError(f"{path} has both `{taken[target]}` and `{written}`, which are one setting.")
        if name not in keys:
            continue
        parameter = keys[name].parameter
        names_file = is_path(command, parameter.name) or parameter.name in _FILES
        try:
            defaults[parameter.name] = _as_typed(value, keys[name], path.parent if names_file else None)
        except ValueError as error:  # the value is not repeated: it may be a key
            raise InputError(f"In {path}, `{written}` must be {error}.") from None
    return defaults


def _keys_of(command: Any) -> dict[str, _Key]:
    keys = {}
    for parameter in command.params:
        if parameter.name == "config":
            continue
        is_flag = getattr(parameter, "is_flag", False)
        for spelling in parameter.opts:
            if spelling.startswith("--") or not spelling.startswith("-"):
                name = spelling.lstrip("-").replace("-", "_")
                keys[name] = _Key(parameter)
                if is_flag:
                    opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
                    keys[opposite] = _Key(parameter, negated=True)
        if not is_flag:
            keys.setdefault(parameter.name, _Key(parameter))  # the Python keyword, such as `duration_s`
    return keys


def _as_typed(value: Any, key: _Key, folder: Path | None) -> Any:
    """As the command line would give it, and from the `folder` if it is a path.

    Raises ValueError with what it should have been.
    """
    parameter = key.parameter
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise ValueError("true or false, without quotes")
        return value != key.negated
    if isinstance(value, dict) and parameter.name in _TABLE_ENTRIES:
        return [_TABLE_ENTRIES[parameter.name].format(name, _text(each)) for name, each in value.items()]
    if isinstance(value, dict) and parameter.name == "extra_body":
        return json.dumps(value, default=str)
    if isinstance(value, dict) and parameter.name in ("slo", "max_regression"):
        value = [f"{name}={_text(each)}" for name, each in value.items()]
    texts = [_text(each) for each in (value if isinstance(value, list) else [value])]
    if folder:
        texts = [each if is_remote(each) else os.path.join(folder, os.path.expanduser(each)) for each in texts]
    if getattr(parameter, "multiple", False):
        return texts
    if isinstance(value, list) and parameter.name not in ("slo", *_PACES):  # those are typed with commas
        raise ValueError("one value, not a list")
    return ",".join(texts)


def _text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        raise ValueError("a string or a number")
    return str(value)
