"""Which sockets have something to read, and when each was last known to have nothing."""

import select
from time import monotonic_ns

from replay.net.kernel.connection import Connection

_MOST_EVENTS = 32  # so that one look is brief however many sockets are ready
_SELECT_LIMIT = 1024


class Watch:
    """A set of connections in one epoll."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.connections: dict[int, Connection] = {}
        self._empty_ns = self._looked_ns = monotonic_ns()
        self._saw_all = True

    def add(self, connection: Connection, writing: bool = False) -> None:
        self.epoll.register(connection.fd, select.EPOLLIN | (select.EPOLLOUT if writing else 0))
        self.connections[connection.fd] = connection

    def discard(self, connection: Connection) -> bool:
        if self.connections.get(connection.fd) is not connection:
            return False
        del self.connections[connection.fd]
        self.epoll.unregister(connection.fd)
        return True

    def look(self, now_ns: int) -> list[tuple[Connection, int]]:
        """Ready connections. Each was empty at the last look that saw all that were ready, or has been read since."""
        if self._saw_all:
            self._empty_ns = self._looked_ns
        self._looked_ns = now_ns
        events = self.epoll.poll(0, _MOST_EVENTS)
        self._saw_all = len(events) < _MOST_EVENTS
        return [(self.connections[fd], self._empty_ns) for fd, _ in events] if events else []


def sleep_until_ready(first: Watch, second: Watch, duration_ns: int) -> None:
    """select counts microseconds, where epoll and poll count milliseconds; but it takes only low descriptors."""
    if max(first.epoll.fileno(), second.epoll.fileno()) < _SELECT_LIMIT:
        select.select([first.epoll, second.epoll], [], [], duration_ns / 1e9)
        return
    poll = select.poll()
    poll.register(first.epoll, select.POLLIN)
    poll.register(second.epoll, select.POLLIN)
    poll.poll(duration_ns // 1_000_000)
