"""Makes more conversations of too few, for `repeat`. `trace.copies` says what a copy is, for this and for a loop."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from replay.compile.conversation import NO_PART, Conversation, Part, message_of
from replay.compile.text.generator import Prose, Words, despite_broken_rule, write_text
from replay.compile.tree import Tree, common_start
from replay.trace.copies import SAMPLE_ROWS, SAMPLE_TOKENS, Copier, SamplePrompt, find_openings
from replay.trace.rows import Message, Request
from replay.trace.salt_words import TextKind

Writer = Callable[[], Words | Prose]


def copies_of(offsets: Sequence[int], get: Callable[[int], Conversation], writer: Writer) -> Iterator[Conversation]:
    """Endless copies of measured conversations, pass after pass. Each pass begins a mean gap after the last one ended.

    A copy's changed messages are still to be measured.
    """
    openings = find_openings(_sample(map(get, offsets), writer))
    span_ns = (get(offsets[-1]).time_ns or 0) - (get(offsets[0]).time_ns or 0)
    for pass_number in itertools.count(1):
        shift_ns = pass_number * span_ns * len(offsets) // max(1, len(offsets) - 1)
        for original in map(get, offsets):
            copy = _copy(original, Copier(openings, _kind_of_text(original, writer)), pass_number, writer)
            copy.time_ns = (original.time_ns or 0) + shift_ns
            yield copy


def _sample(conversations: Iterator[Conversation], writer: Writer) -> Iterator[SamplePrompt]:
    turns = tokens = 0
    for number, conversation in enumerate(conversations):
        chars = conversation.opening_chars or 0
        if pooled := conversation.prefix:
            chars = len(despite_broken_rule(functools.partial(writer().write, [pooled]))[0])
        for turn, (request, _) in zip(conversation.turns, _requests(conversation, writer), strict=True):
            yield SamplePrompt(number, request, chars)
            turns, tokens = turns + 1, tokens + turn.prompt_tokens
            if turns >= SAMPLE_ROWS or tokens >= SAMPLE_TOKENS:
                return


def _copy(original: Conversation, copier: Copier, number: int, writer: Writer) -> Conversation:
    """A message that the copy leaves alone stays as the original describes it, and takes no more room than that."""
    tree, turns = Tree(), []
    latest: dict[str | None, tuple[list[Message], list[int]]] = {}  # each agent's prompt, and its path in the tree
    for turn, (request, indexes) in zip(original.turns, _requests(original, writer), strict=True):
        copied = copier.copy(request, number, turn.generates)
        earlier, path = latest.get(turn.agent, ([], []))
        del path[common_start(earlier, copied.messages) :]
        for at in range(len(path), len(indexes)):
            new = copied.messages[at]
            is_same = new == request.messages[at]
            tree.extend(path, [original.parts[indexes[at]] if is_same else Part(new.role, new.content, new.extra)])
        latest[turn.agent] = copied.messages, path
        tool_tokens = turn.tool_tokens if copied.extra == turn.extra else 0
        turns.append(replace(turn, stop=path[-1] + 1, input_tokens=0, tool_tokens=tool_tokens, extra=copied.extra))
    return replace(original, parts=tree.parts, turns=turns, session_id=None)


def _requests(conversation: Conversation, writer: Writer) -> Iterator[tuple[Request, list[int]]]:
    """Each turn's whole request, and the index of the part that each of its messages is."""
    parts = [replace(part) for part in conversation.parts]
    if any(part.generated for part in parts):
        despite_broken_rule(lambda: write_text(parts, writer()))
    messages = list(map(message_of, parts))
    for turn in conversation.turns:
        indexes, index = [], turn.stop - 1
        while index != NO_PART:
            indexes.append(index)
            index = conversation.before(index)
        indexes.reverse()
        prompt = [messages[index] for index in indexes]
        yield Request(prompt, turn.output_tokens, turn.model, turn.endpoint, turn.extra), indexes


def _kind_of_text(conversation: Conversation, writer: Writer) -> TextKind:
    if not all(part.passages for part in conversation.parts):
        return TextKind.UNKNOWN
    return TextKind.PROSE if isinstance(writer(), Prose) else TextKind.WORDS
