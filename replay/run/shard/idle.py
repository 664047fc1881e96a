"""Work that is not sending or receiving is done in the gaps between sends."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns


@dataclass(slots=True)
class Chore:
    step: Callable[[], bool]  # does a little, and says whether there is more
    period_ns: int
    patience_ns: int  # how long it waits for a gap that it fits; then it takes the start of any
    due_ns: int = 0
    cost_ns: int = 0  # what a step has lately taken, with a margin


def do_chores(chores: list[Chore], next_send_ns: Callable[[], int], just_sent: bool) -> int:
    """Takes a step of each chore that is due and fits before the next send. Returns when to be called again."""
    now_ns, send_ns = monotonic_ns(), next_send_ns()
    again_ns = send_ns  # a chore that does not fit waits for the gap after that send
    for chore in chores:
        if now_ns >= chore.due_ns:
            if now_ns + chore.cost_ns > send_ns and not (just_sent and now_ns > chore.due_ns + chore.patience_ns):
                continue
            more = chore.step()
            began_ns, now_ns, send_ns = now_ns, monotonic_ns(), next_send_ns()
            chore.cost_ns = max((now_ns - began_ns) * 3 // 2, chore.cost_ns * 15 // 16)
            if not more:
                chore.due_ns = now_ns + chore.period_ns
        again_ns = min(again_ns, chore.due_ns)
    return again_ns
