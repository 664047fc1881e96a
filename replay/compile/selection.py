"""Chooses, measures and filters the conversations of one class of traffic."""

import functools
import itertools
import operator
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from replay import units
from replay.compile.conversation import FILTERED, NO_LENGTHS, Conversation, OnStep, Skip, Tally, Turn
from replay.compile.draws import MOST_TOKENS, Stream
from replay.compile.recipe import Traffic
from replay.compile.shaping import generated, shaped
from replay.compile.sources import read_source
from replay.compile.spool import Spool
from replay.compile.text.generator import Prose, Words, despite_broken_rule
from replay.compile.text.tokenizer import Ids
from replay.errors import InputError, setting

_BATCH = 128
_OUTSIDE = Skip(f"outside {setting('window')}", FILTERED)
_REPEATED = f"Conversations reused by {setting('repeat', True)}, which warms the server's cache: {{}}."
_MOST_FRUITLESS_DRAWS = 20_000
_FILTERS: dict[str, tuple[Callable[[Turn], int], Callable[[int, int], bool], str]] = {
    "min_input_tokens": (lambda turn: turn.input_tokens, operator.lt, "under"),
    "max_input_tokens": (lambda turn: turn.input_tokens, operator.gt, "over"),
    "min_output_tokens": (lambda turn: turn.output_tokens, operator.lt, "under"),
    "max_output_tokens": (lambda turn: turn.output_tokens, operator.gt, "over"),
    "max_total_tokens": (lambda turn: turn.input_tokens + turn.output_tokens, operator.gt, "over"),
}


@dataclass
class Selection:
    """One class of traffic on its way into a trace. `fill` leaves its conversations in the spool, in order."""

    traffic: Traffic
    stream: Stream
    spool: Spool
    tally: Tally
    encode: Callable[[list[str]], list[Ids]]
    writer: Callable[[], Words | Prose]  # made on first use: recorded text needs none
    progress: OnStep
    recount: bool  # whether the counts in a trace of ours are another tokenizer's
    offsets: "array[int]" = field(default_factory=lambda: array("q"))

    def fill(self, wanted: int | None, asker: str | None) -> None:
        """Keeps `wanted` conversations, or all. `asker` is what asks for that many, if not `n` itself."""
        remarks = self.tally.remarks
        if self.traffic.source is None:
            self._keep(generated(self.traffic, self.stream), wanted, wanted)
        else:
            self._keep_recorded(wanted, asker)
        if skips := self.tally.skips():
            remarks[f"{len(self.offsets):,} kept, {skips}."] = 1
        remarks[_REPEATED] = (wanted or 0) - len(self.offsets)

    def _keep_recorded(self, wanted: int | None, asker: str | None) -> None:
        candidates, timed = self._candidates()
        sampled = wanted is not None and not timed
        order = (self.stream / "sample").shuffled(len(candidates)) if sampled else np.arange(len(candidates))
        kept = self._keep(map(self.spool.get, candidates[order].tolist()), wanted, wanted or len(candidates))
        if not kept:
            raise InputError(f"{self._has('no')}. {' '.join(self.tally.cures) or 'Check that it is the right file.'}")
        if wanted and len(kept) < wanted and not self.traffic.repeat:
            fewer = f"Lower {setting('n')}" if asker is None else "Ask for fewer"
            raise InputError(
                f"{self._has(f'{len(kept):,}')}, but {asker or setting('n')} asks for {wanted:,}. {fewer}, "
                f"or pass {setting('repeat', True)} to reuse prompts (which warms the server's cache)."
            )
        self.offsets = array("q", np.array(self.offsets)[np.argsort(order[kept])].tolist())
        if len(kept) == wanted and kept[-1] + 1 < len(candidates):
            how = "the earliest, which keeps the recorded rate" if timed else "a seeded sample"
            tried = f" Only {kept[-1] + 1:,} were held against the filters." if kept[-1] + 1 > wanted else ""
            self.tally.remarks[f"Took {wanted:,} of {len(candidates):,} conversations: {how}.{tried}"] = 1

    def _candidates(self) -> tuple[npt.NDArray[np.int64], bool]:
        """The spool's offsets of the source's conversations in order of time, and whether their times differ."""
        start, end = map(units.as_ns, units.span_s(self.traffic.window or ","))
        offsets, times, earliest, untimed = array("q"), array("q"), 2**63, 0
        for conversation in read_source(self.traffic, self.tally, self.progress):
            time = conversation.time_ns or 0
            untimed += conversation.time_ns is None
            earliest = min(earliest, time)
            if self.traffic.window and time - earliest >= end:  # late whatever follows, so it need not be kept
                self.tally.skip(_OUTSIDE)
            else:
                offsets.append(self.spool.put(conversation))
                times.append(time)
        if untimed and self.traffic.window:
            cure = setting("columns", "time=NAME")
            raise InputError(f"{self.traffic.source} has no times for {setting('window')} to cut by. Try {cure}.")
        if 0 < untimed < len(times):
            cure = setting("columns", "time=")
            raise InputError(f"Only some rows of {self.traffic.source} have times. Pass {cure} to ignore them.")
        since = np.array(times, np.int64) - min(times, default=0)
        order = np.argsort(since, kind="stable")
        inside = order[(since[order] >= start) & (since[order] < end)] if self.traffic.window else order
        self.tally.skip(_OUTSIDE, len(order) - len(inside))
        return np.array(offsets, np.int64)[inside], bool(since.any())

    def _keep(self, candidates: Iterator[Conversation], wanted: int | None, total: int | None) -> list[int]:
        """Spools the candidates that pass the filters, measuring no more than it must. Returns their positions."""
        numbered = enumerate(shaped(candidates, self.traffic, self.stream, self.tally))
        kept: list[int] = []
        while batch := list(itertools.islice(numbered, _BATCH if wanted is None else min(_BATCH, wanted - len(kept)))):
            self._measure([conversation for _, conversation in batch])
            for position, conversation in batch:
                if self._passes(conversation):
                    kept.append(position)
                    self.offsets.append(self.spool.put(conversation))
            if self.traffic.source is None and position > _MOST_FRUITLESS_DRAWS + 1000 * len(kept):
                raise InputError(f"Next to no lengths pass the filters ({self.tally.skips()}). Loosen them.")
            self.progress("Measuring", len(kept) if wanted else position + 1, total)
        return kept

    def _measure(self, batch: list[Conversation]) -> None:
        parts = [part for conversation in batch for part in conversation.parts]
        for part in parts:
            for passage in part.passages:
                if isinstance(writer := self.writer(), Prose):
                    writer.reserve(passage)
            if part.passages and part.content:  # a shared prefix before a recorded system prompt
                prefix, _ = despite_broken_rule(functools.partial(self.writer().write, part.passages))
                part.content, part.passages = f"{prefix}\n\n{part.content}", []
        recorded = [part for part in parts if part.content]
        replied = [turn for conversation in batch for turn in conversation.turns if turn.reply]
        encoded = self.encode([part.content or "" for part in recorded] + [turn.reply or "" for turn in replied])
        for part, ids in zip(recorded, encoded, strict=False):
            part.ids = ids.tobytes()
        for turn, ids in zip(replied, encoded[len(recorded) :], strict=True):
            turn.reply, turn.output_tokens = None, len(ids)
        for conversation in batch:
            before = [0, *itertools.accumulate(part.tokens for part in conversation.parts)]
            for turn in conversation.turns:
                if self.recount or not turn.input_tokens:
                    turn.input_tokens = before[turn.stop] - before[turn.start]

    def _passes(self, conversation: Conversation) -> bool:
        """Ends a conversation before its first turn that a filter refuses, so that it has no holes."""
        for index, turn in enumerate(conversation.turns):
            if skip := self._refusal(turn):
                if index:
                    cut = f"Later turns cut from their conversations, starting at one {skip.reason}: {{}}."
                    self.tally.remarks[cut] += len(conversation.turns) - index
                    del conversation.turns[index:]
                else:
                    self.tally.skip(skip)
                return index > 0
        return True

    def _refusal(self, turn: Turn) -> Skip | None:
        for key, (measure, beyond, side) in _FILTERS.items():
            if (limit := getattr(self.traffic, key)) is not None and beyond(measure(turn), limit):
                return Skip(f"{side} {setting(key)}", FILTERED)
        if turn.input_tokens > MOST_TOKENS:
            raise InputError(f"A prompt has over {MOST_TOKENS:,} tokens, the limit. Set {setting('max_input_tokens')}.")
        return None if turn.output_tokens else Skip("with a reply of no tokens", NO_LENGTHS)

    def _has(self, usable: str) -> str:
        skips = self.tally.skips()
        return f"{self.traffic.source} has {usable} usable conversations" + (f" ({skips})" if skips else "")
