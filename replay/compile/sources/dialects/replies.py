"""What a model answered, in any API's form: its messages, its tool calls, and the server's counts."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from replay.compile.conversation import Part
from replay.compile.sources.dialects.blocks import Translation
from replay.compile.sources.dialects.messages import INSTRUCTING, read_messages, says_something
from replay.compile.sources.values import BadRow, SourceRecord, as_json, first, texts_in, tokens, unpacked


class LoggedUsage(NamedTuple):
    input_tokens: int = 0  # cached ones included
    output_tokens: int | None = None
    cached_tokens: int | None = None
    total_tokens: int | None = None


def read_usage(usage: Any) -> LoggedUsage:
    """The `usage` of a response. Only Anthropic's input leaves out the cached tokens."""
    input_tokens = tokens(usage, "prompt_tokens input_tokens") or 0
    read = tokens(usage, "cache_read_input_tokens")
    if first(usage, "prompt_tokens") is None:
        input_tokens += (read or 0) + (tokens(usage, "cache_creation_input_tokens") or 0)
    cached = tokens(usage, "prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens")
    output_tokens = tokens(usage, "completion_tokens output_tokens")
    return LoggedUsage(input_tokens, output_tokens, read if cached is None else cached, tokens(usage, "total_tokens"))


def read_reply(reply: Any) -> list[Part]:
    """From a text, from messages, or from an API's whole response. Empty if it is none of those."""
    given, reply = reply, unpacked(reply)
    if isinstance(choices := first(reply, "choices"), list) and choices:
        reply = first(choices[0], "message text")
    elif isinstance(reply, dict) and "role" not in reply:
        reply = first(reply, "output message") or (given if isinstance(given, str) and reply else None)
    if isinstance(reply, str):
        reply = {"content": reply}
    messages = [reply] if isinstance(reply, dict) else reply
    if not isinstance(messages, list):
        return []
    spoken = [each if "type" in each else {"role": "assistant"} | each for each in messages if isinstance(each, dict)]
    try:
        parts = read_messages(spoken, Translation(is_log=True))
    except BadRow:
        return []
    return [part for part in parts if part.role == "assistant" and says_something(part)]


def generated_text(reply: Part) -> str:
    """All that the model wrote: its reasoning, its text, and each call's name and arguments."""
    if not reply.extra:
        return reply.content if reply.content and reply.content.strip() else ""
    fields = json.loads(reply.extra)
    tool_calls = fields.get("tool_calls")
    calls = [fields.get("function_call"), *(tool_calls if isinstance(tool_calls, list) else [tool_calls])]
    written = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    texts = texts_in([fields.get("reasoning_content") or fields.get("reasoning"), reply.content, written])
    return "\n".join(each for each in texts if each.strip())


def call_ids(message: Part) -> list[str]:
    return [str(call["id"]) for call in _calls_in(message) if call.get("id")]


def answered_id(message: Part) -> str | None:
    """The id of the call whose result a message is."""
    answered = json.loads(message.extra).get("tool_call_id") if message.role == "tool" and message.extra else None
    return None if answered is None else str(answered)


def begins_with_a_result(messages: Sequence[Part]) -> bool:
    """No whole prompt does, so the call that asked for the result is missing."""
    return next((part.role for part in messages if part.role not in INSTRUCTING), None) == "tool"


def answering(reply: Sequence[Part], then: Sequence[Part]) -> list[Part]:
    """A reply and the messages after it, with a call in the reply for each result: a server refuses one without."""
    results = [each for each in map(answered_id, then[: _leading_results(then)]) if each]
    made = [each for part in reply for each in call_ids(part)]
    if set(results) <= set(made):
        return [*reply, *then]
    calls = _calls_in(reply[-1])
    if len(calls) != len(results):  # else the logger only gave them other ids
        calls = [{"type": "function", "function": {"name": "tool", "arguments": "{}"}}] * len(results)
    fields = json.loads(reply[-1].extra or "{}")
    fields["tool_calls"] = [call | {"id": each} for call, each in zip(calls, results, strict=True)]
    return [*reply[:-1], replace(reply[-1], extra=as_json(fields)), *then]


def _leading_results(messages: Sequence[Part]) -> int:
    return next((index for index, part in enumerate(messages) if part.role != "tool"), len(messages))


def _calls_in(message: Part) -> list[SourceRecord]:
    calls = json.loads(message.extra).get("tool_calls") if message.extra else None
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
