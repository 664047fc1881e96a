"""Why a run's figures may not be true. Each check reads the rows once and then gives its warnings."""

from collections.abc import Iterator
from typing import ClassVar, Protocol

from replay.analyze.rows import Rows


class Check(Protocol):
    COLUMNS: ClassVar[tuple[str, ...]]  # what it reads besides the metrics' columns

    def add(self, rows: Rows) -> None: ...

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Codes and messages. A message says what happened, what that does to the figures, and what to do."""
