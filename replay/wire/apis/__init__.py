"""The APIs that a trace can be sent over. Each is one file, with its body and its decoder, and one row here."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from replay.errors import setting
from replay.wire.apis import chat, completions, messages, responses, retrieval
from replay.wire.reply import Decoder, Reply
from replay.wire.request import BodyOptions, Json, RequestLike, Untranslatable, fields_of
from replay.wire.whole import Scores, WholeReply


@dataclass(frozen=True)
class Api:
    name: str
    path: str  # after /v1
    body: Callable[[RequestLike, BodyOptions], Json]
    decoder: Decoder | None = None  # None: it generates nothing, and answers with numbers
    end_mark: bytes = b"[DONE]"  # is in a stream's last event, and seldom elsewhere
    key_variable: str = "OPENAI_API_KEY"
    key_header: str | None = None  # holds the key too, beside `Authorization`
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def generates(self) -> bool:
        return self.decoder is not None

    def reply(self, options: BodyOptions, asked_tokens: int = 0) -> Reply:
        if self.decoder is None:
            return Scores(chat.DECODER)
        if options.stream:
            return Reply(self.decoder, asked_tokens, options.engine.counts_cached)
        return WholeReply(self.decoder, asked_tokens, options.engine.counts_cached)


APIS = {
    api.name: api
    for api in (
        Api("chat", "/chat/completions", chat.body, chat.DECODER),
        Api("completions", "/completions", completions.body, chat.DECODER),
        Api("responses", "/responses", responses.body, responses.DECODER, end_mark=b"total_tokens"),
        Api(
            "messages",
            "/messages",
            messages.body,
            messages.DECODER,
            end_mark=b"message_stop",
            key_variable="ANTHROPIC_API_KEY",
            key_header="x-api-key",
            headers=messages.HEADERS,
        ),
        Api("embeddings", "/embeddings", retrieval.embeddings_body),
        Api("rerank", "/rerank", retrieval.rerank_body),
    )
}
_encode = msgspec.json.Encoder().encode


def api_of(request: RequestLike, options: BodyOptions) -> Api:
    return APIS[options.endpoint or request.endpoint or "chat"]


def build_body(request: RequestLike, options: BodyOptions) -> Json:
    """The body of a request that `refusal_of` lets pass."""
    body = api_of(request, options).body(request, options)
    if not (request.extra or options.fields) and body["model"]:  # no field can be None
        return body
    return {name: value for name, value in (body | options.fields).items() if value is not None}


def encode_body(request: RequestLike, options: BodyOptions) -> bytes:
    return _encode(build_body(request, options))


def refusal_of(request: RequestLike, options: BodyOptions) -> str | None:
    """Why the request cannot be measured on its API, and the cure; None if it can."""
    api = api_of(request, options)
    if api.generates and request.output_tokens < 1:
        return f"it asks for no output, which the {api.name} API needs. Pass {setting('endpoint', 'embeddings')}."
    choices = options.fields.get("n", fields_of(request).get("n") if request.extra else None)
    if choices not in (None, 1):
        return (
            f"`n` is {choices}, but the tokens of several replies in one cannot be timed. "
            f"Pass {_without('n')}, and send more requests instead."
        )
    try:
        if api.name != "chat":  # which takes a row as it is
            api.body(request, options)
    except Untranslatable as error:
        cure = f", or leave it out with {_without(error.field)}" if error.field else ""
        return f"the {api.name} API has no place for {error}. Pass {setting('endpoint', 'chat')}{cure}."
    return None


def _without(name: str) -> str:
    return setting("extra_body", json.dumps({name: None}))
