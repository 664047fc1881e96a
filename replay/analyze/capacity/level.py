"""What one run at one rate says about a server's capacity."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.capacity.goal import Goal
from replay.analyze.metrics import MS, Floats, Mask
from replay.analyze.report import Report
from replay.analyze.slo import Slo
from replay.trace.outcome import Status
from replay.trace.read import TraceFile

_LATE_MS = 20
_HICCUP_SHARE = 0.1  # if more requests than this left late, the server did not get the load that was asked for
_GROWTH = 0.03  # a rate this far over the server's pace is more than it can keep up
_FEWEST_QUEUED = 8
_INSTANT_S = 0.05


@dataclass(frozen=True)
class Course:
    """How each request of a run went. Times are seconds, and NaN for what never happened."""

    due_s: Floats
    first_s: Floats  # its first token
    end_s: Floats
    asked_tokens: Floats
    served_tokens: Floats
    finished: Mask  # well or badly, but not cut short
    missed: Mask
    blamed: Mask  # missed by more than the client's lateness explains
    late: Mask  # left late, or not at all, by the client's fault
    cut: bool = False  # the run was broken off
    lagged: bool = False
    load_spoilt: bool = False  # by the client's fault, the server got less load than was asked for


@dataclass(frozen=True)
class Level:
    rate: float
    meets_slo: bool | None  # None if the client lagged so that nothing is known
    lagged: bool
    queue_grew: bool
    pace: float  # requests a second that the server got through
    excess: float  # the share that missed, as a multiple of what the goal allows
    latency_s: float  # of a typical request
    span_s: float  # over which its requests were to arrive
    at_once: bool  # no higher rate would have been harder on the server
    beyond_reach: bool  # too many missed though they had the server to themselves
    offered: float  # requests a second that came due; later turns wait for their conversations, whatever the rate

    @property
    def held(self) -> bool:
        """It met the SLO, and a longer trace could have too."""
        return bool(self.meets_slo) and not self.queue_grew


def verdict(course: Course, goal: Goal) -> bool | None:
    """None if the client, or the cut, may have decided it."""
    allowed = goal.misses_allowed(len(course.due_s) if course.cut else int(course.finished.sum()))
    if course.blamed.sum() > allowed:
        return False
    too_light = course.load_spoilt or course.late.sum() > _HICCUP_SHARE * len(course.late)
    return None if course.cut or course.missed.sum() > allowed or too_light else True


def assess(rate: float, course: Course, goal: Goal) -> Level:
    requests, start_s = len(course.due_s), np.nanmin(course.due_s)
    latencies_s = (course.end_s - course.due_s)[course.finished & (course.served_tokens > 0)]
    throughput = course.served_tokens.sum() / course.asked_tokens.mean() / (np.nanmax(course.end_s) - start_s)
    queue_pace, missed_share = _queue_pace(course), float(course.missed.sum() / course.finished.sum())
    return Level(
        rate,
        verdict(course, goal),
        course.lagged,
        queue_grew=queue_pace is not None and rate > queue_pace * (1 + _GROWTH),
        # Early in a flood, first tokens only show a batch filling up.
        pace=float(throughput if queue_pace is None or course.finished.mean() < 0.5 else queue_pace),
        excess=missed_share * requests / (goal.misses_allowed(requests) + 0.5),
        latency_s=float(np.median(latencies_s)),
        span_s=(requests - 1) / rate,
        at_once=_as_if_at_once(course, goal.slo, (requests - 1) / rate, float(latencies_s.min())),
        beyond_reach=bool((course.blamed & _alone(course)).sum() > goal.misses_allowed(requests)),
        offered=float((np.isfinite(course.due_s).sum() - 1) / max(np.nanmax(course.due_s) - start_s, 1e-9)),
    )


def _queue_pace(course: Course) -> float | None:
    """If a queue stood through the end of the run, the requests a second that left it: the server's capacity."""
    order = np.argsort(course.due_s, kind="stable")
    order = order[~np.isnan(course.first_s[order])]
    if len(order) < _FEWEST_QUEUED:
        return None
    due_s, first_s = course.due_s[order], course.first_s[order]
    tenth = max(len(order) // 10, 2)
    rise_s = first_s - due_s - np.median((first_s - due_s)[:tenth])
    queued = np.sort(first_s[np.flatnonzero(rise_s <= 0)[-1] + 1 :])
    grew = np.median(rise_s[-tenth:]) > _GROWTH * np.ptp(due_s)
    if not grew or len(queued) < max(len(order) / 3, _FEWEST_QUEUED) or queued[0] == queued[-1]:
        return None
    return float(1 / np.polyfit(np.arange(len(queued)), queued, 1)[0])


def _as_if_at_once(course: Course, slo: Slo, span_s: float, quickest_s: float) -> bool:
    """All were due before any had ended, and had all been due at the start, their waits would still be in bounds."""
    limits = (course.first_s, slo.ttft_ms), (course.end_s, slo.e2e_ms)
    to_spare = not any(ms and (at_s - course.due_s + span_s > ms / 1000).any() for at_s, ms in limits)
    return span_s <= _INSTANT_S or (span_s <= quickest_s and to_spare)


def _alone(course: Course) -> Mask:
    """The requests that overlapped no other."""
    begun = ~np.isnan(course.end_s)
    starts_s, ends_s = np.sort(course.due_s[begun]), np.sort(course.end_s[begun])
    overlapping = np.searchsorted(starts_s, course.end_s) - np.searchsorted(ends_s, course.due_s, "right")
    return np.asarray(begun & (overlapping <= 1))


def read_course(report: Report, slo: Slo) -> Course:
    file, findings = TraceFile(Path(report.path)), report.findings
    lagged = findings.client_spoilt or findings.load_spoilt
    excused = slo
    if lagged:  # late requests leave together and hold up those behind, so each is allowed the worst lateness
        sent_ms = max(np.nan_to_num(rows.lag).max() for rows in read_batches(file, ("released_ns", "started_ns")))
        gaps = max(report.figures.output_tokens / max(report.figures.completed, 1) - 1, 1)
        excused = lenient(slo, sent_ms + file.integers("stamp_error_ns").max() / MS, gaps)

    def arrays(rows: Batch) -> list[Any]:
        finished, asked = rows.ok | rows.failed, np.maximum(rows["output_tokens"], 1)  # an embedding has no output
        late = rows.among("status", Status.CLIENT_ERROR) | ((rows.lag > _LATE_MS) & lagged)
        first_ns = np.where(np.isnan(rows["first_token_ns"]) & rows.ok, rows["end_ns"], rows["first_token_ns"])
        columns = (
            *(times_ns / 1e9 for times_ns in (rows["scheduled_ns"], first_ns, rows["end_ns"])),
            asked,
            np.where(rows.ok, asked, np.where(rows.failed, 0, np.minimum(rows.events, asked))),
            finished,
            finished & ~rows.meets(slo),
            finished & ~rows.meets(excused) & ~(rows.failed & late),
            late,
        )
        owed = findings.broken_off | ~rows.among("status", Status.UNSENT)  # the others lay beyond its duration
        return [column[owed] for column in columns]

    batches = map(arrays, read_batches(file, METRIC_COLUMNS))
    joined: list[Any] = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    return replace(Course(*joined), cut=findings.broken_off, lagged=lagged, load_spoilt=findings.load_spoilt)


def lenient(slo: Slo, late_ms: float, gaps: float = math.inf) -> Slo:
    """Allows a request the client's lateness, which TPOT spreads over so many gaps."""
    ttft, tpot, e2e = slo.ttft_ms, slo.tpot_ms, slo.e2e_ms
    return Slo(ttft and ttft + late_ms, tpot and tpot + late_ms / gaps, e2e and e2e + late_ms)
