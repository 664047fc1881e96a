"""Streams the rows of JSON in any layout: one array, a value a line, or values one after another."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from replay.compile.sources.values import MOST_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Broken, CutShort

_CHUNK = 1 << 20  # characters that are read at a time: most rows then lie whole in one
# A file that we wrote holds all of any call that we took in, which with its escapes is within this.
_OURS, _MOST_OF_OURS = '{"replay_', 1 << 30
_LONGEST_WORD = 16  # of JSON: where a cut falls in one, the error is at its start
_ROW_START = re.compile(r"[^\s,\ufeff]")  # files that were joined have a byte order mark between them
_NEXT_ROW_LINE = re.compile(r'\n(?=[ \t]?[{\["])')
_FIRST_OBJECT = re.compile(r"\[\s*(?=\{)")
_PART_OF_A_WORD = re.compile(r"[\w\\.+-]*\s*")
_decode = json.JSONDecoder().raw_decode


def json_rows(
    read: Callable[[int], str], is_piece: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[int, Any]]:
    """Each row's line and its value, or a `BadRow` in its place. A list that begins with a piece of a row is a row."""
    window, in_array = _Window(read), False
    while window.seek(_ROW_START):
        character = window.text[window.at]
        if character == ("]" if in_array else "[") and not window.opens_row(is_piece):
            in_array = not in_array
            window.advance(window.at + 1)
            continue
        line = window.line
        try:
            yield line, window.value()
        except BadRow as fault:
            yield line, Broken(*fault.args) if in_array else fault
            if in_array or not window.seek(_NEXT_ROW_LINE):
                return
    if in_array:
        yield window.line, Broken("ends before its array does, so the file was cut short")


class _Window:
    """The part of a text that is being read, and the line that it has reached."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self.text, self.at, self.line = "", 0, 1
        self._last_size = 0

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def seek(self, pattern: re.Pattern[str]) -> bool:
        while not (match := pattern.search(self.text, self.at)):
            self.advance(max(self.at, len(self.text) - 2))  # a match may begin in the last characters
            if not self._extend():
                return False
        self.advance(match.start())
        return True

    def opens_row(self, is_piece: Callable[[Any], bool]) -> bool:
        """Whether the list that begins here is one row, and not the rows of the file."""
        opening = _FIRST_OBJECT.match(self.text, self.at)
        try:
            return bool(opening and is_piece(self._peek(len(opening[0]))[0]))
        except BadRow:
            return False

    def value(self) -> Any:
        if len(self.text) - self.at < min(2 * self._last_size, _CHUNK):  # or a long row would be parsed twice
            self._extend()
        value, end = self._peek(0)
        self._last_size = end - self.at
        self.advance(end)
        return value

    def _peek(self, ahead: int) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self.text, self.at + ahead)
            except RecursionError:
                raise Broken(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if error.pos >= len(self.text) - _LONGEST_WORD or error.msg.startswith("Unterminated"):
                    if len(self.text) - self.at >= self._most_characters():
                        raise Broken(TOO_LARGE) from None
                    if self._extend():
                        continue
                line = self.line + self.text.count("\n", self.at, error.pos)
                fault = CutShort if self._is_cut_short(error) else BadRow
                raise fault(f"is not valid JSON ({error.msg.removesuffix(' at')}, on line {line})") from None
            except ValueError:
                raise BadRow("has a number with thousands of digits") from None

    def _is_cut_short(self, error: json.JSONDecodeError) -> bool:
        """Whether a row on a line of its own is sound as far as it goes."""
        end = self.text.find("\n", self.at)
        end = len(self.text) if end < 0 else end
        ends_there = _PART_OF_A_WORD.fullmatch(self.text[error.pos : end]) or error.msg.startswith("Unterminated")
        return bool(ends_there) and self.text[end + 1 : end + 2] in ("", "{")

    def _most_characters(self) -> int:
        return _MOST_OF_OURS if self.text.startswith(_OURS, self.at) else MOST_ROW_CHARACTERS

    def _extend(self) -> bool:
        held = len(self.text) - self.at
        more = self._read(min(max(_CHUNK, held), self._most_characters() - held))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
