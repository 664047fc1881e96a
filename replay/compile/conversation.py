"""What every source gives and the writer takes: conversations whose generated text is still only described."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from replay.errors import setting

OnStep = Callable[[str, int, int | None], None]  # a step's name, how much of it is done, and the total if known

NO_LENGTHS = f"With no replies to measure, pass {setting('output_tokens', 'DIST')} to supply their lengths."
FILTERED = "Loosen the filters named."


class Passage(msgspec.Struct, gc=False, array_like=True):
    """Generated text, in blocks. Within one `space`, blocks with equal numbers have equal text."""

    space: str
    tokens: int
    numbers: list[int] = []  # none until it is numbered as its conversation's own
    block_tokens: int | None = None  # None: a single block


class Part(msgspec.Struct, gc=False, array_like=True):
    """A message, with recorded `content` or with `passages` to be generated."""

    role: str
    content: str | None = None
    extra: str | None = None
    passages: list[Passage] = []
    ids: bytes = b""  # the tokens of `content`, four bytes each, once measured

    @property
    def tokens(self) -> int:
        return sum(passage.tokens for passage in self.passages) if self.passages else len(self.ids) // 4


class Turn(msgspec.Struct, gc=False, array_like=True):
    """A request, whose prompt is `parts[start:stop]` of its conversation. 0 tokens means not measured yet."""

    stop: int
    start: int = 0
    reply: str | None = None  # the recorded one, whose length is the length to ask for
    input_tokens: int = 0
    output_tokens: int = 0
    offset_ns: int = 0  # from the conversation's first turn, where turns have recorded times
    think_ns: int = 0
    model: str | None = None
    tag: str | None = None
    endpoint: str | None = None
    extra: str | None = None


class Conversation(msgspec.Struct, gc=False, array_like=True):
    parts: list[Part]
    turns: list[Turn]
    time_ns: int | None = None
    session_id: int | None = None  # in the trace that it came from
    name: str | None = None  # a row of a log continues the latest one whose `name` is its `parent`
    parent: str | None = None

    def insert(self, index: int, part: Part) -> None:
        """Adds a message to each prompt that goes on past `index`."""
        self.parts.insert(index, part)
        for turn in self.turns:
            turn.start += turn.start > index
            turn.stop += turn.stop > index


@dataclass
class Skip(Exception):
    """A sound row that gives no request."""

    reason: str  # it follows a count: "without a reply"
    cure: str | None = None  # offered if nothing is left


@dataclass
class Tally:
    """What was left out of a source or changed on the way, for the user to be told."""

    skipped: Counter[str] = field(default_factory=Counter)  # by reason, such as "without a reply"
    remarks: Counter[str] = field(default_factory=Counter)  # sentences, in which `{}` stands for the count
    cures: list[str] = field(default_factory=list)

    def skip(self, skip: Skip, count: int = 1) -> None:
        self.skipped[skip.reason] += count
        if count and skip.cure and skip.cure not in self.cures:
            self.cures.append(skip.cure)

    def skips(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+self.skipped).most_common())
        return f"{self.skipped.total():,} skipped: {reasons}" if reasons else ""

    def notes(self) -> list[str]:
        return [text.replace("{}", f"{count:,}", 1) for text, count in (+self.remarks).items()]
