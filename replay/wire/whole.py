"""Replies that are not streamed. They have no first token and no events: all their output comes with the last byte."""

import re
from typing import ClassVar

from replay.wire.events import Usage
from replay.wire.failure import StreamError
from replay.wire.reply import Reply
from replay.wire.sse import MAX_EVENT_BYTES

_END_BYTES = 4096  # holds the fields before and after the list
_RESULTS = re.compile(rb'(?:^|"(?:data|results)"\s*:)\s*\[\s*\{')
_USAGE = re.compile(rb'"usage"\s*:\s*\{([^{}]*(?:\{[^{}]*\}[^{}]*)?)')
_COUNTS = [re.compile(rb'"%b_tokens"\s*:\s*([1-9]\d{0,8})\b' % name) for name in (b"prompt", b"total")]


class WholeReply(Reply):
    streamed: ClassVar[bool] = False

    _last_byte_ns: int = 0
    _body: bytearray | None = None

    @property
    def last_ns(self) -> int:
        return self._last_byte_ns if self.done else 0

    def feed(self, chunk: bytes, at_ns: int) -> bool:
        self._body = self._body or bytearray()
        self._body += chunk
        self._last_byte_ns = at_ns
        self._limit(self._body)
        return False

    def close(self, at_ns: int, cut: bool = False) -> None:
        if cut or not self._body:
            raise StreamError("the reply ended before it was whole")
        body, self._body = bytes(self._body), None
        self._read(body)
        self.done = True

    def _limit(self, body: bytearray) -> None:
        if len(body) > MAX_EVENT_BYTES:
            raise StreamError(f"the reply is longer than the limit of {MAX_EVENT_BYTES >> 20} MiB")

    def _read(self, body: bytes) -> None:
        output = self._decoder.whole(self, body)
        if output is None:
            raise StreamError("the reply holds no output", body)
        self.text += output.encode("utf-8", "surrogatepass")
        self._check_ending()


class Scores(WholeReply):
    """Embeddings or ranks. Parsing megabytes of floats would hold up a send, so only the two ends are kept: they
    show that a list of results came, and one of them holds the usage."""

    generates: ClassVar[bool] = False

    def _limit(self, body: bytearray) -> None:
        del body[_END_BYTES:-_END_BYTES]

    def _read(self, body: bytes) -> None:
        stripped = body.strip()
        if stripped[:1] + stripped[-1:] not in (b"{}", b"[]") or not _RESULTS.search(body):
            raise StreamError("the reply is not a whole list of results", body)
        usage = b"".join(_USAGE.findall(body))
        counts = [int(found[1]) for pattern in _COUNTS if (found := pattern.search(usage))]
        self.usage = Usage(counts[0] if counts else None, output_tokens=0)
