"""`warm_cache`: the server had seen these prompts before the run began.

Only first turns are judged: a later turn may rightly hit the reply before it, which `prefix_tokens` leaves out. Where
replies give no counts, the server's counter of hits is held against all that the run itself can have put there.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, StrEnum, auto

import numpy as np

from replay.analyze.account import surplus_of
from replay.analyze.counts import Miscount
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Floats, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.trace.template import TEMPLATE_TOKENS

_CHANCE_TOKENS = 4  # unrelated prompts often open with the same few words
_BLOCK_TOKENS = 16  # caches hit whole blocks, usually of this size, so a smaller surplus proves nothing
# Of the tokens that no earlier prompt of the trace holds: saving less of the prefill moves no verdict.
_WARM_SHARE = 0.05


class CacheState(StrEnum):
    """From the least trustworthy figures to the most."""

    WARM = auto()
    UNKNOWN = auto()
    COLD = auto()


class WarmCache(Finding, frozen=True):
    code = Code.WARM_CACHE
    hits: int | None  # None where only the counters tell
    prompts: int
    hit_tokens: int
    warm_share: float  # of the new tokens
    avoided_by: str | None  # the means by which the run tried to find it cold
    compiled: bool  # the trace's own reuse was counted by `replay`

    @property
    def eased(self) -> bool:
        return bool(self.avoided_by)


class WhyUnknown(Enum):
    NOT_REPORTED = auto()
    NO_FIRST_TURNS = auto()
    REUSE_UNKNOWN = auto()


class CacheUnknown(Finding, frozen=True):
    why: WhyUnknown
    avoided: bool  # the run asked for a cold cache


class SilentReplicas(Finding, frozen=True):
    """They give no `cached_tokens`, though others do."""

    urls: list[str]


def check_cache(run: Run) -> Iterator[Finding]:
    requests, avoided_by = run.requests, run.metadata.server.fresh_cache
    if run.miscount:
        yield run.miscount
    if counts_only_in_metrics(run):
        yield from _warm_by_counters(run)
        return
    if run.miscount and run.miscount.how is not Miscount.TWICE:
        return
    reported = requests.cached >= 0
    is_new = (requests.turn == 0) & (requests.dropped_attempts == 0)  # a retry finds its own earlier attempt
    judged = requests[is_new & reported & (requests.input_tokens >= 0)]
    if not len(judged):
        if (requests.ok & ~requests.outputless).any():
            yield CacheUnknown(
                WhyUnknown.NO_FIRST_TURNS if reported.any() else WhyUnknown.NOT_REPORTED, bool(avoided_by)
            )
        return

    length = judged.input_tokens + judged.image_tokens
    prefix = np.fmax(judged.prefix_tokens, 0) + judged.image_reuse
    excess = np.maximum(judged.cached - _template_tokens(judged, length), 0) - prefix  # beyond what the trace explains
    new = length - prefix
    hit = excess > np.clip(new / 2, _CHANCE_TOKENS, _BLOCK_TOKENS)
    # When two users of a prefix swap places on the way to the server, one's hit is the other's miss.
    surplus = total(excess, hit) + total(excess, excess < 0)
    if np.isnan(judged.prefix_tokens).any() and 0 < total(hit) < len(judged):
        yield CacheUnknown(WhyUnknown.REUSE_UNKNOWN, bool(avoided_by))  # it might explain every hit but the first
    elif surplus > max(_WARM_SHARE * total(new), _BLOCK_TOKENS / 2):
        compiled, share = bool(run.metadata.stored.get("recipe")), surplus / max(total(new), 1)
        yield WarmCache(total(hit), len(judged), total(excess, hit), share, avoided_by, compiled)

    if (silent := requests.ok & ~reported).any():
        yield SilentReplicas([run.names["url"][number] or "" for number in np.unique(requests.url[silent])])


def counts_only_in_metrics(run: Run) -> bool:
    """No reply gave a count of cached tokens, and the server's counters have one that is of this run alone."""
    counted = run.metadata.counted
    if counted.cache_hits is None or not counted.cache_queries or (run.requests.cached >= 0).any():
        return False
    surplus = surplus_of(run)
    return not (surplus.other_output or surplus.other_prompt)


def _warm_by_counters(run: Run) -> Iterator[Finding]:
    sent, avoided_by = run.requests[run.requests.connected], run.metadata.server.fresh_cache
    repeated, length = sent.reuse
    if np.isnan(repeated).any():
        yield CacheUnknown(WhyUnknown.REUSE_UNKNOWN, bool(avoided_by))
        return
    template = _template_tokens(sent, length)
    earlier_replies = total(sent.tokens_out) if run.conversations.have_turns else 0
    explained = total(repeated + template) + earlier_replies + _CHANCE_TOKENS * len(sent)
    explained += total((length + template) * sent.dropped_attempts)
    surplus, new = round(run.metadata.counted.cache_hits or 0) - explained, total(length - repeated)
    if surplus > max(_WARM_SHARE * new, _BLOCK_TOKENS):
        compiled = bool(run.metadata.stored.get("recipe"))
        yield WarmCache(None, len(sent), surplus, surplus / max(new, 1), avoided_by, compiled)


def _template_tokens(requests: Requests, length: Floats) -> Floats:
    """What the server added to prompts of that length, all of which may rightly be cached."""
    return np.where(requests.prompt_counted, np.maximum(requests.tokens_in - length, 0), TEMPLATE_TOKENS)


def state_in(findings: Iterable[Finding], run: Run) -> CacheState:
    kinds = set(map(type, findings))
    if WarmCache in kinds:
        return CacheState.WARM
    has_counts = (run.requests.cached >= 0).any() or counts_only_in_metrics(run)
    return CacheState.COLD if has_counts and CacheUnknown not in kinds else CacheState.UNKNOWN
