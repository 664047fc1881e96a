"""What a user chooses about a run, listed once.

A field's `About` gives its flag, and its role says whether a result stores it, whether `diff` compares it and whether
it makes a study another study. To add a setting, add its field here and its keyword to `replay.run_trace`.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from itertools import chain
from typing import Any, TypeVar

from replay.errors import InputError, setting
from replay.secrets import looks_like_key
from replay.wire import APIS
from replay.wire.engines import ENGINES, engine_named

# As in OpenAI's SDK: a queue may hold a request for minutes, but a dead server must not hold a run for ever.
DEFAULT_TIMEOUT_S = 600.0
# A steady start spreads the requests that are under way at their users' points over this share of the run, so that they
# neither arrive as one burst nor leave a quick server idle. The steady window opens after it.
STEADY_RAMP_SHARE = 0.05
# These are far above real use. They refuse a slip of the finger before it fills the machine, or Python's stack.
_MOST_WORKERS, _MOST_LOCAL_WORKERS = 4096, max(64, 2 * (os.cpu_count() or 1))
_MOST_URLS = 1024
_DEEPEST_BODY = 64
PROMPT_FIELDS = ("messages", "prompt", "input", "query", "documents", "texts")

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
    most: int = 10**9


def _field(default: T, role: Role, panel: str = "", metavar: str = "", help: str = "", **more: Any) -> T:
    about = {"about": About(role, panel, metavar, help, **more)}
    made: T = field(default_factory=lambda: default, metadata=about, repr=False)  # a value may hold a key
    return made


_LOAD, _REQUESTS, _SERVER, _CLIENT = "Load (default: the trace's own times)", "Requests", "Server", "Client"
_USERS = "Users (default: they wait, and never retry)"
SHARES = ("cancel", "stop_at_error_rate")


@dataclass(frozen=True, kw_only=True)
class Load:
    """When requests are sent. With nothing set: at the trace's own times, however many are in flight."""

    rate: float | None = _field(
        None, Role.LOAD, _LOAD, "R", "Rescale arrivals to R requests a second.", flags=("--rate", "--request-rate")
    )
    speed: float | None = _field(None, Role.LOAD, _LOAD, "X", "Play arrivals X times as fast.")
    max_in_flight: int | None = _field(None, Role.LOAD, _LOAD, "N", "Hold requests back while N are in flight.")
    concurrency: int | None = _field(None, Role.LOAD, _LOAD, "N", "A closed loop of N users; arrivals are ignored.")
    duration_s: float | None = _field(None, Role.LOAD, _LOAD, "S", "Stop sending after this long: 90, 30s, 5min.")
    loop: bool = _field(False, Role.LOAD, _LOAD, "", "Go round the trace until --duration is over.")
    start: str | None = _field(
        None,
        Role.LOAD,
        _LOAD,
        "WHERE",
        "steady: users start inside conversations, the default for --loop --concurrency. Or beginning.",
        choices=("steady", "beginning"),
    )
    max_idle_s: float | None = _field(
        None, Role.LOAD, _LOAD, "S", "When nothing is in flight, wait no longer than this.", least=0
    )

    def __post_init__(self) -> None:
        _check_values(self)
        rate, speed, cap = map(setting, ("rate", "speed", "max_in_flight"))
        if self.rate is not None and self.speed is not None:
            raise InputError(f"{rate} and {speed} both rescale the arrivals. Give one of them.")
        if self.loop and self.duration_s in (None, float("inf")):
            raise InputError(
                f"{setting('loop')} would never end. Give it a time, such as {setting('duration_s', 600)}."
            )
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
    url: str | Sequence[str] | None = _field(None, Role.SERVER)  # several are the replicas of a fleet
    load: Load = field(default_factory=lambda: Load())
    model: str | None = _field(None, Role.SERVER, _REQUESTS, "NAME", "Default: the server's only model.")
    endpoint: str | None = _field(
        None, Role.WORK, _REQUESTS, "API", f"{', '.join(APIS)}. Default: each row's.", choices=tuple(APIS)
    )
    force_length: bool = _field(
        True,
        Role.WORK,
        _REQUESTS,
        "",
        "Make replies as long as the trace says.",
        flags=("--force-length/--no-force-length",),
    )
    stream: bool = _field(True, Role.WORK, _REQUESTS, "", "Ask for whole replies: E2E, but no TTFT or TPOT.")
    extra_body: Mapping[str, Any] = _field({}, Role.WORK, _REQUESTS, "JSON", "More body fields; null removes one.")
    headers: Mapping[str, str] = _field({}, Role.SECRET, _REQUESTS, "'NAME: VALUE'", "One more header; repeatable.")
    session_header: str | None = _field(
        None, Role.WORK, _REQUESTS, "NAME", "A header with one value for each conversation, for a router."
    )
    mark_cache: bool = _field(False, Role.WORK, _REQUESTS, "", "On the Messages API, mark each prompt for caching.")
    history: str = _field(
        "fixed",
        Role.WORK,
        _REQUESTS,
        "KIND",
        "fixed: the trace's replies. live: the server's own, in later prompts.",
        choices=("fixed", "live"),
    )
    fresh_cache: bool = _field(
        True,
        Role.WORK,
        _REQUESTS,
        "",
        "Salt the prompts, so that none is in the cache from an earlier run.",
        flags=("--fresh-cache/--no-fresh-cache",),
    )
    salt: str | None = _field(None, Role.WORK, _REQUESTS, "TEXT", "Your own salt, put before each conversation.")
    labels: Mapping[str, str] = _field({}, Role.SERVER, _SERVER, "KEY=VALUE", "Says what it runs on; repeatable.")
    warmup: int = _field(
        0, Role.CLIENT, _REQUESTS, "N", "First send N other prompts, outside all figures.", least=0, most=10**5
    )
    save_text: bool = _field(False, Role.CLIENT, _REQUESTS, "", "Store the generated text.")
    cancel: float | None = _field(
        None, Role.WORK, _USERS, "SHARE", "Hang up on this share of the requests, the same ones each time.", least=0
    )
    patience_s: float | None = _field(None, Role.WORK, _USERS, "S", "Give up when the first token is this late.")
    retry: str = _field(
        "none",
        Role.WORK,
        _USERS,
        "SDK",
        "Try again as the SDK of openai or anthropic does.",
        choices=("none", "openai", "anthropic"),
    )
    stop_at_error_rate: float | None = _field(
        None, Role.CLIENT, _CLIENT, "SHARE", "End the run once more of its requests have failed.", least=0
    )
    engine: str | None = _field(None, Role.SETUP, _SERVER, "NAME", f"{', '.join(ENGINES)}. Default: detected.")
    api_key_env: str | None = _field(
        None,
        Role.SETUP,
        _SERVER,
        "NAME",
        "The variable with its key. Default: OPENAI_API_KEY, or ANTHROPIC_API_KEY for messages.",
    )
    wait_s: float = _field(0, Role.SETUP, _SERVER, "S", "Wait this long for it to start.", least=0)
    timeout_s: float = _field(
        DEFAULT_TIMEOUT_S, Role.CLIENT, _SERVER, "S", "The longest wait for a request's next token."
    )
    check: bool = _field(True, Role.SETUP, _SERVER, "", "Skip the checks of the model and context.")
    server_metrics: bool = _field(
        True,
        Role.SETUP,
        _SERVER,
        "",
        "Read its Prometheus metrics.",
        flags=("--server-metrics/--no-server-metrics",),
    )
    metrics_url: str | Sequence[str] = _field(
        (), Role.SETUP, _SERVER, "URL", "One more page of metrics, such as a worker's or DCGM's; repeatable."
    )
    replica_header: str | None = _field(
        None, Role.SETUP, _SERVER, "NAME", "The response header that names the replica behind one URL."
    )
    ca_cert: str | None = _field(None, Role.SETUP, _SERVER, "FILE", "Trust this certificate authority (PEM).")
    insecure: bool = _field(False, Role.SETUP, _SERVER, "", "Do not verify its certificate.")
    workers: int | None = _field(
        None, Role.SETUP, _CLIENT, "N", "Processes that send. Default: as the load needs.", most=_MOST_WORKERS
    )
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
        _check_values(self)
        _check_body(self.extra_body, self.stream)
        if not _is_dict_of_strings(self.headers):
            raise InputError(f"{setting('headers')} must be a dict of strings, such as {{'X-Team': 'search'}}.")
        if not _is_dict_of_strings(self.labels):
            raise InputError(f"{setting('labels')} must be a dict of strings, such as {{'gpu': 'H100'}}.")
        if not _is_json(dict(self.labels)) or any(map(looks_like_key, self.labels.values())):
            raise InputError(f"{setting('labels')} is stored and shown, so it must be UTF-8 and hold no key. Mend it.")
        if not isinstance(self.url or "", Sequence) or not all(isinstance(url, str) for url in self.urls):
            raise InputError(f"{setting('url')} must be a string, or a list of them for a fleet.")
        if len(self.urls) > _MOST_URLS:
            raise InputError(f"{setting('url')} names {len(self.urls):,} servers. The most is {_MOST_URLS:,}.")
        self._check_metrics_urls()
        if self.engine is not None and not engine_named(self.engine):
            raise InputError(f"{setting('engine')} is {self.engine!r}. Choose one of {', '.join(ENGINES)}.")
        if (self.workers or 0) > _MOST_LOCAL_WORKERS and not self.ray:
            raise InputError(
                f"{setting('workers')} is {self.workers}, but the most on this machine is {_MOST_LOCAL_WORKERS}. "
                f"One for each core is enough; {setting('ray')} uses more machines."
            )

    @property
    def urls(self) -> list[str]:
        return [self.url] if self.url and isinstance(self.url, str) else list(self.url or ())

    @property
    def metrics_urls(self) -> list[str]:
        return [self.metrics_url] if isinstance(self.metrics_url, str) else list(self.metrics_url)

    def _check_metrics_urls(self) -> None:
        name = setting("metrics_url")
        if not isinstance(self.metrics_url, Sequence) or not all(isinstance(url, str) for url in self.metrics_urls):
            raise InputError(f"{name} must be a string, or a list of them.")
        if len(self.metrics_urls) > _MOST_URLS:
            raise InputError(f"{name} names {len(self.metrics_urls):,} pages. The most is {_MOST_URLS:,}.")
        if self.metrics_urls and not self.server_metrics:
            raise InputError(f"{name} names a page, but {setting('server_metrics', False)} reads none. Leave one out.")


ABOUT: dict[str, About] = {
    each.name: each.metadata["about"] for each in (*fields(Load), *fields(Settings)) if each.metadata
}


# Those that say how a server is reached and asked: all that matters to requests that are not a measurement.
OF_THE_SERVER = (
    *("url", "model", "endpoint", "extra_body", "headers", "session_header", "replica_header", "mark_cache", "engine"),
    *("api_key_env", "wait_s", "timeout_s", "check", "ca_cert", "insecure", "transport"),
)


def reaching(server: Settings) -> Settings:
    """The same server, with no load, no habits of its users, and no reading of its metrics."""
    return Settings(**{name: getattr(server, name) for name in OF_THE_SERVER}, server_metrics=False)


def names_of(*roles: Role) -> list[str]:
    return [name for name, about in ABOUT.items() if about.role in roles]


def settings_of(given: Mapping[str, Any]) -> Settings:
    """From values by their names. Other names are passed over, and None stands for the default."""
    values = {name: given[name] for name in ABOUT if given.get(name) is not None}
    load = Load(**{name: values.pop(name) for name in names_of(Role.LOAD) if name in values})
    return Settings(load=load, **values)


def _check_values(settings: Load | Settings) -> None:
    for each in fields(settings):
        value, about, name = getattr(settings, each.name), ABOUT.get(each.name), setting(each.name)
        if value is None or about is None:
            continue
        if isinstance(value, int) and abs(value) > sys.maxsize:  # it may be too long even to print
            raise InputError(f"{name} is far out of range. The most is {about.most:,}.")
        if each.type == str | None and not isinstance(value, str | os.PathLike):
            raise InputError(f"{name} is {value!r}. It must be a string.")
        if each.type == str | None and each.name != "ca_cert" and not _is_json(value):
            raise InputError(f"{name} is not UTF-8, so it cannot be sent as JSON. Mend it.")
        if about.choices and value not in about.choices:
            raise InputError(f"{name} is {value!r}. Choose one of {', '.join(about.choices)}.")
        if each.type in (int, int | None) and not (isinstance(value, int) and about.least <= value <= about.most):
            raise InputError(f"{name} is {value!r}. It must be a whole number from {about.least} to {about.most:,}.")
        if each.name in SHARES and not (isinstance(value, int | float) and 0 <= value <= 1):
            raise InputError(f"{name} is {value!r}. It must be a share from 0 to 1, such as 0.05.")
        in_range = isinstance(value, int | float) and (value > 0 or value == about.least)
        if each.type in (float, float | None) and not in_range:
            raise InputError(f"{name} is {value!r}. It must be a number above 0.")


def _check_body(body: Mapping[str, Any], stream: bool) -> None:
    name = setting("extra_body")
    if not isinstance(body, Mapping):
        raise InputError(f"{name} must be a dict of body fields, such as {{'top_p': 0.9}}.")
    if not _is_json(dict(body)):
        raise InputError(
            f"{name} cannot be sent as JSON. It may hold UTF-8 text, finite numbers of up to 64 bits, booleans and "
            f"null, in at most {_DEEPEST_BODY} levels of lists and objects."
        )
    for prompt in PROMPT_FIELDS:
        if prompt in body:
            raise InputError(f"{name} cannot set `{prompt}`: the prompts come from the trace. Leave it out.")
    if body.get("stream", stream) is not stream:
        raise InputError(
            f"{name} cannot set `stream`. Leave it out; {setting('stream', False)} asks for whole replies."
        )
    if body.get("n") not in (None, 1):
        raise InputError(
            f"{name} cannot set `n` to anything but 1: the tokens of several replies would be timed as one reply's. "
            "Leave it out, and send more requests instead."
        )


def _is_dict_of_strings(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(each, str) for each in chain(*value.items()))


def _is_json(value: Any, levels: int = _DEEPEST_BODY) -> bool:
    """Whether a server, a worker and a result can all be given it."""
    if isinstance(value, dict):
        value = [*value.values(), *map(str, value)]
    if isinstance(value, list | tuple):
        return levels > 0 and all(_is_json(item, levels - 1) for item in value)
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    try:
        return bool(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        return False


def for_each(name: str, values: Sequence[T], count: int, things: str) -> list[T]:
    """A setting of a command that compares several things is given once for all of them, or once for each."""
    if len(values) == count:
        return list(values)
    if len(values) == 1:
        return list(values) * count
    raise InputError(
        f"{setting(name)} is given {len(values)} times for {count} {things}. Give it once, or once for each."
    )
