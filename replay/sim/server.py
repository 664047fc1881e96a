"""Listens, says where, and serves until it is told to stop."""

import asyncio
import signal
import sys
from contextlib import suppress

from aiohttp import web

from replay.sim.batcher import Batcher
from replay.sim.routes import application
from replay.sim.settings import SimSettings


def serve(settings: SimSettings, host: str = "127.0.0.1", port: int = 0) -> None:
    """Prints the URL once it listens, and returns on Ctrl-C or SIGTERM. Raises OSError if it cannot listen."""
    _allow_many_connections()
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(settings, host, port))


async def _serve(settings: SimSettings, host: str, port: int) -> None:
    batcher = Batcher(settings)
    runner = web.AppRunner(application(batcher), access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    steps = asyncio.create_task(batcher.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: steps.get_loop().call_soon_threadsafe(steps.cancel))
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        address, bound_port, *_ = runner.addresses[0]
        shown_host = f"[{address}]" if ":" in address else address
        print(f"http://{shown_host}:{bound_port}", flush=True)
        await steps
    finally:
        await runner.cleanup()


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS refuses its own unlimited hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
