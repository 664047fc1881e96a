"""What passes between the driver and a shard, in one process or across many."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from replay import net
from replay.trace.outcome import Stop
from replay.trace.rows import Request
from replay.wire import Api, BodyOptions
from replay.wire.target import Target


@dataclass(frozen=True)
class Route:
    """How a server is reached."""

    target: Target
    transport: str  # kernel or aiohttp
    proxy: str | None = None
    ca_pem: str | None = None  # the certificates themselves: another machine may not have the file
    insecure: bool = False

    @property
    def origin(self) -> net.Origin:
        return net.Origin(self.target.origin, self.proxy, self.ca_pem, self.insecure)

    def get(self, path: str, timeout_s: float) -> net.Answer:
        try:
            return net.get(self.origin, path, self.target.headers, timeout_s)
        except net.Unreachable as error:
            raise net.Unreachable(self.target.scrub(str(error))) from None

    def head(self, api: Api) -> bytes:
        """Of a request, up to the value of its X-Request-Id."""
        target = self.target
        own_host = {} if "host" in map(str.lower, target.headers) else {"Host": target.authority}
        lines = [f"{name}: {value}\r\n" for name, value in (own_host | target.headers).items()]
        return f"POST {target.path(api.path)} HTTP/1.1\r\n{''.join(lines)}X-Request-Id: ".encode()


class Replica(msgspec.Struct, frozen=True):
    """One server of a fleet, or the only one."""

    route: Route
    body: BodyOptions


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


class Update(msgspec.Struct, tag=True):
    """A shard's news."""

    # Since its last update.
    frames: bytes = b""  # for the journal
    finished: int = 0
    failed: int = 0
    tokens: int = 0
    last_error: str = ""

    # Now.
    in_flight: int = 0
    streaming_tokens: int = 0
    busy: float = 0.0
    unstamped_reads: int = 0
    stop: Stop | None = None  # why it has stopped sending
    done: bool = False


# Between processes, the above travel with these, as MessagePack behind a 32-bit length.


class Parcel(msgspec.Struct, tag=True):
    rows: msgspec.Raw  # a list of Row, or None after the last; decoded only when the shard wants them


class Start(msgspec.Struct, tag=True):
    at_ns: int  # on the worker's clock


class Halt(msgspec.Struct, tag=True):
    stop: Stop


class Ready(msgspec.Struct, tag=True):
    pass


class Taken(msgspec.Struct, tag=True):
    """So many parcels have been used, which makes room for as many more."""

    count: int


class Failed(msgspec.Struct, tag=True):
    message: str


ToWorker = Plan | Parcel | Start | Halt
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
