"""What passes between the driver and a shard, in one process or across many."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from replay.trace.rows import Request
from replay.wire.body import BodyOptions
from replay.wire.target import Target


@dataclass(frozen=True)
class Route:
    """How a server is reached."""

    target: Target
    transport: str  # kernel or aiohttp
    proxy: str | None = None
    ca_pem: str | None = None  # the certificates themselves: another machine may not have the file
    insecure: bool = False


class Plan(msgspec.Struct, frozen=True, tag=True):
    """All that a shard needs besides its rows."""

    route: Route
    body: BodyOptions
    id_prefix: str
    timeout_ns: int
    slots: int | None = None
    closed_loop: bool = False
    duration_ns: int | None = None
    save_text: bool = False


class Row(msgspec.Struct, gc=False, array_like=True):
    position: int  # in the trace's file
    request_id: int
    arrival_ns: int  # as rescaled for this run
    think_ns: int
    after: int  # the position of its conversation's previous turn, or -1
    last: bool  # of its conversation
    request: Request


class Stop(msgspec.Struct, frozen=True, tag=True):
    reason: str
    message: str


class Timing(msgspec.Struct, gc=False, array_like=True):
    """A finished request in brief, for those who watch a run. Reports are made from the stored rows instead."""

    error: str | None  # None if it was ok
    lag_ns: int = 0
    wait_ns: int = 0
    ttft_ns: int | None = None
    tpot_ns: int | None = None
    e2e_ns: int | None = None


class Update(msgspec.Struct, tag=True):
    """A shard's news: `frames` and `timings` since its last update, and its state now."""

    frames: bytes = b""  # for the journal
    timings: list[Timing] = []
    in_flight: int = 0
    tokens: int = 0
    busy: float = 0.0
    unstamped_reads: int = 0
    stop: Stop | None = None  # why it has stopped sending
    done: bool = False


# Between processes, the above travel with these, as MessagePack behind a 32-bit length.


class Rows(msgspec.Struct, tag=True):
    rows: msgspec.Raw  # a list of Row, or None after the last; decoded only when the shard wants them


class Start(msgspec.Struct, tag=True):
    at_ns: int  # on the worker's clock


class Ready(msgspec.Struct, tag=True):
    pass


class Taken(msgspec.Struct, tag=True):
    """So many `Rows` have been used, which makes room for as many more."""

    count: int


class Failed(msgspec.Struct, tag=True):
    message: str


ToWorker = Plan | Rows | Start | Stop
ToDriver = Ready | Taken | Update | Failed


def pack(message: ToWorker | ToDriver) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4, "little") + data


def unpack(buffer: bytearray) -> Iterator[bytes]:
    """Takes the whole messages off the front of a buffer."""
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "little")):
        data = bytes(buffer[4:end])
        del buffer[:end]
        yield data
