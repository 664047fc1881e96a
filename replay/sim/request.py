"""Reads a request's body, and decides what the model will answer."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from replay.sim.settings import Settings

VOCABULARY = ("the", "a", "of", "and", "to", "in", "river", "stone", "light", "runs", "holds", "slow", "over", "under")
NATURAL_TOKENS = (16, 256)  # where a reply ends by itself

Length = Annotated[int, msgspec.Meta(ge=1)]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Part(msgspec.Struct):
    text: str = ""


class Message(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None

    def text(self) -> str:
        return " ".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class Body(msgspec.Struct):
    """The fields that matter here; all others are ignored."""

    model: str | None = None
    messages: list[Message] | None = None
    prompt: str | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class Request:
    chat: bool
    model: str
    prompt: list[str]
    cache_salt: str | None
    stream: bool
    stream_usage: bool
    output: Iterator[str]
    output_tokens: int
    finish_reason: str


def read_request(data: bytes, chat: bool, settings: Settings) -> Request:
    try:
        body = msgspec.json.decode(data, type=Body)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The body is not a valid request: {error}.") from None
    model = body.model or settings.models[0]
    if model not in settings.models:
        raise Refusal(404, f"The model `{model}` does not exist. This server has: {', '.join(settings.models)}.")

    prompt = _prompt(body, chat)
    room = settings.context_tokens - len(prompt)
    limit = body.max_completion_tokens or body.max_tokens or max(room, 1)
    if limit > room:
        raise Refusal(
            400,
            f"This model's maximum context length is {settings.context_tokens} tokens, but the request needs "
            f"{len(prompt) + limit}: {len(prompt)} of prompt and {limit} of output.",
        )

    chance = random.Random(" ".join(prompt))
    natural = max(chance.randint(*NATURAL_TOKENS), body.min_tokens)
    length = limit if body.ignore_eos else min(natural, limit)
    return Request(
        chat=chat,
        model=model,
        prompt=prompt,
        cache_salt=body.cache_salt,
        stream=bool(body.stream),
        stream_usage=bool(body.stream_options and body.stream_options.include_usage),
        output=(" " + chance.choice(VOCABULARY) for _ in range(length)),
        output_tokens=length,
        finish_reason="length" if length == limit else "stop",
    )


def _prompt(body: Body, chat: bool) -> list[str]:
    """One token a word, and no chat template."""
    if chat and body.messages:
        return [word for message in body.messages for word in message.text().split()]
    if not chat and body.prompt is not None:
        return body.prompt.split()
    raise Refusal(
        400, "This endpoint needs `messages`, with at least one." if chat else "This endpoint needs `prompt`."
    )
