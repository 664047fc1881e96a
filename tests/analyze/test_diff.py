import json

import numpy as np
import pytest
from pytest import approx

import replay
from replay.analyze.diff import statistics
from replay.errors import InputError
from tests.analyze.results import failed, row, summarize, unsent, varied, write


@pytest.fixture
def compare(tmp_path):
    """Diffs two lists of rows."""

    def of(a, b, metadata=(None, None), **options):
        paths = [write(tmp_path / name, *side) for name, *side in zip(("a.pq", "b.pq"), (a, b), metadata, strict=True)]
        return json.loads(json.dumps(replay.diff(*paths, **options), allow_nan=False))

    return of


@pytest.fixture
def repeats(tmp_path):
    """Diffs two folders, with one run for each slow-down given."""

    def of(a, b, n=60):
        for name, factors in ("a", a), ("b", b):
            for index, factor in enumerate(factors):
                write(tmp_path / name / f"{index}.parquet", varied(n, slower=factor, noise=0))
        return replay.diff(tmp_path / "a", tmp_path / "b")

    return of


def verdicts(document):
    return {metric["verdict"] for metric in document["metrics"].values()}


def failing(rows, share, status="timeout"):
    """The rows, with the slowest of them failed."""
    cut = np.quantile([each["first_token_ns"] - each["sent_ns"] for each in rows], 1 - share)
    return [
        failed(each["request_id"], status) if each["first_token_ns"] - each["sent_ns"] > cut else each for each in rows
    ]


def test_identical_results_show_no_change_in_any_row_order(compare):
    document = compare(varied(), varied()[::-1], max_regression=["p99_ttft_ms=0%"])
    assert verdicts(document) == {"unclear"}
    assert {metric["change"] for key, metric in document["metrics"].items() if "median" in key} <= {0, None}
    assert (document["same_requests"], document["same_schedule"], document["warnings"]) == (True, True, [])
    assert document["gate"]["passed"] and document["pairs"]["moved_most"] == []


def test_two_runs_of_one_set_up_show_no_regression(compare):
    assert verdicts(compare(varied(seed=1, noise=0.1), varied(seed=2, noise=0.1, slower=1.01))) == {"unclear"}


@pytest.mark.parametrize(
    ("factor", "verdict", "said"),
    [
        (1.5, "worse", "B was worse in median TTFT"),
        (0.6, "better", "B was better in median TTFT"),
        (1.3, "unclear", "B differed in median TTFT (+"),
        (0.75, "unclear", "no verdict"),
        (1.04, "unclear", "no clear difference"),
    ],
)
def test_one_run_a_side_says_what_happened_and_needs_more_than_drift_for_a_verdict(
    compare, tmp_path, factor, verdict, said
):
    document = compare(varied(seed=1), varied(seed=2, slower=factor))
    metric = document["metrics"]["mean_ttft_ms"]
    assert (metric["verdict"], metric["a"]) == (verdict, summarize(tmp_path / "a.pq")["mean_ttft_ms"])
    assert factor - 1.02 < metric["low"] < metric["change"] < metric["high"] < factor - 0.98
    assert "run-to-run variation" in document["notes"][0] and said in document["conclusion"]


def test_in_one_run_a_few_slow_requests_give_a_weak_percentile_no_verdict(compare):
    metric = compare([row(i) for i in range(60)], [row(i, ttft=100 if i % 6 else 190) for i in range(60)])["metrics"]
    assert (metric["p99_ttft_ms"]["verdict"], metric["p99_ttft_ms"]["reason"]) == ("unclear", "one run a side")


def test_a_slow_spell_in_one_block_is_not_a_verdict(compare):
    metric = compare([row(i) for i in range(200)], [row(i, ttft=300 if i < 20 else 100) for i in range(200)])
    metric = metric["metrics"]["mean_ttft_ms"]
    assert (metric["change"], metric["verdict"]) == (approx(0.2), "unclear")


def test_lower_throughput_is_worse(compare):
    a, b = ([row(i, due=step * i) for i in range(100)] for step in (100, 160))
    metrics = compare(a, b, slo="ttft=1s")["metrics"]
    assert metrics["output_throughput"]["verdict"] == metrics["request_goodput"]["verdict"] == "worse"


def test_too_few_rows_or_a_zero_baseline_give_no_interval(compare):
    few = compare(varied(8), varied(8, slower=2))["metrics"]
    zero = compare(varied(), [row(i, wait=50) for i in range(200)])["metrics"]
    for metric in few["mean_ttft_ms"], few["mean_itl_ms"], few["output_throughput"], zero["mean_wait_ms"]:
        assert (metric["low"], metric["high"], metric["verdict"]) == (None, None, "unclear")
    assert (few["mean_ttft_ms"]["change"], zero["mean_wait_ms"]["change"]) == (approx(1), None)


def test_jitter_of_the_wait_is_no_regression(compare):
    a, b = ([row(i, wait=wait) for i in range(50)] for wait in (0.05, 0.4))
    assert verdicts(compare(a, b)) == {"unclear"}


def test_a_p99_of_fifty_samples_is_marked(compare):
    metrics = compare(varied(50), varied(50))["metrics"]
    assert (metrics["p99_ttft_ms"]["weak"], metrics["median_ttft_ms"]["weak"]) == (True, False)


def test_repeats_use_welchs_t_on_log_values(repeats):
    from scipy import stats

    a, b = [1, 1.01, 0.99], [1.04, 1.06, 1.05, 1.03]
    document = repeats(a, b)
    metric = document["metrics"]["median_ttft_ms"]
    expected = np.expm1(stats.ttest_ind(np.log(b), np.log(a), equal_var=False).confidence_interval())
    assert [metric["low"], metric["high"]] == approx(expected, abs=1e-6)
    assert (document["method"], metric["verdict"]) == ("welch", "worse")


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([1, 1, 1], [1, 1, 1], "unclear"),
        ([1, 1, 1], [1.03, 1.03, 1.03], "worse"),
        ([1, 1.001, 0.999], [1.015, 1.016, 1.014], "unclear"),  # certain, but under 2%
        ([1, 1.2, 0.8], [1.1, 1.3, 0.9], "unclear"),
        ([1, 1.01, 0.99], [1.03, 1.04, 1.02], "unclear"),  # p is 0.02, which Holm's correction does not pass
        ([1, 1], [1.03, 1.03], "unclear"),  # two runs count as one
        ([1, 1], [1.5, 1.5, 1.5], "worse"),
    ],
)
def test_repeats_need_significance_and_a_least_change(repeats, a, b, verdict):
    assert repeats(a, b)["metrics"]["median_ttft_ms"]["verdict"] == verdict


def test_holm_steps_down():
    assert statistics.holm({"x": 0.01, "y": 0.04, "z": 0.03}) == approx({"x": 0.03, "y": 0.06, "z": 0.06})


def test_resampled_quantiles_are_those_of_the_blocks_drawn():
    blocks = np.random.default_rng(0).integers(0, 300, (statistics.BLOCKS, 33)).astype(float)
    draws = statistics.block_draws(0)[:20]
    found = statistics.resampled_quantiles(draws, [np.unique(each, return_counts=True) for each in blocks], [0.5, 0.99])
    expected = [np.quantile(blocks.repeat(counts, axis=0), [0.5, 0.99], method="inverted_cdf") for counts in draws]
    assert found.T.tolist() == np.array(expected).tolist()


@pytest.mark.parametrize("status", ["timeout", "interrupted"])
@pytest.mark.parametrize("factor", [1, 0.7])
def test_a_side_cannot_win_by_losing_its_slow_requests(compare, factor, status):
    whole, holed = varied(), failing(varied(slower=factor), 0.2, status)
    document = compare(whole, holed, max_regression=["p99_ttft_ms=5%"])
    assert "better" not in verdicts(document) and not document["gate"]["passed"]
    assert document["metrics"]["p99_ttft_ms"]["change"] == approx(factor - 1, abs=1e-6)
    assert "worse" not in verdicts(compare(holed, whole))


def test_one_failure_in_the_baseline_hides_no_regression(compare):
    document = compare([*varied()[:-1], failed(199)], varied(slower=1.5), max_regression=["mean_ttft_ms=5%"])
    assert not document["gate"]["passed"]


def test_a_side_that_failed_everything_does_not_pass(compare):
    document = compare(varied(), map(failed, range(200)), max_regression=["mean_ttft_ms=5%"])
    assert not document["gate"]["passed"] and document["b"]["errors"][0]["count"] == 200


@pytest.mark.parametrize(("limit", "passed"), [("mean_ttft_ms=10%", False), ("mean_ttft_ms=25%", True)])
def test_the_gate_trips_past_its_limit_and_changes_no_verdict(compare, limit, passed):
    gated = compare(varied(), varied(slower=1.2), max_regression=["output_throughput=1%", limit])
    assert gated["gate"]["passed"] is passed
    assert gated["metrics"] == compare(varied(), varied(slower=1.2))["metrics"]


def test_a_gate_with_too_little_to_judge_says_so(compare):
    gate = compare(varied(5), varied(5, slower=2), max_regression=["mean_ttft_ms=5%"])["gate"]
    assert gate["unjudged"] == ["mean_ttft_ms (+100% against a limit of 5%, but too few requests)"]


@pytest.mark.parametrize(
    ("limit", "cure"),
    [("p99_ttft=5%", "p99_ttft_ms"), ("p99_ttft_ms=0.05", "PERCENT%"), ("request_goodput=5%", "`slo`")],
)
def test_a_bad_limit_is_refused(compare, limit, cure):
    with pytest.raises(InputError, match=cure):
        compare(varied(1), varied(1), max_regression=[limit])


def test_different_requests_are_refused_whatever_the_metadata_claims(compare):
    claimed = [{"requests_hash": "same"}] * 2
    with pytest.raises(InputError, match="allow_different=True"):
        compare(varied(), varied(150), claimed)
    document = compare(varied(), varied(150, slower=2), allow_different=True)
    assert (document["same_requests"], document["pairs"]) == (False, None)
    assert document["warnings"][0]["code"] == "different_requests"
    assert document["metrics"]["mean_ttft_ms"]["verdict"] == "worse"


def test_another_schedule_load_or_setting_is_pointed_out(compare):
    assert not compare([row(0)], [row(0, arrival_ns=5)])["same_schedule"]
    a = {"settings": {"url": "http://a", "salt": None, "fresh_cache": False, "load": {"max_in_flight": 4}}}
    b = {"settings": {"url": "http://b", "salt": "x", "fresh_cache": False, "load": {"max_in_flight": 8}}}
    document = compare([row(0)], [row(0)], (a, b))
    schedule, settings = (warning["message"] for warning in document["warnings"])
    assert not document["same_schedule"] and "max_in_flight (4 and 8)" in schedule
    assert "salt" in settings and "url" not in settings
    assert compare([row(0)], [row(0)], (a, None))["warnings"] == []


def test_a_cache_that_was_warm_on_one_side_is_the_first_warning(compare):
    a = [row(i, output_tokens=21) for i in range(30)]
    b = [row(i, output_tokens=21, cached_tokens=99) for i in range(30)]
    warnings = compare(a, b)["warnings"]
    assert [(each["code"], each["side"]) for each in warnings] == [
        ("warm_cache", "b"),
        ("length_mismatch", "a"),
        ("length_mismatch", "b"),
    ]


def test_pairs_show_where_the_change_lives(compare):
    def side(slow):
        return [
            row(
                i,
                input_tokens=10 * (i % 4 + 1),
                tag="xy"[i % 4 == 3],
                ttft=100 + slow * (i % 4 == 3) + 5 * slow * (i == 7),
            )
            | {"output_hash": f"{slow * (i < 9)}"}
            for i in range(80)
        ]

    pairs = compare(side(0), side(50)[::-1])["pairs"]
    assert [group["ttft"] for group in pairs["by"]["prompt_length"]] == [0, 0, 0, 0.5]
    assert {group["group"]: group["ttft"] for group in pairs["by"]["tag"]} == {"x": 0, "y": 0.5}
    assert (pairs["moved_most"][0]["request_id"], pairs["moved_most"][0]["ttft_ms"]) == (7, {"a": 100, "b": 400})
    assert (pairs["outputs_differ"], pairs["outputs_compared"]) == (9, 80)


@pytest.mark.parametrize(("reason", "passed"), [("interrupted", False), ("recovered", False), ("duration", True)])
def test_a_run_that_was_broken_off_between_two_requests_fails_the_gate(compare, reason, passed):
    whole = [row(i) for i in range(60)]
    cut, metadata = whole[:30] + [unsent(i) for i in range(30, 60)], (None, {"stopped": {"reason": reason}})
    assert compare(whole, cut, metadata, max_regression=["median_ttft_ms=5%"])["gate"]["passed"] is passed


def conversations(count, ttft, gap, lost=()):
    """Of three turns, with a second's thought between them."""
    rows = []
    for i in range(3 * count):
        session, turn = divmod(i, 3)
        due = 100 * session + turn * (ttft + 19 * gap + 1000)
        place = {"session_id": session, "turn": turn, "think_ns": 10**9 * bool(turn), "due": due}
        rows.append(failed(i, **place) if i in lost else row(i, ttft=ttft, gap=gap, **place))
    return rows


@pytest.mark.parametrize(
    ("count", "ttft", "gap", "said"),
    [
        (30, 520, 20, "Tasks finished 19% sooner on B, mostly before the first token."),
        (30, 860, 40, "Tasks finished 19% later on B, mostly in decoding."),
        (30, 8800, 20, "Tasks finished in 5.1 times the time on B"),
        (8, 520, 20, "19% sooner on B, mostly before the first token, though they are too few for a verdict."),
    ],
)
def test_it_says_how_much_sooner_tasks_finish_and_where(compare, count, ttft, gap, said):
    document = compare(conversations(count, 880, 20), conversations(count, ttft, gap)[::-1])
    assert said in document["conclusion"]
    assert document["metrics"]["median_session_ms"]["b"] == approx(3 * (ttft + 19 * gap) + 2000)
    assert document["session_phases_ms"]["first_tokens"] == approx({"a": 3 * 880, "b": 3 * ttft})


def test_lone_requests_are_timed_beside_conversations(compare):
    found = compare(varied(), conversations(30, 100, 10), allow_different=True)["metrics"]
    assert found["mean_session_ms"]["b"] > found["mean_e2el_ms"]["b"]
    assert found["mean_session_ms"]["a"] == approx(found["mean_e2el_ms"]["a"])


def test_a_conversation_that_one_side_lost_is_timed_on_neither(compare):
    slow_start = [*conversations(1, 5000, 20), *conversations(30, 100, 20)[3:]]
    assert compare(slow_start, conversations(30, 100, 20, lost=[2]))["metrics"]["mean_session_ms"]["change"] == 0


def test_longer_reasoning_shows_in_the_time_to_the_first_answer(compare):
    a, b = ([row(i, first_answer_ns=(100 * i + ms) * 10**6) for i in range(30)] for ms in (150, 280))
    document = compare(a, b, max_regression=["median_ttfa_ms=10%"])
    assert document["gate"]["state"] == "failed" and "TTFA" in document["conclusion"]


def test_each_side_has_its_hit_rate_beside_the_ideal(compare):
    a, b = ([row(i, prefix_tokens=60, cached_tokens=cached) for i in range(5)] for cached in (6, 60))
    document = compare(a, b)
    assert [document[side]["cache_hit_rate"] for side in "ab"] == [0.06, 0.6]
    assert document["a"]["ideal_cache_hit_rate"] == 0.6


def test_the_hit_rate_is_given_by_turn_too(compare):
    a, b = (
        [
            each | {"prefix_tokens": 30 * each["turn"], "cached_tokens": hit * each["turn"]}
            for each in conversations(4, 100, 20)
        ]
        for hit in (30, 5)
    )
    assert compare(a, b)["b"]["by_turn"]["2"] == {"cache_hit_rate": 0.1, "ideal_cache_hit_rate": 0.6}


def test_where_there_is_too_little_to_tell_nothing_else_is_claimed(compare):
    assert compare(conversations(2, 10, 1), conversations(2, 9000, 1))["conclusion"].endswith("on both sides.")


@pytest.mark.parametrize(("counted", "told"), [(205, True), (134, False)])
def test_it_says_when_one_server_counted_other_prompts_than_the_other(compare, counted, told):
    a, b = ([row(i, input_tokens=128, server_input_tokens=tokens) for i in range(5)] for tokens in (128, counted))
    assert any("more prompt tokens" in note for note in compare(a, b)["notes"]) == told
