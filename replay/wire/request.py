"""What a body is made of: its row and the run's options, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from replay.wire.engines import ENGINES, Engine

Json = dict[str, Any]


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
    fields: Json = field(default_factory=dict)  # laid over all else; None removes a field


def messages_of(request: Request, options: BodyOptions) -> list[Json]:
    """The messages in chat's form, with the salt before the first."""
    messages = []
    for message in request.messages:
        fields: Json = {"role": message.role}
        if message.content is not None:
            fields["content"] = message.content
        messages.append(fields | msgspec.json.decode(message.extra) if message.extra else fields)
    if options.salt:
        messages[0]["content"] = _salted(messages[0].get("content"), options.salt)
    return messages


def _salted(content: Any, salt: str) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": salt}, *content]
    return f"{salt} {content}" if content else salt


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n\n".join(part["text"] for part in content if isinstance(part, dict) and "text" in part)
    return str(content)
