"""Gives conversations what the recipe adds to them: lengths, shared prefixes, think times and labels."""

import itertools
from collections.abc import Iterator

import msgspec

from replay import units
from replay.compile import draws
from replay.compile.conversation import NO_PART, Conversation, Part, Passage, Tally, Turn
from replay.compile.draws import Stream
from replay.compile.recipe import Traffic
from replay.compile.tenants import stored_headers, with_fields
from replay.errors import setting

_LONG_PAUSE_NS = 300 * 10**9  # a run that waits out a longer one looks hung, so it gets a note
_REPLACED = f"Recorded reply lengths that {setting('output_tokens')} replaced: {{}}."
_DEFAULTED = f"Requests with no recorded reply, whose length is from {setting('default_output_tokens')}: {{}}."
_CAPPED = f"Think times that {setting('max_pause')} shortened: {{}}."
_LONG_PAUSES = f"Think times of over 5 minutes, which a run waits out unless you pass {setting('max_pause', 10)}: {{}}."


def shaped(
    conversations: Iterator[Conversation], traffic: Traffic, stream: Stream, tally: Tally
) -> Iterator[Conversation]:
    if traffic.tool_steps is not None:  # a generated agent has drawn these itself
        traffic = msgspec.structs.replace(traffic, output_tokens=None, think_time=None)
    output_tokens = traffic.output_tokens or traffic.default_output_tokens
    outputs = draws.lengths(output_tokens).draws(stream / "output") if output_tokens else None
    pauses = None if traffic.think_time is None else draws.pauses_ms(traffic.think_time).draws(stream / "think")
    longest_pause_ns = units.as_ns(units.seconds("inf" if traffic.max_pause is None else str(traffic.max_pause)))
    prefixes = _prefixes(traffic, stream)
    is_tenant = bool(traffic.headers or traffic.api_key_env or traffic.extra_body)
    for serial, conversation in enumerate(conversations):
        supplied = []
        for index, turn in enumerate(conversation.turns):
            turn.model, turn.tag = traffic.model or turn.model, traffic.tag or turn.tag
            turn.endpoint = traffic.endpoint or turn.endpoint
            if turn.after is not None:
                turn.after = sorted(set(turn.after))
                if turn.after == ([index - 1] if index else []):  # one spelling for one schedule
                    turn.after = None
            is_recorded = bool(turn.reply or turn.output_tokens)
            if not turn.generates:
                turn.reply, turn.output_tokens = None, 0
            elif outputs and (traffic.output_tokens or not is_recorded):
                if is_recorded:
                    tally.remarks[_REPLACED] += 1
                elif not traffic.output_tokens:
                    tally.remarks[_DEFAULTED] += 1
                turn.reply, turn.output_tokens = None, next(outputs)
                supplied.append(turn)
            if pauses and index:
                turn.think_ns = next(pauses) * 1_000_000
            if turn.think_ns > longest_pause_ns:
                tally.remarks[_CAPPED] += 1
                turn.think_ns = longest_pause_ns
            elif turn.think_ns > _LONG_PAUSE_NS and traffic.max_pause is None and traffic.think_time is None:
                tally.remarks[_LONG_PAUSES] += 1
        if conversation.session_id is None and len(conversation.turns) > 1:
            _stand_in_for_replies(conversation, supplied)
        for index, part in enumerate(conversation.parts):
            for passage in part.generated:
                if not passage.numbers:
                    # Two windows of one log are different traffic, and must not find each other in the cache.
                    passage.space, passage.numbers = f"{passage.space}/{traffic.window}/{index}", [serial]
                passage.space = f"{stream.name}/{passage.space}"
        if prefixes:
            _open_with(conversation, next(prefixes))
        if is_tenant and not traffic.anonymize:  # which drops fields, and so comes first
            mark_as_tenants(conversation, traffic)
        yield conversation


def mark_as_tenants(conversation: Conversation, traffic: Traffic) -> None:
    """Gives its requests the headers and the body fields of its class."""
    headers = stored_headers(traffic.headers, traffic.api_key_env)
    extras = {turn.extra for turn in conversation.turns} if traffic.extra_body else set()
    with_own = {extra: with_fields(extra, traffic.extra_body) for extra in extras}
    for turn in conversation.turns:
        turn.tenant_headers, turn.extra = headers or turn.tenant_headers, with_own.get(turn.extra, turn.extra)


def _stand_in_for_replies(conversation: Conversation, turns: list[Turn]) -> None:
    """Where no reply was recorded, later turns carry generated text of the length that was asked for."""
    parts = conversation.parts
    replies = {}
    for turn in turns:
        after = turn.stop  # the part after its prompt
        if after < len(parts) and parts[after].role == "user" and conversation.before(after) == after - 1:
            replies[after] = Part("assistant", passages=[Passage("reply", turn.output_tokens)])
    if replies:
        conversation.insert(replies)


def _prefixes(traffic: Traffic, stream: Stream) -> Iterator[Passage] | None:
    if traffic.prefix_tokens is None:
        return None
    count, space = traffic.prefixes or 1, stream / "prefix" / traffic.prefix_tokens
    sizes = list(itertools.islice(draws.lengths(traffic.prefix_tokens).draws(space), count))
    picks = draws.picks(count, draws.zipf_exponent(traffic.prefix_pick or "even"), stream / "pick")
    return (Passage(space.name, sizes[pick], [pick], pooled=True) for pick in picks)


def _open_with(conversation: Conversation, prefix: Passage) -> None:
    """Generated prompts begin with the prefix. Recorded ones stay as they are, and get it as their system prompt."""
    systems = {}
    for index, part in enumerate(conversation.parts):
        if conversation.before(index) != NO_PART:
            continue
        if part.passages or (part.role == "system" and not part.extra):
            part.passages.insert(0, prefix)
        else:
            systems[index] = Part("system", passages=[prefix])
    conversation.insert(systems)
    conversation.opening_chars = None
    for turn in conversation.turns:
        turn.input_tokens = 0
