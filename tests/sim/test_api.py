import json

import pytest

from replay.sim.child import simulated_server
from tests.sim.client import CHAT, COMPLETIONS, FREE, exchange, metrics, post, words

HELLO = {CHAT: {"messages": [{"role": "user", "content": "hello  there\nworld"}]}, COMPLETIONS: {"prompt": "a b c"}}


@pytest.fixture(scope="module")
def url():
    with simulated_server(**FREE, models=("base", "adapter")) as url:
        yield url


def cached(url, prompt, **body):
    return post(url, prompt=prompt, max_tokens=1, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("path", HELLO)
def test_a_stream_has_a_word_an_event_and_the_text_of_the_whole_reply(url, path):
    body = HELLO[path] | {"max_tokens": 9}
    with exchange(url, path, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        *lines, done = [line.removeprefix(b"data: ") for line in response.read().split(b"\n\n") if line]
    *events, last = map(json.loads, lines)
    choices = [event["choices"][0] for event in events]
    texts = [choice["delta"]["content"] if path == CHAT else choice["text"] for choice in choices]
    whole = post(url, path, **body)["choices"][0]

    assert [len(text.split()) for text in texts if text] == [1] * 9
    assert "".join(texts) == (whole["message"]["content"] if path == CHAT else whole["text"])
    assert (choices[-1]["finish_reason"], done) == ("length", b"[DONE]")
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (3, 9)


def test_a_stream_has_no_usage_unless_asked(url):
    with exchange(url, COMPLETIONS, {"prompt": "a", "stream": True}) as response:
        assert b"usage" not in response.read()


def test_the_text_depends_on_the_prompt_alone(url):
    with simulated_server(**FREE) as other:
        one, same, another = (post(u, prompt=p)["choices"] for u, p in [(url, "a"), (other, "a"), (url, "b")])
    assert one == same != another


@pytest.mark.parametrize(
    ("body", "tokens", "reason"),
    [
        ({"max_tokens": 1000, "ignore_eos": True}, 1000, "length"),
        ({"max_completion_tokens": 1000, "min_tokens": 1000}, 1000, "length"),
        ({"max_tokens": 1000, "min_tokens": 700}, 700, "stop"),
        ({"max_tokens": 1}, 1, "length"),
    ],
)
def test_length_follows_the_request(url, body, tokens, reason):
    reply = post(url, prompt="a", **body)
    assert len(reply["choices"][0]["text"].split()) == reply["usage"]["completion_tokens"] == tokens
    assert reply["choices"][0]["finish_reason"] == reason


def test_a_reply_that_is_not_forced_ends_by_itself(url):
    reply = post(url, prompt="a", max_tokens=1000)
    assert reply["usage"]["completion_tokens"] < 1000
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_text_parts_and_images_count_and_tool_calls_are_tolerated(url):
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "one two"}, {"type": "image_url", "image_url": {"url": "a"}}],
        },
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "three"},
    ]
    assert post(url, CHAT, messages=messages, tools=[])["usage"]["prompt_tokens"] == 3 + 256


def test_the_context_holds_its_last_token_and_no_more(url):
    prompt = words(262_140)  # nearly 2 MB
    assert post(url, prompt=prompt, max_tokens=4)["usage"]["total_tokens"] == 262_144
    assert "262144" in post(url, prompt=prompt, max_tokens=5, expect=400)["error"]["message"]
    post(url, prompt=words(262_144), expect=400)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b"{", 400, "not a valid request"),
        (CHAT, b"[]", 400, "Expected `object`"),
        (COMPLETIONS, b'{"prompt": "\xff"}', 400, "not a valid request"),
        (CHAT, {"messages": []}, 400, "`messages`"),
        (COMPLETIONS, HELLO[CHAT], 400, "`prompt`"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "n": 2}, 400, "$.n"),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "base, adapter"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(url, path, body, status, cause):
    with exchange(url, path, body) as response:
        assert response.status == status
        assert cause in json.load(response)["error"]["message"]


def test_it_lists_its_models_and_their_context(url):
    with exchange(url, "/v1/models") as response:
        models = [(m["id"], m["parent"], m["owned_by"], m["max_model_len"]) for m in json.load(response)["data"]]
    assert models == [("base", None, "replay-sim", 262_144), ("adapter", "base", "replay-sim", 262_144)]


def test_metrics_count_tokens(url):
    before = metrics(url)
    post(url, prompt=words(5), max_tokens=7)
    after = metrics(url)
    assert [after[key] - before[key] for key in ("prompt_tokens_total", "generation_tokens_total")] == [5, 7]


def test_the_cache_hits_whole_blocks_of_a_shared_start(url):
    assert cached(url, words(64, "x")) == 0
    assert cached(url, words(40, "x") + " " + words(40, "y")) == 32
    assert cached(url, words(64, "x")) == 48  # the last token is always computed
    assert cached(url, words(16, "z") + " " + words(64, "x")) == 0


def test_salts_and_models_share_no_cache(url):
    prompt = words(33, "s")
    scopes = [{}, {"cache_salt": "1"}, {"cache_salt": "2"}, {"model": "adapter"}]
    assert [cached(url, prompt, **scope) for scope in scopes * 2] == [0] * 4 + [32] * 4


def test_a_full_cache_evicts_what_was_least_recently_used():
    with simulated_server(**FREE, cache_tokens=64) as url:
        assert [cached(url, words(33, stem)) for stem in "abacab"] == [0, 0, 32, 0, 32, 0]


def test_only_the_same_image_is_found_in_the_cache(url):
    def cached_of(data):
        parts = [{"image_url": {"url": f"data:image/png;base64,{data}"}}, {"text": "what"}]
        usage = post(url, CHAT, messages=[{"role": "user", "content": parts}], max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_of(data) for data in ("QQ==", "Qg==", "QQ==")] == [0, 0, 256]


def test_rerank_gives_the_best_first_and_generates_nothing(url):
    before = metrics(url)
    reply = post(url, "/v1/rerank", query="a b", documents=["c", "d e", "f"], top_n=2)
    first, second = (result["relevance_score"] for result in reply["results"])
    after = metrics(url)
    assert first > second and reply["usage"]["prompt_tokens"] == 6
    assert [after[key] - before[key] for key in ("prompt_tokens_total", "generation_tokens_total")] == [6, 0]


def test_a_reply_takes_room_in_the_cache():
    with simulated_server(**FREE, cache_tokens=64) as url:
        cached(url, words(33))
        post(url, prompt="a", max_tokens=48, ignore_eos=True)
        assert cached(url, words(33)) == 16
