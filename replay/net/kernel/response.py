"""HTTP/1.1 responses, one after another on a connection, through httptools."""

import re
from typing import Final

import httptools

_MOST_HEAD_BYTES: Final = 1 << 20  # far above what servers and gateways allow
_FINAL_HEAD: Final = re.compile(rb"HTTP/1\.\d [2-9].*?\r\n\r\n", re.DOTALL)  # not that of a 100 Continue


class Response:
    __deletable__ = ("_parser",)  # for mypyc

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self.reset()
        self._parser = httptools.HttpResponseParser(self)

    def header(self, name: str) -> str | None:
        """Looked for only when it is wanted: a call for each header would slow every response."""
        head = _FINAL_HEAD.search(self._head)
        found = head and re.search(rb"(?i)\r\n%b:([^\r]*)" % re.escape(name.encode()), head[0])
        return found[1].strip().decode(errors="replace") if found else None

    @property
    def ends_with_connection(self) -> bool:
        """Its body has neither a length nor chunks."""
        return self.status > 0 and not (self.header("Content-Length") or self.header("Transfer-Encoding"))

    def reset(self) -> None:
        self.complete = self.keep_alive = False
        self.broken: str | None = None
        self.status, self._head = 0, b""

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = self.status > 0

    def body_in(self, data: bytes) -> bytes:
        """The part of the body that a read holds."""
        if not self.status:
            self._head += data
            if len(self._head) > _MOST_HEAD_BYTES:
                self.broken = f"its headers are over {_MOST_HEAD_BYTES >> 20} MiB"
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.broken = self.broken or f"not HTTP/1.1: {error}"
        body = b"".join(self._pieces)
        self._pieces.clear()
        return body

    def close(self) -> None:
        del self._parser  # its callbacks point back here, and the garbage collector is off
