"""The file of a recording. A thread makes and writes its lines, so that a slow disk holds up no traffic."""

import contextlib
import os
import queue
import stat
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from replay.errors import InputError
from replay.record.line import VERSION_KEY, Lines, RecordedExchange

_OPENING = f'{{"{VERSION_KEY}":'.encode()
# Calls that wait for the disk held as much memory while they were in flight, so only a stalled disk reaches this.
_MOST_WAITING_BYTES = 4 << 30


class Recording:
    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self.calls = 0
        self.left_out: Counter[str] = Counter()  # by cause
        self.failure: str | None = None  # why writing has stopped
        self._path, self._notify, self._file = path, notify, _open(path)
        self._lines = Lines()
        # Each is a call, or why one is left out, or None at the end.
        self._waiting: queue.SimpleQueue[RecordedExchange | str | None] = queue.SimpleQueue()
        self._bytes_added = self._bytes_done = 0  # each is changed by one thread only
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def add(self, exchange: RecordedExchange) -> None:
        if self._bytes_added - self._bytes_done > _MOST_WAITING_BYTES:
            self._waiting.put("the disk does not keep up")
        else:
            self._bytes_added += exchange.size
            self._waiting.put(exchange)

    def pass_over(self, route: str) -> None:
        """Notes a request that is no call to any of the APIs, but may well be work for a model."""
        self._waiting.put(f"a trace has no form for a POST to {route}")

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()
        self._check_the_file()
        os.close(self._file)

    def _write_all(self) -> None:
        for exchange in iter(self._waiting.get, None):
            if isinstance(exchange, str):
                self._leave_out(exchange)
                continue
            try:
                self._write(exchange)
            except Exception as error:  # no one call, however odd, may end the recording
                self._leave_out(str(error))
            self._bytes_done += exchange.size

    def _write(self, exchange: RecordedExchange) -> None:
        line, written = self._lines.of(exchange), 0
        if line is None:
            return
        self._check_the_file()
        if self.failure:
            self.left_out[self.failure] += 1
            return
        try:
            while written < len(line):
                written += os.write(self._file, line[written:])
            if not exchange.asks_after:  # whose line only completes an earlier one
                self.calls += 1
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, os.fstat(self._file).st_size - written)
            failure = self._stop(f"{self._path} cannot be written ({error.strerror})")
            self.left_out[failure] += 1

    def _check_the_file(self) -> None:
        """A file that was deleted can still be written, and nobody could read it."""
        if not self.failure and _is_deleted(self._file):
            failure = self._stop(f"{self._path} was deleted or replaced")
            if self.calls:
                self.left_out[failure] += self.calls
            self.calls = 0

    def _stop(self, failure: str) -> str:
        self.failure = failure
        self._notify(f"Recording has stopped: {failure}. The traffic still passes.")
        return failure

    def _leave_out(self, cause: str) -> None:
        self.left_out[cause] += 1
        if self.left_out[cause] == 1:
            self._notify(f"A call passed but was not recorded: {cause}.")


def _is_deleted(file: int) -> bool:
    found = os.fstat(file)
    return stat.S_ISREG(found.st_mode) and not found.st_nlink


def _open(path: Path) -> int:
    """For appending, and for its owner alone."""
    try:
        file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        found = os.fstat(file)
        if stat.S_ISREG(found.st_mode):
            if not _OPENING.startswith(os.pread(file, len(_OPENING), 0)):
                raise InputError(
                    f"{path} exists and is not a recording, so nothing is added to it. Choose another name."
                )
            os.fchmod(file, 0o600)
            if found.st_size and os.pread(file, 1, found.st_size - 1) != b"\n":  # a kill cut its last line
                os.write(file, b"\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
    return file
