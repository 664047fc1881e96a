import gzip
import json
import random

import pytest
from msgspec.structs import astuple

from replay.wire import APIS, Reply, StreamError, message_in
from tests.mock import DONE, delta, event, usage

CHAT = APIS["chat"].decoder
CALL = {"function": {"arguments": "{"}}


def read(*chunks, asked=0):
    reply = Reply(CHAT, asked)
    for at_ns, chunk in enumerate(chunks):
        reply.feed(chunk, at_ns)
    reply.close(len(chunks))
    return reply


def counted(text, output, finish=None):
    counts = {"prompt_tokens": 4 if output else 0, "completion_tokens": output}
    return event({"choices": [{"text": text, "finish_reason": finish}], "usage": counts})


@pytest.mark.parametrize(
    "stream",
    [
        [delta(content="a"), delta("stop", content="b"), usage(2)],
        [delta(content="a"), counted("b", 2, "stop")],
        [counted("a", 1), counted("b", 2), DONE],
        [counted("a", 0), counted("b", 0), usage(2), DONE],
        [counted("a", 0), counted("b", 2), counted("", 0, "stop")],
    ],
)
def test_usage_counts_the_same_wherever_it_comes(stream):
    reply = read(*stream)
    assert (astuple(reply.usage)[:3], list(reply.chunk_ns), reply.whole_text()) == ((4, 2, None), [0, 1], "ab")


@pytest.mark.parametrize("count", [-1, 2**40, "3", True, None, [1]])
def test_a_count_that_is_no_count_is_left_out(count):
    assert astuple(read(usage(count), DONE).usage)[:3] == (4, None, None)


def test_usage_of_only_zeros_is_no_usage():
    assert astuple(read(counted("a", 0, "stop")).usage)[:3] == (None, None, None)


def test_only_events_with_output_have_a_time():
    empty = [delta(role="assistant", content=""), delta(content=None), delta(tool_calls=[]), b"data:\n\n", event({})]
    assert list(read(*empty, delta(content=[{"type": "text", "text": "a"}]), *empty, DONE).chunk_ns) == [5]


def test_reasoning_sent_under_both_names_counts_once():
    assert read(delta(reasoning="a", reasoning_content="a"), delta(content="b"), DONE).whole_text() == "ab"


def test_broken_text_is_mended_and_fails_nothing():
    def holding(text):
        return b'data: {"choices":[{"text":"' + text + b'","logprobs":-Infinity}]}\n\n'

    reply = read(holding(rb"\ud83d"), holding(rb"\ude00"), holding(b"\xff"), holding(rb"\ud83d"), DONE)
    assert reply.whole_text() == "😀\ufffd\ufffd"


def test_it_says_when_output_may_be_older_than_its_stamp():
    token = delta(content="a")
    assert [Reply(CHAT).feed(chunk, 1) for chunk in (token, delta(role="assistant") + token, usage(1) + DONE)] == [
        False
    ] * 3
    assert [Reply(CHAT).feed(token + more, 1) for more in (token, usage(1), b": ping\n\n", b"da")] == [True] * 4


@pytest.mark.parametrize(
    "failure",
    [
        {"error": {"message": "boom", "code": 500}},
        {"error": "boom", "error_type": "generation"},
        {"object": "error", "message": "boom"},
        {"detail": "boom"},
        {"choices": [], "x_groq": {"error": "boom"}},
        {"error": "Bad Request", "message": "boom"},
        {"error": {"message": json.dumps({"error": {"message": "boom"}})}},
    ],
)
def test_an_error_event_of_any_shape_fails_the_reply_with_its_message(failure):
    with pytest.raises(StreamError) as raised:
        read(delta("stop", content="a"), event(failure), DONE)
    assert message_in(raised.value.said) == "boom"


@pytest.mark.parametrize("seed", range(100))
def test_the_quick_way_for_plain_tokens_changes_nothing_or_does_what_the_general_one_does(seed):
    rng = random.Random(seed)
    plain = [delta(content="é"), delta(reasoning="r"), delta(content="", reasoning="r"), delta(tool_calls=[CALL])]
    plain += [event({"choices": [{"text": "t"}]})]
    others = [delta(content=""), delta("stop", content="a"), counted("a", 1), DONE, b": ping\n\n", b"\n", b"id: 1\n"]
    quick, general = Reply(CHAT), Reply(CHAT)
    for _ in range(10):
        pool = rng.choice([plain, plain * 5 + others])
        chunks = [b"".join(rng.choices(pool, k=rng.choice([1, 1, 3]))) for _ in range(rng.randint(1, 5))]
        times = [rng.randrange(10**9) for _ in chunks]
        followed = [index for index, each in enumerate(map(general.feed, chunks, times)) if each]
        merged = quick.feed_plain(chunks, times)
        if merged is None:
            merged = [index for index, each in enumerate(map(quick.feed, chunks, times)) if each]
        assert merged == followed
    for name in ("chunk_ns", "first_answer_ns", "text", "usage", "finish_reason", "done"):
        assert getattr(quick, name) == getattr(general, name)


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_reply_that_the_server_gave_up_is_no_success(reason):
    with pytest.raises(StreamError, match=reason):
        read(delta(content="a"), delta(reason), DONE)


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "aborted", "never heard of"])
def test_an_unknown_finish_reason_is_a_success_only_on_a_reply_of_full_length(reason):
    stream = delta(content="a"), delta(reason), usage(3), DONE
    assert read(*stream, asked=3).finish_reason == reason
    with pytest.raises(StreamError, match=reason):
        read(*stream, asked=4)


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos_token", "tool_calls"])
def test_a_model_may_end_a_reply_early(reason):
    assert read(delta(content="a"), delta(reason), usage(1), DONE, asked=9).finish_reason == reason


def test_an_error_event_with_no_data_fails_the_reply():
    with pytest.raises(StreamError, match="error event"):
        read(delta(content="a"), b"event: error\n\n", DONE)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"prompt_cache_hit_tokens": 3}, (4, 9, 3, None)),
        ({"reasoning_tokens": 5}, (4, 9, None, 5)),
        ({"completion_tokens_details": {"reasoning_tokens": 5}, "total_tokens": 13}, (4, 9, None, 5)),
        ({"completion_tokens_details": {"reasoning_tokens": 5}, "total_tokens": 18}, (4, 14, None, 5)),
    ],
)
def test_each_makers_usage_is_read_to_mean_the_same(counts, expected):
    assert astuple(read(usage(9, **counts), DONE).usage) == expected


@pytest.mark.parametrize(("tokens", "stamps"), [(1, [1]), (3, [1, 2, 3]), (4, [1, 2, 3, 4]), (40, [1])])
def test_events_with_no_text_are_tokens_only_if_the_count_misses_just_them(tokens, stamps):
    blank = delta(content="")
    reply = read(delta(role="assistant"), delta(content="a"), blank, blank, delta("length"), usage(tokens), DONE)
    assert (list(reply.chunk_ns), reply.last_ns) == (stamps, stamps[-1])


@pytest.mark.parametrize(("sizes", "first"), [([20, 20, 20], 20), ([1, 20, 20, 19], 1), ([1, 1, 1], None)])
def test_the_first_events_part_of_the_tokens_goes_by_its_text(sizes, first):
    assert read(*(delta(content=" the" * size) for size in sizes), usage(sum(sizes)), DONE).first_chunk_tokens == first


def test_a_compressed_body_is_described_and_not_printed():
    assert "compressed" in message_in(gzip.compress(b'{"error": "boom"}'))


def test_an_error_within_a_choice_fails_the_reply():
    with pytest.raises(StreamError):
        read(delta(content="a"), event({"choices": [{"finish_reason": "stop", "error": {"message": "no"}}]}), DONE)


@pytest.mark.parametrize(("prompt", "whole"), [(100, 100), (20, 100)])
def test_cached_tokens_are_a_part_of_the_prompt_even_where_they_are_counted_apart(prompt, whole):
    counts = read(delta(content="a"), usage(1, prompt, cached_tokens=80), DONE).usage
    assert (counts.input_tokens, counts.cached_tokens) == (whole, 80)
