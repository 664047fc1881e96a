"""What is due when, given what has ended. Pure: times, counted from the start of the run, come from the caller."""

from collections import deque
from heapq import heappop, heappush
from typing import Generic, TypeVar

import msgspec

NEVER = 2**62


class Job(msgspec.Struct, eq=False, gc=False):
    position: int
    arrival_ns: int
    think_ns: int = 0
    after: int = -1  # the position of the turn before
    last: bool = True  # no turn follows
    scheduled_ns: int = 0
    released_ns: int = 0


J = TypeVar("J", bound=Job)


class Schedule(Generic[J]):
    """In an open loop a slot, if there are any, holds one request. In a closed loop it holds one conversation."""

    def __init__(self, slots: int | None, closed_loop: bool) -> None:
        self.held = 0  # jobs added, and neither popped nor skipped
        self.skipped: deque[tuple[J, str]] = deque()  # the rest of failed conversations, and why; the caller empties it
        self._closed = closed_loop
        self._capped = slots is not None and not closed_loop
        self._free = deque([0] * (slots or 0))  # when each free slot came free
        self._later: list[tuple[int, int, J]] = []
        self._soon: list[tuple[int, int, J]] = []  # those that `upcoming` has counted
        self._unseated: deque[J] = deque()  # a closed loop's conversations without a slot
        self._parked: dict[int, J] = {}  # turns, by the position that they wait for
        self._ended: dict[int, int] = {}  # ends, and failures, of turns whose next one has not been added yet
        self._failed: dict[int, str] = {}

    @property
    def starved(self) -> bool:
        """A slot of a closed loop stands idle for want of a job that has not been added."""
        return self._closed and bool(self._free or self._ended)

    def add(self, job: J) -> None:
        """Takes jobs in order of arrival."""
        self.held += 1
        if job.after in self._ended:
            self._follow(job, self._ended.pop(job.after))
        elif job.after in self._failed:
            self._skip(job, self._failed.pop(job.after))
        elif job.after >= 0:
            self._parked[job.after] = job
        elif self._closed:
            self._unseated.append(job)
            self._seat()
        else:
            self._queue(job, job.arrival_ns)

    def next_ns(self) -> int:
        """When `pop` will next give a job, unless something ends first."""
        if self._capped and not self._free:
            return NEVER
        return min(self._soon[0][0] if self._soon else NEVER, self._later[0][0] if self._later else NEVER)

    def upcoming(self, by_ns: int) -> int:
        """How many jobs would be popped by then."""
        while self._later and self._later[0][0] <= by_ns:
            heappush(self._soon, heappop(self._later))
        return min(len(self._soon), len(self._free)) if self._capped else len(self._soon)

    def pop(self) -> J:
        """The job that `next_ns` spoke of."""
        soon, later = self._soon, self._later
        job = heappop(later if not soon or (later and later[0] < soon[0]) else soon)[2]
        job.released_ns = max(job.scheduled_ns, self._free.popleft()) if self._capped else job.scheduled_ns
        self.held -= 1
        return job

    def end(self, job: J, end_ns: int, failure: str | None = None) -> None:
        if self._capped or (self._closed and (job.last or failure)):
            self._free.append(end_ns)
            self._seat()
        if job.last:
            return
        following = self._parked.pop(job.position, None)
        if failure and following:
            self._skip(following, failure)
        elif failure:
            self._failed[job.position] = failure
        elif following:
            self._follow(following, end_ns)
        else:
            self._ended[job.position] = end_ns

    def _queue(self, job: J, due_ns: int) -> None:
        job.scheduled_ns = due_ns
        heappush(self._later, (due_ns, job.position, job))

    def _seat(self) -> None:
        if self._unseated and self._free:
            self._queue(self._unseated.popleft(), self._free.popleft())

    def _follow(self, job: J, previous_end_ns: int) -> None:
        self._queue(job, max(0 if self._closed else job.arrival_ns, previous_end_ns + job.think_ns))

    def _skip(self, job: J, failure: str) -> None:
        while True:
            self.held -= 1
            self.skipped.append((job, failure))
            if job.position not in self._parked:
                break
            job = self._parked.pop(job.position)
        if not job.last:
            self._failed[job.position] = failure
