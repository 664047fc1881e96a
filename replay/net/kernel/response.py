"""HTTP/1.1 responses, one after another on a connection, through httptools."""

import re

import httptools

_MOST_HEAD_BYTES = 1 << 20
_LOCATION = re.compile(rb"\r\nlocation: *([^\r]*)", re.IGNORECASE)


class Response:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self.reset()
        self._parser = httptools.HttpResponseParser(self)

    @property
    def location(self) -> str | None:
        """Looked for only when it is wanted: a call for each header would slow every response."""
        found = _LOCATION.search(self._head)
        return found[1].decode("latin-1") if found else None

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
