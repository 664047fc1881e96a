"""One row of a trace as a Python value. Workers import this, so it leaves pyarrow unloaded."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple, replace
from xxhash import xxh3_128_hexdigest

if TYPE_CHECKING:
    import pyarrow as pa

_encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    role: str
    content: str | None = None
    extra: str | None = None  # JSON of the other fields; it overrides `content`


class Base(msgspec.Struct, gc=False, array_like=True):
    """What a compact row takes from the whole request of an earlier turn of its session."""

    turn: int
    messages: int  # so many of its messages come first,
    chars: int  # and so much of its next message's content opens the row's own first
    extra: bool  # its further body fields are the row's too, unless that has its own


class Request(msgspec.Struct, gc=False, omit_defaults=True):
    """What a row asks of the server. Its MessagePack form, when whole, is what `request_hash` covers.

    Add a field only at the end, with None as its default: then no stored hash changes.
    """

    messages: list[Message]
    output_tokens: int
    model: str | None = None
    endpoint: str | None = None
    extra: str | None = None
    base: Base | None = None  # if set, the request is not whole


def request_hash(request: Request) -> str:
    return xxh3_128_hexdigest(_encode(request))


def whole(request: Request, base: Request) -> Request:
    """Given the whole request of its base, with which it then shares its messages."""
    taken, own = request.base, request.messages
    assert taken
    if taken.chars and own and taken.messages < len(base.messages):
        opening = (base.messages[taken.messages].content or "")[: taken.chars]
        own = [replace(own[0], content=opening + (own[0].content or "")), *own[1:]]
    extra = request.extra or (base.extra if taken.extra else None)
    return replace(request, messages=base.messages[: taken.messages] + own, extra=extra, base=None)


def compacted(request: Request, base: Request, base_turn: int) -> Request:
    """The inverse of `whole`."""
    pairs = list(zip(request.messages, base.messages, strict=False))
    kept = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    own, chars = request.messages[kept:], 0
    if kept < len(pairs) and (text := own[0].content) and (other := base.messages[kept].content):
        chars = common_length(text, other)
        own[0] = replace(own[0], content=text[chars:])
    shared = request.extra is not None and request.extra == base.extra
    taken = Base(base_turn, kept, chars, shared)
    return replace(request, messages=own, extra=None if shared else request.extra, base=taken)


def common_length(text: str, other: str) -> int:
    """How many characters the two begin with alike. It bisects, since a loop over characters is slow in Python."""
    if text.startswith(other) or other.startswith(text):
        return min(len(text), len(other))
    return bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))


def requests_in(batch: pa.RecordBatch) -> list[Request]:
    """As stored, from a batch of `TraceFile.request_columns`."""
    compact = "added" in batch.schema.names
    lists = batch["added" if compact else "messages"]
    # Whole columns convert several times faster than nested rows do.
    offsets = lists.offsets.to_pylist()
    first = offsets[0]
    fields = lists.values.slice(first, offsets[-1] - first).flatten()
    messages = list(map(Message, *map(_values, fields)))
    grouped = [messages[start - first : end - first] for start, end in pairwise(offsets)]
    others = [_values(batch[name]) for name in ("output_tokens", "model", "endpoint", "extra")]
    if compact:
        bases = zip(*(_values(batch[f"base_{name}"]) for name in Base.__struct_fields__), strict=True)
        others.append([None if t is None else Base(t, kept or 0, chars or 0, bool(e)) for t, kept, chars, e in bases])
    return list(map(Request, grouped, *others))


def columns_of(requests: Sequence[Request], compact: bool) -> dict[str, pa.Array]:
    """The inverse of `requests_in`."""
    import pyarrow as pa

    from replay.trace.schema import KNOWN_FIELDS

    values = {name: [getattr(each, name) for each in requests] for name in Request.__struct_fields__}
    bases = values.pop("base")
    values["messages"] = [list(map(astuple, each)) for each in values["messages"]]
    if compact:
        values["added"], values["messages"] = values["messages"], [None] * len(requests)
        values |= {f"base_{name}": [each and getattr(each, name) for each in bases] for name in Base.__struct_fields__}
    else:  # a later pass of a loop holds no prompt
        values["messages"] = [each or None for each in values["messages"]]
    return {name: pa.array(column, KNOWN_FIELDS[name].type) for name, column in values.items()}


def _values(column: pa.Array) -> list[Any]:
    return [None] * len(column) if column.null_count == len(column) else column.to_pylist()
