"""What a result says of its run, as structs. docs/formats.md describes the JSON that they are stored as.

Other tools drop or mangle metadata, so reading never fails: a value that is missing or of the wrong type is None, or
for a setting its default. A field that has a default here is stored only where it differs from that.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, get_type_hints

import msgspec

from replay.errors import InputError
from replay.settings import Load, Role, Settings, names_of

# Any other setting is stored only where it is not the default, so that a file or a study from before it is the same.
_ALWAYS_STORED = (
    *("url", "model", "endpoint", "force_length", "extra_body", "headers", "fresh_cache", "salt", "warmup"),
    *("timeout_s", "save_text", "concurrency", "max_in_flight", "rate", "speed", "duration_s"),
)


class ServerInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    engine: str | None
    owned_by: str | None
    context_tokens: int | None
    forces_length: bool | None
    fresh_cache: str | None  # how its prefix cache was avoided: `cache_salt`, or `salt` in the text
    sent: dict[str, dict[str, Any]] = {}  # by API: the fields of every body, but for the model and the prompt


class ClientInfo(msgspec.Struct, omit_defaults=True):
    version: str | None
    python: str | None
    platform: str | None
    transport: str | None
    proxy: bool = False
    traceparent: bool = False  # each request had one of ours
    workers: int | None = None
    cores: int | None = None
    busy: float | None = None  # this and the next two are known only when the run ends
    unstamped_reads: int | None = None
    clock_uncertainty_ns: int | None = None
    skipped_idle_ns: int = 0  # by `max_idle_s`


class Stopped(msgspec.Struct, frozen=True):
    reason: str | None  # a StopReason, or one that a later version added
    message: str | None


class Gauges(msgspec.Struct, frozen=True):
    """The server's own counts. The lists are equally long, or else empty."""

    time_ns: list[int] = []
    running: list[float | None] = []
    waiting: list[float | None] = []
    kv_cache: list[float | None] = []  # a fleet's mean, and the others its sums; the JSON's `by_url` has each replica's
    acceptance_length: list[float | None] = []
    power_w: list[float | None] = []
    gpu_use: list[float | None] = []
    preemptions: list[float | None] = []  # this and the next two count from the start of the run
    output_tokens: list[float | None] = []
    energy_j: list[float | None] = []


class Counted(msgspec.Struct, frozen=True):
    """How far the server's counters moved over the measured run. None where it does not say."""

    prompt_tokens: float | None = None
    output_tokens: float | None = None
    cache_queries: float | None = None  # in tokens, as are the hits
    cache_hits: float | None = None
    preemptions: float | None = None
    queue_s: float | None = None  # of all `queued_requests` together
    queued_requests: float | None = None
    drafts: float | None = None
    accepted_tokens: float | None = None
    energy_j: float | None = None


class Peaks(msgspec.Struct, frozen=True):
    """The highest readings of the server's gauges, also of those that were thinned out of the lists."""

    running: float | None = None
    waiting: float | None = None
    kv_cache: float | None = None  # of the fullest replica


class Afterwards(msgspec.Struct, frozen=True):
    """Whether the server came back to idle after a run whose users could hang up, and what it last held."""

    idle: bool | None = None
    waited_s: float | None = None
    requests: float | None = None
    kv_cache: float | None = None


@dataclass(frozen=True)
class RunMetadata:
    settings: Settings  # as they were used, with secrets hidden. `headers` is left empty
    server: ServerInfo
    client: ClientInfo
    started_unix_ns: int | None
    stopped: Stopped | None
    gauges: Gauges
    counted: Counted
    peaks: Peaks
    afterwards: Afterwards
    stored: Mapping[str, Any] = field(repr=False)  # the JSON itself, for documents that pass a part of it on

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        values = _section(stored, "settings")
        settings, load = Settings(), Load()
        # Not through the constructors: what is refused today may have been run once.
        vars(load).update(_well_typed(Load, _section(values, "load")))
        vars(settings).update(_well_typed(Settings, values), load=load)
        metrics = _section(stored, "server_metrics")
        gauges = _well_typed(Gauges, metrics)
        started = stored.get("started_unix_ns")
        return cls(
            settings,
            _struct(ServerInfo, _section(stored, "server")),
            _struct(ClientInfo, _section(stored, "client")),
            started if isinstance(started, int) else None,
            _struct(Stopped, _section(stored, "stopped")) if _section(stored, "stopped") else None,
            Gauges(**{name: each for name, each in gauges.items() if len(each) == len(gauges.get("time_ns", ()))}),
            _struct(Counted, _section(metrics, "counted")),
            _struct(Peaks, _section(metrics, "peaks")),
            _struct(Afterwards, _section(metrics, "afterwards")),
            stored,
        )

    @property
    def server_metrics(self) -> dict[str, Any]:
        return _section(self.stored, "server_metrics")

    @property
    def metrics_pages(self) -> int:
        if not self.server_metrics:
            return 0
        return len(_section(self.server_metrics, "by_url")) or 1  # a lone page is not listed

    @property
    def unread_pages(self) -> list[str]:
        """Those whose counts are left out of the totals. A router's missing page is none, beside its engine's."""
        unread = _section(self.server_metrics, "unread")
        is_only_url = len(self.settings.urls) == 1
        return [
            url for url, why in unread.items() if not (why == "missing" and is_only_url and url in self.settings.urls)
        ]

    def differences(self, other: "RunMetadata", *roles: Role) -> dict[str, str]:
        """The settings with these roles that differ, each as `name (ours and theirs)`, where both are known."""
        ours, theirs = self._known(), other._known()
        return {
            name: _worded(name, ours[name], theirs[name])
            for name in sorted(names_of(*roles))
            if name in ours and name in theirs and (ours[name] or None) != (theirs[name] or None)
        }

    def work_differences(self, other: "RunMetadata") -> dict[str, str]:
        """How what was really sent to the two servers differs, as `differences` words it.

        A salt that is there to find a cold cache is no difference in the work.
        """
        found = self.differences(other, Role.WORK)
        if self.settings.fresh_cache or other.settings.fresh_cache:
            found.pop("salt", None)
        ours, theirs = self.server.sent, other.server.sent
        pairs: dict[str, tuple[Any, Any]] = {
            "engine": (self.server.engine, other.server.engine),
            "transport": (self.client.transport, other.client.transport),
            "workers": (self.client.workers, other.client.workers),
        }
        if ours and theirs:
            found.pop("endpoint", None)
            pairs["endpoint"] = ",".join(ours), ",".join(theirs)
        found |= {name: _worded(name, *pair) for name, pair in pairs.items() if all(pair) and pair[0] != pair[1]}
        told = {"cache_salt", "nvext", *found, *self.settings.extra_body, *other.settings.extra_body}
        for a, b in ((ours[api], theirs[api]) for api in ours if api in theirs):
            found |= {
                name: _worded(name, a.get(name), b.get(name))
                for name in a | b
                if a.get(name) != b.get(name) and name not in told
            }
        return found

    def _known(self) -> dict[str, Any]:
        """The settings and the load by name. One that is stored only where it is set gets its default."""
        values = _section(self.stored, "settings")
        if not values:
            return {}
        defaults = {name: value for name, value in vars(Settings()).items() if name not in _ALWAYS_STORED}
        known = defaults | values
        load = known.pop("load", None)
        if isinstance(load, dict):
            known |= vars(Load()) | {name: value for name, value in load.items() if (name, value) != ("speed", 1)}
        return known


def stored_settings(settings: Settings) -> dict[str, Any]:
    """As JSON. The secrets in the URL, the model and the body must already be hidden."""

    def stored(part: Settings | Load, names: list[str]) -> dict[str, Any]:
        values, defaults = vars(part), vars(type(part)())
        changed = [name for name in names if values[name] != defaults[name]]
        kept = [name for name in dict.fromkeys([*_ALWAYS_STORED, *changed]) if name in names]
        return {name: "inf" if values[name] == math.inf else values[name] for name in kept}

    secret = {name: sorted(getattr(settings, name)) for name in names_of(Role.SECRET)}
    plain = stored(settings, names_of(Role.SERVER, Role.WORK, Role.CLIENT, Role.SECRET))
    return plain | secret | {"load": stored(settings.load, names_of(Role.LOAD))}


def _worded(name: str, ours: Any, theirs: Any) -> str:
    return f"{name} ({json.dumps(ours)} and {json.dumps(theirs)})"


def _section(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = stored.get(key)
    return value if isinstance(value, dict) else {}


def _well_typed(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    typed = {}
    for name, hint in get_type_hints(kind).items():
        with contextlib.suppress(KeyError, msgspec.ValidationError, InputError):
            is_infinite = values[name] == "inf" and hint == float | None  # JSON has no such number
            typed[name] = msgspec.convert(math.inf if is_infinite else values[name], hint)
    return typed


Struct = TypeVar("Struct", bound=msgspec.Struct)


def _struct(kind: type[Struct], values: Mapping[str, Any]) -> Struct:
    required = (each.name for each in msgspec.structs.fields(kind) if each.required)
    return kind(**dict.fromkeys(required) | _well_typed(kind, values))
