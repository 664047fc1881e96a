"""A loop sends copies of the trace's conversations, at the load that was asked for."""

from collections import Counter

import pytest

import replay
from replay.trace.read import TraceFile
from tests.run.record import answer, compiled, pass_of, reuse, words_of
from tests.support import metadata_of
from tests.trace.graphs import write_graph


@pytest.mark.parametrize("load", [{"concurrency": 1, "start": "beginning"}, {"rate": 100, "workers": 2}])
def test_each_pass_keeps_the_shared_opening_and_is_the_same_on_another_server(serve, run, tmp_path, load):
    trace, sent = compiled(tmp_path), []
    for server in serve(), serve():
        rows = run(trace, server, loop=True, duration_s=0.6, fresh_cache=False, **load)
        sent.append({(pass_of(x), x.request_id): words_of(x) for x in server.requests})
        assert len(sent[-1]) == len(server.requests) == sum(row["status"] == "ok" for row in rows) > 6
        assert [(row["pass"], row["request_id"]) for row in rows] == [divmod(n, 6) for n in range(len(rows))]
    assert all(sent[0][key] == sent[1][key] for key in sent[0].keys() & sent[1].keys())
    hits = dict(zip(sorted(sent[1]), reuse(sent[1][key] for key in sorted(sent[1])), strict=True))
    ideal = {(row["pass"], row["request_id"]): row["prefix_tokens"] for row in rows if row["status"] == "ok"}
    assert hits == pytest.approx(ideal, abs=3)  # two salts may begin alike


@pytest.mark.parametrize("compact", [False, True])
def test_a_looped_result_holds_each_prompt_once_and_is_the_trace_of_its_first_pass(serve, run, tmp_path, compact):
    trace = compiled(tmp_path, compact=compact, input_tokens=3000)
    rows, result = run(trace, serve(), loop=True, duration_s=0.6, rate=100), run.path
    assert [row["messages"] for row in rows[:6]] == replay.load(trace)["messages"].to_pylist()
    assert [row["messages"] for row in rows[6:]] == [None] * (len(rows) - 6) and len(rows) > 6
    assert result.stat().st_size < trace.stat().st_size + 20_000 + 200 * len(rows)
    assert "copies" in metadata_of(result)["requires"]
    assert TraceFile(result).count_hashes() == TraceFile(result).hashes() == TraceFile(trace).hashes()
    assert replay.explain(result) and replay.diff(result, result)["same_requests"]
    again = serve()
    run(result, again)
    assert again.ids == list(range(6))


@pytest.mark.parametrize("compile_rate", [None, 3])
def test_a_looped_rate_counts_every_turn_of_a_conversation(serve, run, tmp_path, compile_rate):
    rows = run(compiled(tmp_path, n=2, turns=5, rate=compile_rate), serve(), loop=True, rate=100, duration_s=0.6)
    opened = [row["scheduled_ns"] for row in rows if row["request_id"] == 0 and row["status"] == "ok"]
    assert opened == [n * 100_000_000 for n in range(len(opened))]  # ten requests a pass
    assert len(opened) > 1


def test_a_capped_loop_with_no_times_goes_through_whole_conversations(serve, run, tmp_path, caplog):
    server = serve(answer)
    rows = run(compiled(tmp_path, turns=4), server, loop=True, max_in_flight=2, duration_s=0.6)
    sent = Counter(row["turn"] for row in rows if row["status"] == "ok")
    assert sent[0] - sent[3] <= 2 and server.most_in_flight <= 2 and len(rows) <= len(server.requests) + 24
    assert "2 users" in caplog.text


def test_a_capped_loop_that_cannot_be_paced_is_refused_and_a_huge_cap_is_no_cap(serve, trace_of, run, tmp_path):
    server, options = serve(), {"loop": True, "duration_s": 0.3}
    with pytest.raises(replay.InputError, match="all due at once"):
        run(write_graph(tmp_path / "graph", [[{}, {"after": []}]]), server, max_in_flight=8, **options)
    with pytest.raises(replay.InputError, match="connections at once"):
        run(trace_of(3), server, max_in_flight=10**9, **options)
    assert not server.requests
    assert run(trace_of(3), server, max_in_flight=10**9, rate=20, **options)[0]["status"] == "ok"


def test_a_loop_says_when_its_conversations_are_too_long_for_it_to_reach_its_rate(serve, run, tmp_path, caplog):
    run(compiled(tmp_path, think_time=30), serve(), loop=True, rate=40, duration_s=0.1)
    assert "full rate only after" in caplog.text
