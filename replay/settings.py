"""What a user chooses about a run, listed once.

A field's `About` gives its flag, and its role says whether a result stores it, whether `diff` compares it and whether
it makes a study another study. To add a setting, add its field here and its keyword to `replay.run_trace`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from itertools import chain
from typing import Any, TypeVar

from replay.errors import InputError, setting
from replay.wire import APIS
from replay.wire.engines import ENGINES, engine_named

DEFAULT_TIMEOUT_S = 600.0
_FROM_THE_TRACE = ("messages", "prompt", "stream")

T = TypeVar("T")


class Role(Enum):
    SERVER = auto()  # names what is measured, so the sides of a diff may differ in it
    WORK = auto()  # changes what the server is asked to do
    LOAD = auto()  # changes when it is asked
    CLIENT = auto()  # changes what is measured or kept, but not the work
    SECRET = auto()  # only its names are stored
    SETUP = auto()  # is not stored: a result records what came of it, such as the engine that was found


@dataclass(frozen=True)
class About:
    role: Role
    panel: str = ""  # of `--help`. Without one, each command declares the flag in its own way
    metavar: str = ""
    help: str = ""
    flags: tuple[str, ...] = ()  # where they do not follow from the name
    choices: tuple[str, ...] = ()
    least: int = 1  # of a count


def _field(default: T, role: Role, panel: str = "", metavar: str = "", help: str = "", **more: Any) -> T:
    about = {"about": About(role, panel, metavar, help, **more)}
    made: T = field(default_factory=lambda: default, metadata=about, repr=False)  # a value may hold a key
    return made


_LOAD, _REQUESTS, _SERVER, _CLIENT = "Load (default: the trace's own times)", "Requests", "Server", "Client"


@dataclass(frozen=True, kw_only=True)
class Load:
    """When requests are sent. With nothing set: at the trace's own times, however many are in flight."""

    rate: float | None = _field(
        None, Role.LOAD, _LOAD, "R", "Rescale arrivals to R requests a second.", flags=("--rate", "--request-rate")
    )
    speed: float | None = _field(None, Role.LOAD, _LOAD, "X", "Play arrivals X times as fast.")
    max_in_flight: int | None = _field(None, Role.LOAD, _LOAD, "N", "Hold requests back while N are in flight.")
    concurrency: int | None = _field(None, Role.LOAD, _LOAD, "N", "A closed loop of N users; arrivals are ignored.")
    duration_s: float | None = _field(None, Role.LOAD, _LOAD, "S", "Stop sending after S seconds.")

    def __post_init__(self) -> None:
        _check_values(self)
        rate, speed, cap = map(setting, ("rate", "speed", "max_in_flight"))
        if self.rate is not None and self.speed is not None:
            raise InputError(f"{rate} and {speed} both rescale the arrivals. Give one of them.")
        if self.concurrency and (self.rate or self.speed or self.max_in_flight):
            raise InputError(
                f"{setting('concurrency')} is a closed loop, which ignores arrivals, so {rate}, {speed} and {cap} "
                f"do not go with it. For a rate with a cap, give {rate} and {cap}."
            )

    @property
    def slots(self) -> int | None:
        return self.concurrency or self.max_in_flight


@dataclass(frozen=True)
class Settings:
    url: str | None = _field(None, Role.SERVER)
    load: Load = field(default_factory=lambda: Load())
    model: str | None = _field(None, Role.SERVER, _REQUESTS, "NAME", "Default: the server's only model.")
    endpoint: str | None = _field(
        None, Role.WORK, _REQUESTS, "API", "chat or completions. Default: each row's.", choices=tuple(APIS)
    )
    force_length: bool = _field(
        True,
        Role.WORK,
        _REQUESTS,
        "",
        "Make replies as long as the trace says.",
        flags=("--force-length/--no-force-length",),
    )
    extra_body: Mapping[str, Any] = _field({}, Role.WORK, _REQUESTS, "JSON", "More body fields; null removes one.")
    headers: Mapping[str, str] = _field({}, Role.SECRET, _REQUESTS, "'NAME: VALUE'", "One more header; repeatable.")
    salt: str | None = _field(None, Role.WORK, _REQUESTS, "TEXT", "Put TEXT before each conversation.")
    fresh_cache: bool = _field(False, Role.WORK)
    warmup: int = _field(0, Role.CLIENT, _REQUESTS, "N", "First send N other prompts, outside all figures.", least=0)
    save_text: bool = _field(False, Role.CLIENT, _REQUESTS, "", "Store the generated text.")
    engine: str | None = _field(None, Role.SETUP, _SERVER, "NAME", f"{', '.join(ENGINES)}. Default: detected.")
    wait_s: float = _field(0, Role.SETUP, _SERVER, "S", "Wait up to S seconds for it to start.", least=0)
    timeout_s: float = _field(
        DEFAULT_TIMEOUT_S, Role.CLIENT, _SERVER, "S", "The longest wait for a request's next token."
    )
    check: bool = _field(True, Role.SETUP, _SERVER, "", "Skip the checks of the model and context.")
    server_metrics: bool = _field(False, Role.SETUP, _SERVER, "", "Store its Prometheus gauges.")
    ca_cert: str | None = _field(None, Role.SETUP, _SERVER, "FILE", "Trust this certificate authority (PEM).")
    insecure: bool = _field(False, Role.SETUP, _SERVER, "", "Do not verify its certificate.")
    workers: int | None = _field(None, Role.SETUP, _CLIENT, "N", "Processes that send. Default: as the load needs.")
    ray: str | None = _field(None, Role.SETUP, _CLIENT, "ADDRESS", "Run them on a Ray cluster; `local` starts one.")
    transport: str = _field(
        "auto",
        Role.SETUP,
        _CLIENT,
        "NAME",
        "auto, kernel (Linux; exact) or aiohttp.",
        choices=("auto", "kernel", "aiohttp"),
    )

    def __post_init__(self) -> None:
        body = setting("extra_body")
        if not isinstance(self.extra_body, Mapping):
            raise InputError(f"{body} must be a dict of body fields, such as {{'top_p': 0.9}}.")
        if not isinstance(self.headers, Mapping) or not all(isinstance(x, str) for x in chain(*self.headers.items())):
            raise InputError(f"{setting('headers')} must be a dict of strings, such as {{'X-Team': 'search'}}.")
        _check_values(self)
        if self.engine is not None and not engine_named(self.engine):
            raise InputError(f"{setting('engine')} is {self.engine!r}. Choose one of {', '.join(ENGINES)}.")
        try:
            json.dumps([dict(self.extra_body), self.model, self.salt], allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            sent = f"{body}, {setting('model')} or {setting('salt')}"
            raise InputError(f"{sent} cannot be sent as JSON ({error}). Mend it.") from None
        for name in _FROM_THE_TRACE:
            if name in self.extra_body and self.extra_body[name] is not True:
                raise InputError(f"{body} cannot set `{name}`: replay streams the trace's prompts. Leave it out.")


ABOUT: dict[str, About] = {
    each.name: each.metadata["about"] for each in (*fields(Load), *fields(Settings)) if each.metadata
}


def names_of(*roles: Role) -> list[str]:
    return [name for name, about in ABOUT.items() if about.role in roles]


def settings_of(given: Mapping[str, Any]) -> Settings:
    """From values by their names. Other names are passed over, and None stands for the default."""
    values = {name: given[name] for name in ABOUT if given.get(name) is not None}
    load = Load(**{name: values.pop(name) for name in names_of(Role.LOAD) if name in values})
    return Settings(load=load, **values)


def _check_values(settings: Load | Settings) -> None:
    for each in fields(settings):
        value, about = getattr(settings, each.name), ABOUT.get(each.name)
        if value is None or about is None:
            continue
        wrong = f"{setting(each.name)} is {value!r}."
        if about.choices and value not in about.choices:
            raise InputError(f"{wrong} Choose one of {', '.join(about.choices)}.")
        if each.type in (int, int | None) and not (isinstance(value, int) and value >= about.least):
            raise InputError(f"{wrong} It must be a whole number, {about.least} or more.")
        in_range = isinstance(value, int | float) and (value > 0 or value == about.least)
        if each.type in (float, float | None) and not in_range:
            raise InputError(f"{wrong} It must be a number above 0.")
