"""What a streamed reply said and when, whatever its API. Times come from the caller."""

import json
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Annotated, Any, TypeVar

import msgspec

from replay.wire.failure import StreamError
from replay.wire.failure import message_in as message_in
from replay.wire.sse import EventParser, plain_events

_MOST_TOKENS = 2**31 - 1  # the result's columns are int32
_Event = TypeVar("_Event")
Count = Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)] | None
UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)


class Usage(msgspec.Struct, gc=False, frozen=True):
    """The server's counts, meaning the same on every API. None where it gave none."""

    input_tokens: int | None = None  # the whole prompt
    output_tokens: int | None = None
    cached_tokens: int | None = None  # a part of the prompt


_NO_USAGE = Usage()


@dataclass(frozen=True, slots=True)
class Decoder:
    """How one API's events are read."""

    take: Callable[["Reply", bytes], str]  # notes on the reply what an event says, and returns its output
    outputs: Callable[[list[bytes]], list[str]]  # of events that hold nothing else; for any other, "" or UNREADABLE


class Reply:
    __slots__ = ("_decoder", "_parser", "chunk_ns", "done", "finish_reason", "text", "usage")

    def __init__(self, decoder: Decoder | None = None) -> None:
        if decoder is None:
            from replay.wire.apis.chat import DECODER as decoder
        self.chunk_ns = array("q")  # the arrival of each event that held output
        self.text = bytearray()
        self.finish_reason: str | None = None
        self.usage = _NO_USAGE
        self.done = False  # it said that nothing more will come
        self._decoder: Decoder = decoder  # type: ignore[assignment]
        self._parser: EventParser | None = None  # made for the first chunk that is not plain

    @property
    def complete(self) -> bool:
        return self.done or self.finish_reason is not None

    def feed(self, chunk: bytes, at_ns: int) -> bool:
        """Takes bytes of the body. True if other bytes followed output in them: it may then be older than `at_ns`."""
        parser, take = self._parser, self._decoder.take
        events = plain_events(chunk) if parser is None or parser.at_rest else None
        if events is None:
            parser = self._parser = parser or EventParser()
            events = parser.feed(chunk)
        had_output = followed = False
        for data in events:
            followed = had_output
            if data[:1] != b"{" and (data := data.strip()) in (b"[DONE]", b""):
                self.done |= data != b""
            elif output := take(self, data):
                had_output = True
                self.chunk_ns.append(at_ns)
                self.text += output.encode("utf-8", "surrogatepass")
        return followed or (had_output and parser is not None and not parser.at_rest)

    def feed_plain(self, chunks: list[bytes], at_ns: list[int]) -> list[int] | None:
        """Does what `feed` would for each chunk, much faster, if all their events hold output and nothing else.

        Gives the indexes of the chunks for which `feed` would return True; or None, having done nothing.
        """
        at_rest = self._parser is None or self._parser.at_rest
        whole = at_rest and all(map(bytes.endswith, chunks, repeat(b"\n\n")))
        if not (whole and (events := plain_events(b"".join(chunks)))):
            return None
        try:
            outputs = self._decoder.outputs(events)
        except UNREADABLE:
            return None
        if not all(outputs):
            return None
        self.text += "".join(outputs).encode()
        if len(events) == len(chunks):
            self.chunk_ns.extend(at_ns)
            return []
        counts = [chunk.count(b"\n\n") for chunk in chunks]
        self.chunk_ns.extend(chain.from_iterable(map(repeat, at_ns, counts)))
        return [index for index, count in enumerate(counts) if count > 1]

    def close(self, at_ns: int) -> None:
        """The body has ended. Raises StreamError unless the reply was complete."""
        try:
            if self._parser:
                self.feed(b"\n\n", at_ns)  # some servers leave out the last blank line
        except _NotAnEvent:
            if not self.complete:
                raise
        if self.complete:
            return
        if self._parser and self._parser.stray:
            raise StreamError("the reply is not an event stream", self._parser.stray)
        raise StreamError(f"the stream ended after {len(self.chunk_ns)} events of output, with no finish reason")

    def whole_text(self) -> str:
        try:
            return self.text.decode()
        except UnicodeDecodeError:  # surrogates: a pair that two events split is joined, a lone one replaced
            halves = self.text.decode("utf-8", "surrogatepass").encode("utf-16", "surrogatepass")
            return halves.decode("utf-16", "replace")

    def token_counts(self) -> tuple[int | None, int | None, int | None]:
        return self.usage.input_tokens, self.usage.output_tokens, self.usage.cached_tokens


class _NotAnEvent(StreamError):
    pass


def decode_leniently(data: bytes, kind: type[_Event]) -> _Event:
    """For what msgspec refuses but servers send: broken UTF-8, half a surrogate pair, -Infinity, a count of -1."""
    try:
        return msgspec.convert(json.loads(data.decode(errors="replace"), object_hook=_without_false_counts), kind)
    except UNREADABLE:
        raise _NotAnEvent("an event is not a chunk of a completion", data) from None


def _without_false_counts(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if name.endswith("_tokens"):
            fields[name] = int(value) if type(value) in (int, float) and 0 <= value <= _MOST_TOKENS else None
        elif name.endswith("_tokens_details") and not isinstance(value, dict):
            fields[name] = None
    return fields
