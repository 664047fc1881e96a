"""The process that stands between a study and a server that it launched.

It starts the server, copies its output to the log without the secrets in it, and ends it with all its children once
its own stdin is closed. The system closes that when the study dies, so even `kill -9` leaves no server on the GPUs.
Being a process of its own, it also never holds the interpreter while a send is due.

The study writes one `Order` to stdin as a line of JSON. The keeper exits with the server's code. If the server ends
by itself, the keeper also writes that code to a pipe at once, since its children may take much longer.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

import msgspec
import psutil

from replay.secrets import scrubbed

NOT_STARTED = 127  # as a shell says of a command that it cannot run
STOPPING = "replay: stopping the server and its children"  # what follows in the log is no cause of a failure
_LAST_WORDS_S = 0.2  # for those of a server that has died to reach the log
_PR_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h
_GRACE_S = 20  # vLLM takes some seconds to give its GPUs back
_LINE_BYTES = 1 << 20  # bounds the memory where a server writes no line breaks
_POLL_S = 0.05


class Order(msgspec.Struct):
    arguments: list[str]
    secrets: list[str]
    exit_pipe: int  # its file descriptor


def keep(order: Order, log: IO[bytes]) -> int:
    if sys.platform == "linux":  # a descendant whose parent ends becomes our child, so that none gets away
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(
            order.arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        _write(f"Cannot run {order.arguments[0]}: {getattr(error, 'strerror', error)}\n".encode(), order, log)
        return NOT_STARTED
    assert server.stdout
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    copier = threading.Thread(target=_copy, args=(server.stdout, order, log), daemon=True)
    copier.start()
    for wait in (lambda: os.read(0, 1), server.wait):
        threading.Thread(target=_signal_after, args=(wait, over), daemon=True).start()
    over.wait()
    if server.returncode is not None:
        with contextlib.suppress(OSError):  # the study may be gone
            os.write(order.exit_pipe, bytes([_shell_code(server.returncode)]))
    copier.join(_LAST_WORDS_S)
    _write(f"\n{STOPPING}\n".encode(), order, log)
    _end_descendants()
    copier.join(_GRACE_S)
    return _shell_code(server.wait())


def _shell_code(code: int) -> int:
    """As a shell tells of a signal."""
    return 128 - code if code < 0 else code


def _signal_after(wait: Callable[[], object], over: threading.Event) -> None:
    wait()
    over.set()


def _copy(output: IO[bytes], order: Order, log: IO[bytes]) -> None:
    while line := output.readline(_LINE_BYTES):
        _write(line, order, log)


def _write(line: bytes, order: Order, log: IO[bytes]) -> None:
    text = scrubbed(line.decode(errors="surrogateescape"), order.secrets)  # bytes that are no UTF-8 pass unchanged
    with contextlib.suppress(OSError):  # a full disk must not block the server on its next line
        log.write(text.encode(errors="surrogateescape"))
        log.flush()


def _end_descendants() -> None:
    """Asks, waits, and then kills what is left."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        for _ in range(round(_GRACE_S / _POLL_S)):
            if not any(map(_is_alive, processes)):
                break
            time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def main() -> None:
    order = sys.stdin.buffer.readline()
    if order.endswith(b"\n"):  # or the study has died already
        sys.exit(keep(msgspec.json.decode(order, type=Order), sys.stdout.buffer))
