"""A shard's bookkeeping: turns calls into journal frames, and into news for those who watch."""

from collections import deque
from time import monotonic_ns, thread_time_ns

from replay.run.shard.call import Call, timing_of
from replay.run.shard.messages import Plan, Timing, Update
from replay.trace.journal import Kind, Record, frame


class Ledger:
    def __init__(self, plan: Plan) -> None:
        self.changed: deque[Call] = deque()  # calls that have started or ended since they were last written down
        self.spun_ns = 0  # CPU time spent only on being awake for a send, which a busier shard would use for work
        self._scrub, self._save_text = plan.route.target.scrub, plan.save_text
        self._frames: list[bytes] = []
        self._timings: list[Timing] = []
        self._tokens = 0
        self._busiest = 0.0
        self._second = (monotonic_ns(), thread_time_ns())

    def write_some(self, origin_ns: int) -> bool:
        """True while calls are left. A backlog is worked off in longer steps."""
        for _ in range(min(len(self.changed), 4 + len(self.changed) // 64)):
            call = self.changed.popleft()
            if call.recorded:
                continue
            record = call.record(origin_ns, self._scrub, self._save_text)
            self._frames.append(frame(Kind.RECORD, record, call.position))
            if call.status:
                call.recorded = True
                self._tokens += record.server_output_tokens or len(call.reply.chunk_ns)
                if call.status != "interrupted":
                    self._timings.append(timing_of(record))
        return bool(self.changed)

    def write_unsent(self, call: Call, why: str) -> None:
        self._frames.append(frame(Kind.RECORD, Record("unsent", why), call.position))

    def update(self, streaming_tokens: int) -> Update:
        """The news since the last update."""
        now_ns, cpu_ns = monotonic_ns(), thread_time_ns() - self.spun_ns
        share = max(0, cpu_ns - self._second[1]) / max(1, now_ns - self._second[0])
        if now_ns - self._second[0] >= 1_000_000_000:
            self._busiest, self._second = max(self._busiest, share), (now_ns, cpu_ns)
        frames, timings = b"".join(self._frames), self._timings
        self._frames, self._timings = [], []
        return Update(frames, timings, tokens=self._tokens + streaming_tokens, busy=self._busiest or share)
