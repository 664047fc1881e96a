"""What can be wrong with a reply that arrived whole, and the checks that need only its text.

These take about a microsecond, so a shard makes them between sends. `schemas` has the slower ones. Half a character at
the end is no fault in a reply that our own length limit cut short.
"""

from enum import StrEnum, auto
from typing import Final

# A loop is one stretch of text, repeated up to the end of the reply. Prose repeats a phrase three times on purpose,
# and a line of dashes is seldom as long as this.
_LOOP_REPEATS: Final = 4
_LOOP_BYTES: Final = 48
_SHORT_LOOP_REPEATS: Final = 8  # for a reply shorter than that, which must repeat from its first byte: "!!!!!!!!"
_PROBE_BYTES: Final = 24  # of the end, whose last earlier occurrence gives the length of the stretch
_BLANK_TOKENS: Final = 8  # fewer may all be spaces, or parts of one character
_REPLACEMENT: Final = "\ufffd"  # what a server makes of tokens that are not UTF-8


class OutputFault(StrEnum):
    EMPTY = auto()
    LOOP = auto()
    BAD_TEXT = auto()
    BAD_JSON = auto()
    BAD_TOOL_CALL = auto()


def text_fault(text: str, answered: bool, tokens: int, cut_short: bool) -> OutputFault | None:
    """`text` is all of the reply's output, and `answered` says whether any of that was not reasoning."""
    if not text or text.isspace():
        return None if cut_short and tokens < _BLANK_TOKENS else OutputFault.EMPTY
    if loops(text):
        return OutputFault.LOOP
    if not (answered or cut_short):
        return OutputFault.EMPTY
    if "\x00" in text or _REPLACEMENT in (text.rstrip(_REPLACEMENT) if cut_short else text):
        return OutputFault.BAD_TEXT
    return None


def loops(text: str) -> bool:
    size = len(text)
    if size < _LOOP_BYTES:
        period = (text + text).find(text, 1)
        return size >= _SHORT_LOOP_REPEATS * period
    start = size - _PROBE_BYTES
    period = start - text.rfind(text[start:], 0, size - 1)
    span = max(_LOOP_REPEATS * period, _LOOP_BYTES)
    return span <= size and text[size - span : size - period] == text[size - span + period :]
