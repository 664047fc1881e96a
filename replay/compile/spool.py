"""Scratch space that moves to disk as it grows, so that a large source needs little memory."""

import tempfile

import msgspec

from replay.compile.conversation import Conversation

_MEMORY_BYTES = 32 << 20
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Conversation).decode


class Spool:
    def __init__(self, folder: str | None = None) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=folder)  # noqa: SIM115
        self._size = 0
        self._at_end = True  # a seek would flush the file's buffer

    def close(self) -> None:
        self._file.close()

    def append(self, data: bytes) -> int:
        """Returns the offset at which `data` can be read."""
        if not self._at_end:
            self._file.seek(self._size)
            self._at_end = True
        self._size += self._file.write(data)
        return self._size - len(data)

    def read(self, offset: int, size: int) -> bytes:
        self._at_end = False
        self._file.seek(offset)
        return self._file.read(size)

    def put(self, conversation: Conversation) -> int:
        data = _encode(conversation)
        return self.append(len(data).to_bytes(8) + data)

    def get(self, offset: int) -> Conversation:
        return _decode(self.read(offset + 8, int.from_bytes(self.read(offset, 8))))
