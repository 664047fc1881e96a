"""What the server is sent, and when."""

import json
import statistics

import pytest

import replay
from tests.mock import DONE, delta, until, usage
from tests.support import cli, every, metadata_of, warnings_of

MS = 1_000_000


def synth(path, n, lengths, *more):
    cli(
        "synth",
        "-o",
        path,
        "--tokenizer",
        "words",
        "-n",
        n,
        "--input-tokens",
        lengths,
        "--output-tokens",
        lengths,
        *more,
    )
    return path


def bodies(server):
    return {r.request_id: r.raw for r in server.requests}


def test_twenty_requests_at_concurrency_twenty_are_twenty_with_lengths_as_drawn(serve, run, tmp_path):
    server = serve(lambda x: x.stream(tokens=1))
    run(synth(tmp_path / "t.parquet", 20, "normal:2048,1024"), server, concurrency=20)
    assert server.ids == list(range(20))
    prompts = [len(r.body["messages"][0]["content"].split()) for r in server.requests]
    for lengths in (prompts, [r.body["max_tokens"] for r in server.requests]):
        assert len(set(lengths)) >= 19
        assert 1400 < statistics.mean(lengths) < 2800
        assert 500 < statistics.stdev(lengths) < 1500


def test_a_slow_request_does_not_hold_up_the_other_slots(serve, trace_of, run, transport):
    async def script(x):  # the first is answered only once all others have come
        await until(lambda: len(server.requests) >= (4 if x.request_id else 13))
        await x.stream()

    server = serve(script)
    rows = run(trace_of(13), server, concurrency=4, transport=transport, timeout_s=20)
    assert {row["status"] for row in rows} == {"ok"}
    assert server.most_in_flight == 4


def test_an_open_loop_keeps_its_rate_however_slow_the_server(serve, trace_of, run, transport):
    async def script(x):
        await until(lambda: len(server.requests) == 40)
        await x.stream()

    server = serve(script)
    rows = run(trace_of(arrival_ns=every(0.005, 40)), server, transport=transport, timeout_s=20)
    assert server.most_in_flight == 40
    assert [row["released_ns"] for row in rows] == every(0.005, 40)
    assert all(row["status"] == "ok" and row["sent_ns"] >= row["released_ns"] for row in rows)


def test_token_totals_are_the_traces_on_every_run(serve, run, tmp_path):
    async def stops_early_unless_forced(x):
        forced = x.body.get("ignore_eos") is True and x.body.get("min_tokens") == x.body["max_tokens"]
        await x.stream(tokens=None if forced else 2)

    trace, server = synth(tmp_path / "t.parquet", 30, "uniform:5,40"), serve(stops_early_unless_forced)
    total = sum(replay.load(trace)["output_tokens"].to_pylist())
    for _ in range(2):
        run(trace, server, concurrency=4)
        assert replay.summarize(run.path)["total_output_tokens"] == total
        assert "length_mismatch" not in warnings_of(run.path)
    run(trace, server, concurrency=4, force_length=False)
    assert replay.summarize(run.path)["total_output_tokens"] == 60
    assert "30 of 30" in warnings_of(run.path)["length_mismatch"]


@pytest.mark.timed
def test_replies_cut_short_or_buffered_are_named_and_inflate_no_throughput(serve, trace_of, run, transport):
    trace = trace_of(8, output_tokens=100)
    for script, code, tokens in (
        (lambda x: x.stream(0.3, tokens=2), "length_mismatch", 16),
        (lambda x: x.play(0.3, delta(content="a") * 100 + usage(100) + DONE), "burst_delivery", 800),
    ):
        server = serve(script)
        run(trace, server, concurrency=4, transport=transport)
        summary = replay.summarize(run.path)
        real_s = (max(r.ended_ns for r in server.requests) - server.requests[0].arrived_ns) / 1e9
        assert (summary["completed"], summary["total_output_tokens"]) == (8, tokens)
        assert summary["output_throughput"] == pytest.approx(tokens / real_s, rel=0.25)
        assert code in warnings_of(run.path)


def test_bodies_are_the_same_bytes_at_every_level_rate_and_number_of_workers(serve, run, tmp_path):
    trace, seen = synth(tmp_path / "t.parquet", 10, "uniform:3,30", "--rate", 200), []
    for load in ({}, {"concurrency": 1}, {"concurrency": 3}, {"rate": 50}, {"workers": 4}, {"max_in_flight": 2}):
        server = serve()
        run(trace, server, fresh_cache=False, **load)
        assert server.ids == list(range(10))
        seen.append(bodies(server))
    assert all(each == seen[0] for each in seen)


@pytest.mark.slow
@pytest.mark.timed
def test_lateness_does_not_grow_over_a_run(serve, trace_of, run, transport):
    server = serve()
    run(trace_of(arrival_ns=every(0.002, 2000), output_tokens=1), server, transport=transport)
    offsets = [r.arrived_ns - r.request_id * 2 * MS for r in server.requests]
    assert len(offsets) == 2000
    assert min(offsets[-500:]) - min(offsets[:500]) < 20 * MS


@pytest.mark.slow
@pytest.mark.timed
def test_waiting_for_a_slot_is_in_the_wait_and_not_in_the_latency(serve, trace_of, run, transport):
    server = serve(lambda x: x.stream(0.5))
    run(trace_of(arrival_ns=every(0.1, 8), output_tokens=1), server, max_in_flight=1, transport=transport)
    summary = replay.summarize(run.path)
    assert server.most_in_flight == 1
    assert summary["median_e2el_ms"] == pytest.approx(525, abs=25)
    assert summary["mean_wait_ms"] == pytest.approx(1500, abs=100)
    assert summary["median_lag_ms"] < 50


@pytest.mark.parametrize(
    ("arrivals", "load", "due_ms"),
    [
        ([0, 100, 400], {"speed": 2}, [0, 50, 200]),
        ([0, 100, 400], {"rate": 20}, [0, 25, 100]),
        ([0, 0, 0], {"rate": 20}, [0, 50, 100]),
        ([0, 100, 400], {"rate": float("inf")}, [0, 0, 0]),
        ([200, 0, 100], {}, [200, 0, 100]),
    ],
)
def test_arrivals_are_rescaled_and_the_traces_own_are_kept(serve, trace_of, run, arrivals, load, due_ms):
    rows = run(trace_of(arrival_ns=[ms * MS for ms in arrivals]), serve(), **load)
    assert [row["scheduled_ns"] / MS for row in rows] == due_ms
    assert [row["arrival_ns"] / MS for row in rows] == arrivals


@pytest.mark.parametrize("workers", [1, 2])
def test_duration_stops_the_sending_and_lets_requests_finish(serve, trace_of, run, workers):
    server = serve(lambda x: x.stream(0.8))
    rows = run(trace_of(arrival_ns=[0, 0, 60_000 * MS, 61_000 * MS]), server, duration_s=0.4, workers=workers)
    assert [row["status"] for row in rows] == ["ok", "ok", "unsent", "unsent"]
    assert server.ids == [0, 1]
    assert metadata_of(run.path)["stopped"] == {
        "reason": "duration",
        "message": "--duration stopped the sending after 0.4 s",
    }
    assert "partial" not in warnings_of(run.path)


@pytest.mark.parametrize("load", [{}, {"concurrency": 2}, {"max_in_flight": 2}, {"workers": 3}])
def test_a_turn_waits_for_the_one_before_and_for_its_think_time(serve, trace_of, run, load):
    server = serve(lambda x: x.stream(0.03))
    run(trace_of(session_id=[7] * 3 + [9] * 3 + [20] * 3, turn=[0, 1, 2] * 3, think_ns=50 * MS), server, **load)
    by_id = {r.request_id: r for r in server.requests}
    assert server.ids == list(range(9))
    for later in (1, 2, 4, 5, 7, 8):
        assert by_id[later].arrived_ns >= by_id[later - 1].ended_ns + 50 * MS
    if "concurrency" in load:  # a slot holds its conversation through the think time
        assert by_id[6].arrived_ns > min(by_id[2].ended_ns, by_id[5].ended_ns)


@pytest.mark.parametrize("load", [{}, {"concurrency": 2}, {"max_in_flight": 1}])
def test_turns_far_apart_in_the_file_are_all_sent(serve, trace_of, run, load):
    server, n = serve(), 400
    run(trace_of(session_id=[*range(n)] * 2, turn=[0] * n + [1] * n, output_tokens=1), server, **load)
    assert server.ids == list(range(2 * n))


def test_a_failed_turn_leaves_the_rest_of_its_conversation_unsent(serve, trace_of, run):
    server = serve(lambda x: x.answer(500, b"boom") if x.request_id == 1 else x.stream())
    rows = run(trace_of(session_id=[0] * 4 + [1], turn=[0, 1, 2, 3, 0]), server, concurrency=1)
    assert [row["status"] for row in rows] == ["ok", "http_error", "unsent", "unsent", "ok"]
    assert "request 1, ended as http_error" in rows[3]["error"]
    assert server.ids == [0, 1, 4]


@pytest.mark.parametrize("limit", ["concurrency", "max_in_flight"])
@pytest.mark.parametrize(("slots", "workers"), [(5, 3), (2, 4)])
def test_slots_are_totals_over_all_workers(serve, trace_of, run, limit, slots, workers):
    async def script(x):
        await until(lambda: len(server.requests) >= slots)
        await x.stream(0.05)

    server = serve(script)
    run(trace_of(4 * slots), server, workers=workers, **{limit: slots})
    assert server.ids == list(range(4 * slots))
    assert server.most_in_flight == slots
    assert metadata_of(run.path)["client"]["workers"] == min(slots, workers)


@pytest.mark.timed
def test_workers_keep_one_schedule(serve, trace_of, run):
    server = serve()
    rows = run(trace_of(arrival_ns=every(0.02, 60)), server, workers=3)
    sent = {row["request_id"]: row["sent_ns"] for row in rows}
    origins = [
        min(r.arrived_ns - sent[r.request_id] for r in server.requests if r.request_id % 3 == w) for w in range(3)
    ]
    assert max(origins) - min(origins) < 10 * MS
    assert [row["scheduled_ns"] for row in rows] == every(0.02, 60)


def test_warm_up_prompts_are_their_own_and_in_no_figure(serve, trace_of, run):
    server = serve()
    rows = run(trace_of(5), server, warmup=3, salt="pepper")
    warm_ups = [r for r in server.requests if "warmup" in r.headers["x-request-id"]]
    measured = [r for r in server.requests if "warmup" not in r.headers["x-request-id"]]
    assert (len(warm_ups), len(measured)) == (3, 5)
    openings = [{r.body["messages"][0]["content"][0] for r in each} for each in (warm_ups, measured)]
    assert openings[0].isdisjoint(openings[1])
    # The measured load begins as the first warm-up ends, so that the server never falls idle.
    assert min(r.ended_ns for r in warm_ups) < min(r.arrived_ns for r in measured)
    assert len(rows) == replay.summarize(run.path)["completed"] == 5


def test_the_command_passes_on_extra_fields_and_headers_and_prints_one_json_document(serve, trace_of, tmp_path):
    server = serve()
    flags = ["--extra-body", '{"top_p": 0.5, "temperature": null}', "--header", "X-Team: a: b", "--json"]
    done = cli("run", trace_of(2), "-o", tmp_path / "r.parquet", *flags, env={"OPENAI_BASE_URL": server.url})
    assert json.loads(done.stdout)["completed"] == 2
    request = server.requests[0]
    assert (request.body["top_p"], request.headers["x-team"]) == (0.5, "a: b")
    assert "temperature" not in request.body
