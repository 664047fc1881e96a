"""Builds a conversation from the calls that a log recorded, whether it has their prompts or only their lengths."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from replay.compile.conversation import NO_PART, Conversation, Part, Passage, Turn
from replay.compile.draws import scrambled


class Sized(msgspec.Struct, gc=False):
    """A prompt whose text is to be generated. Its block ids, or else `reused`, say how it repeats an earlier one."""

    tokens: int
    blocks: Sequence[int] = ()
    block_tokens: int = 0
    reused: int = 0  # tokens from the start of the prompt of call `base`
    base: int | None = None  # default: the same agent's latest call, or else the call before
    opening: int = 0  # tokens of system prompt and tools, which conversations share by `opening_name`
    opening_name: str = ""


class Call(msgspec.Struct, gc=False):
    """A request with its whole prompt. The other fields are a `Turn`'s."""

    prompt: list[Part] | Sized
    output_tokens: int = 0
    reply: str | None = None
    after: list[int] | None = None
    agent: str | None = None
    think_ns: int = 0
    offset_ns: int = 0
    model: str | None = None
    tag: str | None = None
    endpoint: str | None = None
    extra: str | None = None


@dataclass(eq=False, slots=True)
class _Said:
    """A generated message, which links to the one before and so stands for a whole history."""

    before: "_Said | None"
    role: str
    passages: list[Passage]
    end: int  # tokens in the history

    @property
    def start(self) -> int:
        return self.before.end if self.before else 0


class _Exchange(NamedTuple):
    prompt: _Said | None
    reply_tokens: int


_NOTHING = _Exchange(None, 0)
_Blocks = dict[int, _Exchange]  # the latest call that ended in, or first held, each block


@dataclass
class Histories:
    """One for each source: it keeps the conversations' generated text apart, unless global block ids join it."""

    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    _global_blocks: _Blocks = field(default_factory=dict)

    def conversation(
        self, calls: Iterable[Call], time_ns: int | None = None, global_ids: bool = False, compact: bool = True
    ) -> Conversation:
        tree = Tree()
        blocks = self._global_blocks if global_ids else {}
        exchanges: list[_Exchange] = []
        latest: dict[str | None, int] = {}  # each agent's latest call
        openings: set[str] = set()
        turns = []
        for index, call in enumerate(calls):
            if isinstance(prompt := call.prompt, Sized):
                keys = _chained(prompt)
                known = bisect.bisect_left(keys, True, key=lambda key: key not in blocks)
                if keys:
                    base, reused = blocks[keys[known - 1]] if known else _NOTHING, known * prompt.block_tokens
                else:
                    continued = latest.get(call.agent, -1) if prompt.base is None else prompt.base
                    base, reused = exchanges[continued] if index else _NOTHING, prompt.reused
                exchange = _Exchange(self._history(prompt, base, reused, openings), call.output_tokens)
                blocks.update(dict.fromkeys(keys[max(0, min(known, len(keys) - 1)) :], exchange))
                last = tree.add_history(exchange.prompt)
            else:
                exchange, last = _NOTHING, tree.add_messages(prompt)
            exchanges.append(exchange)
            latest[call.agent] = index
            turns.append(Turn(last + 1, **{name: getattr(call, name) for name in Call.__struct_fields__[1:]}))
        return Conversation(tree.parts, turns, time_ns, compact=compact)

    def _history(self, prompt: Sized, base: _Exchange, reused: int, openings: set[str]) -> _Said:
        """What is reused, then the reply to it, and the rest as the user's next message."""
        last = _cut(base.prompt, min(reused, prompt.tokens))
        if last and last.end == prompt.tokens:
            if last.role == "user":
                return last
            last = _cut(last, last.end - 1)  # a server would continue the assistant's message, not answer
        if last is None and (tokens := min(prompt.opening, prompt.tokens - 1)) > 0:
            shared = Passage(f"opening/{prompt.opening_name}", tokens, [0])
            # A second use of the opening would be reuse that the log does not show.
            last = _Said(None, "system", [self._new(tokens) if prompt.opening_name in openings else shared], tokens)
            openings.add(prompt.opening_name)
        elif last and last.role == "user" and base.prompt:
            was_answered = last.before is base.prompt.before or last.end + prompt.block_tokens > base.prompt.end
            if was_answered and (tokens := min(max(1, base.reply_tokens), prompt.tokens - last.end - 1)):
                last = _Said(last, "assistant", [self._new(tokens)], last.end + tokens)
        rest = self._new(prompt.tokens - (last.end if last else 0))
        if last and last.role == "user":
            return _Said(last.before, "user", [*last.passages, rest], prompt.tokens)
        return _Said(last, "user", [rest], prompt.tokens)

    def _new(self, tokens: int) -> Passage:
        return Passage("history", tokens, [next(self._numbers)])


def _chained(prompt: Sized) -> memoryview:
    """For each block, a key that stands for it and all before it, as not every log's ids do."""
    ids = np.asarray(prompt.blocks, np.uint64)
    return scrambled(scrambled(ids) + np.arange(1, len(ids) + 1, dtype=np.uint64)).cumsum().data


def _cut(history: _Said | None, tokens: int) -> _Said | None:
    """Its first `tokens`. A shorter passage is the start of the longer one."""
    while history and history.start >= tokens:
        history = history.before
    if history is None or history.end <= tokens:
        return history
    passages, left = [], tokens - history.start
    for passage in history.passages:
        if left > 0:
            passages.append(Passage(passage.space, min(left, passage.tokens), passage.numbers))
        left -= passage.tokens
    return _Said(history.before, history.role, passages, tokens)


class Tree:
    """Holds each message once. Adding a prompt gives the index of its last message."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._by_value: dict[tuple[object, ...], int] = {}
        self._by_history: dict[_Said | None, int] = {None: NO_PART}

    def add_messages(self, messages: list[Part]) -> int:
        last = NO_PART
        for message in messages:
            last = self._add(last, message)
        return last

    def add_history(self, history: _Said | None) -> int:
        new = []
        while history and history not in self._by_history:
            new.append(history)
            history = history.before
        last = self._by_history[history]
        for said in reversed(new):
            last = self._by_history[said] = self._add(last, Part(said.role, passages=said.passages))
        return last

    def _add(self, follows: int, part: Part) -> int:
        key: tuple[object, ...] = (follows, part.role, part.content, part.extra)
        for passage in part.passages:
            key += (passage.space, passage.tokens, *(passage.numbers or [id(passage)]))
        index = self._by_value.setdefault(key, len(self.parts))
        if index == len(self.parts):
            self.parts.append(msgspec.structs.replace(part, follows=follows))
        return index
