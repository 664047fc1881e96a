"""Makes a prompt new to a server's caches, and leaves the work that it asks for the same.

A text gets four other words at its start, as `salt_words` shows. Here they are put into a request's messages and tools.
Servers cache an image by its pixels, wherever it stands in a prompt, so a corner of each is painted over.
Workers import this, so it leaves pyarrow unloaded.
"""

import base64
import io
import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from replay.trace.rows import Message, Request
from replay.trace.salt_words import SALT_TOKENS, TextKind, salted_text

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_PATCH = 8  # pixels: a JPEG keeps the mean colour of a square of this size


class Place(NamedTuple):
    """Where a salt goes in a prompt."""

    message: int = 0
    chars: int = 0  # into that message's content
    tools: bool = True  # before the tools as well, which a template may put first


START = Place()


class Salt(msgspec.Struct, frozen=True):
    words: str
    text: TextKind

    def in_request(self, request: Request, place: Place = START) -> Request:
        """A prompt that is salted from this place on."""
        messages = list(request.messages)
        chars = place.chars
        for index in range(place.message, len(messages)):
            original = messages[index]
            messages[index] = self._in_message(original, chars)
            if not self._falls_short(original.content or "", chars):
                break
            chars = 0
        extra = request.extra
        if place.tools and extra and '"tools"' in extra:
            extra = _before_tools(extra, self.words)
        return self.in_images(replace(request, messages=messages, extra=extra), place.message)

    def in_each_text(self, request: Request) -> Request:
        """For embeddings and rerank, where each message is a prompt of its own."""
        return replace(request, messages=[self._in_message(message, 0) for message in request.messages])

    def in_images(self, request: Request, first_message: int = 0) -> Request:
        messages = request.messages
        for index in range(first_message, len(messages)):
            if (extra := messages[index].extra) and '"image_url"' in extra:
                painted = replace(messages[index], extra=_with_painted_images(extra, self.words))
                messages = [*messages[:index], painted, *messages[index + 1 :]]
        return request if messages is request.messages else replace(request, messages=messages)

    def in_text(self, text: str) -> str:
        return salted_text(text, self.words, self.text)

    def _falls_short(self, text: str, chars: int) -> bool:
        """Whether a message has too few words for a whole salt, which then goes on in the next."""
        return self.text is TextKind.WORDS and text.count(" ", chars) < SALT_TOKENS - 1

    def _from(self, text: str, chars: int) -> str:
        kept = text[:chars]
        if kept and not kept[-1].isspace():
            kept += " "  # a mark just before a word may join it in one token
        return kept + self.in_text(text[chars:])

    def _in_message(self, message: Message, chars: int) -> Message:
        content = self._from(message.content or "", chars)
        fields = msgspec.json.decode(message.extra) if message.extra and '"content"' in message.extra else {}
        if "content" not in fields:
            return Message(message.role, content, message.extra)
        match fields["content"]:  # which is what is sent
            case [{"text": str(text)} as part, *_]:
                part["text"] = self._from(text, chars if text == message.content else 0)
            case list(parts):
                parts.insert(0, {"type": "text", "text": self.words})
            case text:
                fields["content"] = self.in_text(str(text or ""))
        return Message(message.role, content, _json(fields))


def _json(fields: dict[str, Any]) -> str:
    return msgspec.json.encode(fields).decode()


@lru_cache(256)
def _before_tools(extra: str, words: str) -> str:
    fields = msgspec.json.decode(extra)
    match fields.get("tools"):
        case [{"function": dict(first)}, *_]:
            first["description"] = f"{words} {first.get('description') or ''}".rstrip()
    return _json(fields)


def _with_painted_images(extra: str, words: str) -> str:
    fields = msgspec.json.decode(extra)
    for part in fields["content"] if isinstance(fields.get("content"), list) else ():
        match part:
            case {"image_url": {"url": str(url)} as image}:
                image["url"] = _painted(url, words)
    return _json(fields)


@lru_cache(256)  # each later turn of a conversation holds its images again
def _painted(url: str, words: str) -> str:
    """An image that is only linked to, or that cannot be read, stays as it is."""
    from PIL import Image

    if not (head := _DATA_URL.match(url)):
        return url
    colours = Image.frombytes("RGB", (4, 1), xxh3_128_digest((words + url).encode())[:12])
    saved = io.BytesIO()
    try:
        original = Image.open(io.BytesIO(base64.b64decode(url[head.end() :])))
        image = original.convert("RGBA" if original.has_transparency_data else "RGB")
        image.paste(colours.resize((4 * _PATCH, _PATCH), Image.Resampling.NEAREST))
        tables = getattr(original, "quantization", None)  # of a JPEG, which so keeps its quality and size
        image.save(saved, original.format, compress_level=1, **({"qtables": tables} if tables else {}))
    except (OSError, ValueError, KeyError, Image.DecompressionBombError):
        return url
    return head[0] + base64.b64encode(saved.getvalue()).decode()
