"""One trace at several loads: those of a list, or those that a capacity search chooses."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from replay.analyze.capacity import Axis, Goal, Step, Sweep, sweep_of
from replay.analyze.findings import Code
from replay.analyze.slo import Slo
from replay.analyze.standing import require_tags
from replay.errors import InputError
from replay.settings import Load
from replay.study.cutoff import Cutoff
from replay.study.runner import Study
from replay.study.search import Search
from replay.trace.read import TraceFile
from replay.units import counted

_MOST_LEVELS = 1000  # far above real use
_MOST_USERS = 10_000  # that a search goes up to by itself
_CONVERSATIONS_A_USER = 3  # with fewer, a run that does not loop has no steady window
_FEWEST_USERS = 4  # a search that could try no more than this is not worth its runs


@dataclass(frozen=True)
class SweepPlan:
    """The levels to run. With neither list, they are searched for."""

    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    slo: str | None = None
    attainment: float = 0.99
    common: Load = field(default_factory=Load)  # what every level shares: its duration, and whether it loops
    finds_users: bool = False  # the search is for users, and not for a rate
    first: float | None = None  # the load that a search tries first: a guess at the limit
    floor: float | None = None  # a search stops once it has shown that the limit is below this

    def __post_init__(self) -> None:
        if (self.concurrencies or self.finds_users) and self.rates:
            raise InputError("--concurrency and --rate are two kinds of sweep. Give one of them.")
        if not self.goal and self.finds_users:
            raise InputError("--concurrency auto finds the most users within an SLO. Add one, like --slo p95_ttft=2s.")
        if not self.goal and self.is_search:
            raise InputError("Say what to sweep: --concurrency 1,2,4, --rate 1,2,4, or --slo ttft=500ms to search.")
        for flag, values in ("--concurrency", self.concurrencies), ("--rate", self.rates):
            if len(values) > _MOST_LEVELS:
                raise InputError(f"{flag} lists {len(values):,} levels. The most is {_MOST_LEVELS:,}.")
            if not all(0 < value < math.inf for value in values) or len(set(values)) < len(values):
                raise InputError(f"{flag} needs finite numbers above 0, each only once. Write it like {flag} 1,2,4.")
            for value in values:
                self.load_at(value)  # which refuses what is out of range

    def looped_if_needed(self) -> "SweepPlan":
        """Only a loop has work for any number of users, so a search for users with a duration is one."""
        needed = self.finds_users and self.common.duration_s is not None
        return replace(self, common=replace(self.common, loop=True)) if needed else self

    @property
    def any_level(self) -> Load:
        """For the checks before the first run. A loop needs a pace, which each level then sets."""
        return replace(self.common, concurrency=1) if self.common.loop else self.common

    def load_at(self, value: float) -> Load:
        if self.axis is Axis.CONCURRENCY:
            return replace(self.common, concurrency=int(value))
        return replace(self.common, rate=value)

    @property
    def axis(self) -> Axis:
        return Axis.CONCURRENCY if self.concurrencies or self.finds_users else Axis.RATE

    @property
    def is_search(self) -> bool:
        return not (self.concurrencies or self.rates)

    @property
    def task(self) -> str:
        """A list's runs serve any other list, but a search cuts its runs short by its own goal."""
        if not self.is_search:
            return "sweep"
        return f"search for the users within {self.goal}" if self.finds_users else f"search for {self.goal}"

    @property
    def goal(self) -> Goal | None:
        return None if self.slo is None else Goal(Slo.parse(self.slo), self.attainment)


def sweep(study: Study, plan: SweepPlan) -> Sweep:
    steps = run_levels(study, plan)
    goal = plan.goal
    flags = ["--slo", str(goal.slo), "--attainment", f"{goal.attainment * 100:.10g}%"] if goal else []
    study.require_news(shlex.join(["replay", "compare", str(study.folder.path), *flags]))
    return sweep_of(
        str(study.trace), plan.axis, steps, goal, plan.attainment, plan.is_search, study.findings, plan.floor
    )


def run_levels(study: Study, plan: SweepPlan) -> dict[float, Step]:
    goal, axis = plan.goal, plan.axis
    tags = _tags(study, goal.slo) if goal else []
    steps: dict[float, Step] = {}
    for value in plan.concurrencies or plan.rates or _searched(_search(study, plan), steps):
        load = plan.load_at(value)
        cutoff = Cutoff(goal, load, study.requests, tags) if goal and plan.is_search else None
        steps[value] = step = study.result(study.folder.path / f"{axis}-{value:.15g}.parquet", 0, load, cutoff)
        if step.meets_slo is None and step.unjudged and not step.report.audit.client_disturbed:
            raise InputError(_why_unjudged(step))
        if goal:
            came_due = f" ({step.got:g} came due)" if axis is Axis.RATE and step.got != value else ""
            study.notify(f"At {axis} {value:g}{came_due}: {_outcome(step)}.")
    return steps


def _tags(study: Study, slo: Slo) -> list[str | None]:
    """Each row's, if the SLO limits any."""
    require_tags(slo, study.trace)
    return list(TraceFile(study.trace).first_pass().values("tag")) if slo.tags else []


def _search(study: Study, plan: SweepPlan) -> Search:
    most: float = math.inf
    if plan.finds_users and plan.common.loop:
        most = max(_MOST_USERS, plan.first or 0)
    elif plan.finds_users:
        conversations = len(np.unique(TraceFile(study.trace).first_pass().integers("session_id")))
        most = conversations // _CONVERSATIONS_A_USER
        if most < _FEWEST_USERS:
            raise InputError(
                f"{study.trace} has {counted(conversations, 'conversation')}, too few to keep many users busy. Add a "
                "time for each level, such as --duration 5min, and the search goes round it."
            )
    elif study.requests < 2 and not plan.common.loop:
        raise InputError("A trace of one request has no rate to search for. Use a trace of a few hundred.")
    return Search(plan.axis, max(study.requests, 2), most, plan.first, plan.floor)


def _searched(search: Search, steps: dict[float, Step]) -> Iterator[float]:
    """The caller adds each step before it asks for the next load."""
    while load := search.next_load([step.level for step in steps.values() if step.level]):
        yield load


def _why_unjudged(step: Step) -> str:
    path = step.report.path
    if step.report.slo_unjudged:
        return (
            f"{path} has no TPOT or ITL, so --slo cannot be judged; `replay report` on it says why. Limit e2e instead."
        )
    return (
        f"{step.unjudged[0]} cannot be judged: no request in the steady window of {path} has that figure. "
        "Run each level for longer, or leave that limit out."
    )


def _outcome(step: Step) -> str:
    if step.meets_slo is None:
        return "the client lagged, so nothing is known"
    if step.meets_slo:
        return "met the SLO"
    if step.report.audit.has(Code.QUEUE_GREW):
        return "missed the SLO, since the queue kept growing"
    return f"missed the SLO{', and was cut short' if step.report.audit.broken_off else ''}"
