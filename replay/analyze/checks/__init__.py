"""Why a run's figures may not be true. A check is given the rows once, and then `report` asks for its warnings."""

from typing import Protocol

from replay.analyze.batch import Batch


class Check(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """What it reads besides the columns of the metrics."""

    def add(self, rows: Batch) -> None: ...
