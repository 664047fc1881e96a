"""A prefix cache in blocks, which evicts those least recently used."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import takewhile

BLOCK_TOKENS = 16  # as vLLM's by default


def blocks_of(tokens: Sequence[str], scope: Hashable) -> list[int]:
    """A key for each whole block. It covers all tokens before the block too, and no two scopes share one."""
    key, keys = hash(scope), []
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        key = hash((key, *tokens[end - BLOCK_TOKENS : end]))
        keys.append(key)
    return keys


class PrefixCache:
    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def hit_tokens(self, blocks: list[int]) -> int:
        return BLOCK_TOKENS * sum(1 for _ in takewhile(self._blocks.__contains__, blocks))

    def store(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prompt's end is evicted first: it is of no use without its start
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
