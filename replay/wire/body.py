"""The body of a request: a function of its row and the run's options, and of nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from replay.wire.engines import ENGINES, Engine

PATHS = {"chat": "/chat/completions", "completions": "/completions"}


class Message(Protocol):
    role: str
    content: str | None
    extra: str | None


class Request(Protocol):
    """The columns of a trace's row that are sent."""

    output_tokens: int
    model: str | None
    endpoint: str | None
    extra: str | None

    @property
    def messages(self) -> Sequence[Message]: ...


@dataclass(frozen=True)
class BodyOptions:
    model: str | None = None  # for rows that name none
    engine: Engine = ENGINES["generic"]
    endpoint: str | None = None  # overrides the rows'
    force_length: bool = True
    salt: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # laid over all else; None removes a field


def endpoint_of(request: Request, options: BodyOptions) -> str:
    return options.endpoint or request.endpoint or "chat"


def build_body(request: Request, options: BodyOptions) -> dict[str, Any]:
    engine, chat = options.engine, endpoint_of(request, options) == "chat"
    messages = [_spelled_out(message) for message in request.messages]
    if options.salt:
        messages[0]["content"] = _salted(messages[0].get("content"), options.salt)
    body: dict[str, Any] = {"model": request.model or options.model}
    if chat:
        body["messages"] = messages
    else:
        body["prompt"] = "\n\n".join(_text_of(m["content"]) for m in messages if m.get("content") is not None)
    body[engine.chat_limit if chat else "max_tokens"] = request.output_tokens
    if options.force_length:
        for name in engine.force:
            body[name] = request.output_tokens if name == "min_tokens" else True
    if engine.takes_temperature:
        body["temperature"] = 0
    if request.extra:
        body |= msgspec.json.decode(request.extra)
    body["stream"] = True
    body["stream_options"] = {"include_usage": True}
    return {name: value for name, value in (body | options.fields).items() if value is not None}


def _spelled_out(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role}
    if message.content is not None:
        fields["content"] = message.content
    return fields | msgspec.json.decode(message.extra) if message.extra else fields


def _salted(content: Any, salt: str) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": salt}, *content]
    return f"{salt} {content}" if content else salt


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n\n".join(part["text"] for part in content if isinstance(part, dict) and "text" in part)
    return str(content)
