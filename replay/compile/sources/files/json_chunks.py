"""Reads a large, tidy file of JSON rows a chunk at a time, straight into structs: many times faster than row by row.

A chunk is cut at the last place that looks like the gap between two rows. If that guess is wrong the chunk is not
JSON, so nothing is ever misread. Anything untidy raises ValueError, and is for `json_rows` to read or to explain.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from replay.compile.sources.values import MOST_ROW_CHARACTERS

_CHUNK_BYTES = 64 << 10  # it stays in the processor's cache, and is quick to read again for one of its rows
_HEAD_BYTES = 4 << 20  # in which a gap between two rows is looked for. A file of longer rows is read the slow way
_LEAST_STRETCH_BYTES = 16 << 20  # for one core: a smaller part is not worth a fork
_ARRAY_START = re.compile(rb'\s*\[\s*(?=\{\s*("[^"\\]*"))')


class Chunk(NamedTuple):
    start: int
    end: int


class JsonChunks:
    """Of one array of objects, or of an object a line."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.size = descriptor, os.fstat(descriptor).st_size
        head = os.pread(descriptor, _HEAD_BYTES, 0)
        if opening := _ARRAY_START.match(head):
            gap = re.search(rb"\}(\s*,\s*)\{\s*" + re.escape(opening[1]), head)
            if not gap:
                raise ValueError("no second row")
            self._start, self._is_array = opening.end(), True
            self._gap, self._gap_bytes = gap[0], len(gap[1])
        elif head.startswith(b"{"):
            self._start, self._is_array = 0, False
            self._gap, self._gap_bytes = b"\n{", 0
        else:
            raise ValueError("not plain JSON")

    def stretches(self, most: int) -> list[Chunk]:
        """The whole file, in parts of about one size that can be read apart from each other."""
        starts, ends = [self._start], []
        count = min(most, self.size // _LEAST_STRETCH_BYTES)
        for middle in (self.size * index // count for index in range(1, count)):
            if (found := os.pread(self._descriptor, _HEAD_BYTES, middle).find(self._gap)) >= 0:
                ends.append(middle + found + 1)
                starts.append(ends[-1] + self._gap_bytes)
        return list(map(Chunk, starts, [*ends, self.size]))

    def within(self, stretch: Chunk) -> Iterator[tuple[Chunk, bytes]]:
        start, size = stretch.start, _CHUNK_BYTES
        while start < stretch.end:
            data = os.pread(self._descriptor, min(size, stretch.end - start), start)
            length = len(data) if start + len(data) == stretch.end else data.rfind(self._gap) + 1
            if length:
                chunk = Chunk(start, start + length)
                yield chunk, self._whole(memoryview(data)[:length], is_last=chunk.end == self.size)
                start, size = chunk.end + self._gap_bytes, _CHUNK_BYTES
            elif size == len(data) < MOST_ROW_CHARACTERS:
                size *= 2
            else:
                raise ValueError("a row is too long, or the file has shrunk")

    def again(self, chunk: Chunk) -> bytes:
        data = os.pread(self._descriptor, chunk.end - chunk.start, chunk.start)
        return self._whole(memoryview(data), is_last=chunk.end == self.size)

    def rows(self, data: bytes, kind: Any) -> list[Any]:
        if self._is_array:
            rows: list[Any] = _decoder(list[kind]).decode(data)
            return rows
        return _decoder(kind).decode_lines(data)

    def _whole(self, rows: memoryview, is_last: bool) -> bytes:
        return b"".join((b"[", rows, b"" if is_last else b"]")) if self._is_array else bytes(rows)


@functools.lru_cache(16)
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)
