"""Workers on a Ray cluster. Each actor hosts one worker process and relays its bytes.

The shard runs beside the actor, not in it, so that Ray's threads never hold the interpreter while a send is due.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from replay.errors import InputError, ReplayError, setting
from replay.run.shard.pipe import Child, Lost
from replay.run.workers.pool import WorkerPool
from replay.version import __version__

_PINGS = 20  # to compare clocks: only the quickest counts, so a few must meet no other traffic
_PLACE_S = 120  # for the actors to start: a cold node must first load Python and this package
_LEAD_NS = 25_000_000  # for a message to reach a worker through Ray. Less makes sends late, and more ties up free slots
_TOKEN = secrets.token_hex()  # one a process, since Ray keeps the first that it reads


class _Host:
    """One call listens while another tells, so that neither way waits for the other."""

    def __init__(self) -> None:
        with contextlib.suppress(PermissionError):  # Ray lowers its workers' priority, and a child would inherit that
            os.setpriority(os.PRIO_PROCESS, 0, min(0, os.getpriority(os.PRIO_PROCESS, 0)))
        self._child, self._niceness = Child(), os.getpriority(os.PRIO_PROCESS, 0)
        self._child.socket.setblocking(True)

    def identity(self) -> tuple[str, str, int]:
        import ray

        return __version__, ray.util.get_node_ip_address(), self._niceness

    def clock_ns(self) -> int:
        return time.monotonic_ns()

    def tell(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `listen` finds that out
            self._child.socket.sendall(data)

    def listen(self) -> bytes:
        """What the worker says next, or nothing once it has died."""
        with contextlib.suppress(ConnectionError):
            return self._child.socket.recv(1 << 20)
        return b""


class _RemoteWorker:
    def __init__(self, ray: Any, actor: Any, address: str) -> None:
        self.name = f"on {address}"
        self._ray, self._actor = ray, actor
        self._losses = (ray.exceptions.RayError, OSError)  # the second, when Ray dies on the driver's own node
        self._unsent = bytearray()
        self.clock_offset_ns, self._uncertainty_ns = self._compare_clocks()
        self._listening: Future[bytes] = actor.listen.remote().future()
        self._telling: Future[None] | None = None  # one at a time, which keeps the bytes in order

    def awaited(self) -> list[Future[Any]]:
        return [self._listening, self._telling] if self._unsent and self._telling else [self._listening]

    def exchange(self, outgoing: bytes) -> bytes:
        self._unsent += outgoing
        try:
            if self._unsent and (self._telling is None or self._telling.done()):
                self._telling = self._actor.tell.remote(bytes(self._unsent)).future()
                self._unsent.clear()
            if not self._listening.done():
                return b""
            if not (received := self._listening.result()):
                raise Lost
            self._listening = self._actor.listen.remote().future()
        except self._losses:
            raise Lost("its actor or node died") from None
        return received

    def clock_uncertainty_ns(self) -> int:
        """How far its times may be from the driver's, with any drift since the start."""
        try:
            offset_ns, uncertainty_ns = self._compare_clocks()
        except self._losses:
            return self._uncertainty_ns
        return max(self._uncertainty_ns, abs(offset_ns - self.clock_offset_ns) + uncertainty_ns)

    def _compare_clocks(self) -> tuple[int, int]:
        """Its clock was read somewhere within a round trip, so the quickest trip bounds the offset best."""
        trips = []
        for _ in range(_PINGS):
            before_ns = time.monotonic_ns()
            theirs_ns = self._ray.get(self._actor.clock_ns.remote(), timeout=1)
            half_ns = (time.monotonic_ns() - before_ns) // 2
            trips.append((half_ns, theirs_ns - before_ns - half_ns))
        half_ns, offset_ns = min(trips)
        return offset_ns, half_ns


@contextlib.contextmanager
def connected(address: str) -> Iterator[int]:
    """Joins Ray, or starts it here for `local`, unless this process has already. Yields the cluster's CPUs."""
    with contextlib.ExitStack() as stack:
        if address == "local":
            stack.enter_context(_kept_to_this_machine())
        try:
            import ray
        except ImportError:
            raise InputError(f"{setting('ray')} needs Ray. Install it: pip install '.[ray]'") from None
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # Ray sets a handler of its own
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            stack.callback(ray.shutdown)
            _join(ray, address)
        yield int(ray.cluster_resources().get("CPU", 0))


def private_environment(home: Path) -> dict[str, str]:
    """Variables under which a new Ray reports no usage, listens on loopback only, and asks no one anything.

    Even with reporting off, Ray asks the clouds' metadata services where it is, unless its home has a cluster file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would move with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or a head node reports that reporting is off
        "RAY_worker_niceness": "0",
        "RAY_AUTH_TOKEN": _TOKEN,  # or it announces one of its own
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what selects loopback
    }


@contextlib.contextmanager
def _kept_to_this_machine() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="replay-") as home:
        variables = private_environment(Path(home))
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)


def _join(ray: Any, address: str) -> None:
    options = {"include_dashboard": False, "object_store_memory": 256 << 20} if address == "local" else {}
    try:
        if address not in ("local", "auto"):  # Ray itself would try for many minutes
            host, _, port = address.rpartition("://")[2].rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise ReplayError(
            f"Cannot join Ray at {address}: {error}. Give the head node's HOST:PORT, `auto` or `local`."
        ) from None


@contextlib.contextmanager
def ray_pool(count: int, cores: int, notify: Callable[[str], None]) -> Iterator[WorkerPool]:
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise ReplayError("The Ray cluster has no node with a CPU. Start one with `ray start --address`.")
    # Every node's first CPU, then every node's second, and so on; and round again if there are more workers.
    places = sorted((cpu, i) for i, node in enumerate(nodes) for cpu in range(max(1, int(node["Resources"]["CPU"]))))
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    host = ray.remote(num_cpus=0, max_concurrency=3, max_restarts=0, max_task_retries=0)(_Host)
    actors = []
    try:
        try:
            for shard in range(count):
                node = nodes[places[shard % len(places)][1]]
                actors.append(host.options(scheduling_strategy=pinned(node["NodeID"], soft=False)).remote())
            identities = ray.get([actor.identity.remote() for actor in actors], timeout=_PLACE_S)
            workers = [_RemoteWorker(ray, actor, at) for actor, (_, at, _) in zip(actors, identities, strict=True)]
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ReplayError(f"Ray could not start the workers: {cause}. Install replay on every node.") from None
        for version, address, niceness in identities:
            if version != __version__:
                raise ReplayError(f"{address} has replay {version}, not {__version__}. Install the same everywhere.")
            if niceness > max(0, os.getpriority(os.PRIO_PROCESS, 0)):
                notify(
                    f"Ray runs its workers on {address} at nice {niceness}, so any other work there makes them late. "
                    "Set RAY_worker_niceness=0 for `ray start` and for this command."
                )

        def wait(wait_s: float) -> None:
            futures.wait([each for worker in workers for each in worker.awaited()], wait_s, futures.FIRST_COMPLETED)

        yield WorkerPool(workers, wait, cores, _LEAD_NS, lambda: max(each.clock_uncertainty_ns() for each in workers))
    finally:
        for actor in actors:
            ray.kill(actor)
