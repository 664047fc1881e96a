"""Generates the prompts of calls whose log has no text: only their lengths, and block ids or cached counts.

Such a prompt must have the logged length, repeat just as much of an earlier prompt as the log says, and still be a chat
that a server takes. It is made in three steps:

1. **What does it repeat?** With block ids: the earlier prompt that has the most of its leading blocks. Without: the
   call that it continues, as far as the server had that cached; or else an opening that other conversations share.
2. **Cut** that earlier prompt after so many tokens.
3. **Fill up.** If the cut is in the earlier prompt's last message or block, a reply as long as the logged one comes
   next. All that is left is the user's next message.

For example, with blocks of 10 tokens and an opening of 20:

    35 tokens, ids 1 2 3, reply of 4      system 20 | user 15
    52 tokens, ids 1 2 3 4 5              system 20 | user 10 | assistant 4 | user 18

The second repeats three blocks, so the first user message is cut at token 30. Its last 5 tokens had no id, and nothing
says that they were sent again.

No text is made here. A message is a list of `Passage`s, and a shorter passage is the start of the longer one with the
same number. Each message links to the one before, so a prompt costs only what it adds.
"""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replay.compile.conversation import NO_PART, Part, Passage
from replay.compile.draws import scrambled
from replay.compile.sources.call import Call
from replay.compile.tree import Tree


@dataclass(eq=False, slots=True)
class _Message:
    """A generated message, which links to the one before and so stands for a whole history."""

    before: "_Message | None"
    role: str
    passages: list[Passage]
    end: int  # tokens in the history

    @property
    def start(self) -> int:
        return self.before.end if self.before else 0


class _Exchange(NamedTuple):
    prompt: _Message | None
    reply_tokens: int


_NOTHING = _Exchange(None, 0)
_Blocks = dict[int, _Exchange]  # the latest call that ended in, or first held, each block


@dataclass
class Shared:
    """What the conversations of one source have in common: a counter that keeps their text apart, and block ids."""

    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    blocks: _Blocks = field(default_factory=dict)


def opening_passage(name: str, tokens: int) -> Passage:
    return Passage(f"opening/{name}", tokens, [0])


class Histories:
    """The generated prompts of one conversation. Calls are added in order."""

    def __init__(self, tree: Tree, shared: Shared) -> None:
        self._tree, self._shared = tree, shared
        self._local_blocks: _Blocks = {}
        self._exchanges: dict[Call, _Exchange] = {}
        self._openers: dict[str, Call] = {}  # the first call that had each opening
        self._openings: set[str] = set()  # those that a prompt holds
        self._indexes: dict[_Message | None, int] = {None: NO_PART}

    def __contains__(self, call: Call) -> bool:
        return call in self._exchanges

    def add(self, call: Call, base: Call | None) -> int:
        """The index of the last message of the call's prompt. `base` is the call that it continues."""
        if call.blocks:
            blocks = self._local_blocks if call.local_blocks else self._shared.blocks
            keys = _block_keys(call)
            known = bisect.bisect_left(keys, True, key=lambda key: key not in blocks)  # leading blocks seen before
            earlier = blocks[keys[known - 1]] if known else _NOTHING
            exchange = self._exchange(call, earlier, known * call.block_tokens)
            new_or_last = keys[min(known, len(keys) - 1) :]
            blocks.update(dict.fromkeys(new_or_last, exchange))
        else:
            exchange = self._exchange(call, *self._repeated(call, base))
        self._exchanges[call] = exchange
        return self._added_to_tree(exchange.prompt)

    def _repeated(self, call: Call, base: Call | None) -> tuple[_Exchange, int]:
        """For a call with no block ids: the exchange whose prompt it repeats, and how many tokens of that."""
        if base:
            has_grown = call.input_tokens >= base.input_tokens
            repeats_it_all = has_grown and (call.resends_history or call.cached_tokens is None)
            reused = base.input_tokens if repeats_it_all else (call.cached_tokens or 0)
            return self._exchanges[base], reused
        name, tokens = call.opening
        if tokens:
            opener = self._openers.setdefault(name, call)
            if opener is not call:
                return self._exchanges[opener], tokens
        return _NOTHING, 0

    def _exchange(self, call: Call, base: _Exchange, reused: int) -> _Exchange:
        return _Exchange(self._history(call, base, reused), call.output_tokens or 0)

    def _history(self, call: Call, base: _Exchange, reused: int) -> _Message:
        """What is reused, then the reply to it, and the rest as the user's next message."""
        length = call.input_tokens
        last = _cut(base.prompt, min(reused, length))
        if last and last.end == length:
            if last.role == "user":
                return last
            last = _cut(last, last.end - 1)  # a server would continue the assistant's message, not answer
        if last is None:
            last = self._opening(call)
        elif last.role == "user":
            last = self._reply(call, base, last) or last
        rest = self._new(length - (last.end if last else 0))
        if last and last.role == "user":  # which goes on, since two in a row are no chat
            return _Message(last.before, "user", [*last.passages, rest], length)
        return _Message(last, "user", [rest], length)

    def _opening(self, call: Call) -> _Message | None:
        """The system prompt of a call that repeats nothing. It leaves a token for the user."""
        name, tokens = call.opening
        tokens = min(tokens, call.input_tokens - 1)
        if tokens <= 0:
            return None
        # A second use of the opening would be reuse that the log does not show.
        passage = self._new(tokens) if name in self._openings else opening_passage(name, tokens)
        self._openings.add(name)
        return _Message(None, "system", [passage], tokens)

    def _reply(self, call: Call, base: _Exchange, question: _Message) -> _Message | None:
        """The reply to the base's prompt, if `question` is its end or nearly so. It leaves a token for the user."""
        assert base.prompt
        in_last_message = question.before is base.prompt.before
        in_last_block = question.end + call.block_tokens > base.prompt.end
        tokens = min(max(1, base.reply_tokens), call.input_tokens - question.end - 1)
        if not (in_last_message or in_last_block) or not tokens:
            return None
        return _Message(question, "assistant", [self._new(tokens)], question.end + tokens)

    def _new(self, tokens: int) -> Passage:
        return Passage("history", tokens, [next(self._shared.numbers)])

    def _added_to_tree(self, history: _Message | None) -> int:
        """Adds the messages that the tree lacks, and gives the index of the last."""
        new = []
        while history and history not in self._indexes:
            new.append(history)
            history = history.before
        last = self._indexes[history]
        for said in reversed(new):
            last = self._indexes[said] = self._tree.add(last, Part(said.role, passages=said.passages))
        return last


def _block_keys(call: Call) -> memoryview:
    """For each block, a key that stands for it and all before it, as not every log's ids do."""
    ids = np.asarray(call.blocks, np.uint64)
    return scrambled(scrambled(ids) + np.arange(1, len(ids) + 1, dtype=np.uint64)).cumsum().data


def _cut(history: _Message | None, tokens: int) -> _Message | None:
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
    return _Message(history.before, history.role, passages, tokens)
