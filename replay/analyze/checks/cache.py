"""`warm_cache`: the server had seen these prompts before the run began."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum, auto

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.trace.metadata import RunMetadata
from replay.trace.template import TEMPLATE_TOKENS

_CHANCE_TOKENS = 4  # unrelated prompts often open with the same few words
_BLOCK_TOKENS = 16
_WARM_SHARE = 0.05  # of the tokens that no earlier prompt of the trace holds


class CacheState(StrEnum):
    """From the least trustworthy figures to the most."""

    WARM = auto()
    UNKNOWN = auto()
    COLD = auto()


class Cache:
    """Judges first turns only: a later turn may rightly hit the reply before it, which `prefix_tokens` leaves out."""

    columns = ()

    def __init__(self, run: RunMetadata) -> None:
        self._avoided, self._compiled = run.server.fresh_cache, run.stored.get("recipe")
        self._counts: Counter[str] = Counter()

    def add(self, rows: Batch) -> None:
        length, prefix, cached = rows["input_tokens"], np.nan_to_num(rows["prefix_tokens"]), rows["cached_tokens"]
        counted = rows["server_input_tokens"]
        template = np.where(counted > 0, np.maximum(counted - length, 0), TEMPLATE_TOKENS)
        excess = np.maximum(np.nan_to_num(cached - template), 0) - prefix
        new = length - prefix
        first_turn = (rows["turn"] == 0) & ~np.isnan(rows["sent_ns"])
        judged = first_turn & (cached >= 0) & (length >= 0)
        hit = judged & (excess > np.clip(new / 2, _CHANCE_TOKENS, _BLOCK_TOKENS))
        found = {
            "reported": cached >= 0,
            "generating": rows.ok & ~rows.outputless,
            "judged": judged,
            "reuse_unknown": judged & np.isnan(rows["prefix_tokens"]),
            "hits": hit,
            "new_tokens": new[judged],
            "hit_tokens": excess[hit],
            "missed_tokens": -excess[first_turn & (excess < 0)],
        }
        self._counts.update({name: int(values.sum()) for name, values in found.items()})

    @property
    def state(self) -> CacheState:
        counts = self._counts
        if not counts["judged"] or (counts["reuse_unknown"] and 0 < counts["hits"] < counts["judged"]):
            return CacheState.UNKNOWN  # the trace's own reuse might explain every hit but the first
        # When two users of a prefix swap places on the way to the server, one's hit is the other's miss.
        surplus = counts["hit_tokens"] - counts["missed_tokens"]
        return (
            CacheState.WARM if surplus > max(_WARM_SHARE * counts["new_tokens"], _BLOCK_TOKENS / 2) else CacheState.COLD
        )

    def notes(self) -> list[str]:
        if self.state != CacheState.UNKNOWN or not self._counts["generating"]:
            return []
        if not self._counts["reported"]:
            why = "the server did not report `cached_tokens`"
        elif not self._counts["judged"]:
            why = "it shows only in first turns of a known length, and the file has none"
        else:
            why = "the file does not say how much its prompts repeat each other (`prefix_tokens`)"
        return [f"The cache state is unknown: {why}. If it had seen these prompts before, TTFT is too good."]

    def warnings(self) -> Iterator[Caveat]:
        counts = self._counts
        if self.state == CacheState.WARM:
            cure = (
                f"It may have ignored `{self._avoided}`. Run again with `--salt TEXT`, or restart the server."
                if self._avoided
                else "Run again with `--fresh-cache` or `--salt TEXT`, or restart the server."
            )
            edited = "" if self._compiled else " If an edit made prompts repeat, `replay convert` counts that reuse."
            yield Caveat(
                Code.WARM_CACHE,
                f"The server's prefix cache was warm: {counts['hits']:,} of {counts['judged']:,} opening prompts found "
                f"{counts['hit_tokens']:,} more tokens cached than the trace's own reuse and a chat template explain. "
                f"TTFT and throughput look better than they would on new prompts. {cure}{edited}",
            )
