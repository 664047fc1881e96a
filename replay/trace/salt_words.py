"""The words of a salt, and how they go into one text.

A prefix cache finds a prompt by its first tokens, so four other words at the start hide all that follows. They come
from a list of words that are each one token, so every salt costs the same. Recorded text gets them in addition:

    What is a monad?          ->  time that box rate What is a monad?

In generated text they take the place of four words, so its length stays exact. There they are also drawn from the
words that they replace. Prompts that began alike then still do, those that did not still do not, and a second salt
does not undo the first:

    pearl oak veto rim cargo  ->  file use left map cargo
    pearl oak veto rim helix  ->  file use left map helix
    siren tab noon elk cargo  ->  step and case work cargo
"""

import re
from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any, Final

from xxhash import xxh3_64_intdigest

SALT_TOKENS: Final = 4  # words of 6 bits each, so two salts are the same once in 16 million

# Each is one token, alone and after a space, for GPT-2, SmolLM2, BERT and T5.
_WORDS: Final = """
    the and for with that this from not are was but all can one out use new get set time name data type line file list
    page text word case code form group home link map mode order part point port post power rate read right size start
    state step table test top unit value view water work year long left base book box
""".split()  # noqa: SIM905
_PAIRS: Final = [f"{first} {second}" for first in _WORDS for second in _WORDS]

_GENERATED_WORDS: Final = re.compile(r"(?:([a-z]+ [a-z]+ [a-z]+ [a-z]+)|[a-z]+(?: [a-z]+){0,2})(?= |\Z)")
# People do not write 32 words in a row with no capital, no mark and no short word, unless they repeat a few.
_SURELY_GENERATED: Final = re.compile(r"(?:[a-z]{3,12} ){32}")
_FEWEST_DISTINCT: Final = 24  # of those 32: random words seldom repeat, and a padded prompt does little else
# Each of these is one token.
_SMALL_WORD: Final = re.compile(r"(?<=\w) (?:the|of|and|to|a|in|is|that|it|for|was|with|as|on)(?= \w)")


class TextKind(StrEnum):
    """What is known of a trace's text, which decides whether a salt may replace some of it."""

    WORDS = auto()  # generated from random words
    PROSE = auto()  # cut from the prose of `--text`
    UNKNOWN = auto()  # recorded, except where it is surely random words
    KEPT = auto()  # none of it may be replaced

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "TextKind":
        match metadata:
            case {"recipe": {"traffic": [*classes]}} if all(isinstance(each, dict) for each in classes):
                if any(each.get("source") for each in classes):
                    return cls.UNKNOWN
                return cls.PROSE if any(each.get("text") for each in classes) else cls.WORDS
        return cls.UNKNOWN


_RANDOM: Final = TextKind.WORDS  # for speed: an enum is slow to look in
_UNKNOWN: Final = TextKind.UNKNOWN


def words_for(key: str) -> str:
    """The words of a salt: the same for the same key."""
    number = xxh3_64_intdigest(key.encode()) & 0xFFFFFF
    return f"{_PAIRS[number & 4095]} {_PAIRS[number >> 12]}"


def salted_text(text: str, words: str, kind: TextKind) -> str:
    is_generated = kind is _RANDOM or (kind is _UNKNOWN and _is_generated(text))
    if is_generated and (found := _GENERATED_WORDS.match(text)):
        old, rest = found[0], text[found.end() :]
        new = words_for(words + old)
        if not found.lastindex:  # there are fewer than four
            new = " ".join(new.split()[: old.count(" ") + 1])
        return new + rest
    if kind is TextKind.PROSE:
        text = _SMALL_WORD.sub("", text, SALT_TOKENS)
    return f"{words} {text}" if text else words


def _is_generated(text: str) -> bool:
    found = _SURELY_GENERATED.match(text)
    return found is not None and len(set(found[0].split())) >= _FEWEST_DISTINCT
