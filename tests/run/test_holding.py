"""The load that was asked for is the load that the server gets."""

import asyncio
import contextlib
import signal
import socket
import ssl
import time
from itertools import pairwise

import pytest
import trustme
import uvloop

import replay
from replay.net.transport import LINGER_NS
from replay.run.plan.warmup import reply_lengths
from tests.mock import DONE, HEAD, Exchange, delta, until, usage
from tests.support import cli, every, start_cli, warnings_of
from tests.witness import witness

MS = 1_000_000


@pytest.fixture
def slow_tls(serve):
    """Starts a server whose TLS handshakes, after the first, each take so many seconds."""

    def start(seconds, script=Exchange.stream):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        server = serve(script, tls=context)

        async def pump(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    writer.write(data)

        async def door(reader, writer):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(seconds if server.gets else 0)
                inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", server.port)
                await asyncio.gather(pump(reader, inner_writer), pump(inner_reader, writer))

        port = server._call(asyncio.start_server(door, "127.0.0.1", 0)).sockets[0].getsockname()[1]
        server.url = f"https://127.0.0.1:{port}"
        return server

    return start


@pytest.mark.parametrize("limit", ["concurrency", "max_in_flight"])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_freed_slot_goes_to_the_next_conversation_on_any_worker(serve, trace_of, run, transport, limit, workers):
    async def script(x):  # one worker's requests hold all slots but one, to the end
        if x.request_id in (0, 3, 6):
            await until(lambda: len(server.requests) == 24)
        await x.stream()

    server = serve(script)
    rows = run(trace_of(24), server, workers=workers, transport=transport, timeout_s=20, **{limit: 4})
    assert {row["status"] for row in rows} == {"ok"}
    assert server.most_in_flight == 4
    assert [r.request_id for r in server.requests if r.request_id > 6] == list(range(7, 24))


def test_a_slot_is_free_when_its_reply_is_complete_though_the_response_stays_open(serve, trace_of, run, transport):
    server = serve(lambda x: x.play(delta(content="a"), 0.005, delta(content="b"), 0.005, usage(2) + DONE, 60))
    rows = run(trace_of(12, output_tokens=2), server, concurrency=1, transport=transport)
    assert {row["status"] for row in rows} == {"ok"}
    assert min(b.arrived_ns - a.arrived_ns for a, b in pairwise(server.requests)) < LINGER_NS


def test_a_response_that_ends_just_after_its_reply_still_gives_its_connection_back(serve, trace_of, run, transport):
    server = serve(lambda x: x.play(0.02, delta(content="a") + DONE, 0.002))
    run(trace_of(60), server, concurrency=1, transport=transport)
    assert len({r.connection for r in server.requests}) < 20


@pytest.mark.timed
def test_slow_handshakes_do_not_empty_a_closed_loop(slow_tls, trace_of, run, transport):
    server = slow_tls(1, lambda x: x.stream(0.02))
    run(trace_of(24), server, concurrency=4, transport=transport, insecure=True)
    arrivals = [r.arrived_ns for r in server.requests]
    assert len(arrivals) == 24 and arrivals[-1] - arrivals[3] < 900 * MS


@pytest.mark.slow
@pytest.mark.timed
def test_the_start_is_bounded_and_shows_progress_and_a_slow_handshake_is_no_lag(slow_tls, trace_of, tmp_path):
    server, result = slow_tls(4), tmp_path / "r.parquet"
    said = cli("run", trace_of(5), "--url", server.url, "-o", result, "--concurrency", 5, "--insecure").stderr
    assert "Connecting before the start: 5 " in said
    summary = replay.summarize(result)
    assert summary["completed"] == 5
    assert summary["median_wait_ms"] > 500 > 2 * summary["median_lag_ms"]


def test_the_start_obeys_ctrl_c_and_leaves_nothing(slow_tls, trace_of, tmp_path):
    server, trace = slow_tls(60), trace_of(50)
    process = start_cli("run", trace, "--url", server.url, "-o", tmp_path / "r.parquet", "--insecure")
    while "Connecting" not in (line := process.stderr.readline()):
        assert line
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert list(tmp_path.iterdir()) == [trace]


@pytest.mark.slow
@pytest.mark.timed
def test_a_connection_that_was_ready_but_not_served_is_lag(slow_tls, trace_of, tmp_path):
    server, result = slow_tls(0.6), tmp_path / "r.parquet"
    trace = trace_of(session_id=[0, 0], turn=[0, 1], think_ns=[0, 0])

    async def script(x):  # the next turn must connect anew, and the client is stopped while it does
        await x.write(HEAD.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
        await x.end(delta(content="a") + DONE)

    server.script = script
    process = start_cli("run", trace, "--url", server.url, "-o", result, "--insecure")
    server.wait_for(1)
    time.sleep(0.1)
    process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    process.send_signal(signal.SIGCONT)
    process.communicate(timeout=60)
    second = replay.load(result).to_pylist()[1]
    assert second["started_ns"] - second["released_ns"] > 700 * MS


@pytest.mark.parametrize("workers", [1, 2])
def test_the_warm_up_runs_straight_into_the_measured_load(serve, trace_of, run, transport, workers):
    def measured():
        return [r for r in server.requests if "warmup" not in r.headers["x-request-id"]]

    async def script(x):  # the last warm-up ends only once measured requests are there
        await until(lambda: len(server.requests) >= 4)
        if x.headers["x-request-id"].endswith("warmup-5"):
            await until(lambda: len(measured()) >= 3)
        await x.stream(gap=0.002)

    server = serve(script)
    rows = run(trace_of(12, output_tokens=40), server, concurrency=4, warmup=6, workers=workers, transport=transport)
    assert [row["status"] for row in rows] == ["ok"] * 12 and len(measured()) == 12
    assert server.most_in_flight == 4
    assert sorted(r.body["max_tokens"] for r in server.requests[:4]) == [19, 19, 38, 38]


@pytest.mark.parametrize(("count", "lanes"), [(1, 1), (8, 8), (10, 8), (15, 8), (32, 8), (35, 8)])
def test_the_warm_up_frees_all_its_slots_at_about_the_same_time(count, lanes):
    ends = [0] * lanes
    for tokens in reply_lengths(count, lanes, longest=64):
        assert 0 < tokens <= 64
        ends[ends.index(min(ends))] += tokens
    assert max(ends) - min(ends) <= 2


def test_a_names_addresses_share_the_connections(serve, trace_of, tmp_path, transport, monkeypatch):
    def lookup(host, *args, real=socket.getaddrinfo, **options):
        hosts = ["127.0.0.1", "127.0.0.2"] if host == "two.test" else [host]
        return [found for each in hosts for found in real(each, *args, **options)]

    async def lookup_in_loop(_, *args, **options):
        return lookup(*args, **options)

    async def script(x):  # so that no connection serves two
        await until(lambda: len(first.requests) + len(second.requests) == 24)
        await x.stream()

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", lookup_in_loop)
    first, second = (serve(script, host=host) for host in ("127.0.0.1", "127.0.0.2"))
    second.die()
    second.port = first.port
    second.start()
    flags = ["--url", f"http://two.test:{first.port}", "--transport", transport]
    cli("run", trace_of(24), "-o", tmp_path / "r.parquet", *flags, env={"no_proxy": "*"})
    assert sorted(first.ids + second.ids) == list(range(24))
    assert min(len(first.ids), len(second.ids)) >= 8


@pytest.mark.slow
@pytest.mark.timed
def test_far_more_than_a_core_can_send_fails_nothing_and_is_the_clients_lag(trace_of, tmp_path, transport):
    count, result = 8000 if transport == "kernel" else 1500, tmp_path / "r.parquet"
    trace = trace_of(arrival_ns=every(1e-6, count), output_tokens=1)
    with witness(tmp_path, 0, 0) as (url, log):
        cli("run", trace, "--url", url, "-o", result, "--transport", transport, "--workers", 1)
    summary = replay.summarize(result)
    assert summary["completed"] == len(log) == count
    assert summary["mean_lag_ms"] > 0.8 * summary["mean_wait_ms"]
    assert {"client_lag", "load_not_held"} <= set(warnings_of(result))
