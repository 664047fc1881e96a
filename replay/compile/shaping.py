"""Gives conversations what the recipe adds to them: lengths, shared prefixes, think times and labels."""

import itertools
from collections.abc import Iterator

from replay.compile import draws
from replay.compile.conversation import Conversation, Part, Passage, Tally, Turn
from replay.compile.draws import Stream
from replay.compile.recipe import Traffic
from replay.errors import InputError, setting

_MOST_TURNS = 10_000


def generated(traffic: Traffic, stream: Stream) -> Iterator[Conversation]:
    """Endless conversations of user turns alone."""
    sizes = draws.lengths(traffic.input_tokens or 1).draws(stream / "input")
    for turns in draws.lengths(traffic.turns or 1).draws(stream / "turns"):
        if turns > _MOST_TURNS:
            raise InputError(
                f"{setting('turns')} gave a conversation of {turns:,} turns. The limit is {_MOST_TURNS:,}."
            )
        # The lengths name the text, or a trace of long prompts would find a trace of short ones in the cache.
        passages = (Passage(f"{traffic.input_tokens}", size) for size in itertools.islice(sizes, turns))
        parts = [Part("user", passages=[passage]) for passage in passages]
        yield Conversation(parts, [Turn(stop=index + 1) for index in range(turns)])


def shaped(
    conversations: Iterator[Conversation], traffic: Traffic, stream: Stream, tally: Tally
) -> Iterator[Conversation]:
    outputs = draws.lengths(traffic.output_tokens).draws(stream / "output") if traffic.output_tokens else None
    pauses = None if traffic.think_time is None else draws.pauses_ms(traffic.think_time).draws(stream / "think")
    prefixes = _prefixes(traffic, stream)
    for serial, conversation in enumerate(conversations):
        for index, turn in enumerate(conversation.turns):
            if outputs:
                tally.remarks[f"Recorded reply lengths that {setting('output_tokens')} replaced: {{}}."] += bool(
                    turn.reply or turn.output_tokens
                )
                turn.reply, turn.output_tokens = None, next(outputs)
            if pauses and (index or conversation.parent):
                turn.think_ns = next(pauses) * 1_000_000
            turn.model, turn.tag = traffic.model or turn.model, traffic.tag or turn.tag
            turn.endpoint = traffic.endpoint or turn.endpoint
        if outputs and conversation.session_id is None:
            _stand_in_for_replies(conversation)
        for index, part in enumerate(conversation.parts):
            for passage in part.passages:
                if not passage.numbers:
                    # Two windows of one log are different traffic, and must not find each other in the cache.
                    passage.space, passage.numbers = f"{passage.space}/{traffic.window}/{index}", [serial]
                passage.space = (stream / passage.space).name
        if prefixes:
            _open_with(conversation, next(prefixes))
        yield conversation


def _stand_in_for_replies(conversation: Conversation) -> None:
    """Where no reply was recorded, later turns carry generated text of the length that was asked for."""
    for turn in conversation.turns[:-1]:
        if conversation.parts[turn.stop].role == "user":
            conversation.insert(turn.stop, Part("assistant", passages=[Passage("reply", turn.output_tokens)]))


def _prefixes(traffic: Traffic, stream: Stream) -> Iterator[Passage] | None:
    if traffic.prefix_tokens is None:
        return None
    count, space = traffic.prefixes or 1, stream / "prefix" / traffic.prefix_tokens
    sizes = list(itertools.islice(draws.lengths(traffic.prefix_tokens).draws(space), count))
    picks = draws.picks(count, draws.zipf_exponent(traffic.prefix_pick or "even"), stream / "pick")
    return (Passage(space.name, sizes[pick], [pick]) for pick in picks)


def _open_with(conversation: Conversation, prefix: Passage) -> None:
    """Generated prompts begin with the prefix. Recorded ones stay as they are, and get it as their system prompt."""
    for start in sorted({turn.start for turn in conversation.turns}, reverse=True):
        first = conversation.parts[start]
        if first.passages or (first.role == "system" and not first.extra):
            first.passages.insert(0, prefix)
        else:
            conversation.insert(start, Part("system", passages=[prefix]))
    for turn in conversation.turns:
        turn.input_tokens = 0
