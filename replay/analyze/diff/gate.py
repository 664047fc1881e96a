"""`--max-regression`: limits that a diff passes, fails, or cannot decide."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from replay.analyze.diff.side import Side
from replay.analyze.diff.verdicts import (
    FEWEST_RUNS,
    METRICS,
    Change,
    Method,
    Reason,
    Verdict,
    client_share,
    estimate,
    is_jitter,
    losing_side,
    method_for,
)
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.errors import InputError, setting

MOST_RUNS_NEEDED = 100
_USUAL_RUNS = 5
_FEWEST_TO_FAIL = 6  # requests: all six are slower by chance once in 64 times
_GROSS = 0.5  # a slow spell may be the machine's, so it fails a limit only if it moves the metric this much
_LIMIT = re.compile(r"\s*(\w+)\s*=\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*%\s*")


class State(StrEnum):
    """From worst to best."""

    FAILED = auto()
    INCONCLUSIVE = auto()
    PASSED = auto()


@dataclass(frozen=True)
class Outcome:
    state: State
    text: str = ""
    runs_needed: int | None = None  # a side, if more runs would decide


@dataclass(frozen=True)
class Gate:
    limits: dict[Metric, float]
    outcomes: list[Outcome]

    @property
    def state(self) -> State:
        return min((outcome.state for outcome in self.outcomes), key=list(State).index)

    @property
    def runs_needed(self) -> int | None:
        needs = [outcome.runs_needed for outcome in self.outcomes if outcome.runs_needed]
        return max(needs) if needs and self.state is State.INCONCLUSIVE else None

    def texts(self, state: State) -> list[str]:
        return [outcome.text for outcome in self.outcomes if outcome.state is state]

    def as_json(self) -> dict[str, Any]:
        return {
            "state": self.state.value,
            "passed": self.state is not State.FAILED,
            "runs_needed": self.runs_needed,
            "limits": {metric.key: limit for metric, limit in self.limits.items()},
            "tripped": self.texts(State.FAILED),
            "unjudged": self.texts(State.INCONCLUSIVE),
        }


def parse_limits(texts: Iterable[str], has_slo: bool) -> dict[Metric, float]:
    limits: dict[Metric, float] = {}
    metrics, flag = {metric.key: metric for metric in METRICS}, setting("max_regression")
    for text in (part for each in texts for part in each.split(",")):
        if not (match := _LIMIT.fullmatch(text)):
            raise InputError(f"{flag} {text!r} is not KEY=PERCENT%. Write it as p99_ttft_ms=5%.")
        metric, limit = metrics.get(match[1]), float(match[2]) / 100
        if metric is Rate.GOODPUT and not has_slo:
            raise InputError(f"{flag} request_goodput needs an objective. Add {setting('slo')}.")
        if metric is None:
            near = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(match[1], metrics, 1))
            raise InputError(
                f"{flag}: diff does not compare {match[1]}. {near}"
                "The keys are {mean,median,p90,p95,p99}_{ttft,ttfa,tpot,itl,e2el,session,wait}_ms, "
                "{request,input,output,total_token}_throughput and request_goodput."
            )
        limits[metric] = min(limit, limits.get(metric, limit))
    return limits


def apply_limits(limits: dict[Metric, float], changes: Mapping[Metric, Change], a: Side, b: Side, paired: bool) -> Gate:
    outcomes = [_judge(metric, limit, changes, a, b, paired) for metric, limit in limits.items()]
    lost = Outcome(State.FAILED, "B lost more of its requests than A, and may have lost the slow ones")
    return Gate(limits, [lost] * (losing_side(a, b) is b) + outcomes)


def _judge(metric: Metric, limit: float, changes: Mapping[Metric, Change], a: Side, b: Side, paired: bool) -> Outcome:
    each, key = changes[metric], metric.key
    if each.b is None:
        return Outcome(State.FAILED, f"B has no {key}")
    if each.a is None:
        return Outcome(State.INCONCLUSIVE, f"{key} (A has none)")
    if is_jitter(metric, each.b - each.a if each.high is None else each.a * each.high):
        return Outcome(State.PASSED)
    if not (each.a and each.b):
        if each.a == each.b:
            return Outcome(State.INCONCLUSIVE, f"{key} ({Reason.ZERO})")
        improved = (each.b > each.a) == isinstance(metric, Rate)
        return Outcome(State.PASSED if improved else State.FAILED, f"{key} {'rose from' if each.b else 'fell to'} zero")

    worse_by, client_spoilt = _worse(metric, each.change or 0), Outcome(State.INCONCLUSIVE, f"{key} ({Reason.CLIENT})")
    if worse_by > limit and worse_by - client_share(metric, b, a) <= limit:
        return client_spoilt
    if worse_by > limit and losing_side(a, b) is a:
        return Outcome(State.INCONCLUSIVE, f"{key} ({Reason.A_LOST})")
    if worse_by > limit and _is_shown(metric, limit, changes, a, b, paired):
        return Outcome(State.FAILED, f"{key} is worse by {worse_by:.1%}, over the limit of {limit * 100:g}%")
    if each.low is None or each.high is None or each.estimate is None:
        return Outcome(State.INCONCLUSIVE, f"{key} ({each.reason})", max(_USUAL_RUNS, a.runs_for_an_interval(metric)))
    if (at_most := max(_worse(metric, each.low), _worse(metric, each.high))) <= limit:
        return Outcome(State.PASSED) if at_most + client_share(metric, a, b) <= limit else client_spoilt

    runs = min(len(a.runs), len(b.runs))
    bound = math.log(max(1 + _worse(metric, limit), 1e-9))
    needed = each.estimate.runs_to_exclude(bound, runs, range(max(runs + 1, FEWEST_RUNS), MOST_RUNS_NEEDED + 1))
    interval = f"{each.change:+.1%}, in an interval of {each.low:+.1%} to {each.high:+.1%}"
    return Outcome(State.INCONCLUSIVE, f"{key} ({interval}, against a limit of {limit * 100:g}%)", needed)


def _is_shown(metric: Metric, limit: float, changes: Mapping[Metric, Change], a: Side, b: Side, paired: bool) -> bool:
    """Whether a regression past the limit is more than chance."""
    each, method = changes[metric], method_for(a, b)
    if each.verdict is Verdict.WORSE:
        return True
    if method is Method.WELCH:  # repeats decide, however few requests each has
        found = estimate([metric], a, b, paired).get(metric)
        return bool(found and min(_worse(metric, end) for end in found.interval()) > max(limit, method.least_change))

    # Contiguous blocks cannot show a stall, which lies in one of them. Blocks that are dealt out like cards can.
    # A rate has no value for each request, so the mean E2E vouches for it.
    witness = LatencyMetric("mean", Latency.E2E) if isinstance(metric, Rate) else metric
    if min(run.samples(witness) for run in (*a.runs, *b.runs)) < _FEWEST_TO_FAIL or not changes[witness].change:
        return False
    found = estimate([witness], a, b, paired, dealt=True).get(witness)
    least = method.least_change if each.reason is Reason.TOO_FEW else _GROSS
    return bool(found and found.interval()[0] > max(limit, least))


def _worse(metric: Metric, change: float) -> float:
    return -change if isinstance(metric, Rate) else change
