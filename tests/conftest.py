import gc
import itertools
import os
import signal
import sys
import threading

import pytest

import replay
from tests.fork import FORKING_SUBPROCESS, forked
from tests.mock import Server
from tests.support import OUTSIDE, write_trace

# A shell starts a background job with Ctrl-C ignored, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The modules that start Python programs: the command, a worker, the reader of metrics, and the simulated server.
STARTERS = ("tests.support", "replay.run.shard.pipe", "replay.run.metrics.sampler", "replay.sim.child")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests often wait for a server."""
    return len(os.sched_getaffinity(0)) + 1 if sys.platform == "linux" else None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("timed"):
            item.add_marker(pytest.mark.flaky(reruns=1))  # any machine has a hiccup now and then


def pytest_collection_finish():
    """The collector would stop a mock server's thread for as long as it takes to go through all that is loaded."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A quick test's Python children are forks, which start ten times sooner. Other tests get new interpreters."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("servers")):
            for module in STARTERS:
                patch.setattr(f"{module}.subprocess", FORKING_SUBPROCESS)
        return (yield)


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch):
    for name in [name for name in os.environ if name.startswith(OUTSIDE)]:
        monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """Starts scripted servers."""
    servers = []

    def serve(*args, **options):
        servers.append(Server(*args, **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.close()


@pytest.fixture
def trace_of(tmp_path):
    names = (tmp_path / f"trace{n}.parquet" for n in itertools.count())
    return lambda n=None, **columns: write_trace(next(names), n, **columns)


@pytest.fixture
def run(tmp_path):
    """Replays a trace through the Python API, and gives the result's rows. `run.path` is the last result.

    Beside a mock server's thread it runs in a fork, where it need not hand the sending to a worker process.
    """
    names = (tmp_path / f"result{n}.parquet" for n in itertools.count())

    def run(trace, server, **options):
        run.path = next(names)

        def rows():
            return replay.run_trace(trace, run.path, url=getattr(server, "url", server), **options).to_pylist()

        return forked(rows) if threading.active_count() > 1 and "ray" not in options else rows()

    return run


@pytest.fixture(params=["kernel", "aiohttp"] if sys.platform == "linux" else ["aiohttp"])
def transport(request):
    return request.param
