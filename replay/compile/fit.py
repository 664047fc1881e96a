"""Scales generated prompts by one factor, so that every request fits a context and reuses the same share.

A reply keeps its length, since that is what a server decodes. Only one that would take more than half of the room is
cut, and then no further than its own prompt needs.
"""

import math
from collections.abc import Iterable, Iterator

from replay.compile.anonymize import stand_in_tokens
from replay.compile.conversation import Conversation, Part
from replay.errors import InputError, setting
from replay.trace.template import TEMPLATE_TOKENS, TOKENS_A_TURN

_MARKS = TOKENS_A_TURN // 4  # what a usual template puts around each message


def fitting_factor(conversations: Iterable[Conversation], context: int, anonymized: bool) -> float:
    """`anonymized`: whether the text of tools and their calls is generated too."""
    factor = 1.0
    for conversation in conversations:
        of_each_turn = zip(
            conversation.turns,
            _rooms(conversation, context),
            conversation.totals(lambda _: 1),
            conversation.totals(_generated),
            conversation.totals(lambda part: len(part.generated)),
            conversation.totals(lambda part: stand_in_tokens(part.extra) if anonymized else 0),
            strict=True,
        )
        for turn, room, messages, generated, passages, in_calls in of_each_turn:
            if turn.prompt_tokens + turn.output_tokens <= room:
                continue
            generated += in_calls + (stand_in_tokens(turn.extra) if anonymized else 0)
            recorded = turn.prompt_tokens - generated
            left = room - recorded - passages - 1  # each length is rounded up
            if left <= 1 or not generated:
                raise InputError(_cannot_fit(context, messages, recorded, generated, anonymized))
            factor = min(factor, (left - min(turn.output_tokens, left // 2)) / generated)
    return factor


def scale(conversation: Conversation, factor: float) -> None:
    """A shorter passage is still the start of the longer one, so prompts share what they did."""
    before = conversation.totals(_generated)
    for part in conversation.parts:
        for passage in part.generated:
            passage.tokens = math.ceil(passage.tokens * factor)
            passage.block_tokens = passage.block_tokens and passage.block_tokens * factor
    for turn, old, new in zip(conversation.turns, before, conversation.totals(_generated), strict=True):
        turn.input_tokens += new - old


def cut_replies(conversation: Conversation, context: int) -> int:
    """Of a conversation whose prompts fit. Returns how many replies had to be cut."""
    cut = 0
    for turn, room in zip(conversation.turns, _rooms(conversation, context), strict=True):
        if turn.output_tokens and turn.prompt_tokens + turn.output_tokens > room:
            turn.output_tokens = max(1, room - turn.prompt_tokens)
            cut += 1
    return cut


def _rooms(conversation: Conversation, context: int) -> Iterator[int]:
    """For each turn, what its chat template leaves of the context."""
    for index, count in enumerate(conversation.totals(lambda _: 1)):
        yield context - min(TEMPLATE_TOKENS + _MARKS * max(count, 2 * index), context // 4 + _MARKS * count)


def _generated(part: Part) -> int:
    return sum(passage.tokens for passage in part.generated)


def _cannot_fit(context: int, messages: int, recorded: int, generated: int, anonymized: bool) -> str:
    fit, cut = setting("fit_context", context), setting("max_total_tokens")
    if anonymized or (generated and recorded < context // 2):
        return (
            f"A prompt of {messages:,} messages cannot meet {fit}: the marks around them and any tools would fill it. "
            f"Raise it, or end each conversation sooner with {cut}."
        )
    return (
        f"A request with {recorded:,} tokens of recorded text cannot meet {fit}, which scales only generated text. "
        f"Add {setting('anonymize', True)} to generate all text, or keep the requests that fit with {cut}."
    )
