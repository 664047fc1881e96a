"""A finding is what a check saw, as data. `spoils` says what it does to the figures, and `render/findings` words it."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum, auto
from typing import ClassVar

import msgspec

from replay.analyze.metrics import Quantity


class Code(StrEnum):
    # Of one run.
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
    HIDDEN_TOKENS = auto()
    SHARED_EVENTS = auto()
    HELD_TOKENS = auto()
    PROMPT_MISMATCH = auto()
    OTHER_TRAFFIC = auto()
    UNEVEN_REPLICAS = auto()
    GAVE_UP = auto()
    CANCELLED = auto()
    RETRIES = auto()
    KEPT_GENERATING = auto()
    NOT_IDLE = auto()
    # Of runs that are compared.
    DIFFERENT_REQUESTS = auto()
    DIFFERENT_SCHEDULE = auto()
    DIFFERENT_SETTINGS = auto()
    BROKEN_REPLIES = auto()
    # Of a study.
    NOT_DRAINED = auto()
    QUEUE_GREW = auto()
    SHORT_TRACE = auto()
    CLIENT_LIMIT = auto()
    CLIENT_HICCUP = auto()
    WIDE_BRACKET = auto()
    UNSTEADY = auto()


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One with a code is a warning, unless it is mild. Any other is a note, which says how to read the figures."""

    code: ClassVar[Code | None] = None

    mild: bool = False
    runs: tuple[str, ...] = ()  # of several runs, those that have it; its figures are the first one's
    owner: str | None = None  # the side of a diff, or the point of a comparison, that has it

    @property
    def is_warning(self) -> bool:
        return self.code is not None and not self.mild

    @property
    def eased(self) -> bool:
        """The server did less work than the run asked of it, so it looks quicker than it is."""
        return False

    @property
    def share(self) -> float:
        """How much of the run's values it makes untrue."""
        return 1

    def share_of(self, quantity: Quantity) -> float:
        """The same, for a finding that does not touch all figures alike."""
        return self.share


class OfReplies(Finding, frozen=True):
    """So many of a run's replies were like this."""

    count: int
    replies: int

    @property
    def share(self) -> float:
        return self.count / self.replies


def warnings_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_warning]


def notes_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not finding.is_warning]


def pooled_findings(by_run: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Each kind once: the worst case of it, with the names of the runs that have it."""
    if len(by_run) == 1:
        return [finding for findings in by_run.values() for finding in findings]
    cases: dict[tuple[type, bool], dict[str, Finding]] = {}
    for name, findings in by_run.items():
        for finding in findings:
            cases.setdefault((type(finding), finding.mild), {})[name] = finding
    pooled = []
    for of_kind in cases.values():
        names = sorted(of_kind, key=lambda name: -of_kind[name].share)
        worst = of_kind[names[0]]
        same_in_all = len(of_kind) == len(by_run) and all(each == worst for each in of_kind.values())
        if same_in_all and not worst.is_warning:  # such a note needs no names
            pooled.append(worst)
        else:
            pooled.append(msgspec.structs.replace(worst, runs=tuple(names)))
    return pooled
