"""Scratch space that moves to disk as it grows, so that a large source needs little memory."""

import os
import tempfile
from typing import IO

import msgspec

from replay.compile.conversation import Conversation

_MEMORY_BYTES = 32 << 20  # a usual trace never touches the disk, and a huge one holds no more than this
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Conversation).decode


class Spool:
    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._stored = 0  # bytes in the file
        self._latest = bytearray()  # those that follow them

    def close(self) -> None:
        if self._file:
            self._file.close()

    def append(self, data: bytes) -> int:
        """Returns the offset at which `data`, or any stretch of it, can be read."""
        if len(self._latest) >= _MEMORY_BYTES:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(self._latest)
            self._file.flush()
            self._stored, self._latest = self._stored + len(self._latest), bytearray()
        offset = self._stored + len(self._latest)
        self._latest += data
        return offset

    def read(self, offset: int, size: int) -> bytes | bytearray:
        if self._file and offset < self._stored:
            return os.pread(self._file.fileno(), size, offset)
        start = offset - self._stored
        return self._latest[start : start + size]

    def put(self, conversation: Conversation) -> int:
        data = _encode(conversation)
        return self.append(len(data).to_bytes(8) + data)

    def get(self, offset: int) -> Conversation:
        return _decode(self.read(offset + 8, int.from_bytes(self.read(offset, 8))))
