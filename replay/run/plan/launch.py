"""Decides what a run will send and with how many workers, and tells the user what that cannot promise."""

import ipaddress
import math
import os
import platform
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from replay.errors import setting
from replay.run.plan.feed import slots_of
from replay.run.plan.preflight import Server, check_context, identify_server
from replay.run.plan.route import route_of
from replay.run.plan.scan import TraceScan, scan_trace
from replay.run.shard.messages import Plan
from replay.secrets import split_secrets
from replay.settings import Settings
from replay.trace.metadata import ClientInfo, ServerInfo, stored_settings
from replay.trace.read import TraceFile
from replay.units import as_ns
from replay.version import __version__
from replay.wire import BodyOptions

_STREAMS_A_WORKER = 300  # at a typical 100 tokens/s each, about two thirds of what one core reads
_LONG_PAUSE_NS = 10 * 10**9


@dataclass(frozen=True)
class Launch:
    trace: TraceFile
    settings: Settings
    scan: TraceScan
    server: Server
    run_id: str
    plan: Plan  # of the whole run, as if it had one shard

    def shard_plans(self, workers: int) -> list[Plan]:
        slots = (slots_of(shard, workers, self.plan.slots) for shard in range(workers))
        return [msgspec.structs.replace(self.plan, slots=each) for each in slots]

    def workers_for(self, cores: int, notify: Callable[[str], None]) -> int:
        asked, conversations = self.settings.workers, self.scan.conversations
        most = min(
            self.plan.slots or math.inf, int(conversations.number.max()) + 1 if conversations else self.scan.rows
        )
        if asked and asked > most:
            notify(f"Using {most} of the {asked} workers: each needs a slot and a conversation of its own.")
        if not self.settings.ray and _is_loopback(self.plan.route.target.host):
            cores -= 1  # the server needs one
        return int(min(most, asked or max(1, min(cores, math.ceil(self.scan.likely_streams / _STREAMS_A_WORKER)))))

    def metadata(self) -> dict[str, Any]:
        """The JSON that a result starts with."""
        settings, server, route = self.settings, self.server, self.plan.route
        used = replace(
            settings,
            url=route.target.shown,
            model=server.model and route.target.scrub(server.model),
            extra_body=split_secrets(dict(settings.extra_body), []),
            timeout_s=self.plan.timeout_ns / 1e9,
        )
        found = ServerInfo(
            server.engine.name,
            server.owned_by,
            context_tokens=max(server.contexts.values(), default=None),
            forces_length=settings.force_length and bool(server.engine.force),
            fresh_cache=server.engine.fresh_cache if settings.fresh_cache else None,
        )
        system = f"{platform.system()} {platform.release()} {platform.machine()}"
        return {
            "tokenizer": self.trace.metadata.get("tokenizer"),
            "recipe": self.trace.metadata.get("recipe"),
            "run_id": self.run_id,
            "started_unix_ns": None,
            "settings": stored_settings(used),
            "server": msgspec.to_builtins(found),
            "client": msgspec.to_builtins(ClientInfo(__version__, platform.python_version(), system, route.transport)),
        }


def prepare_launch(trace: TraceFile, settings: Settings, notify: Callable[[str], None]) -> Launch:
    load, route = settings.load, route_of(settings)
    scan = scan_trace(trace, load)
    server = identify_server(route, settings, scan, notify)
    if settings.check:
        check_context(trace, server)
    run_id = secrets.token_hex(6)
    fields = dict(settings.extra_body)
    if settings.fresh_cache and (means := server.engine.fresh_cache):
        fields[means] = f"replay-{run_id}" if means == "cache_salt" else False
    body = BodyOptions(server.model, server.engine, settings.endpoint, settings.force_length, settings.salt, fields)
    plan = Plan(
        route,
        body,
        id_prefix=f"{run_id}-",
        timeout_ns=as_ns(settings.timeout_s),
        slots=load.slots and min(load.slots, scan.rows),
        closed_loop=load.concurrency is not None,
        duration_ns=None if load.duration_s is None else as_ns(load.duration_s),
        save_text=settings.save_text,
    )
    launch = Launch(trace, settings, scan, server, run_id, plan)
    for caveat in _caveats(launch):
        notify(caveat)
    return launch


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _caveats(launch: Launch) -> list[str]:
    settings, scan, engine = launch.settings, launch.scan, launch.server.engine
    caveats, fresh, salt = [], setting("fresh_cache"), setting("salt", "TEXT")
    if scan.spacing_ns:
        caveats.append(f"The trace's requests are all due at one instant, so {setting('rate')} spaces them evenly.")
    if scan.first_ns > _LONG_PAUSE_NS and not launch.plan.closed_loop:
        caveats.append(f"The first request is due only after {scan.first_ns / 1e9:,.0f} s, as the trace says.")
    if settings.force_length and not engine.force:
        caveats.append(f"Output length cannot be forced on {engine.name}: replies may end early (`length_mismatch`).")
    if settings.fresh_cache and engine.fresh_cache is None:
        caveats.append(
            f"{fresh} has no means to avoid the prefix cache of this server ({engine.name}), so it may be warm. "
            f"Pass a new {salt} for each run, or restart the server."
        )
    if settings.fresh_cache and engine.fresh_cache == "cache_prompt":
        caveats.append(
            f"{fresh} sends cache_prompt: false, which also disables prefix reuse within this run. "
            f"{salt} would keep that."
        )
    if launch.plan.route.proxy:
        caveats.append("Requests go through the environment's proxy, so its delay is in every figure.")
    return caveats


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
