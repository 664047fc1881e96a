"""Shares a long computation among the cores."""

import contextlib
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeVar

_T = TypeVar("_T")
_MOST_CORES = 8  # each is a fork, and a shared machine should keep some for others


def cores() -> int:
    """Those that `side_by_side` can use: only on Linux is it safe to fork a process that has threads."""
    return min(_MOST_CORES, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1


def side_by_side(here: Callable[[], _T], elsewhere: Sequence[Callable[[], _T]]) -> list[_T]:
    """Their results. Each of `elsewhere` runs in a fork, so it must take no lock. If one fails, raises OSError."""
    with contextlib.ExitStack() as stack:
        answers = [stack.enter_context(_forked(work)) for work in elsewhere]
        first = here()
        try:
            return [first, *map(pickle.load, answers)]
        except (EOFError, pickle.UnpicklingError):
            raise ChildProcessError("it gave no answer") from None


@contextlib.contextmanager
def _forked(work: Callable[[], object]) -> Iterator[IO[bytes]]:
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        with open(writing, "wb") as pipe, warnings.catch_warnings(action="ignore"):
            child = os.fork()
            if not child:
                try:
                    answer.close()
                    pickle.dump(work(), pipe)
                    pipe.flush()
                finally:
                    os._exit(0)
        try:
            yield answer
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
