"""A call whose user may hang up, or try again. A run that asks for neither has only plain calls, and pays nothing.

A user leaves in one of two ways, and either ends the attempt as `cancelled`:

    planned     as its row says, on any server: after so many events; or, for none, after a time or at the first token
    patience    when the first token is that late

Each try at a request is an attempt of its own, and the last one writes the row. That keeps the time at which the
request was first due, so all the earlier attempts and the pauses between them count as its wait. Say that a request is
due and sent at 1.0 s, gets a 429, is sent again at 1.4 s and has its first token at 1.5 s. Its wait is 400 ms and its
TTFT 100 ms, and an SLO, which counts from when it was due, sees 500 ms.
"""

import time
from collections.abc import Callable

from replay.run.shard.call import HttpCall
from replay.run.shard.messages import Habits, PlannedRow
from replay.run.shard.retries import Advice, backoff_s
from replay.trace.outcome import CancelReason, Record, Status
from replay.wire import Reply

_SOUND = (None, Status.OK)


class Attempt(HttpCall):
    new_reply: Callable[[], Reply]  # set with `request`

    def __init__(self, row: PlannedRow, rank: int, habits: Habits) -> None:
        super().__init__(row, rank)
        self.habits = habits
        self.kept_request = b""  # for the next attempt; a transport lets go of `request`
        self.first_sent_ns = 0  # of the first attempt, in the later ones
        self.retry_causes: tuple[str, ...] = ()  # how each earlier attempt ended
        self.advice = Advice()
        self.cancel_reason: CancelReason | None = None
        self.is_last = False  # the shard has decided not to try again

    def equip(self, new_reply: Callable[[], Reply]) -> None:
        """Once its request is built."""
        self.new_reply = new_reply
        if self.habits.retry:
            self.kept_request = self.request
            self._count_in_head()

    @property
    def streaming(self) -> bool:
        """One that counts events to leave after must see each as it comes."""
        return bool(self.reply.chunk_ns) and not self.row.leave

    def answered(self, http_status: int, header: Callable[[str], str | None]) -> None:
        super().answered(http_status, header)
        if http_status != 200 and self.habits.retry:
            self.advice = Advice.of(http_status, header, time.time())

    def receive(self, body: bytes, at_ns: int, earliest_ns: int, exact: bool) -> None:
        super().receive(body, at_ns, earliest_ns, exact)
        self._leave_if_due(at_ns)

    def finish(self, at_ns: int, cut: str | None = None) -> None:
        super().finish(at_ns, cut)
        self._leave_if_due(at_ns)

    def next_leave(self, now_ns: int) -> tuple[int, CancelReason] | None:
        """When and why its user will leave, unless a token comes first."""
        if self.status or self.reply.chunk_ns:
            return None
        leaves = []
        if self.habits.patience_ns:
            leaves.append((self.began_ns + self.habits.patience_ns, CancelReason.PATIENCE))
        if self.row.leave and self._wants_no_token:  # the server must have got it, or this would test nothing
            leaves.append(((self.sent_ns or now_ns) + max(self.row.leave.after_ns, 1), CancelReason.PLANNED))
        return min(leaves, default=None)

    def leave(self, reason: CancelReason, at_ns: int) -> None:
        self.status, self.end_ns, self.cancel_reason, self.hangs_up = Status.CANCELLED, at_ns, reason, True

    def backoff_ns(self) -> int | None:
        """Of one that did not succeed: how long its client waits before it tries again, if it does."""
        if not (self.habits.retry and self._is_worth_a_retry):
            return None
        wait_s = backoff_s(self.habits.retry, self.advice, len(self.retry_causes), seed=self.row.position)
        return None if wait_s is None else round(min(wait_s, 1e9) * 1e9)

    def again(self, released_ns: int) -> "Attempt":
        """The next attempt, which is due then."""
        cause = self.http_status if self.status is Status.HTTP_ERROR else self.cancel_reason or self.status
        attempt = Attempt(self.row, self.rank, self.habits)
        attempt.scheduled_ns, attempt.released_ns = self.scheduled_ns, released_ns
        attempt.prompt, attempt.live, attempt.constraints = self.prompt, self.live, self.constraints
        attempt.origin, attempt.end_mark, attempt.replica_header = self.origin, self.end_mark, self.replica_header
        attempt.kept_request, attempt.new_reply, attempt.reply = self.kept_request, self.new_reply, self.new_reply()
        attempt.first_sent_ns = self.first_sent_ns or self.sent_ns or self.began_ns
        attempt.retry_causes = (*self.retry_causes, str(cause))
        attempt._count_in_head()
        return attempt

    def interrupt(self, cause: str, at_ns: int) -> None:
        """The run ends while its client waits to try again."""
        self.status, self.cause, self.said, self.end_ns = Status.INTERRUPTED, cause, b"", at_ns
        self.cancel_reason, self.is_last = None, True

    def is_over(self) -> bool:
        return self.status is Status.OK or self.is_last

    def record(self, start_ns: int, scrub: Callable[[str], str], save_text: bool, url: str | None) -> Record:
        record = super().record(start_ns, scrub, save_text, url)
        if self.cancel_reason and self.is_over():
            record.error, record.cancel_reason = None, self.cancel_reason
        if self.retry_causes:
            record.attempts, record.retry_causes = len(self.retry_causes) + 1, list(self.retry_causes)
            record.first_sent_ns = self.first_sent_ns - start_ns
        return record

    @property
    def _wants_no_token(self) -> bool:
        return bool(self.row.leave and not (self.row.leave.tokens and self.reply.streamed))

    @property
    def _is_worth_a_retry(self) -> bool:
        """An SDK hands a stream to its caller as soon as that begins, and cannot take it back. Patience that runs out
        is taken as the SDK's own timeout."""
        if self.cancel_reason:
            return self.cancel_reason is CancelReason.PATIENCE
        if self.status in (Status.STREAM_ERROR, Status.TIMEOUT):
            return not self.http_status or (not self.reply.streamed and not self.said)
        return self.status in (Status.HTTP_ERROR, Status.CONNECT_ERROR)

    def _leave_if_due(self, at_ns: int) -> None:
        """Output has come, or the reply is over. One that was to be left is so even if it ended early, so that the same
        requests are cancelled on any server."""
        events, leave, patience_ns = self.reply.chunk_ns, self.row.leave, self.habits.patience_ns
        if self.status not in _SOUND or not (events or self.status):
            return
        if patience_ns and (events[0] if events else at_ns) > self.began_ns + patience_ns:
            self.reply = self.new_reply()  # nobody was there to read it
            self.leave(CancelReason.PATIENCE, at_ns)
        elif self._wants_no_token:
            self.reply = self.new_reply()
            self.leave(CancelReason.PLANNED, at_ns)
        elif leave and (self.status or len(events) >= leave.tokens):
            self.leave(CancelReason.PLANNED, at_ns)

    def _count_in_head(self) -> None:
        """As the SDKs do, so that a gateway or a recorder can tell a retry."""
        count = b"\r\nX-Stainless-Retry-Count: %d\r\n" % len(self.retry_causes)
        self.request = self.kept_request.replace(b"\r\n", count, 1)
