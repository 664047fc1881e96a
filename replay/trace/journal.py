"""The journal: what a run has learnt so far, in a form that survives a crash at any byte.

It is a line of magic, then frames: the payload's size, a CRC-32, a kind, a row's position, and MessagePack.
Workers import this, so it leaves pyarrow unloaded.
"""

import contextlib
import enum
import fcntl
import itertools
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final
from zlib import crc32

import msgspec

from replay.errors import InputError, setting
from replay.trace.outcome import Record
from replay.trace.output import Sources, mode_within

# Version 2 added fields to a record, and rows past the trace's last for the passes of a loop. In 3 those are copies.
JOURNAL_VERSION: Final = 3
MAGIC: Final = b"replay journal\n"
_PREFIX: Final = struct.Struct("<II")  # size and CRC-32 of the rest
_KEY: Final = struct.Struct("<Bq")  # kind and row
_HEAD: Final = struct.Struct("<IIBq")
_encode = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(Record).decode


class Kind(enum.IntEnum):
    HEADER = 0  # the version, and the trace's path and fingerprint
    METADATA = 1  # keys of the result's metadata; later frames replace earlier keys
    RECORD = 2  # a `Record`; a later one replaces an earlier one of its row
    PHASES = 3  # for each `Phase` but the measured one, its rows as 64-bit numbers


def journal_path(result: Path) -> Path:
    return result.parent / f"{result.name}.journal"


def frame(kind: Kind, value: Record | dict[str, Any], row: int = -1) -> bytes:
    rest = _KEY.pack(kind, row) + _encode(value)
    return _PREFIX.pack(len(rest), crc32(rest)) + rest


def frames(data: bytes | mmap.mmap, offset: int = 0) -> Iterator[tuple[int, int, int, int]]:
    """The kind, the row, and the payload's start and end, of each frame up to the first that is cut or damaged."""
    size = len(data)
    while (start := offset + _HEAD.size) <= size:
        length, crc, kind, row = _HEAD.unpack_from(data, offset)
        end = offset + _PREFIX.size + length
        if not start <= end <= size or crc32(data[offset + _PREFIX.size : end]) != crc:
            return
        yield kind, row, start, end
        offset = end


class Journal:
    """Holds the file and its lock from a run's first check to its result. The lock goes with the process."""

    def __init__(self, result: Path, sources: Sources = ()) -> None:
        self._result, self._unwritten, self._mode = result, bytearray(), mode_within([*sources, result])
        self._lock()
        self._folder = os.open(result.parent, getattr(os, "O_PATH", os.O_RDONLY))

    @property
    def result(self) -> Path:
        """Where the result belongs. If its folder has been renamed, that is in the new one."""
        with contextlib.suppress(OSError):
            now = Path(os.readlink(f"/proc/self/fd/{self._folder}"))
            if now.is_dir() and now != self._result.parent.resolve():
                return now / self._result.name
        return self._result

    def make_room(self, force: bool, notify: Callable[[str], None]) -> None:
        """Sets aside what an earlier run left in the file."""
        result, path = self._result, journal_path(self._result)
        if not os.fstat(self._fd).st_size:
            return
        if not force:
            raise InputError(
                f"An earlier run to {result} died and left {path}. `replay recover {result}` finishes its "
                f"result; {setting('force', True)} sets that journal aside and runs again."
            )
        for number in itertools.count(1):
            aside = result.with_name(f"{result.stem}.earlier{number}{result.suffix}")
            if not (aside.exists() or journal_path(aside).exists()):
                break
        path.rename(journal_path(aside))
        notify(f"An earlier run's journal is set aside: `replay recover {aside}` finishes its result.")
        os.close(self._fd)
        self._lock()

    def begin(self, trace: Path, fingerprint: str, metadata: dict[str, Any]) -> None:
        header = {"version": JOURNAL_VERSION, "trace": str(trace.resolve()), "fingerprint": fingerprint}
        self.append(MAGIC + frame(Kind.HEADER, header) + frame(Kind.METADATA, metadata))

    def append(self, data: bytes) -> None:
        """Straight to the system, to outlive this process. At OSError, what did not fit waits for the next call."""
        self._unwritten += data
        while self._unwritten:
            del self._unwritten[: os.write(self._fd, self._unwritten)]

    def contents(self) -> bytes | mmap.mmap:
        """Through the open file, which is still there if its name has been deleted."""
        return mmap.mmap(self._fd, 0, prot=mmap.PROT_READ) if os.fstat(self._fd).st_size else b""

    def discard(self) -> None:
        os.ftruncate(self._fd, 0)

    def close(self) -> None:
        """One that holds nothing is removed."""
        if not os.fstat(self._fd).st_size and self._is_at(path := journal_path(self.result)):
            path.unlink()
        os.close(self._fd)
        os.close(self._folder)

    def _lock(self) -> None:
        path = journal_path(self._result)
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, self._mode)
        except OSError as error:
            raise InputError(f"Cannot open {path}: {error.strerror}. Choose another output, or mend that.") from None
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not self._is_at(path)  # its owner has only just finished with it
        except OSError as error:
            taken = isinstance(error, BlockingIOError)  # any other is a file system without locks
        if taken:
            os.close(self._fd)
            raise InputError(f"A run is still writing {path}. Wait for it to end, or stop it with Ctrl-C.")

    def _is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self._fd), path.stat())
