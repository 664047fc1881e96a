"""What must hold on both vLLM and SGLang, judged by their own counters. Each engine's tests inherit `EngineTests`.

An engine takes a minute to start, so it serves all tests of its file, and no others.
"""

import json
import re
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.servers.results import codes, column, report
from tests.support import cli, metadata_of, write_trace

APIS = ["chat", "completions", "responses", "messages"]
WITH_TOOLS = ["chat", "responses", "messages"]
PLACE = {"city": "Llanfairpwll on Anglesey"}
SCHEMA = {"type": "object", "enum": [PLACE]}  # wherever a schema allows white space, random weights write it for ever
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
REQUIRED_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
LOOSE_TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
HISTORY = [
    {"role": "user", "content": "What is the weather in Oslo?"},
    {"role": "assistant", "content": "I will look it up.", "extra": json.dumps({"tool_calls": [CALL]})},
    {"role": "tool", "content": "Rain.", "extra": '{"tool_call_id": "call_1"}'},
]


def page_of(url):
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as response:
        return response.read().decode()


def total(page, name):
    """By a plain reading of the page, not ours."""
    return sum(map(float, re.findall(rf"^(?:vllm|sglang):{name}(?:{{.*}})? (\S+)$", page, re.MULTILINE)))


@dataclass
class Replayed:
    """A result, and the engine's page before and after it."""

    path: Path
    before: str
    after: str

    def moved(self, name):
        return total(self.after, name) - total(self.before, name)

    def mean_ms(self, histogram):
        return 1000 * self.moved(f"{histogram}_seconds_sum") / self.moved(f"{histogram}_seconds_count")

    @property
    def counted(self):
        return metadata_of(self.path)["server_metrics"]["counted"]

    def check_tokens(self):
        assert set(column(self.path, "status")) == {"ok"}, column(self.path, "error")
        prompt, output = (sum(column(self.path, f"server_{side}_tokens")) for side in ("input", "output"))
        assert prompt == self.moved("prompt_tokens_total") == self.counted["prompt_tokens"]
        assert output == self.moved("generation_tokens_total") == self.counted["output_tokens"]
        assert "other_traffic" not in codes(report(self.path))


def replayed(trace, url, *options, name="result", engine_url=None):
    """The pages are kept beside the result, for when a test fails."""
    path, before = trace.with_name(f"{name}.parquet"), page_of(engine_url or url)
    cli("run", trace, "--url", url, "-o", path, *options, "--max-error-rate", "100%", timeout=300)
    after = page_of(engine_url or url)
    path.with_suffix(".before").write_text(before)
    path.with_suffix(".after").write_text(after)
    return Replayed(path, before, after)


def trace_with(folder, fields, output_tokens, **columns):
    return write_trace(folder / "trace.parquet", 2, extra=json.dumps(fields), output_tokens=output_tokens, **columns)


def warm_up(url, folder):
    """The first request, and the first with a grammar, load much that the others do not."""
    folder.mkdir(exist_ok=True)
    cli("run", trace_with(folder, FORMAT, 4), "--url", url, "-o", folder / "result.parquet", timeout=300)


class EngineTests:
    hits = ""  # the name of its counter of cached tokens

    @pytest.mark.parametrize("api", APIS)
    @pytest.mark.timed
    def test_tokens_hits_and_times_are_the_engines_own(self, engine, synth, api):
        trace = synth("-n 6 --turns 2 --input-tokens 70 --output-tokens 32")
        run = replayed(trace, engine, "--endpoint", api, "--concurrency", 6)  # so that two wait in the queue
        run.check_tokens()
        assert column(run.path, "server_output_tokens") == [32] * 12
        cached = sum(filter(None, column(run.path, "cached_tokens")))
        assert cached == run.moved(self.hits) == run.counted["cache_hits"] > 0
        self.check_times(run)

    def check_times(self, run, may_be_withheld=False):
        """Ours also hold the way to the engine and back, through a front end that shares two cores with it."""
        figures = report(run.path)
        ttft, tpot, e2e = (figures[f"mean_{name}_ms"] for name in ("ttft", "tpot", "e2el"))
        assert -30 < e2e - run.mean_ms("e2e_request_latency") < 150 + 0.25 * e2e
        if not (may_be_withheld and ttft is None):
            assert -30 < ttft - run.mean_ms("time_to_first_token") < 150 + 0.25 * ttft
        if not (may_be_withheld and tpot is None):
            assert tpot == pytest.approx(run.mean_ms("request_time_per_output_token"), rel=0.25)
        assert None not in (ttft, tpot) or "held_tokens" in codes(figures)

    @pytest.mark.parametrize("api", WITH_TOOLS)
    def test_a_reply_with_a_schema_ends_with_its_json(self, engine, tmp_path, api):
        run = replayed(trace_with(tmp_path, FORMAT, 80), engine, "--endpoint", api, "--save-text")
        run.check_tokens()
        assert column(run.path, "has_grammar") == [True, True]
        assert list(map(json.loads, column(run.path, "output_text"))) == [PLACE] * 2

    @pytest.mark.parametrize("api", WITH_TOOLS)
    @pytest.mark.timed
    def test_a_required_tool_call_is_made(self, engine, tmp_path, api):
        run = replayed(trace_with(tmp_path, REQUIRED_CALL, 120), engine, "--endpoint", api, "--save-text")
        run.check_tokens()
        assert all(column(run.path, "first_call_ns"))
        assert all(PLACE["city"] in text for text in column(run.path, "output_text"))
        self.check_times(run, may_be_withheld=True)

    @pytest.mark.parametrize("api", WITH_TOOLS)
    @pytest.mark.timed
    def test_an_agents_history_with_tools_is_taken(self, engine, tmp_path, api):
        run = replayed(trace_with(tmp_path, LOOSE_TOOLS, 24, messages=[HISTORY] * 2), engine, "--endpoint", api)
        run.check_tokens()
        assert column(run.path, "server_output_tokens") == [24, 24]
        self.check_times(run, may_be_withheld=True)

    def test_the_warm_up_is_in_no_count(self, engine, synth):
        run = replayed(synth("-n 6 --input-tokens 30 --output-tokens 24"), engine, "--concurrency", 3, "--warmup", 4)
        assert run.moved("generation_tokens_total") > run.counted["output_tokens"] == 6 * 24
        assert run.counted["prompt_tokens"] == sum(column(run.path, "server_input_tokens"))

    def test_a_second_client_is_caught(self, engine, synth):
        trace, done = synth("-n 6 --input-tokens 30 --output-tokens 32"), threading.Event()

        def other_client():
            body = json.dumps({"model": "smol", "prompt": "One, two,", "max_tokens": 8}).encode()
            while not done.is_set():
                request = urllib.request.Request(f"{engine}/v1/completions", body, {"Content-Type": "application/json"})
                urllib.request.urlopen(request, timeout=60).close()

        with ThreadPoolExecutor() as pool:
            other = pool.submit(other_client)
            try:
                run = replayed(trace, engine, "--concurrency", 3)
            finally:
                done.set()
            other.result()
        assert "other_traffic" in codes(report(run.path))
