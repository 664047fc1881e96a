"""Embeddings and rerank, which generate nothing. Each message is one text; for rerank the first is the query."""

from dataclasses import replace

from replay.wire.request import (
    BodyOptions,
    Json,
    Request,
    Untranslatable,
    fields_to_translate,
    messages_of,
    salted,
    text_of,
)


def embeddings_body(request: Request, options: BodyOptions) -> Json:
    return _body(request, options, input=_texts(request, options))


def rerank_body(request: Request, options: BodyOptions) -> Json:
    texts = _texts(request, options)
    if len(texts) < 2:
        raise Untranslatable("one message, which would be a query with no documents")
    return _body(request, options, query=texts[0], documents=texts[1:])


def _texts(request: Request, options: BodyOptions) -> list[str]:
    """Each is a prompt of its own, so each gets the salt."""
    if not options.salt:
        return list(map(text_of, messages_of(request, options)))
    return [salted(text, options.salt) for text in _texts(request, replace(options, salt=None))]


def _body(request: Request, options: BodyOptions, **texts: str | list[str]) -> Json:
    fields = fields_to_translate(request, options, lacking=["tools"]) if request.extra else {}
    return {"model": options.model_for(request), **texts, **fields}
