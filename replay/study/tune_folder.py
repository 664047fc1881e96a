"""The folder of a tuning: its findings, and below them a study folder for each trial and each confirmation."""

import contextlib
from collections.abc import Iterator

from replay.errors import InputError
from replay.study.folder import MANIFEST, Folder, open_folder
from replay.study.runner import StudyPlan, identity_before_launch, interrupted
from replay.study.server import check_ports_free
from replay.study.tune import TunePlan
from replay.trace.read import TraceFile

FINDINGS = "tune.json"


@contextlib.contextmanager
def open_tune_folder(plan: TunePlan) -> Iterator[Folder]:
    """Findings of another grid or other levels stay until there are new ones, since a trial may yet be refused."""
    commands, levels = [each.command for each in plan.candidates], plan.sweep_plan
    for command in commands:
        command.check_program()
    check_ports_free(plan.server)
    trials = StudyPlan(plan.trace, plan.folder, [plan.server], commands=commands)
    purpose = {
        "task": "tune",
        "goal": str(levels.goal),
        "levels": [levels.axis, *levels.concurrencies, *levels.rates],
        **identity_before_launch(TraceFile(plan.trace), trials),
    }
    findings = plan.folder / FINDINGS
    with open_folder(plan.folder, purpose) as folder:
        if findings in folder.contents() and not (plan.force or folder.differences()):
            raise InputError(
                f"{plan.folder} already holds this whole study, so nothing was sent. Pass --force to run it again, or "
                f"see what it found in {findings}."
            )
        folder.check(findings)
        try:
            yield folder
        except KeyboardInterrupt:
            raise interrupted() from None


def start_afresh(plan: TunePlan, folder: Folder) -> None:
    """All at once. Otherwise a tuning that is stopped, and goes on without `force`, would mix old runs with new."""
    names = [each.folder_name for each in plan.candidates]
    tops = [parent / name for parent in (plan.folder, plan.folder / "confirm") for name in names]
    with contextlib.ExitStack() as stack:
        paths = [manifest.parent for top in tops for manifest in top.rglob(MANIFEST)]
        studies = [folder, *(stack.enter_context(open_folder(path, {})) for path in paths)]
        if any(path.resolve() == plan.trace.resolve() for study in studies for path in study.contents()):
            raise InputError(f"{plan.trace} is one of the files of {plan.folder}. Choose another folder with -o.")
        for study in studies:
            study.clear()
