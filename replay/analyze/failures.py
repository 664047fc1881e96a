"""Counts a run's failures by their cause."""

import re
from collections import Counter
from collections.abc import Iterable

import msgspec

from replay.analyze.batch import Batch
from replay.analyze.requests import NOT_FAILURES

_MOST_CAUSES = 100  # bounds the memory where every message is different
_MESSAGE_CHARACTERS = 300  # enough for the cause; the result has the whole message
_VARYING = re.compile(r"[0-9a-f-]*\d[0-9a-f.-]*")  # the counts, ports and ids that differ between errors of one cause


class Failure(msgspec.Struct):
    """The requests that failed for one cause, and the first one's message."""

    status: str
    http_status: int | None
    message: str
    count: int


class Failures:
    def __init__(self, earlier: Iterable[Failure] = ()) -> None:
        self._causes: dict[tuple[str, int | None, str], Failure] = {}
        for each in earlier:
            self._add(each.count, each.status, each.http_status, each.message)

    def add(self, rows: Batch) -> None:
        if rows.among("status", *NOT_FAILURES).all():
            return
        outcomes = zip(*map(rows.values, ("status", "http_status", "error")), strict=True)
        for (status, http_status, error), count in Counter(outcomes).items():
            if status not in NOT_FAILURES:
                self._add(count, status, http_status, error)

    def commonest_first(self) -> list[Failure]:
        return sorted(self._causes.values(), key=lambda cause: -cause.count)

    def _add(self, count: int, status: str, http_status: int | None, error: str | None) -> None:
        message = " ".join((error or "").split())[:_MESSAGE_CHARACTERS]
        key = status, http_status, _VARYING.sub("#", message)
        if key not in self._causes and len(self._causes) >= _MOST_CAUSES:
            key, message = (status, http_status, "..."), "(other messages)"
        self._causes.setdefault(key, Failure(status, http_status, message, 0)).count += count
