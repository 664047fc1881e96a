"""What a user chooses about a run."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from replay.errors import InputError
from replay.wire.body import PATHS
from replay.wire.engines import ENGINES, engine_named

TRANSPORTS = ("auto", "kernel", "aiohttp")
DEFAULT_TIMEOUT_S = 600.0
_FROM_THE_TRACE = ("messages", "prompt", "stream")


@dataclass(frozen=True)
class Load:
    """When requests are sent. With nothing set: at the trace's own times, however many are in flight."""

    concurrency: int | None = None
    max_in_flight: int | None = None
    rate: float | None = None
    speed: float | None = None
    duration_s: float | None = None

    def __post_init__(self) -> None:
        _check_count("--concurrency", self.concurrency)
        _check_count("--max-in-flight", self.max_in_flight)
        for flag, value in (("--rate", self.rate), ("--speed", self.speed), ("--duration", self.duration_s)):
            _check_positive(flag, value)
        if self.rate is not None and self.speed is not None:
            raise InputError("--rate and --speed both rescale the arrivals. Give one of them.")
        if self.concurrency and (self.rate or self.speed or self.max_in_flight):
            raise InputError(
                "--concurrency is a closed loop, which ignores arrivals, so --rate, --speed and --max-in-flight "
                "do not go with it. For a rate with a cap, give --rate and --max-in-flight."
            )

    @property
    def slots(self) -> int | None:
        return self.concurrency or self.max_in_flight


@dataclass(frozen=True)
class Settings:
    url: str | None = field(default=None, repr=False)
    load: Load = field(default_factory=Load)
    model: str | None = None
    endpoint: str | None = None
    engine: str | None = None
    force_length: bool = True
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    fresh_cache: bool = False
    salt: str | None = None
    warmup: int = 0
    timeout_s: float = DEFAULT_TIMEOUT_S
    wait_s: float = 0
    check: bool = True
    save_text: bool = False
    server_metrics: bool = False
    transport: str = "auto"
    ca_cert: str | None = None
    insecure: bool = False
    workers: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.extra_body, Mapping):
            raise InputError("`extra_body` must be a dict of body fields, such as {'top_p': 0.9}.")
        if not isinstance(self.headers, Mapping) or not all(isinstance(x, str) for x in chain(*self.headers.items())):
            raise InputError("`headers` must be a dict of strings, such as {'X-Team': 'search'}.")
        _check_count("--workers", self.workers)
        _check_count("--warmup", self.warmup, least=0)
        _check_positive("--timeout", self.timeout_s)
        _check_positive("--wait", self.wait_s or None)
        _check_choice("--transport", self.transport, TRANSPORTS)
        _check_choice("--endpoint", self.endpoint, tuple(PATHS))
        if self.engine is not None and not engine_named(self.engine):
            _check_choice("--engine", self.engine, tuple(ENGINES))
        try:
            json.dumps([dict(self.extra_body), self.model, self.salt], allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"--extra-body, --model or --salt cannot be sent as JSON ({error}). Mend it.") from None
        for name in _FROM_THE_TRACE:
            if name in self.extra_body and self.extra_body[name] is not True:
                raise InputError(f"--extra-body cannot set `{name}`: replay streams the trace's prompts. Leave it out.")


def _check_count(flag: str, value: int | None, least: int = 1) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise InputError(f"{flag} is {value!r}. It must be a whole number, {least} or more.")


def _check_positive(flag: str, value: float | None) -> None:
    if value is not None and (not isinstance(value, int | float) or math.isnan(value) or value <= 0):
        raise InputError(f"{flag} is {value!r}. It must be a number above 0.")


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{flag} is {value!r}. Choose one of {', '.join(choices)}.")
