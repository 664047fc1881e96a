"""Runs on a real Ray cluster of two nodes on this machine. The second node's clock is 7 s ahead, where it can be."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import replay
from replay.run.workers.cluster import private_environment
from tests.run.record import journaled
from tests.support import cli, environment, eventually, every, metadata_of, need_ray, start_cli, warnings_of

need_ray()
pytestmark = [pytest.mark.slow, pytest.mark.timed]

MS = 1_000_000
RAY = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
RAY += [f"--object-store-memory={100 << 20}"]
SKEW = ["unshare", "--time", "--fork", "--monotonic", "7"]
JOINABLE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_MODE": "token"}


def can_skew():
    with contextlib.suppress(OSError):
        return subprocess.run([*SKEW, "true"], capture_output=True).returncode == 0
    return False


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return [each for child in found for each in (child, *descendants(child))]


def kill(node):
    for pid in [node.pid, *descendants(node.pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    node.wait()


def our_processes(nodes):
    lines = []
    for pid in (pid for node in nodes for pid in descendants(node.pid)):
        with contextlib.suppress(OSError):
            lines.append(Path(f"/proc/{pid}/cmdline").read_text())
    return [line for line in lines if "ray::_Host" in line or "replay.run.shard.process" in line]


@pytest.fixture(scope="module")
def cluster():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address = f"127.0.0.2:{port}"  # Ray takes 127.0.0.1 to mean the outer address
    with tempfile.TemporaryDirectory(prefix="ray") as folder, contextlib.ExitStack() as stack:
        env, nodes = private_environment(Path(folder)) | JOINABLE | {"RAY_TMPDIR": folder}, []
        head = [*RAY, "--head", "--node-ip-address=127.0.0.2", f"--port={port}", "--include-dashboard=false"]
        for command in (
            head,
            [*(SKEW if can_skew() else []), *RAY, f"--address={address}", "--node-ip-address=127.0.0.3"],
        ):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            nodes.append(subprocess.Popen(command, env=environment(**env, PYTHONUNBUFFERED="1"), **options))
            stack.callback(kill, nodes[-1])
            said = ""
            while "Ray runtime started" not in said:
                said += (line := nodes[-1].stdout.readline())
                assert line, said
        yield address, env, nodes


def test_two_nodes_send_what_two_local_workers_do_on_one_timeline(cluster, serve, trace_of, run, tmp_path):
    address, env, nodes = cluster
    trace, local, remote, result = trace_of(arrival_ns=every(0.02, 100)), serve(), serve(), tmp_path / "r.parquet"
    run(trace, local, workers=2, salt="s")
    flags = "--ray", address, "--workers", 2, "--salt", "s"
    process = start_cli("run", trace, "--url", remote.url, "-o", result, *flags, env=env)
    remote.wait_for(2)
    assert [len(our_processes([node])) for node in nodes] == [2, 2]  # an actor and its worker
    assert process.wait(120) == 0, process.stderr.read()
    assert sorted(r.raw for r in remote.requests) == sorted(r.raw for r in local.requests)
    rows, uncertainty_ns = replay.load(result).to_pylist(), metadata_of(result)["client"]["clock_uncertainty_ns"]
    origins = [
        min(r.arrived_ns - rows[r.request_id]["sent_ns"] for r in remote.requests if r.request_id % 2 == worker)
        for worker in (0, 1)
    ]
    assert 0 < uncertainty_ns < 100 * MS
    assert abs(origins[0] - origins[1]) < 2 * uncertainty_ns + 5 * MS
    if not can_skew():
        pytest.skip("passed, but with equal clocks: this user cannot make a time namespace")


def start_stuck_run(cluster, serve, trace_of, result):
    address, env, _ = cluster
    server = serve(lambda x: x.stream(0 if x.request_id < 10 else 600))
    trace = trace_of(arrival_ns=every(0.01, 20) + [10**12] * 20)
    process = start_cli("run", trace, "--url", server.url, "-o", result, "--ray", address, "--workers", 2, env=env)
    server.wait_for(20)
    eventually(lambda: journaled(result) == CUT_SHORT[:20])
    return process, server


CUT_SHORT = ["ok"] * 10 + ["interrupted"] * 10 + ["unsent"] * 20


def test_ctrl_c_leaves_no_actor_behind(cluster, serve, trace_of, tmp_path):
    process, _ = start_stuck_run(cluster, serve, trace_of, tmp_path / "r.parquet")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert replay.load(tmp_path / "r.parquet")["status"].to_pylist() == CUT_SHORT
    eventually(lambda: not our_processes(cluster[2]))


def test_a_lost_node_is_not_retried_and_its_rows_are_accounted_for(cluster, serve, trace_of, tmp_path):
    process, server = start_stuck_run(cluster, serve, trace_of, tmp_path / "r.parquet")
    kill(cluster[2][1])
    assert process.wait(120) == 1
    assert replay.load(tmp_path / "r.parquet")["status"].to_pylist() == CUT_SHORT
    assert server.ids == list(range(20))
    assert "was lost" in warnings_of(tmp_path / "r.parquet")["partial"]


def test_ray_local_starts_its_own(serve, trace_of, tmp_path):
    server = serve()
    flags = ["--ray", "local", "--workers", 2, "--concurrency", 3, "--json"]
    done = cli("run", trace_of(10), "--url", server.url, "-o", tmp_path / "r.parquet", *flags, timeout=180)
    assert server.ids == list(range(10))
    assert done.stdout.startswith("{")
    assert "ray" not in done.stderr.replace(str(tmp_path), "").lower()


def test_one_program_can_start_ray_twice(serve, trace_of, tmp_path):
    server, trace = serve(), trace_of(10)
    run = f"replay.run_trace({str(trace)!r}, 'r.parquet', url={server.url!r}, ray='local', force=True)"
    subprocess.run([sys.executable, "-c", f"import replay; {run}; {run}"], cwd=tmp_path, check=True, timeout=180)
    assert len(server.requests) == 20


def test_a_study_runs_on_ray_too(serve, trace_of, tmp_path):
    a, b = serve(), serve()
    flags = ["--ray", "local", "--workers", 2, "--runs", 1]
    cli("ab", trace_of(10), "--url", a.url, "--url", b.url, "-o", tmp_path / "ab", *flags, timeout=180)
    assert a.ids == b.ids == list(range(10))
    assert metadata_of(tmp_path / "ab/b/run-01.parquet")["client"]["clock_uncertainty_ns"] > 0
