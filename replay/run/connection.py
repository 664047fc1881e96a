"""One non-blocking HTTP/1.1 connection, plain or TLS, whose reads carry the kernel's arrival time."""

import contextlib
import os
import socket
import ssl
from time import monotonic_ns
from typing import Any

import httptools

from replay.run.call import Call
from replay.run.stamps import ANCILLARY_BYTES, Stamps, ask_for_stamps

_READ_BYTES = 1 << 16
_MOST_HEAD_BYTES = 1 << 20

Address = tuple[socket.AddressFamily, Any]


class Closed(OSError):
    """The connection is of no more use."""


class Connection:
    """Its methods raise OSError when the connection is lost."""

    def __init__(self, address: Address, stamps: Stamps, tls: ssl.SSLContext | None, host: str) -> None:
        self.call: Call | None = None
        self.open = False  # connected, and through the TLS handshake
        self.served = 0  # whole responses
        self.reusable = False  # the last response ended, and did not ask to close
        self.since_ns = monotonic_ns()  # when it began to connect, or to stand idle
        self.unwritten = memoryview(b"")
        self._stamps = stamps
        self._behind_ns = 0  # when it was last empty, if a read has left bytes behind
        self._tls = _Tls(tls, host) if tls else None
        self._response = _Response()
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
        self.unwritten = memoryview(bytes(self.unwritten) + self._tls.outgoing.read())
        self.write()

    def request(self, call: Call, head: bytes) -> None:
        data = head + call.body
        if self._tls:
            data = bytes(self.unwritten) + self._tls.encrypt(data)
        self.call, self.reusable, call.body = call, False, b""
        self._response.reset()
        send = self.socket.send
        call.sent_ns = monotonic_ns()
        try:
            written = send(data)
        except BlockingIOError:
            written = 0
        self.unwritten = memoryview(data[written:])

    def write(self) -> None:
        try:
            self.unwritten = self.unwritten[self.socket.send(self.unwritten) :]
        except BlockingIOError:
            pass
        except ConnectionError:
            if not self.open:
                raise
            self.unwritten = memoryview(b"")  # it may have refused the body part way, so its answer is read first

    def read(self, empty_ns: int) -> None:
        """Passes one read to the call, which has a status afterwards if the response ended.

        A read carries the stamp of its last packet only. Output that other bytes follow may have come earlier,
        but not before `empty_ns`, when this socket was last known to be empty.
        """
        try:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, ANCILLARY_BYTES)
        except BlockingIOError:
            self._behind_ns = 0
            return
        if not data:
            raise Closed("the server closed the connection")
        empty_ns = self._behind_ns or empty_ns
        self._behind_ns = empty_ns if len(data) == _READ_BYTES else 0
        if self._tls and not (data := self._tls.decrypt(data)):
            return
        call, response = self.call, self._response
        if call is None:
            raise Closed("the server spoke unasked")
        now_ns = monotonic_ns()
        stamp_ns = self._stamps.arrival_ns(ancillary, empty_ns, now_ns)
        at_ns = stamp_ns if stamp_ns > call.sent_ns else now_ns
        try:
            response.feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            response.broken = f"not HTTP/1.1: {error}"
        if not call.http_status:
            response.pass_head(call, len(data))
        if pieces := response.pieces:
            followed = call.receive(pieces[0] if len(pieces) == 1 else b"".join(pieces), at_ns)
            pieces.clear()
            if followed or ((at_ns != stamp_ns or response.complete) and at_ns in call.reply.chunk_ns[-1:]):
                call.doubt(at_ns - max(empty_ns, call.sent_ns))
        if response.complete:
            call.finish(at_ns)
            self.served += 1
            self.reusable = response.keep_alive and not (self.unwritten or response.broken)
        elif response.broken:
            raise Closed(response.broken)

    def close(self) -> None:
        self.socket.close()
        self._response.close()
        self.open, self.call = False, None


class _Response:
    """httptools' callbacks, for one response after another."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.reset()
        self._parser = httptools.HttpResponseParser(self)
        self.feed = self._parser.feed_data

    def reset(self) -> None:
        self.complete = self.keep_alive = False
        self.broken: str | None = None
        self._location: str | None = None
        self._status = self._head_bytes = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) == 8 and name.lower() == b"location":
            self._location = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = bool(self._status)

    def pass_head(self, call: Call, bytes_read: int) -> None:
        self._head_bytes += bytes_read
        if self._status:
            call.answered(self._status, self._location)
        elif self._head_bytes > _MOST_HEAD_BYTES:
            self.broken = f"its headers are over {_MOST_HEAD_BYTES >> 20} MiB"

    def close(self) -> None:
        del self._parser, self.feed  # they point back here, and the garbage collector is off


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
