"""One request, from its bytes to its record. A transport tells it what happens on the wire."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Final

from xxhash import xxh3_128_hexdigest

from replay.net import Exchange
from replay.run.shard.history import LiveTurn
from replay.run.shard.messages import PlannedRow
from replay.run.shard.prompt import Prompt
from replay.run.shard.schedule import Job
from replay.secrets import without_echo
from replay.trace.outcome import Record, Status
from replay.wire import NO_CONSTRAINTS, Constraints, Reply, StreamError, Structured, message_in, text_fault, tokens_in

_ERROR_BODY_BYTES: Final = 1 << 16  # holds any real error, and ends an endless one
_MESSAGE_CHARACTERS: Final = 1000  # of an error, as it is stored in every failed row
_NAME_CHARACTERS: Final = 200  # of a replica's name, likewise
_OK: Final = Status.OK


class HttpCall(Job, Exchange):
    """`scheduled_ns` and `released_ns` count from the start of the run; other times are monotonic."""

    reply: Reply  # set with `request`

    def __init__(self, row: PlannedRow, rank: int = 0) -> None:
        super().__init__(row)
        self.rank = rank  # among the rows that its shard has read
        self.prompt: Prompt | None = None  # in a compact trace
        self.live: LiveTurn | None = None  # with live history
        self.origin = 0
        self.request = b""
        self.end_mark = b""
        self.constraints: Constraints = NO_CONSTRAINTS
        self.replica_header: str | None = None
        self.replica: str | None = None  # that header's value
        self.began_ns = 0  # when it was given to the transport
        self.connect_ns = 0
        self.sent_ns = 0
        self.end_ns = 0
        self.stamp_error_ns = 0
        self.http_status = 0
        self.status: Status | None = None  # set once, with `end_ns`
        self.hangs_up = False
        self.recorded = False  # the journal knows how it ended
        self.cause = ""
        self.said = b""  # the server's own words about a failure

    @property
    def streaming(self) -> bool:
        return bool(self.reply.chunk_ns)

    @property
    def heard_ns(self) -> int:
        """When its last token came, or else when it began."""
        return self.reply.chunk_ns[-1] if self.reply.chunk_ns else self.sent_ns or self.began_ns

    def answered(self, http_status: int, header: Callable[[str], str | None]) -> None:
        self.http_status = http_status
        if self.replica_header:
            self.replica = header(self.replica_header)
        if http_status != 200 and (location := header("Location")):
            self.cause = f", a redirect to {location}"

    def receive(self, body: bytes, at_ns: int, earliest_ns: int, exact: bool) -> None:
        if self.http_status != 200:
            self.said += body
            if len(self.said) > _ERROR_BODY_BYTES:
                self.finish(at_ns)
            return
        try:
            followed = self.reply.feed(body, at_ns)
        except StreamError as error:
            return self.fail(Status.STREAM_ERROR, str(error), at_ns, error.said)
        if followed or (not exact and (self.heard_ns == at_ns or not self.reply.streamed)):
            self._doubt(at_ns, earliest_ns)
        if self.reply.done:
            self.finish(at_ns)

    def receive_all(self, bodies: list[bytes], at_ns: list[int], earliest_ns: Sequence[int]) -> bool:
        followed = self.reply.feed_plain(bodies, at_ns)
        for index in followed or ():
            self._doubt(at_ns[index], earliest_ns[index])
        return followed is not None

    def finish(self, at_ns: int, cut: str | None = None) -> None:
        """The response is over: whole, or `cut` short for the reason given."""
        if self.status:
            return
        if self.http_status != 200:
            return self.fail(Status.HTTP_ERROR, f"HTTP {self.http_status}{self.cause}", at_ns, self.said)
        try:
            self.reply.close(at_ns, cut is not None)
        except StreamError as error:
            return self.fail(Status.STREAM_ERROR, f"{error} ({cut})" if cut else str(error), at_ns, error.said)
        self.status, self.end_ns = _OK, at_ns

    def lose(self, at_ns: int, cause: str, reused: bool) -> None:
        if self.http_status:
            self.finish(at_ns, cause)
        elif reused:
            self.fail(Status.CONNECT_ERROR, f"a kept-alive connection ended with no answer ({cause})", at_ns)
        else:
            self.fail(Status.STREAM_ERROR, f"the server gave no HTTP answer ({cause})", at_ns)

    def unreachable(self, at_ns: int, cause: str, ours: bool) -> None:
        self.fail(Status.CLIENT_ERROR if ours else Status.CONNECT_ERROR, cause, at_ns)

    def fail(self, status: Status, cause: str, at_ns: int, said: bytes = b"") -> None:
        if not self.status:
            self.status, self.cause, self.end_ns, self.said = status, cause, at_ns, said

    def error(self, scrub: Callable[[str], str]) -> str:
        """What went wrong, with no key and none of the prompt, since it goes on to reports that others read."""
        cause, said = scrub(self.cause), scrub(message_in(self.said))[:_MESSAGE_CHARACTERS]
        if not said:
            return cause[:_MESSAGE_CHARACTERS]
        request = self.prompt.whole() if self.prompt else self.row.request
        texts = [text for message in request.messages for text in (message.content, message.extra) if text]
        if request.extra and '"tools"' in request.extra:
            texts.append(request.extra)
        return f"{cause}: {without_echo(said, texts)}"[:_MESSAGE_CHARACTERS]

    def record(self, start_ns: int, scrub: Callable[[str], str], save_text: bool, url: str | None) -> Record:
        """The outcome; while it is in flight, what is to stand if nothing more is ever heard."""
        status = self.status
        if status is None or not self.is_over():
            sent_ns = self.sent_ns - start_ns if self.sent_ns else None
            times = self.scheduled_ns, self.released_ns, self._started_ns() - start_ns, sent_ns
            return Record(Status.INTERRUPTED, "in flight when the client died", *times, url=url)
        reply, usage, ok = self.reply, self.reply.usage, status is _OK
        offers_tools, has_grammar = self.constraints
        chunks = [at_ns - start_ns for at_ns in reply.chunk_ns]
        last_ns, text = reply.last_ns, reply.whole_text() if ok or chunks else None
        record = Record(  # by position: so many keywords take as long as all the rest
            status,
            None if ok else self.error(scrub),
            self.scheduled_ns,
            self.released_ns,
            self._started_ns() - start_ns,
            self.sent_ns - start_ns if self.sent_ns else None,
            chunks[0] if chunks else None,
            last_ns - start_ns if last_ns else None,
            chunks,
            self.stamp_error_ns,
            self.end_ns - start_ns,
            self.http_status or None,
            reply.finish_reason and _storable(reply.finish_reason, scrub),
            usage.input_tokens,
            usage.output_tokens,
            usage.cached_tokens,
            None if text is None else xxh3_128_hexdigest(text.encode()),
            scrub(text) if save_text and text is not None else None,
            usage.reasoning_tokens,
            reply.first_answer_ns - start_ns if reply.first_answer_ns else None,
            reply.first_chunk_tokens if len(chunks) != usage.output_tokens else None,
            url,
            offers_tools,
            has_grammar,
        )
        if reply.self_report or reply.first_call_ns or self.replica:
            self._add_rarer_columns(record, start_ns, scrub)
        if ok and text is not None and reply.generates:
            self._check_reply(record, text)
        return record

    def is_over(self) -> bool:
        """Whether its request is, and not only this try at it."""
        return self.status is not None

    def _started_ns(self) -> int:
        """All of its delay but what the server made it wait for a connection is the client's own, and so is lag."""
        return self.sent_ns - self.connect_ns if self.sent_ns else self.began_ns

    def _check_reply(self, record: Record, text: str) -> None:
        reply = self.reply
        tokens = reply.usage.output_tokens or len(reply.chunk_ns)
        cut_short = reply.finish_reason == "length" or tokens >= self.row.request.output_tokens
        answered = reply.answering or (not reply.streamed and len(reply.text) > reply.reasoning_bytes)
        if self.constraints is not NO_CONSTRAINTS and ((calls := reply.tool_calls()) or self.constraints.grammar):
            record.structured = Structured("" if calls else reply.answer(), calls, cut_short)
            if calls and not text:  # a call with no arguments
                return
        record.output_fault = text_fault(text, answered, tokens, cut_short)
        if reply.logprobs and record.output_text == text:  # else it was not to be saved, or held a key
            record.output_logprobs = tokens_in(reply.logprobs)

    def _add_rarer_columns(self, record: Record, start_ns: int, scrub: Callable[[str], str]) -> None:
        replica = self.replica
        if said := self.reply.self_report:
            record.server_queue_ns, record.server_prefill_ns = said.queue_ns, said.prefill_ns
            record.server_decode_ns = said.decode_ns
            replica = replica or said.worker
        if replica:
            record.replica = _storable(replica, scrub)[:_NAME_CHARACTERS]
        if self.reply.first_call_ns:
            record.first_call_ns = self.reply.first_call_ns - start_ns

    def _doubt(self, at_ns: int, earliest_ns: int) -> None:
        """Output that was stamped `at_ns` may have come as early as the other time."""
        error_ns = at_ns - (earliest_ns if earliest_ns > self.sent_ns else self.sent_ns)
        if error_ns > self.stamp_error_ns:
            self.stamp_error_ns = error_ns


@lru_cache(256)
def _storable(name: str, scrub: Callable[[str], str]) -> str:
    return scrub(name.encode(errors="replace").decode())
