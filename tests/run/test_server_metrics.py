"""The server's own account of a run, from its Prometheus page."""

import asyncio
import time

import pytest

import replay
from replay.run.metrics.account import PageHistory, account
from replay.run.metrics.sampler import Round
from replay.run.shard.messages import TokenCounts
from replay.sim.child import simulated_server
from replay.wire.metrics import Meaning
from tests.run.record import answer, compiled
from tests.sim.client import FREE, metrics, words
from tests.support import cli, every, metadata_of


@pytest.fixture
def counting(serve):
    """Starts a vLLM whose page is `page(server)`. `server.made` has the time and length of each reply that ended."""

    def counting(page, owner="vllm", reply=None, **stream):
        async def plain_reply(x):
            await x.stream(**stream)
            server.made.append((time.monotonic(), x.body["max_tokens"]))

        async def on_get(x):
            if x.path == "/v1/models":
                return await x.answer(200, {"data": [{"id": "m", "owned_by": owner}]})
            text = page(server)
            await (x.answer(200, text.encode()) if isinstance(text, str) else text(x))

        server = serve(reply or plain_reply, on_get=on_get)
        server.made = []
        return server

    return counting


def tokens_made(server, lag_s=0, before=1000, name="vllm:generation_tokens_total"):
    return f"{name} {before + sum(tokens for at, tokens in server.made if at <= time.monotonic() - lag_s)}\n"


def stored(run):
    return metadata_of(run.path).get("server_metrics")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_counters_are_those_of_the_measured_requests_alone(trace_of, run, workers):
    prompts = [[{"role": "user", "content": f"{words(64)} own{n}"}] for n in range(12)]
    trace = trace_of(messages=prompts, input_tokens=65, output_tokens=30)
    with simulated_server(step_ms=1, decode_ms=0, prefill_ms=0, kv_tokens=300) as url:
        rows = run(trace, url, concurrency=4, warmup=6, workers=workers)
        page = metrics(url)
    counted = stored(run)["counted"]
    assert page["generation_tokens_total"] > counted["output_tokens"] == 12 * 30
    assert counted["prompt_tokens"] == counted["cache_queries"] == 12 * 65
    assert counted["cache_hits"] == sum(row["cached_tokens"] for row in rows) > 0
    assert counted["preemptions"] <= page["num_preemptions_total"]


def test_preemptions_are_the_servers_own_count(trace_of, run):
    with simulated_server(**FREE | {"step_ms": 0.5, "kv_tokens": 500}) as url:
        for _ in range(2):
            before = metrics(url)["num_preemptions_total"]
            run(trace_of(4, output_tokens=400), url)
            assert stored(run)["counted"]["preemptions"] == metrics(url)["num_preemptions_total"] - before > 0
    assert stored(run)["preemptions"][-1] == stored(run)["counted"]["preemptions"]


def test_counters_that_lag_are_waited_for(counting, trace_of, run):
    run(trace_of(5), counting(lambda server: tokens_made(server, lag_s=0.4)), warmup=2, concurrency=1)
    assert stored(run)["counted"] == {"output_tokens": 15}


def test_gauges_are_sampled_while_requests_run(serve, trace_of, run):
    async def reply(x):
        seen = len(server.gets)
        while len(server.gets) < seen + 2:  # so the first of them has been written down
            await asyncio.sleep(0.01)
        await x.stream()

    def page(x):
        text = f"vllm:num_requests_running {server.in_flight}\nvllm:kv_cache_usage_perc {server.in_flight / 4}\n"
        return x.answer(200 if x.path == "/metrics" else 404, text.encode())

    server = serve(reply, on_get=page)
    [row] = run(trace_of(1), server, model="m")
    found = stored(run)
    assert found["peaks"] == {"running": 1, "kv_cache": 0.25}
    assert row["sent_ns"] < found["time_ns"][found["running"].index(1)] < row["end_ns"]
    assert (found["running"][0], found["waiting"][0]) == (0, None)


def test_with_the_flag_no_page_is_read(counting, trace_of, tmp_path):
    server = counting(tokens_made)
    cli("run", trace_of(1), "--url", server.url, "-o", tmp_path / "r", "--no-server-metrics")
    assert [get.path for get in server.gets] == ["/v1/models"] and "server_metrics" not in metadata_of(tmp_path / "r")


@pytest.mark.parametrize(
    ("owner", "paths"),
    [
        ("tensorrt_llm", ["/prometheus/metrics"]),
        ("library", []),
        ("x", ["/prometheus/metrics", "/metrics", "/v1/metrics"]),
    ],
)
def test_only_the_places_of_that_engine_are_tried_and_only_once(counting, trace_of, run, caplog, owner, paths):
    server = counting(lambda server: '[{"iter": 1}]', owner)
    run(trace_of(1), server)
    assert [get.path for get in server.gets[1:]] == paths and "metrics" not in caplog.text


def test_a_server_that_needs_a_flag_for_its_page_is_told_which(counting, trace_of, run, caplog):
    run(trace_of(1), counting(lambda server: lambda x: x.answer(404, b""), "sglang"))
    assert "--enable-metrics" in caplog.text and stored(run) is None


@pytest.mark.parametrize(
    ("page", "why", "told"),
    [
        (lambda server: tokens_made(server, before=0 if server.made else 1000), "reset", "began again"),
        (lambda server: tokens_made(server) + f"process_start_time_seconds {len(server.made)}", "reset", "began again"),
        (
            lambda server: (lambda x: x.answer(500, b"")) if server.made else tokens_made(server),
            "lost",
            "after the run",
        ),
    ],
)
def test_a_page_that_is_reset_or_lost_gives_no_count(counting, trace_of, run, caplog, page, why, told):
    rows = run(trace_of(1), counting(page))
    assert (rows[0]["status"], stored(run)["counted"], *stored(run)["unread"].values()) == ("ok", {}, why)
    assert told in caplog.text


async def trickle(x):
    await x.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\nvllm:num_requests_running 1\n")
    for _ in range(600):
        await asyncio.sleep(0.1)
        await x.write(b"\n")


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(trickle, marks=pytest.mark.slow),
        pytest.param(lambda x: asyncio.sleep(60), marks=pytest.mark.slow),
        lambda x: x.answer(200, b"vllm:num_requests_running 1\n" + b"\n" * (17 << 20)),
    ],
)
def test_a_slow_or_huge_page_is_left_alone(counting, trace_of, run, answer):
    server = counting(lambda server: answer)
    assert run(trace_of(1), server)[0]["status"] == "ok"
    assert stored(run) is None and len(server.gets) <= 3


@pytest.mark.timed
def test_a_long_page_delays_no_send(counting, trace_of, run):
    page = "".join(f'vllm:num_requests_running{{engine="{n}",model_name="m"}} 1\n' for n in range(10_000))
    rows = run(trace_of(arrival_ns=every(0.01, 100)), counting(lambda server: page))
    assert stored(run)["peaks"]["running"] == 10_000
    # Beside a thread that parses, most sends would wait 5 ms for the interpreter.
    assert sorted(row["sent_ns"] - row["scheduled_ns"] for row in rows)[80] < 2e6


def test_named_pages_add_what_the_server_lacks_and_get_no_key(counting, serve, trace_of, tmp_path):
    server = counting(lambda server: tokens_made(server, name="dynamo_frontend_output_tokens_total"))

    def worker(x):
        done = len(server.made)
        text = f"vllm:num_preemptions_total {done}\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {5000 + 1500 * done}\n"
        return x.answer(200 if x.path == "/metrics" else 404, (text + tokens_made(server)).encode())

    first, second = serve(on_get=worker), serve(on_get=worker)
    pages = [first.url, f"{second.url}/metrics", f"{first.url}/metrics", f"{second.url}/gone", f"{server.url}/more"]
    flags = [*(flag for page in pages for flag in ("--metrics-url", page)), "--header", "X-Team: a"]
    done = cli(
        "run", trace_of(4), "--url", server.url, "-o", tmp_path / "r", *flags, env={"OPENAI_API_KEY": "sk-dummy"}
    )
    found = metadata_of(tmp_path / "r")["server_metrics"]
    assert found["counted"] == {"output_tokens": 12, "preemptions": 8, "energy_j": 12}
    assert f"--metrics-url {second.url}/gone does not answer" in done.stderr
    assert not any({"authorization", "x-team"} & get.headers.keys() for get in first.gets + second.gets)
    assert {get.headers["authorization"] for get in server.gets if get.path == "/more"} == {"Bearer sk-dummy"}


def test_a_named_page_of_another_server_gives_no_zeros(counting, trace_of, run):
    page = "vllm:generation_tokens_total 50\nvllm:num_preemptions_total 3\nvllm:kv_cache_usage_perc 0.5\n"
    other = counting(lambda _: page)
    run(trace_of(2), counting(tokens_made), metrics_url=other.url.removesuffix("/v1") + "/metrics")
    found = replay.summarize(run.path)["server_account"]
    assert (found["preemptions"], found["max_kv_cache"], found["wasted_tokens"]) == (None, None, 0)
    assert list(stored(run)["unread"].values()) == ["unused"]


def test_a_fleets_counters_add_up_and_each_replica_keeps_its_own(counting, trace_of, run):
    fleet = [counting(tokens_made), counting(tokens_made)]
    run(trace_of(3), [server.url for server in fleet])
    assert stored(run)["counted"] == {"output_tokens": 9}
    assert [each["counted"]["output_tokens"] for each in stored(run)["by_url"].values()] == [6, 3]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"metrics_url": "ftp://127.0.0.1"}, "`metrics_url`: The URL is not valid"),
        ({"metrics_url": 5}, "must be a string"),
        ({"metrics_url": ["x"], "server_metrics": False}, "reads none"),
        ({"replica_header": "X-Pod: a"}, "name alone"),
    ],
)
def test_a_bad_setting_is_refused_before_the_server_is_asked(serve, trace_of, run, options, said):
    server = serve()
    with pytest.raises(replay.InputError, match=said):
        run(trace_of(1), server, **options)
    assert not server.gets


def test_a_long_runs_series_is_thinned_and_keeps_its_peak():
    idle = {Meaning.KV_CACHE: 0.0}
    rounds = (Round(n * 10**9, [{Meaning.KV_CACHE: 1.0 if n == 7777 else 0.5}]) for n in range(1, 10_000))
    found = account([PageHistory("a", True, idle, idle, idle)], rounds, 0, 10**13, TokenCounts())
    assert 900 < len(found["time_ns"]) == len(found["kv_cache"]) <= 1002 and found["peaks"] == {"kv_cache": 1}
    assert account([PageHistory("a", True, idle, idle, idle)], [], 0, 10**6, TokenCounts())["peaks"] == {}


def test_each_side_of_an_ab_reads_only_its_own_added_pages(serve, counting, trace_of, tmp_path):
    sides = [serve(), serve()]
    gpus = [counting(lambda _, watts=watts: f"DCGM_FI_DEV_POWER_USAGE {watts}\n").url for watts in (100, 20, 3)]
    command = ["ab", trace_of(2), "--url", sides[0].url, "--url", sides[1].url, "-o", tmp_path / "ab", "--runs", 1]
    pages = [url.removesuffix("/v1") + "/metrics" for url in gpus]

    refused = cli(*command, *(f"--metrics-url={page}" for page in pages), expect=2)
    assert "once for each --url" in refused.stderr and not sides[0].requests

    cli(*command, "--metrics-url", pages[0], "--metrics-url", ",".join(pages[1:]))
    stored = [metadata_of(tmp_path / "ab" / side / "run-01.parquet")["server_metrics"] for side in "ab"]
    assert [each["power_w"][-1] for each in stored] == [100, 23]


def test_a_page_of_gpus_counts_for_no_side_of_an_ab_whose_servers_are_up_at_once(serve, counting, trace_of, tmp_path):
    a, b = serve(), serve()
    gpus = counting(lambda _: "DCGM_FI_DEV_POWER_USAGE 100\n").url.removesuffix("/v1") + "/metrics"

    def powers(name, *servers):
        urls = [f"--url={server.url}" for server in servers]
        done = cli("ab", trace_of(2), *urls, "-o", tmp_path / name, "--runs", 1, "--metrics-url", gpus)
        stored = [metadata_of(tmp_path / name / side / "run-01.parquet") for side in "ab"]
        return [each.get("server_metrics", {}).get("power_w", [None])[-1] for each in stored], done.stderr

    watts, said = powers("two servers", a, b)
    assert watts == [None, None] and said.count("its energy is no one side's") == 1
    watts, said = powers("one server", a, a)
    assert watts == [100, 100] and "is left out" not in said


def test_neither_primers_nor_a_warm_up_after_them_are_in_the_counters(counting, run, tmp_path):
    async def reply(x):  # the warm-up's last reply is counted only after the start, as SGLang would
        until = time.monotonic() + 2 * x.headers["x-request-id"].endswith("warmup-3")
        while time.monotonic() < until and sum(each.body["max_tokens"] == 9 for each in server.requests) < 2:
            await asyncio.sleep(0.005)
        server.made.append((0, x.body["max_tokens"]))
        await answer(x)

    server = counting(tokens_made, reply=reply)
    rows = run(compiled(tmp_path, turns=6, output_tokens=9), server, concurrency=4, loop=True, duration_s=0.3, warmup=4)
    assert any(row["phase"] == "primer" for row in rows)
    measured = sum(row["server_output_tokens"] or 0 for row in rows if row["phase"] == "measured")
    assert stored(run)["counted"]["output_tokens"] == measured
