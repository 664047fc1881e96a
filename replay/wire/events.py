"""What the events of all APIs have in common: their counts, and JSON that is not always well formed."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

from replay.wire.failure import StreamError

MOST_TOKENS = 2**31 - 1  # the result's columns are int32
_Event = TypeVar("_Event")
Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)] | None
UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)


class Usage(msgspec.Struct, gc=False, frozen=True):
    """The server's counts, meaning the same on every API. None where it gave none."""

    input_tokens: int | None = None  # the whole prompt
    output_tokens: int | None = None
    cached_tokens: int | None = None  # a part of the prompt
    reasoning_tokens: int | None = None  # a part of the output


class TokenDetails(msgspec.Struct, gc=False):
    """What OpenAI's APIs say beside a count of input or output."""

    cached_tokens: Count = None
    reasoning_tokens: Count = None


class SelfReport(msgspec.Struct, gc=False):
    """What a reply says of how it was served."""

    queue_ns: int | None = None
    prefill_ns: int | None = None  # from leaving the queue to the first token
    decode_ns: int | None = None  # from the first token to the last
    worker: str | None = None


class NotAnEvent(StreamError):
    pass


def decode(data: bytes, kind: type[_Event]) -> _Event:
    """Also takes what msgspec refuses but servers send: broken UTF-8, half a surrogate pair, a count of -1."""
    try:
        return msgspec.json.decode(data, type=kind)
    except UNREADABLE:
        pass
    try:
        return msgspec.convert(json.loads(data.decode(errors="replace"), object_hook=_without_false_counts), kind)
    except UNREADABLE:
        raise NotAnEvent("the server sent something other than this API's JSON", data) from None


def _without_false_counts(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if name.endswith("_tokens"):
            fields[name] = int(value) if type(value) in (int, float) and 0 <= value <= MOST_TOKENS else None
        elif name.endswith("_tokens_details") and not isinstance(value, dict):
            fields[name] = None
    return fields
