"""Listens, says where, and records until it is told to stop."""

import asyncio
import contextlib
import errno
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from replay.errors import InputError, setting
from replay.net import raise_file_limit
from replay.record.proxy import LONGEST_HEADER, Proxy
from replay.record.recording import Recording
from replay.wire.target import Target

_GRACE_S = 2.5  # aiohttp waits twice this long for calls in flight


def record(
    url: str, output: Path, host: str, port: int, ready: Callable[[str], None], notify: Callable[[str], None]
) -> Recording:
    """Gives its own URL to `ready` once it listens, and returns on Ctrl-C or SIGTERM."""
    upstream = Target.parse(url, {})
    with _listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        if upstream.port == port and upstream.host in (host, address, "localhost", "127.0.0.1", "0.0.0.0"):
            raise InputError(f"{upstream.origin} is the recorder's own address. Pass another {setting('port')}.")
        own_url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        raise_file_limit()
        sys.setswitchinterval(0.0002)  # the longest that the thread which writes can keep a token waiting
        gc.freeze()
        with contextlib.closing(Recording(output, notify)) as recording:
            uvloop.run(_serve(listener, lambda: Proxy(url, recording), lambda: ready(own_url)))
    return recording


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Pass another, or {setting('port', 0)} for a free one.") from None
        cure = f"Pass another {setting('host')} or {setting('port')}"
        raise InputError(f"Cannot listen on {host}:{port}: {error}. {cure}.") from None


async def _serve(listener: socket.socket, make_proxy: Callable[[], Proxy], ready: Callable[[], None]) -> None:
    proxy, stopping = make_proxy(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    silent = logging.Logger("record", logging.CRITICAL)  # aiohttp would log a bad request's headers, keys and all
    limits: dict[str, Any] = {"max_line_size": LONGEST_HEADER, "max_field_size": LONGEST_HEADER}
    server = web.Server(
        proxy.forward, handler_cancellation=True, auto_decompress=False, access_log=None, logger=silent, **limits
    )
    runner = web.ServerRunner(server, shutdown_timeout=_GRACE_S)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=4096).start()
        ready()
        await stopping.wait()
    finally:
        await runner.cleanup()
        await proxy.close()
