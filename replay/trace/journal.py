"""The journal: what a run has learnt so far, in a form that survives a crash at any byte.

It is a line of magic, then frames: the payload's size, a CRC-32, a kind, a row's position, and MessagePack.
Workers import this, so it leaves pyarrow unloaded.
"""

import enum
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from replay.errors import InputError

JOURNAL_VERSION = 1
_MAGIC = b"replay journal\n"
_PREFIX = struct.Struct("<II")  # size and CRC-32 of the rest
_KEY = struct.Struct("<Bq")  # kind and row
_encode = msgspec.msgpack.Encoder().encode


class Kind(enum.IntEnum):
    HEADER = 0  # the version, and the trace's path and fingerprint
    METADATA = 1  # keys of the result's metadata; later frames replace earlier keys
    RECORD = 2  # a `Record`; a later one replaces an earlier one of its row


class Record(msgspec.Struct, gc=False, array_like=True):
    """What happened to one row. Stored by position: add a field only at the end, with a default."""

    status: str
    error: str | None = None
    scheduled_ns: int | None = None
    released_ns: int | None = None
    started_ns: int | None = None
    sent_ns: int | None = None
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    chunk_ns: list[int] | None = None
    stamp_error_ns: int | None = None
    end_ns: int | None = None
    http_status: int | None = None
    finish_reason: str | None = None
    server_input_tokens: int | None = None
    server_output_tokens: int | None = None
    cached_tokens: int | None = None
    output_hash: str | None = None
    output_text: str | None = None


def journal_path(result: Path) -> Path:
    return result.parent / f"{result.name}.journal"


def frame(kind: Kind, value: Record | dict[str, Any], row: int = -1) -> bytes:
    rest = _KEY.pack(kind, row) + _encode(value)
    return _PREFIX.pack(len(rest), zlib.crc32(rest)) + rest


def opening(trace: Path, fingerprint: str, metadata: dict[str, Any]) -> bytes:
    """The first bytes of a journal."""
    header = {"version": JOURNAL_VERSION, "trace": str(trace.resolve()), "fingerprint": fingerprint}
    return _MAGIC + frame(Kind.HEADER, header) + frame(Kind.METADATA, metadata)


def frames(file: BinaryIO) -> Iterator[tuple[int, int, int, bytes]]:
    """The offset, kind, row and payload of each frame, up to the first that is cut or damaged."""
    size = file.seek(0, 2)
    file.seek(0)
    if not _MAGIC.startswith(file.read(len(_MAGIC))):
        raise InputError(f"{file.name} is not a journal of replay. Move it out of the way.")
    offset = len(_MAGIC)
    while offset + _PREFIX.size <= size:
        length, crc = _PREFIX.unpack(file.read(_PREFIX.size))
        end = offset + _PREFIX.size + length
        if length < _KEY.size or end > size or zlib.crc32(rest := file.read(length)) != crc:
            return
        kind, row = _KEY.unpack_from(rest)
        yield offset, kind, row, rest[_KEY.size :]
        offset = end


def payload_at(file: BinaryIO, offset: int) -> bytes:
    """The payload of a frame that `frames` has found."""
    file.seek(offset)
    length, _ = _PREFIX.unpack(file.read(_PREFIX.size))
    return file.read(length)[_KEY.size :]


def open_locked(path: Path, mode: Literal["rb", "xb"]) -> BinaryIO:
    """Opens a journal that no run is writing. The lock goes with the process, however it ends."""
    try:
        file = path.open(mode)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Choose another output, or mend that.") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"A run is still writing {path}. Wait for it to end, or stop it with Ctrl-C.") from None
    except OSError:
        pass  # a file system without locks
    return file


class JournalWriter:
    """Hands frames straight to the system, so that they outlive this process."""

    def __init__(self, path: Path) -> None:
        self._file = open_locked(path, "xb")
        self._unwritten = bytearray()

    def append(self, data: bytes) -> None:
        """Raises OSError if the disk is full. What did not fit is tried again with the next call."""
        self._unwritten += data
        while self._unwritten:
            del self._unwritten[: os.write(self._file.fileno(), self._unwritten)]

    def close(self) -> None:
        self._file.close()
