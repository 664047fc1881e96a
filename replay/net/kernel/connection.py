"""One non-blocking HTTP/1.1 connection, plain or TLS, whose reads carry the kernel's arrival time."""

import contextlib
import os
import socket
import ssl
from time import monotonic_ns
from typing import Any

from replay.net.kernel.response import Response
from replay.net.kernel.stamps import ANCILLARY_BYTES, NO_STAMP, Read, Stamps, ask_for_stamps
from replay.run.shard.call import Call

_READ_BYTES = 1 << 16
_MID_STREAM = b"\n\n\r\n"  # the end of an event and of its chunk, which is never the end of a chunked response

Address = tuple[socket.AddressFamily, Any]


class Closed(OSError):
    """The connection is of no more use."""


class Connection:
    """Its methods raise OSError when the connection is lost."""

    def __init__(self, address: Address, stamps: Stamps, tls: ssl.SSLContext | None, host: str) -> None:
        self.call: Call | None = None
        self.open = False  # connected, and through the TLS handshake
        self.closed = False
        self.streaming = False  # past the first token of a response
        self.served = 0  # whole responses
        self.reusable = False  # the last response ended, and did not ask to close
        self.since_ns = monotonic_ns()  # when it began to connect, or to stand idle
        self.unwritten: bytes | memoryview = b""
        self.unparsed: list[Read] = []
        self._stamps = stamps
        self._emptied_ns = 0
        self._left_bytes = False
        self._tls = _Tls(tls, host) if tls else None
        self._response = Response()
        self.socket = socket.socket(address[0], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.fd = self.socket.fileno()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connected = False
        self.address = address

    def connect(self) -> None:
        ask_for_stamps(self.socket)
        with contextlib.suppress(BlockingIOError):
            self.socket.connect(self.address[1])

    def establish(self) -> None:
        """Goes on with connecting, when the socket is ready."""
        if not self._connected:
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            self._connected = True
        if self._tls is None:
            self.open = True
            return
        try:
            if not (data := self.socket.recv(_READ_BYTES)):
                raise Closed("the server closed the connection during the TLS handshake")
        except BlockingIOError:
            data = b""
        self.open = self._tls.shake_hands(data)
        self.unwritten = bytes(self.unwritten) + self._tls.outgoing.read()
        self.write()

    def request(self, call: Call) -> None:
        data = bytes(self.unwritten) + self._tls.encrypt(call.body) if self._tls else call.body
        self.call, self.reusable, call.body = call, False, b""
        self._response.reset()
        send = self.socket.send
        call.sent_ns = monotonic_ns()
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
            if not self.open:
                raise
            self.unwritten = b""  # it may have refused the body part way, so its answer is read first

    def read(self, empty_ns: int) -> bool:
        """Adds one read to `unparsed`. The socket was known to be empty at `empty_ns`. True if parsing cannot wait."""
        try:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, ANCILLARY_BYTES)
        except BlockingIOError:
            return False
        now_ns = monotonic_ns()
        if self._emptied_ns > empty_ns or self._left_bytes:
            empty_ns = self._emptied_ns
        self._left_bytes = len(data) == _READ_BYTES
        self._emptied_ns = empty_ns if self._left_bytes else now_ns
        if not data:
            raise Closed("the server closed the connection")
        if self._tls and not (data := self._tls.decrypt(data)):
            return False
        self.unparsed.append((data, ancillary[0][2] if ancillary else NO_STAMP, empty_ns, now_ns))
        return not (self.streaming and data.endswith(_MID_STREAM) and self._response.chunked)

    def parse(self) -> None:
        """Passes the reads to the call, which has a status afterwards if the response has ended."""
        reads, self.unparsed = self.unparsed, []
        call, response = self.call, self._response
        if not reads:
            return
        if call is None:
            raise Closed("the server spoke unasked")
        stamps_ns, bodies = self._stamps.arrivals_ns(reads), response.bodies_in([read[0] for read in reads])
        if not call.http_status:
            call.answered(response.status, response.location)
        middle = len(reads) - response.complete
        merged = (
            call.reply.feed_plain(bodies[:middle], stamps_ns[:middle]) if self.streaming and all(stamps_ns) else None
        )
        for index in merged or ():
            call.doubt(stamps_ns[index] - reads[index][2])
        for index in range(0 if merged is None else middle, len(reads)):
            self._pass_body(call, bodies[index], stamps_ns[index], reads[index], index + 1 == len(reads))
        self.streaming = bool(call.reply.chunk_ns) and not response.complete
        if response.complete:
            self.served += 1
            self.reusable = response.keep_alive and not (self.unwritten or response.broken)
        elif response.broken:
            raise Closed(response.broken)

    def _pass_body(self, call: Call, body: bytes, stamp_ns: int, read: Read, is_latest: bool) -> None:
        """A read carries the stamp of its last packet only. Output that other bytes follow in it may have come
        earlier, but not before the socket was last empty."""
        _, _, empty_ns, read_ns = read
        at_ns, ends = stamp_ns if stamp_ns > call.sent_ns else read_ns, is_latest and self._response.complete
        if body and not call.status:
            followed = call.receive(body, at_ns)
            if followed or ((ends or at_ns != stamp_ns) and call.heard_ns == at_ns):
                call.doubt(at_ns - max(empty_ns, call.sent_ns))
        if ends:
            call.finish(at_ns)

    def close(self) -> None:
        self.socket.close()
        self._response.close()
        self.open = self.streaming = False
        self.closed, self.call, self.unparsed = True, None, []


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
                    raise Closed("the server closed the connection")
                plain += piece
        except ssl.SSLWantReadError:
            pass
        return plain
