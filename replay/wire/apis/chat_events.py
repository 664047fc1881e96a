"""The shapes of chat's events, with the fields that servers add to them."""

from typing import Any, Generic, Literal, TypeVar

import msgspec

from replay.wire.events import Count, TokenDetails
from replay.wire.request import Json


class ChatDelta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # some servers send the same under both names
    reasoning_details: Any = None  # OpenRouter's and MiniMax's; some send it beside `reasoning`, and some alone
    refusal: str | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: ChatDelta | None = None
    message: ChatDelta | None = None  # of a reply that is not streamed
    text: str | None = None  # of completions
    finish_reason: str | None = None
    logprobs: Any = None
    error: Any = None  # OpenRouter's


class ChatUsage(msgspec.Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: Count = None  # DeepSeek's
    cached_tokens: Count = None  # Moonshot's
    reasoning_tokens: Count = None  # SGLang's


class _Groq(msgspec.Struct, gc=False):
    usage: ChatUsage | None = None
    error: Any = None


class ChatEvent(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    message: Any = None
    detail: Any = None
    x_groq: _Groq | None = None
    metrics: Any = None
    timings: Any = None
    nvext: Any = None


# The narrower shapes of an event that holds output and nothing else. They refuse any other.


class _TextDelta(msgspec.Struct, gc=False):
    content: str
    reasoning: Literal[""] | None = None
    reasoning_content: Literal[""] | None = None
    reasoning_details: tuple[()] | None = None
    tool_calls: tuple[()] | None = None
    function_call: None = None


_D = TypeVar("_D")


class _PlainChoice(msgspec.Struct, Generic[_D], gc=False):
    delta: _D | None = None
    text: str = ""
    finish_reason: None = None
    logprobs: None = None
    error: None = None


class _PlainEvent(msgspec.Struct, Generic[_D], gc=False):
    choices: tuple[_PlainChoice[_D]]
    usage: None = None
    error: None = None
    x_groq: None = None


decode_event = msgspec.json.Decoder(ChatEvent).decode
decode_plain = msgspec.json.Decoder(_PlainEvent[ChatDelta]).decode
decode_text = msgspec.json.Decoder(_PlainEvent[_TextDelta]).decode
