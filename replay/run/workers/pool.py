"""Drives shards in other processes, on this machine or others."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from replay.run.shard import messages, replay_shard
from replay.run.shard.messages import Plan, pack, unpack
from replay.run.shard.pipe import Child, Lost, wait_for_any
from replay.run.workers.coordinator import Coordinator, DirectLink
from replay.trace.outcome import Stop, StopReason

_LONGEST_WAIT_S = 0.02  # the driver wakes this often even without news, to notice a stop or a silent worker
_WINDOW = 32  # batches on their way to a worker, or waiting in it
_PATIENCE_S = 3  # for a worker to end once it is told to
_SILENCE_S = 30  # a worker reports many times a second
_ABSENCE_S = 1  # a turn of the driver's loop that takes longer than this was held up, as by Ctrl-Z

_decode = msgspec.msgpack.Decoder(messages.ToDriver).decode


class Worker(Protocol):
    name: str
    clock_offset_ns: int  # its monotonic clock less the driver's

    def exchange(self, outgoing: bytes) -> bytes:
        """Sends and receives without waiting. Raises Lost."""


@dataclass
class WorkerPool:
    workers: Sequence[Worker]  # none, if the one shard runs in this process
    wait: Callable[[float], None]  # so many seconds, or until a worker has news
    cores: int
    lead_ns: int = 3_000_000  # time enough for a worker to hear of a slot
    clock_uncertainty_ns: Callable[[], int] = lambda: 0


@contextlib.contextmanager
def local_pool(count: int, cores: int) -> Iterator[WorkerPool]:
    here = count == 1 and _interpreter_is_free()
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(Child())) for _ in range(0 if here else count)]
        yield WorkerPool(
            children, lambda wait_s: wait_for_any([each for each in children if not each.lost], wait_s), cores
        )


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
    heard_s: float = 0


class _Presence:
    """A clock that stands still while this process does. Its workers were most likely stopped with it."""

    def __init__(self) -> None:
        self._read_s, self._total_s = time.monotonic(), 0.0

    def now_s(self) -> float:
        before_s, self._read_s = self._read_s, time.monotonic()
        self._total_s += min(self._read_s - before_s, _ABSENCE_S)
        return self._total_s


def drive(pool: WorkerPool, plans: list[Plan], coordinator: Coordinator) -> None:
    """Returns when each shard has ended or is lost. None is retried, which could send a request twice."""
    if pool.workers:
        _Drive(pool, plans, coordinator).run()
    else:
        replay_shard(plans[0], DirectLink(coordinator))


class _Drive:
    def __init__(self, pool: WorkerPool, plans: list[Plan], coordinator: Coordinator) -> None:
        self._pool, self._coordinator = pool, coordinator
        self._members = [_Member(i, pool.workers[i], bytearray(pack(plan))) for i, plan in enumerate(plans)]
        self._clock = _Presence()

    def run(self) -> None:
        coordinator, stopped_at = self._coordinator, None
        while active := [member for member in self._members if not member.done]:
            if coordinator.stop and stopped_at is None:
                stopped_at = self._clock.now_s()
                for member in active:
                    member.outgoing += pack(messages.Halt(coordinator.stop))
            elif stopped_at is not None and self._clock.now_s() > stopped_at + _PATIENCE_S:
                return
            elif not coordinator.stop and coordinator.start_ns is None and all(member.ready for member in active):
                start_ns = coordinator.start(2 * self._pool.lead_ns)
                for member in active:
                    member.outgoing += pack(messages.Start(start_ns + member.worker.clock_offset_ns))
            for member in active:
                self._exchange(member)
            wait_s = self._grant_slots()
            fed = [member for member in active if self._feed(member)]  # a batch each, since slots wait meanwhile
            if not fed:
                self._pool.wait(wait_s)

    def _grant_slots(self) -> float:
        """Returns how many seconds may pass before the next grant."""
        coordinator, lead_ns = self._coordinator, self._pool.lead_ns
        grants = coordinator.grants(lead_ns)
        if coordinator.skip_idle_time(2 * lead_ns):
            for member in self._members:
                member.outgoing += pack(messages.IdleSkip(coordinator.skipped_ns))
                grants.setdefault(member.shard, [])
        for shard, slots in grants.items():
            self._members[shard].outgoing += pack(messages.Grant(slots))
            self._exchange(self._members[shard])
        due_ns, now_ns = coordinator.slots.next_ns(), coordinator.schedule_ns()
        if due_ns is None or now_ns is None:
            return _LONGEST_WAIT_S
        return min(max(due_ns - now_ns - lead_ns, 0) / 1e9, _LONGEST_WAIT_S)

    def _feed(self, member: _Member) -> bool:
        if not member.room or member.fed_all or member.done or self._coordinator.stop:
            return False
        row_batch = self._coordinator.rows_for(member.shard)
        if not (row_batch.rows or row_batch.last):
            return False
        member.outgoing += pack(messages.PackedRows(msgspec.Raw(msgspec.msgpack.encode(row_batch))))
        member.room, member.fed_all = member.room - 1, row_batch.last
        return True

    def _exchange(self, member: _Member) -> None:
        try:
            if not member.done:
                self._take(member, member.worker.exchange(bytes(member.outgoing)))
        except Lost as error:
            member.done = True
            cause = f"worker {member.shard + 1} of {len(self._members)} ({member.worker.name}) was lost"
            self._coordinator.halt(Stop(StopReason.WORKER_LOST, f"{cause}: {error}" if error.args else cause))
        member.outgoing.clear()

    def _take(self, member: _Member, received: bytes) -> None:
        if received:
            member.heard_s = self._clock.now_s()
        elif self._clock.now_s() > member.heard_s + _SILENCE_S:
            raise Lost(f"it was silent for {_SILENCE_S} s")
        member.incoming += received
        for message in map(_decode, unpack(member.incoming)):
            match message:
                case messages.SlotChanges():
                    self._coordinator.slots.take(member.shard, message)
                case messages.Taken():
                    member.room += message.count
                case messages.Update():
                    self._coordinator.take(member.shard, message)
                    member.done = message.done
                case messages.Ready():
                    member.ready = True
                case messages.Failed():
                    raise Lost(message.message)
