"""One row of a trace as a Python value. Workers import this, so it leaves pyarrow unloaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import pyarrow as pa


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    role: str
    content: str | None = None
    extra: str | None = None  # JSON of the other fields; it overrides `content`


class Request(msgspec.Struct, gc=False, omit_defaults=True):
    """What a row asks of the server. Its MessagePack form is what `request_hash` covers.

    Add a field only at the end, with None as its default: then no stored hash changes.
    """

    messages: list[Message]
    output_tokens: int
    model: str | None = None
    endpoint: str | None = None
    extra: str | None = None


def requests_in(batch: pa.RecordBatch) -> list[Request]:
    """The request of each row of a batch that `TraceFile.batches` gave."""
    lists = batch["messages"]
    # Whole columns convert several times faster than nested rows do.
    messages = list(map(Message, *(field.to_pylist() for field in lists.flatten().flatten())))
    offsets = lists.offsets.to_pylist()
    first = offsets[0]
    grouped = [messages[offsets[i] - first : offsets[i + 1] - first] for i in range(len(lists))]
    others = (batch[name].to_pylist() for name in Request.__struct_fields__[1:])
    return list(map(Request, grouped, *others))
