"""A replica that dies or hangs costs only its own share, and a server that dies ends a loop."""

import asyncio
import os
import signal
import time
from collections import Counter

import pytest

import replay
from replay.run.plan.prepare import prepare_run
from replay.run.plan.shards import workers_for
from replay.run.shard import outages
from replay.run.workers import pool
from replay.settings import settings_of
from replay.trace import result
from replay.trace.read import TraceFile
from tests.mock import until
from tests.run.record import answer, compiled
from tests.support import cli, every, metadata_of


@pytest.mark.parametrize("workers", [1, 2])
def test_a_replica_that_refuses_everything_does_not_stop_the_others(serve, trace_of, run, workers):
    alive, dead = serve(), serve(lambda x: x.answer(503, b"gone"))
    run(trace_of(arrival_ns=every(0.002, 120)), [alive.url, dead.url], workers=workers)
    assert alive.ids == list(range(0, 120, 2)) and metadata_of(run.path)["stopped"] is None


def test_a_fleet_that_refuses_everything_stops_the_run(serve, trace_of, run):
    fleet = [serve(lambda x: x.answer(400, b"no")).url for _ in range(2)]
    run(trace_of(arrival_ns=every(0.03, 2000)), fleet, workers=2)
    assert metadata_of(run.path)["stopped"]["reason"] == "refused"


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("limit", ["concurrency", "max_in_flight"])
def test_a_replica_that_hangs_holds_only_its_share_of_the_slots(serve, trace_of, run, limit, workers):
    async def script(x):
        if len(healthy.requests) == 20:
            await until(lambda: len(hung.requests) >= 2)
            held.append(len(hung.requests))
        await answer(x)

    async def hang(x):
        await until(lambda: held and len(healthy.requests) == 30)
        await answer(x)

    held, healthy = [], serve(script)
    hung = serve(hang)
    rows = run(trace_of(60), [hung.url, healthy.url], workers=workers, timeout_s=30, **{limit: 4})
    assert {row["status"] for row in rows} == {"ok"} and held == [2]
    assert hung.ids == list(range(0, 60, 2))


@pytest.mark.slow
@pytest.mark.timed
@pytest.mark.parametrize("load", [{"concurrency": 4, "workers": 2}, {"max_in_flight": 4, "rate": 3000}])
def test_a_loop_passes_over_the_conversations_of_a_replica_that_hangs(serve, run, tmp_path, load):
    healthy = serve(lambda x: answer(x, 0))
    hung = serve(lambda x: answer(x, 3.2))
    rows = run(compiled(tmp_path, turns=1), [healthy.url, hung.url], loop=True, duration_s=3, **load)
    assert len(hung.requests) == 2 and len(healthy.requests) > 1000
    passed_over = sum("passed over" in (row["error"] or "") for row in rows)
    assert passed_over > len(healthy.requests) - 1200 * load.get("workers", 1)


def test_a_loop_gives_each_replica_every_conversation(serve, trace_of, run):
    fleet = serve(), serve()
    run(trace_of(arrival_ns=every(0.01, 2)), [each.url for each in fleet], loop=True, duration_s=0.5)
    assert [set(each.ids) for each in fleet] == [{0, 1}] * 2


@pytest.mark.timed
def test_the_users_of_a_dead_replica_do_not_race_through_a_loop(serve, run, tmp_path):
    alive, dead = serve(lambda x: answer(x, 0.03)), serve(lambda x: x.answer(503, b"gone"))
    run(compiled(tmp_path, turns=1), [alive.url, dead.url], concurrency=4, loop=True, duration_s=1.5)
    assert 0.5 < len(dead.requests) / len(alive.requests) < 2
    assert metadata_of(run.path)["stopped"]["reason"] == "duration"


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"concurrency": 4, "workers": 1, "warmup": 2}, {"rate": 200}])
def test_a_server_that_dies_ends_a_loop_soon_and_with_a_small_result(serve, tmp_path, monkeypatch, load):
    async def script(x):
        if len(server.requests) > 20:
            await asyncio.get_running_loop().run_in_executor(None, server.die)
        await answer(x)

    monkeypatch.setattr(outages, "_PATIENCE_NS", 3 * 10**8)
    server, path = serve(script), tmp_path / "r.parquet"
    flags = [part for name, value in load.items() for part in (f"--{name}", value)]
    said = cli(
        "run", compiled(tmp_path), "--url", server.url, "-o", path, "--loop", "--duration", 100, *flags, expect=1
    )
    assert "Every request has failed" in said.stderr and metadata_of(path)["stopped"]["reason"] == "server_lost"
    assert "rate" in load or replay.load(path).num_rows < 500


def test_a_loop_outlasts_a_short_outage_and_any_number_of_429s(serve, run, tmp_path, monkeypatch):
    monkeypatch.setattr(outages, "_PATIENCE_NS", 10**8)
    server = serve(lambda x: x.answer(429, b"busy") if 5 < len(server.requests) % 600 < 590 else answer(x))
    run(compiled(tmp_path), server, concurrency=2, loop=True, duration_s=0.6)
    assert metadata_of(run.path)["stopped"]["reason"] == "duration"


def test_ctrl_c_stops_the_writing_of_a_result_and_keeps_the_journal(serve, trace_of, tmp_path, monkeypatch):
    def slowly(*_):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(30)

    path = tmp_path / "r.parquet"
    with monkeypatch.context() as patch:
        patch.setattr(result, "write_file", slowly)
        assert "replay recover" in cli("run", trace_of(2), "--url", serve().url, "-o", path, expect=130).stderr
    cli("recover", path)
    assert Counter(replay.load(path)["status"].to_pylist()) == {"ok": 2}


@pytest.mark.slow
@pytest.mark.timed
def test_workers_that_were_stopped_with_the_driver_are_not_lost(serve, trace_of, run, tmp_path, monkeypatch):
    async def script(x):
        if x.request_id == 5:
            driver = int((tmp_path / "pid").read_text())
            with open(f"/proc/{driver}/task/{driver}/children") as file:
                children = list(map(int, file.read().split()))
            for pid in [*children, driver]:
                os.kill(pid, signal.SIGSTOP)
            await asyncio.sleep(3)
            for pid in [driver, *children]:
                os.kill(pid, signal.SIGCONT)
                await asyncio.sleep(0.1)
        await x.stream()

    def drive(*args):
        (tmp_path / "pid").write_text(str(os.getpid()))
        pool.drive(*args)

    monkeypatch.setattr(pool, "_SILENCE_S", 2.5)
    monkeypatch.setattr("replay.run.driver.drive", drive)
    rows = run(trace_of(arrival_ns=every(0.02, 20)), serve(script), workers=2)
    assert {row["status"] for row in rows} == {"ok"}


@pytest.mark.parametrize(
    ("load", "think_s", "workers"),
    [
        ({"concurrency": 16}, 0, 1),
        ({"concurrency": 240}, 0, 8),
        ({"concurrency": 240}, 10, 1),
        ({"rate": 1200}, 0, 4),
    ],
)
def test_the_default_workers_could_read_a_thousand_tokens_a_second_from_each_stream(
    serve, tmp_path, load, think_s, workers
):
    trace = compiled(tmp_path, output_tokens=100, think_time=think_s)
    settings = settings_of({"url": serve().url, "loop": True, "duration_s": 600} | load)
    assert workers_for(prepare_run(TraceFile(trace), settings, str), 64, str) == workers
