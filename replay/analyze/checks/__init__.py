"""Why a run's figures may not be true. Each check reads the rows once and then gives its warnings."""

from collections.abc import Iterator
from typing import Protocol

from replay.analyze.metrics import Rows


class Check(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """What it reads besides the columns of the metrics."""

    def add(self, rows: Rows) -> None: ...

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Codes and messages. A message says what happened, what that does to the figures, and what to do."""
