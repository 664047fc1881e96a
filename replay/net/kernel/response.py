"""HTTP/1.1 responses, one after another on a connection, through httptools."""

import httptools

_MOST_HEAD_BYTES = 1 << 20


class Response:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self.reset()
        self._parser = httptools.HttpResponseParser(self)

    def reset(self) -> None:
        self.complete = self.keep_alive = self.chunked = False
        self.broken: str | None = None
        self.location: str | None = None
        self.status = self._head_bytes = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"location":
            self.location = value.decode("latin-1")
        elif name == b"transfer-encoding":
            self.chunked = value.lower() == b"chunked"

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    def bodies_in(self, reads: list[bytes]) -> list[bytes]:
        """The part of the body that each read holds."""
        bodies, pieces, feed = [], self._pieces, self._parser.feed_data
        for data in reads:
            try:
                feed(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self.broken = self.broken or f"not HTTP/1.1: {error}"
            bodies.append(b"".join(pieces))
            pieces.clear()
        if not self.status:
            self._head_bytes += sum(map(len, reads))
            if self._head_bytes > _MOST_HEAD_BYTES:
                self.broken = f"its headers are over {_MOST_HEAD_BYTES >> 20} MiB"
        return bodies

    def close(self) -> None:
        del self._parser  # its callbacks point back here, and the garbage collector is off
