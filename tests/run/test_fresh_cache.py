"""No run finds an earlier one's prompts in the server's cache, and each costs the same."""

import base64
import io
import json
import random

import pytest
from PIL import Image

import replay
from replay.trace.metadata import RunMetadata
from replay.trace.salt_words import SALT_TOKENS
from tests.run.record import reuse, words_of
from tests.support import ROOT, metadata_of

VLLM = [{"id": "m", "owned_by": "vllm"}]
TOOLS = json.dumps({"tools": [{"type": "function", "function": {"name": "find", "description": "Finds."}}]})


def generated(path, n=8, **traffic):
    recipe = {"tokenizer": "words", "n": n, "traffic": [{"input_tokens": 20, "output_tokens": 2} | traffic]}
    return replay.compile_trace(recipe, path / "generated.parquet")


def twice(run, trace, server, **options):
    """The requests of two runs."""
    for _ in range(2):
        run(trace, server, concurrency=1, **options)
    half = len(server.requests) // 2
    return server.requests[:half], server.requests[half:]


@pytest.mark.parametrize(
    ("models", "options", "means"),
    [
        (VLLM, {}, "cache_salt"),
        (VLLM, {"engine": "vllm"}, "cache_salt"),
        (VLLM, {"extra_body": {"cache_salt": None}}, "salt"),
        (VLLM, {"salt": "mine"}, "salt"),
        (VLLM, {"fresh_cache": False}, None),
        ([{"id": "m", "owned_by": "a-router"}], {"engine": "vllm"}, "salt"),
        ([{"id": "m", "owned_by": "llamacpp"}], {}, "salt"),
        ([{"id": "m", "owned_by": "nvidia", "context_window": 0}], {}, "salt"),
    ],
)
def test_prompts_stay_exact_only_where_the_server_itself_takes_cache_salt(serve, trace_of, run, models, options, means):
    server = serve(models=models)
    run(trace_of(1), server, **options)
    body = server.requests[0].body
    assert metadata_of(run.path)["server"]["fresh_cache"] == means
    assert ("cache_salt" in body) == (means == "cache_salt") and "cache_prompt" not in body
    assert body["messages"][0]["content"].endswith("prompt0 of four words")
    assert body["messages"][0]["content"].startswith("prompt0") == (means != "salt")


def test_a_fleet_gets_cache_salt_only_if_every_replica_takes_it(serve, trace_of, run):
    fleet = serve(models=VLLM), serve()
    run(trace_of(2), [each.url for each in fleet])
    assert [len(words_of(each.requests[0])) for each in fleet] == [4 + SALT_TOKENS] * 2


@pytest.mark.parametrize(
    "traffic",
    [
        {"input_tokens": "uniform:1,9", "turns": 3},
        {"prefix_tokens": 30, "prefixes": 2, "turns": 2},
        {"tool_steps": 1, "subagents": 1, "tool_result_tokens": 9, "prefix_tokens": 10},
        {"text": str(ROOT / "docs/explain.md"), "input_tokens": 200},
    ],
)
def test_generated_prompts_keep_their_length_and_their_reuse_and_share_nothing_between_runs(
    serve, run, tmp_path, traffic
):
    trace, plain = generated(tmp_path, **traffic), serve()
    run(trace, plain, concurrency=1, fresh_cache=False)
    runs = [plain.requests, *twice(run, trace, serve())]
    original, first, second = ([words_of(x) for x in sorted(each, key=lambda x: x.request_id)] for each in runs)
    assert list(map(len, first)) == list(map(len, second)) == replay.load(trace)["input_tokens"].to_pylist()
    assert reuse(first) == pytest.approx(reuse(original), abs=SALT_TOKENS)
    assert reuse(first + second)[len(first) :] == pytest.approx(reuse(second), abs=2 * SALT_TOKENS)


@pytest.mark.parametrize("text", ["tell about cats", "word " * 50, "你好吗"])
def test_recorded_text_is_sent_whole_after_a_salt_of_one_size(serve, trace_of, run, text):
    runs = twice(run, trace_of(messages=[[{"role": "user", "content": text}]]), serve())
    first, second = (each[0].body["messages"][0]["content"] for each in runs)
    assert first != second
    assert first.split(" ", SALT_TOKENS)[-1] == second.split(" ", SALT_TOKENS)[-1] == text


def test_text_that_was_generated_for_a_log_of_lengths_keeps_its_length(serve, run, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"timestamp": 0, "input_length": 300, "output_length": 2, "hash_ids": [1]}\n')
    recipe = {"tokenizer": "words", "traffic": [{"source": str(tmp_path / "log.jsonl")}]}
    (first,), (second,) = twice(run, replay.compile_trace(recipe, tmp_path / "t.parquet"), serve())
    assert len(words_of(first)) == len(words_of(second)) == 300 and first.raw != second.raw


def test_a_salt_leads_whatever_a_template_may_put_first_and_each_text_to_embed(serve, trace_of, run):
    server, parts = serve(), json.dumps({"content": [{"type": "file", "file": {}}]})
    run(trace_of(messages=[[{"role": "user", "extra": parts}]], extra=TOOLS), server, salt="s")
    texts = trace_of(messages=[[{"role": "user", "content": text} for text in "ab"]], output_tokens=0)
    embedder = serve(lambda x: x.answer(200, {"data": [{}]}))
    run(texts, embedder, salt="s", endpoint="embeddings")
    body = server.requests[0].body
    assert body["tools"][0]["function"]["description"] == "s Finds."
    assert body["messages"][0]["content"] == [{"type": "text", "text": "s"}, {"type": "file", "file": {}}]
    assert embedder.requests[0].body["input"] == ["s a", "s b"]


def image_in(exchange):
    url = exchange.body["messages"][0]["content"][-1]["image_url"]["url"]
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGBA"), ("GIF", "P")])
@pytest.mark.parametrize("models", [VLLM, [{"id": "m"}]])
def test_an_image_has_other_pixels_in_each_run_and_the_same_within_one(serve, trace_of, run, models, kind, mode):
    saved = io.BytesIO()
    Image.frombytes("L", (48, 32), random.Random(1).randbytes(48 * 32)).convert(mode).save(saved, kind)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(saved.getvalue()).decode()}"
    parts = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": url}}]
    trace = trace_of(messages=[[{"role": "user", "content": "Look.", "extra": json.dumps({"content": parts})}]] * 2)
    images = [image_in(each) for requests in twice(run, trace, serve(models=models)) for each in requests]
    assert {(each.format, each.size) for each in images} == {(kind, (48, 32))}
    a, again, b, _ = (each.convert("RGB").tobytes() for each in images)
    assert a == again != b


def test_a_salt_is_no_difference_between_two_runs_but_going_without_one_is(serve, trace_of, run):
    trace, found = trace_of(2), []
    for server, options in (serve(), {}), (serve(), {}), (serve(models=VLLM), {}), (serve(), {"fresh_cache": False}):
        run(trace, server, engine="vllm", **options)
        found.append(RunMetadata.read(metadata_of(run.path)))
    assert [list(found[0].work_differences(other)) for other in found[1:]] == [[], [], ["fresh_cache"]]


def test_the_context_check_counts_the_salts_that_add_to_a_prompt(serve, trace_of, run, tmp_path):
    server, options = serve(models=[{"id": "m", "max_model_len": 22}]), {"endpoint": "completions", "concurrency": 1}
    run(generated(tmp_path), server, loop=True, duration_s=0.1, **options)
    run(trace_of(1, input_tokens=15), server, **options)
    for tokens, loop in (16, {}), (15, {"loop": True, "duration_s": 1}):
        with pytest.raises(replay.InputError, match="of salt"):
            run(trace_of(1, input_tokens=tokens), server, **options, **loop)


def test_rows_keep_their_own_cache_salts_and_are_new_by_their_text(serve, trace_of, run):
    trace = trace_of(extra=[json.dumps({"cache_salt": tenant}) for tenant in ("red", "blue")])
    first, second = twice(run, trace, serve(models=VLLM))
    assert [x.body["cache_salt"] for x in first + second] == ["red", "blue"] * 2
    assert words_of(first[0]) != words_of(second[0])
