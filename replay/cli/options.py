"""The flags of `Load` and `Settings`, made from their fields, for `takes`."""

import inspect
import json
from collections.abc import Callable, Collection
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from replay.cli.flags import duration, option, share
from replay.errors import InputError, as_flag
from replay.settings import ABOUT, OF_THE_SERVER, SHARES, Load, Settings

# Neither reader repeats its input, which may hold a key.


def _json_object(text: str) -> dict[str, Any]:
    example = """Write it like --extra-body '{"top_p": 0.9}'."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not JSON ({error}). {example}") from None
    if not isinstance(value, dict):
        raise InputError(f"--extra-body is not a JSON object. {example}")
    return value


def _header(text: str) -> tuple[str, str]:
    at = min((index for index in map(text.find, ":=") if index > 0), default=0)
    if not at:
        raise InputError("A --header lacks its name or its colon. Write it like --header 'X-Team: search'.")
    return text[:at].strip(), text[at + 1 :].strip()


def _label(text: str) -> tuple[str, str]:
    key, assigns, value = text.partition("=")
    if not (key.strip() and assigns):
        raise InputError("A --label lacks its key or its `=`. Write it like --label gpu=H100.")
    return key.strip(), value.strip()


_READERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {  # of flags that are not typed as their fields are
    "extra_body": (str | None, _json_object),
    "headers": (list[str] | None, lambda texts: dict(map(_header, texts))),
    "metrics_url": (list[str] | None, tuple),
    "labels": (list[str] | None, lambda texts: dict(map(_label, texts))),
    **dict.fromkeys(["check", "stream"], (bool | None, lambda negated: not negated)),
    **{name: (str | None, partial(duration, as_flag(name))) for name in ABOUT if name.endswith("_s")},
    **{name: (str | None, partial(share, as_flag(name))) for name in SHARES},
}


def _flags_of(kind: type[Load | Settings], only: Collection[str] = ABOUT) -> Callable[..., Any]:
    """A function that makes a `kind`, and whose parameters Typer takes for flags."""

    def build(**given: Any) -> Any:
        values = {name: value for name, value in given.items() if value is not None}
        for name, (_, read) in _READERS.items():
            if name in values:
                values[name] = read(values[name])
        return kind(**values)

    flagged = [each for each in fields(kind) if each.name in only and ABOUT[each.name].panel]
    parameters = [_parameter(each.name, each.type, getattr(kind(), each.name)) for each in flagged]
    build.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return build


def _parameter(name: str, typed_as: Any, default: Any) -> inspect.Parameter:
    about = ABOUT[name]
    flags = about.flags or [as_flag(name, False if default is True else None)]  # what is on gets --no-NAME
    shown = f"{default:g}" if isinstance(default, float) else False
    if name in _READERS:
        typed_as, default = _READERS[name][0], None
    flag = Annotated[typed_as, option(about.panel, about.metavar, about.help, *flags, show_default=shown)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=flag)


load_flags, settings_flags, server_flags = _flags_of(Load), _flags_of(Settings), _flags_of(Settings, OF_THE_SERVER)
