"""Which sockets have something to read, and when each was last known to have nothing."""

import select
from time import monotonic_ns
from typing import Final

from replay.net.kernel.connection import Connection

_MOST_EVENTS: Final = 32  # so that one look is brief however many sockets are ready
_SELECT_LIMIT: Final = 1024  # FD_SETSIZE


class _Epoll:
    def __init__(self) -> None:
        self.epoll = select.epoll()
        self._empty_ns = self._looked_ns = monotonic_ns()
        self._saw_all = True

    def look(self, now_ns: int, connections: dict[int, Connection]) -> list[tuple[Connection, int]]:
        """Ready connections. Each was empty at the last look that saw all that were ready, or has been read since."""
        if self._saw_all:
            self._empty_ns = self._looked_ns
        self._looked_ns, empty_ns = now_ns, self._empty_ns
        events = self.epoll.poll(0, _MOST_EVENTS)
        self._saw_all = len(events) < _MOST_EVENTS
        return [(connections[fd], empty_ns) for fd, _ in events] if events else []


class Sockets:
    """Streams past their first output are watched apart, so that however many there are, they delay no other read."""

    def __init__(self, wake_fd: int | None) -> None:
        self.connections: dict[int, Connection] = {}
        self._urgent, self._streams = _Epoll(), _Epoll()
        self._fds = [self._urgent.epoll.fileno(), self._streams.epoll.fileno(), *([wake_fd] if wake_fd else [])]

    def watch(self, connection: Connection) -> None:
        """For what it now waits for. The kernel is told only of a change."""
        writing = bool(connection.unwritten) or not connection.connected
        epoll = (self._streams if connection.streaming and not writing else self._urgent).epoll
        events = select.EPOLLIN | select.EPOLLOUT if writing else select.EPOLLIN
        if connection.watched != (epoll, events):
            if connection.watched:
                connection.watched[0].unregister(connection.fd)
            epoll.register(connection.fd, events)
            self.connections[connection.fd], connection.watched = connection, (epoll, events)

    def forget(self, connection: Connection) -> None:
        if connection.watched:
            connection.watched[0].unregister(connection.fd)
            del self.connections[connection.fd]
            connection.watched = None

    def look(self, now_ns: int) -> list[tuple[Connection, int]]:
        return self._urgent.look(now_ns, self.connections) + self._streams.look(now_ns, self.connections)

    def sleep(self, duration_ns: int) -> None:
        """select counts microseconds, where epoll and poll count milliseconds; but it takes only low descriptors."""
        if max(self._fds) < _SELECT_LIMIT:
            select.select(self._fds, [], [], duration_ns / 1e9)
            return
        poll = select.poll()
        for fd in self._fds:
            poll.register(fd, select.POLLIN)
        poll.poll(duration_ns // 1_000_000)

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
        self._urgent.epoll.close()
        self._streams.epoll.close()
