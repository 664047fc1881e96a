"""A folder that remembers what it is for and which files replay made, so that no other file is ever replaced."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from replay.errors import InputError
from replay.trace.journal import journal_path
from replay.trace.output import atomic_output, check_output

MANIFEST = "replay-study.json"
_VERSION = 2  # since 1: each run draws its own salt


class Manifest(msgspec.Struct):
    purpose: dict[str, Any] = {}
    files: dict[str, str | None] = {}  # by path from the folder: the SHA-256, or None while it is being made
    version: int = 1
    busy: dict[str, dict[str, float]] = {}  # by file and URL: the requests that a server still held when that run began
    died: dict[str, int | None] = {}  # by file: the exit code, if any, of a launched server that died in that run
    seed: str | None = None  # only in version 1, where it shows that the runs were salted


def read_manifest(folder: Path) -> Manifest:
    try:
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        return Manifest()
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{folder / MANIFEST} cannot be used ({error}). Choose another folder with -o.") from None


class Folder:
    def __init__(self, path: Path, purpose: dict[str, Any]) -> None:
        self.path = path
        self._purpose: dict[str, Any] = json.loads(json.dumps(purpose))
        self._manifest = read_manifest(path)
        if not self._manifest.files:
            self.clear()

    def differences(self) -> list[str]:
        """How the work in it differs from the work that it was opened for.

        The log of a server that did not start is no work, so its command can be mended.
        """
        old, new = self._manifest.purpose, self._purpose
        has_work = any(path.suffix != ".log" for path in self.contents())
        names = [name for name in new | old if old.get(name) != new.get(name)] if has_work else []
        return [f"{name} {json.dumps(old.get(name))}, not {json.dumps(new.get(name))}" for name in names]

    @property
    def predates_salts(self) -> bool:
        return self._manifest.version == 1 and not self._manifest.seed

    def busy_at(self, path: Path) -> dict[str, float]:
        return self._manifest.busy.get(self._name(path), {})

    def note_busy(self, path: Path, held: dict[str, float]) -> None:
        if held:
            self._manifest.busy[self._name(path)] = held
            self._save()

    def deaths_in(self, path: Path) -> list[int | None]:
        """The exit code of the server that died in that run, if one did."""
        return [code for name, code in self._manifest.died.items() if name == self._name(path)]

    def note_death(self, path: Path, exit_code: int | None) -> None:
        self._manifest.died[self._name(path)] = exit_code
        self._save()

    def contents(self) -> list[Path]:
        """The files in it that were made here, and have not been changed since."""
        paths = (self.path / name for name in self._manifest.files)
        return [path for path in paths if path.resolve().is_relative_to(self.path.resolve()) and self.made(path)]

    def made(self, path: Path) -> bool:
        digest = self._manifest.files.get(self._name(path), "")
        return digest is None or (path.is_file() and digest == _digest(path))

    def check(self, path: Path) -> None:
        if (os.path.lexists(path) or journal_path(path).exists()) and not self.made(path):
            raise InputError(
                f"{path} (or its journal) is in the way: this command did not make it, or it has changed since. "
                "Move it, or choose another folder with -o."
            )

    def clear(self) -> None:
        for path in self.contents():
            self._remove(path)
        self._manifest.version, self._manifest.seed = _VERSION, None

    @contextlib.contextmanager
    def making(self, path: Path, force: bool = False) -> Iterator[None]:
        """Records the file before it is written, so that what a crash leaves is known too."""
        if not force:
            self.check(path)
            self._remove(path)
        self._manifest.purpose = self._purpose
        self._record(path, None)
        try:
            yield
        finally:
            if path.is_file():
                self._record(path, _digest(path))
            elif not journal_path(path).exists():
                self._remove(path)

    def _remove(self, path: Path) -> None:
        for each in (path, journal_path(path)):
            each.unlink(missing_ok=True)
        self._manifest.files.pop(self._name(path), None)
        self._manifest.busy.pop(self._name(path), None)
        self._manifest.died.pop(self._name(path), None)
        self._save()

    def _record(self, path: Path, digest: str | None) -> None:
        self._manifest.files[self._name(path)] = digest
        self._save()

    def _save(self) -> None:
        with atomic_output(self.path / MANIFEST) as temporary:
            temporary.write_bytes(msgspec.json.format(msgspec.json.encode(self._manifest)))

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self.path)


@contextlib.contextmanager
def open_folder(path: Path, purpose: dict[str, Any]) -> Iterator[Folder]:
    """Creates it if need be, and keeps other commands out. `purpose` is stored, so it must hold no secret."""
    make_folder(path)
    check_output(path / MANIFEST, force=True)
    lock = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another replay is at work in {path}. Wait for it, or choose another folder.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield Folder(path, purpose)
    finally:
        os.close(lock)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Choose another with -o.") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
