"""A warning: why some figures may not be true."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Code(StrEnum):
    """The warnings of one run. Diffs and studies have codes of their own."""

    ERRORS = auto()
    PARTIAL = auto()
    WARM_CACHE = auto()
    LOAD_NOT_HELD = auto()
    CLIENT_LAG = auto()
    BURST_DELIVERY = auto()
    LENGTH_MISMATCH = auto()
    NO_USAGE = auto()
    SILENT_TOKENS = auto()
    UNKNOWN_TPOT = auto()
    PROMPT_MISMATCH = auto()
    UNEVEN_REPLICAS = auto()


@dataclass(frozen=True)
class Caveat:
    code: StrEnum
    message: str  # what happened, what that does to the figures, and what to do

    def as_json(self) -> dict[str, str | None]:
        return {"code": self.code.value, "message": self.message}
