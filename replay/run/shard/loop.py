"""Replays a set of conversations from an agreed start: the one loop behind every kind of load, in every process.

Each turn of the loop sends what is due, else reads what has arrived, else takes a step of an idle task. The loop runs
before the start too, which is how the first bodies and connections are made and the primers and the warm-up are sent.

The schedule has a clock of its own. It starts with the run's, and `--max-idle` moves it ahead.
"""

import contextlib
from itertools import takewhile
from time import monotonic_ns
from typing import Protocol

from replay.errors import as_flag, setting, spell
from replay.net import Transport, open_transport
from replay.run.shard.attempt import Attempt
from replay.run.shard.call import HttpCall
from replay.run.shard.idle import IdleTask, do_idle_tasks
from replay.run.shard.messages import Idleness, Plan, RowBatch, Slot, SlotChanges, Update
from replay.run.shard.outages import Outages
from replay.run.shard.read_ahead import ReadAhead
from replay.run.shard.recorder import Recorder
from replay.run.shard.refusals import Refusals
from replay.run.shard.schedule import NEVER, Schedule, SharedSchedule
from replay.run.shard.users import Users
from replay.run.shard.warming import WarmUp
from replay.trace.outcome import CancelReason, Status, Stop, StopReason

_MS = 1_000_000
_SENDS_IN_A_ROW = 128  # then a few replies are read
_CONNECT_NS = 3000 * _MS  # the start waits this long at most for the first requests' connections
_SYNC_NS = _MS // 10  # between two looks for a shared slot, each of which is a system call
_LAST_RETRY_NS = 10_000 * _MS  # after the duration: an SDK's own backoff fits in this, and a long Retry-After does not
_REPORT_NS, _IDLE_REPORT_NS = 20 * _MS, 2 * _MS  # an idle shard may hear at any moment that its schedule moves ahead


class Link(Protocol):
    """A shard's view of the coordinator."""

    wake_fd: int | None  # can be read when there may be news

    @property
    def skipped_ns(self) -> int:
        """How far the schedule is to be ahead of the clock."""

    def rows(self) -> RowBatch:
        """The next few rows, if any have come."""

    def start_ns(self) -> int | None:
        """Says that the shard is ready. Gives the start on this machine's monotonic clock, once all are."""

    def sync_slots(self, changes: SlotChanges) -> list[Slot]:
        """Of shared slots. Gives those that it has been granted."""

    def report(self, update: Update) -> Stop | None:
        """Hands over the news, and asks whether the run is to stop."""


def replay_shard(plan: Plan, link: Link) -> None:
    origins, wake_fd = [replica.route.origin for replica in plan.replicas], link.wake_fd if plan.shared else None
    with contextlib.closing(open_transport(plan.replicas[0].route.transport, origins, wake_fd)) as transport:
        _Shard(plan, link, transport).run()


class _Shard:
    __deletable__ = ("_reporting",)  # for mypyc

    def __init__(self, plan: Plan, link: Link, transport: Transport) -> None:
        self._plan, self._link, self._transport = plan, link, transport
        kind = SharedSchedule if plan.shared else Schedule
        self._schedule: Schedule[HttpCall] = kind(plan.slots, plan.closed_loop, plan.live_history)
        self._read_ahead = ReadAhead(plan, self._schedule, link.rows)
        self._recorder, self._priming, self._warm_up = Recorder(plan), self._read_ahead.priming, WarmUp(plan)
        self._refusals, self._outages = Refusals(plan.scrub, len(plan.replicas)), Outages(plan)
        self._users = Users(transport)
        self._reporting = IdleTask(self._report, _REPORT_NS, 100 * _MS)
        self._in_flight: dict[HttpCall, None] = {}
        self._start_ns = self._deadline_ns = NEVER
        self._zero_ns = NEVER  # of the schedule's clock
        self._idle_since_ns = self._grants = 0
        self._connecting_since_ns = self._told_s = self._looked_ns = self._streaming_tokens = 0
        self._prepared = False
        self._stop: Stop | None = None
        for _ in range(0 if plan.shared else plan.free_slots):
            self._schedule.grant(0)

    def run(self) -> None:
        try:
            self._replay()
        finally:
            self._abort_all()
            while self._write_down():
                pass
            self._report(done=True)
            del self._reporting  # it holds one of our methods, and that cycle would keep all connections

    def _replay(self) -> None:
        transport = self._transport
        shared = self._schedule if isinstance(self._schedule, SharedSchedule) else None
        tasks = [
            IdleTask(self._read_rows, 10 * _MS, 20 * _MS),
            IdleTask(self._read_ahead.build_some, 4 * _MS, 20 * _MS),
            IdleTask(self._tend_connections, 4 * _MS, 10 * _MS),
            IdleTask(self._write_down, 5 * _MS, 50 * _MS),
            IdleTask(self._look_over_streams, 50 * _MS, 100 * _MS),
            *([IdleTask(self._tend_users, _MS, 0)] if self._plan.habits else []),
            self._reporting,
            starting := IdleTask(self._try_to_start, _MS, 0),
        ]
        idle_ns = sync_ns = 0
        send_ns = NEVER
        while True:
            before_ns = monotonic_ns()
            spun = transport.poll(send_ns, idle_ns)
            now_ns = monotonic_ns()
            if spun:
                self._recorder.spun_ns += now_ns - before_ns
            if transport.ended:
                self._collect()
                send_ns = self._next_send_ns()
            if shared and (shared.freed or now_ns >= sync_ns):
                send_ns, sync_ns = self._sync_slots(shared), now_ns + _SYNC_NS
            if just_sent := now_ns >= send_ns:
                send_ns = self._send_due()
            if now_ns >= idle_ns:
                has_started = self._start_ns != NEVER
                if not self._under_way() and (self._stop or (has_started and not self._has_rows())):
                    return
                if has_started and tasks[-1] is starting:
                    tasks.pop()
                idle_ns = do_idle_tasks(tasks, self._next_send_ns, just_sent)
                send_ns = self._next_send_ns()

    def _under_way(self) -> int:
        """The requests that are in flight, or between two attempts."""
        return len(self._in_flight) + self._users.resting

    def _has_rows(self) -> bool:
        return self._schedule.held > 0 or not self._read_ahead.fed_all

    def _elapsed_ns(self) -> int:
        return max(0, monotonic_ns() - self._zero_ns)

    def _next_send_ns(self) -> int:
        return NEVER if self._stop else self._zero_ns + self._schedule.next_ns()

    def _send_due(self) -> int:
        """Returns when the next send is due."""
        now_ns = monotonic_ns()
        if now_ns >= self._deadline_ns:
            self._run_out_of_time()
        calls = [] if self._stop else self._schedule.pop_due(now_ns - self._zero_ns, _SENDS_IN_A_ROW)
        if calls:
            self._send(calls)
            self._read_ahead.reached = max(self._read_ahead.reached, calls[-1].rank)
            self._refusals.watch(calls)
            if skipped_ns := self._start_ns - self._zero_ns:
                for call in calls:
                    call.scheduled_ns -= skipped_ns
                    call.released_ns -= skipped_ns
        if len(calls) == _SENDS_IN_A_ROW:
            self._transport.read_some()
        return self._next_send_ns()

    def _send(self, calls: list[HttpCall]) -> None:
        encoder, now_ns = self._read_ahead.encoder, monotonic_ns()
        for call in calls:
            if not call.request:
                encoder.build(call)
            call.began_ns, size = now_ns, len(call.request)
            self._transport.send(call)
            encoder.held_bytes -= size
            self._in_flight[call] = None
        encoder.held -= len(calls)
        if self._plan.habits:
            self._users.follow(calls, now_ns)

    def _run_out_of_time(self) -> None:
        message = f"{setting('duration_s')} stopped the sending after {(self._deadline_ns - self._start_ns) / 1e9:g} s"
        self._stop = self._stop or Stop(StopReason.DURATION, message)

    def _sync_slots(self, schedule: SharedSchedule[HttpCall]) -> int:
        """Returns when the next send is due."""
        if not self._plan.closed_loop:
            schedule.upcoming(self._elapsed_ns())  # a next turn claims its slot at once
        changes, schedule.freed, schedule.wanted = SlotChanges(schedule.freed, schedule.wanted), [], []
        for slot in self._link.sync_slots(changes):
            schedule.grant(*slot)
            self._grants += 1
        return self._next_send_ns()

    def _collect(self) -> None:
        ended, ok, outages, is_priming = self._transport.ended, Status.OK, self._outages, self._start_ns == NEVER
        while ended:
            call: HttpCall = ended.popleft()
            del self._in_flight[call]
            if call.row.position < 0:
                self._end_warm_up(call)
            elif is_priming:
                self._end_primer(call)
            else:
                if call.status is not ok:
                    self._end_failure(call)
                else:
                    if call.live:
                        call.live.reply = call.reply.answer()
                    if outages.streaks:
                        outages.succeed(call)
                    self._schedule.end(call, call.end_ns - self._zero_ns)
                self._recorder.unwritten.append(call)
            if self._plan.reports_idleness and not self._in_flight:
                self._idle_since_ns, self._reporting.due_ns = max(0, call.end_ns - self._start_ns), 0

    def _end_failure(self, call: HttpCall) -> None:
        end_ns = call.end_ns - self._zero_ns
        if isinstance(call, Attempt):
            if (retry_ns := self._retry_ns(call)) is not None:
                return self._users.rest(call, retry_ns)
            call.is_last = True
            if call.cancel_reason:
                return self._end_cancelled(call, end_ns)
        if self._has_rows():
            self._stop = self._stop or self._refusals.verdict()
        if self._plan.pass_rows and not self._stop:
            rest_ns = self._outages.fail(call)
            end_ns += rest_ns if self._plan.closed_loop else 0
            self._stop = self._outages.verdict(call, self._in_flight)
        failure = f"an earlier turn of its conversation, request {call.row.request_id}, ended as {call.status}"
        self._schedule.end(call, end_ns, failure)

    def _retry_ns(self, attempt: Attempt) -> int | None:
        """When it is tried again, if it is. Like a reply, the retries of a request may outlast the duration."""
        backoff_ns = attempt.backoff_ns()
        if backoff_ns is None or (self._stop and self._stop.reason is not StopReason.DURATION):
            return None
        retry_ns = attempt.end_ns + backoff_ns
        return retry_ns if retry_ns <= max(self._deadline_ns, attempt.end_ns) + _LAST_RETRY_NS else None

    def _end_cancelled(self, attempt: Attempt, end_ns: int) -> None:
        """A user who stops a reply goes on with the conversation. One who has given up does not."""
        if attempt.cancel_reason is CancelReason.PATIENCE:
            why = f"its user gave up at an earlier turn, request {attempt.row.request_id}"
            return self._schedule.end(attempt, end_ns, why)
        if attempt.live:
            attempt.live.reply = attempt.reply.answer()
        self._schedule.end(attempt, end_ns)

    def _end_primer(self, call: HttpCall) -> None:
        self._recorder.count_unmeasured(call)
        self._priming.end(call)
        if complaint := self._priming.complaint():
            self._recorder.note(complaint)
        if not self._stop:
            self._send(self._warm_up.more() if self._priming.done else self._priming.more())

    def _end_warm_up(self, call: HttpCall) -> None:
        self._recorder.count_unmeasured(call)
        if self._warm_up.end(call):
            self._schedule.release(max(0, call.end_ns - self._zero_ns))
        if not self._stop:
            self._send(self._warm_up.more())
        if (complaint := self._warm_up.complaint()) and self._warm_up.all_failed:
            self._stop = self._stop or Stop(StopReason.REFUSED, complaint)
        elif complaint:
            self._recorder.note(complaint)

    def _abort(self, call: HttpCall, status: Status, cause: str, now_ns: int) -> None:
        """Ends a call from this side. One whose reply was already complete, or refused, keeps that outcome."""
        if call.http_status > 200 or (call.reply.complete and status is Status.TIMEOUT):
            call.finish(now_ns)
        call.fail(status, cause, now_ns)
        self._transport.abort(call)

    def _abort_all(self) -> None:
        self._stop = self._stop or (Stop(StopReason.INTERRUPTED, "the client failed") if self._under_way() else None)
        cause = spell(self._stop.message, as_flag) if self._stop else ""
        self._transport.catch_up()
        self._collect()
        for call in self._in_flight:
            self._abort(call, Status.INTERRUPTED, cause, monotonic_ns())
        self._collect()
        for _, attempt in self._users.rested(NEVER):
            attempt.interrupt(cause, monotonic_ns())
            self._recorder.unwritten.append(attempt)

    # The idle tasks. Each returns whether it has more to do.

    def _try_to_start(self) -> bool:
        """Waits for the first rows, their bodies and connections, the warm-up, and the other shards."""
        now_ns, transport = monotonic_ns(), self._transport
        if not self._prepared:
            if self._read_ahead.wants_rows(0) or self._read_ahead.build_some():
                return False
            self._connecting_since_ns = self._connecting_since_ns or now_ns
            waited_ns = now_ns - self._connecting_since_ns
            if waited_ns < _CONNECT_NS and (self._tend_connections() or transport.connecting()):
                if waited_ns // 10**9 > self._told_s:
                    self._told_s += 1
                    self._recorder.note(f"Connecting before the start: {transport.connecting():,} still on their way.")
                return False
            self._prepared = True
            self._send(self._priming.more() or self._warm_up.more())
        if self._priming.done and self._warm_up.ready and not self._stop and (start_ns := self._link.start_ns()):
            self._start_ns, self._deadline_ns = start_ns, start_ns + (self._plan.duration_ns or NEVER)
            self._zero_ns = start_ns
            self._recorder.unwritten += self._priming.hand_over(start_ns)
        return False

    def _read_rows(self) -> bool:
        return not self._stop and self._read_ahead.wants_rows(self._elapsed_ns()) and self._read_ahead.read()

    def _tend_connections(self) -> bool:
        upcoming = self._schedule.upcoming(self._elapsed_ns() + self._transport.lead_ns)
        return self._transport.prepare(0 if self._stop else upcoming)

    def _tend_users(self) -> bool:
        self._users.hang_up()
        for due_ns, earlier in self._users.rested(monotonic_ns()):
            attempt = earlier.again(due_ns - self._start_ns)
            self._refusals.follow(earlier, attempt)
            self._read_ahead.encoder.hold(attempt)
            self._send([attempt])
        return False

    def _write_down(self) -> bool:
        while self._schedule.skipped:
            call, why = self._schedule.skipped.popleft()
            self._read_ahead.encoder.let_go(call)
            self._recorder.write_unsent(call, why)
        return self._recorder.write_some(self._start_ns)

    def _look_over_streams(self) -> bool:
        """Counts the tokens on their way, journals the calls that are new, and ends those that have waited too long."""
        now_ns = monotonic_ns()
        if now_ns >= self._deadline_ns and self._has_rows():
            self._run_out_of_time()
        self._streaming_tokens = sum(len(call.reply.chunk_ns) for call in self._in_flight)
        new = takewhile(lambda call: call.began_ns >= self._looked_ns, reversed(self._in_flight))
        if self._priming.done:
            self._recorder.unwritten += [call for call in new if call.row.position >= 0]
        self._looked_ns = now_ns
        if self._overdue(now_ns):
            self._transport.catch_up()  # silence that is this process's own doing is not the server's
            for call in self._overdue(now_ns):
                status, what = (Status.TIMEOUT, "token") if call.sent_ns else (Status.CONNECT_ERROR, "connection")
                self._abort(call, status, f"no {what} for {self._plan.timeout_ns / 1e9:g} s (--timeout)", now_ns)
        return False

    def _overdue(self, now_ns: int) -> list[HttpCall]:
        since_ns = now_ns - self._plan.timeout_ns
        old = takewhile(lambda call: call.began_ns < since_ns, self._in_flight)  # which is in order of sending
        return [call for call in old if call.heard_ns < since_ns and not call.status]

    def _report(self, done: bool = False) -> bool:
        update = self._recorder.update()
        update.streaming_tokens = 0 if done else self._streaming_tokens
        update.in_flight, update.unstamped_reads = self._under_way(), self._transport.unstamped_reads
        update.stop, update.done = self._stop, done
        if self._plan.reports_idleness and self._start_ns != NEVER:
            self._reporting.period_ns = _REPORT_NS if self._under_way() else _IDLE_REPORT_NS
            if not self._under_way():
                due_ns = self._read_ahead.next_due_ns(self._elapsed_ns())
                update.idleness = Idleness(self._idle_since_ns, due_ns, self._grants)
        if stop := self._link.report(update):
            self._stop = stop
            self._abort_all()
        self._zero_ns = self._start_ns - self._link.skipped_ns
        return False
