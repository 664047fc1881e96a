"""A simulated server in a child process, which never outlives its parent."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from replay.sim.settings import SimSettings


@contextmanager
def simulated_server(**settings: Any) -> Iterator[str]:
    """Yields the URL of a server on a free loopback port. The keywords are the fields of `SimSettings`."""
    # With this process's path: `-m` would let a script in the current folder take the place of a library.
    program = f"import sys; sys.path = {sys.path!r}; from {__name__} import main; main()"
    command = [sys.executable, "-c", program, msgspec.json.encode(SimSettings(**settings)).decode()]
    # In a session of its own, so that Ctrl-C reaches only the parent, which may still be using the server.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            assert child.stdout
            if not (url := child.stdout.readline().decode().strip()):
                raise OSError(f"the simulated server ended with status {child.wait()} before it listened")
            yield url
        finally:
            child.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written, but the pipe closes however the parent dies
    os._exit(0)


def main() -> None:
    """The child."""
    from replay.sim.server import serve

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    serve(msgspec.json.decode(sys.argv[1], type=SimSettings))
