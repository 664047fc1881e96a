"""A looped closed loop starts with its users at every depth of their conversations."""

from collections import Counter

import numpy as np
import pytest

import replay
from replay.run.plan.scan import scan_trace
from replay.run.plan.steady import SteadyStart
from replay.settings import Load, Settings
from replay.sim.child import simulated_server
from replay.trace.read import TraceFile
from tests.run.record import answer, compiled, key_of, limit_of, words_of
from tests.support import metadata_of

LOOP = {"loop": True, "duration_s": 0.5}
AGENTS = {"turns": 1, "subagents": 2, "tool_steps": 3, "tool_result_tokens": 10}


def phases(rows):
    return {(row["pass"], row["request_id"]): row["phase"] for row in rows if row["phase"] != "measured"}


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("traffic", [{"turns": 8}, AGENTS])
def test_every_measured_request_finds_its_history_sent_before_it(serve, run, tmp_path, traffic, compact):
    trace, server = compiled(tmp_path, compact=compact, **traffic), serve(answer)
    rows = run(trace, server, concurrency=12, **LOOP)
    by_key, unmeasured = {(row["pass"], row["request_id"]): row for row in rows}, phases(rows)
    primers = [x for x in server.requests if key_of(x) in unmeasured]
    measured = [x for x in server.requests if key_of(x) not in unmeasured]
    assert {unmeasured[key_of(x)] for x in primers} == {"primer"} and {limit_of(x) for x in primers} == {1}
    assert len(primers) == Counter(unmeasured.values())["primer"] >= 8
    assert max(x.ended_ns for x in primers) < min(x.arrived_ns for x in measured)
    assert all(by_key[key_of(x)]["end_ns"] < 0 and by_key[key_of(x)]["output_tokens"] == 2 for x in primers)
    ended_ns = {str(x.body["messages"]): x.ended_ns for x in reversed(server.requests)}  # of the first to send each
    for x in measured:
        if history := x.body["messages"][: max(reply_places(x), default=0)]:
            assert ended_ns[str(history)] < x.arrived_ns
    assert len({by_key[key_of(x)]["turn"] for x in primers}) >= 4
    assert "phases" in metadata_of(run.path)["requires"]
    assert TraceFile(run.path).count_hashes() == TraceFile(trace).hashes()


def reply_places(exchange):
    return [index for index, message in enumerate(exchange.body["messages"]) if message["role"] == "assistant"]


def test_two_servers_get_the_same_starts_whatever_the_workers(serve, run, tmp_path):
    trace, seen = compiled(tmp_path, turns="uniform:2,9"), []
    for workers in 1, 2:
        server = serve(answer)
        unmeasured = phases(run(trace, server, concurrency=7, workers=workers, fresh_cache=False, **LOOP))
        seen.append((unmeasured, {key_of(x): words_of(x) for x in server.requests if key_of(x) in unmeasured}))
    assert seen[0] == seen[1] and seen[0][1]


def test_users_are_spread_by_time_so_a_long_conversation_has_more_of_them(trace_of):
    trace = TraceFile(trace_of(session_id=[0] * 2 + [1] * 8, turn=[0, 1, *range(8)]))
    scan = scan_trace(trace, Settings(load=Load(concurrency=100, loop=True, duration_s=1)))
    start = SteadyStart(trace, scan.turns, 100, 10**9)
    seats = [start.seats(number) for number in range(start.passes)]
    assert sum(each.taken for each in seats).tolist() == [20] * 2 + [80] * 8
    assert sum(each.primers for each in seats).tolist() == [10, 0] + [10] * 7 + [0]
    assert not np.intersect1d(*start.unmeasured()).size


def test_a_long_trace_still_sends_the_conversations_that_nobody_started_in(serve, run, tmp_path):
    rows = run(compiled(tmp_path, n=30, turns=3), serve(answer), concurrency=2, **LOOP)
    assert {row["status"] for row in rows if (row["pass"], row["request_id"]) == (0, 0)} == {"ok"}
    assert 1 <= len({row["session_id"] for row in rows if row["phase"] != "measured"}) <= 2


def test_only_a_looped_closed_loop_of_conversations_starts_steady_and_it_can_be_told_not_to(
    serve, trace_of, run, tmp_path
):
    trace, server = compiled(tmp_path, turns=8), serve(answer)
    for source, start in (trace, "beginning"), (trace_of(3), "steady"):
        assert not phases(run(source, server, concurrency=4, start=start, **LOOP))
        assert "start" not in metadata_of(run.path)["settings"]["load"]
    with pytest.raises(replay.InputError, match="closed loop"):
        run(trace, server, concurrency=4, start="steady")


def test_a_primer_that_fails_is_told_and_its_user_goes_on(serve, run, tmp_path, caplog):
    server = serve(lambda x: x.answer(500, b"boom") if limit_of(x) == 1 else answer(x))
    rows = run(compiled(tmp_path, turns=8), server, concurrency=4, **LOOP)
    assert {row["status"] for row in rows if row["phase"] == "primer"} == {"http_error"}
    assert "to prime the cache failed" in caplog.text
    assert {row["status"] for row in rows if row["phase"] == "measured"} <= {"ok", "unsent"}
    assert not any("earlier turn" in (row["error"] or "") for row in rows)


@pytest.mark.slow
def test_the_figures_are_of_the_measured_requests_and_hit_as_often_as_they_ideally_could(run, tmp_path):
    trace, results = compiled(tmp_path, turns="uniform:2,6", prefix_tokens=800, input_tokens=200), []
    with simulated_server(step_ms=1, prefill_ms=0) as url:
        for _ in range(2):
            rows = run(trace, url, concurrency=8, loop=True, duration_s=1.5)
            results.append(run.path)
    summary = replay.summarize(run.path)
    assert summary["completed"] == sum((row["phase"], row["status"]) == ("measured", "ok") for row in rows)
    assert summary["cache"] == "cold"
    assert summary["cache_hit_rate"] == pytest.approx(summary["ideal_cache_hit_rate"], abs=0.02)
    assert not {"other_traffic", "prompt_mismatch", "length_mismatch"} & {each["code"] for each in summary["warnings"]}
    assert replay.diff(*results)["pairs"]
