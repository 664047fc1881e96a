"""Reads one cell as text, a count or a time, however it was saved, and refuses what could mean two things."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, cast

import dateutil.parser  # type: ignore[import-untyped, unused-ignore]

from replay.compile.draws import MOST_TOKENS
from replay.compile.sources.advice import Cure, Refusal
from replay.errors import setting
from replay.secrets import HIDDEN, is_secret

SourceRecord = dict[str, Any]  # a row as the file has it
SourceRow = dict[str, Any]  # a record's values by their role, such as `prompt`, whatever the file calls them

MOST_ROW_CHARACTERS = 32 << 20  # room for millions of tokens, and small enough to parse in memory
MOST_DEPTH = 100  # far deeper than any real row, and within Python's limit on recursion
TOO_LARGE = f"is over the limit of {MOST_ROW_CHARACTERS >> 20} MiB a row"
TOO_DEEP = f"is nested deeper than the limit of {MOST_DEPTH} levels"

UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_ANY_UNIT = "or whichever of s, ms, us and ns it is in"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"[+-]?[\d.,'’ \xa0\u202f]*\d\.?([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,'’ \xa0\u202f])\d{3}(?P<more>(?P=mark)\d{3})*([.,]\d+)?")
_NAMED_VALUE = re.compile(r"""([\w-]+)(\\*["']?\s*[:=]\s*\\*["']?)[^"'&,{}\[\]]+""")
_LIKE_A_KEY = re.compile(
    r"(?<=Bearer )\S+|(?<=Basic )\S+|\b(sk-|hf_)[\w-]+"
    r"|(?=[\w+-]*\d)(?=[\w+-]*[A-Za-z])[\w+-]{20,}"  # a long run of both letters and digits
)
_NANOSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")


class BadRow(Exception):
    """Its text ends the sentence that begins with the row's place."""

    def __init__(self, fault: str, *cures: Cure) -> None:
        super().__init__(fault)
        self.cures = cures


class Broken(BadRow):
    """A fault after which the next row cannot be found."""


class CutShort(BadRow):
    """A line that ends in the middle of its row."""


@functools.lru_cache(2048)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


@functools.lru_cache(1024)
def snake(key: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|ID)", " ", key[:200]))).lower()


def unit_in(name: str) -> str | None:
    """The unit that a column's name states, as in `arrival_ms` or `Time (s)`."""
    stated = re.search(r"(?:[\W_]|(?<=[a-z])(?=[A-Z]))(?i:(ms|us|ns|s)(?:ec|econds)?)\W*$", name)
    return stated[1].lower() if stated else None


def shown(value: Any) -> str:
    """The start of a value, for a message. A bad row may hold a key, in a field or in text that is not even JSON."""
    text = _NAMED_VALUE.sub(_unless_secret, repr(value)[:400])
    text = _LIKE_A_KEY.sub(HIDDEN, text)
    return text if len(text) <= 60 else text[:57] + "..."


def _unless_secret(named: re.Match[str]) -> str:
    return named[1] + named[2] + HIDDEN if is_secret(named[1]) else named[0]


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
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= value[error.start] <= "\udcff":  # how the decoder marks a byte that it cannot read
            raise BadRow(
                "is not UTF-8", Cure("pass {}", {"encoding": "cp1252"}, "or the encoding that it has")
            ) from None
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
        value = pending.pop()
        if isinstance(value, str):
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


def unpacked(value: Any) -> Any:
    """What a string of JSON holds. Any other value stays as it is."""
    with contextlib.suppress(BadRow):
        while isinstance(value, str) and value.startswith(("{", "[", '"')):
            value = nested(value, "field")
    return value


def first(record: Any, names: str) -> Any:
    """The value of the first of `names` that has one. `a.b` is that key, or else the key `b` within `a`."""
    record = record if isinstance(record, dict) else unpacked(record)
    for name in names.split() if isinstance(record, dict) else ():
        outer, _, inner = name.partition(".")
        value = first(record.get(outer), inner) if inner and name not in record else record.get(name)
        if not is_blank(value):
            return value
    return None


def tokens(record: Any, names: str) -> int | None:
    value = first(record, names)
    return None if value is None else count(value, names.split()[0])


def as_json(fields: dict[str, Any] | list[Any]) -> str | None:
    """Fields that pass through to the server."""
    if not fields:
        return None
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
        return text(spelled, "JSON")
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


def unit_of_date(number: Any) -> str | None:
    """The unit in which a number is a date from 2017 to 2042, if there is one."""
    digits = str(number).strip().partition(".")[0]
    return {10: "s", 13: "ms", 16: "us", 19: "ns"}.get(len(digits)) if "15" <= digits[:2] <= "22" else None


def time_ns(value: Any, unit: str | None, date_order: str | None) -> int:
    """A number in `unit`, or a date. One with no zone is taken as UTC, which is right for the gaps between them."""
    if type(value) is int and unit:
        time = value * UNIT_NS[unit]
    elif is_number(value):
        if unit is None:
            raise Refusal(
                f"has the time {shown(value)}, which shows no unit",
                Cure("pass {}", {"time_unit": unit_of_date(value) or "s"}, _ANY_UNIT),
                Cure.naming("to ignore times, {}", time=""),
            )
        time = round(_decimal(value, "time", whole=False) * UNIT_NS[unit])
    elif isinstance(value, timedelta):
        time = value // _MICROSECOND * 1000
    elif is_blank(value):
        raise BadRow("has no time")
    else:
        spelled = str(value).strip()
        date = _date(spelled, date_order)
        beyond = _NANOSECONDS.search(spelled)  # `datetime` stops at microseconds
        if not date.tzinfo:
            date = date.replace(tzinfo=UTC)
        time = (date - _EPOCH) // _MICROSECOND * 1000
        if beyond:
            time += int(beyond[1].ljust(3, "0"))
    if abs(time) >= 2**62:
        raise BadRow(f"has the time {shown(value)}, which is out of range (check {setting('time_unit')})")
    return time


def pause_unit(key: str, given: str | None) -> str | None:
    """A bare `delay` is AIPerf's, in milliseconds."""
    return unit_in(key) or given or ("ms" if plain(key) == "delay" else None)


def pause_ns(value: Any, key: str, given_unit: str | None) -> int:
    number, unit = _decimal(value, "delay", whole=False), pause_unit(key, given_unit)
    if number and unit is None:
        cure = Cure("pass {}", {"time_unit": "s"}, _ANY_UNIT)
        raise Refusal(f"has the delay {shown(value)}, which shows no unit", cure)
    pause = round(number * UNIT_NS[unit or "s"])
    if not 0 <= pause < 2**55:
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
        one, other = (
            dateutil.parser.parse(
                spelled[:100], default=default, dayfirst=not year_first and guess == "dmy", tzinfos=_zone
            )
            for default, guess in ((datetime(2000, 1, 1), order or "dmy"), (datetime(2000, 3, 3), order or "mdy"))
        )
    except (ValueError, ArithmeticError):
        raise BadRow(f"has {shown(spelled)} as its time, which is no number, nor a date with a known zone") from None
    leading = re.search(r"(?<![\d./:-])(\d\d?)[./-]\d\d?[./-]\d", spelled)
    if order and leading and int(leading[1]) != (one.day if order == "dmy" else one.month):  # dateutil swaps them
        raise BadRow(f"has the date {shown(spelled)}, which cannot be read with {setting('date_order', order)}")
    if one == other:
        return cast(datetime, one)
    if (one.day, one.month) == (other.month, other.day):
        raise Refusal(
            f"has the date {shown(spelled)}, which may have the day or the month first",
            Cure("pass {}", {"date_order": "dmy"}, "if the day is first"),
            Cure("{}", {"date_order": "mdy"}),
        )
    raise BadRow(f"has {shown(spelled)} as its time, which lacks a date (a spreadsheet may have cut it)")


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(name)  # abbreviations such as CST name several zones
    return offset_s
