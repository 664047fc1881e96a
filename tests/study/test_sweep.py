import asyncio
import contextlib
import json
import signal
import subprocess
import time

import pytest

import replay
from replay.sim.child import simulated_server
from tests.mock import DONE, delta, until, usage
from tests.support import COMMAND, cli, environment

# A user is out of the batch for one step in 13. So 6 get a token every 21.6 to 23 ms, and 7 every 24.4 to 26.
SIX_USERS = {"step_ms": 5, "decode_ms": 3, "prefill_ms": 0}


@pytest.fixture
def sweep(tmp_path):
    def sweep(trace, server, *flags, **options):
        url = getattr(server, "url", server)
        done = cli("sweep", trace, "--url", url, "-o", tmp_path / "out", "--json", *flags, **options)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return sweep


def codes(document):
    return {warning["code"] for warning in document["warnings"]}


@pytest.mark.slow
@pytest.mark.timed
def test_the_search_finds_the_simulated_servers_capacity_and_cuts_hopeless_levels(sweep, trace_of, tmp_path):
    trace, flags = trace_of(100, output_tokens=4), ("--slo", "ttft=500ms", "--html", tmp_path / "sweep.html")
    with simulated_server(step_ms=50, decode_ms=0, prefill_ms=0, max_batch=5) as url:  # 25 requests/s
        document = sweep(trace, url, *flags)
        assert "nothing was sent" in sweep(trace, url, *flags, expect=2)
    levels = {level["rate"]: level for level in document["levels"]}
    assert "client_limit" not in codes(document)
    assert len(levels) <= 8 and levels[document["max_rate"]]["meets_slo"]
    assert document["max_rate"] == pytest.approx(25, rel=0.1)
    assert levels[max(levels)]["stopped"]["reason"] == "hopeless"
    assert "<html" in (tmp_path / "sweep.html").read_text()


@pytest.mark.slow
@pytest.mark.timed
def test_the_search_finds_the_most_users_of_the_simulated_server_and_cuts_by_a_tags_limit(sweep, trace_of):
    trace = trace_of(4, output_tokens=12, tag=["gold", "gold", "gold", "free"])
    with simulated_server(**SIX_USERS) as url:
        document = sweep(trace, url, "--concurrency", "auto", "--duration", 2, "--slo", "gold:p75_tpot=23.7ms")
    levels = {level["concurrency"]: level for level in document["levels"]}
    assert document["max_concurrency"] == 6 and levels[7]["meets_slo"] is False and len(levels) <= 5
    assert levels[16]["stopped"]["reason"] == "hopeless"


@pytest.mark.parametrize(("slo", "cure"), [("ttft=1s", "--duration"), ("gold:ttft=1s", "no request of")])
def test_a_search_that_its_trace_cannot_serve_sends_nothing(serve, sweep, trace_of, slo, cure):
    server = serve()
    assert cure in sweep(trace_of(3), server, "--concurrency", "auto", "--slo", slo, expect=2) and not server.requests


def test_each_concurrency_gets_the_same_prompts_and_a_longer_list_adds_only_its_new_level(serve, sweep, trace_of):
    async def reply(exchange):  # the second level's first request waits for company
        await until(lambda: len(server.requests) != 7)
        await exchange.stream(ttft=0.01)

    server, trace = serve(reply), trace_of(6)
    sweep(trace, server, "--concurrency", "1,2")
    assert server.most_in_flight == 2
    document = sweep(trace, server, "--concurrency", "3,1,2", "--slo", "e2e=1ms", "--no-fresh-cache", expect=2)
    assert "fresh_cache true, not false" in document
    document = sweep(trace, server, "--concurrency", "3,1,2", "--slo", "e2e=1m")
    assert [level["concurrency"] for level in document["levels"]] == [1, 2, 3]
    texts = [each.body["messages"][0]["content"].partition("prompt")[2] for each in server.requests]
    assert len(texts) == 18 and sorted(texts[:6]) == sorted(texts[6:12]) == sorted(texts[12:])
    assert len({each.raw for each in server.requests}) == 18  # but for their salts


def test_other_work_is_refused_and_force_deletes_only_what_the_study_made(serve, sweep, trace_of, tmp_path):
    server, trace, out = serve(), trace_of(3), tmp_path / "out"
    sweep(trace, server, "--rate", "50,100")
    assert "trace" in sweep(trace_of(4), server, "--rate", "50", expect=2)
    assert "servers" in sweep(trace, serve(), "--rate", "50", expect=2)
    for name in ("rate-100.parquet", "rate-200.parquet"):
        (out / name).write_text("mine")
    sweep(trace_of(4), server, "--rate", "70", "--force")
    assert "in the way" in sweep(trace, server, "--rate", "200", "--force", expect=2)
    assert {path.name: path.read_text() for path in out.glob("*.parquet")} == dict.fromkeys(
        ("rate-100.parquet", "rate-200.parquet"), "mine"
    )


@pytest.mark.slow
def test_the_next_level_waits_until_the_gauges_show_an_idle_server(serve, sweep, trace_of):
    async def on_get(exchange):
        if exchange.path != "/metrics":
            return await exchange.answer(200, {"data": [{"id": "m"}]})
        busy = bool(server.requests) and time.monotonic_ns() < server.requests[-1].arrived_ns + 2e9
        await exchange.answer(200, b"vllm:num_requests_running %d\n" % busy)

    server = serve(on_get=on_get)
    document = sweep(trace_of(2), server, "--concurrency", "1,2")
    assert server.requests[2].arrived_ns - server.requests[1].arrived_ns > 2e9
    assert "not_drained" not in codes(document)


def test_a_busy_start_is_remembered_when_the_study_goes_on(serve, sweep, trace_of, monkeypatch):
    server, trace = serve(), trace_of(2)
    with monkeypatch.context() as patch:
        patch.setattr("replay.study.runner.drain", lambda *args: 3)
        assert "not_drained" in codes(sweep(trace, server, "--concurrency", "1"))
    (said,) = (
        x["message"] for x in sweep(trace, server, "--concurrency", "1,2")["warnings"] if x["code"] == "not_drained"
    )
    assert "held 3 requests" in said and "concurrency-1.parquet" in said


def test_a_trace_that_is_compiled_again_during_a_sweep_is_not_mixed_into_it(serve, sweep, trace_of, tmp_path):
    trace, other = trace_of(1), trace_of(2)

    async def reply(exchange):
        other.replace(trace)
        await exchange.stream()

    server = serve(reply)
    assert "has changed since this study began" in sweep(trace, server, "--concurrency", "1,2", expect=2)
    assert len(server.requests) == 1 and not (tmp_path / "out" / "concurrency-2.parquet").exists()


@pytest.mark.parametrize("requests", [3, 40])
def test_a_server_that_refuses_everything_ends_the_study_and_the_level_is_run_again(serve, sweep, trace_of, requests):
    server, trace = serve(lambda exchange: exchange.answer(400, {"error": "no such thing"})), trace_of(requests)
    assert "no such thing" in sweep(trace, server, "--rate", "50,60", expect=1)
    assert len(server.requests) <= requests
    server.script = lambda exchange: exchange.stream()
    assert sweep(trace, server, "--rate", "50")["levels"][0]["completed"] == requests


@pytest.mark.slow
@pytest.mark.parametrize(("ttft", "verdict"), [(0, None), (5, False)])
def test_a_stalled_client_fails_no_level_unless_the_server_clearly_did(serve, trace_of, tmp_path, ttft, verdict):
    async def reply(exchange):
        await asyncio.sleep(ttft)
        await exchange.stream()

    server = serve(reply)
    flags = "--url", server.url, "-o", tmp_path / "out", "--rate", "20", "--slo", "ttft=300ms", "--json"
    command = [*COMMAND, *map(str, ("sweep", trace_of(40), *flags))]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        server.wait_for(2)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        process.send_signal(signal.SIGCONT)
        document = json.loads(process.communicate()[0])
    assert document["levels"][0]["meets_slo"] is verdict and document["max_rate"] is None
    assert ("client lagged" in document["conclusion"]) == (verdict is None)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ([], "Say what to sweep"),
        (["--rate", "1", "--concurrency", "1"], "Give one of them"),
        (["--concurrency", "auto"], "Add one"),
        (["--concurrency", "auto", "--rate", "1", "--slo", "ttft=1s"], "Give one of them"),
        (["--concurrency", "1.5"], "whole numbers"),
        (["--rate", "1", "--loop"], "never end"),
        (["--concurrency", "1," + "9" * 400], "out of range"),
        (["--rate", "1,inf"], "finite"),
        (["--slo", "ttft=1s", "--attainment", "99"], "99% or 0.99"),
        (["--rate", "1", "--slo", "fast"], "ttft=500ms"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(serve, sweep, trace_of, flags, cure):
    server = serve()
    assert cure in sweep(trace_of(3), server, *flags, expect=2)
    assert not server.gets


@pytest.mark.timed
def test_a_rate_that_think_times_hold_back_is_not_taken_for_the_servers(serve, sweep, trace_of):
    talks = {"session_id": [i // 2 for i in range(20)], "turn": [0, 1] * 10, "think_ns": [0, 10**9] * 10}
    document = sweep(trace_of(**talks), serve(), "--slo", "ttft=20s", "--rate", 200)
    said = [warning["message"] for warning in document["warnings"] if warning["code"] == "short_trace"]
    assert document["max_rate"] == document["levels"][0]["offered_rate"] < 20  # 20 requests take over a second
    assert "came due" in said[0] and "came due" in document["conclusion"]


@pytest.mark.timed
def test_a_looped_level_lasts_its_duration_on_every_replica_and_is_not_taken_for_a_cut_one(serve, sweep, trace_of):
    first, second = (serve(lambda exchange: exchange.stream(ttft=0.03)) for _ in range(2))
    flags = "--url", second.url, "--concurrency", 4, "--loop", "--duration", "0.5s", "--slo", "e2e=1min"
    document = sweep(trace_of(2), first, *flags)
    (level,) = document["levels"]
    assert level["completed"] == len(first.requests) + len(second.requests) and len(second.requests) > 4
    assert level["meets_slo"] is True and "short_trace" not in codes(document)


def test_embeddings_are_swept_and_diffed_by_latency_and_input_tokens(sweep, trace_of, tmp_path):
    trace, out = trace_of(4, endpoint="embeddings", output_tokens=0), tmp_path / "out"
    with simulated_server(step_ms=1) as url:
        assert "input tokens/s" in sweep(trace, url, "--rate", "50,100", "--html", tmp_path / "s.html")["conclusion"]
        assert sweep(trace, url, "--rate", "60", "--slo", "e2e=1min")["levels"][0]["slo_attainment"] == 1
    for shown in cli("diff", *sorted(out.glob("*.parquet"))[:2]).stdout, cli("compare", out).stdout:
        assert "E2E" in shown and "input" in shown and not any(word in shown for word in ("TTFT", "TPOT", "output"))


def test_no_level_is_said_to_meet_a_limit_on_tpot_when_replies_have_none(serve, sweep, trace_of):
    server = serve(lambda exchange: exchange.play(delta("length", content=" x x x") + usage(3) + DONE))
    assert "cannot be judged" in sweep(trace_of(3), server, "--rate", 50, "--slo", "tpot=1ms", expect=2)


def fleet_meets(slo, trace, urls, **load):
    result = trace.with_name(f"fleet-{len(urls)}.parquet")
    replay.run_trace(trace, result, url=urls, loop=True, duration_s=2, **load)
    (point,) = replay.compare(result, slo=slo)["configurations"][0]["points"]
    return point["meets_slo"]


@pytest.mark.slow
@pytest.mark.timed
def test_a_fleet_of_as_many_replicas_as_compare_names_meets_the_slo_and_one_fewer_does_not(sweep, trace_of, tmp_path):
    trace, slo = trace_of(6, output_tokens=12, session_id=[0, 0, 1, 1, 2, 2], turn=[0, 1] * 3), "p50_tpot=23.7ms"
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(simulated_server(**SIX_USERS)) for _ in range(3)]
        sweep(trace, urls[0], "--concurrency", "auto", "--duration", 2, "--slo", slo)
        best = replay.compare(tmp_path / "out", slo=slo, target_users=18)["best"]
        assert (best["concurrency"], best["replicas_needed"]) == (6, 3)
        assert fleet_meets(slo, trace, urls, concurrency=18) is True
        assert fleet_meets(slo, trace, urls[:2], concurrency=18) is False


@pytest.mark.slow
@pytest.mark.timed
def test_a_fleet_sized_for_a_rate_meets_the_slo_and_one_replica_fewer_does_not(sweep, trace_of, tmp_path):
    trace, slo = trace_of(6, output_tokens=5), "p95_ttft=200ms"
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(simulated_server(step_ms=14, max_batch=1)) for _ in range(3)]  # 14 requests/s each
        sweep(trace, urls[0], "--rate", "12,20", "--loop", "--duration", 2.5, "--slo", slo)
        best = replay.compare(tmp_path / "out", slo=slo, target_rate=36)["best"]
        assert (best["rate"], best["replicas_needed"]) == (12, 3)
        assert fleet_meets(slo, trace, urls, rate=36) is True
        assert fleet_meets(slo, trace, urls[:2], rate=36) is False
