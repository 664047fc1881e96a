"""What is due when, given what has ended. Pure: times, counted from the start of the run, come from the caller.

    due = max(arrival, the latest end among the turns that it waits for + its think time)

That covers turns, tool waits, forks and joins. A closed loop ignores arrivals: its conversation starts when it gets a
slot, and holds that until its last turn has ended. Under a cap, a slot holds one request.
"""

from collections import defaultdict, deque
from heapq import heappop, heappush
from typing import Final, Generic, TypeVar

from replay.run.shard.messages import NO_REPLICA, PlannedRow, Slot

NEVER: Final = 2**62
_START: Final = -1  # stands for the start of a conversation, among the positions that a turn waits for


class Job:
    def __init__(self, row: PlannedRow) -> None:
        self.row = row
        self.scheduled_ns = 0  # when it is due
        self.released_ns = 0  # and also has a slot
        self.waits = 0  # for so many turns; negative once it is skipped


J = TypeVar("J", bound=Job)


class _Conversation(Generic[J]):
    __slots__ = ("ends", "failures", "followers", "left", "sent")

    def __init__(self, turns: int) -> None:
        self.left = turns  # that have neither ended nor been skipped
        self.sent: set[int] = set()  # these four by position
        self.ends: dict[int, int] = {}
        self.failures: dict[int, str] = {}
        self.followers: dict[int, list[J]] = {}


class Schedule(Generic[J]):
    """It starts with no free slot, and reuses those that it frees."""

    def __init__(self, slots: int | None, closed_loop: bool, live_history: bool = False) -> None:
        self.held = 0  # jobs added, and neither popped nor skipped
        # The caller empties these.
        self.openers: deque[J] = deque()  # jobs that wait for no other
        self.next_turns: deque[J] = deque()  # jobs that wait for one that has been sent; if live, or has ended
        self.skipped: deque[tuple[J, str]] = deque()  # jobs that waited for one that failed, and why

        self._closed, self._live = closed_loop, live_history
        self._unseated: deque[J] = deque()  # the first turns of a closed loop's conversations that have no slot
        self._cap = 0 if closed_loop else slots or 0
        self._running = 0
        self._free: deque[int] = deque()  # when each free slot came free
        self._later: list[tuple[int, int, J]] = []
        self._soon: list[tuple[int, int, J]] = []  # those that `upcoming` has counted
        self._conversations: dict[int, _Conversation[J]] = {}

    def add(self, job: J) -> None:
        """Takes conversations in the order in which they start, and the turns of each in theirs."""
        self.held += 1
        row, turn = job.row, job.row.turn
        if turn is None:
            self.openers.append(job)
            return self._line_up(job) if self._closed else self._queue(job, row.arrival_ns)
        conversation = self._conversations.get(row.conversation)
        is_first = conversation is None
        if conversation is None:
            conversation = self._conversations[row.conversation] = _Conversation(turn.of)
        job.scheduled_ns = 0 if self._closed else row.arrival_ns
        for position in turn.after:
            if why := conversation.failures.get(position):
                return self._skip(conversation, [job], why)
        for position in turn.after or ([_START] if self._closed else []):
            if position in conversation.ends:
                job.scheduled_ns = max(job.scheduled_ns, conversation.ends[position] + turn.think_ns)
            else:
                job.waits += 1
                conversation.followers.setdefault(position, []).append(job)
        if not turn.after:
            self.openers.append(job)
        elif not conversation.sent.isdisjoint(turn.after):
            self.next_turns.append(job)
        if not job.waits:
            self._queue(job, job.scheduled_ns)
        elif is_first:
            self._line_up(job)

    @property
    def lacks_conversations(self) -> bool:
        """Whether a closed loop's next slot might find none waiting."""
        return not self._unseated

    def grant(self, at_ns: int, replica: int = NO_REPLICA) -> None:
        """Gives it a slot that came free then."""
        self.release(at_ns)

    def release(self, at_ns: int, replica: int = NO_REPLICA) -> None:
        """A slot is free again."""
        if self._unseated:
            self._seat(self._unseated.popleft(), at_ns)
        elif self._closed or self._cap:
            self._free.append(at_ns)

    def earliest_ns(self) -> int:
        """When the first job is due, whether or not it will have a slot."""
        due_ns = self._later[0][0] if self._later else NEVER
        return min(due_ns, self._soon[0][0]) if self._soon else due_ns

    def next_ns(self) -> int:
        """When `pop_due` will next give a job, unless something ends first."""
        return NEVER if self._cap and not self._free else self.earliest_ns()

    def upcoming(self, by_ns: int) -> int:
        """How many jobs may be popped by then."""
        while self._later and self._later[0][0] <= by_ns:
            heappush(self._soon, heappop(self._later))
        return min(len(self._soon), self._cap - self._running) if self._cap else len(self._soon)

    def pop_due(self, now_ns: int, most: int) -> list[J]:
        """The jobs that are due and have a slot, the earliest first."""
        soon, later = self._soon, self._later
        jobs: list[J] = []
        for _ in range(min(most, len(self._free)) if self._cap else most):
            first = later if not soon or (later and later[0] < soon[0]) else soon
            if not first or first[0][0] > now_ns:
                break
            due_ns, _, job = heappop(first)
            job.released_ns = max(due_ns, self._free.popleft()) if self._cap else due_ns
            self._start(job)
            jobs.append(job)
        return jobs

    def end(self, job: J, end_ns: int, failure: str | None = None) -> None:
        self._running -= 1
        row = job.row
        if self._cap or not row.turn:
            self.release(end_ns, row.replica)
        if row.turn:
            conversation = self._conversations[row.conversation]
            if failure:
                conversation.ends[row.position], conversation.failures[row.position] = end_ns, failure
                self._skip(conversation, conversation.followers.pop(row.position, []), failure)
            else:
                self._follow(conversation, row.position, end_ns)
            self._count_off(conversation, job)

    def _start(self, job: J) -> None:
        self.held -= 1
        self._running += 1
        row = job.row
        if row.turn:
            conversation = self._conversations[row.conversation]
            conversation.sent.add(row.position)
            self.next_turns += conversation.followers.get(row.position, ())

    def _queue(self, job: J, due_ns: int) -> None:
        job.scheduled_ns = due_ns
        heappush(self._later, (due_ns, job.row.position, job))

    def _line_up(self, job: J) -> None:
        if self._free:
            self._seat(job, self._free.popleft())
        else:
            self._unseated.append(job)

    def _seat(self, job: J, at_ns: int) -> None:
        if job.row.turn:
            self._follow(self._conversations[job.row.conversation], _START, at_ns)
        else:
            self._queue(job, at_ns)

    def _follow(self, conversation: _Conversation[J], position: int, end_ns: int) -> None:
        conversation.ends[position] = end_ns
        for job in conversation.followers.pop(position, ()):
            assert job.row.turn
            job.scheduled_ns = max(job.scheduled_ns, end_ns + job.row.turn.think_ns)
            job.waits -= 1
            if not job.waits:
                self._queue(job, job.scheduled_ns)
                if self._live:
                    self.next_turns.append(job)

    def _skip(self, conversation: _Conversation[J], jobs: list[J], why: str) -> None:
        while jobs:
            if (job := jobs.pop()).waits >= 0:
                job.waits, conversation.failures[job.row.position] = -1, why
                self.held -= 1
                self.skipped.append((job, why))
                jobs += conversation.followers.pop(job.row.position, ())
                self._count_off(conversation, job)

    def _count_off(self, conversation: _Conversation[J], job: J) -> None:
        conversation.left -= 1
        if not conversation.left:
            del self._conversations[job.row.conversation]
            if self._closed:
                self.release(max(conversation.ends.values()), job.row.replica)


class SharedSchedule(Schedule[J]):
    """Its slots belong to the whole run: it hands in those that it frees, and is granted each for one replica."""

    def __init__(self, slots: int | None, closed_loop: bool, live_history: bool = False) -> None:
        super().__init__(slots, closed_loop, live_history)
        # The caller empties these two.
        self.freed: list[Slot] = []
        self.wanted: list[tuple[int, int, int]] = []  # the due time, position and replica of jobs that will want a slot
        # These are by replica.
        self._granted: dict[int, deque[int]] = {}  # when each slot came free; none of them is empty
        self._in_line: defaultdict[int, deque[J]] = defaultdict(deque)  # a closed loop's first turns
        self._claims: defaultdict[int, list[tuple[int, int, J]]] = defaultdict(list)  # under a cap

    @property
    def lacks_conversations(self) -> bool:
        return bool(self._granted) or not any(self._in_line.values())

    def waiting_for(self, replica: int) -> int:
        """How many conversations, or under a cap requests, wait for one of its slots."""
        return len(self._in_line[replica]) + len(self._claims[replica])

    def grant(self, at_ns: int, replica: int = NO_REPLICA) -> None:
        if line := self._in_line[replica]:
            self._seat(line.popleft(), at_ns)
        else:
            self._granted.setdefault(replica, deque()).append(at_ns)

    def release(self, at_ns: int, replica: int = NO_REPLICA) -> None:
        self.freed.append((at_ns, replica))

    def earliest_ns(self) -> int:
        return min([super().earliest_ns(), *(claims[0][0] for claims in self._claims.values() if claims)])

    def next_ns(self) -> int:
        if not self._cap:
            return super().earliest_ns()
        later = self._later
        due_ns = later[0][0] if later and later[0][2].row.replica in self._granted else NEVER
        for replica in self._granted:
            if claims := self._claims[replica]:
                due_ns = min(due_ns, claims[0][0])
        return due_ns

    def upcoming(self, by_ns: int) -> int:
        if not self._cap:
            return super().upcoming(by_ns)
        while self._later and self._later[0][0] <= by_ns:
            due_ns, position, job = entry = heappop(self._later)
            heappush(self._claims[job.row.replica], entry)
            self.wanted.append((due_ns, position, job.row.replica))
        return min(sum(map(len, self._claims.values())), self._cap - self._running)

    def pop_due(self, now_ns: int, most: int) -> list[J]:
        if not self._cap:
            return super().pop_due(now_ns, most)
        self.upcoming(now_ns)  # one that overtakes takes another's slot, and so must ask for one too
        jobs: list[J] = []
        for replica in list(self._granted):
            claims = self._claims[replica]
            while replica in self._granted and claims and claims[0][0] <= now_ns and len(jobs) < most:
                due_ns, _, job = heappop(claims)
                job.released_ns = max(due_ns, self._take_slot(replica))
                self._start(job)
                jobs.append(job)
        return jobs

    def _line_up(self, job: J) -> None:
        if job.row.replica in self._granted:
            self._seat(job, self._take_slot(job.row.replica))
        else:
            self._in_line[job.row.replica].append(job)

    def _take_slot(self, replica: int) -> int:
        at_ns = self._granted[replica].popleft()
        if not self._granted[replica]:
            del self._granted[replica]
        return at_ns
