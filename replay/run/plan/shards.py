"""How many shards a run has, and the plan that each of them gets."""

import ipaddress
import math
import os
from collections.abc import Callable

from replay.run.plan.feed import Feed
from replay.run.plan.prepare import RunSetup
from replay.run.plan.warmup import warmup_rows
from replay.run.shard import Plan
from replay.trace.copies import copier_for
from replay.units import as_ns

_TOKENS_A_WORKER = 30_000  # each second: about two thirds of what one core reads
_MOST_SLOTS = 1 << 20  # no run has so many requests in flight, so a higher cap is the same
_PRIMER_LANES = 16  # for each replica: enough to keep it busy, and too few for a primer to time out in its queue
_LONGEST_LINE_ROWS = 1024  # twice what a shard reads ahead
_WARMUP_LANES = 4  # where the load has no slots


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers_for(setup: RunSetup, cores: int, notify: Callable[[str], None]) -> int:
    settings, scan = setup.settings, setup.scan
    most = min(settings.load.slots or math.inf, math.inf if settings.load.loop else scan.conversations)
    if settings.workers and settings.workers > most:
        notify(f"Using {most} of the {settings.workers} workers: each needs a slot and a conversation of its own.")
    if not settings.ray and any(_is_loopback(replica.route.target.host) for replica in setup.replicas):
        cores -= 1  # the server needs one
    needed = math.ceil(scan.peak_tokens_s / _TOKENS_A_WORKER)
    wanted = settings.workers or max(1, min(cores, needed))
    return int(min(most, wanted))


def shard_plans(setup: RunSetup, feed: Feed) -> list[Plan]:
    """The first shard sends the warm-up."""
    settings, load, rows = setup.settings, setup.settings.load, setup.scan.rows
    shards, replicas, closed_loop = feed.dealing.shards, feed.dealing.replicas, setup.scan.closed_loop
    slots = load.slots and min(load.slots, _MOST_SLOTS if load.loop else rows)
    line = _LONGEST_LINE_ROWS * setup.scan.conversations // rows if closed_loop else _LONGEST_LINE_ROWS
    primers = feed.primers()
    lanes = min(settings.warmup, slots or _WARMUP_LANES)
    copier = copier_for(setup.trace) if load.loop else None
    warmup = warmup_rows(setup, lanes) if lanes else []
    return [
        Plan(
            setup.replicas,
            setup.run_id,
            timeout_ns=as_ns(settings.timeout_s),
            slots=slots,
            closed_loop=closed_loop,
            shared=bool(slots) and (shards > 1 or replicas > 1),
            duration_ns=None if load.duration_s is None else as_ns(load.duration_s),
            longest_line=slots + line if slots and load.loop and replicas > 1 else 0,
            reports_idleness=load.max_idle_s is not None,
            live_history=setup.continued is not None,
            pass_rows=rows if load.loop else 0,
            copier=copier,
            salt=setup.salt,
            salts_text=setup.salts_text,
            compact=setup.trace.is_compact,
            save_text=settings.save_text,
            session_header=settings.session_header,
            replica_header=settings.replica_header,
            lanes=lanes,
            warmup=[] if shard else warmup,
            primers=primers[shard],
            primer_lanes=max(1, min(slots or 1, _PRIMER_LANES * replicas) // shards),
            tenants=setup.tenants.headers,
            habits=setup.habits,
        )
        for shard in range(shards)
    ]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
