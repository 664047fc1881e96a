"""The slots of a run that has several shards. Pure: a freed one goes to whichever shard has the next claim."""

from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush

from replay.run.shard import Trade


class Slots:
    def __init__(self, free: int, shards: int, closed_loop: bool) -> None:
        self._free = deque([0] * free)  # when each came free
        self._shards, self._closed = shards, closed_loop
        self._seated = 0
        self._claims: list[tuple[int, int, int]] = []  # under a cap: due time, position and shard

    def take(self, shard: int, trade: Trade) -> None:
        self._free += trade.freed
        for due_ns, position in trade.wanted:
            heappush(self._claims, (due_ns, position, shard))

    def next_ns(self) -> int | None:
        """When the first request is due that has a slot waiting for it."""
        return self._claims[0][0] if self._claims and self._free else None

    def grants(self, by_ns: int) -> Iterator[tuple[int, int]]:
        """Shards, each with when the slot that it gets came free. Under a cap, only for requests due by then."""
        while self._free:
            if self._closed:  # conversations are dealt to the shards in turn
                shard, self._seated = self._seated % self._shards, self._seated + 1
            elif self._claims and self._claims[0][0] <= by_ns:
                shard = heappop(self._claims)[2]
            else:
                return
            yield shard, self._free.popleft()
