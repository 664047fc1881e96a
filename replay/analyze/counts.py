"""The replies' counts of cached tokens, where those cannot be true. They are mended or dropped as a run is read."""

from enum import Enum, auto

import numpy as np

from replay.analyze.findings import Finding
from replay.analyze.requests import Requests
from replay.trace.metadata import RunMetadata
from replay.trace.salt_words import words_for
from replay.trace.template import SLACK_SHARE, SLACK_TOKENS, TEMPLATE_TOKENS, TOKENS_A_TURN

_VLLM_BLOCK_TOKENS = 16  # its own cache hits whole blocks, of this size or a multiple
# Shares of a prompt that repeat an earlier one: far enough apart for a hit to show in the TTFT.
_MOSTLY_REUSED, _MOSTLY_NEW = 0.5, 0.1
_MUCH_QUICKER, _LEAST_GAIN_MS = 0.4, 20  # more than the jitter between prompts of one length
_FEWEST_REUSED = 3  # the fewest whose median one odd request cannot decide


class Miscount(Enum):
    TWICE = auto()  # Messages' `input_tokens` already held the cached part, which we then added
    ALL_CACHED = auto()  # a decode worker calls all that the prefill worker sent it cached
    NEVER_CACHED = auto()  # a gateway fills in zeros


class CachedMiscounted(Finding, frozen=True):
    how: Miscount


def mend_cached(requests: Requests, metadata: RunMetadata, endpoints: list[str | None]) -> CachedMiscounted | None:
    """Changes the requests' counts in place. `endpoints` are the APIs that the rows themselves name."""
    reported = requests[requests.ok & (requests.cached >= 0)]
    if not len(reported):
        return None
    used_messages = any((metadata.settings.endpoint or name) == "messages" for name in endpoints)
    if used_messages and _counted_twice(reported):
        requests.tokens_in[:] -= np.where(requests.prompt_counted, np.nan_to_num(requests.cached), 0)
        return CachedMiscounted(Miscount.TWICE)
    if _all_cached(reported, metadata):
        how = Miscount.ALL_CACHED
    elif not reported.cached.any() and _hit_all_the_same(reported, metadata):
        how = Miscount.NEVER_CACHED
    else:
        return None
    requests.cached[:] = np.nan
    return CachedMiscounted(how)


def _counted_twice(requests: Requests) -> bool:
    """Without its cached part every prompt is still whole, and with it some are longer than a template explains."""
    hit, slack = requests.cached > 0, SLACK_SHARE * requests.input_tokens + SLACK_TOKENS
    added = requests.tokens_in - requests.input_tokens
    still_whole = (added - requests.cached >= -slack) & (2 * requests.cached <= requests.tokens_in)
    template = TEMPLATE_TOKENS if hit.all() else added[~hit].max()
    too_long = added > template + TOKENS_A_TURN * requests.turn + requests.field_tokens + slack
    return bool(still_whole.all() and (too_long & hit).any())


def _all_cached(requests: Requests, metadata: RunMetadata) -> bool:
    """Whether the server calls every prompt cached. A warm cache may too, but not under a new salt."""
    if not (requests.cached >= requests.tokens_in - 1).all() or not requests.cached.any():
        return False
    had_new_salt = metadata.settings.salt == words_for(str(metadata.stored.get("run_id")))
    if metadata.server.engine == "sglang" and metadata.server.fresh_cache == "cache_salt":
        return True
    has_partial_blocks = bool((requests.cached % _VLLM_BLOCK_TOKENS).any())
    return had_new_salt or (metadata.server.engine == "vllm" and has_partial_blocks)


def _hit_all_the_same(requests: Requests, metadata: RunMetadata) -> bool:
    """Whether the cache hit though no reply says so: by the counters, or by how quick repeated prompts were."""
    if metadata.counted.cache_hits is not None:
        return metadata.counted.cache_hits > 0 and metadata.counted.cache_queries == requests.tokens_in.sum(dtype=float)
    timed = requests[requests.ttft >= 0]
    share = timed.prefix_tokens / np.maximum(timed.input_tokens, 1)
    reused = timed[share >= _MOSTLY_REUSED]
    if len(reused) < _FEWEST_REUSED:
        return False
    new = timed[(share <= _MOSTLY_NEW) & (timed.input_tokens <= (1 + SLACK_SHARE) * np.median(reused.input_tokens))]
    if not len(new):
        return False
    quickest_new_ms = new.ttft.min()
    return bool(np.median(reused.ttft) < min(_MUCH_QUICKER * quickest_new_ms, quickest_new_ms - _LEAST_GAIN_MS))
