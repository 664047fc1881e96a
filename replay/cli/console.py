"""Results go to stdout; progress, notes and errors go to stderr."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from replay.errors import ReplayError, as_flag, spell
from replay.printable import printable, with_urls


def say(message: str) -> None:
    print(printable(spell(message, as_flag)), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(with_urls(json.dumps(document, indent=2, allow_nan=False)))


class _Outlet(io.FileIO):
    """Keeps its first failure, and drops all that is written after it."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.failure else super().write(data)
        except OSError as error:
            self.failure = error
            return len(data)


@contextlib.contextmanager
def sturdy_streams() -> Iterator[None]:
    """A closed or full stdout or stderr stops no command, so its files are written and its exit code stands.

    Only if the command would succeed is a lost stdout an error, unless its reader merely had enough, as `head` has.
    """
    stdout = _replace_stream("stdout", 1)
    _replace_stream("stderr", 2)
    try:
        yield
    except SystemExit as end:
        sys.stdout.flush()
        failure = stdout and stdout.failure
        if failure and not isinstance(failure, BrokenPipeError) and not end.code:
            raise ReplayError(f"Cannot print to stdout: {failure.strerror}. Any files were written.") from None
        raise


def _replace_stream(name: str, descriptor: int) -> _Outlet | None:
    stream = getattr(sys, name)
    if stream is not getattr(sys, f"__{name}__"):  # whoever redirected it looks after it
        return None
    if stream is None:  # closed: the next file to be opened would get its number, and with it whatever is printed
        os.dup2(os.open(os.devnull, os.O_RDONLY if name == "stdout" else os.O_WRONLY), descriptor)
        os.set_inheritable(descriptor, True)
    outlet = _Outlet(descriptor, "w", closefd=False)
    text = io.TextIOWrapper(
        io.BufferedWriter(outlet), stream and stream.encoding, "backslashreplace", line_buffering=True
    )
    setattr(sys, name, text)
    return outlet
