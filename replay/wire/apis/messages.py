"""Anthropic's Messages."""

import json
import re
from itertools import takewhile
from typing import Any

import msgspec

from replay.wire.events import MOST_TOKENS, UNREADABLE, Count, Usage, decode
from replay.wire.failure import StreamError
from replay.wire.reply import Decoder, Reply, byte_length
from replay.wire.request import (
    ONLY_IN_CHAT,
    BodyOptions,
    Json,
    RequestLike,
    Untranslatable,
    answered_call,
    calls_in,
    fields_to_translate,
    functions_in,
    generating,
    messages_of,
    reasoning_in,
    text_of,
    unknown,
)

HEADERS = {"anthropic-version": "2023-06-01"}
_SYSTEM_ROLES = ("system", "developer")
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_CACHE_MARK = {"type": "ephemeral"}


def body(request: RequestLike, options: BodyOptions) -> Json:
    messages = messages_of(request)
    system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    if system and len(system) == len(messages):
        raise Untranslatable("a system prompt with no other message")
    fields = generating(request, options, "messages", "messages", _turns(messages[len(system) :]), "max_tokens")
    if text := "\n\n".join(map(text_of, system)):
        fields["system"] = text
    if request.extra:
        _add_fields(fields, fields_to_translate(request, options, ONLY_IN_CHAT))
    if options.mark_cache or fields.get("cache_control"):
        _mark_for_caching(fields)
    fields["stream"] = options.stream
    return fields


def _turns(messages: list[Json]) -> list[Json]:
    turns: list[Json] = []
    results: list[Json] = []  # those that follow one another go in one turn
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            if not results:
                turns.append({"role": "user", "content": results})
            results.append({"type": "tool_result", "tool_use_id": answered_call(message), "content": _content(content)})
            continue
        results = []
        if role == "assistant":
            turns.append({"role": role, "content": _said(message, content)})
        elif role == "user" or role in _SYSTEM_ROLES:
            turns.append({"role": "user" if role == "user" else "system", "content": _content(content)})
        else:
            raise Untranslatable(f"the role `{role}`")
    return turns


def _said(message: Json, content: Any) -> Any:
    reasoning, calls = reasoning_in(message), calls_in(message)
    if not (reasoning or calls):
        return _content(content)
    blocks: list[Json] = [{"type": "thinking", "thinking": reasoning, "signature": ""}] if reasoning else []
    if content:
        blocks += _content(content if isinstance(content, list) else [{"text": content}])
    for call_id, name, arguments in calls:
        try:
            given = msgspec.json.decode(arguments or "{}", type=Json)
        except UNREADABLE:
            raise Untranslatable("a tool call whose arguments are not a JSON object") from None
        blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": given})
    return blocks


def _content(content: Any) -> Any:
    return list(map(_block, content)) if isinstance(content, list) else content


def _block(part: Any) -> Json:
    match part:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"image_url": {"url": str(url)}} if head := _DATA_URL.match(url):
            return {"type": "image", "source": {"type": "base64", "media_type": head[1], "data": url[head.end() :]}}
        case {"image_url": {"url": str(url)}} if not url.startswith("data:"):
            return {"type": "image", "source": {"type": "url", "url": url}}
    raise unknown("a part", part)


def _add_fields(fields: Json, chat: Json) -> None:
    output: Json = {}
    for name, value in chat.items():
        match name, value:
            case "tools", _:
                fields[name] = list(map(_tool, functions_in(value)))
            case "tool_choice", {"function": {"name": chosen}}:
                fields[name] = {"type": "tool", "name": chosen}
            case "tool_choice", "auto" | "none" | "required":
                fields[name] = {"type": "any" if value == "required" else value}
            case "stop", _:
                fields["stop_sequences"] = [value] if isinstance(value, str) else value
            case "response_format", {"json_schema": {"schema": schema}}:
                output["format"] = {"type": "json_schema", "schema": schema}
            case "reasoning_effort", "low" | "medium" | "high" | "xhigh" | "max":
                output["effort"] = value
            case "max_completion_tokens", _:
                fields["max_tokens"] = value
            case "user", _:
                fields["metadata"] = {"user_id": value}
            case ("n" | "stream_options" | "parallel_tool_calls" | "store", _) | ("response_format", {"type": "text"}):
                pass
            case "tool_choice" | "response_format" | "reasoning_effort", _:
                raise Untranslatable(f"this value of `{name}`", name)
            case _:
                fields[name] = value
    if output:
        fields["output_config"] = output
    if chat.get("parallel_tool_calls") is False and fields.get("tools") and chat.get("tool_choice") != "none":
        fields.setdefault("tool_choice", {"type": "auto"})["disable_parallel_tool_use"] = True


def _tool(function: Json) -> Json:
    kept = {name: function[name] for name in ("name", "description", "strict") if function.get(name)}
    return kept | {"input_schema": function["parameters"]}


def _mark_for_caching(fields: Json) -> None:
    """Marks the end of the prompt for the next turn, and the end of its opening for other conversations."""
    fields["cache_control"] = _CACHE_MARK
    if isinstance(fields.get("system"), str):
        fields["system"] = [{"type": "text", "text": fields["system"], "cache_control": _CACHE_MARK}]
    elif fields.get("tools"):
        fields["tools"][-1]["cache_control"] = _CACHE_MARK


_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class _Details(msgspec.Struct, gc=False):
    thinking_tokens: Count = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count = None  # only those neither read from the cache nor written to it
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens: Count = None
    output_tokens_details: _Details | None = None


class _Piece(msgspec.Struct, gc=False):
    """A block, or a delta of a block or of the message."""

    type: str = ""
    name: Any = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    content: list[_Piece] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    error: Any = None


class _Start(msgspec.Struct, gc=False):
    message: _Message


class _BlockStart(msgspec.Struct, gc=False):
    content_block: _Piece | None = None
    index: Any = None


class _Delta(msgspec.Struct, gc=False):
    delta: _Piece
    index: Any = None
    type: str = ""
    usage: _Usage | None = None
    error: None = None


_decode_delta = msgspec.json.Decoder(_Delta).decode


def _take(reply: Reply, data: bytes) -> str | None:
    event = decode(data, _Event)
    if event.error or event.type == "error":
        raise StreamError("error event", data)
    if event.type == "content_block_delta":
        part = decode(data, _Delta)
        piece = part.delta
        if piece.text or piece.partial_json:
            reply.answering = True
        if piece.partial_json:
            reply.calling = True
            reply.note_call(part.index, None, None, piece.partial_json)
        return piece.text or piece.partial_json or piece.thinking or piece.text  # only empty text may be a token
    if event.type == "content_block_start":
        start = decode(data, _BlockStart)
        if (block := start.content_block) and block.type.endswith("tool_use"):
            reply.note_call(start.index, None, block.name, block.input or None)
    elif event.type == "message_start":
        _note_usage(reply, decode(data, _Start).message.usage, final=False)
    elif event.type == "message_delta":
        end = decode(data, _Delta)
        _note_usage(reply, end.usage, final=True)
        _note_stop(reply, end.delta.stop_reason)
    elif event.type == "message_stop":
        reply.done = True
    return None


def _whole(reply: Reply, data: bytes) -> str | None:
    message = decode(data, _Message)
    if message.error:
        raise StreamError("error event", data)
    _note_usage(reply, message.usage, final=True)
    _note_stop(reply, message.stop_reason)
    if message.content is None:
        return None
    for index, block in enumerate(message.content):
        if block.type == "tool_use":
            reply.note_call(index, None, block.name, block.input)
    reply.reasoning_bytes = sum(byte_length(block.thinking or "") for block in message.content)
    return "".join(b.text or b.thinking or (json.dumps(b.input) if b.input else "") for b in message.content)


def _note_stop(reply: Reply, reason: str | None) -> None:
    if reason:
        reply.finish_reason = _FINISH_REASONS.get(reason, reason)


def _note_usage(reply: Reply, usage: _Usage | None, final: bool) -> None:
    """Each count replaces the one before, unless all are a placeholder's zeros. Output is known only at the end."""
    if usage is None:
        return
    parts = [usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens]
    before = reply.kept or [None] * 3
    reply.kept = [old if new is None else new for old, new in zip(before, parts, strict=True)] if any(parts) else before
    output = usage.output_tokens if final and usage.output_tokens is not None else reply.usage.output_tokens
    thinking = (usage.output_tokens_details or _Details()).thinking_tokens
    reply.usage = Usage(min(sum(filter(None, reply.kept)), MOST_TOKENS) or None, output, reply.kept[-1], thinking)


def _outputs(reply: Reply, events: list[bytes]) -> list[str]:
    pieces = [event.delta if event.type == "content_block_delta" else _Piece() for event in map(_decode_delta, events)]
    if reply.answering:
        return ["" if piece.partial_json else piece.text or piece.thinking or "" for piece in pieces]
    return ["" if piece.text or piece.partial_json else piece.thinking or "" for piece in pieces]


DECODER = Decoder(_take, _outputs, _whole, gives_reason=True)
