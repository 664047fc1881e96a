"""Makes a prompt new to a server's caches, and leaves the work that it asks for the same.

A prefix cache finds a prompt by its first tokens, so four other words at the start hide all that follows. They come
from a list of words that are each one token, so every salt costs the same. Recorded text gets them in addition:

    What is a monad?          ->  time that box rate What is a monad?

In generated text they take the place of four words, so its length stays exact. There they are also drawn from the
words that they replace. Prompts that began alike then still do, those that did not still do not, and a second salt
does not undo the first:

    pearl oak veto rim cargo  ->  file use left map cargo
    pearl oak veto rim helix  ->  file use left map helix
    siren tab noon elk cargo  ->  step and case work cargo

Servers cache an image by its pixels, wherever it stands in a prompt, so a corner of each is painted over.
Workers import this, so it leaves pyarrow unloaded.
"""

import base64
import io
import re
from collections.abc import Mapping
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from replay.trace.rows import Message, Request

SALT_TOKENS = 4  # words of 6 bits each, so two salts are the same once in 16 million

# Each is one token, alone and after a space, for GPT-2, SmolLM2, BERT and T5.
_WORDS = """
    the and for with that this from not are was but all can one out use new get set time name data type line file list
    page text word case code form group home link map mode order part point port post power rate read right size start
    state step table test top unit value view water work year long left base book box
""".split()  # noqa: SIM905
_PAIRS = [f"{first} {second}" for first in _WORDS for second in _WORDS]

_GENERATED_WORDS = re.compile(r"(?:([a-z]+ [a-z]+ [a-z]+ [a-z]+)|[a-z]+(?: [a-z]+){0,2})(?= |\Z)")
# People do not write 32 words in a row with no capital, no mark and no short word, unless they repeat a few.
_SURELY_GENERATED = re.compile(r"(?:[a-z]{3,12} ){32}")
_FEWEST_DISTINCT = 24  # of those 32: random words seldom repeat, and a padded prompt does little else
_SMALL_WORD = re.compile(r"(?<=\w) (?:the|of|and|to|a|in|is|that|it|for|was|with|as|on)(?= \w)")  # one token each

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_PATCH = 8  # pixels: a JPEG keeps the mean colour of a square of this size


class TextKind(StrEnum):
    """What is known of a trace's text, which decides whether a salt may replace some of it."""

    WORDS = auto()  # generated from random words
    PROSE = auto()  # cut from the prose of `--text`
    UNKNOWN = auto()  # recorded, except where it is surely random words
    KEPT = auto()  # none of it may be replaced

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "TextKind":
        match metadata:
            case {"recipe": {"traffic": [*classes]}} if all(isinstance(each, dict) for each in classes):
                if any(each.get("source") for each in classes):
                    return cls.UNKNOWN
                return cls.PROSE if any(each.get("text") for each in classes) else cls.WORDS
        return cls.UNKNOWN


class Place(NamedTuple):
    """Where a salt goes in a prompt."""

    message: int = 0
    chars: int = 0  # into that message's content
    tools: bool = True  # before the tools as well, which a template may put first


START = Place()


def words_for(key: str) -> str:
    """The words of a salt: the same for the same key."""
    number = xxh3_64_intdigest(key.encode())
    return f"{_PAIRS[number & 4095]} {_PAIRS[number >> 12 & 4095]}"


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
        kind = self.text
        is_generated = kind is _RANDOM or (kind is _UNKNOWN and _is_generated(text))
        if is_generated and (found := _GENERATED_WORDS.match(text)):
            old, rest = found[0], text[found.end() :]
            new = words_for(self.words + old)
            if not found.lastindex:  # there are fewer than four
                new = " ".join(new.split()[: old.count(" ") + 1])
            return new + rest
        if kind is TextKind.PROSE:
            text = _SMALL_WORD.sub("", text, SALT_TOKENS)
        return f"{self.words} {text}" if text else self.words

    def _falls_short(self, text: str, chars: int) -> bool:
        """Whether a message has too few words for a whole salt, which then goes on in the next."""
        return self.text is _RANDOM and text.count(" ", chars) < SALT_TOKENS - 1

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


_RANDOM, _UNKNOWN = TextKind.WORDS, TextKind.UNKNOWN  # for speed: an enum is slow to look in


def _is_generated(text: str) -> bool:
    found = _SURELY_GENERATED.match(text)
    return found is not None and len(set(found[0].split())) >= _FEWEST_DISTINCT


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
