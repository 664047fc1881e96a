"""A study keeps its runs apart in the server's cache, whatever the engine."""

import json
import shutil

import pytest

from tests.support import ROOT, cli


def prompts(server, size):
    """The set of prompts of each run."""
    texts = [each.body["messages"][0]["content"] for each in server.requests]
    return [frozenset(texts[start : start + size]) for start in range(0, len(texts), size)]


@pytest.mark.parametrize("owner", ["llamacpp", "nvidia"])
def test_each_round_has_a_new_salt_that_both_sides_share_and_reuse_stays_on(serve, trace_of, tmp_path, owner):
    a, b = (serve(models=[{"id": "m", "owned_by": owner}]) for _ in "ab")
    command = "ab", trace_of(2), "--url", a.url, "--url", b.url, "-o", tmp_path / "ab", "--salt", "mine", "--json"
    cli(*command, "--runs", 1)
    document = json.loads(cli(*command, "--runs", 2).stdout)
    first, second = prompts(a, 2)
    assert prompts(b, 2) == [first, second] and first.isdisjoint(second)
    assert len({text.split()[0] for text in first}) == 1 and all("mine" in text for text in first)
    assert not any("cache_prompt" in each.body for each in a.requests)
    assert not {"different_settings", "no_fresh_cache"} & {warning["code"] for warning in document["warnings"]}


def test_no_run_repeats_a_prompt_that_its_server_has_seen(serve, trace_of, tmp_path):
    server, out = serve(), tmp_path / "ab"
    command = "ab", trace_of(2), "--url", server.url, "--url", server.url, "-o", out, "--runs", 1
    cli(*command)
    (out / "b" / "run-01.parquet").unlink()
    cli(*command)
    cli(*command, "--force")
    assert len(frozenset().union(*prompts(server, 2))) == len(server.requests) == 10


def test_without_a_fresh_cache_every_level_gets_the_traces_own_bytes(serve, trace_of, tmp_path):
    server = serve()
    cli("sweep", trace_of(1), "--url", server.url, "-o", tmp_path / "out", "--concurrency", "1,2", "--no-fresh-cache")
    assert prompts(server, 1) == [{"prompt0 of four words"}] * 2


@pytest.mark.parametrize(("engine", "owner"), [("vllm", "vllm"), ("generic", "nvidia")])
def test_a_folder_from_before_salts_goes_on_as_it_began(serve, tmp_path, engine, owner):
    inputs, out = ROOT / "tests" / "golden" / "inputs", tmp_path / "sweep"
    server = serve(models=[{"id": "m", "owned_by": owner}])
    manifest = json.loads((shutil.copytree(inputs / "sweep", out) / "replay-study.json").read_text())
    manifest["purpose"] |= {"servers": [f"m at {server.url}/v1"], "engines": [engine]}
    (out / "replay-study.json").write_text(json.dumps(manifest))
    done = cli("sweep", inputs / "trace.parquet", "--url", server.url, "-o", out, "--rate", "20,40,900", "--json")
    levels = json.loads(done.stdout)["levels"]
    assert len(server.requests) == levels[2]["completed"] and levels[2]["settings"]["salt"] is None
    assert ("cache_salt" in server.requests[0].body) == (engine == "vllm") == ("no_fresh_cache" not in done.stderr)
