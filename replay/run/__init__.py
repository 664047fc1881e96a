"""Replays a trace. `plan/` decides what will be sent, a `shard/` sends it, and `workers/` runs shards side by side.
`metrics/` asks the servers for their own account.

The names below are the face. They load on first use, since a worker needs only `shard/`, and no pyarrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replay.run.driver import run
    from replay.run.metrics.pages import measures_gpus, requests_held
    from replay.run.plan import RunSetup, prepare_run
    from replay.run.shard import Route, Stop, advice_for
    from replay.run.workers import Progress, Watcher, connected
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        lightest_first = ("shard", "metrics.pages", "plan", "workers", "driver")
        parts = (import_module(f"{__name__}.{part}") for part in lightest_first)
        return next(getattr(part, name) for part in parts if hasattr(part, name))


__all__ = [
    "Progress",
    "Route",
    "RunSetup",
    "Stop",
    "Watcher",
    "advice_for",
    "connected",
    "measures_gpus",
    "prepare_run",
    "requests_held",
    "run",
]
