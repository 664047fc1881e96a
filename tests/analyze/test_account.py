"""What is concluded from the server's own account, and from replies whose counts or events mislead."""

import csv
import json

import pytest
from pytest import approx

import replay
from replay.sim.child import simulated_server
from replay.trace.salt_words import words_for
from tests.analyze.results import failed, ns, row, write
from tests.support import cli, metadata_of

N = 60
OURS = {"prompt_tokens": N * 100, "output_tokens": N * 20}


def rows(**columns):
    return [row(i, **columns) for i in range(N)]


def codes(document):
    return {each["code"] for each in document["warnings"]}


@pytest.fixture
def result(tmp_path):
    def result(requests, counted=None, name="r", metadata=None, **metrics):
        stored = {"server_metrics": {"counted": OURS | (counted or {}), "peaks": {}} | metrics}
        return write(tmp_path / name, requests, metadata or stored)

    return result


def test_the_account_is_worked_out_from_the_counters_and_is_null_without_them(result, tmp_path):
    counted = {"preemptions": 3, "queue_s": 1.2, "queued_requests": N, "drafts": 100, "accepted_tokens": 150}
    counted |= {"cache_queries": 6000, "cache_hits": 1500, "energy_j": 600}
    expected = {"preemptions": 3, "cache_hit_rate": 0.25, "mean_queue_ms": 20, "max_kv_cache": 0.9}
    expected |= {"acceptance_length": 2.5, "joules_per_output_token": 0.5, "wasted_tokens": 0}
    expected |= {"came_back_idle": None, "idle_after_s": None}
    path = result(rows(), counted, peaks={"kv_cache": 0.9})
    assert replay.summarize(path)["server_account"] == approx(expected)
    assert "3 preemptions, KV cache 90.0% full at most" in cli("report", path).stdout
    assert replay.summarize(write(tmp_path / "bare", rows()))["server_account"] == dict.fromkeys(expected)


@pytest.mark.parametrize(("hits", "state"), [(0, "cold"), (3000, "cold"), (5800, "warm")])
def test_the_counters_give_the_hit_rate_and_the_caches_state_where_replies_do_not(result, hits, state):
    path = result(rows(cached_tokens=None, prefix_tokens=50), {"cache_queries": 6000, "cache_hits": hits})
    summary = replay.summarize(path)
    assert (summary["cache_hit_rate"], summary["cache"]) == (approx(hits / 6000), state)


@pytest.mark.parametrize(
    ("requests", "counted", "accused", "wasted"),
    [
        (rows(), {}, False, 0),
        (rows(), {"output_tokens": 1300}, True, 0),
        (rows(), {"prompt_tokens": 9000}, True, 0),
        (rows(), {"output_tokens": 600}, False, 0),
        (
            [*rows(), failed(N, "timeout", output_tokens=500)],
            {"output_tokens": 1500, "prompt_tokens": 6130},
            False,
            300,
        ),
        (rows(at=[100, 200], server_output_tokens=None, server_input_tokens=None), {"prompt_tokens": 9000}, False, 0),
    ],
)
def test_only_work_that_cannot_be_ours_is_other_traffic(result, requests, counted, accused, wasted):
    summary = replay.summarize(result(requests, counted))
    assert ("other_traffic" in codes(summary), summary["server_account"]["wasted_tokens"]) == (accused, wasted)


@pytest.mark.parametrize(("cached", "warnings"), [(0, set()), (None, {"different_settings"})])
def test_a_baseline_without_a_salt_is_the_same_work_if_it_is_known_to_have_been_cold(result, cached, warnings):
    old = result(rows(cached_tokens=cached), name="a", metadata={"settings": {"fresh_cache": False}})
    new = result(rows(cached_tokens=cached), name="b", metadata={"settings": {"fresh_cache": True}})
    assert codes(replay.diff(old, new)) == codes(replay.compare([old, new])) == warnings


def test_other_traffic_spoils_a_comparison(result):
    slow = rows(ttft=500, gap=50)
    a, shared, alone = result(rows(), name="a"), result(slow, {"output_tokens": 5000}, "b"), result(slow, name="c")
    assert replay.diff(a, alone)["metrics"]["median_tpot_ms"]["verdict"] == "worse"
    found = replay.diff(a, shared, max_regression="median_tpot_ms=9000%")
    assert {each["reason"] for each in found["metrics"].values()} == {"other_traffic"}
    assert (found["gate"]["passed"], found["why"]) == (False, None)


@pytest.mark.parametrize(
    ("slow", "of_a", "of_b", "cause", "said"),
    [
        ({"gap": 50}, {"preemptions": 0}, {"preemptions": 41}, "preemption", "ran out of KV cache and preempted 41"),
        ({"ttft": 900}, {"queue_s": 0}, {"queue_s": 45}, "queue", "750.0 ms in its queue"),
        ({"ttft": 900}, {"cache_hits": 3000}, {"cache_hits": 600}, "cache_miss", "hit 10.0%, against 50.0%"),
        ({"gap": 50}, {"accepted_tokens": 200}, {"accepted_tokens": 50}, "acceptance", "1.50 tokens a step"),
        ({"gap": 50}, {"preemptions": 40}, {"preemptions": 41}, "decode", "inferred from the timings"),
    ],
)
def test_a_diff_ends_in_the_cause_that_was_observed(result, slow, of_a, of_b, cause, said):
    both = {"queued_requests": N, "cache_queries": 6000, "drafts": 100}
    a, b = result(rows(prefix_tokens=50), both | of_a, "a"), result(rows(prefix_tokens=50, **slow), both | of_b, "b")
    found = replay.diff(a, b)
    assert found["why"] == {"slower": "b", "cause": cause, "observed": cause != "decode"}
    assert said in found["conclusion"] and replay.diff(b, a)["why"]["slower"] == "a"
    assert replay.diff(a, result(rows(), both | of_b, "same"))["why"] is None


def test_a_diff_ends_in_a_cause_where_the_servers_have_no_metrics(tmp_path):
    a = write(tmp_path / "a", rows(prefix_tokens=80, cached_tokens=80))
    missed = replay.diff(a, write(tmp_path / "b", rows(prefix_tokens=80, ttft=900)))
    assert missed["why"] == {"slower": "b", "cause": "cache_miss", "observed": True}
    assert "hit 0%, against 80.0%" in missed["conclusion"]
    slow = replay.diff(a, write(tmp_path / "c", rows(prefix_tokens=80, cached_tokens=80, gap=50)))
    assert slow["why"] == {"slower": "b", "cause": "decode", "observed": False}


def test_explain_puts_the_waits_of_that_time_down_to_preemption(result):
    requests = [row(i, ttft=900 if 20 <= i < 26 else 100) for i in range(N)]
    series = {"time_ns": [0, ns(2000), ns(3000), ns(7000)], "preemptions": [0, 0, 9, 9]}
    found = replay.explain(result(requests, {"preemptions": 9}, **series))
    assert found["causes"][0]["cause"] == "preemption" and "preempted 9 requests" in found["conclusion"]
    assert replay.explain(result(requests))["causes"][0]["cause"] != "preemption"


@pytest.mark.parametrize(("queue_ms", "is_cause"), [(800, True), (100, False)])
def test_explain_names_a_queue_that_held_every_request_alike(result, queue_ms, is_cause):
    found = replay.explain(result(rows(ttft=900), {"queue_s": N * queue_ms / 1000, "queued_requests": N}))
    assert (f"{queue_ms} ms of the mean TTFT of 900 ms were spent in its queue" in found["conclusion"]) == is_cause


@pytest.mark.parametrize("series", [{"energy_j": [0, 900, 2100]}, {"power_w": [300, 300, 300]}])
def test_compare_has_the_energy_of_the_steady_window(result, series):
    path = result(rows(), time_ns=[0, ns(3000), ns(7000)], **series)
    point = replay.compare(path)["best"]
    assert point["joules_per_million_tokens"] == approx(300 / point["output_throughput"] * 1e6)


@pytest.mark.parametrize(("readings_s", "watts"), [((2, 32, 62), 300), ((28, 58), 300), ((40,), None)])
def test_energy_is_right_or_null_where_the_exporter_reads_its_gpus_seldom(result, readings_s, watts):
    joules = [300 * 30 * sum(at <= second for at in readings_s) for second in range(71)]
    series = {"time_ns": [ns(1000 * second) for second in range(71)], "energy_j": joules}
    path = result([row(i, due=1180 * i) for i in range(N)], {"energy_j": joules[-1]}, **series)
    summary = replay.summarize(path)
    assert summary["server_account"]["joules_per_output_token"] == approx(watts and watts * 70 / (N * 20))
    assert summary["steady"].get("mean_power_w") == approx(watts)


@pytest.mark.parametrize("seconds", [2, 5])
def test_one_update_of_the_exporter_is_not_a_short_runs_energy(result, seconds):
    series = {"time_ns": [ns(250 * seconds * step) for step in range(5)], "energy_j": [0, 0, 0, 9000, 9000]}
    path = result([row(i, due=12 * seconds * i) for i in range(N)], {"energy_j": 9000}, **series)
    assert replay.summarize(path)["server_account"]["joules_per_output_token"] is None


def test_replicas_behind_one_url_get_their_own_figures_and_a_slow_one_is_named(tmp_path):
    requests = [row(i, replica=f"pod-{i % 3}", ttft=100 + i % 5 + 300 * (i % 3 == 1)) for i in range(N)]
    summary = replay.summarize(write(tmp_path / "r", requests))
    assert [each["completed"] for each in summary["by_replica"].values()] == [20] * 3
    assert [each["message"].split()[0] for each in summary["warnings"]] == ["pod-1"]


def held(i, at, call_at=0, **columns):
    """64 tokens, made every 10 ms from 100 ms on, and a response that ends with the last."""
    times = {"first_call_ns": None if call_at is None else ns(100 * i + at[call_at]), "end_ns": ns(100 * i + 730)}
    return row(i, tokens=64, at=at, offers_tools=True, **times | columns)


@pytest.mark.parametrize(
    ("reply", "ttft", "tpot"),
    [
        (lambda i: held(i, range(250, 700, 10)), None, None),  # markup before and after the call
        (lambda i: held(i, [730]), None, None),
        (lambda i: held(i, [100, 260, 420, 580], call_at=1), 100, 10),  # text first
        (lambda i: held(i, [500], server_decode_ns=ns(630)), 100, 10),
        (lambda i: held(i, [730 - k / 1000 for k in range(64)][::-1], call_at=None), None, None),
        (lambda i: held(i, [], call_at=None), None, None),
    ],
)
def test_where_a_parser_holds_tokens_back_a_figure_is_right_or_withheld(tmp_path, reply, ttft, tpot):
    path = write(tmp_path / "r", map(reply, range(N)))
    summary = replay.summarize(path, slo="ttft=1s")
    figures = [summary[f"mean_{name}_ms"] for name in ("ttft", "tpot", "itl", "e2el")]
    assert figures == approx([ttft, tpot, None, 730]) and codes(summary) == {"held_tokens"}
    assert summary["slo_attainment"] == 1
    cli("report", path, "--html", tmp_path / "page.html")


SGLANG = {"engine": "sglang"}
SALTED = {"run_id": "ab12", "settings": {"salt": words_for("ab12")}}


@pytest.mark.parametrize(
    ("reply", "metadata", "hit_rate", "state"),
    [
        (lambda i: {"cached_tokens": 99}, SALTED, None, "unknown"),
        (lambda i: {"cached_tokens": 99}, {"server": {"engine": "vllm"}}, None, "unknown"),
        (lambda i: {"cached_tokens": 99}, {"server": SGLANG | {"fresh_cache": "cache_salt"}}, None, "unknown"),
        (lambda i: {"cached_tokens": 99}, {"server": SGLANG}, 0.99, "warm"),
        (lambda i: {"cached_tokens": 99}, {"server": {"engine": "llamacpp"}}, 0.99, "warm"),
        (lambda i: {"prefix_tokens": 90 * (i > 3), "ttft": 20 if i > 3 else 100}, SALTED, None, "unknown"),
        (lambda i: {"prefix_tokens": 90 * (i > 3)}, SALTED, 0, "cold"),
        (
            lambda i: {
                "prefix_tokens": i % 2 * 80,
                "cached_tokens": i % 2 * 80,
                "server_input_tokens": 100 + i % 2 * 80,
            },
            {"settings": {"endpoint": "messages"}},
            0.4,
            "cold",
        ),
    ],
)
def test_counts_of_cached_tokens_that_cannot_be_true_are_not_believed(result, reply, metadata, hit_rate, state):
    summary = replay.summarize(result([row(i, **reply(i)) for i in range(N)], metadata=metadata))
    assert (summary["cache_hit_rate"], summary["cache"], summary["total_input_tokens"]) == (hit_rate, state, N * 100)


def test_a_request_can_be_found_in_the_servers_log(serve, trace_of, run, tmp_path):
    server = serve()
    run(trace_of(2), server, concurrency=1)
    ids = [server.requests[1].headers[name] for name in ("x-request-id", "traceparent")]
    cli("report", run.path, "--csv", tmp_path / "rows.csv")
    line = list(csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()))[1]
    assert [line["x_request_id"], line["traceparent"]] == ids
    said = cli("inspect", run.path, "--request", 1).stderr
    assert all(each in said for each in (*ids, line["sent_at"], "TTFT"))


@pytest.mark.slow
@pytest.mark.timed
def test_an_ab_says_that_too_little_kv_cache_is_slower_and_why(trace_of, tmp_path):
    costs = {"step_ms": 3, "decode_ms": 0, "prefill_ms": 0}
    with simulated_server(**costs) as ample, simulated_server(**costs, kv_tokens=200) as short:
        trace, flags = trace_of(16, output_tokens=80), ("--concurrency", 16, "--runs", 3, "--json")
        found = json.loads(cli("ab", trace, "--url", ample, "--url", short, "-o", tmp_path / "ab", *flags).stdout)
    runs = (metadata_of(path)["server_metrics"] for path in (tmp_path / "ab" / "b").glob("*.parquet"))
    preemptions = sum(each["counted"]["preemptions"] for each in runs)
    assert f"B is slower because it ran out of KV cache and preempted {preemptions} requests" in found["conclusion"]
