"""Chooses, measures and filters the conversations of one class of traffic."""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from replay import units
from replay.compile.anonymize import Anonymizer, shorten_stand_ins
from replay.compile.arrivals import spread
from replay.compile.conversation import (
    FILTERED,
    NO_LENGTHS,
    Conversation,
    Feature,
    OnStep,
    Part,
    Passage,
    Skip,
    Tally,
    Turn,
)
from replay.compile.copies import copies_of
from replay.compile.draws import MOST_TOKENS, Stream
from replay.compile.fit import cut_replies, fitting_factor, scale
from replay.compile.generated import generated, less_template
from replay.compile.media import with_media
from replay.compile.prefixes import PrefixTree
from replay.compile.recipe import Traffic
from replay.compile.shaping import mark_as_tenants, shaped
from replay.compile.sources import index_chats, is_trace, read_source
from replay.compile.spool import Spool
from replay.compile.text.generator import Prose, Words, despite_broken_rule
from replay.compile.text.tokenizer import Ids, Tokenizer
from replay.compile.tools import count_tools
from replay.errors import InputError, setting

# That are measured together: a tokenizer is quicker on many texts, and they are all in memory.
_BATCH, _BATCH_TURNS = 512, 512
_OUTSIDE = Skip(f"outside {setting('window')}", FILTERED)
_REPEATED = f"Copies that {setting('repeat', True)} made, which share only their originals' openings: {{}}."
_OF_THE_WINDOW = f"Turns of these conversations that are outside {setting('window')}: {{}}."
# Generated conversations that may be drawn: so many, and so many more for each that passes the filters. Beyond that a
# filter and a distribution contradict each other, and drawing might never end.
_MOST_FRUITLESS_DRAWS, _MOST_DRAWS_EACH = 20_000, 1000
_tokens_of = operator.attrgetter("tokens")
_FILTERS: dict[str, tuple[Callable[[Turn], int], Callable[[int, int], bool], str]] = {
    "min_input_tokens": (lambda turn: turn.prompt_tokens, operator.lt, "under"),
    "max_input_tokens": (lambda turn: turn.prompt_tokens, operator.gt, "over"),
    "min_output_tokens": (lambda turn: turn.output_tokens, operator.lt, "under"),
    "max_output_tokens": (lambda turn: turn.output_tokens, operator.gt, "over"),
    "max_total_tokens": (lambda turn: turn.prompt_tokens + turn.output_tokens, operator.gt, "over"),
}


@dataclass
class Selection:
    """One class of traffic on its way into a trace. `fill` leaves its conversations in the spool, in order."""

    traffic: Traffic
    stream: Stream
    spool: Spool
    tokenizer: Tokenizer
    words: Callable[[], Words]  # made on first use: recorded text needs none
    progress: OnStep
    keeps_times: bool  # no rate replaces them
    recount: bool  # whether the counts in a trace of ours are another tokenizer's
    tally: Tally = field(default_factory=Tally)
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    features: set[Feature] = field(default_factory=set)
    prose: Prose | None = None
    are_all_numbered: bool = True  # whether each conversation has its id from a trace
    logged_tokens: int = 0  # in the prompts for which the log says how much the server had cached
    logged_cached: int = 0

    def writer(self) -> Words | Prose:
        if self.traffic.text and not self.prose:
            self.prose = Prose(self.tokenizer, self.stream / "prose", Path(self.traffic.text), self.tally)
        return self.prose or self.words()

    @functools.cached_property
    def _encode(self) -> Callable[[list[str]], list[Ids]]:
        return self.words().encode if is_trace(self.traffic) and not self.recount else self.tokenizer.encode

    def fill(self, wanted: int | None, asker: str | None) -> None:
        """Keeps `wanted` conversations, or all. `asker` is what asks for that many, if not `n` itself."""
        remarks = self.tally.remarks
        if self.traffic.source is None:
            conversations = generated(self.traffic, self.stream)
            if self.traffic.with_template:
                word, _ = self.words().write([Passage("probe", 1, [0])])
                conversations = less_template(conversations, self.tokenizer.count_chat, word)
            self._keep(with_media(conversations, self.traffic, self.stream), wanted, wanted)
        else:
            self._keep_recorded(wanted, asker)
        if self.traffic.anonymize or (self.traffic.fit_context and is_trace(self.traffic)):
            self._regenerate()
        if self.traffic.fit_context:
            self._fit(self.traffic.fit_context)
        if skips := self.tally.skips():
            remarks[f"{len(self.offsets):,} kept, {skips}."] = 1
        if wanted and len(self.offsets) < wanted:
            self._repeat(wanted)

    def _repeat(self, wanted: int) -> None:
        originals = list(self.offsets)
        self.tally.remarks[_REPEATED] = wanted - len(originals)
        self.are_all_numbered = False
        copies = enumerate(copies_of(originals, self.spool.get, self.writer))
        while batch := _some(copies, min(_BATCH, wanted - len(self.offsets))):
            self._measure([copy for _, copy in batch])
            for _, copy in batch:
                self.features |= copy.features()
                self.offsets.append(self.spool.put(copy))
            self.progress("Copying", len(self.offsets), wanted)

    def _regenerate(self) -> None:
        """To anonymize; or to scale a trace, whose text has to be described again even where we generated it."""
        words = self.words()
        anonymizer = Anonymizer(PrefixTree(self.spool), words, self.stream / "anonymous", self.tally)
        for conversation in self._rewritten("Generating text"):
            if self.traffic.anonymize or all(words.wrote(part.content) for part in conversation.parts if part.content):
                anonymizer.replace_text(conversation)
                self._reserve(conversation.parts)
            if self.traffic.anonymize:
                anonymizer.replace_the_rest(conversation, self.traffic)
                mark_as_tenants(conversation, self.traffic)
                self.features |= conversation.features() & {Feature.TENANTS}
                count_tools([conversation], self.tokenizer.encode, anew=True)

    def _fit(self, context: int) -> None:
        factor = fitting_factor(map(self.spool.get, self.offsets), context, self.traffic.anonymize)
        for conversation in self._rewritten("Scaling"):
            if factor < 1:
                scale(conversation, factor)
            if factor < 1 and self.traffic.anonymize:
                shorten_stand_ins(conversation, factor)
                count_tools([conversation], self.tokenizer.encode, anew=True)
            cut = cut_replies(conversation, context)
            self.tally.remarks["Replies that were too long to fit, and were cut: {}."] += cut
        change = f"prompts are {100 * factor:.3g}% of what they were" if factor < 1 else "no prompt had to be scaled"
        self.tally.say(f"To fit {context:,} tokens with a chat template, {change}.")

    def _rewritten(self, step: str) -> Iterator[Conversation]:
        """Each conversation that was kept, which is stored again once the caller has changed it."""
        for index, offset in enumerate(self.offsets):
            conversation = self.spool.get(offset)
            yield conversation
            self.offsets[index] = self.spool.put(conversation)
            self.progress(step, index + 1, len(self.offsets))

    def _keep_recorded(self, wanted: int | None, asker: str | None) -> None:
        with index_chats(self.traffic, self.tally, self.progress) if wanted else nullcontext() as index:
            if index:
                self._keep_among(np.arange(index.size), np.zeros(index.size, np.int64), index.chat, wanted, asker)
                return
        self._keep_among(*self._candidates(), self.spool.get, wanted, asker)

    def _keep_among(
        self,
        candidates: npt.NDArray[np.int64],
        times: npt.NDArray[np.int64],
        get: Callable[[int], Conversation],
        wanted: int | None,
        asker: str | None,
    ) -> None:
        """`candidates` are in order of their `times`, and `get` gives the conversation of each."""
        timed = bool(times[0] != times[-1]) if len(times) else False
        if self.keeps_times:
            times = spread(times, self.traffic, self.stream / "spread", self.tally)
        sampled = wanted is not None and not timed
        order = (self.stream / "sample").shuffled(len(candidates)) if sampled else np.arange(len(candidates))
        chosen: Iterator[Conversation] = map(get, candidates[order].tolist())
        if self.traffic.spread:
            chosen = (replace(each, time_ns=time) for each, time in zip(chosen, times[order].tolist(), strict=True))
        kept = self._keep(chosen, wanted, wanted or len(candidates))
        if not kept:
            raise InputError(f"{self._has('no')}. {' '.join(self.tally.cures) or 'Check that it is the right file.'}")
        if wanted and len(kept) < wanted and not self.traffic.repeat:
            fewer = f"Lower {setting('n')}" if asker is None else "Ask for fewer"
            raise InputError(
                f"{self._has(f'{len(kept):,}')}, but {asker or setting('n')} asks for {wanted:,}. {fewer}, "
                f"or pass {setting('repeat', True)} to fill up with copies."
            )
        self.offsets = array("q", np.array(self.offsets)[np.argsort(order[kept])].tolist())
        if len(kept) == wanted and kept[-1] + 1 < len(candidates):
            how = "the earliest, which keeps the recorded rate" if timed else "a seeded sample"
            tried = f" Only {kept[-1] + 1:,} were held against the filters." if kept[-1] + 1 > wanted else ""
            self.tally.say(f"Took {wanted:,} of {len(candidates):,} conversations: {how}.{tried}")

    def _candidates(self) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        """The spool's offsets of the source's conversations in order of time, and their times."""
        _, end_ns = self._window_ns
        offsets, times, earliest, untimed = array("q"), array("q"), 2**63, 0
        for conversation in read_source(self.traffic, self.tokenizer, self.tally, self.progress):
            time = conversation.time_ns or 0
            if conversation.time_ns is None:
                untimed += 1
            earliest = min(earliest, time)
            if time - earliest >= end_ns:  # late whatever follows, so it need not be kept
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
        if self.traffic.window:
            offsets, times = self._within_window(offsets, earliest)
        order = np.argsort(np.array(times, np.int64), kind="stable")
        return np.array(offsets, np.int64)[order], np.array(times, np.int64)[order]

    @functools.cached_property
    def _window_ns(self) -> tuple[float, float]:
        start, end = units.span_s(self.traffic.window) if self.traffic.window else (0, math.inf)
        return units.as_ns(start), units.as_ns(end) if end < math.inf else math.inf

    def _within_window(self, offsets: "array[int]", origin_ns: int) -> tuple["array[int]", "array[int]"]:
        """A conversation is inside if it begins there. Of one whose log has a time for each turn, those turns are."""
        start_ns, end_ns = self._window_ns
        inside, times = array("q"), array("q")
        for offset in offsets:
            conversation = self.spool.get(offset)
            turns, begins_ns = conversation.turns, conversation.time_ns or 0
            if conversation.session_id is None and all(turn.after is None and not turn.think_ns for turn in turns):
                kept = [turn for turn in turns if start_ns <= begins_ns + turn.offset_ns - origin_ns < end_ns]
            else:
                kept = turns if start_ns <= begins_ns - origin_ns < end_ns else []
            if not kept:
                self.tally.skip(_OUTSIDE)
                continue
            if len(kept) < len(turns):
                self.tally.remarks[_OF_THE_WINDOW] += len(turns) - len(kept)
                shift_ns = kept[0].offset_ns
                conversation.turns = [replace(turn, offset_ns=max(0, turn.offset_ns - shift_ns)) for turn in kept]
                conversation.time_ns = begins_ns = begins_ns + shift_ns
                offset = self.spool.put(conversation)
            inside.append(offset)
            times.append(begins_ns)
        return inside, times

    def _keep(self, candidates: Iterator[Conversation], wanted: int | None, total: int | None) -> list[int]:
        """Spools the candidates that pass the filters, measuring no more than it must. Returns their positions."""
        numbered = enumerate(shaped(candidates, self.traffic, self.stream, self.tally))
        kept: list[int] = []
        while batch := _some(numbered, _BATCH if wanted is None else min(_BATCH, wanted - len(kept))):
            self._measure([conversation for _, conversation in batch])
            for position, conversation in batch:
                if self._passes(conversation):
                    kept.append(position)
                    self.features |= conversation.features()
                    self.are_all_numbered &= conversation.session_id is not None
                    self.logged_tokens += conversation.logged_tokens
                    self.logged_cached += conversation.logged_cached
                    self.offsets.append(self.spool.put(conversation))
            if self.traffic.source is None and position > _MOST_FRUITLESS_DRAWS + _MOST_DRAWS_EACH * len(kept):
                raise InputError(f"Next to no lengths pass the filters ({self.tally.skips()}). Loosen them.")
            self.progress("Measuring", len(kept) if wanted else position + 1, total)
        return kept

    def _measure(self, batch: list[Conversation]) -> None:
        parts = [part for conversation in batch for part in conversation.parts]
        self._reserve(parts)
        for part in parts:
            if part.passages and part.content:  # a shared prefix before a recorded system prompt
                prefix, _ = despite_broken_rule(functools.partial(self.writer().write, part.passages))
                part.content, part.passages, part.ids = f"{prefix}\n\n{part.content}", [], b""
        recorded = [part for part in parts if part.content and not part.ids]
        replied = [turn for conversation in batch for turn in conversation.turns if turn.reply]
        encoded = self._encode([part.content or "" for part in recorded] + [turn.reply or "" for turn in replied])
        for part, ids in zip(recorded, encoded, strict=False):
            part.ids = ids.tobytes()
        for turn, ids in zip(replied, encoded[len(recorded) :], strict=True):
            turn.reply, turn.output_tokens = None, len(ids)
        count_tools(batch, self._encode, anew=self.recount)
        for conversation in batch:
            for turn, tokens in zip(conversation.turns, conversation.totals(_tokens_of), strict=True):
                if self.recount or not turn.input_tokens:
                    turn.input_tokens = tokens

    def _reserve(self, parts: list[Part]) -> None:
        if not self.traffic.text:
            return
        for passage in (passage for part in parts for passage in part.generated):
            writer = self.writer()  # only now, so that the prose of a source with its own text is never read
            if isinstance(writer, Prose):
                writer.reserve(passage)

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

    @functools.cached_property
    def _limits(self) -> list[tuple[str, int]]:
        return [(key, limit) for key in _FILTERS if (limit := getattr(self.traffic, key)) is not None]

    def _refusal(self, turn: Turn) -> Skip | None:
        for key, limit in self._limits:
            measure, beyond, side = _FILTERS[key]
            if beyond(measure(turn), limit):
                return Skip(f"{side} {setting(key)}", FILTERED)
        if turn.input_tokens > MOST_TOKENS:
            raise InputError(f"A prompt has over {MOST_TOKENS:,} tokens, the limit. Set {setting('max_input_tokens')}.")
        if turn.generates and not turn.output_tokens:
            return Skip("with a reply of no tokens", NO_LENGTHS)
        return None

    def _has(self, usable: str) -> str:
        skips = self.tally.skips()
        return f"{self.traffic.source} has {usable} usable conversations" + (f" ({skips})" if skips else "")


def _some(numbered: Iterator[tuple[int, Conversation]], most: int) -> list[tuple[int, Conversation]]:
    """The next few to measure together; fewer of long ones."""
    batch, turns = [], 0
    for each in itertools.islice(numbered, most):
        batch.append(each)
        turns += len(each[1].turns)
        if turns >= _BATCH_TURNS:
            break
    return batch
