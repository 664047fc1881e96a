"""A copy of a conversation is what another user of the same service would send. `--loop` and `--repeat` make them.

Users share the *opening* of their prompts: the tools, a system prompt, a document from a pool. A copy keeps that, and
has a salt straight after it, so that all the rest is new to the server:

    original  You are a bank's assistant. | I lost my card.
    copy 1    You are a bank's assistant. | rate new that book I lost my card.
    copy 2    You are a bank's assistant. | home for test was I lost my card.

Where the salt goes depends only on the text before it, and all copies of one number have the same salt. So each turn
of a copy still begins with the turn before, and copies of one number share all that their originals do.

An opening is any of these:

- A prefix that the compiler drew from a pool, and marked in the column `opening_chars`.
- As much of the tools and the system prompt as two conversations have in common; all of them, if there is only one.
- Any start that a tenth of the conversations have in common.

The last rule is strict because a log may hold one user's requests as separate conversations, which share much. It
costs little: an opening that it misses is prefilled once more in each copy of the whole trace.
Workers import this, so it leaves pyarrow unloaded.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from replay.trace.rows import Message, Request, common_length
from replay.trace.salt import START, Place, Salt
from replay.trace.salt_words import TextKind, words_for

if TYPE_CHECKING:
    from replay.trace.read import TraceFile

Pieces = list[str]  # a prompt as a template lays it out: its tools as JSON, then each message

_COMMON_SHARE = 0.1  # of the conversations; see above
# Openings are looked for in so much of a trace. One that comes only later is too rare to move a hit rate.
SAMPLE_ROWS, SAMPLE_TOKENS = 5000, 20_000_000


class Copier(msgspec.Struct, frozen=True):
    openings: list[Pieces]  # sorted
    text: TextKind

    def copy(self, request: Request, number: int, generates: bool = True) -> Request:
        """Copy 0 is the request itself. One that `generates` nothing is a list of texts, with no opening."""
        if not number:
            return request
        salt = _salt(number, self.text)
        return salt.in_request(request, self.place(request)) if generates else salt.in_each_text(request)

    def plain_salt(self, number: int) -> Salt | None:
        """Where there are no openings, a copy of a lone text is that text with this salt."""
        return _salt(number, self.text) if number > 0 and not self.openings else None

    def place(self, request: Request) -> Place:
        """Where the request's opening ends."""
        if not self.openings:
            return START
        pieces = _pieces(request)
        at = bisect_left(self.openings, pieces)
        equal, chars = max(_in_common(pieces, opening) for opening in self.openings[max(at - 1, 0) : at + 1])
        if not equal:
            return START
        if equal == len(pieces):
            return Place(len(request.messages), tools=False)
        text = request.messages[equal - 1].content or ""
        return Place(equal - 1, _word_start(text, chars) if chars < len(text) else 0, tools=False)


class SamplePrompt(NamedTuple):
    """A request of some conversation, to learn openings from."""

    conversation: int
    request: Request
    opening_chars: int = 0  # of its first message, where the compiler knows


def copier_for(trace: TraceFile) -> Copier:
    return Copier(find_openings(_sample(trace)), TextKind.of(trace.metadata))


def find_openings(prompts: Iterable[SamplePrompt]) -> list[Pieces]:
    """Takes each conversation's prompts in the order of its turns."""
    firsts: dict[tuple[int, str | None], SamplePrompt] = {}  # a sub-agent opens in a way of its own
    for prompt in prompts:
        firsts.setdefault((prompt.conversation, prompt.request.messages[0].content), prompt)
    openings = [
        [_tools(request.extra), (request.messages[0].content or "")[:chars]]
        for _, request, chars in firsts.values()
        if chars
    ]
    starts = _distinct_starts(firsts.values())
    if len({start.conversation for start in starts}) == 1:
        openings += [start.pieces[: start.setup] for start in starts]
    for one, other in pairwise(starts):
        if one.conversation != other.conversation:
            openings.append(_shared(one.pieces, other.pieces)[: min(one.setup, other.setup)])
    openings += _common_starts(starts)
    return [list(pieces) for pieces in sorted({tuple(pieces) for pieces in openings if any(pieces)})]


def opening_tokens(trace: TraceFile) -> dict[int, int]:
    """By position, the size of the opening in each row that is the first to have it. In a copy, that is reused too."""
    copier = copier_for(trace)
    first_rows: dict[tuple[str, ...], int] = {}  # by opening
    sizes: dict[int, int] = {}  # by such a row
    lengths, repeated, turns = (trace.integers(name) for name in ("input_tokens", "prefix_tokens", "turn"))
    counted = set()
    for row, (_, request, _) in enumerate(_sample(trace) if copier.openings else ()):
        texts, place = [message.content or "" for message in request.messages], copier.place(request)
        opening = (*texts[: place.message], *(text[: place.chars] for text in texts[place.message :][:1]))
        first = first_rows.setdefault(opening, row)
        if first == row:  # by its share of the words, which is exact for generated text
            sizes[row] = int(lengths[row]) * _words_in(opening) // max(1, _words_in(texts))
        elif not turns[row] and repeated[row]:  # another conversation has it, so the compiler has counted it
            sizes[first] = min(sizes[first], int(repeated[row])) if first in counted else int(repeated[row])
            counted.add(first)
    return {first_rows[opening]: sizes[first_rows[opening]] for opening in first_rows if any(opening)}


class _Start(NamedTuple):
    pieces: Pieces
    conversation: int
    setup: int  # how many of the pieces are tools and system prompts


def _sample(trace: TraceFile) -> Iterator[SamplePrompt]:
    rows = min(SAMPLE_ROWS, 1 + int(trace.prompt_tokens().cumsum().searchsorted(SAMPLE_TOKENS)))
    sessions, marked = (trace.integers(name)[:rows].tolist() for name in ("session_id", "opening_chars"))
    return map(SamplePrompt, sessions, islice(trace.requests(), rows), marked)


def _distinct_starts(prompts: Iterable[SamplePrompt]) -> list[_Start]:
    """Sorted. A prompt that another repeats or continues is the same user's, and shows nothing of what users share."""
    starts = []
    for conversation, request, _ in prompts:
        system = takewhile(lambda message: message.role in ("system", "developer"), request.messages[:-1])
        starts.append(_Start(_pieces(request), conversation, 1 + len(list(system))))
    starts.sort()
    superseded = set()
    for index, (one, other) in enumerate(pairwise(start.pieces for start in starts)):
        if one == other or _continues(other, one):
            superseded.add(index)
        elif _continues(one, other):
            superseded.add(index + 1)
    return [start for index, start in enumerate(starts) if index not in superseded]


def _continues(later: Pieces, earlier: Pieces) -> bool:
    """A log of block ids cuts the earlier prompt's last message at the end of a block."""
    last = len(earlier) - 1
    return len(later) > len(earlier) and later[:last] == earlier[:last] and earlier[last].startswith(later[last])


def _common_starts(starts: Sequence[_Start]) -> Iterator[Pieces]:
    """In sorted order, all prompts between two begin with what those two have in common."""
    enough = max(2, _COMMON_SHARE * len({start.conversation for start in starts}))
    between: Counter[int] = Counter()
    first = 0
    for start in starts:
        between[start.conversation] += 1
        while len(between) >= enough:
            yield _shared(starts[first].pieces, start.pieces)
            between -= Counter([starts[first].conversation])
            first += 1


def _pieces(request: Request) -> Pieces:
    return [_tools(request.extra), *map(_piece, request.messages)]


def _piece(message: Message) -> str:
    text = message.content or ""
    return f"{text}\0{message.extra}" if message.extra else text


@lru_cache(256)
def _tools(extra: str | None) -> str:
    tools = msgspec.json.decode(extra).get("tools") if extra else None
    return msgspec.json.encode(tools).decode() if tools else ""


def _in_common(pieces: Pieces, other: Pieces) -> tuple[int, int]:
    """How many whole pieces the two begin with, and how many characters of the next."""
    for index, (ours, theirs) in enumerate(zip(pieces, other, strict=False)):
        chars = common_length(ours, theirs)
        if chars < len(ours):
            return index, chars
        if chars < len(theirs):
            return index + 1, 0
    return min(len(pieces), len(other)), 0


def _shared(pieces: Pieces, other: Pieces) -> Pieces:
    equal, chars = _in_common(pieces, other)
    return [*pieces[:equal], pieces[equal][:chars]] if chars else pieces[:equal]


def _word_start(text: str, chars: int) -> int:
    """The start of the word that this place is in, or that follows it."""
    if text[chars] == " ":
        return chars + 1
    while chars and text[chars - 1].isascii() and text[chars - 1].isalnum():
        chars -= 1
    return chars


def _words_in(texts: Iterable[str]) -> int:
    return sum(len(text.split()) for text in texts)


@lru_cache(1024)
def _salt(number: int, text: TextKind) -> Salt:
    return Salt(words_for(f"copy {number}"), text)
