"""Decides what a run will send and with how many workers, and tells the user what that cannot promise."""

import functools
import platform
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from replay.errors import InputError, setting
from replay.run.plan.bodies import (
    body_options,
    changed_lengths,
    fields_sent,
    has_own_cache_salts,
    lost_names,
    server_caveats,
    takes_cache_salt,
    unforced_apis,
)
from replay.run.plan.context import check_context
from replay.run.plan.history import continued_rows
from replay.run.plan.leaving import marks_hang_ups
from replay.run.plan.preflight import Server, identify_server
from replay.run.plan.route import metrics_routes, routes_of
from replay.run.plan.scan import Integers, TraceScan, scan_trace
from replay.run.plan.tenants import Tenants, tenants_of
from replay.run.shard.messages import Habits, Replica, Route
from replay.secrets import hide_secrets
from replay.settings import Settings
from replay.trace.metadata import ClientInfo, ServerInfo, stored_settings
from replay.trace.read import TraceFile
from replay.trace.salt import Salt
from replay.trace.salt_words import SALT_TOKENS, TextKind, words_for
from replay.units import as_ns
from replay.version import __version__
from replay.wire import APIS, Api

_LONG_PAUSE_NS = 10 * 10**9  # a longer silence at the start looks like a hang, so it gets a note
_SHORT_RAMP = 0.1  # of the duration: a longer ramp visibly lowers a loop's mean rate, so it gets a note


@dataclass(frozen=True)
class RunSetup:
    trace: TraceFile
    settings: Settings
    scan: TraceScan
    servers: list[Server]
    replicas: list[Replica]  # one for each server
    apis: list[Api]
    continued: Integers | None  # with live history: for each row, the one whose reply it holds
    run_id: str
    salt: Salt | None
    salts_text: bool  # else only images, as the server keeps runs apart by `cache_salt`
    metrics_routes: list[Route]  # to the pages that the user named
    tenants: Tenants

    @property
    def server(self) -> Server:
        return self.servers[0]

    @property
    def starts_steady(self) -> bool:
        load, has_turns = self.settings.load, self.scan.rows > self.scan.conversations
        return bool(load.loop and load.concurrency) and has_turns and load.start != "beginning"

    @property
    def habits(self) -> Habits | None:
        """None if no user will leave or try again."""
        settings = self.settings
        patience_ns = max(as_ns(settings.patience_s), 1) if settings.patience_s else 0
        habits = Habits(patience_ns, None if settings.retry == "none" else settings.retry)
        return habits if habits != Habits() or settings.cancel or marks_hang_ups(self.trace) else None

    def metadata(self) -> dict[str, Any]:
        """The JSON that a result starts with. Where a fleet's replicas differ, it has the first one's."""
        server, body, route = self.server, self.replicas[0].body, self.server.route
        urls = [each.route.target.shown for each in self.servers]
        used = replace(
            self.settings,
            load=replace(self.settings.load, start="steady" if self.starts_steady else None),
            url=urls if len(urls) > 1 else urls[0],
            model=server.model and route.target.scrub(server.model),
            extra_body=hide_secrets(dict(self.settings.extra_body), [], route.target.scrub),
            salt=self.salt.words if self.salt and self.salts_text else None,
            timeout_s=as_ns(self.settings.timeout_s) / 1e9,
        )
        sent = {api.name: hide_secrets(fields_sent(api, body), [], route.target.scrub) for api in self.apis}
        forced = self.settings.force_length and not any(unforced_apis(self.apis, each.body) for each in self.replicas)
        may_be_ignored = forced and server.assumed and server.engine.name == "generic"
        avoided_by = "salt" if self.salts_text else "cache_salt"
        found = ServerInfo(
            server.engine.name,
            server.owned_by,
            context_tokens=max(server.contexts.values(), default=None),
            forces_length=None if may_be_ignored else forced,
            fresh_cache=avoided_by if self.salt else None,
            sent=sent,
        )
        system = f"{platform.system()} {platform.release()} {platform.machine()}"
        proxied = any(each.route.proxy for each in self.servers)
        traced = "traceparent" not in map(str.lower, self.settings.headers)
        client = ClientInfo(__version__, platform.python_version(), system, route.transport, proxied, traced)
        return {
            "tokenizer": self.trace.metadata.get("tokenizer"),
            "recipe": self.trace.metadata.get("recipe"),
            "run_id": self.run_id,
            "started_unix_ns": None,
            "settings": stored_settings(used),
            "server": msgspec.to_builtins(found),
            "client": msgspec.to_builtins(client),
        }


def prepare_run(trace: TraceFile, settings: Settings, notify: Callable[[str], None]) -> RunSetup:
    run_id, once = secrets.token_hex(6), functools.cache(notify)  # replicas are mostly alike
    scan = scan_trace(trace, settings)
    apis = [api for name, api in APIS.items() if name in scan.endpoints]
    _check_modes(settings, apis)
    continued = continued_rows(trace, scan.turns, once) if settings.history == "live" else None
    tenants = tenants_of(trace)
    if tenants.variables:  # a trace may be a stranger's
        once(f"The trace's headers send the value of {', '.join(sorted(tenants.variables))} to the server.")
    routes = routes_of(settings, apis, list(tenants.variables.values()))
    pages = metrics_routes(settings, routes)
    servers = [identify_server(route, settings, scan.models, once) for route in routes]
    salt = _salt_of(trace, settings, run_id)
    is_ours = settings.fresh_cache and not settings.salt and "cache_salt" not in settings.extra_body
    is_taken = is_ours and all(takes_cache_salt(each, apis) for each in servers)
    cache_salt = f"replay-{run_id}" if is_taken and not has_own_cache_salts(trace) else None
    salts_text = bool(salt) and not cache_salt
    if settings.check:
        added = _salt_tokens(trace, settings, salt if salts_text else None)
        for server in {tuple(each.contexts.items()): each for each in servers}.values():
            check_context(trace, settings, server, added, once)
    replicas = [Replica(each.route, body_options(each, settings, cache_salt)) for each in servers]
    setup = RunSetup(
        trace, settings, scan, servers, replicas, apis, continued, run_id, salt, salts_text, pages, tenants
    )
    for caveat in _caveats(setup):
        once(caveat)
    return setup


def _check_modes(settings: Settings, apis: list[Api]) -> None:
    if settings.load.start == "steady" and not (settings.load.loop and settings.load.concurrency):
        raise InputError(
            f"{setting('start', 'steady')} places the users of a closed loop that goes round its trace. Add "
            f"{setting('concurrency')} and {setting('loop', True)}, or leave it out."
        )
    if settings.history == "live" and not any(api.generates for api in apis):
        raise InputError(f"Embeddings and rerank give no reply to put in a history. Leave out {setting('history')}.")


def _salt_of(trace: TraceFile, settings: Settings, run_id: str) -> Salt | None:
    if settings.salt:
        return Salt(settings.salt, TextKind.KEPT)
    return Salt(words_for(run_id), TextKind.of(trace.metadata)) if settings.fresh_cache else None


def _salt_tokens(trace: TraceFile, settings: Settings, salt: Salt | None) -> int:
    """How much the run's salt and a copy's may add to a prompt."""
    generated = (TextKind.WORDS, TextKind.PROSE)
    tokens = len(salt.words.split()) if salt and salt.text not in generated else 0
    if settings.load.loop and TextKind.of(trace.metadata) not in generated:
        tokens += SALT_TOKENS
    return tokens


def _caveats(setup: RunSetup) -> Iterator[str]:
    settings, scan = setup.settings, setup.scan
    if scan.spacing_ns:
        yield f"The trace's requests are all due at one instant, so {setting('rate')} spaces them evenly."
    cap = settings.load.max_in_flight
    if scan.closed_loop and cap and scan.turns:
        yield f"The trace has no times to pace a loop by, so {cap:,} users each hold one conversation at a time."
    if settings.load.loop and not scan.closed_loop and scan.turns:
        ramp_s = setup.trace.integers("think_ns").sum(dtype=float) / scan.conversations / 1e9
        if ramp_s > _SHORT_RAMP * (settings.load.duration_s or 0):
            yield (
                f"A conversation's pauses add up to {ramp_s:,.3g} s, and the loop reaches its full rate only after "
                f"that long. Run many times longer, or use {setting('concurrency')}, which starts steady."
            )
    if scan.first_ns > _LONG_PAUSE_NS and not scan.closed_loop and settings.load.max_idle_s is None:
        yield f"The first request is due only after {scan.first_ns / 1e9:,.0f} s, as the trace says."
    if settings.mark_cache and APIS["messages"] not in setup.apis:
        yield f"{setting('mark_cache')} changes nothing here: it is for {setting('endpoint', 'messages')}."
    yield from changed_lengths(setup.trace, setup.replicas[0].body, setup.apis)
    yield from lost_names(setup.trace, setup.replicas[0].body, setup.apis)
    if len({(each.engine.name, each.model) for each in setup.servers}) > 1:
        kinds = (
            each.route.target.scrub(f"{each.route.target.shown} is {each.engine.name} with {each.model}")
            for each in setup.servers
        )
        yield f"The replicas differ, so the fleet's figures are a mixture: {'; '.join(kinds)}."
    for server, replica in zip(setup.servers, setup.replicas, strict=True):
        yield from server_caveats(server, replica.body, settings, setup.apis)
