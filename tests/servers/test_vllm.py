"""Real vLLM on the CPU, three times: with ample KV cache, with too little, and for embeddings."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.deaf import deaf_proxy
from tests.servers.engines import EngineTests, page_of, replayed, total, warm_up
from tests.servers.results import codes, column, report
from tests.support import cli, metadata_of

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def engines(servers):
    """They start side by side. An idle vLLM sleeps."""
    wanted = {
        "ample": servers.vllm("--enable-prompt-tokens-details", "--enable-per-request-metrics"),
        "short": servers.vllm("--kv-cache-memory-bytes", str(550 * 512), "--max-model-len", "480"),  # 512 bytes a token
        "pooling": servers.vllm("--runner", "pooling", model=servers.fetch.embedding_model()),
    }
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield dict(zip(wanted, pool.map(stack.enter_context, wanted.values()), strict=True))


@pytest.fixture(scope="module")
def engine(engines, tmp_path_factory):
    warm_up(engines["ample"], tmp_path_factory.mktemp("warm"))
    return engines["ample"]


class TestVllm(EngineTests):
    hits = "prefix_cache_hits_total"


@pytest.mark.parametrize("api", ["chat", "completions", "responses"])
def test_the_replies_own_times_add_up_to_the_engines(engine, synth, api):
    run = replayed(synth("-n 6 --input-tokens 20 --output-tokens 12"), engine, "--endpoint", api)
    for part in "queue", "prefill", "decode":
        ours_s = sum(column(run.path, f"server_{part}_ns")) / 1e9
        assert ours_s == pytest.approx(run.moved(f"request_{part}_time_seconds_sum"), abs=1e-4)
    assert run.counted["queue_s"] == pytest.approx(run.moved("request_queue_time_seconds_sum"), abs=1e-4)


@pytest.mark.timed
def test_vllm_lets_go_of_a_hang_up_unless_a_proxy_swallows_it(engine, synth):
    trace = synth("-n 6 --input-tokens 20 --output-tokens 80")
    direct = report(replayed(trace, engine, "--cancel", "50%", name="direct").path)
    with deaf_proxy(engine) as proxy:
        run = replayed(trace, proxy, "--cancel", "50%", engine_url=engine)
    swallowed = report(run.path)
    assert direct["cancelled"] == swallowed["cancelled"] == 3 and run.moved("generation_tokens_total") == 6 * 80

    ended = zip(column(run.path, "status"), column(run.path, "chunk_ns"), strict=True)
    unread = sum(80 - len(events) for status, events in ended if status == "cancelled")
    assert swallowed["server_account"]["wasted_tokens"] == pytest.approx(unread, rel=0.1)
    assert direct["server_account"]["wasted_tokens"] < unread / 4
    assert "kept_generating" in codes(swallowed) - codes(direct)
    assert "other_traffic" not in codes(swallowed) | codes(direct)
    assert direct["server_account"]["came_back_idle"] is swallowed["server_account"]["came_back_idle"] is True


@pytest.mark.timed
def test_an_ab_finds_too_little_kv_cache_and_has_the_engines_count_of_preemptions(engine, engines, synth, tmp_path):
    trace, short = synth("-n 20 --input-tokens 234 --output-tokens 20"), engines["short"]
    warm_up(short, tmp_path / "warm")
    before = total(page_of(short), "num_preemptions_total")
    said = cli(
        "ab",
        trace,
        "--url",
        engine,
        "--url",
        short,
        "-o",
        tmp_path / "ab",
        "--runs",
        3,
        "--concurrency",
        4,
        "--json",
        timeout=600,
    ).stdout
    preemptions = round(total(page_of(short), "num_preemptions_total") - before)

    def counted(side):
        runs = (metadata_of(path)["server_metrics"] for path in (tmp_path / "ab" / side).glob("*.parquet"))
        return sum(each["counted"]["preemptions"] for each in runs)

    assert counted("a") == 0 < counted("b") == preemptions
    assert (
        f"B is slower because it ran out of KV cache and preempted {preemptions} requests"
        in json.loads(said)["conclusion"]
    )


def test_the_hits_of_a_vllm_whose_replies_give_none_are_in_its_counters(engines, synth):
    run = replayed(synth("-n 2 --turns 2 --input-tokens 100 --output-tokens 4"), engines["short"], "--concurrency", 1)
    run.check_tokens()
    assert set(column(run.path, "cached_tokens")) == {None}
    assert run.counted["cache_hits"] == run.moved("prompt_tokens_cached_total") > 0
    figures = report(run.path)
    assert (figures["cache"], figures["cache_hit_rate"]) == (
        "cold",
        run.counted["cache_hits"] / run.counted["prompt_tokens"],
    )


@pytest.mark.parametrize("api", ["embeddings", "rerank"])
def test_embeddings_and_rerank_have_the_engines_count_and_its_context(engines, synth, tmp_path, api):
    run = replayed(synth(f"-n 4 --endpoint {api} --batch 3 --input-tokens 20"), engines["pooling"])
    assert column(run.path, "status") == ["ok"] * 4
    assert sum(column(run.path, "server_input_tokens")) == run.moved("prompt_tokens_total") > 4 * 3 * 20
    assert run.counted["prompt_tokens"] == run.moved("prompt_tokens_total")

    long = synth(f"-n 1 --endpoint {api} --batch 2 --input-tokens 600 --force")
    said = cli("run", long, "--url", engines["pooling"], "-o", tmp_path / "long.parquet", expect=2).stderr
    assert "does not fit the server's context" in said
