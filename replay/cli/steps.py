"""Shows the steps of long work on stderr: a bar in a terminal, an occasional line in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator

from replay.cli.console import say
from replay.compile import OnStep

_LOG_EVERY_S = 5  # so quick work prints nothing, and slow work does not look stuck


@contextlib.contextmanager
def showing_steps() -> Iterator[OnStep]:
    if not sys.stderr.isatty():
        yield _logger()
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    with Progress(console=Console(stderr=True), transient=True) as bar:
        tasks: dict[str, TaskID] = {}

        def show(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                for finished in bar.task_ids:
                    bar.remove_task(finished)
                tasks.clear()
                tasks[step] = bar.add_task(step, total=total)
            label = f"{step}: {done:,}" if done and not total else step
            bar.update(tasks[step], description=label, completed=done, total=total)

        yield show


def _logger() -> OnStep:
    due = time.monotonic() + _LOG_EVERY_S

    def show(step: str, done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due and done != total:
            due = time.monotonic() + _LOG_EVERY_S
            say(f"{step}: {done / total:.0%}" if total else f"{step}: {done:,}")

    return show
