"""`errors` and `partial`: the requests that are in no figure."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.analyze.metrics import Integers
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import Status, StopReason

_MOST_CAUSES = 100
_MESSAGE_CHARACTERS = 300
_VARYING = re.compile(r"[0-9a-f-]*\d[0-9a-f.-]*")  # the counts, ports and ids that differ between errors of one cause


@dataclass
class Failure:
    """The requests that failed for one cause, and the first one's message."""

    status: str
    http_status: int | None
    message: str
    count: int


class Outcomes:
    columns = ("session_id", "pass", "http_status", "error")

    def __init__(self, run: RunMetadata) -> None:
        self.statuses: Counter[str] = Counter()
        self._stopped = run.stopped
        self._causes: dict[tuple[str, int | None, str], Failure] = {}
        self._failed_sessions: list[Integers] = []
        self._unsent_sessions: list[Integers] = []

    def add(self, rows: Batch) -> None:
        labels, codes = rows.labels("status")
        self.statuses.update(dict(zip(labels, np.bincount(codes).tolist(), strict=True)))
        if Status.UNSENT in labels:
            later_turns = rows.among("status", Status.UNSENT) & (rows["turn"] > 0)
            self._unsent_sessions.append(rows.conversation[later_turns])
        if rows.failed.any():
            self._failed_sessions.append(rows.conversation[rows.failed])
            columns = (rows.batch[name].to_pylist() for name in ("status", "http_status", "error"))
            for (failed, *cause), count in Counter(zip(rows.failed.tolist(), *columns, strict=True)).items():
                if failed:
                    self._add_cause(count, *cause)

    def causes(self) -> list[Failure]:
        """The commonest first."""
        return sorted(self._causes.values(), key=lambda cause: -cause.count)

    def warnings(self) -> Iterator[Caveat]:
        abandoned = self._abandoned()
        if self._causes:
            yield Caveat(Code.ERRORS, self._errors(abandoned))
        interrupted, unsent = self.statuses[Status.INTERRUPTED], self.statuses[Status.UNSENT] - abandoned
        ended_as_asked = self._stopped and self._stopped.reason == StopReason.DURATION
        if interrupted or ((self._stopped or unsent) and not ended_as_asked):
            why = self._stopped and (self._stopped.message or self._stopped.reason or "").rstrip(".")
            bias = ", which tend to be the quicker ones" if interrupted else ""
            yield Caveat(
                Code.PARTIAL,
                f"The run was cut short{f' ({why})' if why else ''}: of {self.statuses.total():,} requests, "
                f"{interrupted:,} were interrupted and {unsent:,} never sent. The figures cover only those that "
                f"finished{bias}. For the whole workload, run it to its end.",
            )

    def _add_cause(self, count: int, status: str, http_status: int | None, error: str | None) -> None:
        message = " ".join((error or "").split())[:_MESSAGE_CHARACTERS]
        key = status, http_status, _VARYING.sub("#", message)
        if key not in self._causes and len(self._causes) >= _MOST_CAUSES:
            key, message = (status, http_status, "..."), "(other messages)"
        self._causes.setdefault(key, Failure(status, http_status, message, 0)).count += count

    def _abandoned(self) -> int:
        """How many unsent requests are the rest of a conversation that failed."""
        if not self._failed_sessions:
            return 0
        failed = np.unique(np.concatenate(self._failed_sessions))
        return sum(
            int((failed.take(np.searchsorted(failed, sessions), mode="clip") == sessions).sum())
            for sessions in self._unsent_sessions
        )

    def _errors(self, abandoned: int) -> str:
        causes = self.causes()
        failed = sum(cause.count for cause in causes)
        ours = self.statuses[Status.CLIENT_ERROR]
        top = causes[0]
        label = " ".join(str(part) for part in (top.status, top.http_status) if part)
        sentences = [
            f"{failed:,} of {failed + self.statuses[Status.OK]:,} requests failed, {top.count:,} of them with {label}"
            + (f": {top.message.rstrip('.')}." if top.message else "."),
            abandoned and f"{abandoned:,} later turns of their conversations were not sent.",
            "Failed requests are in no latency figure, so the server may look quicker than it is.",
            ours
            and f"{ours:,} (client_error) are the client's fault, not the server's: this machine ran out of files, "
            "ports or memory. Raise `ulimit -n`, or lower the load.",
            failed > ours and "Mend the cause or lower the load, and run again.",
        ]
        return " ".join(sentence for sentence in sentences if sentence)
