"""Scales generated lengths by one factor, so that every request fits a context and reuses the same share."""

import math
from collections.abc import Iterable

from replay.compile.anonymize import stand_in_tokens
from replay.compile.conversation import Conversation, Part
from replay.errors import InputError, setting
from replay.trace.template import TEMPLATE_TOKENS, TOKENS_A_TURN

_MARKS = TOKENS_A_TURN // 4  # what a usual template puts around each message


def fitting_factor(conversations: Iterable[Conversation], context: int, anonymized: bool) -> float:
    """`anonymized`: whether the text of tools and their calls is generated too."""
    factor = 1.0
    for conversation in conversations:
        sums = (conversation.totals(measure) for measure in (lambda _: 1, _generated, lambda part: len(part.passages)))
        in_calls = conversation.totals(lambda part: stand_in_tokens(part.extra) if anonymized else 0)
        for index, (turn, count, generated, passages, called) in enumerate(
            zip(conversation.turns, *sums, in_calls, strict=True)
        ):
            template = min(TEMPLATE_TOKENS + _MARKS * max(count, 2 * index), context // 4 + _MARKS * count)
            if turn.prompt_tokens + turn.output_tokens + template <= context:
                continue
            generated += called + (stand_in_tokens(turn.extra) if anonymized else 0)
            recorded = turn.prompt_tokens - generated
            room = context - template - recorded - passages - 1  # each length is rounded up
            if room <= 0 or not generated:
                raise InputError(_cannot_fit(context, count, recorded, generated, anonymized))
            factor = min(factor, room / (generated + turn.output_tokens))
    return factor


def scale(conversation: Conversation, factor: float) -> None:
    """A shorter passage is still the start of the longer one, so prompts share what they did."""
    before = conversation.totals(_generated)
    for part in conversation.parts:
        for passage in part.passages:
            passage.tokens = math.ceil(passage.tokens * factor)
            passage.block_tokens = passage.block_tokens and passage.block_tokens * factor
    for turn, old, new in zip(conversation.turns, before, conversation.totals(_generated), strict=True):
        if old:
            turn.input_tokens += new - old
            turn.output_tokens = math.ceil(turn.output_tokens * factor)


def _generated(part: Part) -> int:
    return part.tokens if part.passages else 0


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
