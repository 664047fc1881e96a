"""The slots of a run that has several shards or replicas. Pure: a freed one goes to whoever has the next claim.

No replica of a fleet holds more than its share of them. Otherwise one that hangs would collect them all, since it gives
none back, and the others would get nothing. So a grant takes both a free slot and some room at the replica.
"""

import math
from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush

from replay.run.plan import Dealing
from replay.run.shard import NO_REPLICA, Slot, SlotChanges


class Slots:
    def __init__(self, total: int, free: int, dealing: Dealing, closed_loop: bool) -> None:
        replicas = dealing.replicas
        self._dealing, self._closed = dealing, closed_loop
        self._free = deque([0] * free)  # when each came free
        # The next three are by replica.
        self._room = [deque([0] * math.ceil(total / replicas)) for _ in range(replicas)] if replicas > 1 else []
        self._seated = [0] * replicas
        self._claims: list[list[tuple[int, int, int]]] = [[] for _ in range(replicas)]  # due time, position and shard

    def take(self, shard: int, changes: SlotChanges) -> None:
        for at_ns, replica in changes.freed:
            self._free.append(at_ns)
            if self._room and replica != NO_REPLICA:
                self._room[replica].append(at_ns)
        for due_ns, position, replica in changes.wanted:
            heappush(self._claims[replica], (due_ns, position, shard))

    def next_ns(self) -> int | None:
        """When the first request is due that has a slot waiting for it."""
        if self._closed or not self._free:
            return None
        replica = self._next_replica()
        if replica is None or not self._claims[replica]:
            return None
        due_ns, _, _ = self._claims[replica][0]
        return due_ns

    def grants(self, by_ns: int) -> Iterator[tuple[int, Slot]]:
        """Shards, each with the slot that it gets. Under a cap, only for requests due by then."""
        while self._free and (replica := self._next_replica()) is not None:
            if self._closed:
                shard = self._dealing.shard_of(replica, self._seated[replica])
                self._seated[replica] += 1
            elif (claims := self._claims[replica]) and claims[0][0] <= by_ns:
                shard = heappop(claims)[2]
            else:
                return
            at_ns = self._free.popleft()
            if self._room and self._room[replica]:
                at_ns = max(at_ns, self._room[replica].popleft())
            yield shard, (at_ns, replica)

    def _next_replica(self) -> int | None:
        if not self._room:
            return 0
        if not self._closed:
            claims = [(each[0], replica) for replica, each in enumerate(self._claims) if each and self._room[replica]]
            return min(claims)[1] if claims else None
        # At the end of a trace, a replica that has had all its conversations leaves its users to the others.
        waiting = [
            (not self._room[replica], number, replica)
            for replica, seated in enumerate(self._seated)
            if (number := self._dealing.number_of(replica, seated)) is not None
        ]
        return min(waiting)[2] if waiting else None
