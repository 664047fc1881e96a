"""What passes between the coordinator and a shard, in one process or across many."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from replay import net
from replay.trace.copies import Copier
from replay.trace.outcome import Phase, Stop
from replay.trace.rows import Request
from replay.trace.salt import Salt
from replay.wire import Api, BodyOptions
from replay.wire.engines import Engine
from replay.wire.target import Target

Slot = tuple[int, int]  # when it came free, and the replica that it is or was for
NO_REPLICA = -1


@dataclass(frozen=True)
class Route:
    """How a server is reached."""

    target: Target
    transport: str  # kernel or aiohttp
    proxy: str | None = None
    ca_pem: str | None = None  # the certificates themselves: another machine may not have the file
    insecure: bool = False
    metrics_paths: tuple[str, ...] = ()  # where its Prometheus page may be

    @property
    def origin(self) -> net.Origin:
        return net.Origin(self.target.origin, self.proxy, self.ca_pem, self.insecure)

    def get(self, path: str, timeout_s: float) -> net.Answer:
        try:
            return net.get(self.origin, path, self.target.headers, timeout_s)
        except net.Unreachable as error:
            raise type(error)(self.target.scrub(str(error))) from None

    def head(self, api: Api, engine: Engine, tenants: Mapping[str, str]) -> bytes:
        """Of a request, up to the value of its X-Request-Id. Its tenant's headers take the place of the run's."""
        target = self.target
        own_host = {} if "host" in map(str.lower, target.headers) else {"Host": target.authority}
        lines = [f"{name}: {value}\r\n" for name, value in _laid_over(own_host | target.headers, tenants, api).items()]
        is_outside_api = engine.own_rerank and api.name == "rerank"
        path = target.path_outside_api(api.path) if is_outside_api else target.path(api.path)
        return f"POST {path} HTTP/1.1\r\n{''.join(lines)}X-Request-Id: ".encode()


def _laid_over(headers: dict[str, str], tenants: Mapping[str, str], api: Api) -> dict[str, str]:
    own = {name.lower(): value for name, value in tenants.items()}
    if api.key_header and api.key_header not in own and own.get("authorization", "").startswith("Bearer "):
        own[api.key_header] = own["authorization"].removeprefix("Bearer ")  # or the run's key would go beside it
        tenants = {**tenants, api.key_header: own[api.key_header]}
    return {name: value for name, value in headers.items() if name.lower() not in own} | dict(tenants)


class Replica(msgspec.Struct, frozen=True):
    """One server of a fleet, or the only one."""

    route: Route
    body: BodyOptions


class TurnLinks(msgspec.Struct, gc=False, array_like=True):
    """A row's place in its conversation."""

    of: int  # how many turns that has, less any that are past
    after: list[int]  # the positions of those that it waits for
    think_ns: int
    base: int = -1  # the position of the one whose prompt it adds to
    continues: int = -1  # the position of the one whose live reply it holds
    past: int = 0  # how many turns a steady start puts before the run
    phase: Phase | None = None  # of such a turn


class Leave(msgspec.Struct, gc=False, array_like=True):
    """Where a row's user hangs up."""

    tokens: int  # after so many events of output,
    after_ns: int  # or this long after the send, if that is 0 or the reply is not streamed


class Habits(msgspec.Struct, frozen=True):
    """Of all of a run's users."""

    patience_ns: int = 0  # for a first token; 0 for no limit
    retry: str | None = None  # the SDK that they use


class PlannedRow(msgspec.Struct, gc=False, array_like=True):
    position: int  # in the result; negative for a warm-up
    conversation: int  # its number in the run
    arrival_ns: int  # as rescaled for this run
    request_id: int
    request: Request
    turn: TurnLinks | None = None  # None in a trace whose rows each stand alone
    replica: int = 0
    tenant: int = 0  # which of the plan's
    leave: Leave | None = None


class Plan(msgspec.Struct, frozen=True, tag=True):
    """All that a shard needs besides its rows."""

    replicas: list[Replica]
    run_id: str
    timeout_ns: int
    slots: int | None  # of the whole run
    closed_loop: bool
    shared: bool  # the coordinator deals those out, among shards or replicas
    duration_ns: int | None
    longest_line: int  # for one replica's slots; a loop passes over conversations beyond that. 0: no limit
    reports_idleness: bool
    live_history: bool
    pass_rows: int  # in each pass, if the run loops
    copier: Copier | None  # for the passes after the first
    salt: Salt | None
    salts_text: bool  # else only images, as the server keeps runs apart by `cache_salt`
    compact: bool
    save_text: bool
    session_header: str | None
    replica_header: str | None
    lanes: int  # slots that the warm-up holds at first
    warmup: list[PlannedRow]
    primers: int  # among its first rows
    primer_lanes: int
    tenants: list[dict[str, str]]  # the headers of each; the first has none
    habits: Habits | None  # None if no user leaves or tries again

    @property
    def free_slots(self) -> int:
        return self.slots - self.lanes if self.slots else 0

    def scrub(self, text: str) -> str:
        for replica in self.replicas:
            text = replica.route.target.scrub(text)
        return text


class RowBatch(msgspec.Struct, array_like=True):
    rows: list[PlannedRow] = []
    size: int = 0  # about, in bytes
    to_ns: int = 0  # no later row is due before this
    last: bool = False


class SlotChanges(msgspec.Struct, tag=True):
    """The shared slots that a shard has freed, and those that it wants."""

    freed: list[Slot]
    wanted: list[tuple[int, int, int]]  # the due time, position and replica of each request that will need one


class Idleness(msgspec.Struct, array_like=True):
    """Of a shard that has nothing in flight."""

    since_ns: int  # from the start of the run
    due_ns: int  # on its schedule: it sends nothing before this, unless it gets a slot
    grants: int  # how many it has had


class TokenCounts(msgspec.Struct, array_like=True):
    """The tokens of some requests, by their replies."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.output_tokens += output_tokens


class Update(msgspec.Struct, tag=True):
    """A shard's news."""

    # Since its last update.
    frames: bytes = b""  # for the journal
    finished: int = 0
    failed: int = 0
    tokens: int = 0
    last_error: str = ""
    notes: list[str] = []  # for the user

    # Now.
    in_flight: int = 0
    streaming_tokens: int = 0
    busy: float = 0.0
    unstamped_reads: int = 0
    unmeasured: TokenCounts = msgspec.field(default_factory=TokenCounts)  # which the server's counters hold too
    idleness: Idleness | None = None
    stop: Stop | None = None  # why it has stopped sending
    done: bool = False


# Between processes, the above travel with these, as MessagePack behind a 32-bit length.


class PackedRows(msgspec.Struct, tag=True):
    row_batch: msgspec.Raw  # decoded only when the shard wants it


class Grant(msgspec.Struct, tag=True):
    slots: list[Slot]


class IdleSkip(msgspec.Struct, tag=True):
    total_ns: int  # by which the schedule is now ahead of the clock


class Start(msgspec.Struct, tag=True):
    at_ns: int  # on the worker's clock


class Halt(msgspec.Struct, tag=True):
    stop: Stop


class Ready(msgspec.Struct, tag=True):
    pass


class Taken(msgspec.Struct, tag=True):
    """So many batches have been used, which makes room for as many more."""

    count: int


class Failed(msgspec.Struct, tag=True):
    message: str


ToWorker = Plan | PackedRows | Grant | IdleSkip | Start | Halt
ToDriver = Ready | Taken | SlotChanges | Update | Failed


def pack(message: ToWorker | ToDriver) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4, "little") + data


def unpack(buffer: bytearray) -> Iterator[bytes]:
    """Takes the whole messages off the front of a buffer."""
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "little")):
        data = bytes(buffer[4:end])
        del buffer[:end]
        yield data
