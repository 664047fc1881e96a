"""Work that is not sending or receiving is done in the gaps between sends."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns


@dataclass(slots=True)
class Chore:
    step: Callable[[], bool]  # does a little, and says whether there is more
    period_ns: int
    patience_ns: int  # how long it waits for a gap before it is done regardless
    due_ns: int = 0
    cost_ns: int = 0


def do_chores(chores: list[Chore], next_send_ns: Callable[[], int]) -> int:
    """Takes a step of each chore that is due and fits before the next send. Returns when to be called again."""
    for chore in chores:
        now_ns = monotonic_ns()
        if now_ns < chore.due_ns:
            continue
        if now_ns + 2 * chore.cost_ns < next_send_ns() or now_ns > chore.due_ns + chore.patience_ns:
            more = chore.step()
            end_ns = monotonic_ns()
            chore.cost_ns = max(end_ns - now_ns, chore.cost_ns * 3 // 4)
            if not more:
                chore.due_ns = end_ns + chore.period_ns
    # Those still due have more to do, or wait for the gap after the next send.
    now_ns, send_ns = monotonic_ns(), next_send_ns()
    return min(c.due_ns if c.due_ns > now_ns or now_ns + 2 * c.cost_ns < send_ns else send_ns for c in chores)
