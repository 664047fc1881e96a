"""Finds the size of LRU cache that would have hit what the server says that it hit, request by request."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

import numpy as np

from replay.analyze.cache import BLOCK_TOKENS, CurvePoint, Reuse, limit_notes, prompts_in, reuse_in
from replay.analyze.explain.timings import Timings
from replay.analyze.metrics import Floats, Mask
from replay.errors import InputError, as_flag, spell
from replay.trace.read import TraceFile

_SLACK_TOKENS, _SLACK_SHARE = 32, 0.03  # of a prompt: templates and tokenizers blur a count by so much
_LARGEST_BLOCK = 256
_FEWEST_MISSES = 3
_LITTLE = 0.02  # of the reusable tokens
_SIZE_STEP = 1.03
_SIZE_SLACK = 1.3  # requests in flight blur the size by so much
_MOST_MISFITS = 0.1  # requests that the size does not account for, for each that missed


class Finding(StrEnum):
    FITS = auto()
    HELD_ALL = auto()  # so it is at least `least_tokens`
    HELD_NOTHING = auto()  # so it is off, or at most `most_tokens`
    NO_SIZE_FITS = auto()
    NO_REUSE = auto()
    NO_PROMPTS = auto()
    NOT_REPORTED = auto()


@dataclass(frozen=True)
class CacheFit:
    """Sizes are of one server of a fleet."""

    finding: Finding
    tokens: int | None = None
    least_tokens: int | None = None  # with the next: the sizes that fit about as well
    most_tokens: int | None = None
    gain_at_twice: float | None = None  # in hit rate
    curve: list[CurvePoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def fit_cache(file: TraceFile, run: Timings) -> CacheFit:
    if np.isnan(run.cached).all():
        return CacheFit(Finding.NOT_REPORTED)
    try:
        prompts = prompts_in(file.first_pass())  # each pass of a loop has prompts of its own
    except InputError as error:  # an edit has removed rows that others build on
        return CacheFit(Finding.NO_PROMPTS, notes=[spell(error.message, as_flag)])
    reporting = np.isin(run.server, run.server[run.cached >= 0])
    run = run[reporting & (run.rows < len(prompts.lengths))]
    lengths, replies, cached, sent, first = np.zeros((5, len(prompts.lengths)))
    lengths[:] = prompts.lengths
    lengths[run.rows], replies[run.rows], sent[run.rows], first[run.rows] = run.tokens, run.replied, run.sent, run.first
    cached[run.rows] = np.nan_to_num(run.cached)  # some servers leave out a count of 0
    orders = [run.rows[run.server == server] for server in np.unique(run.server)]
    reuse = reuse_in(prompts.recounted(lengths, replies), *orders or [run.rows])

    # Whether a prompt hits one whose prefill is still under way depends on the scheduler, and not on the size.
    judged = np.zeros(len(lengths), bool)
    judged[run.rows] = True
    deepest = np.flatnonzero(np.diff(reuse.user, append=-1))
    judged[reuse.user[deepest]] = first[reuse.last_user[deepest]] <= sent[reuse.user[deepest]]
    block = max(np.gcd.reduce(cached.astype(int), initial=_LARGEST_BLOCK), BLOCK_TOKENS) if cached.any() else 0
    fit = _fit(reuse, cached, judged, block + _SLACK_TOKENS + _SLACK_SHARE * lengths)
    return replace(fit, curve=reuse.curve(steps=4), notes=limit_notes(prompts, file))


def _fit(reuse: Reuse, cached: Floats, judged: Mask, slack: Floats) -> CacheFit:
    ideal = reuse.hits(np.inf)
    could_hit = judged & (ideal > slack)
    missed, hit = could_hit & (cached < ideal - slack), could_hit & (cached > slack)
    needed = (reuse.ahead + reuse.tokens)[(hit & ~missed)[reuse.user]]
    held_all = CacheFit(Finding.HELD_ALL, least_tokens=int(needed.max(initial=0)))
    if missed.sum() < _FEWEST_MISSES:
        return held_all if hit.sum() > missed.sum() else CacheFit(Finding.NO_REUSE)
    if not hit.any():
        nearest = (reuse.ahead + slack[reuse.user])[could_hit[reuse.user]].min()
        return CacheFit(Finding.HELD_NOTHING, most_tokens=int(nearest))

    sizes = np.exp(np.arange(np.log(BLOCK_TOKENS), np.log(reuse.enough_tokens * _SIZE_STEP), np.log(_SIZE_STEP)))
    errors = np.array([np.abs(reuse.hits(size) - cached)[judged].sum() for size in sizes])
    least, most = sizes[errors <= errors.min() + 0.005 * (errors.max() - errors.min())][[0, -1]]
    size = np.sqrt(least * most)
    misfits = (cached < reuse.hits(size / _SIZE_SLACK) - slack) | (cached > reuse.hits(size * _SIZE_SLACK) + slack)
    if (misfits & judged).sum() > _MOST_MISFITS * missed.sum():
        lost_little = (ideal - cached)[missed].sum() < _LITTLE * ideal[judged].sum()
        return held_all if lost_little else CacheFit(Finding.NO_SIZE_FITS)
    gain = reuse.hit_rate(2 * size) - reuse.hit_rate(size)
    return CacheFit(Finding.FITS, round(size), round(least), round(most), gain)
