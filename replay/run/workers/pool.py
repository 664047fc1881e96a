"""Drives shards in other processes, on this machine or others."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from replay.run.shard import replay_shard
from replay.run.shard.messages import Failed, Halt, Parcel, Plan, Ready, Start, Taken, ToDriver, Update, pack, unpack
from replay.run.shard.pipe import Child, Lost, wait_for_any
from replay.run.workers.coordinator import Coordinator, DirectLink
from replay.trace.outcome import Stop, StopReason

_WINDOW = 32  # batches of rows on their way to a worker, or waiting in it
_PATIENCE_S = 3  # for a worker to end once it is told to
_SILENCE_S = 30  # a worker reports many times a second

_decode = msgspec.msgpack.Decoder(ToDriver).decode


class Worker(Protocol):
    name: str
    clock_offset_ns: int  # its monotonic clock less the driver's

    def exchange(self, outgoing: bytes) -> bytes:
        """Sends and receives without waiting. Raises Lost."""


@dataclass
class WorkerPool:
    workers: Sequence[Worker]  # none, if the one shard runs in this process
    wait: Callable[[], None]  # briefly, or until a worker has news
    cores: int
    start_lead_ns: int = 20_000_000  # time enough for all to hear of the start
    clock_uncertainty_ns: Callable[[], int] = lambda: 0


@contextlib.contextmanager
def local_pool(count: int, cores: int) -> Iterator[WorkerPool]:
    here = count == 1 and _interpreter_is_free()
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(Child())) for _ in range(0 if here else count)]
        yield WorkerPool(children, lambda: wait_for_any([child for child in children if not child.lost], 0.02), cores)


def _interpreter_is_free() -> bool:
    """Other threads would take turns with the shard, and an event loop cannot run inside another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return threading.active_count() == 1
    return False


@dataclass
class _Member:
    shard: int
    worker: Worker
    outgoing: bytearray
    incoming: bytearray = field(default_factory=bytearray)
    room: int = _WINDOW
    fed_all: bool = False
    ready: bool = False
    done: bool = False
    heard: float = field(default_factory=time.monotonic)


def drive(pool: WorkerPool, plans: list[Plan], coordinator: Coordinator) -> None:
    """Returns when each shard has ended or is lost. None is retried, which could send a request twice."""
    if not pool.workers:
        return replay_shard(plans[0], DirectLink(coordinator))
    members = [_Member(i, pool.workers[i], bytearray(pack(plan))) for i, plan in enumerate(plans)]
    stopped_at = None
    while active := [member for member in members if not member.done]:
        if coordinator.stop and stopped_at is None:
            stopped_at = time.monotonic()
            for member in active:
                member.outgoing += pack(Halt(coordinator.stop))
        elif stopped_at and time.monotonic() > stopped_at + _PATIENCE_S:
            return
        elif not coordinator.stop and coordinator.start_ns is None and all(member.ready for member in members):
            start_ns = coordinator.start(pool.start_lead_ns)
            for member in members:
                member.outgoing += pack(Start(start_ns + member.worker.clock_offset_ns))
        for member in active:
            try:
                _tend(member, coordinator)
            except Lost as error:
                member.done = True
                cause = f"worker {member.shard + 1} of {len(plans)} ({member.worker.name}) was lost"
                coordinator.halt(Stop(StopReason.WORKER_LOST, f"{cause}: {error}" if error.args else cause))
        pool.wait()


def _tend(member: _Member, coordinator: Coordinator) -> None:
    _exchange(member, coordinator)
    while (
        member.room
        and not member.fed_all
        and not coordinator.stop
        and (rows := coordinator.rows_for(member.shard)) != []
    ):
        member.outgoing += pack(Parcel(msgspec.Raw(msgspec.msgpack.encode(rows))))
        member.room, member.fed_all = member.room - 1, rows is None
    if member.outgoing and not member.done:
        _exchange(member, coordinator)


def _exchange(member: _Member, coordinator: Coordinator) -> None:
    received = member.worker.exchange(bytes(member.outgoing))
    member.outgoing.clear()
    if received:
        member.heard = time.monotonic()
    elif time.monotonic() > member.heard + _SILENCE_S:
        raise Lost(f"it was silent for {_SILENCE_S} s")
    member.incoming += received
    for message in map(_decode, unpack(member.incoming)):
        match message:
            case Ready():
                member.ready = True
            case Taken():
                member.room += message.count
            case Update():
                coordinator.take(member.shard, message)
                member.done = message.done
            case Failed():
                raise Lost(message.message)
