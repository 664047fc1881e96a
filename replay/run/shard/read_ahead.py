"""Keeps a shard's schedule supplied with calls, and those with bytes, just far enough ahead."""

from collections import deque
from collections.abc import Callable
from typing import Final

from replay.run.shard.call import HttpCall
from replay.run.shard.encoder import Encoder
from replay.run.shard.messages import Plan, PlannedRow, RowBatch
from replay.run.shard.priming import Priming
from replay.run.shard.schedule import NEVER, Schedule, SharedSchedule
from replay.trace.outcome import Phase

_AHEAD_ROWS: Final = 512  # beyond the slots, are always read ahead of the last that was sent,
_AHEAD_NS: Final = 1_000_000_000  # and so are those due within this time,
_MOST_ROWS: Final = 20_000  # as far as this
_MOST_BYTES: Final = 48 << 20  # and this allow, which bound a shard's memory
_STEP_CALLS: Final = 16  # are built between two sends, or more to keep up with them,
_STEP_BYTES: Final = 128 << 10  # but no more than this, so that a step is brief
_PASSED_OVER: Final = "the loop passed over it, since its replica had fallen far behind the others"


class ReadAhead:
    def __init__(self, plan: Plan, schedule: Schedule[HttpCall], fetch: Callable[[], RowBatch]) -> None:
        self.encoder = Encoder(plan)
        self.priming = Priming(plan)
        self.fed_all = False
        self.reached = 0  # how many rows were read up to the furthest that has been sent
        self._plan, self._schedule, self._fetch = plan, schedule, fetch
        self._rows = self._bytes = self._to_ns = 0  # how far it has read
        self._built_at = 0
        self._begun: dict[int, tuple[int, bool]] = {}  # of conversations not all read: turns left, and if passed over
        self._ahead: deque[tuple[int, int]] = deque()  # the rows and bytes before each batch that is not yet reached

    def wants_rows(self, elapsed_ns: int) -> bool:
        schedule, slots = self._schedule, self._plan.slots
        if self.fed_all:
            return False
        # Turns that wait for earlier ones can fill any allowance, and must not keep out conversations that could start.
        unread_rows_are_near = not self._plan.closed_loop and self._to_ns <= elapsed_ns + _AHEAD_NS
        if self.priming.unread or (self._plan.closed_loop and schedule.lacks_conversations):
            return True
        if unread_rows_are_near and schedule.earliest_ns() > self._to_ns:
            return True
        while self._ahead and self._ahead[0][0] < self.reached:
            self._ahead.popleft()
        rows, size = self._ahead[0] if self._ahead else (self._rows, self._bytes)
        allowed = _AHEAD_ROWS
        if unread_rows_are_near or self._plan.closed_loop:
            allowed = slots + _AHEAD_ROWS if slots else _MOST_ROWS
        return self._rows - rows < allowed and self._bytes - size < _MOST_BYTES

    def next_due_ns(self, elapsed_ns: int) -> int:
        """No call is due before this, whether it has been read or not."""
        if self._plan.closed_loop:
            unread_ns = elapsed_ns if self._schedule.lacks_conversations else NEVER
        else:
            unread_ns = self._to_ns
        return min(self._schedule.earliest_ns(), NEVER if self.fed_all else unread_ns)

    def read(self) -> bool:
        """False if no row was to be had."""
        row_batch = self._fetch()
        self.fed_all = row_batch.last
        if row_batch.rows:
            self._ahead.append((self._rows, self._bytes))
            self._bytes, self._to_ns = self._bytes + row_batch.size, row_batch.to_ns
            loops = self._plan.pass_rows > 0
            for row in row_batch.rows:
                self._rows += 1
                call = self.encoder.call_for(row, self._rows)
                if loops:
                    self._sort(call)
                else:
                    self._schedule.add(call)
        return bool(row_batch.rows)

    def build_some(self) -> bool:
        """True while more are wanted. A next turn may be due the moment that a reply ends, so those come first."""
        encoder, next_turns, openers = self.encoder, self._schedule.next_turns, self._schedule.openers
        until_bytes = encoder.held_bytes + _STEP_BYTES
        sent_since, self._built_at = self.reached - self._built_at, self.reached
        for _ in range(_STEP_CALLS + min(sent_since, _AHEAD_ROWS)):
            has_room = encoder.held_bytes < _MOST_BYTES or encoder.held < (self._plan.slots or 0)
            if next_turns:
                call = next_turns.popleft()
            elif has_room and openers:
                call = openers.popleft()
            else:
                return False
            if call.live and not call.live.can_be_built:
                continue  # the schedule offers it again when that reply has come
            if not (call.request or call.began_ns or call.waits < 0):
                encoder.build(call)
                if encoder.held_bytes > until_bytes:
                    break
        return True

    def _sort(self, call: HttpCall) -> None:
        """Not every row of a loop goes to the schedule."""
        turn = call.row.turn
        if turn and turn.phase:
            if turn.phase is Phase.PRIMER:
                self.priming.add(call)
        elif self._plan.longest_line and self._is_passed_over(call.row):
            self._schedule.skipped.append((call, _PASSED_OVER))
        else:
            self._schedule.add(call)

    def _is_passed_over(self, row: PlannedRow) -> bool:
        """A loop has no end of conversations, and those of a replica that hangs would fill the memory."""
        assert isinstance(self._schedule, SharedSchedule)
        if row.conversation in self._begun:
            left, passed_over = self._begun.pop(row.conversation)
        else:
            left = row.turn.of if row.turn else 1
            passed_over = self._schedule.waiting_for(row.replica) > self._plan.longest_line
        if left > 1:
            self._begun[row.conversation] = left - 1, passed_over
        return passed_over
