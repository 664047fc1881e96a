"""Reads one cell as text, a count or a time, however it was saved, and refuses what could mean two things."""

import functools
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, cast

import dateutil.parser  # type: ignore[import-untyped, unused-ignore]

from replay.compile.draws import MOST_TOKENS
from replay.errors import InputError, setting

MOST_ROW_CHARACTERS = 32 << 20
MOST_DEPTH = 100
TOO_LARGE = f"is over the limit of {MOST_ROW_CHARACTERS >> 20} MiB a row"
TOO_DEEP = f"is nested deeper than the limit of {MOST_DEPTH} levels"

UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"[+-]?[\d.,'’ \xa0\u202f]*\d\.?([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,'’ \xa0\u202f])\d{3}(?P<more>(?P=mark)\d{3})*([.,]\d+)?")
_NANOSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")


class BadRow(Exception):
    """Its text ends the sentence that begins with the row's place."""


class Broken(BadRow):
    """A fault after which the next row cannot be found."""


class CutShort(BadRow):
    """A line that ends in the middle of its row."""


def column(role: str, name: str = "NAME") -> str:
    return setting("columns", f"{role}={name}")


@functools.lru_cache(2048)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def unit_in(name: str) -> str | None:
    """The unit that a column's name states, as in `arrival_ms` or `Time (s)`."""
    stated = re.search(r"(?:[\W_]|(?<=[a-z])(?=[A-Z]))(?i:(ms|us|ns|s)(?:ec|econds)?)\W*$", name)
    return stated[1].lower() if stated else None


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def is_number(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 64 and bool(_NUMBER.fullmatch(value.strip()))
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, list | dict | bytes):
            raise BadRow(f"has {shown(value)} as its {what}, which is not text")
        return "" if is_blank(value) else str(value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= value[error.start] <= "\udcff":  # how the decoder marks a byte that it cannot read
            raise BadRow(f"is not UTF-8 (name the file's encoding, as in {setting('encoding', 'cp1252')})") from None
        raise BadRow(f"has half of a surrogate pair, {value[error.start]!a}, which no server can be sent") from None
    return value


def label(value: Any) -> str | None:
    """An id. 7, 7.0 and "7" are the same one."""
    spelled = text(value, "label").strip()
    is_whole = spelled.endswith(".0") and spelled[:-2].lstrip("-").isdecimal()
    return (spelled[:-2] if is_whole else spelled) or None


def name_in(value: Any) -> str | None:
    """Of a model or a class of traffic, in which "1.0" may be a version."""
    return (text(value, "label").strip() or None) if isinstance(value, str) else label(value)


def inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a cell, in order."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, list | dict):
            pending += reversed(value.values() if isinstance(value, dict) else value)


def nested(value: Any, what: str) -> Any:
    """A list or an object, which tables hold as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow(f"has {shown(value)} as its {what}, which is not JSON") from None


def as_json(fields: dict[str, Any] | list[Any]) -> str | None:
    """Fields that pass through to the server."""
    level: list[Any] = [fields]
    for _ in range(MOST_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in containers for item in items if isinstance(item, list | dict)]
        if not level:
            break
    else:
        raise BadRow(TOO_DEEP)
    try:
        spelled = json.dumps(fields, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        return text(spelled, "JSON") if fields else None
    except (TypeError, ValueError) as error:
        raise BadRow(f"has a value that JSON cannot hold ({error})") from None


def count(value: Any, what: str) -> int:
    if isinstance(value, str) and len(value) < 10 and value.isdecimal():
        value = int(value)
    number = value if type(value) is int else _decimal(value, what, whole=True)
    if not 0 <= number <= MOST_TOKENS or number % 1:
        raise BadRow(f"has {shown(value)} as its {what}, which is not a whole number from 0 to {MOST_TOKENS:,}")
    return int(number)


def _decimal(value: Any, what: str, whole: bool) -> Decimal:
    if is_blank(value):
        raise BadRow(f"has no {what}")
    spelled = str(value).strip()
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(spelled)):
        # With one point or comma, 1.234 is an odd count, and 1,234 a time that could be read either way.
        lone = None if grouped["more"] or grouped[3] else grouped["mark"]
        if lone == ("." if whole else ","):
            raise BadRow(f"has {shown(value)} as its {what}: thousands or decimals? Write plain numbers, like 1234.5")
        if lone != ".":
            spelled = spelled.replace(grouped["mark"], "")
    try:
        if is_number(value) and (number := Decimal(spelled.replace(",", "."))).is_finite():
            return number
    except InvalidOperation:
        pass
    raise BadRow(f"has {shown(value)} as its {what}, which is not a number")


def time_ns(value: Any, unit: str | None, date_order: str | None) -> int:
    """A number in `unit`, or a date. One with no zone is taken as UTC, which is right for the gaps between them."""
    if is_number(value):
        if unit is None:
            raise InputError(
                f"has the time {shown(value)}, which shows no unit. Pass {setting('time_unit')} s, ms, us or ns, "
                f"or to ignore times, {column('time', '')}"
            )
        time = round(_decimal(value, "time", whole=False) * UNIT_NS[unit])
    elif isinstance(value, timedelta):
        time = value // _MICROSECOND * 1000 + getattr(value, "nanoseconds", 0)
    elif is_blank(value):
        raise BadRow("has no time")
    else:
        spelled = str(value).strip()
        date = _date(spelled, date_order)
        beyond = _NANOSECONDS.search(spelled)  # `datetime` stops at microseconds
        time = (date - _EPOCH if date.tzinfo else date.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND * 1000
        time += int(beyond[1].ljust(3, "0")) if beyond else 0
    if abs(time) >= 2**62:
        raise BadRow(f"has the time {shown(value)}, which is out of range (check {setting('time_unit')})")
    return time


def pause_unit(key: str, given: str | None) -> str | None:
    """A bare `delay` is AIPerf's, in milliseconds."""
    return unit_in(key) or given or ("ms" if plain(key) == "delay" else None)


def pause_ns(value: Any, key: str, given_unit: str | None) -> int:
    number, unit = _decimal(value, "delay", whole=False), pause_unit(key, given_unit)
    if number and unit is None:
        raise InputError(f"has the delay {shown(value)}, which shows no unit. Pass {setting('time_unit')} s or ms.")
    if not 0 <= (pause := round(number * UNIT_NS[unit or "s"])) < 2**55:
        raise BadRow(f"has {shown(value)} as its delay, which is not from 0 to a year")
    return pause


def _date(spelled: str, order: str | None) -> datetime:
    try:
        return datetime.fromisoformat(spelled)
    except ValueError:
        pass
    year_first = bool(re.match(r"\d{4}", spelled))
    try:
        # Two readings differ if the text leaves out its date, or leaves open which number is the day.
        first, second = (
            dateutil.parser.parse(
                spelled[:100], default=default, dayfirst=not year_first and guess == "dmy", tzinfos=_zone
            )
            for default, guess in ((datetime(2000, 1, 1), order or "dmy"), (datetime(2000, 3, 3), order or "mdy"))
        )
    except (ValueError, ArithmeticError):
        raise BadRow(f"has {shown(spelled)} as its time, which is no number, nor a date with a known zone") from None
    leading = re.search(r"(?<![\d./:-])(\d\d?)[./-]\d\d?[./-]\d", spelled)
    if order and leading and int(leading[1]) != (first.day if order == "dmy" else first.month):  # dateutil swaps them
        raise BadRow(f"has the date {shown(spelled)}, which cannot be read with {setting('date_order', order)}")
    if first == second:
        return cast(datetime, first)
    if (first.day, first.month) == (second.month, second.day):
        raise InputError(f"has the date {shown(spelled)}: day or month first? Pass {setting('date_order')} dmy or mdy.")
    raise BadRow(f"has {shown(spelled)} as its time, which lacks a date (a spreadsheet may have cut it)")


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(name)  # abbreviations such as CST name several zones
    return offset_s
