"""Output files appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from replay.errors import InputError, ReplayError, setting


def check_output(path: Path, force: bool) -> None:
    """Refuses, before any work is done, a path that could not or must not be written."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, and would be replaced by one. Choose another name.")
        if path.exists() and not force:
            raise InputError(
                f"{path} already exists. Pass {setting('force', True)} to replace it, or choose another name."
            )
        if not path.parent.exists():
            raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        probe = _temporary(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to.") from None


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which becomes `path` only if the block ends well."""
    temporary = _temporary(path)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise ReplayError(f"Cannot write {path}: {cause}. Free some space or choose another folder.") from None
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.{os.getpid()}.tmp")
