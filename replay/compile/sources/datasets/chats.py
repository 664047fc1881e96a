"""Reads rows of recorded text, chats and bare prompts, and chooses which of their turns are requests."""

import json
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from replay.compile.conversation import NO_LENGTHS, WITHOUT_OUTPUT, Conversation, Part, Skip, Turn
from replay.compile.sources.advice import SUPPLY_MISSING_LENGTHS, Cure, Refusal
from replay.compile.sources.dialects import (
    CAPS,
    INSTRUCTING,
    SET_BY_RUN,
    generated_text,
    is_image,
    is_message,
    read_messages,
    says_something,
    sendable,
    system_prompt,
    with_chat_tools,
)
from replay.compile.sources.reading import Reading
from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    SourceRow,
    as_json,
    count,
    is_blank,
    nested,
    shown,
    text,
    texts_in,
)
from replay.errors import setting

REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format")
_REPLY_KEYS = ("choices", "message", "content", "text", "answer", "response", "value")
_ONLY_AN_EXCHANGE = {"prompt", "context", "passage", "choices", "messages", "reply", "time", "model", "tag"}
_RESULTS = ("tool", "function")

_SPEAKER_MARK = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
# A cap of a few sentences is one that replies reach, and can add little to them. Larger ones are mostly a default.
_MOST_CAP_AS_LENGTH = 64
_CAPPED = "Requests whose only length is a small cap such as max_tokens, which they will be made to reach: {}."
_STEPS_LEFT_OUT = f"Model calls after a tool result were left out: {{}}. {setting('turns', 'calls')} sends them too."
LATER_TURNS = f"Later user turns, which only {setting('turns', 'all')} sends: {{}}."
_REASONING_LEFT_OUT = (
    f"Replies whose recorded reasoning is not in their output length: {{}}. {setting('turns', 'calls')} counts it."
)


def read_chat(row: SourceRow, reading: Reading) -> Conversation:
    parts = read_messages(row.get("messages"), reading.translation, images=_images(row))
    if parts and parts[-1].role != "assistant":
        if "reply" in row:
            parts.append(Part("assistant", reply_in(row["reply"])))
        elif "reference" in row and not (_states_length(row) or reading.traffic.output_tokens):
            parts.append(Part("assistant", reply_in(row["reference"])))
    return _conversation(parts, row, reading)


def read_transcript(row: SourceRow, reading: Reading) -> Conversation:
    """A chat as one text, in which `Human:` and `Assistant:` begin paragraphs, or as a list."""
    if isinstance(said := row["transcript"], str) and is_transcript(said):
        _, *pieces = _SPEAKER_MARK.split(said)
        said = [{"role": role, "content": each} for role, each in zip(pieces[::2], pieces[1::2], strict=True)]
    return read_chat(row | {"messages": said}, reading)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPEAKER_MARK.match(value))


def read_rounds(row: SourceRow, reading: Reading) -> Conversation:
    """BFCL: a list of messages for each round, and tools whose schemas name Python's types."""
    rounds = nested(row["messages"], "messages")
    if not (isinstance(rounds, list) and all(isinstance(each, list) for each in rounds)):
        raise BadRow(f"has {shown(rounds)} as its rounds, which is not a list of lists")
    tools = nested(row.get("tools"), "tools")
    spelled = as_json([tools] if isinstance(tools, dict) else tools) if isinstance(tools, list | dict) else None
    messages = [message for each in rounds for message in each]
    return read_chat(row | {"messages": messages, "tools": json.loads(spelled or "[]", object_hook=_typed)}, reading)


def _typed(schema: SourceRecord) -> SourceRecord:
    kind = schema.get("type")
    return schema | {"type": _PYTHON_TYPES.get(kind, kind)} if isinstance(kind, str) else schema


def read_prompt(row: SourceRow, reading: Reading) -> Conversation:
    prompt = text(row.get("prompt"), "prompt")
    if not row.keys().isdisjoint(("passage", "context", "choices")):
        passages = list(texts_in(row.get("passage")))
        if reading.traffic.endpoint == "rerank" and passages:
            return _retrieval([Part("user", text(each, "passage")) for each in (prompt, *passages)], "rerank")
        prompt = text(_with_its_material(prompt, passages, row), "prompt")
    if "history" in row or "images" in row:
        messages = [*_history(row.get("history")), {"role": "user", "content": prompt}]
        parts = read_messages(messages, reading.translation, images=_images(row))
    else:
        parts = [Part("user", prompt)]
    if not is_blank(row.get("reply")):
        parts.append(Part("assistant", reply_in(row["reply"])))
    elif not (_states_length(row) or reading.traffic.output_tokens) and (reference := reply_in(row.get("reference"))):
        parts.append(Part("assistant", reference))
    return _conversation(parts, row, reading)


def _with_its_material(asked: str, passages: list[str], row: SourceRow) -> str:
    if (context := _joined(row.get("context"), "input")).strip():
        asked = f"{asked}\n\n{context}"
    # Some datasets have both a finished prompt and what it was made of.
    passage = "\n".join(each for each in passages if each.strip() and each.strip() not in asked)
    choices = _choices(row.get("choices"))
    listed = "" if all(each in asked for each in choices) else "\n".join(choices)
    return "\n\n".join(filter(None, (passage, asked, listed)))


def _states_length(row: SourceRow) -> bool:
    return not (is_blank(row.get("output_tokens")) and is_blank(row.get("cap")))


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
        ignore = Cure.naming("to ignore that column, pass {}", history="")
        raise BadRow(f"has {shown(history)} as its history, not a list of pairs", ignore)
    return [{"user": asked, "assistant": reply} for asked, reply in history]


def _images(row: SourceRow) -> list[Any]:
    if (images := row.get("images")) is None:
        return []
    return [each for each in (images if isinstance(images, list) else [images]) if is_image(each)]


def reply_in(value: Any) -> str:
    """The text of a reply, which may be the first of several, the end of a chat, or inside an API's object."""
    while isinstance(value, list | dict):
        if isinstance(value, list):
            value = value[-1 if is_message(value[-1]) else 0] if value else None
        else:
            value = next((value[key] for key in _REPLY_KEYS if value.get(key)), None)
    return text(value, "reply")


def _conversation(parts: list[Part], row: SourceRow, reading: Reading) -> Conversation:
    if row.keys() <= _ONLY_AN_EXCHANGE and _is_one_exchange(parts) and reading.traffic.endpoint not in WITHOUT_OUTPUT:
        return Conversation(parts, [Turn(1, parts[1].content)])  # the short way to what the rest would give
    if reading.traffic.endpoint in WITHOUT_OUTPUT:
        return _retrieval([part for part in parts if part.role == "user" and says_something(part)][:1])
    answered = bool(parts) and parts[-1].role == "assistant"
    parts = with_system_prompt(parts, row, reading)
    fields = request_fields(row, reading)
    # Beside a reply, `extra` is a dataset's notes. Beside a bare prompt, it is fields of the request.
    if not answered and isinstance(extra := _object(row.get("extra")), dict):
        row = {"cap": next(filter(None, map(extra.get, CAPS)), None)} | row
        fields |= sendable({name: extra[name] for name in extra if name not in SET_BY_RUN}, reading.translation)
    length, cap = (None if is_blank(row.get(role)) else row[role] for role in ("output_tokens", "cap"))
    is_whole_chat = answered and (length is None or (reading.traffic.turns == "calls" and "session" not in row))
    if is_whole_chat or (length is None and cap is None):
        conversation = exchanges(parts, as_json(fields), reading, reading.traffic.turns)
        if length is not None and len(conversation.turns) == 1:
            conversation.turns[0].reply, conversation.turns[0].output_tokens = None, count(length, "output length")
        return conversation
    if length is None:
        tokens = cap_as_length(cap, ".".join(reading.binding.get("cap", ())), reading)
    else:
        tokens = count(length, "output length")
    reply = parts.pop().content if answered else None
    check_request(parts, bool(tokens), reading)
    conversation = Conversation(parts, [Turn(len(parts), output_tokens=tokens, extra=as_json(fields))])
    if reply and "session" in row:  # the next row's history
        parts.append(Part("assistant", reply))
    return conversation


def _is_one_exchange(parts: list[Part]) -> bool:
    if len(parts) != 2:
        return False
    asked, reply = parts
    is_plain = (asked.role, reply.role, reply.extra) == ("user", "assistant", None)
    return is_plain and says_something(asked) and says_something(reply)


def cap_as_length(cap: Any, key: str | None, reading: Reading) -> int:
    """For a request whose only length is a cap, in the column `key`. 0 if the recipe supplies a length instead."""
    tokens = count(cap, "output length")
    if reading.traffic.supplies_lengths or not tokens:
        return 0
    if tokens > _MOST_CAP_AS_LENGTH:
        as_length = Cure.naming("to make each reply as long as its cap, pass {}", output_tokens=key or "")
        raise Refusal(
            f"has no reply, and only a cap of {tokens:,} tokens. A cap is no length: most replies are far shorter",
            SUPPLY_MISSING_LENGTHS,
            *([as_length] if key else []),
        )
    reading.tally.warnings[_CAPPED] += 1
    return tokens


def _object(value: Any) -> Any:
    return nested(value, "extra fields") if isinstance(value, str) and value.lstrip().startswith('{"') else value


def with_system_prompt(parts: list[Part], row: SourceRow, reading: Reading) -> list[Part]:
    if "system" not in row or (parts and parts[0].role in INSTRUCTING):
        return parts
    return system_prompt(row["system"], reading.translation) + parts


def request_fields(row: SourceRow, reading: Reading) -> SourceRecord:
    fields = {name: row[name] for name in REQUEST_FIELDS if name in row and not is_blank(row[name])}
    return fields and sendable(with_chat_tools(fields, reading.translation), reading.translation)


def _retrieval(texts: list[Part], endpoint: str | None = None) -> Conversation:
    if not (texts and all(map(says_something, texts))):
        raise Skip("without a prompt")
    return Conversation(texts, [Turn(len(texts), endpoint=endpoint)])


def check_request(parts: list[Part], has_length: bool, reading: Reading) -> None:
    """Of a row that is one request, history and all."""
    if not any(map(says_something, parts)):
        raise Skip("without a prompt")
    if not (has_length or reading.traffic.supplies_lengths):
        raise Skip("without a reply length", NO_LENGTHS)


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
        told_as = tally.warnings if every else tally.remarks
        told_as[_STEPS_LEFT_OUT] += sum(follows[i] is not None for i in steps)
        if not reading.traffic.output_tokens:
            tally.remarks[_REASONING_LEFT_OUT] += sum(_hides_reasoning(parts[i + 1]) for i in chosen if said.get(i))
    opening = [part for part in parts[: chosen[0]] if part.role in INSTRUCTING and says_something(part)]
    dropped = chosen[0] - len(opening)
    if dropped > 0:
        tally.remarks["Conversations whose turns before the first whole exchange were left out: {}."] += 1
    requests = [Turn(index + 1 - dropped, reply=said.get(index) or None, extra=extra) for index in chosen]
    if pauses_ns:
        for turn, last, index in zip(requests[1:], chosen, chosen[1:], strict=False):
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


def _hides_reasoning(reply: Part) -> bool:
    fields = json.loads(reply.extra) if reply.extra and (reply.content or "").strip() else {}
    return bool(fields.get("reasoning") or fields.get("reasoning_content"))
