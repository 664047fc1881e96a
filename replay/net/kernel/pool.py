"""The connections to one server: which there are, which to use next, and when to open and close them.

A request takes a connection that is ready, or else waits for the first that becomes so, whether new or given back.
Connections are opened ahead of the requests that are known to come. One that has served is used again only once the
server has been seen to keep such a connection open, since a request on a dead one is lost through no fault of its.

    State     It is                                Then
    OPENING   connecting, or in its handshake      FRESH when that is done
    FRESH     open, and never used                 BUSY with a request, the oldest first, as a server accepts them
    BUSY      carrying an exchange                 DRAINING, ON_TRIAL or IDLE when the exchange is over
    DRAINING  waiting for its response to end      ON_TRIAL or IDLE when it does
    ON_TRIAL  used, but the server may close it    IDLE, with all others, when one has stayed open long enough
    IDLE      used, and kept open by the server    BUSY with a request, the newest first, so that spare ones expire
    CLOSED    gone: from any state at an error, and from FRESH, DRAINING and IDLE after `_LIFETIME_NS`
"""

import socket
from collections import OrderedDict, deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Final
from urllib.parse import urlsplit

from replay.errors import ReplayError
from replay.net.kernel.connection import Address, Connection, ConnectionState
from replay.net.kernel.readiness import Sockets
from replay.net.origin import Origin, why_unreachable
from replay.net.transport import LINGER_NS, MOST_IDLE_NS, PROOF_OF_KEEP_ALIVE_NS, Exchange

_LIFETIME_NS: Final = {
    ConnectionState.FRESH: 2 * MOST_IDLE_NS,
    ConnectionState.DRAINING: LINGER_NS,
    ConnectionState.IDLE: MOST_IDLE_NS,
}
_FRESH: Final = ConnectionState.FRESH  # for speed: an enum is slow to look in
_BUSY: Final = ConnectionState.BUSY
_IDLE: Final = ConnectionState.IDLE
_LEAST_LEAD_NS: Final = 50_000_000  # connecting begins this early: several rounds of the shard's idle tasks
_NEXT_ADDRESS_NS: Final = 300_000_000  # a silent address gets this long, much as browsers give it
_BUSY_NS: Final = 1_000_000  # a pool that was used this recently is busy
_JUST_SEEN_NS: Final = 20_000_000  # a connection that was read this recently is taken to be open


class Pool:
    def __init__(self, number: int, origin: Origin, sockets: Sockets, end: Callable[[Exchange], None]) -> None:
        parts, self._tls = urlsplit(origin.url), origin.tls_context()
        self._host = str(parts.hostname)
        self._addresses = _resolve(self._host, parts.port or (443 if self._tls else 80))
        self._live = deque(self._addresses)  # those that have not failed, which take turns
        self._number, self._sockets, self._end = number, sockets, end
        # By state, the oldest first.
        self._in: list[OrderedDict[Connection, None]] = [OrderedDict() for _ in ConnectionState]
        self.opening = self._in[ConnectionState.OPENING]
        self._fresh, self._idle = self._in[_FRESH], self._in[_IDLE]
        self.waiting: OrderedDict[Exchange, int] = OrderedDict()  # for a connection, and since when
        self._keeps_alive = False
        self._handshake_ns = self._taken_ns = self._no_spares_until_ns = 0
        self._first_uses_ns: deque[int] = deque()

    @property
    def lead_ns(self) -> int:
        return _LEAST_LEAD_NS + min(2 * self._handshake_ns, MOST_IDLE_NS)

    def take(self) -> Connection | None:
        """A connection that is ready, now BUSY."""
        idle, fresh, now_ns = self._idle, self._fresh, monotonic_ns()
        # Asking a socket whether it is still open also warms it up for the send. A busy pool needs neither.
        is_busy, self._taken_ns = now_ns - self._taken_ns < _BUSY_NS, now_ns
        while idle or fresh:
            connection = (idle.popitem() if idle else fresh.popitem(last=False))[0]
            just_seen = is_busy and now_ns - connection.emptied_ns < _JUST_SEEN_NS
            if just_seen or (now_ns - connection.since_ns < _LIFETIME_NS[connection.state] and connection.is_alive()):
                if connection.state is _FRESH:
                    self._first_uses_ns.append(now_ns)
                connection.state = _BUSY
                return connection
            self.close(connection)
        return None

    def wait(self, exchange: Exchange) -> None:
        self.waiting[exchange] = monotonic_ns()
        self._open_for_waiting()

    def give_up(self, exchange: Exchange) -> None:
        """It has waited too long, and so has the oldest attempt to connect."""
        del self.waiting[exchange]
        if self.opening:
            self.close(next(iter(self.opening)))

    def opened(self, connection: Connection) -> None:
        now_ns, began_ns = monotonic_ns(), connection.since_ns
        self._move(connection, ConnectionState.FRESH, now_ns)
        connection.ready_ns = now_ns - connection.neglected_ns
        self._handshake_ns = connection.ready_ns - began_ns

    def give_back(self, connection: Connection, end_ns: int) -> None:
        """Takes a connection whose exchange is over, or whose response has ended since."""
        response, reusable = connection.response, connection.reusable
        shows_habit = response.status == 200  # only a stream shows what the server does after streams
        if reusable and self._keeps_alive:
            self._move(connection, _IDLE, end_ns)
        elif not response.complete and shows_habit:
            self._move(connection, ConnectionState.DRAINING, end_ns)
        elif reusable and shows_habit:
            self._move(connection, ConnectionState.ON_TRIAL, end_ns)
        else:
            self.close(connection)

    def lose(self, connection: Connection, error: OSError) -> None:
        was_opening, soon_after_use = connection.state is ConnectionState.OPENING, connection.closed_soon_after_use()
        self.close(connection)
        if was_opening:
            self._address_failed(connection.address, error)
            self._open_for_waiting()
        elif soon_after_use and self._keeps_alive:
            self._keeps_alive = False
            for used in list(self._idle):
                self.close(used)

    def close(self, connection: Connection) -> None:
        self._in[connection.state].pop(connection, None)
        self._sockets.forget(connection)
        connection.close()

    def tend(self, upcoming: int) -> bool:
        """Takes one step of upkeep. False if there was nothing to do."""
        now_ns = monotonic_ns()
        if proven := self._older_than(ConnectionState.ON_TRIAL, now_ns - PROOF_OF_KEEP_ALIVE_NS):
            self._end_trial(proven)
            return True
        for state, lifetime_ns in _LIFETIME_NS.items():
            if expired := self._older_than(state, now_ns - lifetime_ns):
                self.close(expired)
                return True
        silent = self._older_than(ConnectionState.OPENING, now_ns - _NEXT_ADDRESS_NS)
        if silent and len(self._addresses) > 1 and not silent.connected and list(self._live) != [silent.address]:
            self.lose(silent, TimeoutError("no answer"))
            return True
        spare = len(self._idle) + len(self._fresh) + len(self.opening) - len(self.waiting)
        if spare < max(upcoming, self._used_up_in_a_handshake(now_ns)) and now_ns >= self._no_spares_until_ns:
            self._open()
            return True
        return False

    def _used_up_in_a_handshake(self, now_ns: int) -> int:
        """A closed loop gives no notice of its sends, so the pace at which it has used new connections stands in."""
        uses = self._first_uses_ns
        while uses and uses[0] < now_ns - MOST_IDLE_NS:
            uses.popleft()
        return len(uses) * min(2 * self._handshake_ns, MOST_IDLE_NS) // MOST_IDLE_NS

    def _older_than(self, state: ConnectionState, then_ns: int) -> Connection | None:
        oldest = next(iter(self._in[state]), None)
        return oldest if oldest and oldest.since_ns < then_ns else None

    def _move(self, connection: Connection, state: ConnectionState, since_ns: int) -> None:
        self._in[connection.state].pop(connection, None)
        connection.state, connection.since_ns, connection.ready_ns = state, since_ns, since_ns
        self._in[state][connection] = None

    def _end_trial(self, oldest: Connection) -> None:
        if not oldest.is_alive():
            return self.close(oldest)
        self._keeps_alive = True
        for connection in list(self._in[ConnectionState.ON_TRIAL]):
            self._move(connection, ConnectionState.IDLE, connection.since_ns)

    def _open_for_waiting(self) -> None:
        while len(self.opening) < len(self.waiting):
            self._open()

    def _open(self) -> None:
        address = self._live[0]
        self._live.rotate(-1)
        try:
            connection = Connection(self._number, address, self._tls, self._host)
        except OSError as error:
            return self._address_failed(address, error)
        self.opening[connection] = None
        self._sockets.watch(connection)

    def _address_failed(self, address: Address, error: OSError) -> None:
        """Others are tried first. When none is left a request fails, if one is waiting, and all get another chance."""
        if address not in self._live:
            return
        self._live.remove(address)
        if not self._live:
            self._live.extend(self._addresses)
            self._no_spares_until_ns = monotonic_ns() + _LEAST_LEAD_NS
            if len(self.waiting) > len(self.opening):
                exchange = self.waiting.popitem(last=False)[0]
                exchange.unreachable(monotonic_ns(), *why_unreachable(error))
                self._end(exchange)


def _resolve(host: str, port: int) -> list[Address]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ReplayError(f"Cannot look up {host}: {error.strerror}. Check the URL.") from None
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))
