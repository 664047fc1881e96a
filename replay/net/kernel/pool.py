"""The Linux transport: its own sockets in one epoll, and arrival times from the kernel."""

import contextlib
import fcntl
import gc
import os
import resource
import socket
from collections import deque
from time import monotonic_ns

from replay.errors import ReplayError
from replay.net.kernel.connection import Address, Connection
from replay.net.kernel.readiness import Watch, sleep_until_ready
from replay.net.kernel.stamps import Stamps, ask_for_stamps
from replay.net.transport import (
    LONGEST_SLEEP_NS,
    MOST_IDLE_NS,
    PROOF_OF_KEEP_ALIVE_NS,
    describe,
    fail_to_connect,
    tls_context,
)
from replay.run.shard.call import Call
from replay.run.shard.messages import Route
from replay.wire.body import PATHS

_SPIN_NS = 200_000  # waking from sleep can take this long, so the last of a wait is spent awake
_ONE_READ_NS = 15_000  # no read begins this close to a send
_PARSE_AFTER_NS = 200_000_000  # a stream's tokens parse several times faster together than one by one
_LEAD_NS = 50_000_000
_NEXT_ADDRESS_NS = 300_000_000


class KernelTransport:
    def __init__(self, route: Route) -> None:
        target = route.target
        self.ended: deque[Call] = deque()
        self.lead_ns = _LEAD_NS
        self._host = target.host
        self._addresses = _resolve(target.host, target.port)  # the first is the one that last worked
        self._address_proven = False
        self._tls = tls_context(route) if target.tls else None
        self._heads = {path: _head(route, path) for path in PATHS.values()}
        self._stamps = Stamps()
        # Streams past their first token are watched apart, so that however many there are, they delay no other read.
        self._urgent, self._streams = Watch(), Watch()
        self._ready: deque[tuple[Connection, int]] = deque()  # what the last look found, and is still to be read
        self._to_parse: deque[tuple[int, Connection]] = deque()
        self._carrying: dict[Call, Connection] = {}
        self._writing: set[Connection] = set()
        # Dictionaries as sets in order of age.
        self._opening: dict[Connection, list[Address]] = {}  # with the addresses that are left to try
        self._spare: dict[Connection, None] = {}  # those of them that no call waits for
        self._idle: dict[Connection, None] = {}
        self._on_trial: dict[Connection, None] = {}  # idle, but the server may be about to close them
        self._keeps_alive = False
        self._no_spares_until_ns = 0
        # The kernel turns stamping on a moment after the first socket asks for it, and off again with the last.
        self._stamping = socket.socket()
        ask_for_stamps(self._stamping)
        _grow_file_table(self._stamping.fileno())
        self._collecting = gc.isenabled()
        gc.disable()  # nothing here makes cycles, and a collection would hold up a send

    @property
    def unstamped_reads(self) -> int:
        return self._stamps.missing

    def encode(self, call: Call) -> None:
        rest = f"{call.header_id}\r\nContent-Length: {len(call.body)}\r\n\r\n".encode()
        call.body = self._heads[call.route] + rest + call.body

    def prepare(self, upcoming: int) -> bool:
        now_ns = monotonic_ns()
        if self._on_trial and now_ns - (oldest := next(iter(self._on_trial))).since_ns > PROOF_OF_KEEP_ALIVE_NS:
            self._serve(oldest)
            if oldest.open:
                self._keeps_alive = True
                self._idle, self._on_trial = self._on_trial | self._idle, {}
            return True
        if self._idle and now_ns - (oldest := next(iter(self._idle))).since_ns > MOST_IDLE_NS:
            self._close(oldest)
            return True
        if not self._address_proven:
            for connection, untried in self._opening.items():
                if untried and now_ns - connection.since_ns > _NEXT_ADDRESS_NS:
                    self._lose(connection, TimeoutError("no answer"))
                    return True
        if len(self._idle) + len(self._spare) < upcoming and now_ns >= self._no_spares_until_ns:
            self._connect(self._addresses, None)
            return True
        if self._to_parse and self._to_parse[0][0] < now_ns:
            self._parse(self._to_parse.popleft()[1])
            return True
        return False

    def connecting(self) -> bool:
        return bool(self._opening)

    def send(self, call: Call) -> None:
        while self._idle:
            connection = next(reversed(self._idle))
            self._serve(connection)  # the server may have closed it since the last look
            if connection.open and connection.since_ns + MOST_IDLE_NS > call.started_ns:
                del self._idle[connection]
                return self._request(connection, call)
            self._close(connection)
        if not self._spare:
            return self._connect(self._addresses, call)
        connection = next(iter(self._spare))
        del self._spare[connection]
        connection.call, self._carrying[call] = call, connection

    def poll(self, send_ns: int, wake_ns: int) -> bool:
        ready, now_ns = self._ready, monotonic_ns()
        if not ready and not self._look(now_ns):
            if (sleep_ns := min(send_ns - _SPIN_NS, wake_ns) - now_ns) > 0:
                sleep_until_ready(self._urgent, self._streams, min(sleep_ns, LONGEST_SLEEP_NS))
            return sleep_ns <= 0
        until_ns = send_ns - _ONE_READ_NS
        while ready and not self.ended and monotonic_ns() < until_ns:
            self._serve(*ready.popleft())
        return False

    def catch_up(self) -> None:
        # Bounded, for a server that sends faster than this reads.
        reads_left = 2 * (len(self._urgent.connections) + len(self._streams.connections))
        while reads_left > 0 and (self._ready or self._look(monotonic_ns())):
            self._serve(*self._ready.popleft())
            reads_left -= 1
        while self._to_parse:
            self._parse(self._to_parse.popleft()[1])

    def abort(self, call: Call) -> None:
        self._close(self._carrying.pop(call))
        self.ended.append(call)

    def close(self) -> None:
        for watch in (self._urgent, self._streams):
            for connection in list(watch.connections.values()):
                self._close(connection)
            watch.epoll.close()
        self._stamping.close()
        if self._collecting:
            gc.enable()

    def _look(self, now_ns: int) -> bool:
        self._ready += self._urgent.look(now_ns)
        self._ready += self._streams.look(now_ns)
        return bool(self._ready)

    def _serve(self, connection: Connection, empty_ns: int = 0) -> None:
        """Does what its socket is ready for."""
        try:
            if not connection.open:
                if connection in self._opening:  # else it was closed since the look
                    self._establish(connection)
                return
            if connection.unwritten:
                connection.write()
                self._watch_writes(connection)
            urgent = connection.read(empty_ns)
        except OSError as error:
            return self._parse(connection, error)
        if urgent:
            self._parse(connection)
        elif len(connection.unparsed) == 1:
            self._to_parse.append((monotonic_ns() + _PARSE_AFTER_NS, connection))

    def _parse(self, connection: Connection, error: OSError | None = None) -> None:
        """Parses what has been read, and then acts on the error, if any, that followed it."""
        try:
            connection.parse()
        except OSError as broken:
            error = broken
        if (call := connection.call) and call.status:
            self._release(connection, call)
        elif connection.streaming and not connection.unwritten and self._urgent.discard(connection):
            self._streams.add(connection)
        if error and not connection.closed:
            self._lose(connection, error)

    def _connect(self, addresses: list[Address], call: Call | None) -> None:
        try:
            connection = Connection(addresses[0], self._stamps, self._tls, self._host)
        except OSError as error:
            return self._try_next(addresses[1:], call, error)
        self._opening[connection] = addresses[1:]
        if call:
            connection.call, self._carrying[call] = call, connection
        else:
            self._spare[connection] = None
        try:
            connection.connect()
            self._writing.add(connection)
            self._watch(connection, self._urgent)
        except OSError as error:
            self._lose(connection, error)

    def _try_next(self, addresses: list[Address], call: Call | None, error: OSError) -> None:
        if addresses:
            self._connect(addresses, call)
        elif call:
            fail_to_connect(call, error, monotonic_ns())
            self._carrying.pop(call, None)
            self.ended.append(call)
        else:
            self._no_spares_until_ns = monotonic_ns() + _LEAD_NS

    def _establish(self, connection: Connection) -> None:
        connection.establish()
        self._watch_writes(connection)
        if not connection.open:
            return
        del self._opening[connection]
        self._addresses.sort(key=lambda address: address != connection.address)
        self._address_proven = True
        now_ns = monotonic_ns()
        self.lead_ns = _LEAD_NS + min(2 * (now_ns - connection.since_ns), MOST_IDLE_NS // 4)
        connection.since_ns = now_ns
        if connection.call:
            self._request(connection, connection.call)
        else:
            del self._spare[connection]
            self._idle[connection] = None

    def _request(self, connection: Connection, call: Call) -> None:
        self._carrying[call] = connection
        try:
            connection.request(call)
        except OSError as error:
            return self._lose(connection, error)
        self._watch_writes(connection)

    def _watch_writes(self, connection: Connection) -> None:
        if bool(connection.unwritten) != (connection in self._writing):
            self._writing ^= {connection}
            self._watch(connection, self._urgent)

    def _watch(self, connection: Connection, watch: Watch | None) -> None:
        self._urgent.discard(connection)
        self._streams.discard(connection)
        if watch:
            watch.add(connection, connection in self._writing)

    def _release(self, connection: Connection, call: Call) -> None:
        del self._carrying[call]
        self.ended.append(call)
        connection.call, connection.since_ns = None, call.end_ns
        self._watch(connection, self._urgent)
        if connection.reusable and self._keeps_alive:
            self._idle[connection] = None
        elif connection.reusable and call.status == "ok":  # only a stream shows what the server does after streams
            self._on_trial[connection] = None
        else:
            self._close(connection)

    def _lose(self, connection: Connection, error: OSError) -> None:
        call, untried, now_ns = connection.call, self._opening.get(connection), monotonic_ns()
        self._close(connection)
        if untried is not None:
            return self._try_next(untried, call, error)
        if call:
            call.lose(now_ns, describe(error), reused=connection.served > 0)
            del self._carrying[call]
            self.ended.append(call)
        closed_early = connection.served and now_ns - connection.since_ns < PROOF_OF_KEEP_ALIVE_NS
        if closed_early and self._keeps_alive and not (call and call.http_status):
            self._keeps_alive = False
            for used in [each for each in self._idle if each.served]:
                self._close(used)

    def _close(self, connection: Connection) -> None:
        for group in (self._opening, self._spare, self._idle, self._on_trial):
            group.pop(connection, None)
        self._watch(connection, None)
        self._writing.discard(connection)
        connection.close()


def _grow_file_table(fd: int) -> None:
    """Linux doubles the table of open files as it fills, and in a process with threads each time takes some 20 ms."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(fd, fcntl.F_DUPFD, min(limit, 65_536) - 1))


def _resolve(host: str, port: int) -> list[Address]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ReplayError(f"Cannot look up {host}: {error.strerror}. Check the URL.") from None
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))


def _head(route: Route, path: str) -> bytes:
    """A request's head, up to the value of its X-Request-Id."""
    target = route.target
    own_host = {} if "host" in map(str.lower, target.headers) else {"Host": target.authority}
    lines = [f"{name}: {value}\r\n" for name, value in (own_host | target.headers).items()]
    return f"POST {target.path(path)} HTTP/1.1\r\n{''.join(lines)}X-Request-Id: ".encode()
