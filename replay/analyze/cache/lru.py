"""What a prefix cache of any size would hit, from one pass over the prompts.

The cache holds blocks of 16 tokens and evicts those least recently used, a prompt's end before its start. So the blocks
stand in one line, and a cache of any size holds the front of it. A block is a hit if fewer tokens stand ahead of it
than the cache holds (Mattson et al., 1970). The blocks that one request used last stand together, so the pass counts
runs of blocks and never single ones.

For example, prompts A and B of 160 tokens each are sent, and then A again. B's 160 tokens now stand ahead of A's. So
the third request hits nothing in a cache of 160 tokens, its first 80 tokens in one of 240, and all in one of 320.
"""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from replay.analyze.metrics import Floats, Integers

BLOCK_TOKENS = 16  # vLLM's default. Another size moves a hit by less than a block a prompt
_SMALLEST = 1024  # tokens, where a curve starts
_GROUP = 512  # requests whose blocks are also counted together, so that a sum over many requests is quick


@dataclass(frozen=True)
class PromptForest:
    """One entry a request. A parent is the earlier entry that it shares most with, or -1."""

    parents: Integers
    shared: Floats  # tokens, as the two below
    lengths: Floats
    replies: Floats

    def looped(self, passes: int) -> "PromptForest":
        """One pass after another. Each keeps the trace's own reuse, and repeats nothing of an earlier one."""
        offsets = np.repeat(np.arange(passes) * len(self.parents), len(self.parents))
        parents, shared, lengths, replies = (np.tile(each, passes) for each in vars(self).values())
        return PromptForest(np.where(parents < 0, -1, parents + offsets), shared, lengths, replies)

    def recounted(self, lengths: Floats, replies: Floats) -> "PromptForest":
        """As a server counted them, with its own tokenizer and template."""
        scale = lengths / np.maximum(self.lengths, 1)
        return PromptForest(self.parents, np.rint(self.shared * scale[self.parents]), lengths, replies)


class CurvePoint(msgspec.Struct, frozen=True):
    tokens: int  # the size of a cache
    hit_rate: float


@dataclass(frozen=True)
class Reuse:
    """One entry for each run of blocks that a request has in common with an earlier one, in the order of their use."""

    requests: int
    prompt_tokens: float
    user: Integers
    last_user: Integers
    ahead: Integers  # tokens in the line before the run
    tokens: Integers

    def hits(self, cache_tokens: float) -> Floats:
        """The tokens that each request finds cached."""
        held = np.clip(np.floor(cache_tokens / BLOCK_TOKENS) * BLOCK_TOKENS - self.ahead, 0, self.tokens)
        return np.bincount(self.user, held, self.requests).astype(float)

    def hit_rate(self, cache_tokens: float) -> float:
        return float(self.hits(cache_tokens).sum() / max(self.prompt_tokens, 1))

    def curve(self, steps: int = 1) -> list[CurvePoint]:
        """With so many steps to each doubling of the size, up to the size that is enough."""
        enough = max(self.enough_tokens, _SMALLEST)
        sizes = _SMALLEST * 2 ** np.arange(0, np.log2(enough / _SMALLEST), 1 / steps)
        return [CurvePoint(size, self.hit_rate(size)) for size in [*map(round, sizes), enough]]

    @property
    def enough_tokens(self) -> int:
        """The smallest cache that hits all that repeats."""
        return int((self.ahead + self.tokens).max(initial=0))


@dataclass(eq=False, slots=True)
class _Branch:
    """An unforked stretch of the tree of prompts. Depths are in blocks, from the start of a prompt."""

    trunk: "_Branch | None"
    start: int
    tip: int
    users: list[tuple[int, int]] = field(default_factory=list)  # when it was used and how deep; the latest is last


def reuse_in(prompts: PromptForest, *orders: Integers) -> Reuse:
    """Each order lists the requests that reach one cache, as they reach it. The caches are all of one size."""
    runs = np.concatenate([_runs(prompts, order) for order in orders])
    return Reuse(len(prompts.lengths), float(prompts.lengths[np.concatenate(orders)].sum()), *runs.T.copy())


def _runs(prompts: PromptForest, order: Integers) -> Integers:
    """A row for each run of blocks that is used again: its user, its last user, the tokens ahead of it, and its own."""
    lengths = (prompts.lengths // BLOCK_TOKENS).astype(int).tolist()
    totals = ((prompts.lengths + prompts.replies) // BLOCK_TOKENS).astype(int).tolist()
    branches = _branches(prompts.parents.tolist(), (prompts.shared // BLOCK_TOKENS).astype(int).tolist(), lengths)
    held, grouped = [0] * len(order), [0] * (len(order) // _GROUP + 1)  # the blocks that each turn was last to use
    runs: list[tuple[int, int, int, int]] = []
    requests = order.tolist()
    for now, request in enumerate(requests):
        taken = 0
        for branch, depth in _path(branches[request], lengths[request]):
            while taken < depth and branch.users:
                then, reached = branch.users[-1]
                if reached <= depth:  # this request takes over all that the earlier one used of the branch
                    branch.users.pop()
                blocks, group = min(reached, depth) - taken, then // _GROUP
                since = sum(held[then + 1 : (group + 1) * _GROUP]) + sum(grouped[group + 1 : now // _GROUP + 1])
                runs.append((request, requests[then], (taken + since) * BLOCK_TOKENS, blocks * BLOCK_TOKENS))
                held[then] -= blocks
                grouped[group] -= blocks
                taken += blocks
            branch.users.append((now, depth))
            taken = depth
        held[now] = totals[request]  # a reply takes room too, though the next turn holds the trace's own text for it
        grouped[now // _GROUP] += totals[request]
    return np.array(runs, np.int64).reshape(-1, 4)


def _branches(parents: list[int], shared: list[int], lengths: list[int]) -> list[_Branch | None]:
    """The branch on which each prompt ends."""
    ends: list[_Branch | None] = []
    for parent, fork, length in zip(parents, shared, lengths, strict=True):
        if parent >= 0:
            branch, fork = ends[parent], min(fork, length, lengths[parent])
        else:
            branch, fork = None, 0
        while branch and fork <= branch.start:
            branch = branch.trunk
        if branch and fork == branch.tip:
            branch.tip = length
        elif length > fork:
            branch = _Branch(branch, fork, length)
        ends.append(branch)
    return ends


def _path(branch: _Branch | None, depth: int) -> list[tuple[_Branch, int]]:
    """From the root on: each branch of a prompt, and the depth at which the prompt leaves it."""
    path = []
    while branch:
        path.append((branch, depth))
        depth, branch = branch.start, branch.trunk
    return path[::-1]
