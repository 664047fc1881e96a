"""One trace over every API, judged by the servers' own counts."""

import json
import urllib.request

import pytest

from tests.servers.results import codes, column, report
from tests.support import cli

pytestmark = pytest.mark.servers

LATE_CLIENT = {"client_lag", "load_not_held"}  # which a busy machine may add to any run

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
CHAT = [
    {"role": "system", "content": "You write long and careful weather reports for sailors."},
    {"role": "user", "content": "What is the weather in Oslo?"},
    {"role": "assistant", "content": "I will look it up.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain, 4 degrees, wind from the west."},
    {"role": "assistant", "content": "It is cold and wet."},
    {"role": "user", "content": "Tell me a long story about that."},
    {"role": "assistant", "content": "Once upon a time."},
]
# Ollama refuses tools unless the model's template has a place for them, and SmolLM2's has none.
TEMPLATE_WITH_TOOLS = (
    "{{ range .Tools }}{{ .Function.Name }}: {{ .Function.Description }}\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "</tool_call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture
def agent(tmp_path, tokenizer):
    source, trace = tmp_path / "agent.jsonl", tmp_path / "agent.parquet"
    source.write_text(json.dumps({"messages": CHAT, "tools": TOOLS}))
    cli("convert", source, "-o", trace, "--tokenizer", tokenizer, "--turns", "calls", "--output-tokens", 4)
    return trace


def replayed(trace, url, name, *options):
    result = trace.with_name(f"{name}.parquet")
    cli("run", trace, "--url", url, "-o", result, "--concurrency", 1, *options)
    assert set(column(result, "status")) == {"ok"}
    return result


def with_tools(ollama):
    body = {"model": "smol-tools", "from": "smol", "template": TEMPLATE_WITH_TOOLS, "stream": False}
    urllib.request.urlopen(f"{ollama}/api/create", json.dumps(body).encode()).close()
    return "smol-tools"


@pytest.mark.parametrize(
    ("engine", "forced_on", "cache_on"),
    [
        ("llamacpp", {"chat", "responses"}, {"responses", "messages"}),
        ("dynamo", {"chat", "responses", "messages"}, {"responses", "messages"}),  # its mock never stops early
        ("ollama", set(), set()),
    ],
)
@pytest.mark.timed  # a late client may get so short a reply in one read, and then knows no TPOT
def test_an_agents_trace_is_the_same_work_on_three_apis(request, agent, engine, forced_on, cache_on):
    url = request.getfixturevalue(engine)
    model = with_tools(url) if engine == "ollama" else "smol"
    prompts = {}
    for api in "chat", "responses", "messages":
        result = replayed(agent, url, api, "--endpoint", api, "--model", model, "--no-fresh-cache")
        prompts[api] = column(result, "server_input_tokens")
        outputs, cached = column(result, "server_output_tokens"), column(result, "cached_tokens")
        assert outputs == [4] * 3 if api in forced_on else all(1 <= tokens <= 4 for tokens in outputs)
        assert all(len(stamps) <= tokens for stamps, tokens in zip(column(result, "chunk_ns"), outputs, strict=True))
        assert not codes(report(result)) & {"prompt_mismatch", "no_usage", "unknown_tpot", "silent_tokens"}
        if api in cache_on:  # chat sent the same prompts before
            assert all(0 < hit <= prompt for hit, prompt in zip(cached, prompts[api], strict=True))
        elif not cache_on:
            assert cached == [None] * 3
    assert prompts["chat"] == prompts["responses"] == prompts["messages"] == sorted(set(prompts["chat"]))


def test_a_reply_that_is_not_streamed_has_the_same_counts_and_no_first_token(dynamo, synth):
    trace = synth("-n 3 --input-tokens 20 --output-tokens 5")
    prompts = column(replayed(trace, dynamo, "streamed"), "server_input_tokens")
    for api in "chat", "responses", "messages":
        whole = replayed(trace, dynamo, api, "--endpoint", api, "--no-stream")
        assert (column(whole, "server_input_tokens"), column(whole, "server_output_tokens")) == (prompts, [5] * 3)
        figures = report(whole)
        assert (figures["mean_ttft_ms"], figures["mean_tpot_ms"]) == (None, None) and figures["mean_e2el_ms"] > 0
        assert codes(figures) <= {"warm_cache", *LATE_CLIENT}


def test_llamacpp_counts_the_tokens_of_each_batch_of_embeddings(start, synth):
    trace = synth("-n 4 --endpoint embeddings --batch 3 --input-tokens uniform:4,12")
    result = replayed(trace, start("llamacpp", "--embeddings", "--pooling", "mean"), "embeddings")
    assert column(result, "server_input_tokens") == column(trace, "input_tokens")
    figures = report(result)
    assert figures["input_throughput"] > 0 and codes(figures) <= LATE_CLIENT
