"""Why a run's figures may not be true. Each check reads the rows once and then gives its warnings."""

from collections.abc import Iterator
from typing import Protocol

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat


class Check(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """What it reads besides the columns of the metrics."""

    def add(self, rows: Batch) -> None: ...

    def warnings(self) -> Iterator[Caveat]: ...
