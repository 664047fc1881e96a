"""Server-sent events: bytes in, the data of whole events out, however the bytes were split."""

import json
import re

from replay.wire.failure import StreamError

MAX_EVENT_BYTES = 16 << 20  # above a whole reply of a million tokens
_KEPT_STRAY_BYTES = 8192  # enough for an error's message
_BOM = b"\xef\xbb\xbf"
_NAMED_EVENT = re.compile(rb"^event: (?!\s*error).*\ndata: (.*)\n\n", re.MULTILINE)


def plain_events(chunk: bytes) -> list[bytes] | None:
    """Its events, if it is whole events of one `data: ` line each, all named or none, as nearly all chunks are."""
    if not chunk.endswith(b"\n\n") or 13 in chunk:  # a carriage return
        return None
    if chunk.startswith(b"data: "):
        events = chunk[6:-2].split(b"\n\ndata: ")
        return None if 10 in b"".join(events) else events
    between_and_within = _NAMED_EVENT.split(chunk)
    return None if any(between_and_within[::2]) else between_and_within[1::2]


class EventParser:
    __slots__ = ("_after_cr", "_data", "_is_error", "_line", "at_rest", "stray")

    def __init__(self) -> None:
        self.at_rest = True  # the bytes so far end exactly where an event does
        self.stray = b""  # the first lines that were no part of any event: an HTML page, a bare JSON error
        self._line = bytearray()
        self._data = bytearray()
        self._is_error = False
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes. One that the stream itself marks as an error comes as {"error": …}."""
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if not chunk:
            return []
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events: list[bytes] = []
        self.at_rest = False
        for line in lines:
            self._take_line(line, events)
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise StreamError(f"one event is longer than the limit of {MAX_EVENT_BYTES >> 20} MiB")
        self.at_rest = self.at_rest and not rest
        return events

    def _take_line(self, line: bytes, events: list[bytes]) -> None:
        if not line:
            if self._data or self._is_error:
                data = bytes(self._data[:-1])
                events.append(_as_error(data) if self._is_error else data)
                self._data.clear()
                self.at_rest = True
            self._is_error = False
            return
        self.at_rest = False
        name, _, value = line.removeprefix(_BOM).partition(b":")
        if name in (b"data", b"error"):  # llama.cpp has sent errors in a field of their own
            self._data += value.removeprefix(b" ") + b"\n"
            self._is_error |= name == b"error"
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif name not in (b"", b"id", b"retry") and len(self.stray) < _KEPT_STRAY_BYTES:
            self.stray += line[:_KEPT_STRAY_BYTES] + b"\n"


def _as_error(data: bytes) -> bytes:
    return b'{"error":' + json.dumps(data.decode(errors="replace") or "no message").encode() + b"}"
