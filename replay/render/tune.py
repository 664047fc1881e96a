"""The view of a tuning."""

from collections.abc import Iterator

from replay.analyze.capacity import Axis
from replay.analyze.findings import Finding
from replay.analyze.tuning import Confirmation, Trial, TrialOutcome, Tuning
from replay.analyze.verify import Soundness
from replay.render import verify
from replay.render.blocks import NONE, Block, Doubt, Facts, Section, Table, Text, View
from replay.render.compare import compare_view
from replay.render.findings import doubts_of, less_work
from replay.units import counted

_OUTCOMES = {
    TrialOutcome.MEASURED: "measured",
    TrialOutcome.DROPPED: "dropped: not above the leader",
    TrialOutcome.MISSED_SLO: "missed the SLO at every load",
    TrialOutcome.NOT_STARTED: "did not start",
    TrialOutcome.FAILED: "failed",
    TrialOutcome.REJECTED: "rejected: its replies are not right",
}


def tune_view(found: Tuning, with_charts: bool = False) -> View:
    unit = "users" if found.axis is Axis.CONCURRENCY else "requests/s"
    rows = [[x.name, _capacity(x), str(x.runs), _OUTCOMES[x.outcome]] for x in found.trials]
    blocks: list[Block] = [
        Table("", ["configuration", unit, "runs", "outcome"], rows, (0, 3)),
        Facts({"Launch": found.best.command} if found.best else {}),
    ]
    if found.comparison:
        compared = compare_view(found.comparison, with_charts).blocks
        blocks += compared if with_charts else [Section("Every run", compared)]
    logs = [Text(f"{trial.name}: {trial.log_end}") for trial in found.trials if trial.log_end]
    blocks.append(Section("The end of the logs of those that did not start", logs))
    return View("tune", "", conclusion(found), [*doubts_of(findings_of(found)), *map(Doubt, notes(found))], blocks)


def conclusion(found: Tuning) -> str:
    if not (found.best and found.winner):
        return f"No configuration with sound replies is known to meet {found.goal}."
    capacity = found.winner.capacity or 0
    load = counted(int(capacity), "user") if found.axis is Axis.CONCURRENCY else f"{capacity:g} requests/s"
    holds = f"{found.winner.name} holds the most within the SLO: {load}."
    if found.best.point and (codes := found.best.point.eased_by):
        holds += f" It {less_work(codes)}, so it may hold less."
    sentences = [holds, _confirmed(found.best.confirmation, found.runner_up)]
    if misses := found.best.fresh_runs_missed:
        sentences.append(f"At that load it missed the SLO in {counted(misses, 'fresh run')}, so plan for less.")
    return " ".join(sentences)


def _confirmed(confirmation: Confirmation, runner_up: Trial | None) -> str:
    if not runner_up:
        return "No other configuration could be held against it."
    if confirmation is Confirmation.CONFIRMED:
        return f"Fresh runs confirm that it beats {runner_up.name}."
    if confirmation is Confirmation.UNFINISHED:
        return f"That is not confirmed, since a server failed in the fresh runs against {runner_up.name}."
    return f"But on fresh runs it and {runner_up.name} are too close to tell apart."


def findings_of(found: Tuning) -> list[Finding]:
    """Those of the winner's run, and those of the study."""
    of_winner = found.best.point.audit.findings if found.best and found.best.point else []
    return [*of_winner, *found.findings]


def notes(found: Tuning) -> Iterator[str]:
    for trial in found.trials:
        if trial.error:
            yield f"{trial.name}: {trial.error}"
        elif trial.verification and trial.verify is not Soundness.SOUND:
            yield f"{trial.name}: {verify.conclusion(trial.verification)}"
    if found.winner and found.winner.below is None:
        yield f"{found.winner.name} met the SLO at the highest load that was run, so it may hold more."


def _capacity(trial: Trial) -> str:
    if trial.capacity:
        return f"{trial.capacity:g}"
    return f"< {trial.below:g}" if trial.below else NONE
