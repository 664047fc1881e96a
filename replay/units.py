"""How people write durations, spans of time, shares and counts. Each parser raises ValueError with the cause."""

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(rf"(.*?)({'|'.join(_SECONDS)})?", re.DOTALL)


def seconds(text: str, needs_unit: bool = False) -> float:
    """A duration such as `500ms`, `1min` or `2h`. A bare number is seconds, and `inf` is no limit."""
    match = _DURATION.fullmatch(text.strip().lower())
    assert match
    try:
        value = float(match[1])
    except ValueError:
        value = math.nan
    if not value >= 0 or (needs_unit and not match[2]):
        raise ValueError(f"{text.strip()!r} is not a duration, such as 500ms, 30s, 5min or 2h")
    return value * _SECONDS[match[2] or "s"]


def span_s(text: str) -> tuple[float, float]:
    """`START,END` as two durations. Without a start it is 0, and without an end infinity."""
    ends = re.split(r"[,:]|\.\.", text)
    if len(ends) != 2:
        raise ValueError("it needs a start and an end")
    start, end = seconds(ends[0].strip() or "0"), seconds(ends[1].strip() or "inf")
    if end <= start:
        raise ValueError("it must end after it starts")
    return start, end


def share(text: str) -> float:
    """A number from 0 to 1, written as `5%` or `0.05`."""
    try:
        value = round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 12)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        example = f"{value:g}% or {value / 100:g}" if 1 < value <= 100 else "5% or 0.05"
        raise ValueError(f"Give a share, such as {example}")
    return value


def as_ns(duration_s: float) -> int:
    """Infinity, and anything near it, becomes a time that no run reaches."""
    return round(min(duration_s, 1e9) * 1e9)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
