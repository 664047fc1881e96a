"""`errors` and `partial`: the requests that are in no figure."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay.analyze.metrics import Integers, Rows
from replay.analyze.runs import recorded
from replay.trace.read import TraceFile

_MOST_CAUSES = 100
_MESSAGE_CHARACTERS = 300
_VARYING = re.compile(r"[0-9a-f-]*\d[0-9a-f.-]*")  # the counts, ports and ids that differ between errors of one cause


class Outcomes:
    columns = ("session_id", "http_status", "error")

    def __init__(self, file: TraceFile) -> None:
        self.statuses: Counter[str] = Counter()
        self._stopped = recorded(file, "stopped")
        self._causes: dict[tuple[str, int | None, str], dict[str, Any]] = {}
        self._failed_sessions: list[Integers] = []
        self._unsent_sessions: list[Integers] = []

    def add(self, rows: Rows) -> None:
        labels, codes = rows.labels("status")
        self.statuses.update(dict(zip(labels, np.bincount(codes).tolist(), strict=True)))
        if "unsent" in labels:
            later_turns = rows.among("status", "unsent") & (rows["turn"] > 0)
            self._unsent_sessions.append(rows.integers("session_id")[later_turns])
        if rows.failed.any():
            self._failed_sessions.append(rows.integers("session_id")[rows.failed])
            columns = (rows.batch[name].to_pylist() for name in ("status", "http_status", "error"))
            for (failed, *cause), count in Counter(zip(rows.failed.tolist(), *columns, strict=True)).items():
                if failed:
                    self._add_cause(count, *cause)

    def causes(self) -> list[dict[str, Any]]:
        """The failures by cause, the commonest first, each with its first message."""
        return sorted(self._causes.values(), key=lambda cause: -cause["count"])

    def warnings(self) -> Iterator[tuple[str, str]]:
        abandoned = self._abandoned()
        if self._causes:
            yield "errors", self._errors(abandoned)
        interrupted, unsent = self.statuses["interrupted"], self.statuses["unsent"] - abandoned
        if self._stopped or interrupted or unsent:
            stopped = self._stopped if isinstance(self._stopped, dict) else {}
            why = str(stopped.get("message") or stopped.get("reason") or "").rstrip(".")
            yield (
                "partial",
                f"The run was cut short{f' ({why})' if why else ''}: of {self.statuses.total():,} requests, "
                f"{interrupted:,} were interrupted and {unsent:,} never sent. The figures cover only those that "
                "finished, which tend to be the quicker ones. For the whole workload, run it to its end.",
            )

    def _add_cause(self, count: int, status: str, http_status: int | None, error: str | None) -> None:
        message = " ".join((error or "").split())[:_MESSAGE_CHARACTERS]
        key = status, http_status, _VARYING.sub("#", message)
        if key not in self._causes and len(self._causes) >= _MOST_CAUSES:
            key, message = (status, http_status, "..."), "(other messages)"
        new = {"status": status, "http_status": http_status, "message": message, "count": 0}
        self._causes.setdefault(key, new)["count"] += count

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
        failed = sum(cause["count"] for cause in causes)
        ours = self.statuses["client_error"]
        top = causes[0]
        label = " ".join(str(part) for part in (top["status"], top["http_status"]) if part)
        sentences = [
            f"{failed:,} of {failed + self.statuses['ok']:,} requests failed, {top['count']:,} of them with {label}"
            + (f": {top['message'].rstrip('.')}." if top["message"] else "."),
            abandoned and f"{abandoned:,} later turns of their conversations were not sent.",
            "Failed requests are in no latency figure, so the server may look quicker than it is.",
            ours
            and f"{ours:,} (client_error) are the client's fault, not the server's: this machine ran out of files, "
            "ports or memory. Raise `ulimit -n`, or lower the load.",
            failed > ours and "Mend the cause or lower the load, and run again.",
        ]
        return " ".join(sentence for sentence in sentences if sentence)
