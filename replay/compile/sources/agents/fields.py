"""Takes values out of a log's records, whose fields go by several names and often hold JSON in a string."""

import contextlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from replay.compile.sources.bodies import Body, read_body
from replay.compile.sources.chats import generated_text
from replay.compile.sources.logs import block_list, block_numbers
from replay.compile.sources.messages import read_messages
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow, count, is_blank, is_number, name_in, nested, shown, time_ns

_OPTIONS = ("tools", "tool_choice", "response_format", "temperature", "top_p", "stop")
_MARKS_OF_A_CUT = ("litellm_truncated", "redacted-by-litellm", "__REDACTED__", "@@@langfuseMedia:")


def records_in(files: Iterator[File]) -> Iterator[tuple[str, Record]]:
    return (record for file in files for record in file.records)


def in_time_order(file: File, unit: str, reading: Reading) -> list[tuple[int, str, Record]]:
    """The lines of a log that is read as a story, each with its time. One that has none has that of the line before."""
    lines, time = [], 0
    for place, line in file.records:
        with reading.at(place):
            if line.get("timestamp") is not None or line.get("message") or line.get("payload"):
                time = instant_ns(line.get("timestamp"), unit, reading)
            lines.append((time, place, line))
    return sorted(lines, key=lambda line: line[0])


def first(record: Any, names: str) -> Any:
    """The value of the first of `names` that has one. `a.b` is that key, or else the key `b` within `a`."""
    record = unpacked(record)
    for name in names.split() if isinstance(record, dict) else ():
        outer, _, inner = name.partition(".")
        value = first(record.get(outer), inner) if inner and name not in record else record.get(name)
        if not is_blank(value):
            return value
    return None


def unpacked(value: Any) -> Any:
    """What a string of JSON holds. Any other value stays as it is."""
    with contextlib.suppress(BadRow):
        while isinstance(value, str) and value.startswith(("{", "[", '"')):
            value = nested(value, "field")
    return value


def objects(value: Any, what: str) -> list[Record]:
    items = nested(value, what) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in map(unpacked, items)):
        raise BadRow(f"has {shown(value)} as its {what}, which is not a list of objects")
    return [unpacked(item) for item in items]


def name(record: Any, names: str) -> str | None:
    return name_in(first(record, names))


def tokens(record: Any, names: str) -> int | None:
    value = first(record, names)
    return None if value is None else count(value, names.split()[0])


def span_ns(record: Any, names: str, unit: str) -> int | None:
    """A length of time, or a time from some start."""
    if (value := first(record, names)) is None:
        return None
    if not is_number(value) or (span := time_ns(value, unit, None)) < 0:
        raise BadRow(f"has {shown(value)} as its {names.split()[0]}, which is not a number from 0 up")
    return span


def instant_ns(value: Any, unit: str, reading: Reading) -> int:
    """A date, or a number in `unit`. A number that is a date of our times in another unit is taken as that."""
    if is_number(value):
        digits, point, _ = str(value).partition(".")
        other = {10: "s" if point else unit, 13: "ms", 16: "us", 19: "ns"}.get(len(digits), unit)
        unit = other if "15" <= digits[:2] <= "22" else unit
    return time_ns(value, reading.traffic.time_unit or unit, reading.traffic.date_order)


def block_ids(value: Any, input_tokens: int, block_tokens: int, *, all_named: bool = True) -> Sequence[int]:
    ids = block_list(value, input_tokens, block_tokens, all_named=all_named)
    try:
        return array("Q", ids)
    except (TypeError, OverflowError):
        return array("Q", block_numbers(ids, 2**64))


def options(stated: Any, prefix: str = "") -> Record:
    """The fields that shape a reply, out of a log's own list of parameters, which may spell numbers as text."""
    found = {key: unpacked(value) for key in _OPTIONS if (value := first(stated, prefix + key)) is not None}
    with contextlib.suppress(ValueError, TypeError):
        found |= {key: float(found[key]) for key in ("temperature", "top_p") if key in found}
    return found


def whole_body(request: Record, input_tokens: int, reading: Reading, api: str | None = None) -> Body | None:
    """The request that a log kept, or None if it kept only a part: loggers cut, redact and leave out."""
    if first(request, "previous_response_id conversation"):  # the provider holds its history
        return None
    try:
        body = read_body({key: value for key, value in request.items() if not is_blank(value)}, reading, api)
    except BadRow:
        return None
    said = "".join(f"{part.content or ''}{part.extra or ''}" for part in body.parts)
    # No tokenizer makes a token of under two bytes on the whole. The allowance is for what a provider adds.
    is_too_short = input_tokens > len(f"{said}{body.extra}".encode()) / 2 + 500 and "image_url" not in said
    return None if not said or is_too_short or any(mark in said for mark in _MARKS_OF_A_CUT) else body


def reply_text(reply: Any, reading: Reading) -> str | None:
    """All that the model wrote, from a text, its messages, or an API's whole response."""
    reply = unpacked(reply)
    if isinstance(choices := first(reply, "choices"), list) and choices:
        reply = first(choices[0], "message text")
    elif isinstance(reply, dict) and "role" not in reply:
        reply = first(reply, "output")
    if isinstance(reply, str):
        reply = {"role": "assistant", "content": reply}
    try:
        parts = read_messages([reply] if isinstance(reply, dict) else reply, reading)
        said = "\n".join(map(generated_text, parts)).strip()
    except BadRow:
        return None
    return None if any(mark in said for mark in _MARKS_OF_A_CUT) else said or None
