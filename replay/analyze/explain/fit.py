"""Finds the size of LRU cache that would have hit what the server says that it hit, request by request.

The model in `cache/lru.py` says what each request would hit in a cache of any size. Sizes are tried in steps of 3%, and
the one whose hits are nearest to the replies' `cached_tokens` wins. It is reported only if it accounts for nearly every
request. A run in which nothing missed, or nothing hit, gives only a bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

import numpy as np

from replay.analyze.cache import BLOCK_TOKENS, MOST_REQUESTS, CurvePoint, PartlyModelled, Reuse, prompts_in, reuse_in
from replay.analyze.findings import Finding
from replay.analyze.metrics import Floats, Integers, Mask
from replay.analyze.run import Run, trace_rows
from replay.errors import InputError

_SLACK_TOKENS, _SLACK_SHARE = 32, 0.03  # of a prompt: templates and tokenizers blur a count by so much
# The server's block size is taken to be the largest power of two up to this that divides all its counts.
_LARGEST_BLOCK = 256
_FEWEST_MISSES = 3  # fewer may be accidents, and place no size
_LITTLE = 0.02  # of the reusable tokens: a cache that missed less kept all that matters
_NOT_ALL = 0.1  # of them: a cache that missed more did not keep all, whatever the requests that missed had in common
_SIZE_STEP = 1.03  # between the sizes that are tried: far finer than `_SIZE_SLACK`
_AS_GOOD = 0.005  # of the range of errors: sizes this near to the best cannot be told from it
_SIZE_SLACK = 1.3  # requests in flight blur the size by so much
_MOST_MISFITS = 0.1  # requests that the size does not account for, for each that missed


class Fit(StrEnum):
    FITS = auto()
    HELD_ALL = auto()  # so it is at least `least_tokens`
    HELD_NOTHING = auto()  # so it is off, or at most `most_tokens`
    FELL_SHORT = auto()  # it missed much, but only where requests were in flight together, or a little of each prompt
    NO_SIZE_FITS = auto()
    NO_REUSE = auto()
    NO_PROMPTS = auto()
    NOT_REPORTED = auto()


class UnreadablePrompts(Finding, frozen=True):
    why: str


@dataclass(frozen=True)
class CacheFit:
    """Sizes are of one server of a fleet."""

    fit: Fit
    tokens: int | None = None
    least_tokens: int | None = None  # with the next: the sizes that fit about as well
    most_tokens: int | None = None
    gain_at_twice: float | None = None  # in hit rate
    lost_to_routing: float | None = None  # in hit rate: reuse that only another replica had. None for one server
    curve: list[CurvePoint] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def fit_cache(run: Run) -> CacheFit:
    reported = run.requests.ok & (run.requests.first >= 0) & (run.requests.cached >= 0)
    if not reported.any():
        return CacheFit(Fit.NOT_REPORTED)
    file = run.file()
    try:
        prompts = prompts_in(file.first_pass())
    except InputError as error:  # an edit has removed rows that others build on
        return CacheFit(Fit.NO_PROMPTS, findings=[UnreadablePrompts(error.message)])

    # The passes of a loop overlap, and all take room in one cache.
    in_trace, per_pass = trace_rows(run.requests, file), len(prompts.lengths)
    passes = min(int(run.requests.passes.max()) + 1, MOST_REQUESTS // per_pass)
    rows = np.flatnonzero(reported & (in_trace < per_pass) & (run.requests.passes < passes))
    rows = rows[np.argsort(run.requests.sent[rows], kind="stable")]
    if not len(rows):
        return CacheFit(Fit.NO_REUSE)
    requests, prompts = run.requests[rows], prompts.looped(passes)
    at = requests.passes * per_pass + in_trace[rows]

    lengths, replies, cached, sent, first = np.zeros((5, len(prompts.lengths)))
    lengths[:] = prompts.lengths
    lengths[at], replies[at], cached[at] = requests.tokens_in, requests.tokens_out, requests.cached
    sent[at], first[at] = requests.sent, requests.first
    # A later pass keeps the openings that users share, and its `prefix_tokens` counts them.
    kept = requests.prefix_tokens > file.first_pass().integers("prefix_tokens")[in_trace[rows]]
    prompts.parents[at[kept]], prompts.shared[at[kept]] = in_trace[rows][kept], requests.reuse[0][kept]
    prompts = prompts.recounted(lengths, replies)
    with_images = requests.image_tokens > 0  # which the prompts' text says nothing of
    prompts.shared[at[with_images]] = np.nan_to_num(requests.reuse[0][with_images])
    reuse = reuse_in(prompts, *_orders(at, requests.server))

    # Whether a prompt hits one whose prefill is still under way depends on the scheduler, and not on the size.
    judged = np.zeros(len(lengths), bool)
    judged[at] = True
    deepest = np.flatnonzero(np.diff(reuse.user, append=-1))  # each request's last run of reused blocks
    judged[reuse.user[deepest]] = first[reuse.last_user[deepest]] <= sent[reuse.user[deepest]]
    block = max(np.gcd.reduce(cached.astype(int), initial=_LARGEST_BLOCK), BLOCK_TOKENS) if cached.any() else 0
    ideal = reuse.hits(np.inf)
    fit = _fit(reuse, np.minimum(cached, ideal), judged, block + _SLACK_TOKENS + _SLACK_SHARE * lengths)
    if fit.fit is Fit.HELD_ALL and np.maximum(ideal - cached - block, 0).sum() > _NOT_ALL * ideal.sum():
        fit = CacheFit(Fit.FELL_SHORT)
    findings: list[Finding] = [PartlyModelled(len(rows), len(run.requests))] if len(rows) < reported.sum() else []
    if len(np.unique(requests.server)) > 1:
        fit = replace(fit, lost_to_routing=reuse_in(prompts, at).hit_rate(np.inf) - reuse.hit_rate(np.inf))
    return replace(fit, curve=reuse.curve(steps=4), findings=findings)


def _orders(in_order: Integers, servers: Integers) -> Iterator[Integers]:
    return (in_order[servers == server] for server in np.unique(servers))


def _fit(reuse: Reuse, cached: Floats, judged: Mask, slack: Floats) -> CacheFit:
    ideal = reuse.hits(np.inf)
    could_hit = judged & (ideal > slack)
    missed, hit = could_hit & (cached < ideal - slack), could_hit & (cached > slack)
    needed = (reuse.ahead + reuse.tokens)[(hit & ~missed)[reuse.user]]
    held_all = CacheFit(Fit.HELD_ALL, least_tokens=int(needed.max(initial=0)))
    if missed.sum() < _FEWEST_MISSES:
        return held_all if hit.sum() > missed.sum() else CacheFit(Fit.NO_REUSE)
    if not hit.any():
        nearest = (reuse.ahead + slack[reuse.user])[could_hit[reuse.user]].min()
        return CacheFit(Fit.HELD_NOTHING, most_tokens=int(nearest))

    sizes = np.exp(np.arange(np.log(BLOCK_TOKENS), np.log(reuse.enough_tokens * _SIZE_STEP), np.log(_SIZE_STEP)))
    errors = np.array([np.abs(reuse.hits(size) - cached)[judged].sum() for size in sizes])
    fitting = sizes[errors <= errors.min() + _AS_GOOD * (errors.max() - errors.min())]
    least, most = fitting[0], fitting[-1]
    size = np.sqrt(least * most)
    misfits = (cached < reuse.hits(size / _SIZE_SLACK) - slack) | (cached > reuse.hits(size * _SIZE_SLACK) + slack)
    if (misfits & judged).sum() > _MOST_MISFITS * missed.sum():
        lost_little = (ideal - cached)[missed].sum() < _LITTLE * ideal[judged].sum()
        return held_all if lost_little else CacheFit(Fit.NO_SIZE_FITS)
    gain = reuse.hit_rate(2 * size) - reuse.hit_rate(size)
    return CacheFit(Fit.FITS, round(size), round(least), round(most), gain)
