"""The APIs that a trace can be sent over. Each is one file, with its body and its decoder, and one row here."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from replay.wire.apis import chat, completions
from replay.wire.reply import Decoder, Reply
from replay.wire.request import BodyOptions, Json, Request


@dataclass(frozen=True, slots=True)
class Api:
    name: str
    path: str  # after /v1
    body: Callable[[Request, BodyOptions], Json]
    decoder: Decoder

    def reply(self, options: BodyOptions) -> Reply:
        return Reply(self.decoder)


APIS = {
    api.name: api
    for api in (
        Api("chat", "/chat/completions", chat.body, chat.DECODER),
        Api("completions", "/completions", completions.body, chat.DECODER),
    )
}
_encode = msgspec.json.Encoder().encode


def api_of(request: Request, options: BodyOptions) -> Api:
    return APIS[options.endpoint or request.endpoint or "chat"]


def build_body(request: Request, options: BodyOptions) -> Json:
    body = api_of(request, options).body(request, options)
    body |= options.fields
    if request.extra or options.fields or not body["model"]:  # only then can a field be None
        return {name: value for name, value in body.items() if value is not None}
    return body


def encode_body(request: Request, options: BodyOptions) -> bytes:
    return _encode(build_body(request, options))
