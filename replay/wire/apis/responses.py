"""OpenAI's Responses. Each request holds the whole history, and the server is asked to store none."""

from typing import Any

import msgspec

from replay.wire.events import Count, TokenDetails, Usage, decode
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
from replay.wire.self_report import note_self_report

_LACKING = ("stop", *ONLY_IN_CHAT)


def body(request: RequestLike, options: BodyOptions) -> Json:
    items = [item for message in messages_of(request) for item in _items(message)]
    fields = generating(request, options, "responses", "input", items, "max_output_tokens")
    fields["store"] = False
    if request.extra:
        for name, value in fields_to_translate(request, options, _LACKING).items():
            fields |= _field(name, value)
    fields["stream"] = options.stream
    return fields


def _items(message: Json) -> list[Json]:
    role, content = message["role"], message.get("content") or ""
    if role in ("user", "system", "developer"):
        return [{"role": role, "content": _content(content)}]
    if role == "tool":
        return [{"type": "function_call_output", "call_id": answered_call(message), "output": _content(content)}]
    if role != "assistant":
        raise Untranslatable(f"the role `{role}`")
    items: list[Json] = []
    if reasoning := reasoning_in(message):
        thought = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": thought})
    calls = calls_in(message)
    if content or not calls:  # llama.cpp needs the type, and vLLM takes parts only with an id
        items.append({"type": "message", "role": role, "content": text_of({"content": content})})
    for call_id, name, arguments in calls:  # SGLang's router needs an id, and OpenAI one that begins so
        call = {"id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}
        items.append({"type": "function_call", **call})
    return items


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: Any) -> Json:
    match part:
        case {"text": str(text)}:
            return {"type": "input_text", "text": text}
        case {"image_url": {"url": str(url)} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail") or "auto"}
        case {"file": dict(file)}:
            return {"type": "input_file", **file}
    raise unknown("a part", part)


def _field(name: str, value: Any) -> Json:
    match name, value:
        case "tools", _:  # strict is the default here, and is not in chat
            return {name: [{"type": "function", "strict": False, **function} for function in functions_in(value)]}
        case "tool_choice", {"function": {"name": chosen}}:
            return {name: {"type": "function", "name": chosen}}
        case "response_format", {"json_schema": dict(schema)}:
            return {"text": {"format": {"type": "json_schema", **schema}}}
        case "response_format", _:
            return {"text": {"format": value}}
        case "reasoning_effort", _:
            return {"reasoning": {"effort": value}}
        case "max_tokens" | "max_completion_tokens", _:
            return {"max_output_tokens": value}
        case "n" | "stream_options" | "cache_control", _:
            return {}
    return {name: value}


_CALLS = {f"response.{name}.delta" for name in ("function_call_arguments", "custom_tool_call_input")}
_ANSWERS = {f"response.{name}.delta" for name in ("output_text", "refusal")} | _CALLS
_THOUGHTS = {f"response.{name}.delta" for name in ("reasoning_text", "reasoning_summary_text", "reasoning")}
_OUTPUTS = _ANSWERS | _THOUGHTS
_NO_CALLS = _OUTPUTS - _CALLS
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.cancelled"}


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Text(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str = ""
    summary: list[_Text] | None = None
    content: list[_Text] | None = None
    name: Any = None
    arguments: Any = None


class _Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None
    metrics: Any = None
    nvext: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    error: Any = None


class _End(msgspec.Struct, gc=False):
    response: _Response


class _PlainEvent(msgspec.Struct, gc=False):
    type: str
    delta: str
    error: None = None


_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


def _take(reply: Reply, data: bytes) -> str | None:
    event = decode(data, _Event)
    if event.error or event.type in ("error", "response.error"):
        raise StreamError("error event", data)
    if event.type in _OUTPUTS and isinstance(event.delta, str):
        reply.answering |= event.delta != "" and event.type in _ANSWERS
        reply.calling |= event.delta != "" and event.type in _CALLS
        return event.delta
    if event.type in _ENDS:
        _note_end(reply, decode(data, _End).response, event.type.removeprefix("response."))
    return None


def _whole(reply: Reply, data: bytes) -> str | None:
    response = decode(data, _Response)
    _note_end(reply, response, "completed")
    if response.output is None:
        return None
    texts = []
    for item in response.output:
        texts += [part.text or part.refusal or "" for part in item.content or item.summary or ()]
        texts.append(item.arguments if isinstance(item.arguments, str) else "")
        if item.type == "reasoning":
            reply.reasoning_bytes = sum(map(byte_length, texts))
    return "".join(texts)


def _note_end(reply: Reply, response: _Response, said: str) -> None:
    if (usage := response.usage) and (usage.input_tokens or usage.output_tokens):
        prompt, output = usage.input_tokens_details or TokenDetails(), usage.output_tokens_details or TokenDetails()
        cached = prompt.cached_tokens if reply.counts_cached else prompt.cached_tokens or None
        reply.usage = Usage(usage.input_tokens, usage.output_tokens, cached, output.reasoning_tokens)
    for index, item in enumerate(response.output or ()):
        if item.type == "function_call":
            reply.note_call(index, None, item.name, item.arguments)
    if response.metrics or response.nvext:
        note_self_report(reply, response.metrics, None, response.nvext)
    status = (response.status or said) if said == "completed" else said
    if response.error or status not in ("completed", "incomplete"):
        raise StreamError(f"the response is {status!r}", msgspec.json.encode(response.error) if response.error else b"")
    if status == "incomplete":
        reason = response.incomplete_details and response.incomplete_details.reason
        reply.finish_reason = "length" if reason in ("max_output_tokens", "max_tokens") else reason or status
    else:
        calls = any(item.type.endswith("_call") for item in response.output or ())
        reply.finish_reason = "tool_calls" if calls else "stop"
    reply.done = True


def _outputs(reply: Reply, events: list[bytes]) -> list[str]:
    answers = _OUTPUTS if reply.calling else _NO_CALLS
    kinds = answers if reply.answering else _THOUGHTS
    return [event.delta if event.type in kinds else "" for event in map(_decode_plain, events)]


DECODER = Decoder(_take, _outputs, _whole)
