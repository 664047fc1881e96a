"""OpenAI's completions: a prompt with no template. Its replies are read as chat's are."""

from replay.wire.apis.chat import generating
from replay.wire.request import BodyOptions, Json, Request, messages_of, text_of


def body(request: Request, options: BodyOptions) -> Json:
    texts = [text_of(m["content"]) for m in messages_of(request, options) if m.get("content") is not None]
    return generating(request, options, "prompt", "\n\n".join(texts), "max_tokens")
