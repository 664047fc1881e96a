"""Reads rows of recorded text: chats in all their spellings, whole requests, instructions and bare prompts."""

import json
from itertools import pairwise
from typing import Any

from replay.compile.conversation import NO_LENGTHS, Conversation, Part, Skip, Turn
from replay.compile.sources.row import Reading, Row
from replay.compile.sources.values import BadRow, as_json, column, count, is_blank, nested, shown, text
from replay.errors import setting

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function-response"), "tool"),
    **{role: role for role in ("system", "developer", "function")},
}
_INSTRUCTING = ("system", "developer")
# Datasets hang their own notes on messages (WildChat: country, hashed_ip), so only the API's fields are sent.
_MESSAGE_FIELDS = {"name", "tool_calls", "tool_call_id", "function_call", "refusal", "reasoning_content", "reasoning"}
_SPOKEN = ("role", "from", "content", "value", "text")
REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format")
_CAPS = ("max_completion_tokens", "max_tokens")
_SET_BY_RUN = {"messages", "prompt", "model", "stream", "stream_options", *_CAPS}


def read_chat(row: Row, reading: Reading) -> Conversation:
    parts = _parts(row.get("messages"), reading)
    if "reply" in row and parts and parts[-1].role != "assistant":
        parts.append(Part("assistant", text(row["reply"], "reply")))
    return _conversation(parts, row, reading)


def read_prompt(row: Row, reading: Reading) -> Conversation:
    prompt = text(row.get("prompt"), "prompt")
    if (context := text(row.get("context"), "input")).strip():
        prompt = f"{prompt}\n\n{context}"
    history = nested(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"has {shown(history)} as its history, which is not a list of pairs")
    said = [text(each, "history") for pair in history for each in pair] + [prompt]
    if not is_blank(row.get("reply")):
        said.append(text(row["reply"], "reply"))
    return _conversation([Part(("user", "assistant")[i % 2], each) for i, each in enumerate(said)], row, reading)


def read_batch(row: Row, reading: Reading) -> Conversation:
    body = nested(row.get("body"), "body")
    if not isinstance(body, dict) or not body.keys() & {"messages", "prompt"}:
        raise BadRow("is not a chat or completions request")
    chat = "messages" in body
    parts = _parts(body["messages"], reading, verbatim=True) if chat else [Part("user", text(body["prompt"], "prompt"))]
    cap = next((body[name] for name in _CAPS if body.get(name) is not None), None)
    conversation = _request(parts, cap, {name: body[name] for name in body if name not in _SET_BY_RUN}, reading)
    conversation.turns[0].endpoint = None if chat else "completions"
    if "model" in body and "model" not in row and not reading.traffic.model:
        reading.tally.remarks[f"Each request's model is its tag; {column('model', 'body.model')} would send it."] = 1
    return conversation


def _conversation(parts: list[Part], row: Row, reading: Reading) -> Conversation:
    if (system := text(row.get("system"), "system prompt")).strip() and not (parts and parts[0].role in _INSTRUCTING):
        parts.insert(0, Part("system", system))
    fields = {name: row[name] for name in REQUEST_FIELDS if not is_blank(row.get(name))}
    if tools := _tools(fields.pop("tools", None)):
        fields["tools"] = tools
    answered = bool(parts) and parts[-1].role == "assistant"
    for length in (row.get("output_tokens"), None if answered else row.get("cap")):
        if not is_blank(length):
            return _request(parts[:-1] if answered else parts, length, fields, reading)
    return _exchanges(parts, as_json(fields), reading)


def _request(parts: list[Part], length: Any, fields: dict[str, Any], reading: Reading) -> Conversation:
    """A row that states its reply's length is one request, history and all."""
    if not any(map(_says_something, parts)):
        raise Skip("without a prompt")
    tokens = 0 if length is None else count(length, "output length")
    if not (tokens or reading.traffic.output_tokens):
        raise Skip("without a reply length", NO_LENGTHS)
    return Conversation(parts, [Turn(len(parts), output_tokens=tokens, extra=as_json(fields))])


def _exchanges(parts: list[Part], extra: str | None, reading: Reading) -> Conversation:
    """A request for the first user turn that has a reply, or for each."""
    every, remarks = reading.traffic.turns == "all", reading.tally.remarks
    asked = [index for index, part in enumerate(parts) if part.role == "user" and _says_something(part)]
    replies = {i: parts[i + 1] for i in asked if i + 1 < len(parts) and parts[i + 1].role == "assistant"}
    said = {i: (part.content or "").strip() and part.content for i, part in replies.items()}
    if every:  # a tool call is a step of the conversation too, and about as long as its JSON
        said = {i: each or replies[i].extra for i, each in said.items()}
    chosen = [index for index in asked if said.get(index)]
    if reading.traffic.output_tokens and (every or not chosen):
        chosen = asked
    if not chosen:
        calls = any(part.extra for part in replies.values())
        reason = "with only a tool call as reply" if calls else "without a reply"
        raise Skip(reason, NO_LENGTHS) if asked else Skip("without a prompt")
    if every:
        remarks["User turns with no reply, which are therefore not requests: {}."] += len(asked) - len(chosen)
        remarks["Replies to tool results, which follow no user turn and are therefore not requests: {}."] += sum(
            before.role in ("tool", "function") and part.role == "assistant" for before, part in pairwise(parts)
        )
    else:
        later = sum(index > chosen[0] for index in asked)
        remarks[f"Later user turns, which only {setting('turns', 'all')} sends: {{}}."] += later
        del chosen[1:]
    if not reading.traffic.output_tokens:
        note = "Replies whose recorded reasoning is not in their output length: {}."
        remarks[note] += sum(_has_reasoning(replies[index]) for index in chosen)
    opening = [part for part in parts[: chosen[0]] if part.role in _INSTRUCTING and _says_something(part)]
    dropped = chosen[0] - len(opening)
    remarks["Conversations whose turns before the first whole exchange were left out: {}."] += dropped > 0
    turns = [Turn(index + 1 - dropped, reply=said.get(index) or None, extra=extra) for index in chosen]
    return Conversation(opening + parts[chosen[0] : chosen[-1] + 1], turns)


def _has_reasoning(reply: Part) -> bool:
    fields = json.loads(reply.extra) if reply.extra and (reply.content or "").strip() else {}
    return bool(fields.get("reasoning") or fields.get("reasoning_content"))


def _says_something(part: Part) -> bool:
    return bool(part.extra or (part.content and not part.content.isspace()))


def _parts(value: Any, reading: Reading, verbatim: bool = False) -> list[Part]:
    messages = nested(value, "messages")
    if not isinstance(messages, list):
        raise BadRow(f"has {shown(value)} as its messages, which is not a list")
    parts: list[Part] = []
    unanswered: list[str] = []  # the ids that we gave to ShareGPT's tool calls
    for message in messages:
        if isinstance(message, str):  # MT-Bench lists its questions alone
            parts.append(Part("user", text(message, "turn")))
            continue
        if not isinstance(message, dict):
            raise BadRow(f"has {shown(message)} as a message")
        message = {key.lower(): item for key, item in message.items()}
        speaker = message.get("role") or message.get("from")
        if speaker is None and (pairs := [key for key in message if key in _ROLES and key != "model"]):
            pairs.sort(key=lambda key: (_ROLES[key] not in _INSTRUCTING, _ROLES[key] != "user"))
            parts += [Part(_ROLES[key], text(message[key], "turn")) for key in pairs]
            continue
        if (role := _ROLES.get(speaker := str(speaker).strip().lower())) is None:
            raise BadRow(f"has a message whose role, {shown(speaker)}, is not one of {', '.join(_ROLES)}")
        content = next((message[key] for key in _SPOKEN[2:] if message.get(key) is not None), None)
        fields = {key: item for key, item in message.items() if key not in _SPOKEN and item not in (None, [])}
        if not verbatim:
            reading.unsent_fields |= fields.keys() - _MESSAGE_FIELDS
            fields = {key: item for key, item in fields.items() if key in _MESSAGE_FIELDS}
        if speaker == "function_call":
            content, fields["tool_calls"] = None, _tool_calls(content, len(parts))
            unanswered = [call["id"] for call in fields["tool_calls"]]
        elif role == "tool" and unanswered:
            fields.setdefault("tool_call_id", unanswered.pop(0))
        if isinstance(content, list):
            fields["content"] = content
            content = "\n".join(
                text(each.get("text"), "text") for each in content if isinstance(each, dict) and "text" in each
            )
        parts.append(Part(role, None if content is None and fields else text(content, "message"), as_json(fields)))
    return parts


def _tool_calls(value: Any, position: int) -> list[dict[str, Any]]:
    """ShareGPT's `function_call` turn in the API's form."""
    calls = nested(value, "function call")
    spelled = []
    for index, call in enumerate(calls if isinstance(calls, list) else [calls]):
        if not isinstance(call, dict) or "name" not in call:
            raise BadRow(f"has {shown(call)} as a function call, which has no name")
        arguments = call.get("arguments") or {}
        arguments = (as_json(arguments) or "{}") if isinstance(arguments, dict) else text(arguments, "arguments")
        function = {"name": call["name"], "arguments": arguments}
        # Nine letters and digits, the only ids that Mistral's templates take.
        spelled.append({"id": f"c{position:05}{index:03}", "type": "function", "function": function})
    return spelled


def _tools(value: Any) -> list[Any]:
    tools = nested(value, "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"has {shown(value)} as its tools, which is not a list of objects")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
