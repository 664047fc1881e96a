import itertools
import sys

import pytest

import replay
from tests.mock import Server
from tests.support import write_trace


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.delenv(name, raising=False)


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
    """Replays a trace through the Python API, and gives the result's rows. `run.path` is the last result."""
    names = (tmp_path / f"result{n}.parquet" for n in itertools.count())

    def run(trace, server, **options):
        run.path = next(names)
        return replay.run_trace(trace, run.path, url=getattr(server, "url", server), **options).to_pylist()

    return run


@pytest.fixture(params=["kernel", "aiohttp"] if sys.platform == "linux" else ["aiohttp"])
def transport(request):
    return request.param
