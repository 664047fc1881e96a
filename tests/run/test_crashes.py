"""However a run ends, the rows that finished survive."""

import asyncio
import os
import pty
import resource
import signal
import subprocess
from pathlib import Path

import pytest

import replay
from tests.run.record import journaled
from tests.support import COMMAND, cli, environment, eventually, every, metadata_of, start_cli, warnings_of, write_trace


@pytest.fixture
def running(serve, trace_of, tmp_path):
    """Starts a run of 1,000 requests, of which only the first 20 are answered. Returns when 30 are journaled."""
    processes = []

    def running(*flags):
        server = serve(lambda x: x.stream(0 if x.request_id < 20 else 600))
        running.trace, running.result = trace_of(arrival_ns=every(0.01, 30) + [10**12] * 970), tmp_path / "r.parquet"
        arguments = ["run", running.trace, "--url", server.url, "-o", running.result, *flags]
        processes.append(start_cli(*arguments, start_new_session=True))
        server.wait_for(30)
        eventually(lambda: journaled(running.result) == CUT_SHORT[:30])
        return processes[-1], server

    yield running
    for process in processes:
        process.kill()
        process.communicate()


def statuses(result):
    return replay.load(result)["status"].to_pylist()


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


CUT_SHORT = ["ok"] * 20 + ["interrupted"] * 10 + ["unsent"] * 970


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("flags", [["--transport", "kernel"], ["--transport", "aiohttp"], ["--workers", 2]])
def test_a_signal_ends_the_run_with_a_whole_result_marked_partial(running, tmp_path, number, flags):
    process, server = running(*flags)
    os.killpg(process.pid, number)
    _, said = process.communicate(timeout=30)
    assert process.returncode == 130 and "Traceback" not in said
    assert statuses(running.result) == CUT_SHORT
    assert server.ids == list(range(30))
    assert "partial" in warnings_of(running.result)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.parquet", running.trace.name]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_after_a_kill_everything_points_to_recover_which_gives_every_row(running, workers):
    process, server = running("--workers", workers)
    assert "still writing" in cli("recover", running.result, expect=2).stderr
    started = children(process)
    process.kill()
    process.communicate(timeout=30)  # its workers hold these pipes too
    hint = f"replay recover {running.result}"
    assert hint in cli("report", running.result, expect=2).stderr
    assert hint in cli("run", running.trace, "--url", server.url, "-o", running.result, expect=2).stderr
    assert len(started) == (workers if workers > 1 else 0) and not any(map(alive, started))
    cli("recover", running.result)
    assert statuses(running.result) == CUT_SHORT
    assert "partial" in warnings_of(running.result)
    assert "needs no recovery" in cli("recover", running.result, expect=2).stderr


def test_recover_refuses_a_changed_trace_and_force_loses_no_journal(running, serve, tmp_path):
    process, _ = running()
    process.kill()
    process.communicate()
    moved = running.trace.rename(tmp_path / "moved.parquet")
    assert "--trace" in cli("recover", running.result, expect=2).stderr
    write_trace(running.trace, 3)
    assert "has changed" in cli("recover", running.result, expect=2).stderr
    said = cli("run", running.trace, "--url", serve().url, "-o", running.result, "--force").stderr
    assert f"replay recover {tmp_path / 'r.earlier1.parquet'}" in said
    cli("recover", tmp_path / "r.earlier1.parquet", "--trace", moved)
    assert statuses(tmp_path / "r.earlier1.parquet") == CUT_SHORT


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_dead_worker_ends_the_run_with_its_rows_accounted_for(running, number):
    process, server = running("--workers", 2)
    os.kill(children(process)[0], number)
    _, said = process.communicate(timeout=30)
    assert process.returncode == (1 if number == signal.SIGKILL else 130) and "Traceback" not in said
    assert statuses(running.result) == CUT_SHORT
    assert server.ids == list(range(30))
    assert "partial" in warnings_of(running.result)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_the_journal(serve, trace_of, tmp_path):
    server, result = serve(), tmp_path / "r.parquet"
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))}
    done = cli("run", trace_of(arrival_ns=every(0.02, 3000)), "--url", server.url, "-o", result, expect=1, **small)
    assert f"replay recover {result}" in done.stderr
    assert len(server.requests) < 300
    assert f"replay recover {result}" in cli("recover", result, expect=1, **small).stderr
    assert sorted(path.name for path in tmp_path.glob("*r.parquet*")) == ["r.parquet.journal"]
    cli("recover", result)
    assert len(server.requests) - 20 < statuses(result).count("ok") <= len(server.requests)
    assert metadata_of(result)["stopped"]["reason"] == "recovered"


@pytest.mark.slow
@pytest.mark.timed
def test_a_terminal_shows_a_live_view_that_ends_erased(serve, trace_of, tmp_path):
    server = serve(lambda x: x.stream(0.05, 0.01) if x.request_id else x.answer(500, b"\x1b]0;title\x07"))
    arguments = ["run", trace_of(arrival_ns=every(0.02, 60)), "--url", server.url, "-o", tmp_path / "r.parquet"]
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=theirs, stdout=subprocess.DEVNULL, env=environment(TERM="xterm")
    ):
        os.close(theirs)
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    for part in (b"/60 done", b"in flight", b"tokens/s", b"1 errors", b"TTFT", b"TPOT", b"lag", b"\x1b[JWrote"):
        assert part in shown
    assert b"\x1b]" not in shown


def test_a_second_run_to_the_same_output_is_refused_from_the_first_ones_first_check(serve, trace_of, tmp_path):
    async def listing(x):
        while not other.gets and not refused:
            await asyncio.sleep(0.01)
        await x.answer(200, {"data": [{"id": "m"}]})

    other, refused, result, trace = serve(), [], tmp_path / "r.parquet", trace_of(3)
    server = serve(on_get=listing)
    first = start_cli("run", trace, "--url", server.url, "-o", result)
    eventually(lambda: server.gets)
    refused.append(cli("run", trace, "--url", other.url, "-o", result, "--force", expect=2).stderr)
    assert "still writing" in refused[0] and not other.gets
    assert first.wait(60) == 0 and server.ids == [0, 1, 2]


@pytest.mark.parametrize("harm", ["delete the journal", "rename the folder", "delete the folder"])
def test_a_run_outlives_its_journal_and_its_folder(serve, trace_of, tmp_path, harm):
    folder = tmp_path / "out"
    folder.mkdir()

    async def script(x):
        if x.request_id == 2 and harm == "rename the folder":
            folder.rename(tmp_path / "renamed")
        elif x.request_id == 2:
            (folder / "r.journal").unlink()
            if harm == "delete the folder":
                folder.rmdir()
        await x.stream()

    said = cli("run", trace_of(5), "--url", serve(script).url, "-o", folder / "r", "--concurrency", 1).stderr
    [result] = tmp_path.glob("*/*")
    assert result == (tmp_path / "renamed" if harm == "rename the folder" else folder) / "r"
    assert f"Wrote {result}" in said and statuses(result) == ["ok"] * 5
