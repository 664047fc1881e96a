import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from replay.sim.child import simulated_server
from tests.sim.client import endless_stream, exchange, post
from tests.support import COMMAND, cli, eventually


@contextmanager
def started(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_quietly_in_mid_stream(number):
    with started(*COMMAND, "sim", "--port", "0") as (process, url), endless_stream(url):
        process.send_signal(number)
        assert process.communicate(timeout=30) == ("", "")
        assert process.returncode == 0


def test_flags_name_its_models_and_set_its_context():
    with started(*COMMAND, "sim", "--port", "0", "--model", "a", "--model", "b", "--context-tokens", "4") as (_, url):
        assert url.startswith("http://127.0.0.1:")
        assert post(url, model="b", prompt="one two")["usage"]["completion_tokens"] == 2
        with exchange(url, "/health") as response:
            assert response.status == 200


def test_a_port_in_use_is_named_with_the_cure():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use. Pass another --port" in cli("sim", "--port", port, expect=2).stderr


@pytest.mark.parametrize("cost", ["-1", "nan", "inf"])
def test_a_cost_must_be_a_duration(cost):
    assert "milliseconds" in cli("sim", "--port", 0, "--step-ms", cost, expect=2).stderr


def test_a_child_ends_with_its_block():
    with simulated_server() as url:
        assert listens(url)
    assert not listens(url)


def test_a_child_does_not_outlive_a_killed_parent():
    script = (
        "import time, replay.sim.child as c\nwith c.simulated_server() as url: print(url, flush=True); time.sleep(60)"
    )
    with started(sys.executable, "-c", script) as (parent, url):
        assert listens(url)
        parent.kill()
        eventually(lambda: not listens(url))
