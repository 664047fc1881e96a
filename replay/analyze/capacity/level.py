"""What one run at one load says about a server's capacity. `sweep` and `compare` both ask `judge_level`.

The SLO judges the requests that began in the steady window, or all of them if the run has none.
"""

import math
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import msgspec
import numpy as np

from replay.analyze.client import HICCUP_MS
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Floats, Latency, Mask, known, total
from replay.analyze.report import Report, report_of
from replay.analyze.run import Run
from replay.analyze.slo import Slo, misses_allowed
from replay.analyze.standing import Standing, can_judge, standings, strain_at, strains
from replay.analyze.steady import Window
from replay.errors import InputError, setting
from replay.trace.outcome import StopReason

_HICCUP_SHARE = 0.1  # if more requests than this left late, the server did not get the load that was asked for
_GROWTH = 0.03  # a rate this far over the server's pace is more than it can keep up
_CHANCE = 1.05  # random arrivals in a run of some hundred requests may fall this far short of their rate
_FEWEST_QUEUED = 8  # requests: a line through fewer first tokens shows no pace
_INSTANT_S = 0.05  # a trace that arrives within this is one burst, and a higher rate would only test the client


@dataclass(frozen=True)
class Goal:
    """An SLO with the share of requests that must meet it."""

    slo: Slo
    attainment: float  # for the limits that are not on a percentile, and for success

    def __post_init__(self) -> None:
        if not 0 < self.attainment <= 1:
            raise InputError(f"{setting('attainment')} must be above 0 and at most 100%, such as 0.99.")

    def __str__(self) -> str:
        of_each, percentiles = self.slo.only(lambda x: not x.percentile), self.slo.only(lambda x: x.percentile)
        parts = [f"{of_each} for {self.attainment * 100:.10g}% of requests"] if of_each.limits else []
        return " and ".join([*parts, str(percentiles)] if percentiles.limits else parts)


class Axis(StrEnum):
    """The setting that a sweep varies."""

    RATE = auto()
    CONCURRENCY = auto()

    def rounded(self, load: float) -> float:
        """As a search sets it: whole users, or a rate of three digits."""
        return math.ceil(load) if self is Axis.CONCURRENCY else float(f"{load:.3g}")


@dataclass(frozen=True)
class Score:
    """One clause of the SLO: each request's strain, or NaN if it is not judged."""

    share: float  # of the requests, which must keep it
    strains: Floats
    blamed: Mask  # missed by more than the client's lateness explains
    to_come: int = 0  # requests that a run which was broken off still owed

    @property
    def requests(self) -> int:
        return total(~np.isnan(self.strains))

    @property
    def allowed(self) -> int:
        return misses_allowed(self.requests + self.to_come, self.share)

    @property
    def missed(self) -> int:
        return total(self.strains > 1)


@dataclass(frozen=True)
class RequestTimes:
    """How each request of a run went. Times are seconds, and NaN for what never happened."""

    due_s: Floats
    first_s: Floats  # its first token
    end_s: Floats
    asked_tokens: Floats
    served_tokens: Floats
    finished: Mask  # well or badly, but not cut short
    late: Mask  # left late, or not at all, by the client's fault
    scores: list[Score]
    cut: bool = False  # the run was broken off
    lagged: bool = False
    lost_load: bool = False  # by the client's fault, the server got less load than was asked for
    steady: bool = True  # it has a steady window


@dataclass(frozen=True, kw_only=True)
class Level:
    axis: Axis
    load: float  # the rate or the users that were asked for
    got: float  # and that the server got: later turns wait for their conversations, whatever the rate
    meets_slo: bool | None  # None if the client lagged so that nothing is known
    lagged: bool
    cut: bool
    steady: bool
    strain: float  # of its worst clause: the SLO's figure as a multiple of its limit
    pace: float  # requests a second that the server got through
    latency_s: float  # of a typical request
    beyond_reach: bool  # too many missed though they had the server to themselves
    # Only at a rate:
    queue_grew: bool = False
    excess: float = 0  # the share that missed, as a multiple of what the goal allows
    span_s: float = math.inf  # over which its requests were to arrive
    at_once: bool = False  # no higher rate would have been harder on the server

    @property
    def held(self) -> bool:
        """It met the SLO, and a longer trace could have too."""
        return bool(self.meets_slo) and not self.queue_grew


class QueueGrew(Finding, frozen=True):
    code = Code.QUEUE_GREW
    rate: float
    pace: float


class Step(msgspec.Struct, frozen=True):
    """The run at one load."""

    report: Report
    got: float | None  # the users or the rate that the server got, if the run asked for either
    meets_slo: bool | None = None  # None without a goal, or if the client or an unknown figure leaves it open
    level: Level | None = None  # with a goal
    standings: list[Standing] = []  # of the requests that were judged

    @property
    def unjudged(self) -> list[Slo]:
        """The limits for which it has no requests or no figure."""
        return [each.limits for each in self.standings if not each.is_known]


def judge_level(run: Run, goal: Goal | None) -> Step:
    found, got = report_of(run, goal.slo if goal else None), _load_got(run)
    if goal is None:
        return Step(found, got)
    if not found.figures.completed:
        return Step(found, got, meets_slo=False)
    judged, untrue, load = _judged(run), found.calculator.untrue, run.metadata.settings.load
    stood = standings(goal.slo, [(run, judged)], untrue)
    # A limit that cannot be judged is met by nobody, but the others may be missed all the same.
    times = _request_times(run, judged, goal.slo.only(lambda limit: can_judge(Slo((limit,)), untrue)), goal.attainment)
    met, level = verdict(times), None
    if got and load.concurrency:
        level = assess_users(load.concurrency, got, times)
    elif got and load.rate:
        level = assess_rate(load.rate, got, times, goal.slo)
    is_scheduled = found.request_rate < math.inf
    if met and is_scheduled and (rate := got or _rate_due(run)):
        pace = _queue_pace(times)
        if pace and _outruns(rate, pace):
            audit = found.audit.adding([QueueGrew(rate, pace)])
            found, met = msgspec.structs.replace(found, audit=audit), False
    if met and not all(each.is_known for each in stood):
        met = None
        level = replace(level, meets_slo=None) if level else None
    return Step(found, got, met, level, stood)


def verdict(times: RequestTimes) -> bool | None:
    """Whether the SLO was met. None if the client, or the cut, may have decided it."""
    if any(total(score.blamed) > score.allowed for score in times.scores):
        return False
    too_light = times.lost_load or times.late.sum() > _HICCUP_SHARE * len(times.late)
    missed = any(score.missed > score.allowed for score in times.scores)
    return None if times.cut or too_light or missed else True


def assess_users(users: int, got: float, times: RequestTimes) -> Level:
    due_s = times.due_s[~np.isnan(times.scores[0].strains)]
    first, last = (due_s.min(), due_s.max()) if len(due_s) else (0, 0)
    ended = total(times.finished & (times.end_s > first) & (times.end_s <= last))
    return _level(Axis.CONCURRENCY, users, got, times, pace=ended / (last - first) if ended else _throughput(times))


def assess_rate(rate: float, got: float, times: RequestTimes, slo: Slo) -> Level:
    requests, queue_pace = len(times.due_s), _queue_pace(times)
    span_s = (requests - 1) / rate
    # Early in a flood, first tokens only show a batch filling up.
    pace = _throughput(times) if queue_pace is None or times.finished.mean() < 0.5 else queue_pace
    return replace(
        _level(Axis.RATE, rate, got, times, pace),
        queue_grew=queue_pace is not None and _outruns(got, queue_pace),
        excess=max(_excess(score, requests / times.finished.sum()) for score in times.scores),
        span_s=span_s,
        at_once=_as_if_at_once(times, slo, span_s),
    )


def _level(axis: Axis, load: float, got: float, times: RequestTimes, pace: float) -> Level:
    alone = _alone(times)
    return Level(
        axis=axis,
        load=load,
        got=got,
        meets_slo=verdict(times),
        lagged=times.lagged,
        cut=times.cut,
        steady=times.steady,
        strain=max((strain_at(known(x.strains), x.share) for x in times.scores if x.requests), default=0),
        pace=pace,
        latency_s=float(np.median(_latencies_s(times))),
        beyond_reach=any(
            total(score.blamed & alone) > misses_allowed(len(alone), score.share) for score in times.scores
        ),
    )


def _latencies_s(times: RequestTimes) -> Floats:
    return (times.end_s - times.due_s)[times.finished & (times.served_tokens > 0)]


def _throughput(times: RequestTimes) -> float:
    """In requests of the mean length a second."""
    span_s = np.nanmax(times.end_s) - np.nanmin(times.due_s)
    return float(times.served_tokens.sum() / times.asked_tokens.mean() / span_s)


def _excess(score: Score, growth: float) -> float:
    """The misses over those allowed, had the run gone on like this to `growth` times its requests."""
    return score.missed * growth / (misses_allowed(round(score.requests * growth), score.share) + 0.5)


def _outruns(rate: float, pace: float) -> bool:
    return rate > pace * (1 + _GROWTH)


def _queue_pace(times: RequestTimes) -> float | None:
    """If a queue stood through the end of the run, the requests a second that left it: the server's capacity."""
    order = np.argsort(times.due_s, kind="stable")
    order = order[~np.isnan(times.first_s[order])]
    if len(order) < _FEWEST_QUEUED:
        return None
    due_s, first_s = times.due_s[order], times.first_s[order]
    tenth = max(len(order) // 10, 2)
    rise_s = first_s - due_s - np.median((first_s - due_s)[:tenth])
    last_unqueued = np.flatnonzero(rise_s <= 0)[-1]  # the last that waited no longer than the first ones did
    queued = np.sort(first_s[last_unqueued + 1 :])
    grew = np.median(rise_s[-tenth:]) > _GROWTH * np.ptp(due_s)
    if not grew or len(queued) < max(len(order) / 3, _FEWEST_QUEUED) or queued[0] == queued[-1]:
        return None
    return float(1 / np.polyfit(np.arange(len(queued)), queued, 1)[0])


def _as_if_at_once(times: RequestTimes, slo: Slo, span_s: float) -> bool:
    """All were due before any had ended, and had all been due at the start, their waits would still be in bounds."""
    stamps = {Latency.TTFT: times.first_s, Latency.E2E: times.end_s}
    to_spare = not any(
        (stamps[limit.latency] - times.due_s + span_s > limit.ms / 1000).any()
        for limit in slo.limits
        if limit.latency in stamps
    )
    return span_s <= _INSTANT_S or (span_s <= float(_latencies_s(times).min()) and to_spare)


def _alone(times: RequestTimes) -> Mask:
    """The requests that overlapped no other."""
    begun = ~np.isnan(times.end_s)
    starts_s, ends_s = np.sort(times.due_s[begun]), np.sort(times.end_s[begun])
    overlapping = np.searchsorted(starts_s, times.end_s) - np.searchsorted(ends_s, times.due_s, "right")
    return np.asarray(begun & (overlapping <= 1))


def _load_got(run: Run) -> float | None:
    """A rate is the one that was asked for, unless clearly fewer came due both in the window and in the whole run."""
    load = run.metadata.settings.load
    if load.concurrency:
        return min(load.concurrency, run.conversations.count)
    if not load.rate or load.rate == math.inf:
        return None
    came_due = _rate_due(run)
    return load.rate if came_due is None or came_due * _CHANCE >= load.rate else float(f"{came_due:.3g}")


def _rate_due(run: Run) -> float | None:
    """The requests that came due a second, in the whole run or its window, whichever had more."""
    due = known(run.requests.due[run.owed & ~run.requests.lost])
    if run.broken_off or len(due) < 2 or not np.ptp(due):
        return None
    came_due = (len(due) - 1) / float(np.ptp(due)) * 1e3
    if isinstance(window := run.steady, Window):
        came_due = max(came_due, total((due >= window.start) & (due < window.end)) / (window.end - window.start) * 1e3)
    return came_due


def _was_hopeless(run: Run) -> bool:
    return run.metadata.stopped is not None and run.metadata.stopped.reason == StopReason.HOPELESS


def _judged(run: Run) -> Mask:
    """The requests that the SLO judges. A run that a search cut has no window, so its users' first are left out."""
    requests, users = run.requests, run.metadata.settings.load.concurrency
    if _was_hopeless(run):
        ends = np.sort(known(requests.end[requests.decided]))
        if users and len(ends) > users:
            later = requests.decided & (requests.due >= ends[users - 1])
            if later.any():
                return np.asarray(later)
        return run.owed
    return run.steady.holds(requests) & run.owed if isinstance(run.steady, Window) else run.owed


def _request_times(run: Run, judged: Mask, slo: Slo, attainment: float) -> RequestTimes:
    owed = run.owed
    requests = run.requests[owed]
    lagged, excused = run.client.disturbed or run.client.lost_load, slo
    if lagged:  # late requests leave together and hold up those behind, so each is allowed the worst lateness
        late_ms = np.fmax.reduce(requests.lag, initial=0) + requests.stamp_error.max(initial=0)
        excused = slo.lenient(float(late_ms), max(float(requests.tokens_out[requests.ok].mean()) - 1, 1))
    asked = np.maximum(requests.asked, 1).astype(float)  # an embedding has no output
    late = requests.client_failed | ((requests.lag > HICCUP_MS) & lagged)
    ours = requests.failed & late  # the failures for which the server is not to blame
    ours |= requests.lost & run.conversations.spread(run.conversations.any(run.requests.client_failed))[owed]
    to_come = total(~requests.decided) if run.broken_off and not _was_hopeless(run) else 0
    scores = []
    for clause, lenient in zip(slo.clauses(), excused.clauses(), strict=True):
        felt = strains(clause, [(run, judged)])[owed]
        least = strains(lenient, [(run, judged)])[owed] if lagged else felt
        scores.append(Score(clause.share(attainment), felt, (least > 1) & ~ours, to_come))
    served_in_part = np.where(requests.failed, 0, np.minimum(requests.events, asked))
    return RequestTimes(
        due_s=np.where(requests.lost, np.nan, requests.due) / 1e3,
        first_s=np.where(np.isnan(requests.first) & requests.ok, requests.end, requests.first) / 1e3,
        end_s=requests.end / 1e3,
        asked_tokens=asked,
        served_tokens=np.where(requests.ok, asked, served_in_part),
        finished=requests.decided,
        late=late,
        scores=scores,
        cut=run.broken_off,
        lagged=lagged,
        lost_load=run.client.lost_load,
        steady=isinstance(run.steady, Window),
    )
