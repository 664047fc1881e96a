"""What every source gives and the writer takes: conversations whose generated text is still only described."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from replay.errors import setting
from replay.trace.rows import Message
from replay.wire import APIS

OnStep = Callable[[str, int, int | None], None]  # a step's name, how much of it is done, and the total if known

NO_PART = -1  # what the first message of a prompt follows
WITHOUT_OUTPUT = {api.name for api in APIS.values() if not api.generates}
NO_LENGTHS = f"With no replies to measure, pass {setting('output_tokens', 'DIST')} to supply their lengths."
_MOST_WHOLE_TURNS = 256  # whole prompts grow with the square of a conversation's turns
FILTERED = "Loosen the filters named."


class Feature(enum.Enum):
    """What a conversation needs of a trace beyond its plain columns."""

    GRAPH = enum.auto()
    TOOLS = enum.auto()
    OPENING = enum.auto()
    COMPACT = enum.auto()
    LEAVING = enum.auto()
    TENANTS = enum.auto()


class Passage(msgspec.Struct, gc=False, array_like=True):
    """Generated text, in blocks. Within one `space`, blocks with equal numbers have equal text."""

    space: str
    tokens: int
    numbers: list[int] = []  # none until it is numbered as its conversation's own
    block_tokens: int | float | None = None  # None: a single block. A fraction: blocks differ in length by one
    pooled: bool = False  # a prefix that any number of users may open with

    def block_sizes(self) -> list[int]:
        starts = [math.ceil(index * (self.block_tokens or 0)) for index in range(len(self.numbers))]
        edges = [min(at, self.tokens) for at in [*starts, self.tokens]]
        return [end - start for start, end in itertools.pairwise(edges)]


class Part(msgspec.Struct, gc=False, array_like=True):
    """A message, with recorded `content` or with `passages` to be generated."""

    role: str
    content: str | None = None
    extra: str | None = None
    passages: list[Passage] = []
    follows: int | None = None  # the earlier part that comes before it in a prompt; None: the one before in the list
    ids: bytes = b""  # the tokens of `content`, four bytes each, once measured
    tool_tokens: int = 0  # of the calls in `extra`, once measured
    padding: list[Passage] = []  # generated after `content`, where a log holds only a part of a prompt

    @property
    def generated(self) -> list[Passage]:
        return self.passages + self.padding if self.padding else self.passages

    @property
    def tokens(self) -> int:
        tokens = 0 if self.passages else len(self.ids) // 4
        for passage in self.passages + self.padding:
            tokens += passage.tokens
        return tokens


class Turn(msgspec.Struct, gc=False, array_like=True):
    """A request, whose prompt is `parts[stop - 1]` and all that this follows. 0 tokens means not measured yet."""

    stop: int
    reply: str | None = None  # the recorded one, whose length is the length to ask for
    input_tokens: int = 0
    tool_tokens: int = 0
    output_tokens: int = 0
    offset_ns: int = 0  # from the conversation's first turn, where turns have recorded times
    think_ns: int = 0
    after: list[int] | None = None  # the earlier turns that must have ended; None: the one before
    agent: str | None = None
    model: str | None = None
    tag: str | None = None
    endpoint: str | None = None
    extra: str | None = None
    leave_tokens: int | None = None  # these three are the trace's columns
    leave_ns: int | None = None
    tenant_headers: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.tool_tokens

    @property
    def generates(self) -> bool:
        return self.endpoint not in WITHOUT_OUTPUT


class Conversation(msgspec.Struct, gc=False, array_like=True):
    """Its parts are a tree, so that a message which many prompts hold is there once."""

    parts: list[Part]
    turns: list[Turn]
    time_ns: int | None = None
    session_id: int | None = None  # in the trace that it came from
    compact: bool = False  # whether its format is written as a compact trace, unless the recipe says
    is_branch: bool = False  # its first turn continues a turn of another conversation
    opening_chars: int | None = None  # of its prefix from a pool, in the trace that it came from
    logged_tokens: int = 0  # in those of its prompts for which the log says how much the server had cached
    logged_cached: int = 0

    def before(self, index: int) -> int:
        follows = self.parts[index].follows
        return index - 1 if follows is None else follows

    @property
    def is_one_prompt(self) -> bool:
        """Whether it has one turn, whose prompt is all its parts. A filter may have left it others."""
        if len(self.turns) != 1 or self.turns[0].stop != len(self.parts):
            return False
        return len(self.parts) == 1 or all(self.before(index) == index - 1 for index in range(len(self.parts)))

    @property
    def prefix(self) -> Passage | None:
        """The prefix from a pool that its prompts open with."""
        passages = self.parts[0].passages if self.parts else []
        return passages[0] if passages and passages[0].pooled else None

    def features(self) -> set[Feature]:
        features = {Feature.COMPACT} if self.compact or len(self.turns) > _MOST_WHOLE_TURNS else set()
        if self.prefix or self.opening_chars:
            features.add(Feature.OPENING)
        for turn in self.turns:
            if turn.after is not None or turn.agent:
                features.add(Feature.GRAPH)
            if turn.tool_tokens:
                features.add(Feature.TOOLS)
            if turn.leave_tokens is not None or turn.leave_ns is not None:
                features.add(Feature.LEAVING)
            if turn.tenant_headers:
                features.add(Feature.TENANTS)
        return features

    def totals(self, measure: Callable[[Part], int]) -> list[int]:
        """For each turn, the sum over the messages of its prompt."""
        sums = [0]
        for index, part in enumerate(self.parts):
            sums.append(sums[index if part.follows is None else part.follows + 1] + measure(part))
        return [sums[turn.stop] for turn in self.turns]

    def insert(self, new: Mapping[int, Part]) -> None:
        """Puts each new message before the part of that index, in every prompt which holds that part."""
        parts: list[Part] = []
        moved = {NO_PART: NO_PART}
        for index, part in enumerate(self.parts):
            follows = moved[self.before(index)]
            for each in (new[index], part) if index in new else (part,):
                parts.append(msgspec.structs.replace(each, follows=follows))
                follows = moved[index] = len(parts) - 1
        self.parts = parts
        for turn in self.turns:
            turn.stop = moved[turn.stop - 1] + 1


@dataclass
class Skip(Exception):
    """A sound row that gives no request."""

    reason: str  # it follows a count: "without a reply"
    cure: str | None = None  # offered if nothing is left


class Note(NamedTuple):
    """Something for the user to be told. Equal ones are told once, with the sum of their counts in place of `{}`."""

    text: str
    times: int = 1


@dataclass
class Tally:
    """What was left out of a source or changed on the way, for the user to be told."""

    skipped: Counter[str] = field(default_factory=Counter)  # by reason, such as "without a reply"
    remarks: Counter[str] = field(default_factory=Counter)  # sentences, in which `{}` stands for the count
    warnings: Counter[str] = field(default_factory=Counter)  # remarks that may well make the trace a wrong one
    cures: list[str] = field(default_factory=list)

    def skip(self, skip: Skip, count: int = 1) -> None:
        self.skipped[skip.reason] += count
        if count and skip.cure and skip.cure not in self.cures:
            self.cures.append(skip.cure)

    def add(self, note: Note) -> None:
        self.remarks[note.text] += note.times

    def absorb(self, other: "Tally", times: int = 1) -> None:
        pairs = (self.skipped, other.skipped), (self.remarks, other.remarks), (self.warnings, other.warnings)
        for ours, theirs in pairs:
            ours.update({key: count * times for key, count in theirs.items()})
        self.cures += [cure for cure in other.cures if cure not in self.cures]

    def say(self, note: str) -> None:
        """A note with no count in it, said once."""
        self.remarks[note.replace("{}", "{ }")] = 1

    def skips(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+self.skipped).most_common())
        return f"{self.skipped.total():,} skipped: {reasons}" if reasons else ""


def sentences(counted: Counter[str]) -> list[str]:
    return [text.replace("{}", f"{count:,}", 1) for text, count in (+counted).items()]


def message_of(part: Part) -> Message:
    return Message(part.role, part.content, part.extra)
