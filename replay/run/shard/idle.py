"""Work that is not sending or receiving is done in the gaps between sends."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns

_MARGIN_NS = 60_000  # a step whose code has left the caches takes longer than it lately did


@dataclass(slots=True)
class IdleTask:
    step: Callable[[], bool]  # does a little, and says whether there is more
    period_ns: int
    patience_ns: int  # how long it waits for a gap that it fits; then it takes the start of any
    due_ns: int = 0
    cost_ns: int = 0  # what a step has lately taken, with a margin


def do_idle_tasks(tasks: list[IdleTask], next_send_ns: Callable[[], int], just_sent: bool) -> int:
    """Takes a step of each task that is due and fits before the next send. Returns when to be called again."""
    now_ns, send_ns = monotonic_ns(), next_send_ns()
    again_ns = send_ns  # a task that does not fit waits for the gap after that send
    for task in tasks:
        if now_ns >= task.due_ns:
            fits = now_ns + task.cost_ns + _MARGIN_NS <= send_ns
            has_waited_too_long = now_ns > task.due_ns + task.patience_ns
            if not (fits or (just_sent and has_waited_too_long)):
                continue
            more = task.step()
            began_ns, now_ns, send_ns = now_ns, monotonic_ns(), next_send_ns()
            task.cost_ns = max((now_ns - began_ns) * 3 // 2, task.cost_ns * 15 // 16)
            if not more:
                task.due_ns = now_ns + task.period_ns
        again_ns = min(again_ns, task.due_ns)
    return again_ns
