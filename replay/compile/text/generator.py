"""Generates text of an exact length in tokens: random words, or cuts from the user's prose.

Encoding every prompt to check its length would be slow. So `Words` uses only words that are one token, both alone and
after a space, and relies on a rule: n of them, joined by spaces, are n tokens. A sample of the text is encoded to check
that. If the rule ever breaks, the work starts again, and from then on each text is encoded and fitted.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from replay.compile.conversation import Part, Passage, Tally
from replay.compile.draws import Stream, scrambled
from replay.compile.text.tokenizer import SYLLABLE_WORDS, Ids, Tokenizer
from replay.errors import InputError, setting

_T = TypeVar("_T")
_FEWEST_WORDS = 64  # with fewer, prompts would often begin alike by chance, so made-up words are used and fitted
_FEW_WORDS = 500  # in a text: for fewer, the fixed cost of a call into NumPy or Arrow outweighs its speed
_FEWEST_TOGETHER = 2  # short messages: one alone has nobody to share that cost with
_CHECK_ALLOWANCE, _CHECKED_SHARE = 10_000, 0.002  # the tokens encoded as a sample: so many, and this share of all
_OPENING_TOKENS = 12  # two starts in the prose count as one if so many tokens agree, which is less than a cache's block
_MOST_PROSE_CHARACTERS = 16_000_000  # all of it is encoded before the first prompt, and it gives millions of starts
_PROSE_CHUNK = re.compile(r".{1,50000}(?:\Z|(?<=\S)(?= \S))|.{1,50000}", re.DOTALL)  # ends before a word if it can


class RuleBroken(Exception):
    """Words that are one token each did not keep their count when joined. From now on all text is checked."""


def despite_broken_rule(action: Callable[[], _T]) -> _T:
    """Tries once more if the rule that n words are n tokens broke. The second try fits each text."""
    try:
        return action()
    except RuleBroken:
        return action()


class Words:
    """Random words that are each one token, alone and after a space, so that joining n gives n tokens."""

    def __init__(self, tokenizer: Tokenizer, stream: Stream) -> None:
        self.tokenizer = tokenizer
        # Sorted, because a vocabulary's order differs between processes.
        stems = sorted({token.lstrip("Ġ▁ ") for token in tokenizer.vocabulary()})
        stems = [stem for stem in stems if re.fullmatch("[a-z]{3,12}", stem)]
        twice = tokenizer.encode_batch([f"{stem} {stem}" for stem in stems])
        usable = [(stem, ids) for stem, ids in zip(stems, twice, strict=True) if len(ids) == 2]
        self.checks_all = len(usable) < _FEWEST_WORDS
        if self.checks_all:
            usable = [(word, [0, 0]) for word in SYLLABLE_WORDS]
        usable = [usable[index] for index in stream.shuffled(len(usable)).tolist()]
        self._words = [word for word, _ in usable]
        self._word_array = np.array(self._words, object)
        self._bare_ids, self._spaced_ids = np.array([ids for _, ids in usable], np.uint32).T.copy()
        self._index = {word: index for index, word in enumerate(self._words)}
        self._last: tuple[Passage, str, Ids] | None = None
        self._allowance: float = _CHECK_ALLOWANCE
        self.checks_all |= tokenizer.count(" ".join(self._words)) != len(self._words)

    @functools.cached_property
    def _spaced(self) -> pa.Array:
        return pa.array([f" {word}" for word in self._words], pa.large_string())

    def write(self, passages: Sequence[Passage]) -> tuple[str, Ids]:
        if self._last and not self.checks_all and len(passages) == 1:
            # A history often holds the last prompt's final message again, less its last few words.
            [passage] = passages
            longer, text, ids = self._last
            if replace(passage, tokens=longer.tokens) == longer and passage.tokens <= longer.tokens:
                return text.rsplit(" ", longer.tokens - passage.tokens)[0], ids[: passage.tokens]
        picks = np.concatenate([self._picks(passage) for passage in passages])
        text = self._joined(picks)
        if self.checks_all:
            return _fit(self.tokenizer, text, len(picks))
        self._check_a_sample(text, len(picks))
        ids = self._ids(picks)
        self._last = (replace(passages[0]), text, ids) if len(passages) == 1 else None
        return text, ids

    def write_each(self, messages: Sequence[Sequence[Passage]]) -> list[tuple[str, bytes]]:
        """As `write` would, with the ids as bytes. Short messages are made together, for a tenth of the cost."""
        short = [] if self.checks_all else [index for index, passages in enumerate(messages) if _is_short(passages)]
        made = {}
        if len(short) >= _FEWEST_TOGETHER:
            made = dict(zip(short, self._write_short([messages[index][0] for index in short]), strict=True))
        return [made.get(index) or _with_bytes(self.write(passages)) for index, passages in enumerate(messages)]

    def _write_short(self, passages: Sequence[Passage]) -> Iterator[tuple[str, bytes]]:
        """`_picks`, for passages of one block that are laid end to end."""
        sizes = np.array([passage.tokens for passage in passages])
        numbers = np.array([passage.numbers[0] for passage in passages], np.uint64)
        keys = np.array([_key_of(passage.space) for passage in passages], np.uint64)
        ends = sizes.cumsum()
        starts, choices = ends - sizes, len(self._words)
        positions = (np.arange(ends[-1]) - starts.repeat(sizes)).astype(np.uint64)
        picks = self._among_words(scrambled(scrambled(numbers + keys).repeat(sizes) + positions))
        laps, picks[starts] = np.divmod(numbers + (keys >> 32), choices)
        picks[starts[sizes > 1] + 1] = ((laps + picks[starts] * 7919) % choices)[sizes > 1]
        chosen = picks.view(np.int64)
        ids = self._spaced_ids[chosen]
        ids[starts] = self._bare_ids[chosen[starts]]
        words, packed = self._word_array[chosen].tolist(), ids.tobytes()
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            text = " ".join(words[start:end])
            self._check_a_sample(text, end - start)
            yield text, packed[4 * start : 4 * end]

    def _check_a_sample(self, text: str, tokens: int) -> None:
        self._allowance += tokens * _CHECKED_SHARE
        if self._allowance > 0:
            self._allowance -= tokens
            if self.tokenizer.count(text) != tokens:
                self.checks_all = True
                raise RuleBroken

    def _among_words(self, hashes: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
        hashes >>= 32
        hashes *= len(self._words)
        hashes >>= 32
        return hashes

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """As the tokenizer would, but many times faster on text that `write` made."""
        known = [self._recognised(text) for text in texts]
        others = iter(self.tokenizer.encode(text for text, ids in zip(texts, known, strict=True) if ids is None))
        return [next(others) if ids is None else ids for ids in known]

    def wrote(self, text: str) -> bool:
        """Judged by its start."""
        return all(word in self._index for word in text.split(" ", 32)[:32])

    def _recognised(self, text: str) -> Ids | None:
        try:
            picks = np.fromiter(map(self._index.__getitem__, text.split(" ")), np.intp)
        except KeyError:
            return None
        return None if self.checks_all else self._ids(picks)

    def _joined(self, picks: npt.NDArray[np.intp]) -> str:
        if len(picks) < _FEW_WORDS:
            return " ".join([self._words[pick] for pick in picks.tolist()])
        _, ends, letters = self._spaced.take(picks).buffers()  # laid end to end, several times faster than by `join`
        return str(memoryview(letters)[1 : np.frombuffer(ends, np.int64, len(picks) + 1)[-1]], "ascii")

    def _ids(self, picks: npt.NDArray[np.intp]) -> Ids:
        ids: Ids = self._spaced_ids[picks]
        ids[0] = self._bare_ids[picks[0]]
        return ids

    def _picks(self, passage: Passage) -> npt.NDArray[np.intp]:
        """Each word is a hash of its block and position, so any block can be made at any time."""
        key, choices = _key_of(passage.space), len(self._words)
        sizes = np.array(passage.block_sizes()) if isinstance(passage.block_tokens, float) else None
        width = int(min(passage.block_tokens or passage.tokens, passage.tokens) if sizes is None else sizes.max())
        numbers = np.array(passage.numbers, np.uint64)
        seeds = scrambled(numbers + np.uint64(key))
        picks = self._among_words(scrambled(np.add.outer(seeds, np.arange(width, dtype=np.uint64))))
        # The first two words spell the block's number, so that different blocks part at once, not just probably.
        laps, picks[:, 0] = np.divmod(numbers + (key >> 32), choices)
        if width > 1:
            picks[:, 1] = (laps + picks[:, 0] * 7919) % choices
        used = picks.ravel()[: passage.tokens] if sizes is None else picks[np.arange(width) < sizes[:, None]]
        return used.view(np.int64)


class Prose:
    """Stretches of a text file, which is read as a ring. Each block starts at a word of its own while they last."""

    def __init__(self, tokenizer: Tokenizer, stream: Stream, path: Path, tally: Tally) -> None:
        self.tokenizer, self._tally = tokenizer, tally
        self._text = _read_prose(path, tally) + " "
        chunks = _PROSE_CHUNK.finditer(self._text[:-1])
        self._offsets = np.concatenate(
            [np.zeros(0, np.intp), *(np.array(tokenizer.token_starts(c[0]), np.intp) + c.start() for c in chunks)]
        )
        if len(self._offsets) < 16:
            raise InputError(f"{path} has only {len(self._offsets)} tokens. Give {setting('text')} pages of prose.")
        starts = self._distinct(self._word_starts())
        self._starts = starts[stream.shuffled(len(starts))]
        self._start_of: dict[tuple[str, int], int] = {}
        self._recent_block = functools.lru_cache(1024)(self._block)
        self._too_short = (
            f"{path} is too short for this trace, so prompts repeat themselves or each other, which warms the "
            f"server's cache. A longer {setting('text')} avoids that."
        )

    def reserve(self, passage: Passage) -> None:
        """Gives new blocks their starts. Called in the conversations' own order, which no rate changes."""
        for number in passage.numbers:
            self._start_of.setdefault((passage.space, number), len(self._start_of))
        if len(self._start_of) > len(self._starts) or (passage.block_tokens or passage.tokens) > len(self._offsets):
            self._tally.say(self._too_short)

    def write(self, passages: Sequence[Passage]) -> tuple[str, Ids]:
        blocks = []
        for passage in passages:
            for number, size in zip(passage.numbers, passage.block_sizes(), strict=True):
                start = int(self._starts[self._start_of[passage.space, number] % len(self._starts)])
                if size:
                    blocks.append((start, size))
        if len(blocks) == 1:
            return self._block(*blocks[0])
        text = " ".join(self._recent_block(*block)[0] for block in blocks)
        return _fit(self.tokenizer, text, sum(passage.tokens for passage in passages))

    def write_each(self, messages: Sequence[Sequence[Passage]]) -> list[tuple[str, bytes]]:
        return [_with_bytes(self.write(passages)) for passages in messages]

    def _block(self, start: int, tokens: int) -> tuple[str, Ids]:
        return _fit(self.tokenizer, self._cut(start, tokens).lstrip(), tokens, self._cut(start + tokens, 32))

    def _cut(self, start: int, tokens: int) -> str:
        start %= len(self._offsets)
        laps, end = divmod(start + tokens, len(self._offsets))
        begin, stop = self._offsets[start], self._offsets[end]
        return self._text[begin:] + self._text * (laps - 1) + self._text[:stop] if laps else self._text[begin:stop]

    def _distinct(self, starts: npt.NDArray[np.intp]) -> npt.NDArray[np.intp]:
        """Prose repeats itself, and two prompts that began at two copies of a passage would share a prefix."""
        openings = (xxhash.xxh3_64_intdigest(self._cut(start, _OPENING_TOKENS).strip().encode()) for start in starts)
        return starts[np.sort(np.unique(np.fromiter(openings, np.uint64), return_index=True)[1])]

    def _word_starts(self) -> npt.NDArray[np.intp]:
        """Tokens that begin a word which is as long with its space as without; any token, in text with few spaces."""
        keeps = functools.cache(lambda word: self.tokenizer.count(f"{word} {word}") == 2 * self.tokenizer.count(word))
        words = [word.start() for word in re.finditer(r"(?<=\S )\S{1,30}(?=\s)", self._text) if keeps(word[0])]
        if len(words) < len(self._offsets) / 20:
            return np.arange(len(self._offsets))
        return np.unique(np.searchsorted(self._offsets, np.array(words) - 1))  # a token may hold the space before it


@functools.lru_cache(1024)
def _key_of(space: str) -> int:
    return Stream(space).key


def _is_short(passages: Sequence[Passage]) -> bool:
    return len(passages) == 1 and passages[0].block_tokens is None and 0 < passages[0].tokens < _FEW_WORDS


def _with_bytes(written: tuple[str, Ids]) -> tuple[str, bytes]:
    return written[0], written[1].tobytes()


def _read_prose(path: Path, tally: Tally) -> str:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding) as file:
            text = file.read(_MOST_PROSE_CHARACTERS)
            if file.read(1):
                tally.say(f"Only the first {len(text):,} characters of {path} were used.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give {setting('text')} a text file.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.strip()


def _fit(tokenizer: Tokenizer, text: str, tokens: int, more: str = "") -> tuple[str, Ids]:
    """`text`, cut or continued to encode to exactly `tokens`. Its start stays as it is."""
    [ids] = tokenizer.encode([text.rstrip()])
    if len(ids) == tokens:
        return text.rstrip(), ids
    whole = f"{text}{more} {text}"
    count = functools.cache(lambda size: tokenizer.count(whole[:size].rstrip()))
    low = high = len(text) * tokens // max(len(ids), tokens)
    step = 4
    while count(low) > tokens:
        low, high, step = max(0, low - step), low, step * 2
    while count(high) <= tokens and high < len(whole):
        low, high, step = high, high + step, step * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count(middle) <= tokens else (low, middle)
    fitted, length = whole[:low].rstrip(), count(low)
    while length < tokens:  # the next character was several tokens long
        longer = ((fitted + pad).lstrip() for pad in (" the", " a", ".", "a", "1"))
        fitted = next((each for each in longer if length < tokenizer.count(each) <= tokens), "")
        if not fitted:
            raise InputError(f"Found no text that {tokenizer.name} encodes to {tokens} tokens. Try another length.")
        length = tokenizer.count(fitted)
    return fitted, tokenizer.encode([fitted])[0]


def write_text(parts: Iterable[Part], writer: Words | Prose) -> None:
    """Gives each part its whole `content` and `ids`, in the place of its description."""
    described = [part for part in parts if part.passages or part.padding]
    for part, (text, ids) in zip(described, writer.write_each([part.generated for part in described]), strict=True):
        if part.content and not part.passages:
            text, ids = f"{part.content} {text}", part.ids + ids
        part.content, part.ids, part.passages, part.padding = text, ids, [], []
        if part.extra and "content" in (fields := json.loads(part.extra)):  # images, which come after the text
            fields["content"] = [{"type": "text", "text": text}, *(it for it in fields["content"] if "text" not in it)]
            part.extra = json.dumps(fields, separators=(",", ":"))
