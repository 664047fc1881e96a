"""Serves the sockets that are ready: connects, writes, reads, and parses now or a little later."""

import contextlib
import fcntl
import gc
import os
import resource
import socket
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Final

from replay.net.kernel.connection import Connection, ConnectionState
from replay.net.kernel.pool import Pool
from replay.net.kernel.readiness import Sockets
from replay.net.kernel.stamps import Stamps, ask_for_stamps
from replay.net.origin import Ended, Origin, describe
from replay.net.transport import LONGEST_SLEEP_NS, Exchange

_SPIN_NS: Final = 200_000  # waking from sleep can take this long, so the last of a wait is spent awake
_ONE_READ_NS: Final = 15_000  # no read begins this close to a send
_PARSE_AFTER_NS: Final = 200_000_000  # a stream's reads parse several times faster together than one by one
_NEVER: Final = 2**61  # from 2**62 on, compiled code takes its slow path for integers
_OPENING: Final = ConnectionState.OPENING
_CLOSED: Final = ConnectionState.CLOSED


class KernelTransport:
    def __init__(self, origins: Sequence[Origin], wake_fd: int | None) -> None:
        self.ended: deque[Exchange] = deque()
        self._stamps, self._sockets = Stamps(), Sockets(wake_fd)
        self._pools = [Pool(number, origin, self._sockets, self.ended.append) for number, origin in enumerate(origins)]
        self._ready: deque[tuple[Connection, int]] = deque()  # what the last look found, and is still to be read
        self._urgent: deque[Connection] = deque()  # read, and to be parsed at once
        self._to_parse: deque[tuple[int, Connection]] = deque()  # or at this time
        self._carrying: dict[Exchange, Connection] = {}
        # The kernel turns stamping on a moment after the first socket asks for it, and off again with the last.
        self._stamping = socket.socket()
        ask_for_stamps(self._stamping)
        _grow_file_table(self._stamping.fileno())
        self._collecting = gc.isenabled()
        gc.disable()  # nothing here makes cycles, and a collection would hold up a send

    @property
    def lead_ns(self) -> int:
        return max(pool.lead_ns for pool in self._pools)

    @property
    def unstamped_reads(self) -> int:
        return self._stamps.missing

    def prepare(self, upcoming: int) -> bool:
        for pool in self._pools:
            if pool.tend(-(-upcoming // len(self._pools))):
                self._send_waiting(pool)
                return True
        if self._to_parse and self._to_parse[0][0] < monotonic_ns():
            self._parse(self._to_parse.popleft()[1])
            return True
        return False

    def connecting(self) -> int:
        return sum(len(pool.opening) for pool in self._pools)

    def send(self, exchange: Exchange) -> None:
        pool = self._pools[exchange.origin]
        if not (connection := pool.take()):
            self.read_some()  # a client that is behind would otherwise open ever more, and fall further behind
            connection = pool.take()
        if connection:
            self._request(connection, exchange)
        else:
            pool.wait(exchange)

    def poll(self, send_ns: int, wake_ns: int) -> bool:
        """Reads all that a look found before it parses any: each is quicker in a row than the two are in turn."""
        ready, urgent, now_ns = self._ready, self._urgent, monotonic_ns()
        if not (ready or urgent or self._look(now_ns)):
            if (sleep_ns := min(send_ns - _SPIN_NS, wake_ns) - now_ns) > 0:
                self._sockets.sleep(min(sleep_ns, LONGEST_SLEEP_NS))
            return sleep_ns <= 0
        until_ns = send_ns - _ONE_READ_NS
        while ready and monotonic_ns() < until_ns:
            connection, empty_ns = ready.popleft()
            self._serve(connection, empty_ns)
        if urgent:
            self._stamps.watch_for_step()
        while urgent and monotonic_ns() < until_ns:
            self._parse(urgent.popleft())
        return False

    def read_some(self) -> None:
        self.poll(_NEVER, 0)

    def catch_up(self) -> None:
        for _ in range(2 + len(self._sockets.connections) // 16):  # bounded, for a server that outruns this
            if self.poll(_NEVER, 0):
                break
        while self._to_parse:
            self._parse(self._to_parse.popleft()[1])

    def abort(self, exchange: Exchange) -> None:
        if connection := self._carrying.pop(exchange, None):
            self._pools[exchange.origin].close(connection)
        else:
            self._pools[exchange.origin].give_up(exchange)
        self.ended.append(exchange)

    def close(self) -> None:
        self._sockets.close()
        self._stamping.close()
        if self._collecting:
            gc.enable()

    def _look(self, now_ns: int) -> bool:
        self._ready += self._sockets.look(now_ns)
        return bool(self._ready)

    def _serve(self, connection: Connection, empty_ns: int) -> None:
        """Does what its socket is ready for."""
        try:
            if connection.state is _CLOSED:  # since the look
                return
            if connection.state is _OPENING:
                return self._establish(connection, empty_ns)
            if connection.unwritten:
                connection.write()
                self._sockets.watch(connection)
            urgent = connection.read(empty_ns)
        except OSError as error:
            return self._parse(connection, error)
        if urgent:
            self._urgent.append(connection)
        elif len(connection.unparsed) == 1:
            self._to_parse.append((monotonic_ns() + _PARSE_AFTER_NS, connection))

    def _establish(self, connection: Connection, empty_ns: int) -> None:
        done = connection.establish(empty_ns)
        self._sockets.watch(connection)
        if done:
            self._pools[connection.origin].opened(connection)
            self._send_waiting(self._pools[connection.origin])

    def _parse(self, connection: Connection, error: OSError | None = None) -> None:
        """Parses what has been read, and then acts on the error, if any, that followed it."""
        pool, exchange, was_streaming = self._pools[connection.origin], connection.exchange, connection.streaming
        try:
            if connection.unparsed:
                connection.parse(self._stamps)
        except OSError as broken:
            error = broken.with_traceback(None)  # which would hold this frame, and so make a cycle
        if error:
            return self._lose(connection, error)
        if connection.streaming != was_streaming:
            self._sockets.watch(connection)
        if exchange and exchange.end_ns:
            del self._carrying[exchange]
            self.ended.append(exchange)
            connection.exchange = None
            if exchange.hangs_up:
                pool.close(connection)
            else:
                pool.give_back(connection, exchange.end_ns)
        elif connection.state is ConnectionState.DRAINING and connection.response.complete:
            pool.give_back(connection, connection.emptied_ns)
        if pool.waiting:
            self._send_waiting(pool)

    def _send_waiting(self, pool: Pool) -> None:
        while pool.waiting and (connection := pool.take()):
            exchange, since_ns = pool.waiting.popitem(last=False)
            exchange.connect_ns = max(0, connection.ready_ns - since_ns)
            self._request(connection, exchange)

    def _request(self, connection: Connection, exchange: Exchange) -> None:
        self._carrying[exchange] = connection
        try:
            connection.request(exchange)
        except OSError as error:
            return self._lose(connection, error)
        if connection.unwritten:
            self._sockets.watch(connection)

    def _lose(self, connection: Connection, error: OSError) -> None:
        if exchange := connection.exchange:
            if isinstance(error, Ended) and connection.response.ends_with_connection:
                exchange.finish(monotonic_ns())
            else:
                exchange.lose(monotonic_ns(), describe(error), connection.reused)
            del self._carrying[exchange]
            self.ended.append(exchange)
        self._pools[connection.origin].lose(connection, error)


def _grow_file_table(fd: int) -> None:
    """Linux doubles the table of open files as it fills, and in a process with threads each time takes some 20 ms."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(fd, fcntl.F_DUPFD, min(limit, 65_536) - 1))
