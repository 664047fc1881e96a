"""Counts how many tokens of each prompt repeat the start of an earlier one."""

import numpy as np

from replay.compile.spool import Spool
from replay.compile.text.tokenizer import Ids

_Edge = tuple[int, int, int]  # its tokens' offset in the spool, their count, and the node that it leads to


class PrefixTree:
    """A radix tree of all prompts so far. Only its branching points are in memory."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._edges: dict[tuple[int | str | None, int], _Edge] = {}  # by node and first token

    def add(self, ids: Ids, model: str | None) -> int:
        """Takes in a prompt, and returns the length of its longest shared start. Models share nothing."""
        node: int | str | None = model
        shared = 0
        while shared < len(ids):
            key, rest = (node, int(ids[shared])), ids[shared:]
            new_node = len(self._edges)
            if key not in self._edges:
                self._edges[key] = (self._spool.append(rest.tobytes()), len(rest), new_node)
                break
            offset, count, node = self._edges[key]
            known = np.frombuffer(self._spool.read(offset, 4 * min(count, len(rest))), np.uint32)
            differs = known != rest[: len(known)]
            same = int(differs.argmax()) or len(known)  # the first tokens are equal, so 0 means that none differs
            if same < len(known):
                self._edges[key] = (offset, same, new_node)
                self._edges[new_node, int(known[same])] = (offset + 4 * same, count - same, node)
                node = new_node
            shared += same
        return shared
