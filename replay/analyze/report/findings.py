"""What the checks found in a run, or in any of several."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from replay.analyze.caveats import Caveat, Code
from replay.analyze.checks.cache import CacheState
from replay.analyze.checks.load import Bottleneck
from replay.analyze.checks.outcomes import Failure
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import Status, StopReason


@dataclass(frozen=True)
class Findings:
    name: str  # of the run's file; of several runs, the first's
    statuses: Counter[str]
    errors: list[Failure]
    cache: CacheState
    shortfalls: frozenset[Bottleneck]  # of the load
    metadata: RunMetadata  # of several runs: the first that was stopped, or else the first
    warnings: list[Caveat]
    notes: list[str]

    @property
    def requests(self) -> int:
        return self.statuses.total()

    @property
    def client_spoilt(self) -> bool:
        """The client was late or failed, so the server is not to blame for all that the figures show."""
        return Status.CLIENT_ERROR in self.statuses or self.has(Code.CLIENT_LAG)

    @property
    def load_spoilt(self) -> bool:
        """The client did not send the load that was asked for, though the trace and the server allowed it."""
        return Bottleneck.CLIENT in self.shortfalls

    @property
    def broken_off(self) -> bool:
        """It was stopped by something other than its duration."""
        return self.metadata.stopped is not None and self.metadata.stopped.reason != StopReason.DURATION

    @property
    def asked(self) -> int:
        """The requests, less those that were left when the run's duration was up."""
        ended_as_asked = self.metadata.stopped and not self.broken_off
        return self.requests - (self.statuses[Status.UNSENT] if ended_as_asked else 0)

    @property
    def started(self) -> datetime | None:
        at_ns = self.metadata.started_unix_ns
        return datetime.fromtimestamp(at_ns // 10**9, UTC) if at_ns and 0 < at_ns < 2**63 else None

    @property
    def date(self) -> str | None:
        return f"{self.started:%Y-%m-%d %H:%M} UTC" if self.started else None

    def has(self, code: StrEnum) -> bool:
        return any(warning.code == code for warning in self.warnings)

    def as_json(self) -> dict[str, Any]:
        return {
            "requests": self.requests,
            "statuses": dict(self.statuses.most_common()),
            "errors": [asdict(failure) for failure in self.errors],
            "cache": self.cache.value,
            **{name: self.metadata.stored.get(name) for name in ("settings", "server", "client", "stopped")},
            "warnings": [warning.as_json() for warning in self.warnings],
            "notes": self.notes,
        }


def pooled(runs: Sequence[Findings]) -> Findings:
    """A warning is given once, with the names of the runs that have it. So is a note whose figures vary."""
    errors: Counter[tuple[str, int | None, str]] = Counter()
    warned: dict[StrEnum, list[tuple[str, str]]] = {}
    noted: dict[str, list[tuple[str, str]]] = {}
    for run in runs:
        errors.update({(each.status, each.http_status, each.message): each.count for each in run.errors})
        for warning in run.warnings:
            warned.setdefault(warning.code, []).append((run.name, warning.message))
        for note in run.notes:
            noted.setdefault(re.sub(r"[\d,.]+", "", note), []).append((run.name, note))

    def message(cases: list[tuple[str, str]]) -> str:
        (name, text), others = cases[0], ", ".join(name for name, _ in cases[1:])
        return text if len(runs) == 1 else f"In {name}{f' (and likewise {others})' if others else ''}: {text}"

    return Findings(
        name=runs[0].name,
        statuses=sum((each.statuses for each in runs), Counter()),
        errors=[Failure(*cause, count) for cause, count in errors.most_common()],
        cache=min((each.cache for each in runs), key=list(CacheState).index),
        shortfalls=frozenset().union(*(each.shortfalls for each in runs)),
        metadata=next((each.metadata for each in runs if each.metadata.stopped), runs[0].metadata),
        warnings=[Caveat(code, message(cases)) for code, cases in warned.items()],
        notes=[cases[0][1] if len({text for _, text in cases}) == 1 else message(cases) for cases in noted.values()],
    )
