"""What a streamed reply said and when. Times come from the caller."""

import json
from array import array
from itertools import chain, repeat
from typing import Any

import msgspec

from replay.wire.sse import EventParser, StreamError

_MOST_TOKENS = 2**31 - 1  # the result's columns are int32


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    def output(self) -> str:
        delta = self.delta
        if delta is None:
            return self.text or ""
        content = delta.content or ""
        if not isinstance(content, str):
            content = "".join(_strings(content, ("text", "thinking")))
        if delta.tool_calls or delta.function_call:
            content += "".join(_strings([delta.tool_calls, delta.function_call], ("function", "name", "arguments")))
        # Some servers send the same reasoning under both names.
        return (delta.reasoning or delta.reasoning_content or delta.refusal or "") + content


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    message: Any = None
    detail: Any = None


class _PlainEvent(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    usage: None = None
    error: None = None


_decode = msgspec.json.Decoder(_Event).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


class Reply:
    __slots__ = ("_events", "chunk_ns", "done", "finish_reason", "text", "usage")

    def __init__(self) -> None:
        self.chunk_ns = array("q")  # the arrival of each event that held output
        self.text = bytearray()
        self.finish_reason: str | None = None
        self.usage: dict[str, Any] = {}
        self.done = False  # it said [DONE]
        self._events = EventParser()

    @property
    def complete(self) -> bool:
        return self.done or self.finish_reason is not None

    def feed(self, chunk: bytes, at_ns: int) -> bool:
        """Takes bytes of the body. True if other bytes followed output in them: it may then be older than `at_ns`."""
        had_output = followed = False
        for data in self._events.feed(chunk):
            followed = had_output
            if output := self._take(data):
                had_output = True
                self.chunk_ns.append(at_ns)
                self.text += output.encode("utf-8", "surrogatepass")
        return followed or (had_output and not self._events.at_rest)

    def feed_plain(self, chunks: list[bytes], at_ns: list[int]) -> list[int] | None:
        """Does what `feed` would for each chunk, much faster, if all their events hold output and nothing else.

        Gives the indexes of the chunks for which `feed` would return True; or None, having done nothing.
        """
        events = self._events.plain_events(chunks)
        try:
            choices = [_decode_plain(data).choices[0] for data in events]
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        outputs = [choice.output() for choice in choices if not choice.finish_reason]
        if not (events and len(outputs) == len(events) and all(outputs)):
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
            self.feed(b"\n\n", at_ns)  # some servers leave out the last blank line
        except _NotAnEvent:
            if not self.complete:
                raise
        if self.complete:
            return
        if stray := self._events.stray:
            raise StreamError("the reply is not an event stream", stray)
        raise StreamError(f"the stream ended after {len(self.chunk_ns)} events of output, with no finish reason")

    def whole_text(self) -> str:
        try:
            return self.text.decode()
        except UnicodeDecodeError:  # surrogates: a pair that two events split is joined, a lone one replaced
            halves = self.text.decode("utf-8", "surrogatepass").encode("utf-16", "surrogatepass")
            return halves.decode("utf-16", "replace")

    def token_counts(self) -> tuple[int | None, int | None, int | None]:
        """Input, output and cached tokens by the server's count."""
        details = self.usage.get("prompt_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        return _count(self.usage.get("prompt_tokens")), _count(self.usage.get("completion_tokens")), _count(cached)

    def _take(self, data: bytes) -> str:
        """Notes what one event says, and returns its output."""
        if data[:1] != b"{":
            data = data.strip()
            if data == b"[DONE]":
                self.done = True
            if data in (b"[DONE]", b""):
                return ""
        try:
            event = _decode(data)
        except (ValueError, RecursionError, msgspec.DecodeError):
            event = _decode_leniently(data)
        if event.error:
            raise StreamError("error event", data)
        if (usage := event.usage) and (usage.get("prompt_tokens") or usage.get("completion_tokens")):
            self.usage = usage  # all zeros is a placeholder, not a count
        if not event.choices:
            if event.choices is None and (event.message or event.detail):
                raise StreamError("error event", data)
            return ""
        choice = event.choices[0]
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            if choice.finish_reason in ("error", "abort"):  # vLLM and SGLang abort a request that they drop
                raise StreamError(f"the finish reason is {choice.finish_reason!r}")
        return choice.output()


class _NotAnEvent(StreamError):
    pass


def _decode_leniently(data: bytes) -> _Event:
    """For what msgspec refuses but servers send: broken UTF-8, half a surrogate pair, -Infinity in logprobs."""
    try:
        return msgspec.convert(json.loads(data.decode(errors="replace")), _Event)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise _NotAnEvent("an event is not a chunk of a completion", data) from None


def _strings(value: Any, under: tuple[str, ...]) -> list[str]:
    """The strings in nested lists and objects, through the keys named."""
    found, stack = [], [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, list):
            stack += reversed(item)
        elif isinstance(item, dict):
            stack += (item.get(key) for key in reversed(under))
    return found


def _count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value <= _MOST_TOKENS else None


def message_in(body: bytes) -> str:
    """The message of an error's body, out of whichever JSON shape holds it; else the body itself."""
    value: Any = body.decode(errors="replace").strip()
    while True:
        if isinstance(value, dict) and (inner := value.get("error") or value.get("message") or value.get("detail")):
            value = value["message"] if isinstance(inner, str) and value.get("message") else inner
        elif isinstance(value, str):
            try:
                parsed = json.loads(value) if value.startswith("{") else None
            except (ValueError, RecursionError):
                parsed = None
            if parsed is None:
                return value.encode(errors="replace").decode()
            value = parsed
        else:
            return json.dumps(value)
