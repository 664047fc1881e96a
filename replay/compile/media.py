"""Requests that are more than a chat's text: batches of texts to embed or rerank, and generated images."""

import base64
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace
from PIL import Image

from replay.compile import draws
from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, Tally, Turn
from replay.compile.draws import Stream
from replay.compile.recipe import Traffic
from replay.errors import InputError, setting

_USUAL_SIZE = "512x512"
_LEAST_SIDE, _MOST_SIDE = 16, 8192  # pixels: at least one patch, and at most what takes some hundred MB to make
_PATCH = 16  # pixels that get one random colour, which makes a JPEG about as large as a photograph's


def with_media(conversations: Iterator[Conversation], traffic: Traffic, stream: Stream) -> Iterator[Conversation]:
    """Generated conversations, as the recipe's endpoint, batch and images make them."""
    key = next((key for key in ("turns", "tool_steps", "images", "with_template") if getattr(traffic, key)), None)
    if key and traffic.endpoint in WITHOUT_OUTPUT:
        raise InputError(f"A request to {traffic.endpoint} is a list of texts and no more. Remove {setting(key)}.")
    if traffic.images and traffic.endpoint == "completions":
        raise InputError(f"Completions take no images. Remove {setting('endpoint', 'completions')}.")
    if traffic.images:
        conversations = _illustrated(conversations, traffic.images, _image_urls(traffic, stream / "images"))
    return batched(conversations, traffic, Tally())


def batched(conversations: Iterable[Conversation], traffic: Traffic, tally: Tally) -> Iterator[Conversation]:
    """For embeddings and rerank, joins consecutive prompts into one request. Rerank takes the first as its query."""
    if traffic.endpoint not in WITHOUT_OUTPUT:
        if traffic.batch:
            raise InputError(
                f"{setting('batch')} counts texts to embed or rerank. Add {setting('endpoint', 'embeddings')}."
            )
        yield from conversations
        return
    queries = 1 if traffic.endpoint == "rerank" else 0
    for is_request, alike in itertools.groupby(conversations, lambda each: each.turns[0].endpoint in WITHOUT_OUTPUT):
        if is_request:
            if traffic.batch:
                tally.say(f"{setting('batch')} leaves whole requests as they are.")
            yield from alike
            continue
        while rows := list(itertools.islice(alike, queries + (traffic.batch or 1))):
            texts = [replace(row.parts[row.turns[0].stop - 1], follows=None) for row in rows]
            first = rows[0].turns[0]
            later_turns = sum(len(row.turns) - 1 for row in rows)
            tally.remarks[f"Later turns, which are no texts for {traffic.endpoint}: {{}}."] += later_turns
            if len(texts) > queries:
                turn = Turn(len(texts), model=first.model, tag=first.tag, endpoint=traffic.endpoint)
                yield Conversation(texts, [turn], rows[0].time_ns)
            else:
                tally.skipped["left over as a query with no document"] += 1


def _illustrated(conversations: Iterator[Conversation], count: int, urls: Iterator[str]) -> Iterator[Conversation]:
    for conversation in conversations:
        for part in (part for part in conversation.parts if part.role == "user"):
            content = [{"type": "image_url", "image_url": {"url": url}} for url in itertools.islice(urls, count)]
            part.extra = json.dumps({"content": content}, separators=(",", ":"))
        yield conversation


def _image_urls(traffic: Traffic, stream: Stream) -> Iterator[str]:
    """Servers cache by an image's content, so each is new unless there is a pool to pick from."""
    size = _size(traffic.image_size or _USUAL_SIZE)
    numbers = draws.picks(traffic.image_pool, None, stream / "pick") if traffic.image_pool else itertools.count()
    return (_image_url(size, stream / size / number) for number in numbers)


def _size(spec: str) -> tuple[int, int]:
    sides = re.fullmatch(r"\s*(\d{1,9})\s*(?:[x×*,]\s*(\d{1,9})\s*)?", spec, re.IGNORECASE)
    width, height = (int(sides[1]), int(sides[2] or sides[1])) if sides else (0, 0)
    if min(width, height) < _LEAST_SIDE or max(width, height) > _MOST_SIDE:
        raise InputError(
            f"{setting('image_size', spec)} is not valid. Write WIDTHxHEIGHT, such as 1024x768, with each from "
            f"{_LEAST_SIDE} to {_MOST_SIDE} pixels."
        )
    return width, height


def _image_url(size: tuple[int, int], stream: Stream) -> str:
    columns, rows = (max(4, side // _PATCH) for side in size)
    colours = np.random.PCG64(stream.key).random_raw(columns * rows * 3).astype(np.uint8)
    image = Image.frombytes("RGB", (columns, rows), colours.tobytes()).resize(size, Image.Resampling.BICUBIC)
    saved = io.BytesIO()
    image.save(saved, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"
