"""Each warning on both sides: runs that deserve it, and near misses that do not."""

import numpy as np
import pytest

from tests.analyze.results import failed, ns, row, summarize, unsent, write

LENGTHS = np.random.default_rng(0).integers(5, 400, 200).tolist()


def run(each=lambda i: {}, n=200, **same):
    return [row(i, **same | each(i)) for i in range(n)]


def counted(server, **same):
    """Prompts of many lengths, which the server counts as given."""
    return run(lambda i: {"input_tokens": LENGTHS[i], "server_input_tokens": round(server(LENGTHS[i]))}, **same)


def cached(hit, prefix=lambda i: 0, length=lambda i: LENGTHS[i]):
    """Prompts in a template of 30 tokens, of which the first 24 are always cached."""
    return run(
        lambda i: {
            "input_tokens": length(i),
            "server_input_tokens": length(i) + 30,
            "prefix_tokens": prefix(i),
            "cached_tokens": 24 + hit(i),
        }
    )


def bursts(every_ms, size, tokens=40):
    return [100 + every_ms * (k // size) + 0.01 * (k % size) for k in range(tokens)]


TOOLS = '{"tools": [{"function": {"description": "%s"}}]}' % ("Looks it up. " * 100)


def ending(i, after_ms, events):
    """A reply of 40 tokens whose response ends so long after its last event."""
    at = [100 + 10 * k for k in range(events)]
    return {"tokens": 40, "at": at, "end_ns": ns(100 * i + at[-1] + after_ms)}


CLEAN = {
    "a slow end after the last token": run(lambda i: ending(i, 300, events=40)),
    "tokens held back into fewer events": run(lambda i: ending(i, 15, events=20)),
    "a plain run": run(),
    "one request": run(n=1),
    "the stamp bound of a calm run": run(stamp_error=3, ttft=5, gap=2),
    "hiccups": run(lambda i: {"stamp_error": 15, "lag": 12} if i % 20 == 0 else {}, ttft=20),
    "one hiccup while every stream is open": run(n=30, due=0, stamp_error=14, ttft=20, tokens=200),
    "hiccups in half the replies": run(lambda i: {"stamp_error": 9 * (i % 2)}, ttft=40),
    "a little lag beside a long TTFT": run(lag=8, ttft=3000),
    "one late send in hundreds": run(lambda i: {"lag": 30 * (i == 7)}),
    "a long wait for a slot": run(wait=2000),
    "four tokens an event": run(at=range(100, 500, 40), tokens=40, first_chunk_tokens=4),
    "a very fast server": run(ttft=2, gap=0.2, tokens=100, stamp_error=0.05),
    "one-token and two-token replies": run(lambda i: {"tokens": 1 + i % 2, "at": [100]}),
    "a few held-back characters": run(lambda i: {"at": [100, 300] if i % 50 == 0 else None}, tokens=40),
    "a template on tiny prompts": run(input_tokens=2, server_input_tokens=75),
    "a template on any prompt": counted(lambda length: length + 42),
    "a template on each turn": run(lambda i: {"session_id": 0, "turn": i, "server_input_tokens": 130 + 12 * i}, n=40),
    "tools": run(extra=TOOLS, server_input_tokens=650),
    "two templates": run(
        lambda i: {"endpoint": "completions", "input_tokens": 300} if i % 2 else {"server_input_tokens": 150}
    ),
    "a cached template": cached(lambda i: 0),
    "chance tokens": cached(lambda i: 6 + i % 4),
    "the trace's own reuse": cached(lambda i: 512 * (i > 0), lambda i: 512 * (i > 0), lambda i: 520),
    "a prefix whose users swapped places": cached(lambda i: 512 * (1 - i % 2), lambda i: 512 * (i % 2), lambda i: 600),
    "reuse that the trace rounded down": cached(lambda i: 85, lambda i: 64, lambda i: 100),
    "a hit on the previous reply": run(lambda i: {"session_id": i // 2, "turn": i % 2, "cached_tokens": 80 * (i % 2)}),
}

WARNED = {
    "half the tokens had no text": ("silent_tokens", run(lambda i: ending(i, 200, events=20))),
    "nothing came": ("length_mismatch no_usage", run(at=[], server_output_tokens=None, finish_reason=None)),
    "a stall of sends": ("client_lag", run(lambda i: {"lag": 200 * (i == 7)}, ttft=9000)),
    "a stall of reads": ("client_lag", run(lambda i: {"stamp_error": 190 if i == 7 else 1})),
    "a stall before a failure": ("errors client_lag", [*run(), failed(200, lag=200)]),
    "frequent late sends": ("client_lag", run(lambda i: {"lag": 40 * (i % 20 == 0)})),
    "steady lag": ("client_lag", run(lag=8, ttft=40)),
    "steadily late reads": ("client_lag", run(stamp_error=12, ttft=40, gap=20)),
    "merged stamps": ("client_lag", run(at=bursts(15, 3), tokens=40, stamp_error=15)),
    "replies read whole by a late client": ("client_lag", run(at=[300] * 20, stamp_error=250)),
    "a buffered reply": ("burst_delivery", run(ttft=1500, gap=0.1, tokens=200)),
    "a reply in one event": ("burst_delivery", run(at=[900], tokens=12)),
    "a reply in few events": ("burst_delivery", run(at=[500, 900, 1300], tokens=120, first_chunk_tokens=40)),
    "a proxy that flushes in blocks": ("burst_delivery", run(at=bursts(100, 10), tokens=40, stamp_error=3)),
    "a buffering proxy and a hiccup": ("burst_delivery", run(at=[900] * 20, stamp_error=12)),
    "one short reply": ("length_mismatch", run(lambda i: {"output_tokens": 20 + (i == 3)})),
    "long replies": ("length_mismatch", run(output_tokens=10)),
    "no usage": ("no_usage", run(server_output_tokens=None, server_input_tokens=None)),
    "no usage and few events": ("no_usage", run(server_output_tokens=None, output_tokens=80)),
    "no usage and an early stop": (
        "length_mismatch no_usage",
        run(server_output_tokens=None, output_tokens=80, finish_reason="stop"),
    ),
    "one prompt cut": ("prompt_mismatch", counted(lambda length: 300 if length == max(LENGTHS) else length + 20)),
    "a coarser tokenizer": ("prompt_mismatch", counted(lambda length: 0.92 * length + 35)),
    "a finer tokenizer": ("prompt_mismatch", counted(lambda length: 1.15 * length + 5)),
    "much longer prompts": ("prompt_mismatch", run(input_tokens=1000, server_input_tokens=1300)),
    "a second replay": ("warm_cache", cached(lambda i: LENGTHS[i] + 5)),
    "a second replay of short prompts": ("warm_cache", cached(lambda i: 17, length=lambda i: 12)),
    "a cache that kept a fifth": ("warm_cache", cached(lambda i: LENGTHS[i] * (i % 5 == 0))),
    "a second replay with shared prefixes": (
        "warm_cache",
        cached(lambda i: 600, lambda i: 512 * (i > 0), lambda i: 600),
    ),
    "a second replay of unknown reuse": ("warm_cache", cached(lambda i: 200, lambda i: None, lambda i: 200)),
    "a failure": ("errors", [*run(), failed(200)]),
    "the rest of a failed conversation": ("errors", [*run(), failed(200), unsent(201, session_id=200, turn=1)]),
    "the rest of a good conversation": ("errors partial", [*run(), failed(200), unsent(201, session_id=5, turn=1)]),
    "an interrupted request": ("partial", [*run(), failed(200, "interrupted")]),
}


@pytest.fixture
def warnings(tmp_path):
    def of(rows, **metadata):
        summary = summarize(write(tmp_path / "result.parquet", rows, metadata or None))
        return {warning["code"]: warning["message"] for warning in summary["warnings"]}

    return of


@pytest.mark.parametrize("case", CLEAN)
def test_a_sound_run_has_no_warning(warnings, case):
    assert warnings(CLEAN[case]) == {}


@pytest.mark.parametrize("case", WARNED)
def test_a_fault_raises_its_own_warning_and_no_other(warnings, case):
    codes, rows = WARNED[case]
    assert list(warnings(rows)) == codes.split()


@pytest.mark.parametrize(
    ("client", "advice"),
    [
        ({"busy": 0.95, "workers": 2, "cores": 8}, "`--workers 4` would do."),
        ({"busy": 1.0, "workers": 2, "cores": 2}, "`--ray`"),
        ({"busy": 0.1, "workers": 1, "cores": 8}, "more workers would not help: it was stalled"),
        ("not a table", "`--workers 2`"),
    ],
)
def test_client_lag_says_how_many_workers_would_do(warnings, client, advice):
    assert advice in warnings(run(lag=200), client=client)["client_lag"]


def test_length_mismatch_gives_the_counts(warnings):
    message = warnings(run(lambda i: {"output_tokens": 30 if i < 7 else 20}, n=10))["length_mismatch"]
    assert "7 of 10 replies" in message and "200 tokens came for 270 asked" in message


def test_a_salt_explains_longer_prompts(warnings):
    rows = run(server_input_tokens=260)
    assert list(warnings(rows)) == ["prompt_mismatch"]
    assert warnings(rows, settings={"salt": "word " * 100}) == {}


def test_the_clients_own_errors_are_blamed_on_it(warnings):
    assert "client's fault" in warnings([failed(0, "client_error")])["errors"]
    assert "client's fault" not in warnings([failed(0)])["errors"]


def test_errors_say_when_the_server_stopped_answering(warnings):
    good = [row(i) for i in range(20)]  # the last ends at 2.19 s
    died = warnings([*good, *(failed(i, error="HTTP 500: it broke") for i in range(20, 40))])["errors"]
    assert "with http_error 500: it broke. Nothing succeeded after 2.19 s, and 18 that were sent later failed" in died
    came_back = [*good, *map(failed, range(20, 40)), row(40)]
    too_few = [*good, *map(failed, range(20, 31))]
    our_fault = [*good, *(failed(i, "client_error") for i in range(20, 40))]
    for rows in (came_back, too_few, our_fault):
        assert "Nothing succeeded" not in warnings(rows)["errors"]


def test_a_stopped_run_is_partial_even_if_every_row_finished(warnings):
    assert "the disk is full" in warnings(run(), stopped={"reason": "x", "message": "the disk is full"})["partial"]
    assert warnings(run(), stopped=None) == {}


@pytest.mark.parametrize(
    "rows", [run(cached_tokens=None), cached(lambda i: 99 * (i > 0), lambda i: None, lambda i: 99)]
)
def test_an_unknown_cache_state_is_a_note_and_no_warning(tmp_path, rows):
    summary = summarize(write(tmp_path / "result.parquet", rows))
    assert (summary["cache"], summary["warnings"]) == ("unknown", [])
    assert "cache state is unknown" in summary["notes"][0]


def test_tokens_that_share_events_get_a_note(tmp_path):
    packed, single = (summarize(write(tmp_path / "r", run(lambda i, n=n: ending(i, 0, n)))) for n in (20, 40))
    assert "2.0 tokens an event" in packed["notes"][0] and not single["notes"]


def test_a_reply_of_no_tokens_misses_the_slo(tmp_path):
    rows = [row(0), row(1, at=[], server_output_tokens=1), row(2, at=[], server_output_tokens=None)]
    assert summarize(write(tmp_path / "r", rows), slo="ttft=1s")["slo_attainment"] == 2 / 3


@pytest.mark.parametrize(
    ("client", "said"),
    [
        ({"proxy": True}, "a proxy"),
        ({"unstamped_reads": 7}, "7 reads had no time"),
        ({"transport": "aiohttp"}, "0.5 ms"),
    ],
)
def test_what_stood_between_the_server_and_the_stamps_is_noted(tmp_path, client, said):
    assert said in summarize(write(tmp_path / "r", run(), {"client": client}))["notes"][0]


def test_a_template_explains_longer_prompts_only_on_an_api_that_has_one(warnings):
    longer = {"input_tokens": 128, "server_input_tokens": 205}
    assert warnings(run(**longer)) == {}
    assert list(warnings(run(**longer, endpoint="completions"))) == ["prompt_mismatch"]
    assert list(warnings(run(**longer), settings={"endpoint": "completions"})) == ["prompt_mismatch"]
