"""OpenAI's chat completions, which is also the form that a trace holds its requests in."""

from typing import Any

import msgspec

from replay.wire.failure import StreamError
from replay.wire.reply import UNREADABLE, Count, Decoder, Reply, Usage, decode_leniently
from replay.wire.request import BodyOptions, Json, Request, messages_of


def body(request: Request, options: BodyOptions) -> Json:
    return generating(request, options, "messages", messages_of(request, options), options.engine.chat_limit)


def generating(request: Request, options: BodyOptions, prompt_field: str, prompt: Any, limit_field: str) -> Json:
    fields = {"model": request.model or options.model, prompt_field: prompt, limit_field: request.output_tokens}
    if options.force_length:
        for name in options.engine.force:
            fields[name] = request.output_tokens if name == "min_tokens" else True
    if options.engine.takes_temperature:
        fields["temperature"] = 0
    if request.extra:
        fields |= msgspec.json.decode(request.extra)
    fields["stream"] = True
    fields["stream_options"] = {"include_usage": True}
    return fields


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    def output(self) -> str:
        delta = self.delta
        if delta is None:
            return self.text or ""
        content = delta.content or ""
        if not isinstance(content, str):
            content = "".join(_strings(content, ("text", "thinking")))
        if delta.tool_calls or delta.function_call:
            content += "".join(_strings([delta.tool_calls, delta.function_call], ("function", "name", "arguments")))
        # Some servers send the same reasoning under both names.
        return (delta.reasoning or delta.reasoning_content or delta.refusal or "") + content


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Count = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None
    detail: Any = None


class _PlainEvent(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    usage: None = None
    error: None = None


_decode = msgspec.json.Decoder(_Event).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


def _take(reply: Reply, data: bytes) -> str:
    try:
        event = _decode(data)
    except UNREADABLE:
        event = decode_leniently(data, _Event)
    if event.error:
        raise StreamError("error event", data)
    if (usage := event.usage) and (usage.prompt_tokens or usage.completion_tokens):  # all zeros is a placeholder
        details = usage.prompt_tokens_details
        reply.usage = Usage(usage.prompt_tokens, usage.completion_tokens, details.cached_tokens if details else None)
    if not event.choices:
        if event.choices is None and (event.message or event.detail):
            raise StreamError("error event", data)
        return ""
    choice = event.choices[0]
    if choice.finish_reason:
        reply.finish_reason = choice.finish_reason
        if choice.finish_reason in ("error", "abort"):  # vLLM and SGLang abort a request that they drop
            raise StreamError(f"the finish reason is {choice.finish_reason!r}")
    return choice.output()


def _outputs(events: list[bytes]) -> list[str]:
    return ["" if (choice := e.choices[0]).finish_reason else choice.output() for e in map(_decode_plain, events)]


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


DECODER = Decoder(_take, _outputs)
