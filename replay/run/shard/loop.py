"""Replays a set of conversations from an agreed start: the one loop behind every kind of load, in every process."""

import contextlib
from time import monotonic_ns
from typing import Protocol

from replay.net import Transport, open_transport
from replay.run.shard.call import Call
from replay.run.shard.idle import IdleTask, do_idle_tasks
from replay.run.shard.messages import Plan, Row, Update
from replay.run.shard.recorder import Recorder
from replay.run.shard.refusals import Refusals
from replay.run.shard.schedule import NEVER, Schedule
from replay.trace.outcome import Status, Stop, StopReason
from replay.wire import APIS, api_of, encode_body

_MS = 1_000_000
_AHEAD_NS = 1000 * _MS  # bodies are encoded this long before they are due,
_AHEAD_ROWS = 256  # or this many beyond the slots,
_AHEAD_BYTES = 48 << 20  # as far as this allows
_AHEAD_MOST_ROWS = 20_000
_SOON_NS = 100 * _MS
_SENDS_IN_A_ROW = 128  # then a few replies are read
_CONNECT_NS = 1000 * _MS  # the start waits this long at most for the first requests' connections


class Link(Protocol):
    """A shard's view of the driver."""

    def rows(self) -> list[Row] | None:
        """The next few rows: none if none has come yet, and None after the last."""

    def start_ns(self) -> int | None:
        """Says that the shard is ready. Gives the start on this machine's monotonic clock, once all are."""

    def report(self, update: Update) -> Stop | None:
        """Hands over the news, and asks whether the run is to stop."""


def replay_shard(plan: Plan, link: Link) -> None:
    with contextlib.closing(open_transport(plan.route.transport, [plan.route.origin])) as transport:
        _Shard(plan, link, transport).run()


class _Shard:
    def __init__(self, plan: Plan, link: Link, transport: Transport) -> None:
        self._plan, self._link, self._transport = plan, link, transport
        self._schedule: Schedule[Call] = Schedule(plan.slots, plan.closed_loop)
        self._recorder = Recorder(plan)
        self._heads = {name: plan.route.head(api) for name, api in APIS.items()}
        self._refusals = Refusals(plan.route.target.scrub)
        self._in_flight: dict[Call, None] = {}
        self._origin_ns = 0
        self._stop: Stop | None = None
        self._fetched: list[Row] = []
        self._fed_all = False
        self._fed_to_ns = self._held_bytes = self._streaming_tokens = 0

    def run(self) -> None:
        try:
            self._get_ready()
            self._replay()
        finally:
            self._abort_all()
            while self._write_down():
                pass
            self._report(done=True)

    def _get_ready(self) -> None:
        """Encodes the first bodies and opens their connections, so that the first requests leave on time."""
        transport = self._transport
        while self._wants_rows(0) and not self._stop:
            if not self._feed(0):
                self._report()
                transport.poll(NEVER, NEVER)
        give_up_ns, start_ns = None, None
        while start_ns is None and not self._stop:
            more = transport.prepare(self._schedule.upcoming(transport.lead_ns))
            transport.poll(NEVER, 0 if more else NEVER)
            if not more:
                give_up_ns = give_up_ns or monotonic_ns() + _CONNECT_NS
                self._report()
                if not transport.connecting() or monotonic_ns() > give_up_ns:
                    start_ns = self._link.start_ns()
        self._origin_ns = start_ns or monotonic_ns()

    def _replay(self) -> None:
        transport, now_ns = self._transport, monotonic_ns()
        tasks = [
            IdleTask(self._tend_connections, 2 * _MS, 10 * _MS, now_ns),
            IdleTask(lambda: self._feed(self._elapsed_ns()), 10 * _MS, 100 * _MS, now_ns),
            IdleTask(self._write_down, 5 * _MS, 100 * _MS, now_ns),
            IdleTask(self._look_over_streams, 50 * _MS, 100 * _MS, now_ns),
            IdleTask(self._report, 20 * _MS, 100 * _MS, now_ns),
        ]
        idle_ns, send_ns = now_ns, self._next_send_ns()
        while True:
            before_ns = monotonic_ns()
            spun = transport.poll(send_ns, idle_ns)
            now_ns = monotonic_ns()
            if spun:
                self._recorder.spun_ns += now_ns - before_ns
            if transport.ended:
                self._collect()
                send_ns = self._next_send_ns()
            if just_sent := now_ns >= send_ns:
                send_ns = self._send_due()
            if now_ns >= idle_ns:
                if not self._in_flight and (self._stop or not self._has_rows()):
                    return
                idle_ns = do_idle_tasks(tasks, self._next_send_ns, just_sent)
                send_ns = self._next_send_ns()

    def _has_rows(self) -> bool:
        return self._schedule.held > 0 or not self._fed_all

    def _elapsed_ns(self) -> int:
        return monotonic_ns() - self._origin_ns

    def _next_send_ns(self) -> int:
        return NEVER if self._stop else self._origin_ns + self._schedule.next_ns()

    def _send_due(self) -> int:
        """Returns when the next send is due."""
        for _ in range(_SENDS_IN_A_ROW):
            if (send_ns := self._next_send_ns()) > (now_ns := monotonic_ns()):
                return send_ns
            if self._out_of_time(now_ns):
                return NEVER
            call = self._schedule.pop()
            call.began_ns = now_ns
            self._held_bytes -= len(call.request)
            self._transport.send(call)
            self._in_flight[call] = None
            self._recorder.unwritten.append(call)
            self._refusals.watch(call)
        self._transport.read_some()
        return self._next_send_ns()

    def _out_of_time(self, now_ns: int) -> bool:
        limit_ns = self._plan.duration_ns
        if limit_ns is not None and now_ns - self._origin_ns >= limit_ns and not self._stop:
            self._stop = Stop(StopReason.DURATION, f"--duration stopped the sending after {limit_ns / 1e9:g} s")
        return self._stop is not None

    def _collect(self) -> None:
        while self._transport.ended:
            call = self._transport.ended.popleft()
            del self._in_flight[call]
            failure = None
            if call.status is not Status.OK:
                failure = f"an earlier turn of its conversation, request {call.request_id}, ended as {call.status}"
                if self._has_rows():
                    self._stop = self._stop or self._refusals.verdict()
            self._schedule.end(call, call.end_ns - self._origin_ns, failure)
            self._recorder.unwritten.append(call)

    def _abort(self, call: Call, status: Status, cause: str, now_ns: int) -> None:
        """Ends a call from this side. One whose reply was already complete, or refused, keeps that outcome."""
        if call.http_status > 200 or (call.reply.complete and status is Status.TIMEOUT):
            call.finish(now_ns)
        call.fail(status, cause, now_ns)
        self._transport.abort(call)

    def _abort_all(self) -> None:
        self._transport.catch_up()
        self._collect()
        cause = self._stop.message if self._stop else "the client failed"
        for call in self._in_flight:
            self._abort(call, Status.INTERRUPTED, cause, monotonic_ns())
        self._collect()

    def _wants_rows(self, elapsed_ns: int) -> bool:
        schedule, slots = self._schedule, self._plan.slots
        if self._fed_all or self._stop:
            return False
        has_room = self._held_bytes < _AHEAD_BYTES and schedule.held < _AHEAD_MOST_ROWS
        few_are_held = schedule.held < (slots or 0) + _AHEAD_ROWS
        if self._plan.closed_loop:
            return schedule.starved or (few_are_held and self._held_bytes < _AHEAD_BYTES)
        # Turns that wait for earlier ones can fill the buffer, and must not keep out conversations that are due.
        unread_rows_may_be_due = self._fed_to_ns <= elapsed_ns + _SOON_NS
        nothing_held_is_earlier = schedule.next_ns() > self._fed_to_ns
        if unread_rows_may_be_due and nothing_held_is_earlier and len(self._in_flight) != slots:
            return True
        held_back_by_cap = slots is not None and unread_rows_may_be_due
        return has_room and (few_are_held or (not held_back_by_cap and self._fed_to_ns < elapsed_ns + _AHEAD_NS))

    # The idle tasks. Each returns whether it has more to do.

    def _feed(self, elapsed_ns: int) -> bool:
        """Fetches rows, or encodes those that the last step fetched."""
        options = self._plan.body
        if self._fetched:
            for row in self._fetched:
                call = Call(row.position, row.arrival_ns, row.think_ns, row.after, row.last, request_id=row.request_id)
                api, body = api_of(row.request, options), encode_body(row.request, options)
                rest = f"{self._plan.id_prefix}{row.request_id}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
                call.request, call.reply = self._heads[api.name] + rest + body, api.reply(options)
                self._held_bytes += len(call.request)
                self._fed_to_ns = row.arrival_ns
                self._schedule.add(call)
            self._fetched = []
            return True
        if self._wants_rows(elapsed_ns):
            rows = self._link.rows()
            self._fetched, self._fed_all = rows or [], rows is None
        return bool(self._fetched)

    def _tend_connections(self) -> bool:
        upcoming = self._schedule.upcoming(self._elapsed_ns() + self._transport.lead_ns)
        return self._transport.prepare(0 if self._stop else upcoming)

    def _write_down(self) -> bool:
        while self._schedule.skipped:
            call, why = self._schedule.skipped.popleft()
            self._held_bytes -= len(call.request)
            self._recorder.write_unsent(call, why)
        return self._recorder.write_some(self._origin_ns)

    def _look_over_streams(self) -> bool:
        """Counts the tokens on their way, and ends the calls that have waited too long."""
        now_ns = monotonic_ns()
        if self._has_rows():
            self._out_of_time(now_ns)
        self._streaming_tokens = sum(len(call.reply.chunk_ns) for call in self._in_flight)
        if self._overdue(now_ns):
            self._transport.catch_up()  # silence that is this process's own doing is not the server's
            for call in self._overdue(now_ns):
                status, what = (Status.TIMEOUT, "token") if call.sent_ns else (Status.CONNECT_ERROR, "connection")
                self._abort(call, status, f"no {what} for {self._plan.timeout_ns / 1e9:g} s (--timeout)", now_ns)
        return False

    def _overdue(self, now_ns: int) -> list[Call]:
        return [call for call in self._in_flight if call.heard_ns < now_ns - self._plan.timeout_ns and not call.status]

    def _report(self, done: bool = False) -> bool:
        update = self._recorder.update()
        update.streaming_tokens = 0 if done else self._streaming_tokens
        update.in_flight, update.unstamped_reads = len(self._in_flight), self._transport.unstamped_reads
        update.stop, update.done = self._stop, done
        if stop := self._link.report(update):
            self._stop = stop
            self._abort_all()
        return False
