"""Builds each call's prompt from the best that its log has, to the length that the log counted.

What the log holds is kept. What it lacks is taken from the prompt that the call continues, and the rest is generated.
Take a log that has only each call's latest message, with 30 tokens in each:

    call   logged   counted   replayed
    1      a        420       a + 390 generated
    2      b        500       all of prompt 1 | a reply of 20 | b + 30 generated

Generated text goes at the end of a message, so that prompts still share all the logged text that they shared. Only a
hidden opening, which the cached counts show to be shared, goes before the first user message.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replay.compile.conversation import NO_PART, Part, Passage
from replay.compile.sources.call import Call
from replay.compile.sources.counts import Counts, Size, allowance, falls_short, runs_over
from replay.compile.sources.dialects import INSTRUCTING, answering, instructions_in
from replay.compile.sources.histories import Histories, Shared, opening_passage
from replay.compile.tree import Tree, common_start


class Fidelity(enum.Enum):
    """How a replayed prompt stands to the real one. The value is its note."""

    EXACT = ""
    AS_IT_WAS = "Calls whose whole prompt is in the log, and is replayed as it was: {}."
    UNCOUNTED = "Calls whose logged prompt is sent, though the log has no count to check it by: {}."
    WITH_MEDIA = "Calls whose logged prompt is sent, though its images or files keep us from checking its count: {}."
    LONGER = "Calls whose logged prompt is sent, though this tokenizer makes it far longer than the log counted: {}."
    FRAGMENT = "Calls whose history is not in the log, nor its length, so that only what they added is sent: {}."
    COMPLETED = "Calls whose whole prompt is not in the log, so the rest is generated to the recorded length: {}."
    FROM_BLOCKS = "Calls whose text is generated to the recorded lengths and block ids: {}."
    FROM_COUNTS = (
        "Calls whose whole prompt is not in the log, so text is generated to the recorded lengths and reuse: {}."
    )


class _Built(NamedTuple):
    last: int  # the index of its last message
    places: Sequence[int] = ()  # the index of each message that the log has


class Prompts:
    """Of one conversation. Calls are added in order."""

    def __init__(self, counts: Counts, shared: Shared) -> None:
        self.tree, self._counts = Tree(), counts
        self._histories = Histories(self.tree, shared)
        self._built: dict[Call, _Built] = {}
        self._sizes = [Size()]  # of the empty prompt, and of that which ends in each message

    def add(self, call: Call, base: Call | None) -> tuple[int, Fidelity]:
        """The index of the prompt's last message. `base` is the call that it continues."""
        if call.is_exact:
            built, fidelity = self._exact(call, base), Fidelity.EXACT
        elif call.messages is None and (call.blocks or base is None or base in self._histories):
            built = _Built(self._histories.add(call, base))
            fidelity = Fidelity.FROM_BLOCKS if call.blocks else Fidelity.FROM_COUNTS
        else:
            built = self._completed(call, base)
            is_fragment = call.adds and base is None and not call.input_tokens
            fidelity = Fidelity.FRAGMENT if is_fragment else _fidelity(self._size(built.last, call), call)
        self._built[call] = built
        return built.last, fidelity

    def _exact(self, call: Call, base: Call | None) -> _Built:
        if not (call.adds and base):
            return _Built(self.tree.extend([], call.messages or ())[-1])
        reply = base.reply or _generated("assistant", base.output_tokens or 0)
        return _Built(self.tree.extend([self._built[base].last], [*reply, *(call.messages or ())])[-1])

    def _completed(self, call: Call, base: Call | None) -> _Built:
        logged = call.messages or []
        kept, last, new = self._taken_over(call, base) if base else ([], NO_PART, logged)
        size = self._size(last, call, new)
        lacks_history = call.adds and last == NO_PART
        is_whole = not (lacks_history or size.generated or falls_short(size, call))
        gap = 0 if is_whole or size.media else call.input_tokens - size.tokens
        if last == NO_PART:
            new, gap = self._opened(call, new, gap)
        if gap > 0 and new and new[-1].role not in (*INSTRUCTING, "assistant"):
            new = [*new[:-1], _padded(new[-1], Passage("rest", gap))]
        elif gap > 0 or (last == NO_PART and not new):
            new = [*new, *_generated("user", max(1, gap))]
        path = self.tree.extend([last], new)
        # Messages that were not logged have no place, and stand before the last of those that were.
        added = [index for index, part in zip(path[1:], new, strict=True) if not part.passages]
        unplaced = len(logged) - len(kept)
        places = ([last] * unplaced + added)[len(added) :]  # the last `unplaced` of them
        return _Built(path[-1], [*kept, *places])

    def _taken_over(self, call: Call, base: Call) -> tuple[list[int], int, list[Part]]:
        """What a prompt has of its base's: the places of the logged messages, the last index, and what follows."""
        logged, earlier, built = call.messages or [], base.messages or [], self._built[base]
        shared = min(common_start(logged, earlier), len(built.places))
        if call.adds:  # a question may well be asked twice
            shared = min(shared, len(instructions_in(logged)))
        kept, new = list(built.places[:shared]), logged[shared:]
        is_rewritten = len(instructions_in(logged)) < shared < len(earlier)  # the log shows that the history changed
        if call.adds or (self._falls_short(call) and not is_rewritten):
            if shared < len(earlier) and earlier[-1] in new and not call.adds:  # a log of the last few messages
                new = new[new.index(earlier[-1]) + 1 :]
            size = self._size(built.last, call, new)
            room = call.input_tokens - size.tokens
            has_grown = call.input_tokens > base.input_tokens + 1  # by a reply and a question, at the least
            if call.adds or (has_grown and room + allowance(size, call) > 0):
                is_reply_logged = bool(new) and new[0].role == "assistant"
                return kept, built.last, new if is_reply_logged else self._with_reply(call, base, new, room)
        return kept, kept[-1] if kept else NO_PART, logged[shared:]

    def _with_reply(self, call: Call, base: Call, new: list[Part], room: int) -> list[Part]:
        """The base's reply goes before the new messages: as logged if it fits in `room` tokens, or else generated."""
        size = Size(*map(sum, zip(*map(self._counts.of_message, base.reply), strict=True)))
        if base.reply and (not call.input_tokens or size.tokens <= room + allowance(size, call)):
            return answering(base.reply, new)
        tokens = base.output_tokens or room
        if call.input_tokens:
            tokens = min(tokens, room if new else room - 1)
        return answering(_generated("assistant", max(1, tokens)), new)

    def _opened(self, call: Call, messages: list[Part], gap: int) -> tuple[list[Part], int]:
        """The messages of a first call with what they lack at their start, and the gap that this leaves."""
        opening = instructions_in(messages)
        rest = messages[len(opening) :]
        if rest and rest[0].role == "tool" and gap > 0:  # a server takes no result without its call
            rest = [*_generated("user", 1), *answering(_generated("assistant", 1), rest)]
            gap -= 2
        name, cached = call.opening
        hidden = min(cached - self._counts.of_prompt(call, opening).tokens, gap if rest else gap - 1)
        if hidden > 0:
            passage = opening_passage(name, hidden)
            opening[-1:] = [_padded(opening[-1], passage) if opening else Part("system", passages=[passage])]
            gap -= hidden
        return opening + rest, gap

    def _falls_short(self, call: Call) -> bool:
        return call.messages is None or self._counts.is_part(call)

    def _size(self, last: int, call: Call, more: Sequence[Part] = ()) -> Size:
        """Of the prompt that ends at `last`, with further messages and the call's tools."""
        for part in self.tree.parts[len(self._sizes) - 1 :]:
            assert part.follows is not None
            self._sizes.append(self._sizes[part.follows + 1].plus(self._counts.of_message(part)))
        return self._sizes[last + 1].plus(self._counts.of_prompt(call, more))


def _fidelity(size: Size, call: Call) -> Fidelity:
    if not call.input_tokens:
        return Fidelity.UNCOUNTED
    if runs_over(size, call):
        return Fidelity.LONGER
    if size.generated:
        return Fidelity.COMPLETED
    return Fidelity.WITH_MEDIA if size.media else Fidelity.AS_IT_WAS


def _generated(role: str, tokens: int) -> list[Part]:
    return [Part(role, passages=[Passage("reply" if role == "assistant" else "rest", tokens)])] if tokens else []


def _padded(part: Part, passage: Passage) -> Part:
    if part.passages:
        return replace(part, passages=[*part.passages, passage])
    return replace(part, padding=[passage])
