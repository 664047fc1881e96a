"""When a run began to miss its SLO, and how long the server took to meet it again.

Take the requests in the order in which they came due. A miss scores 9 and any other -1. The *lapse* is the stretch with
the highest sum: it grows for as long as more than one request in ten misses, so a stray miss neither starts nor
prolongs it. The server has recovered if a few more requests follow.

The time to recover ends when the lapse's last miss came due. After a spike it starts when the load fell, which the
recipe's stages say. Anything else, such as a lost replica, has no known end, so there it starts at the first miss.

For example, a server takes 10 requests a second and gets 5, but from 10 s to 14 s it gets 20. That leaves 40 waiting,
and its spare 5 a second clear them in 8 s. An SLO of 1 s allows a queue of 10. So it is first missed at 11 s and last
at 20 s, and the time to recover is 6 s.
"""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from replay.analyze.document import Hidden
from replay.analyze.figures import FigureCalculator
from replay.analyze.requests import Requests
from replay.analyze.slices import TimedStage
from replay.analyze.slo import Slo

_MISSING = 0.1  # of the requests: the loss of one replica in eight still makes a lapse
_FEWEST_MISSES = 3  # fewer are a hiccup
_FEWEST_AFTER = 5  # requests, to show that a lapse is over


class Lapse(msgspec.Struct, frozen=True):
    """Times are when requests came due, in seconds from the start of the run."""

    first_missed_s: float
    last_missed_s: float
    missed: int
    spike_ended_s: float | None
    recovered: bool
    began_well: Hidden[bool]  # the SLO was met before it

    @property
    def recovery_s(self) -> float | None:
        if not self.recovered:
            return None
        since_s = self.first_missed_s if self.spike_ended_s is None else self.spike_ended_s
        return round(max(self.last_missed_s - since_s, 0.0), 9)


def worst_lapse(requests: Requests, calculator: FigureCalculator, stages: Sequence[TimedStage]) -> Lapse | None:
    if not (calculator.slo and calculator.can_judge):
        return None
    judged = requests[requests.decided & ~np.isnan(requests.due)]
    order = np.argsort(judged.due, kind="stable")
    due, missed = judged.due[order], ~calculator.good(judged)[order]

    sums = np.append(0, np.where(missed, _score_of_a_miss(calculator.slo), -1).cumsum())
    end = int((sums - np.minimum.accumulate(sums)).argmax())  # where the sum is furthest above an earlier low
    start = end - int(sums[: end + 1][::-1].argmin())  # the last time that it was at that low
    misses = int(missed[start:end].sum())
    if misses < _FEWEST_MISSES:
        return None
    recovered = len(due) - end >= _FEWEST_AFTER
    # A server that sheds load has its last miss just before the spike ends.
    shown_by = due[end + _FEWEST_AFTER - 1] if recovered else due[-1]
    spike_end = _spike_end(stages, float(due[start]), float(shown_by))
    return Lapse(
        first_missed_s=float(due[start]) / 1e3,
        last_missed_s=float(due[end - 1]) / 1e3,
        missed=misses,
        spike_ended_s=None if spike_end is None else spike_end / 1e3,
        recovered=recovered,
        began_well=start >= _FEWEST_AFTER,
    )


def _score_of_a_miss(slo: Slo) -> float:
    """A limit on a percentile allows some misses, so a lapse must have clearly more than those."""
    allowed = max(1 - clause.share(1) for clause in slo.clauses())
    return round(1 / max(_MISSING, min(2 * allowed, (1 + allowed) / 2)) - 1, 6)


def _spike_end(stages: Sequence[TimedStage], since: float, until: float) -> float | None:
    """Of the moments between the two at which the rate began to fall, the last at the highest rate."""
    corners = [corner for stage in stages for corner in zip(stage.rates, (stage.start, stage.end), strict=True)]
    falls = [(rate, at) for (rate, at), (then, _) in pairwise(corners) if then < rate and since <= at <= until]
    return max(falls)[1] if falls else None
