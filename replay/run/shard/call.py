"""One request, from its encoded body to its record. A transport tells it what happens on the wire."""

from collections.abc import Callable

import msgspec
import xxhash

from replay.run.shard.messages import Plan, Row, Timing
from replay.run.shard.schedule import Job
from replay.trace.journal import Record
from replay.wire.body import PATHS, build_body, endpoint_of
from replay.wire.reply import Reply, message_in
from replay.wire.sse import StreamError

_ERROR_BODY_BYTES = 1 << 16
_MESSAGE_CHARACTERS = 1000
_encode = msgspec.json.Encoder().encode


class Call(Job):
    """`scheduled_ns` and `released_ns` count from the start of the run; the other times are the monotonic clock's."""

    __slots__ = (
        "_error_body",
        "body",
        "cause",
        "end_ns",
        "header_id",
        "http_status",
        "recorded",
        "reply",
        "request_id",
        "route",
        "said",
        "sent_ns",
        "stamp_error_ns",
        "started_ns",
        "status",
    )

    def __init__(self, row: Row, plan: Plan) -> None:
        super().__init__(row.position, row.arrival_ns, row.think_ns, row.after, row.last)
        self.request_id = row.request_id
        self.header_id = f"{plan.id_prefix}{row.request_id}"
        self.route = PATHS[endpoint_of(row.request, plan.body)]
        self.body = _encode(build_body(row.request, plan.body))
        self.reply = Reply()
        self.started_ns = self.sent_ns = self.end_ns = self.stamp_error_ns = self.http_status = 0
        self.status: str | None = None  # set once, when it ends
        self.cause = ""
        self.said = b""  # the server's own words about a failure
        self.recorded = False
        self._error_body = b""

    @property
    def heard_ns(self) -> int:
        """When its last token came, or else when it began."""
        return self.reply.chunk_ns[-1] if self.reply.chunk_ns else self.started_ns

    def receive(self, chunk: bytes, at_ns: int) -> bool:
        """Takes bytes of the response's body, and may end the call. Returns as `Reply.feed` does."""
        if self.http_status == 200:
            try:
                return self.reply.feed(chunk, at_ns)
            except StreamError as error:
                self.fail("stream_error", str(error), at_ns, error.said)
        else:
            self._error_body += chunk
            if len(self._error_body) > _ERROR_BODY_BYTES:
                self.finish(at_ns)
        return False

    def doubt(self, error_ns: int) -> None:
        """A stamp just given may be late by this much."""
        self.stamp_error_ns = max(self.stamp_error_ns, error_ns)

    def finish(self, at_ns: int, cut: str | None = None) -> None:
        """The response is over: whole, or `cut` short for the reason given."""
        if self.status:
            return
        if self.http_status != 200:
            return self.fail("http_error", f"HTTP {self.http_status}{self.cause}", at_ns, self._error_body)
        try:
            self.reply.close(at_ns)
        except StreamError as error:
            return self.fail("stream_error", f"{error} ({cut})" if cut else str(error), at_ns, error.said)
        self.status, self.end_ns = "ok", at_ns

    def answered(self, http_status: int, location: str | None) -> None:
        self.http_status = http_status
        if location and http_status != 200:
            self.cause = f", a redirect to {location}"

    def lose(self, at_ns: int, cause: str, reused: bool) -> None:
        """The connection ended before the response did."""
        if self.http_status:
            self.finish(at_ns, cause)
        elif reused:
            self.fail("connect_error", f"a kept-alive connection ended with no answer ({cause})", at_ns)
        else:
            self.fail("stream_error", f"the server gave no HTTP answer ({cause})", at_ns)

    def fail(self, status: str, cause: str, at_ns: int, said: bytes = b"") -> None:
        if not self.status:
            self.status, self.cause, self.end_ns, self.said = status, cause, at_ns, said

    def error(self, scrub: Callable[[str], str]) -> str:
        said = message_in(self.said)
        return scrub(f"{self.cause}: {said}" if said else self.cause)[:_MESSAGE_CHARACTERS]

    def record(self, origin_ns: int, scrub: Callable[[str], str], save_text: bool) -> Record:
        """The outcome; while it is in flight, what is to stand if nothing more is ever heard."""
        record = Record(
            self.status or "interrupted",
            scheduled_ns=self.scheduled_ns,
            released_ns=self.released_ns,
            started_ns=self.started_ns - origin_ns,
            sent_ns=self.sent_ns - origin_ns if self.sent_ns else None,
        )
        if not self.status:
            record.error = "in flight when the client died"
            return record
        reply = self.reply
        record.chunk_ns = chunks = [at_ns - origin_ns for at_ns in reply.chunk_ns]
        if chunks:
            record.first_token_ns, record.last_token_ns = chunks[0], chunks[-1]
        record.stamp_error_ns, record.end_ns = self.stamp_error_ns, self.end_ns - origin_ns
        record.http_status = self.http_status or None
        if reply.finish_reason:
            record.finish_reason = scrub(reply.finish_reason.encode(errors="replace").decode())
        record.server_input_tokens, record.server_output_tokens, record.cached_tokens = reply.token_counts()
        if self.status != "ok":
            record.error = self.error(scrub)
        if self.status == "ok" or chunks:
            text = reply.whole_text()
            record.output_hash = xxhash.xxh3_128_hexdigest(text.encode())
            record.output_text = scrub(text) if save_text else None
        return record


def timing_of(record: Record) -> Timing:
    assert record.started_ns is not None and record.released_ns is not None and record.scheduled_ns is not None
    timing = Timing(record.error, record.started_ns - record.released_ns)
    if record.sent_ns is not None:
        timing.wait_ns = record.sent_ns - record.scheduled_ns
        if chunks := record.chunk_ns:
            timing.ttft_ns, timing.e2e_ns = chunks[0] - record.sent_ns, chunks[-1] - record.sent_ns
            tokens = record.server_output_tokens or len(chunks)
            if tokens > 1 and chunks[-1] > chunks[0]:
                timing.tpot_ns = (chunks[-1] - chunks[0]) // (tokens - 1)
    return timing
