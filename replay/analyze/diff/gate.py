"""`--max-regression`: limits that a diff passes, fails, or cannot decide.

An undecided limit lets the command exit 0 only where nothing speaks against B: the figure is sound, and the change that
was measured is itself within the limit. With `--strict` it never does.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from enum import Enum, StrEnum, auto

import msgspec

from replay.analyze.diff.verdicts import (
    DRIFT,
    FEWEST_RUNS,
    METRICS,
    Change,
    Contest,
    Method,
    Reason,
    Verdict,
    client_share,
    is_jitter,
)
from replay.analyze.document import Hidden
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.errors import InputError, setting

MOST_RUNS_NEEDED = 100  # that are ever advised: a limit that needs more is too close to the change
_USUAL_RUNS = 5  # as `ab` makes by default, and advised where the noise between runs is still unknown
_FEWEST_TO_FAIL = 6  # requests: all six are slower by chance once in 64 times
_GROSS = 1.0  # a slow spell may be the machine's, so it fails a limit only if it doubles the metric
_LIMIT = re.compile(r"\s*(\w+)\s*=\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*%\s*")


class State(StrEnum):
    """From worst to best."""

    FAILED = auto()
    INCONCLUSIVE = auto()
    PASSED = auto()


class Ground(Enum):
    """What a limit was decided on, or why it could not be."""

    WITHIN = auto()

    REGRESSION = auto()
    B_LOST = auto()
    B_BROKEN = auto()
    B_HAS_NONE = auto()
    ZERO_ON_ONE_SIDE = auto()

    SPOILED = auto()
    A_HAS_NONE = auto()
    A_LOST = auto()
    CLIENT = auto()
    NO_INTERVAL = auto()
    WIDE_INTERVAL = auto()

    @property
    def state(self) -> State:
        if self is Ground.WITHIN:
            return State.PASSED
        fails = self in (Ground.REGRESSION, Ground.B_LOST, Ground.B_BROKEN, Ground.B_HAS_NONE, Ground.ZERO_ON_ONE_SIDE)
        return State.FAILED if fails else State.INCONCLUSIVE


class Ruling(msgspec.Struct, frozen=True):
    """On one limit."""

    metric: Metric
    limit: float
    change: Change
    ground: Ground
    looks_within: bool = False  # it is undecided, but nothing speaks against B
    runs_needed: int | None = None  # a side, if more runs would decide


class Gate(msgspec.Struct, frozen=True):
    state: State
    passed: bool  # it lets the command exit 0
    runs_needed: int | None
    limits: dict[Metric, float]
    rulings: Hidden[list[Ruling]]

    @property
    def exit_code(self) -> int:
        if self.passed:
            return 0
        return 1 if self.state is State.FAILED else 3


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


def apply_limits(limits: dict[Metric, float], changes: Mapping[Metric, Change], contest: Contest, strict: bool) -> Gate:
    rulings = [_rule(metric, limit, changes, contest) for metric, limit in limits.items()]
    if contest.loser is contest.b:
        rulings.insert(0, msgspec.structs.replace(rulings[0], ground=Ground.B_LOST, looks_within=False))
    if contest.broken is contest.b:
        rulings.insert(0, msgspec.structs.replace(rulings[0], ground=Ground.B_BROKEN, looks_within=False))
    state = min((each.ground.state for each in rulings), key=list(State).index)
    passed = all(each.ground is Ground.WITHIN or (each.looks_within and not strict) for each in rulings)
    needs = [each.runs_needed for each in rulings if each.runs_needed and state is State.INCONCLUSIVE]
    return Gate(state, passed, max(needs, default=None), limits, rulings)


def _rule(metric: Metric, limit: float, changes: Mapping[Metric, Change], contest: Contest) -> Ruling:
    each, a, b = changes[metric], contest.a, contest.b

    def ruling(ground: Ground, looks_within: bool = False, runs_needed: int | None = None) -> Ruling:
        return Ruling(metric, limit, each, ground, looks_within, runs_needed)

    if each.is_spoiled:
        return ruling(Ground.SPOILED)
    if each.b is None or not b.completed:
        return ruling(Ground.B_HAS_NONE)
    if each.a is None or not a.completed:
        return ruling(Ground.A_HAS_NONE)
    if is_jitter(metric, each.b - each.a if each.high is None else each.a * each.high):
        return ruling(Ground.WITHIN)
    if each.a == each.b == 0:
        return ruling(Ground.NO_INTERVAL, looks_within=True)
    if not (each.a and each.b):
        improved = worsening(metric, each.b - each.a) < 0
        return ruling(Ground.WITHIN if improved else Ground.ZERO_ON_ONE_SIDE)

    worse_by = worsening(metric, each.change or 0)
    if worse_by > limit:
        if worse_by - client_share(metric, b, a) <= limit:
            return ruling(Ground.CLIENT)
        if contest.loser is a:
            return ruling(Ground.A_LOST)
        if _is_shown(metric, limit, changes, contest):
            return ruling(Ground.REGRESSION)

    flattered_by = client_share(metric, a, b)  # a late client on A's side makes B look better than it is
    looks_within = worse_by + flattered_by <= limit
    if each.low is None or each.high is None or each.estimate is None:
        return ruling(Ground.NO_INTERVAL, looks_within, max(_USUAL_RUNS, a.runs_for_an_interval(metric)))
    at_most = max(worsening(metric, each.low), worsening(metric, each.high))
    if at_most <= limit:
        return ruling(Ground.WITHIN) if at_most + flattered_by <= limit else ruling(Ground.CLIENT, looks_within)

    runs = min(len(a.runs), len(b.runs))
    bound = math.log(max(1 + worsening(metric, limit), 1e-9))
    fewest = runs + 1 if runs >= FEWEST_RUNS else _USUAL_RUNS  # fewer runs have not shown how much they vary
    needed = each.estimate.runs_to_exclude(bound, runs, range(fewest, MOST_RUNS_NEEDED + 1))
    return ruling(Ground.WIDE_INTERVAL, looks_within, needed)


def _is_shown(metric: Metric, limit: float, changes: Mapping[Metric, Change], contest: Contest) -> bool:
    """Whether a regression past the limit is more than chance."""
    each = changes[metric]
    if each.verdict is Verdict.WORSE:
        return True
    if contest.method is Method.WELCH:  # repeats decide, however few requests each has
        found = contest.estimates([metric]).get(metric)
        least = max(limit, contest.method.least_change)
        return bool(found and min(worsening(metric, end) for end in found.interval()) > least)

    # Contiguous blocks cannot show a stall, which lies in one of them. Blocks that are dealt out like cards can.
    # A rate has no value for each request, so the mean E2E vouches for it.
    witness = LatencyMetric("mean", Latency.E2E) if isinstance(metric, Rate) else metric
    if min(run.samples(witness) for run in contest.runs) < _FEWEST_TO_FAIL or not changes[witness].change:
        return False
    found = contest.estimates([witness], dealt=True).get(witness)
    least = DRIFT - 1 if each.reason is Reason.TOO_FEW else _GROSS
    return bool(found and found.interval()[0] > max(limit, least))


def worsening(metric: Metric, change: float) -> float:
    return -change if isinstance(metric, Rate) else change
