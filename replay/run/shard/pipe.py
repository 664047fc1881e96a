"""The socket between a worker and whoever started it. Neither end ever blocks on the other."""

import contextlib
import select
import signal
import socket
import subprocess
import sys

_READ_BYTES = 1 << 18


class Lost(Exception):
    """The other end has gone."""


class Pipe:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.unsent = bytearray()
        self.lost = False

    def exchange(self, outgoing: bytes = b"") -> bytes:
        """Sends what it can of these and earlier bytes, and returns some of what has come."""
        self.unsent += outgoing
        with contextlib.suppress(BlockingIOError, ConnectionError):  # what a dead peer said is still to be read
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        try:
            if data := self.socket.recv(_READ_BYTES):
                return data
        except BlockingIOError:
            return b""
        except ConnectionError:
            pass
        self.lost = True
        raise Lost


def wait_for_any(pipes: list[Pipe], timeout_s: float) -> None:
    poll = select.poll()
    for pipe in pipes:
        poll.register(pipe.socket, select.POLLIN | (select.POLLOUT if pipe.unsent else 0))
    poll.poll(timeout_s * 1000)


class Child(Pipe):
    """A worker process: a fresh interpreter, which ends by itself when this socket closes."""

    clock_offset_ns = 0

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        # Not multiprocessing, which would run the caller's main script again.
        program = (
            f"import sys; sys.path = {sys.path!r}; from replay.run.shard.process import serve; serve({theirs.fileno()})"
        )
        # Ctrl-C is the driver's to handle. A child inherits the block, so it is deaf from its first instruction.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", program], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self.name = f"process {self._process.pid}"

    def close(self) -> None:
        self.socket.close()
        self._process.kill()
        self._process.wait()
