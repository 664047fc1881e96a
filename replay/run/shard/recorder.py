"""A shard's bookkeeping: turns calls into journal frames, and into news for those who watch."""

from collections import deque
from time import monotonic_ns, thread_time_ns
from typing import Final

from replay.run.shard.call import HttpCall
from replay.run.shard.messages import Plan, TokenCounts, Update
from replay.trace.journal import Kind, frame
from replay.trace.outcome import Record, Status

_RECORD: Final = Kind.RECORD
_INTERRUPTED: Final = Status.INTERRUPTED


class Recorder:
    def __init__(self, plan: Plan) -> None:
        self.unwritten: deque[HttpCall] = deque()  # calls that have ended, or have been in flight for a while
        self.spun_ns = 0  # CPU time spent only on being awake for a send, which a busier shard would use for work
        self._scrub, self._save_text = plan.scrub, plan.save_text
        self._urls: list[str | None] = [None]  # only a fleet's rows name their server
        if len(plan.replicas) > 1:
            self._urls = [each.route.target.shown for each in plan.replicas]
        self._frames: list[bytes] = []
        self._news = Update()
        self._unmeasured = TokenCounts()
        self._busiest = 0.0
        self._second = (monotonic_ns(), thread_time_ns())

    def write_some(self, start_ns: int) -> bool:
        """True while calls are left. A backlog is worked off in longer steps."""
        news, calls = self._news, self.unwritten
        for _ in range(min(len(calls), 4 + len(calls) // 4)):
            call = calls.popleft()
            if call.recorded:
                continue
            record = call.record(start_ns, self._scrub, self._save_text, self._urls[call.origin])
            self._frames.append(frame(_RECORD, record, call.row.position))
            if record.status is not _INTERRUPTED and call.scheduled_ns >= 0:  # a primer's is before the start
                call.recorded = True
                news.finished += 1
                news.tokens += record.server_output_tokens or len(call.reply.chunk_ns)
                if record.error:
                    news.failed, news.last_error = news.failed + 1, record.error
        return bool(calls)

    def write_unsent(self, call: HttpCall, why: str) -> None:
        self._frames.append(frame(_RECORD, Record(Status.UNSENT, why, attempts=0), call.row.position))

    def count_unmeasured(self, call: HttpCall) -> None:
        usage = call.reply.usage
        output_tokens = usage.output_tokens or len(call.reply.chunk_ns)
        self._unmeasured.add(usage.input_tokens or 0, usage.cached_tokens or 0, output_tokens)

    def note(self, message: str) -> None:
        self._news.notes.append(message)

    def update(self) -> Update:
        """The news since the last update."""
        now_ns, cpu_ns = monotonic_ns(), thread_time_ns() - self.spun_ns
        share = max(0, cpu_ns - self._second[1]) / max(1, now_ns - self._second[0])
        if now_ns - self._second[0] >= 1_000_000_000:
            self._busiest, self._second = max(self._busiest, share), (now_ns, cpu_ns)
        news, self._news = self._news, Update()
        news.frames, news.busy, self._frames = b"".join(self._frames), self._busiest or share, []
        news.unmeasured = self._unmeasured
        return news
