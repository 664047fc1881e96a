"""Finds the configuration of a server that holds the most load within an SLO. It is made of the other studies.

1. Each configuration is started, and gets a `sweep`. Once there is a leader, that begins just above the leader's load.
   Most configurations miss the SLO there, in one run that is cut short, and are dropped.
2. The leader gets a `verify`. If it is corrupt, step 1 is done again without it: the runs so far are kept, so only
   those that were dropped for its sake need new ones.
3. The best of many noisy figures is partly luck. So the leader and the runner-up take turns in an `ab` of fresh runs.

Each step depends only on stored runs, so a study that was killed goes the same way again, and on from there.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from replay.analyze.capacity import Axis, Goal, Step, sweep_of
from replay.analyze.compare import Comparison, Point, compare
from replay.analyze.diff import Verdict, diff_results
from replay.analyze.findings import Finding
from replay.analyze.metrics import Rate
from replay.analyze.tuning import Confirmation, Trial, TrialOutcome, Tuning, Winner
from replay.analyze.verify import Soundness
from replay.errors import InputError, ReplayError, as_flag, spell
from replay.run import Watcher
from replay.settings import Settings, reaching
from replay.study.ab import Rounds, take_turns
from replay.study.folder import make_folder
from replay.study.grid import Candidate
from replay.study.runner import Interrupted, StudyPlan, open_study
from replay.study.server import NotStarted, launched
from replay.study.sweep import SweepPlan, run_levels
from replay.study.verify import USERS, VerifyPlan, verify
from replay.trace.read import TraceFile

_TO_LEAD = 1.03  # times the leader's load: a search cannot tell a smaller gain from noise
_CONFIRMING_RUNS = 3  # a side: the fewest that show how much runs vary
_MOST_VERIFYING_USERS = 256


@dataclass(frozen=True)
class TunePlan:
    trace: Path
    folder: Path
    server: Settings
    sweep_plan: SweepPlan
    candidates: Sequence[Candidate]
    force: bool = False

    def __post_init__(self) -> None:
        if not self.sweep_plan.goal:
            raise InputError('tune finds the most load within an SLO. Add one, such as slo = "p95_ttft=2s".')


def tune(plan: TunePlan, watcher: Watcher) -> Tuning:
    return _Tuner(plan, watcher).run()


class _Tuner:
    def __init__(self, plan: TunePlan, watcher: Watcher) -> None:
        assert plan.sweep_plan.goal
        self._plan, self._watcher = plan, watcher
        self._goal: Goal = plan.sweep_plan.goal
        self._candidates = {each.folder_name: each for each in plan.candidates}
        self._opened: set[Path] = set()  # the folders that `force` has cleared
        self._out: dict[str, Trial] = {}  # those that are not tried again
        self._findings: dict[Path, list[Finding]] = {}  # by folder, since a search may be made twice
        self._seconds: list[float] = []  # that each trial with new runs took

    def run(self) -> Tuning:
        while True:
            trials = self._search_all()
            contenders = (x for x in trials if x.outcome in (TrialOutcome.MEASURED, TrialOutcome.DROPPED))
            ranked = sorted(contenders, key=lambda x: (x.outcome is TrialOutcome.MEASURED, x.promise), reverse=True)
            if not ranked or self._verify(ranked[0]):
                break
        winner = ranked[0] if ranked else None
        runner_up = max(ranked[1:], key=lambda trial: trial.promise, default=None)
        confirmation, misses = Confirmation.UNOPPOSED, 0
        if winner and runner_up:
            confirmation, misses = self._confirm(winner, runner_up)
        comparison = self._compare(trials)
        best = None
        if winner and comparison:
            point = _point_of(winner, comparison)
            others = runner_up.values if runner_up else None
            best = Winner(winner.values, winner.command, winner.capacity, confirmation, others, misses, point)
        return Tuning(
            best=best,
            trials=trials,
            axis=self._plan.sweep_plan.axis,
            goal=self._goal,
            winner=winner,
            runner_up=runner_up,
            comparison=comparison,
            findings=[finding for findings in self._findings.values() for finding in findings],
        )

    def _search_all(self) -> list[Trial]:
        """Gives the trials in the grid's order."""
        trials: dict[str, Trial] = {}
        for number, key in enumerate(_in_order_of_trial(list(self._candidates)), 1):
            if key in self._out:
                trials[key] = self._out[key]
                continue
            candidate = self._candidates[key]
            self._watcher.notify(f"Trial {number} of {len(self._candidates)}: {candidate.name}.{self._eta(number)}")
            measured = [each.load for each in trials.values() if each.outcome is TrialOutcome.MEASURED]
            trials[key] = self._search(candidate, max(measured, default=0))
        return [trials[key] for key in self._candidates]

    def _eta(self, number: int) -> str:
        if not self._seconds:
            return ""
        left = len(self._candidates) - number + 1
        minutes = left * sum(self._seconds) / len(self._seconds) / 60
        return f" ETA of the search: {math.ceil(minutes):,} min."

    def _search(self, candidate: Candidate, leading: float) -> Trial:
        plan, folder, began = self._plan, self._plan.folder / candidate.folder_name, time.monotonic()
        trial = Trial(
            values=candidate.values,
            outcome=TrialOutcome.MISSED_SLO,
            command=candidate.command.shown,
            folder=str(folder),
            name=candidate.name,
        )
        sweep_plan = plan.sweep_plan
        if leading and sweep_plan.is_search:
            to_lead = math.ceil(leading * _TO_LEAD) if sweep_plan.axis is Axis.CONCURRENCY else leading * _TO_LEAD
            sweep_plan = replace(sweep_plan, first=to_lead, floor=to_lead)
        try:
            with open_study(self._study_plan(folder, [candidate]), sweep_plan.task, self._watcher, self._goal) as study:
                steps = run_levels(study, sweep_plan)
        except (InputError, Interrupted):
            raise
        except ReplayError as error:
            return self._give_up(trial, error)
        self._findings[folder] = study.findings
        if study.has_sent:
            self._seconds.append(time.monotonic() - began)
        found = sweep_of(
            str(plan.trace),
            sweep_plan.axis,
            steps,
            self._goal,
            sweep_plan.attainment,
            sweep_plan.is_search,
            [],
            sweep_plan.floor,
        )
        trial.runs, trial.below = len(steps), found.bracket.failed.load if found.bracket.failed else None
        if found.best and (codes := steps[found.best].report.slo_eased_by):
            trial.outcome = TrialOutcome.REJECTED
            shown_by = f"replay report {steps[found.best].report.path}"
            trial.error = f"It met the SLO by doing less than was asked ({', '.join(codes)}). See: {shown_by}"
        elif found.best and found.capacity:
            trial.outcome, trial.load, trial.capacity = TrialOutcome.MEASURED, found.best, found.capacity
            trial.promise = found.capacity, _throughput(steps[found.best])
        elif found.below_floor and (failed := found.bracket.failed):
            trial.outcome, trial.promise = TrialOutcome.DROPPED, (failed.load / max(failed.strain, _TO_LEAD), 0)
        elif found.bracket.unknown and not found.bracket.failed:
            trial.outcome, trial.error = TrialOutcome.FAILED, "The client lagged in every run, so nothing is known."
        return trial

    def _give_up(self, trial: Trial, error: ReplayError) -> Trial:
        self._watcher.notify(error.message)
        trial.outcome, trial.error = TrialOutcome.FAILED, spell(error.message, as_flag)
        if isinstance(error, NotStarted):
            trial.outcome = TrialOutcome.NOT_STARTED
            trial.error, trial.log_end = spell(error.cause, as_flag), error.log_end
        self._out[Path(trial.folder).name] = trial
        return trial

    def _verify(self, leader: Trial) -> bool:
        """Whether it may win. A verdict of `unclear` does not stop it, and is reported."""
        plan, key = self._plan, Path(leader.folder).name
        candidate, folder = self._candidates[key], plan.folder / "verify" / key
        users = int(leader.load) if plan.sweep_plan.axis is Axis.CONCURRENCY else USERS
        checks = VerifyPlan(concurrency=min(max(users, 2), _MOST_VERIFYING_USERS))
        self._watcher.notify(f"Verifying the replies of {leader.name}.")
        make_folder(folder)
        try:
            with launched(
                candidate.command, plan.server, TraceFile(plan.trace), folder / "server.log", self._watcher.notify
            ):
                server = reaching(plan.server)
                leader.verification = verify(plan.trace, folder, server, checks, self._watcher, force=True)
        except InputError:
            raise
        except ReplayError as error:
            self._give_up(leader, error)
            return False
        leader.verify = leader.verification.verdict
        if leader.verify is Soundness.CORRUPT:
            leader.outcome, self._out[key] = TrialOutcome.REJECTED, leader
        return leader.verify is not Soundness.CORRUPT

    def _confirm(self, winner: Trial, runner_up: Trial) -> tuple[Confirmation, int]:
        """At the winner's load: it holds the SLO where the other never does, or clearly serves more within it.

        Also gives the number of runs in which the winner missed the SLO.
        """
        keys = [Path(trial.folder).name for trial in (winner, runner_up)]
        load = self._plan.sweep_plan.load_at(winner.load)
        folder = self._plan.folder / "confirm" / keys[0] / keys[1] / f"{winner.load:g}"
        self._watcher.notify(f"Confirming {winner.name} against {runner_up.name}, on fresh runs.")
        study_plan = replace(self._study_plan(folder, [self._candidates[key] for key in keys]), restart=True)
        try:
            with open_study(study_plan, "ab", self._watcher, self._goal) as study:
                ours, theirs = take_turns(study, Rounds(2, _CONFIRMING_RUNS, load))
        except (InputError, Interrupted):
            raise
        except ReplayError as error:
            self._watcher.notify(error.message)
            return Confirmation.UNFINISHED, 0
        self._findings[folder] = study.findings
        misses = sum(step.meets_slo is False for step in ours)
        if all(step.meets_slo for step in ours) and all(step.meets_slo is False for step in theirs):
            return Confirmation.CONFIRMED, misses
        found = diff_results(folder / "a", folder / "b", slo=self._plan.sweep_plan.slo)
        is_ahead = found.metrics[Rate.GOODPUT].verdict is Verdict.WORSE
        return Confirmation.CONFIRMED if is_ahead else Confirmation.TOO_CLOSE, misses

    def _study_plan(self, folder: Path, candidates: list[Candidate]) -> StudyPlan:
        plan = self._plan
        force = plan.force and folder not in self._opened
        self._opened.add(folder)
        servers = [replace(plan.server, labels={**plan.server.labels, **each.labels}) for each in candidates]
        return StudyPlan(plan.trace, folder, servers, force=force, commands=[each.command for each in candidates])

    def _compare(self, trials: list[Trial]) -> Comparison | None:
        ran = [(x.name, Path(x.folder)) for x in trials if x.runs and x.outcome is not TrialOutcome.REJECTED]
        return compare(ran, slo=self._plan.sweep_plan.slo, attainment=self._plan.sweep_plan.attainment) if ran else None


def _in_order_of_trial(keys: list[str]) -> list[str]:
    """The grid's first configuration, and then the rest from its end.

    Each new leader costs a whole search. People write values in rising or falling order, so the best often lies towards
    one end, and walking up to it would make a leader of nearly every configuration on the way.
    """
    return keys[:1] + keys[:0:-1]


def _throughput(step: Step) -> float:
    return step.report.steady_value(step.report.figures.main_rate) or 0


def _point_of(winner: Trial, comparison: Comparison) -> Point | None:
    own = (point for point in comparison.points if Path(point.runs[0]).parent == Path(winner.folder))
    return next((point for point in own if winner.load in (point.concurrency, point.rate)), None)
