"""One non-blocking HTTP/1.1 connection, plain or TLS, whose reads carry the kernel's arrival time."""

import enum
import errno
import os
import select
import socket
import ssl
from time import monotonic_ns
from typing import Any, Final

from replay.net.kernel.response import Response
from replay.net.kernel.stamps import ANCILLARY_BYTES, NO_STAMP, Read, Stamps, ask_for_stamps
from replay.net.origin import Closed, Ended
from replay.net.transport import PROOF_OF_KEEP_ALIVE_NS, Exchange

_READ_BYTES: Final = 1 << 16  # far more than an event, so that one read empties the socket
_MID_STREAM: Final = b"\n\n\r\n"  # a blank line and the end of its chunk, which is never the end of a chunked response

Address = tuple[socket.AddressFamily, Any]


class ConnectionState(enum.IntEnum):
    """The pool says what each means."""

    OPENING = 0
    FRESH = 1
    BUSY = 2
    DRAINING = 3
    ON_TRIAL = 4
    IDLE = 5
    CLOSED = 6


class Connection:
    """Its methods raise OSError when the connection is lost."""

    def __init__(self, origin: int, address: Address, tls: ssl.SSLContext | None, host: str) -> None:
        self.origin, self.address = origin, address
        self.state, self.since_ns = ConnectionState.OPENING, monotonic_ns()
        self.neglected_ns = 0  # how long in all it stood ready for the next step of opening, and was not served
        self.ready_ns = 0  # when it would have been ready for a request, had it always been served at once
        self.emptied_ns = 0  # when it was last known to have nothing to read
        self.watched: tuple[select.epoll, int] | None = None
        self.connected = self.streaming = self.reused = False
        self.exchange: Exchange | None = None
        self.unwritten: bytes | memoryview = b""
        self.unparsed: list[Read] = []
        self._left_bytes = False
        self.socket = socket.socket(address[0], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.fd = self.socket.fileno()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ask_for_stamps(self.socket)
        if (code := self.socket.connect_ex(address[1])) not in (0, errno.EINPROGRESS):
            self.socket.close()
            raise OSError(code, os.strerror(code))
        self._tls = _Tls(tls, host) if tls else None
        self.response = Response()

    @property
    def reusable(self) -> bool:
        return self.response.complete and self.response.keep_alive and not (self.unwritten or self.response.broken)

    def closed_soon_after_use(self) -> bool:
        """Whether its loss now shows that the server does not keep connections open."""
        unanswered = self.state is ConnectionState.BUSY and self.reused and not self.response.status
        is_soon = monotonic_ns() - self.since_ns < PROOF_OF_KEEP_ALIVE_NS
        return is_soon and (self.state is ConnectionState.IDLE or unanswered)

    def is_alive(self) -> bool:
        """Of one that carries nothing: the server may have closed it since the last look."""
        try:
            self.read(0)
        except OSError:
            return False
        return not self.unparsed

    def establish(self, empty_ns: int) -> bool:
        """Goes on with connecting, when the socket is ready. True when that is done."""
        self.neglected_ns += monotonic_ns() - max(empty_ns, self.emptied_ns, self.since_ns)
        if not self.connected:
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            self.connected = True
        if self._tls is None:
            return True
        try:
            if not (data := self.socket.recv(_READ_BYTES)):
                raise Closed("the server closed the connection during the TLS handshake")
        except BlockingIOError:
            data = b""
        done = self._tls.shake_hands(data)
        self.unwritten = bytes(self.unwritten) + self._tls.outgoing.read()
        self.write()
        self.emptied_ns = monotonic_ns()
        return done

    def request(self, exchange: Exchange) -> None:
        data = bytes(self.unwritten) + self._tls.encrypt(exchange.request) if self._tls else exchange.request
        self.exchange, self.reused, exchange.request = exchange, self.response.complete, b""
        self.response.reset()
        send = self.socket.send  # looked up before the time is read
        exchange.sent_ns = monotonic_ns()
        try:
            written = send(data)
        except BlockingIOError:
            written = 0
        self.unwritten = memoryview(data)[written:] if written < len(data) else b""

    def write(self) -> None:
        try:
            self.unwritten = self.unwritten[self.socket.send(self.unwritten) :] or b""
        except BlockingIOError:
            pass
        except ConnectionError:
            if self.state is ConnectionState.OPENING:
                raise
            self.unwritten = b""  # it may have refused the body part way, so its answer is read first

    def read(self, empty_ns: int) -> bool:
        """Adds one read to `unparsed`. The socket was known to be empty at `empty_ns`. True if parsing cannot wait."""
        try:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, ANCILLARY_BYTES)
        except BlockingIOError:
            return False
        now_ns = monotonic_ns()
        if self.emptied_ns > empty_ns or self._left_bytes:
            empty_ns = self.emptied_ns
        self._left_bytes = len(data) == _READ_BYTES
        self.emptied_ns = empty_ns if self._left_bytes else now_ns
        if not data:
            raise Ended("the server closed the connection")
        if self._tls and not (data := self._tls.decrypt(data)):
            return False
        self.unparsed.append((data, ancillary[0][2] if ancillary else NO_STAMP, empty_ns, now_ns))
        exchange = self.exchange
        if not self.streaming or exchange is None:
            return True
        return not data.endswith(_MID_STREAM) or data.find(exchange.end_mark) >= 0

    def parse(self, stamps: Stamps) -> None:
        """Passes the reads to the exchange.

        A read carries the stamp of its last packet only. What other bytes follow in it may have come earlier, but not
        before the socket was last empty.
        """
        reads, self.unparsed = self.unparsed, []
        exchange, response = self.exchange, self.response
        if not exchange and self.state is not ConnectionState.DRAINING:
            raise Closed("the server spoke unasked")
        if len(reads) > 1 and exchange and self.streaming:
            self._pass_together(exchange, reads[:-1], stamps)  # the last may end the stream, so it goes by itself
            reads = reads[-1:]
        for read in reads:
            body = response.body_in(read[0])
            if exchange and not exchange.end_ns:
                self._pass(exchange, body, stamps.arrival_ns(read), read)
        if exchange:
            self.streaming = not exchange.end_ns and exchange.streaming
        if response.broken and not response.complete:
            raise Closed(response.broken)

    def _pass(self, exchange: Exchange, body: bytes, stamp_ns: int, read: Read) -> None:
        response, stamped = self.response, stamp_ns > exchange.sent_ns
        at_ns = stamp_ns if stamped else read[3]
        if not exchange.http_status:
            exchange.answered(response.status, response.header)
        if body:
            exchange.receive(body, at_ns, read[2], stamped and not response.complete)
        if response.complete and not exchange.end_ns:
            exchange.finish(at_ns)

    def _pass_together(self, exchange: Exchange, reads: list[Read], stamps: Stamps) -> None:
        data, _, earliest_ns, _ = zip(*reads, strict=True)
        bodies, stamps_ns = list(map(self.response.body_in, data)), list(map(stamps.arrival_ns, reads))
        if not (all(stamps_ns) and exchange.receive_all(bodies, stamps_ns, earliest_ns)):
            for each in zip(bodies, stamps_ns, reads, strict=True):
                if not exchange.end_ns:
                    self._pass(exchange, *each)

    def close(self) -> None:
        self.socket.close()
        self.response.close()
        self.state, self.exchange, self.unparsed = ConnectionState.CLOSED, None, []


class _Tls:
    """TLS over memory buffers, so that the socket's own reads, with their stamps, stay ours."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self.outgoing, server_hostname=host)

    def shake_hands(self, data: bytes) -> bool:
        self._incoming.write(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending:
                if not (piece := self._session.read(_READ_BYTES)):
                    if plain:  # the socket's own end follows
                        break
                    raise Ended("the server closed the connection")
                plain += piece
        except ssl.SSLWantReadError:
            pass
        return plain
