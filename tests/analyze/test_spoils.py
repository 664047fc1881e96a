"""Each row of `SPOILS` both ways: what it withholds, and what still compares."""

import pytest
from pytest import approx

import replay
from replay.analyze.findings import Code
from replay.analyze.report import report_on
from replay.analyze.runs import read_runs
from replay.analyze.slo import Slo
from replay.analyze.spoils import SPOILS
from replay.render.report import attainment_sentence
from tests.analyze.results import ns, row, write

TTFT, TPOT, ITL, E2E, OUTPUT = KEYS = (
    "median_ttft_ms",
    "median_tpot_ms",
    "median_itl_ms",
    "median_e2el_ms",
    "output_throughput",
)


def run(columns=lambda slower: {}, slower=1):
    """Replies of 40 tokens, one every 20 ms from 500 ms on. A slower server takes so many times as long over all."""
    plain = {"ttft": 500 * slower, "gap": 20 * slower, "tokens": 40, "input_tokens": 1000}
    return [row(i, due=300 * slower * i, **plain | columns(slower)) for i in range(60)]


def at(slower, times):
    return [slower * ms for ms in times]


FOUR_AN_EVENT = range(500, 1300, 80)
# For each code: a server's oddity, the figures that are then null, and those that compare only with its like.
CASES = {
    "burst_delivery": (
        lambda x: {"at": [x * (880 + 400 * (k // 20)) + k / 100 for k in range(40)]},
        {TPOT, ITL},
        set(),
    ),
    "client_lag": (
        lambda x: {"at": at(x, [500, *(540 + 40 * (k // 2) for k in range(38)), 1280]), "stamp_error": 45 * x},
        {ITL},
        set(),
    ),
    "unknown_tpot": (lambda x: {"at": at(x, range(500, 1290, 10))}, {TPOT}, set()),
    "no_usage": (lambda x: {"at": at(x, FOUR_AN_EVENT), "server_output_tokens": None}, {TPOT, OUTPUT}, {ITL}),
    "held_tokens": (
        lambda x: {"at": at(x, range(820, 1300, 20)), "finish_reason": "tool_calls", "first_call_ns": 0},
        {TTFT, TPOT, ITL},
        set(),
    ),
    "hidden_tokens": (lambda x: {"at": at(x, range(900, 1300, 20)), "first_chunk_tokens": 2}, {TPOT}, set()),
    "shared_events": (lambda x: {"at": at(x, FOUR_AN_EVENT), "first_chunk_tokens": 4}, set(), {ITL}),
    "length_mismatch": (lambda x: {"tokens": 20, "output_tokens": 40, "finish_reason": "stop"}, set(), {E2E, OUTPUT}),
    "prompt_mismatch": (lambda x: {"server_input_tokens": 300}, set(), {TTFT, E2E, OUTPUT}),
    "warm_cache": (lambda x: {"cached_tokens": 992}, set(), {TTFT, E2E, OUTPUT}),
}


@pytest.fixture
def diff(tmp_path):
    return lambda a, b, **options: replay.diff(write(tmp_path / "a", a), write(tmp_path / "b", b), **options)


def test_every_row_has_its_case():
    elsewhere = {"other_traffic", "cancelled", "retries"}  # in test_account.py and test_over_time.py
    assert CASES.keys() | elsewhere == SPOILS.keys()


@pytest.mark.parametrize("code", CASES)
def test_a_report_nulls_what_is_untrue_and_lists_what_is_spoiled(tmp_path, code):
    oddity, untrue, not_comparable = CASES[code]
    summary = replay.summarize(write(tmp_path / "r", run(oddity)))
    assert {key for key in KEYS if summary[key] is None} == untrue
    listed = untrue if code in ("shared_events", "no_usage") else untrue | not_comparable  # a note lists nothing
    assert {key: summary["spoiled"][key] for key in KEYS if key in summary["spoiled"]} == dict.fromkeys(listed, code)


@pytest.mark.parametrize("code", CASES)
@pytest.mark.parametrize("odd_side", "ab")
def test_a_spoiled_figure_gets_no_verdict_and_passes_no_gate_while_the_others_do(diff, code, odd_side):
    oddity, untrue, not_comparable = CASES[code]
    a, b = (run(oddity), run(slower=5)) if odd_side == "a" else (run(), run(oddity, slower=5))
    found = diff(a, b, max_regression=[f"{key}=9000%" for key in KEYS])
    spoiled = {key for key in KEYS if found["metrics"][key]["reason"] in CASES}
    assert spoiled == untrue | not_comparable
    assert {key for key in KEYS if found["metrics"][key]["verdict"] == "worse"} == set(KEYS) - spoiled
    assert (found["gate"]["state"], found["gate"]["passed"]) == ("inconclusive", False)


@pytest.mark.parametrize("code", CASES)
def test_sides_that_did_the_same_work_compare_in_all_that_is_true(diff, code):
    oddity, untrue, _ = CASES[code]
    metrics = diff(run(oddity), run(oddity, slower=3))["metrics"]
    assert {key for key in KEYS if metrics[key]["verdict"] == "worse"} == set(KEYS) - untrue


@pytest.mark.parametrize("code", CASES)
def test_a_spoiled_point_wins_no_comparison_unless_all_are_alike(tmp_path, code):
    oddity, untrue, not_comparable = CASES[code]
    odd, plain = write(tmp_path / "odd", run(oddity)), write(tmp_path / "plain", run(slower=3))
    found, spoiled = replay.compare([odd, plain]), untrue | not_comparable
    assert found["best"]["name"] == ("plain" if OUTPUT in spoiled else "odd")
    assert found["configurations"][0]["points"][0]["on_frontier"] is spoiled.isdisjoint({TPOT, OUTPUT})
    best = replay.compare([odd, write(tmp_path / "alike", run(oddity, slower=3))])["best"]
    assert (best and best["name"]) == (None if OUTPUT in untrue else "odd")


@pytest.mark.parametrize(
    "code", [code for code, (_, untrue, _) in CASES.items() if TPOT in untrue and code != "hidden_tokens"]
)
def test_an_untrue_figure_meets_no_slo_but_the_others_can(tmp_path, code):
    path = write(tmp_path / "r", run(CASES[code][0]))
    assert [replay.summarize(path, slo=slo)["slo_attainment"] for slo in ("tpot=1s", "e2e=5s")] == [0, 1]
    assert replay.compare(path, slo="tpot=1s")["best"] is None


def test_a_few_buffered_replies_are_left_out_and_the_rest_stand(tmp_path):
    rows = [*run()[:45], *run(CASES["burst_delivery"][0])[45:]]
    summary = replay.summarize(write(tmp_path / "r", rows))
    assert (summary["min_tpot_ms"], summary["min_itl_ms"], summary["spoiled"]) == (approx(20), approx(20), {})


def test_itl_comes_only_from_reads_whose_stamps_are_true(tmp_path):
    times = [500 + 20 * (k + (k % 10 == 4)) for k in range(40)]  # every tenth token is read with the next
    rows = run(lambda _: {"at": times, "stamp_error": 150})
    summary = replay.summarize(write(tmp_path / "r", rows, {"client": {"transport": "kernel"}}))
    assert (summary["min_itl_ms"], summary["max_itl_ms"], summary["spoiled"]) == (approx(20), approx(20), {})
    assert replay.summarize(write(tmp_path / "r", rows, {"client": {"transport": "aiohttp"}}))[ITL] is None


def test_uncounted_replies_with_an_event_for_each_token_lose_nothing(tmp_path):
    summary = replay.summarize(write(tmp_path / "r", run(lambda _: {"server_output_tokens": None})))
    assert (summary[TPOT], summary["spoiled"]) == (approx(20), {})


def test_an_slo_is_held_against_the_highest_tpot_that_hidden_tokens_allow(tmp_path):
    hidden = run(CASES["hidden_tokens"][0])  # 20 ms between events
    path = write(tmp_path / "hidden", hidden)
    assert [replay.summarize(path, slo=slo)["slo_attainment"] for slo in ("tpot=15ms", "tpot=21ms")] == [0, 1]
    assert [bool(replay.compare(path, slo=slo)["best"]) for slo in ("tpot=15ms", "tpot=21ms")] == [False, True]

    quick_start = run(lambda _: {"at": range(100, 500, 20), "first_chunk_tokens": 2})
    few_waited_long = write(tmp_path / "shared", [*quick_start[:50], *hidden[50:]])
    assert replay.summarize(few_waited_long, slo="tpot=15ms")["slo_attainment"] == 1


def test_a_reply_that_can_hide_only_some_of_its_extra_tokens_has_no_tpot_either(tmp_path):
    quick_start = run(lambda _: {"at": range(100, 500, 20), "first_chunk_tokens": 2})
    rows = [*run(CASES["hidden_tokens"][0])[:40], *quick_start[40:50], *run()[50:]]
    summary = replay.summarize(write(tmp_path / "r", rows))
    assert (summary["samples"]["tpot"], summary["min_tpot_ms"]) == (10, approx(20))


def test_a_server_that_counts_accepted_tokens_hides_none(tmp_path):
    counted = {"server_metrics": {"counted": {"drafts": 1200, "accepted_tokens": 1200}}}
    summary = replay.summarize(write(tmp_path / "r", run(CASES["hidden_tokens"][0]), counted))
    assert (summary[TPOT], summary["spoiled"]) == (approx(10), {})


# Columns, what the run asked of its server, and whether the server then did less than that.
LESS_WORK = {
    "cut prompts": ("prompt_mismatch", CASES["prompt_mismatch"][0], {}, True),
    "a better tokenizer": ("prompt_mismatch", lambda _: {"server_input_tokens": 800}, {}, False),
    "forced replies that end early": ("length_mismatch", CASES["length_mismatch"][0], {"forces_length": True}, True),
    "free replies that end early": ("length_mismatch", CASES["length_mismatch"][0], {"forces_length": False}, False),
    "a salt that was ignored": ("warm_cache", CASES["warm_cache"][0], {"fresh_cache": "cache_salt"}, True),
    "a cache that was left warm": ("warm_cache", CASES["warm_cache"][0], {}, False),
}


@pytest.mark.parametrize("case", LESS_WORK)
def test_a_server_that_did_less_than_it_was_asked_passes_no_slo_gate(tmp_path, case):
    code, columns, asked, did_less = LESS_WORK[case]
    path = write(tmp_path / "r", run(columns), {"server": asked})
    report = report_on(path, read_runs(path), Slo.parse("e2e=5s"))
    assert report.audit.has(Code(code)) and report.figures.slo_attainment == 1
    assert report.meets(0.99) is not did_less
    assert (code in attainment_sentence(report, 0.99)) is did_less
    assert report_on(path, read_runs(path), Slo.parse("tpot=1s")).meets(0.99)
    assert ("at least" in replay.compare(path, slo="e2e=5s", target_rate=10)["conclusion"]) is did_less


def test_speculative_decoding_is_no_hidden_reasoning(diff):
    quicker = run(lambda _: {"at": range(500, 780, 20), "first_chunk_tokens": 1, "first_answer_ns": ns(0)})
    assert diff(run(), quicker)["metrics"][TPOT]["verdict"] == "better"
