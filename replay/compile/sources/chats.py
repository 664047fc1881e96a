"""Reads rows of recorded text, chats and bare prompts, and chooses which of their turns are requests."""

import json
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from replay.compile.conversation import NO_LENGTHS, WITHOUT_OUTPUT, Conversation, Part, Skip, Turn
from replay.compile.sources.bodies import CAPS, SET_BY_RUN, system_prompt, with_chat_tools
from replay.compile.sources.images import is_image
from replay.compile.sources.messages import INSTRUCTING, is_message, read_messages, says_something
from replay.compile.sources.reading import Reading, Record, Row
from replay.compile.sources.values import BadRow, as_json, column, count, is_blank, nested, shown, text, texts_in
from replay.errors import setting

REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format")
_REPLY_KEYS = ("choices", "message", "content", "text", "answer", "response", "value")
_RESULTS = ("tool", "function")

_CAPPED = (
    "Requests whose only length is a cap such as max_tokens: {}. A cap is no length: each will be made to generate "
    f"that many tokens, where a real reply may be far shorter. {setting('output_tokens')} DIST replaces them."
)
_STEPS_LEFT_OUT = f"Model calls after a tool result were left out: {{}}. {setting('turns', 'calls')} sends them too."
LATER_TURNS = f"Later user turns, which only {setting('turns', 'all')} sends: {{}}."
_REASONING_LEFT_OUT = (
    f"Replies whose recorded reasoning is not in their output length: {{}}. {setting('turns', 'calls')} counts it."
)


def read_chat(row: Row, reading: Reading) -> Conversation:
    parts = read_messages(row.get("messages"), reading, images=_images(row))
    if "reply" in row and parts and parts[-1].role != "assistant":
        parts.append(Part("assistant", reply_in(row["reply"])))
    return _conversation(parts, row, reading)


def read_prompt(row: Row, reading: Reading) -> Conversation:
    asked, passages = text(row.get("prompt"), "prompt"), list(texts_in(row.get("passage")))
    if reading.traffic.endpoint == "rerank" and passages:
        return _retrieval([Part("user", text(each, "passage")) for each in (asked, *passages)], "rerank")
    if (context := _joined(row.get("context"), "input")).strip():
        asked = f"{asked}\n\n{context}"
    # Some datasets have both a finished prompt and what it was made of.
    passage = "\n".join(each for each in passages if each.strip() and each.strip() not in asked)
    choices = _choices(row.get("choices"))
    listed = "" if all(each in asked for each in choices) else "\n".join(choices)
    prompt = "\n\n".join(filter(None, (passage, asked, listed)))
    messages = [*_history(row.get("history")), {"role": "user", "content": prompt}]
    parts = read_messages(messages, reading, images=_images(row))
    states_length = not all(is_blank(row.get(role)) for role in ("output_tokens", "cap"))
    if not is_blank(row.get("reply")):
        parts.append(Part("assistant", reply_in(row["reply"])))
    elif not (states_length or reading.traffic.output_tokens) and (reference := reply_in(row.get("reference"))):
        parts.append(Part("assistant", reference))
    return _conversation(parts, row, reading)


def _joined(value: Any, what: str) -> str:
    return "\n".join(texts_in(value)) if isinstance(value, list | dict) else text(value, what)


def _choices(value: Any) -> list[str]:
    """Of a multiple-choice question. An API's reply also has `choices`, which are objects."""
    if isinstance(value, dict):
        value = value.get("text", list(value.values()) if all(len(key) == 1 for key in value) else None)
    return [str(each) for each in value if isinstance(each, str | int | float)] if isinstance(value, list) else []


def _history(value: Any) -> list[Any]:
    history = [] if is_blank(value) else nested(value, "history")
    if isinstance(history, list) and all(map(is_message, history)):
        return history
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(
            f"has {shown(history)} as its history, not a list of pairs (to ignore it, pass {column('history', '')})"
        )
    return [{"user": asked, "assistant": reply} for asked, reply in history]


def _images(row: Row) -> list[Any]:
    images = row.get("images")
    return [each for each in (images if isinstance(images, list) else [images]) if is_image(each)]


def reply_in(value: Any) -> str:
    """The text of a reply, which may be the first of several, the end of a chat, or inside an API's object."""
    while isinstance(value, list | dict):
        if isinstance(value, list):
            value = value[-1 if is_message(value[-1]) else 0] if value else None
        else:
            value = next((value[key] for key in _REPLY_KEYS if value.get(key)), None)
    return text(value, "reply")


def _conversation(parts: list[Part], row: Row, reading: Reading) -> Conversation:
    if reading.traffic.endpoint in WITHOUT_OUTPUT:
        return _retrieval([part for part in parts if part.role == "user" and says_something(part)][:1])
    parts, answered = with_system_prompt(parts, row, reading), bool(parts) and parts[-1].role == "assistant"
    fields = request_fields(row, reading)
    # Beside a reply, `extra` is a dataset's notes. Beside a bare prompt, it is fields of the request.
    if not answered and isinstance(extra := _object(row.get("extra")), dict):
        row = {"cap": next(filter(None, map(extra.get, CAPS)), None)} | row
        fields |= {name: value for name, value in extra.items() if name not in SET_BY_RUN}
    length, cap = (None if is_blank(row.get(role)) else row[role] for role in ("output_tokens", "cap"))
    is_whole_chat = answered and (length is None or (reading.traffic.turns == "calls" and "session" not in row))
    if is_whole_chat or (length is None and cap is None):
        conversation = exchanges(parts, as_json(fields), reading, reading.traffic.turns)
        if length is not None and len(conversation.turns) == 1:
            conversation.turns[0].reply, conversation.turns[0].output_tokens = None, count(length, "output length")
        return conversation
    tokens = count(cap if length is None else length, "output length")
    reply = parts.pop().content if answered else None
    conversation = request(
        parts, Turn(len(parts), output_tokens=tokens, extra=as_json(fields)), reading, length is None
    )
    if reply and "session" in row:  # the next row's history
        parts.append(Part("assistant", reply))
    return conversation


def _object(value: Any) -> Any:
    return nested(value, "extra fields") if isinstance(value, str) and value.lstrip().startswith('{"') else value


def with_system_prompt(parts: list[Part], row: Row, reading: Reading) -> list[Part]:
    return parts if parts and parts[0].role in INSTRUCTING else system_prompt(row.get("system"), reading) + parts


def request_fields(row: Row, reading: Reading) -> Record:
    return with_chat_tools({name: row[name] for name in REQUEST_FIELDS if not is_blank(row.get(name))}, reading)


def _retrieval(texts: list[Part], endpoint: str | None = None) -> Conversation:
    if not (texts and all(map(says_something, texts))):
        raise Skip("without a prompt")
    return Conversation(texts, [Turn(len(texts), endpoint=endpoint)])


def request(parts: list[Part], turn: Turn, reading: Reading, is_capped: bool) -> Conversation:
    """One request, history and all."""
    if not any(map(says_something, parts)):
        raise Skip("without a prompt")
    if not (turn.output_tokens or turn.reply or turn.endpoint in WITHOUT_OUTPUT or reading.traffic.supplies_lengths):
        raise Skip("without a reply length", NO_LENGTHS)
    reading.tally.warnings[_CAPPED] += is_capped and bool(turn.output_tokens) and not reading.traffic.output_tokens
    return Conversation(parts, [turn])


def exchanges(
    parts: list[Part], extra: str | None, reading: Reading, turns: int | str | None, pauses_ns: Mapping[int, int] = {}
) -> Conversation:
    """A request for the first user turn that has a reply, for `all` of them, or for all of the model's `calls`.

    `pauses_ns` has the time that passed before a message, by its index.
    """
    every, tally = turns in ("all", "calls"), reading.tally
    follows = [part.role for part in parts[1:]] + [None]
    steps = [i for i, part in enumerate(parts) if part.role in _RESULTS and follows[i] in ("assistant", None)]
    asked = [i for i, part in enumerate(parts) if part.role == "user" and says_something(part)]
    if turns == "calls" and asked:
        asked = sorted(asked + [i for i in steps if i > asked[0]])
    said = {i: _reply(parts, i + 1, turns) for i in asked if follows[i] == "assistant"}
    chosen = [index for index in asked if said.get(index)]
    if reading.traffic.supplies_lengths and (every or not chosen):
        chosen = asked
    if not chosen:
        if any(parts[index + 1].extra for index in said):
            raise Skip("with only a tool call as reply", f"Pass {setting('turns', 'calls')}.")
        raise Skip("without a reply", NO_LENGTHS) if asked else Skip("without a prompt")
    if every:
        tally.remarks["Turns with no reply, which are therefore not requests: {}."] += len(asked) - len(chosen)
    else:
        later = sum(index > chosen[0] for index in asked)
        tally.remarks[LATER_TURNS] += later
        del chosen[1:]
    if turns != "calls":
        (tally.warnings if every else tally.remarks)[_STEPS_LEFT_OUT] += sum(follows[i] is not None for i in steps)
        if not reading.traffic.output_tokens:
            tally.remarks[_REASONING_LEFT_OUT] += sum(_hides_reasoning(parts[i + 1]) for i in chosen if said.get(i))
    opening = [part for part in parts[: chosen[0]] if part.role in INSTRUCTING and says_something(part)]
    dropped = chosen[0] - len(opening)
    tally.remarks["Conversations whose turns before the first whole exchange were left out: {}."] += dropped > 0
    requests = [Turn(index + 1 - dropped, reply=said.get(index) or None, extra=extra) for index in chosen]
    for turn, last, index in zip(requests[1:], chosen, chosen[1:], strict=False) if pauses_ns else ():
        turn.think_ns = sum(pauses_ns.get(each, 0) for each in range(last + 1, index + 1))
    return Conversation(opening + parts[chosen[0] :], requests)


def _reply(parts: list[Part], start: int, turns: int | str | None) -> str | None:
    """The text whose tokens are the length to ask for."""
    if turns == "calls":
        replies = takewhile(lambda part: part.role == "assistant", (parts[i] for i in range(start, len(parts))))
        return "\n".join(filter(None, map(generated_text, replies)))
    reply = parts[start]
    if (reply.content or "").strip():
        return reply.content
    return reply.extra if turns == "all" else None  # a tool call is about as long as its JSON


def generated_text(reply: Part) -> str:
    """All that the model wrote: its reasoning, its text, and each call's name and arguments."""
    fields = json.loads(reply.extra or "{}")
    calls = [fields.get("function_call"), *(calls if isinstance(calls := fields.get("tool_calls"), list) else [calls])]
    written = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    texts = texts_in([fields.get("reasoning_content") or fields.get("reasoning"), reply.content, written])
    return "\n".join(each for each in texts if each.strip())


def _hides_reasoning(reply: Part) -> bool:
    fields = json.loads(reply.extra) if reply.extra and (reply.content or "").strip() else {}
    return bool(fields.get("reasoning") or fields.get("reasoning_content"))
