"""Finds the earlier prompt that each prompt of a trace repeats, from their text and with no tokenizer."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator

import numpy as np

from replay.analyze.cache.lru import PromptForest
from replay.analyze.findings import Finding
from replay.trace.read import TraceFile
from replay.trace.rows import Request

# The model is plain Python, so these bound its time and its memory. A trace beyond them is modelled in part.
MOST_REQUESTS = 60_000
MOST_CHARACTERS = 400_000_000  # of text that repeats nothing


class PartlyModelled(Finding, frozen=True):
    """The model of the cache covers only the first requests."""

    modelled: int
    requests: int


def prompts_in(trace: TraceFile) -> PromptForest:
    """What each of the trace's first prompts shares with an earlier one, up to the limits."""
    tree = _Tree()
    found: list[tuple[int, int, int]] = []
    for request in itertools.islice(trace.requests(), MOST_REQUESTS):
        found.append(tree.add(request.model, list(_pieces(request)), len(found)))
        if tree.characters > MOST_CHARACTERS:
            break
    parents, same, characters = np.array(found, np.int64).reshape(-1, 3).T
    lengths, replies = (
        each[: len(found)].astype(float) for each in (trace.prompt_tokens(), trace.integers("output_tokens"))
    )
    by_text = np.rint(lengths[parents] * same / np.maximum(characters[parents], 1))
    counted = trace.integers("prefix_tokens")[: len(found)]  # exact, unless the file was made or edited elsewhere
    tools = lengths - trace.integers("input_tokens")[: len(found)]  # which that count leaves out
    counted = counted + np.minimum(tools, tools[parents])
    shared = np.where(abs(counted - by_text) < by_text / 3, counted, np.minimum(by_text, same))
    return PromptForest(parents, shared, lengths, replies)


def _pieces(request: Request) -> Iterator[str]:
    """In the order of a chat template. A compact trace's turns share these strings, and so hash each only once."""
    if request.extra and (tools := _tools(request.extra)):
        yield tools
    for message in request.messages:
        yield from filter(None, (message.content, message.extra))


@functools.lru_cache(256)
def _tools(extra: str) -> str:
    return json.dumps(tools) if (tools := json.loads(extra).get("tools")) else ""


class _Tree:
    """Prompts by their whole pieces, and beneath each of those a radix tree of the pieces that have followed it."""

    def __init__(self) -> None:
        self.characters = 0
        self._whole: dict[int, int] = {}  # by the hash of some pieces: the first request to open with them
        # By a node and a first character: the edge's text, the node that it leads to, and the request that made it.
        self._edges: dict[tuple[int, str], tuple[str, int, int]] = {}

    def add(self, model: str | None, pieces: list[str], request: int) -> tuple[int, int, int]:
        """The request that it shares most with or -1, how many characters that is, and how many it has."""
        node, parent, same = hash(model), -1, 0
        for piece in pieces:
            before, node = node, hash((node, piece))
            if node in self._whole:
                parent, same = self._whole[node], same + len(piece)
            else:
                self._whole[node] = request
                owner, length = self._insert(before, piece, request)
                if length:
                    parent, same = owner, same + length
        return parent, same, sum(map(len, pieces))

    def _insert(self, node: int, text: str, request: int) -> tuple[int, int]:
        owner, at = -1, 0
        while at < len(text):
            key, new_node = (node, text[at]), len(self._edges)
            if key not in self._edges:
                self._edges[key] = text[at:], new_node, request
                self.characters += len(text) - at
                break
            known, node, owner = self._edges[key]
            same = _common_length(known, text, at)
            if same < len(known):
                self._edges[key] = known[:same], new_node, owner
                self._edges[new_node, known[same]] = known[same:], node, owner
                node = new_node
            at += same
        return owner, at


def _common_length(known: str, text: str, at: int) -> int:
    if text.startswith(known, at):
        return len(known)
    return bisect.bisect(range(1, len(known)), False, key=lambda size: not text.startswith(known[:size], at))
