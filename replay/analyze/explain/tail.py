"""Finds a run's slow tail, and what its extra TTFT was spent on."""

from dataclasses import dataclass

import msgspec
import numpy as np

from replay.analyze.document import Hidden, Inline
from replay.analyze.explain.causes import Cause, split
from replay.analyze.explain.culprits import Blame, blame
from replay.analyze.explain.timings import Named, Timings
from replay.analyze.metrics import Floats, Integers

_TIMES_THE_USUAL, _LEAST_EXTRA_MS = 1.8, 50  # a slow request takes so many times as long, and so much longer
_LITTLE_WAIT = 0.25  # the quantile of waiting that a usual TTFT holds
_TIMES_THE_MEDIAN = 1.25  # where all wait alike, none is slow
_TAIL, _ALIKE = 0.05, 0.8  # the tail is the slowest so many, and those nearly as slow as they
_QUICK = 0.1  # the quantile against which culprits are judged: they may have delayed the median too
_LISTED = 10  # of the slowest requests: as many as fit on a screen


class Slow(msgspec.Struct, frozen=True):
    request: Inline[Named]
    ttft_ms: float
    input_tokens: int
    uncached_tokens: int
    cause: Cause  # its largest
    cause_ms: float
    held_by: int | None  # a culprit's id
    culprit: Hidden[Named | None]


@dataclass(frozen=True)
class Tail:
    requests: int
    from_ms: float  # the least TTFT in it
    shares: dict[Cause, float]  # of its extra TTFT, largest first
    slowest: list[Slow]
    blame: Blame
    causes: Integers  # of every request: its largest as an index of `Cause`, or -1 if it was not slow


def slow_tail(run: Timings) -> Tail | None:
    """None if even the slowest 1% are not slow."""
    felt, parts = run.felt, split(run)
    quick, median, tail_from, p99 = np.quantile(felt, [_QUICK, 0.5, 1 - _TAIL, 0.99]).tolist()
    # On an overloaded server the median has waited too, and the slowest only twice as long.
    usual = min(median, float(np.median(parts.prefill) + np.quantile(felt - parts.prefill, _LITTLE_WAIT)))
    slow_from = max(usual + _notable_ms(usual), _TIMES_THE_MEDIAN * median)
    if felt[felt >= p99].mean() < slow_from:
        return None
    slow, in_tail = felt >= slow_from, felt >= max(slow_from, _ALIKE * tail_from)
    extra: Floats = parts.parts  # which is not needed again, so it is changed in place
    extra -= extra.mean(axis=0, dtype=float, where=(felt <= median)[:, None])
    np.maximum(extra, 0, out=extra)
    of_tail = extra[in_tail].sum(axis=0, dtype=float)
    shares = dict(zip(Cause, (of_tail / of_tail.sum()).tolist(), strict=True))
    if not len(run.preemptions[0]):  # the server does not count them, so a share of 0 would claim too much
        del shares[Cause.PREEMPTION]
    causes = np.where(slow, extra.argmax(axis=1), -1).astype(np.int8)
    blamed = blame(run, parts, _notable_ms(quick))
    slowest = []
    for at in np.flatnonzero(slow)[np.argsort(-felt[slow], kind="stable")[:_LISTED]]:
        culprit = run.named(blamed.held_by[at]) if blamed.held_by[at] >= 0 else None
        slowest.append(
            Slow(
                request=run.named(at),
                ttft_ms=float(felt[at]),
                input_tokens=int(run.requests.tokens_in[run.rows[at]]),
                uncached_tokens=int(run.uncached[at]),
                cause=list(Cause)[causes[at]],
                cause_ms=round(float(extra[at].max()), 3),
                held_by=culprit.request_id if culprit else None,
                culprit=culprit,
            )
        )
    largest_first = dict(sorted(shares.items(), key=lambda each: -each[1]))
    return Tail(int(in_tail.sum()), felt[in_tail].min().item(), largest_first, slowest, blamed, causes)


def _notable_ms(usual_ms: float) -> float:
    """The least extra time that makes a request slow."""
    return max((_TIMES_THE_USUAL - 1) * usual_ms, _LEAST_EXTRA_MS)
