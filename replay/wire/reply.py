"""What a reply said and when, whatever its API. Times come from the caller."""

import json
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, ClassVar, Final

from replay.wire.events import UNREADABLE, NotAnEvent, SelfReport, Usage
from replay.wire.failure import StreamError
from replay.wire.schemas import ToolCall
from replay.wire.sse import EventParser, plain_events

# The ways in which a model ends a reply, in chat's words and in those that servers put in their place.
_ENDINGS: Final = {
    *("stop", "length", "tool_calls", "function_call", "content_filter"),
    *("eos", "eos_token", "stop_sequence", "end_turn", "complete", "max_tokens", "model_length", "tool_use"),
}
_GIVEN_UP: Final = {"error", "abort"}  # vLLM and SGLang abort a request that they drop
_STRAY_TOKENS: Final = 3  # an end token, and a character over several tokens at the very start


_NO_USAGE: Final = Usage()


@dataclass(frozen=True)
class Decoder:
    """How one API's replies are read.

    `take` notes on the reply what one event says, and returns its output: "" for what may be a token with no text,
    None for any other event. `whole` does the same for the body of a reply that is not streamed. `outputs` is the
    quick way: it notes nothing, so for an event with anything to note it gives "" or raises one of UNREADABLE. The
    first answer is such an event, and so are logprobs and the parts of a tool call.
    """

    take: Callable[["Reply", bytes], str | None]
    outputs: Callable[["Reply", list[bytes]], list[str]]
    whole: Callable[["Reply", bytes], str | None]
    gives_reason: bool = False  # a reply of this API that ends well always says why it ended


@dataclass
class _CallSoFar:
    id: Any
    name: str
    arguments: bytearray


class Reply:
    """A streamed reply."""

    streamed: ClassVar[bool] = True
    generates: ClassVar[bool] = True

    def __init__(self, decoder: Decoder, asked_tokens: int = 0, counts_cached: bool = True) -> None:
        self._decoder, self._asked_tokens = decoder, asked_tokens
        self.counts_cached = counts_cached  # else a 0 for its cached tokens is no count
        self.chunk_ns = array("q")  # of each event that held output
        self.text = bytearray()
        self.reasoning_bytes = 0  # of `text`, before the answer
        self.usage = _NO_USAGE
        self.finish_reason: str | None = None  # in chat's words
        self.done = False  # it said that nothing more will come
        self.answering = False  # it has given output that is not reasoning
        self.first_answer_ns = 0
        self.calling = False  # it has given a part of a tool call
        self.first_call_ns = 0
        self.self_report: SelfReport | None = None
        self.logprobs: list[Any] | None = None  # of each event that had any, as they came
        self.kept: Any = None  # the decoder's own, from one event to the next
        self._calls: list[_CallSoFar] | None = None
        self._open_calls: dict[int, _CallSoFar] | None = None  # the latest at each index
        self._first_bytes = 0
        self._early_blanks = 0  # events with no text before the first that had some
        self._finish_ns = 0  # of an event that held the finish reason and no text
        self._blank_ns: list[int] | None = None  # of the other events with no text, after the first that had some
        self._parser: EventParser | None = None  # made for the first chunk that is not plain

    @property
    def complete(self) -> bool:
        return self.done or self.finish_reason is not None

    @property
    def last_ns(self) -> int:
        """When the last output came; 0 if none did."""
        return self.chunk_ns[-1] if self.chunk_ns else 0

    @property
    def first_chunk_tokens(self) -> int | None:
        """Where there were more tokens than events, how many had come by the first. As a rule, its part of the text."""
        tokens = self.usage.output_tokens or 0
        if not 0 < len(self.chunk_ns) < tokens:
            return None
        if early := self._early_tokens(tokens - len(self.chunk_ns)):
            return early + 1
        return max(round(tokens * self._first_bytes / len(self.text)), 1)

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
            if not data.startswith(b"{") and (data := data.strip()) in (b"[DONE]", b""):
                self.done |= data != b""
            elif output := take(self, data):
                had_output = True
                self.chunk_ns.append(at_ns)
                self.text += output.encode("utf-8", "surrogatepass")
                if not self.first_answer_ns:
                    if self._first_bytes:
                        self.reasoning_bytes = len(self.text) - byte_length(output)
                    self._first_bytes = self._first_bytes or len(self.text)
                    self.first_answer_ns = at_ns if self.answering else 0
                if self.calling and not self.first_call_ns:
                    self.first_call_ns = at_ns
            elif output is not None and self.chunk_ns:
                had_output |= self._note_blank(at_ns)
            elif output is not None:
                self._early_blanks += 1
        return followed or (had_output and parser is not None and not parser.at_rest)

    def feed_plain(self, chunks: list[bytes], at_ns: list[int]) -> list[int] | None:
        """Does what `feed` would for each chunk, much faster, if all their events hold output and nothing else.

        Gives the indexes of the chunks for which `feed` would return True; or None, having done nothing.
        """
        under_way = self.chunk_ns and (self._parser is None or self._parser.at_rest)
        whole = under_way and all(map(bytes.endswith, chunks, repeat(b"\n\n")))
        if not (whole and (events := plain_events(b"".join(chunks)))):
            return None
        try:
            outputs = self._decoder.outputs(self, events)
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

    def close(self, at_ns: int, cut: bool = False) -> None:
        """The body has ended, or its connection was `cut`. Raises StreamError unless the reply was a success."""
        try:
            if self._parser:
                self.feed(b"\n\n", at_ns)  # some servers leave out the last blank line
        except NotAnEvent:
            if not self.complete:
                raise
        if self._blank_ns:
            self._stamp_blanks(self._blank_ns)
        if self.finish_reason in _ENDINGS:
            return
        if self.complete:
            return self._check_ending()
        if self._parser and self._parser.stray:
            raise StreamError("the reply is not an event stream", self._parser.stray)
        raise StreamError(f"the stream ended after {len(self.chunk_ns)} events of output, with no finish reason")

    def answer(self) -> str:
        """Its output without its reasoning, which an application does not send back."""
        return self.whole_text(self.reasoning_bytes) if self.answering or not self.streamed else ""

    def whole_text(self, start: int = 0) -> str:
        return _decoded(self.text[start:] if start else self.text)

    def note_call(self, index: Any, call_id: Any, name: Any, arguments: Any) -> None:
        """Takes a tool call or a part of one. Some servers give every call one index, and only its id is new."""
        if self._calls is None or self._open_calls is None:
            self._calls, self._open_calls = [], {}
        index, name = index if isinstance(index, int) else 0, name if isinstance(name, str) else ""
        call = self._open_calls.get(index)
        if call is None or (name and call_id and call_id != call.id):
            call = self._open_calls[index] = _CallSoFar(call_id, "", bytearray())
            self._calls.append(call)
        if name != call.name:  # some repeat it in each part
            call.name += name
        if arguments is not None:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call.arguments += text.encode("utf-8", "surrogatepass")

    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(x.name.encode(errors="replace").decode(), _decoded(x.arguments)) for x in self._calls or ()]

    def _note_blank(self, at_ns: int) -> bool:
        """True if the event may yet prove to be a token in mid-reply."""
        if self.finish_reason:
            self._finish_ns = self._finish_ns or at_ns
            return False
        self._blank_ns = self._blank_ns or []
        self._blank_ns.append(at_ns)
        return True

    def _stamp_blanks(self, blank_ns: list[int]) -> None:
        """An event with no text is a token (a special one, or part of a character) or a sign of life. The server's
        count tells which: they were tokens if they are just what it misses."""
        missing = (self.usage.output_tokens or 0) - len(self.chunk_ns) - len(blank_ns)
        missing -= self._early_tokens(missing)
        if 0 <= missing <= _STRAY_TOKENS:
            last_ns = [self._finish_ns] if missing and self._finish_ns else []
            self.chunk_ns = array("q", sorted([*self.chunk_ns, *blank_ns, *last_ns]))

    def _early_tokens(self, missing: int) -> int:
        """How many of the tokens that have no stamp came as events with no text before the first that had some."""
        fit = -1 <= missing - self._early_blanks <= _STRAY_TOKENS  # one may have held only the role
        are_tokens = fit and missing > _STRAY_TOKENS and not self.usage.reasoning_tokens
        return min(missing, self._early_blanks) if are_tokens else 0

    def _check_ending(self) -> None:
        """A reason that we do not know, or a lack of one, is believed only if the reply is as long as asked."""
        reason, tokens = self.finish_reason, self.usage.output_tokens or len(self.chunk_ns)
        is_short = tokens < self._asked_tokens
        if reason is None:
            if is_short and self._decoder.gives_reason:
                raise StreamError("the reply ended early with no stop reason, as one does that the server aborts")
        elif reason in _GIVEN_UP or (is_short and reason.lower() not in _ENDINGS):
            raise StreamError(f"the finish reason is {reason!r}")


def _decoded(text: bytearray) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:  # surrogates: a pair that two events split is joined, a lone one replaced
        return text.decode("utf-8", "surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def byte_length(text: str) -> int:
    """As a reply's `text` holds it."""
    return len(text.encode("utf-8", "surrogatepass"))
