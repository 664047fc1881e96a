"""Finds how much of each prompt repeats the start of an earlier one."""

from collections.abc import Hashable

import msgspec
import numpy as np

from replay.compile.spool import Spool

_FEW_BYTES = 512  # up to about here, comparing two large integers is quicker than a call into NumPy
TreePlace = tuple[int, int]  # in the spool: the end of the last token that was passed, and the end of its run


class PrefixStep(msgspec.Struct, gc=False):
    place: TreePlace
    shared: int  # tokens that were in the tree already
    runs: list[tuple[int, int]]  # each run that was entered: its number, and the tokens passed before it


class PrefixTree:
    """A tree of all prompts so far. Tokens that came together lie in the spool as a run; only forks are in memory.

    A prompt is added a message at a time, so one that continues another costs only what it adds.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._roots: dict[Hashable, int] = {}
        self._forks: dict[tuple[int, bytes], tuple[int, int, int]] = {}  # by place and token: start, end and number

    def root(self, name: Hashable) -> TreePlace:
        """Prompts under different names, such as those of two models, share nothing."""
        at = self._roots.setdefault(name, -1 - len(self._roots))
        return at, at

    def add(self, place: TreePlace, ids: bytes) -> PrefixStep:
        """Goes on from `place` by tokens of four bytes each."""
        at, end = place
        done, size = 0, len(ids)  # in bytes
        runs: list[tuple[int, int]] = []
        while done < size:
            token = ids[done : done + 4]
            if at < end and self._spool.read(at, 4) == token:
                same = _equal_bytes(self._spool.read(at, min(end - at, size - done)), ids, done)
                at, done = at + same, done + same
                if done == size:
                    break
                token = ids[done : done + 4]
            fork = self._forks.get((at, token))
            if not fork:
                start = self._spool.append(ids[done:])
                end, number = start + size - done, len(self._forks)
                self._forks[at, token] = (start, end, number)
                runs.append((number, done // 4))
                return PrefixStep((end, end), done // 4, runs)
            at, end, number = fork
            runs.append((number, done // 4))
            at, done = at + 4, done + 4
        return PrefixStep((at, end), done // 4, runs)


def _equal_bytes(known: bytes | bytearray, ids: bytes, start: int) -> int:
    """The size of the whole tokens with which both begin."""
    if ids.startswith(known, start):
        return len(known)
    if len(known) <= _FEW_BYTES:  # the lowest bit in which they differ, which spares numpy's overhead
        differing = int.from_bytes(known, "little") ^ int.from_bytes(ids[start : start + len(known)], "little")
        return ((differing & -differing).bit_length() - 1) // 32 * 4
    return 4 * int((np.frombuffer(known, np.uint32) != np.frombuffer(ids, np.uint32, len(known) // 4, start)).argmax())
