"""OpenAI's chat completions, which is also the form that a trace holds its requests in."""

from typing import Any

import msgspec

from replay.wire.apis.chat_events import ChatDelta, ChatEvent, ChatUsage, decode_event, decode_plain, decode_text
from replay.wire.events import MOST_TOKENS, UNREADABLE, Usage, decode
from replay.wire.failure import StreamError
from replay.wire.reply import Decoder, Reply, byte_length
from replay.wire.request import BodyOptions, Json, RequestLike, fields_of, generating, messages_of
from replay.wire.self_report import note_self_report


def body(request: RequestLike, options: BodyOptions) -> Json:
    messages = messages_of(request)
    if options.engine.needs_content:
        messages = [each | {"content": ""} if each.get("content") is None else each for each in messages]
    fields = generating(request, options, "chat", "messages", messages, options.engine.chat_limit)
    return with_the_rest(fields, request, options)


def with_the_rest(fields: Json, request: RequestLike, options: BodyOptions) -> Json:
    if request.extra:
        fields |= fields_of(request)
        fields.pop("cache_control", None)  # recorded marks, which only Messages has a place for
    fields["stream"] = options.stream
    if options.stream:
        fields["stream_options"] = {"include_usage": True}
    else:
        fields.pop("stream_options", None)
    return fields


def _take(reply: Reply, data: bytes) -> str | None:
    try:
        event = decode_event(data)
    except UNREADABLE:
        event = decode(data, ChatEvent)
    usage, groq = event.usage, event.x_groq
    if event.error or (event.choices is None and (event.message or event.detail)):
        raise StreamError("error event", data)
    if groq:
        if groq.error:
            raise StreamError("error event", msgspec.json.encode(groq))
        usage = usage or groq.usage
    if usage and (usage.prompt_tokens or usage.completion_tokens):  # all zeros is a placeholder
        reply.usage = _counts(usage)
    if event.metrics or event.timings or event.nvext:
        note_self_report(reply, event.metrics, event.timings, event.nvext)
    if not event.choices:
        return None
    choice = event.choices[0]
    if choice.error:
        raise StreamError("error event", msgspec.json.encode(choice.error))
    if choice.finish_reason:
        reply.finish_reason = choice.finish_reason
    delta = choice.delta or (None if reply.streamed else choice.message)
    reasoning, answer = _parts(delta) if delta else ("", choice.text or "")
    if answer:
        reply.answering = True
        if delta and (delta.tool_calls or delta.function_call):
            reply.calling = True
            _note_calls(reply, delta)
    if choice.logprobs:
        reply.logprobs = reply.logprobs or []
        reply.logprobs.append(choice.logprobs)
    if not reply.streamed:
        reply.reasoning_bytes = byte_length(reasoning)
    return reasoning + answer


def _parts(delta: ChatDelta) -> tuple[str, str]:
    """Its reasoning, and its answer."""
    reasoning, answer = delta.reasoning or delta.reasoning_content or "", delta.content or delta.refusal or ""
    if delta.reasoning_details and not reasoning:
        reasoning = "".join(_strings(delta.reasoning_details, ("text", "summary")))
    if not isinstance(answer, str):
        thoughts = [part.get("thinking") for part in answer if isinstance(part, dict)]
        reasoning += "".join(_strings(thoughts, ("text",)))
        answer = "".join(_strings(answer, ("text",)))
    if delta.tool_calls or delta.function_call:
        answer += "".join(_strings([delta.tool_calls, delta.function_call], ("function", "name", "arguments")))
    return reasoning, answer


def _note_calls(reply: Reply, delta: ChatDelta) -> None:
    for position, call in enumerate(delta.tool_calls or [{"function": delta.function_call}]):
        match call:
            case {"function": dict(tool)} | {"custom": dict(tool)}:
                index = position if call.get("index") is None or not reply.streamed else call["index"]
                reply.note_call(index, call.get("id"), tool.get("name"), tool.get("arguments"))


def _counts(usage: ChatUsage) -> Usage:
    prompt, output = usage.prompt_tokens, usage.completion_tokens
    cached = usage.cached_tokens if usage.prompt_cache_hit_tokens is None else usage.prompt_cache_hit_tokens
    reasoning = usage.reasoning_tokens
    if (details := usage.prompt_tokens_details) and details.cached_tokens is not None:
        cached = details.cached_tokens
    if (details := usage.completion_tokens_details) and details.reasoning_tokens is not None:
        reasoning = details.reasoning_tokens
    if reasoning and usage.total_tokens == (prompt or 0) + (output or 0) + reasoning:  # counted apart, as xAI does
        output = (output or 0) + reasoning
    if prompt and cached and cached > prompt:  # counted apart, as by a gateway before Anthropic
        prompt = min(prompt + cached, MOST_TOKENS)
    return Usage(prompt, output, cached, reasoning)


def _outputs(reply: Reply, events: list[bytes]) -> list[str]:
    if answering := reply.answering:
        try:  # most tokens of most runs, with no call of ours for each
            return [c.delta.content if (c := e.choices[0]).delta else c.text for e in map(decode_text, events)]
        except msgspec.ValidationError:
            pass
    choices = [event.choices[0] for event in map(decode_plain, events)]
    if any(c.delta and (c.delta.tool_calls or c.delta.function_call) for c in choices):
        return [""]
    parts = [_parts(choice.delta) if choice.delta else ("", choice.text) for choice in choices]
    return [reasoning + answer if answering or not answer else "" for reasoning, answer in parts]


def _strings(value: Any, under: tuple[str, ...]) -> list[str]:
    """The strings in nested lists and objects, through the keys named."""
    found, stack = [], [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, list):
            stack += reversed(item)
        elif isinstance(item, dict):
            stack += (item.get(key) for key in reversed(under))
    return found


DECODER = Decoder(_take, _outputs, whole=_take)
