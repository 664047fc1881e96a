"""A setting of a command that compares several things: given once for all of them, or once for each."""

from collections.abc import Sequence
from typing import TypeVar

from replay.errors import InputError, setting

T = TypeVar("T")


def for_each(name: str, values: Sequence[T], count: int, things: str) -> list[T]:
    if len(values) not in (1, count):
        raise InputError(
            f"{setting(name)} is given {len(values)} times for {count} {things}. Give it once, or once for each."
        )
    return list(values) * (count // len(values))
