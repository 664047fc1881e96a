"""The JSON of a reply, whole or as a stream of events."""

import time
import uuid
from typing import Any

import msgspec

from replay.sim.request import Request


class Reply:
    def __init__(self, request: Request) -> None:
        self._request = request
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if request.chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, cached_tokens: int) -> dict[str, Any]:
        choice = self._choice("".join(self._request.output), self._request.finish_reason, role="assistant")
        return self._head | {"choices": [choice], "usage": self._usage(cached_tokens)}

    def opening(self) -> bytes:
        return self._event(choices=[self._choice("", role="assistant")]) if self._request.chat else b""

    def tokens(self, count: int) -> bytes:
        return b"".join(self._event(choices=[self._choice(next(self._request.output))]) for _ in range(count))

    def closing(self, cached_tokens: int) -> bytes:
        finish = self._event(choices=[self._choice("", self._request.finish_reason)])
        usage = self._event(choices=[], usage=self._usage(cached_tokens)) if self._request.stream_usage else b""
        return finish + usage + b"data: [DONE]\n\n"

    def _event(self, **fields: Any) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._head | fields)

    def _choice(self, text: str, finish_reason: str | None = None, **message: str) -> dict[str, Any]:
        key = "delta" if self._request.stream else "message"
        output: dict[str, Any] = {key: message | {"content": text}} if self._request.chat else {"text": text}
        return {"index": 0, **output, "finish_reason": finish_reason}

    def _usage(self, cached_tokens: int) -> dict[str, Any]:
        prompt, output = len(self._request.prompt), self._request.output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
