import csv
import json

import numpy as np
import pytest
from pytest import approx

import replay
from replay.analyze.capacity import Goal, judge_level
from replay.analyze.compare.trend import step_places
from replay.analyze.run import Run
from replay.analyze.slo import Slo
from tests.analyze.results import failed, row, varied, whole, write
from tests.support import cli

DAY_NS = 86_400 * 10**9


def closed_loop(path, users, gap, ttft=100.0, **metadata):
    """64 replies of 21 tokens, so each takes ttft + 20 gaps."""
    rows = [row(i, due=i // users * (ttft + 20 * gap), ttft=ttft, gap=gap, tokens=21) for i in range(64)]
    return write(path, rows, {"settings": {"load": {"concurrency": users}}, **metadata})


@pytest.fixture
def sweeps(tmp_path):
    """`big` is quicker for each user, and does less with each of its four GPUs."""
    for users, gap, ttft in (1, 20, 100), (4, 20, 100), (16, 45, 600):
        closed_loop(tmp_path / "small" / f"{users}.parquet", users, gap, ttft)
    for users, gap, ttft in (1, 10, 50), (16, 25, 300):
        closed_loop(tmp_path / "big" / f"{users}.parquet", users, gap, ttft)
    return tmp_path / "small", f"tp=4={tmp_path / 'big'}", "--gpus", 1, "--gpus", 4


def compare(*arguments):
    return json.loads(cli("compare", *arguments, "--json").stdout)


def test_each_point_has_its_speed_yield_and_cost_and_the_frontier_is_over_all(sweeps):
    small, big = compare(*sweeps, "--gpu-hour-price", 3.6)["configurations"]
    point = big["points"][1]
    assert (big["name"], point["concurrency"], point["output_throughput"]) == ("tp=4", 16, approx(16 * 21 / 0.8))
    assert (point["tokens_per_s_per_user"], point["tokens_per_s_per_gpu"]) == (approx(40), approx(105))
    assert point["cost_per_million_tokens"] == approx(1000 / 105)
    assert [each["on_frontier"] for each in small["points"] + big["points"]] == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("slo", "best"),
    [("ttft=1s", ("small", 16)), ("ttft=400ms", ("small", 4)), ("tpot=15ms", ("tp=4", 1)), ("ttft=1ms", None)],
)
def test_it_leads_with_the_cheapest_point_within_the_slo(sweeps, slo, best):
    found = compare(*sweeps, "--gpu-hour-price", 2, "--slo", slo)
    assert (found["best"] and (found["best"]["name"], found["best"]["concurrency"])) == best
    assert (f"{best[0]} is the cheapest" if best else "No configuration") in found["conclusion"]


def test_a_target_of_users_leads_with_the_replicas_that_cost_least(sweeps):
    """Within the SLO, `small` holds 4 users with one GPU, and `big` 16 with four."""
    flags = "--gpu-hour-price", 3, "--gpu-hour-price", 2.5, "--slo", "p95_ttft=400ms", "--target-users"
    found = compare(*sweeps, *flags, 600)
    sizes = [(each["replicas_needed"], each["cost_per_hour"]) for each in found["configurations"]]
    assert sizes == [(150, 450), (38, 380)] and found["best"]["replicas_needed"] == 38
    assert found["conclusion"].startswith("600 users need 38 replicas of tp=4, 152 GPUs, at 380 an hour.")
    assert any("evenly" in note for note in found["notes"])
    assert compare(*sweeps, *flags, 4)["conclusion"].startswith("4 users need 1 replica of small, 1 GPU, at 3 an hour.")


def test_a_configuration_that_never_met_the_slo_gets_no_replicas(sweeps, tmp_path):
    found = replay.compare([sweeps[0], tmp_path / "big"], slo="tpot=15ms", target_users=10)
    assert [(x["replicas_needed"], x["cost_per_hour"]) for x in found["configurations"]] == [(None, None), (10, None)]


def test_a_target_rate_is_divided_by_the_rate_that_the_server_got(tmp_path):
    """Asked for 50 a second, it got 10."""
    path = write(tmp_path / "r.parquet", [row(i) for i in range(200)], {"settings": {"load": {"rate": 50}}})
    found = replay.compare(path, slo="ttft=1s", target_rate=95)
    assert (found["best"]["rate"], found["best"]["replicas_needed"]) == (10, 10)
    assert "on a schedule" in cli("compare", path, "--slo", "ttft=1s", "--target-users", 5, expect=2).stderr


def test_the_rate_of_a_closed_loop_gives_only_the_least_that_a_target_rate_needs(sweeps):
    found = replay.compare(sweeps[0], slo="ttft=400ms", target_rate=20)  # 4 users send 8 requests a second
    assert found["conclusion"].startswith("20 requests/s need at least 3 replicas of small.")


def test_a_trace_with_no_times_under_a_cap_is_a_closed_loop_too(tmp_path):
    rows = [row(i, arrival_ns=0, due=0, wait=i // 4 * 290) for i in range(64)]
    path = write(tmp_path / "r.parquet", rows, {"settings": {"load": {"max_in_flight": 4}}})
    assert "need at least 2 replicas" in replay.compare(path, slo="tpot=1s", target_rate=20)["conclusion"]


@pytest.mark.parametrize(("service_ms", "replicas"), [(90, 10), (125, None)])
def test_a_run_at_the_traces_own_times_sizes_no_fleet_if_its_queue_grew(tmp_path, service_ms, replicas):
    """Ten requests a second arrive at a server that takes one at a time."""
    rows = [row(i, ttft=20 + i * max(service_ms - 100, 0), tokens=5) for i in range(200)]
    found = replay.compare(write(tmp_path / "r.parquet", rows), slo="ttft=10s", target_rate=95)
    assert found["configurations"][0]["replicas_needed"] == replicas
    assert ("queue_grew" in [each["code"] for each in found["warnings"]]) is (replicas is None)


def test_each_configuration_may_have_its_own_price(sweeps, tmp_path):
    found = replay.compare({"small": sweeps[0], "tp=4": tmp_path / "big"}, gpus=[1, 4], gpu_hour_price=[10, 1])
    assert found == compare(*sweeps, "--gpu-hour-price", 10, "--gpu-hour-price", 1) and found["best"]["name"] == "tp=4"


def test_a_run_that_was_broken_off_carries_its_warning_and_cannot_win(tmp_path):
    whole = closed_loop(tmp_path / "whole.parquet", 4, 20)
    cut = closed_loop(tmp_path / "cut.parquet", 4, 5, stopped={"reason": "interrupted"})
    found = compare(whole, cut)
    (point,) = found["configurations"][1]["points"]
    assert found["best"]["name"] == "whole" and not point["on_frontier"]
    assert "partial" in [warning["code"] for warning in point["warnings"]]


def test_paths_of_one_name_are_one_configuration_and_runs_at_one_load_are_repeats(tmp_path):
    paths = [closed_loop(tmp_path / f"{index}.parquet", *load) for index, load in enumerate([(4, 10), (4, 30), (8, 9)])]
    (only,) = compare(*(f"x={path}" for path in paths), "--gpus", 2)["configurations"]
    assert [(len(each["runs"]), each["median_tpot_ms"]) for each in only["points"]] == [(2, 20), (1, 9)]


def test_results_with_one_file_name_stay_apart(tmp_path):
    paths = [closed_loop(tmp_path / name / "result.parquet", 4, 10) for name in "xy"]
    assert [each["name"] for each in compare(*paths)["configurations"]] == list(map(str, paths))


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--gpus", 8], "3 times for 2"),
        (["--gpu-hour-price", "nan"], "above 0"),
        (["x="], "names no path"),
        (["--target-users", 5], "needs an SLO"),
        (["--target-rate", "nan", "--slo", "ttft=1s"], "above 0"),
        (["--target-users", 5, "--target-rate", 5], "Give one"),
    ],
)
def test_bad_flags_are_refused(sweeps, flags, cure):
    assert cure in cli("compare", *sweeps, *flags, expect=2).stderr


def test_another_workload_is_refused(sweeps, tmp_path):
    other = write(tmp_path / "other.parquet", varied(10))
    assert "different requests" in cli("compare", sweeps[0], other, expect=2).stderr


def test_a_name_stays_text_in_the_page_and_the_spreadsheet(sweeps, tmp_path):
    page, sheet, name = tmp_path / "c.html", tmp_path / "c.csv", "+<img src=x>"
    cli("compare", f"{name}={sweeps[0]}", sweeps[1], "--html", page, "--csv", sheet)
    lines = list(csv.DictReader(sheet.open(encoding="utf-8-sig")))
    assert [line["configuration"] for line in lines] == [f"'{name}"] * 3 + ["tp=4"] * 2
    assert float(lines[0]["tokens_per_s_per_user"]) == approx(50) and "<img src=x>" not in page.read_text()


@pytest.mark.parametrize("as_folder", [True, False])
def test_dated_runs_show_where_they_stepped(tmp_path, as_folder):
    for day, gap in enumerate([20, 20.2, 19.9, 20.1, 25, 25.2, 24.9]):  # named against the order of their dates
        closed_loop(tmp_path / "nightly" / f"{9 - day}.parquet", 4, gap, started_unix_ns=(20_000 + day) * DAY_NS)
    found = compare(*([tmp_path / "nightly"] if as_folder else sorted(tmp_path.glob("nightly/*"))))
    steps = {step["metric"]: step for step in found["trends"][0]["steps"]}
    assert steps.keys() == {"median_tpot_ms", "median_e2el_ms", "output_throughput"}
    assert steps["median_tpot_ms"]["change"] == approx(0.25, abs=0.01)
    assert "stepped on 2024-10-08" in found["conclusion"] and "5.parquet" in found["conclusion"]


def test_a_night_on_a_shared_server_is_no_step(tmp_path):
    for day, gap in enumerate([20, 20.2, 19.9, 20.1, 20, 40]):
        counted = {"server_metrics": {"counted": {"output_tokens": 64 * 21 * (5 if gap == 40 else 1)}}}
        closed_loop(tmp_path / f"{day}.parquet", 4, gap, started_unix_ns=(20_000 + day) * DAY_NS, **counted)
    found = compare(tmp_path)
    assert found["trends"][0]["steps"] == [] and "Read the warnings" in found["conclusion"]


@pytest.mark.parametrize(
    ("levels", "places"),
    [([1] * 14, []), ([1] * 6 + [2] + [1] * 7, []), ([1] * 13 + [1.5], [13]), ([1] * 5 + [1.3] * 5 + [1] * 4, [5, 10])],
)
def test_steps_are_found_in_noise_and_one_odd_run_is_none(levels, places):
    series = (np.log(levels) + np.random.default_rng(seed).normal(0, 0.02, len(levels)) for seed in range(100))
    assert sum(step_places(logs, 0.0125) == places for logs in series) >= 95


def test_a_limit_on_tpot_is_not_met_by_replies_that_have_none(tmp_path):
    result = write(tmp_path / "unstreamed.parquet", [whole(i, 5000, 20) for i in range(30)])
    found = compare(result, "--slo", "tpot=20ms")
    assert found["best"] is None and found["configurations"][0]["points"][0]["meets_slo"] is None
    assert "cannot be judged" in cli("report", result, "--slo", "tpot=20ms", "--attainment", "99%", expect=1).stderr


def test_a_run_that_was_sent_all_at_once_is_judged_by_its_slo_alone(tmp_path):
    rows = [row(i, due=0, ttft=20 + 10 * i) for i in range(40)]
    found = compare(write(tmp_path / "r.parquet", rows, {"settings": {"load": {"rate": "inf"}}}), "--slo", "ttft=1s")
    (point,) = found["configurations"][0]["points"]
    assert (point["rate"], point["meets_slo"]) == ("inf", True)


def test_a_result_with_no_rows_meets_nothing(tmp_path):
    assert compare(write(tmp_path / "empty.parquet", []), "--slo", "ttft=1s")["best"] is None


def test_no_winner_is_named_without_a_steady_window(tmp_path):
    found = compare(*(closed_loop(tmp_path / f"{gap}.parquet", 64, gap) for gap in (10, 20)), "--gpu-hour-price", 2)
    assert found["best"] is None and "steady window" in found["conclusion"] and "--duration" in found["notes"][0]
    assert found["configurations"][0]["points"][0]["cost_per_million_tokens"] is None


def test_a_server_that_fails_requests_is_not_the_cheapest(tmp_path):
    sound = write(tmp_path / "sound.parquet", [row(i) for i in range(200)])
    quick = write(
        tmp_path / "quick.parquet", [failed(i, due=10 * i) if i % 5 < 3 else row(i, due=10 * i) for i in range(200)]
    )
    found = compare(quick, sound, "--gpu-hour-price", 2)
    assert found["best"]["name"] == "sound" and "quick cannot be compared (errors)" in found["conclusion"]
    assert compare(quick)["best"] is None


@pytest.mark.parametrize(
    ("gaps", "urls", "points"), [((10, 14, 27), "aaa", 3), ((10, 10.2, 10.4), "abc", 3), ((10, 10.2, 10.4), "aaa", 1)]
)
def test_a_folder_is_one_point_only_if_its_results_are_repeats(tmp_path, gaps, urls, points):
    for gap, url in zip(gaps, urls, strict=True):
        closed_loop(tmp_path / "all" / f"{gap}.parquet", 4, gap, settings={"url": url, "load": {"concurrency": 4}})
    found = compare(tmp_path / "all")
    assert len(found["configurations"]) == points and found["best"]["name"] == ("all/10" if points > 1 else "all")


def test_a_server_that_changed_over_the_days_costs_what_it_has_since_and_its_step_follows_its_figure(tmp_path):
    for day, gap in enumerate([20] * 4 + [40] * 3):
        closed_loop(tmp_path / "nightly" / f"{day}.parquet", 4, gap, started_unix_ns=(20_000 + day) * DAY_NS)
    assert compare(tmp_path / "nightly", "--gpu-hour-price", 1)["best"]["median_tpot_ms"] == approx(40)
    assert "40.00 (+100%)" in cli("compare", tmp_path / "nightly").stdout


def test_a_level_whose_queue_grew_is_missed_here_as_in_a_sweep(tmp_path):
    rows = [row(i, ttft=20 + 30 * i) for i in range(100)]
    path = write(tmp_path / "rate-10.parquet", rows, {"settings": {"load": {"rate": 10}}})
    (point,) = compare(path, "--slo", "ttft=1min")["configurations"][0]["points"]
    assert point["meets_slo"] is judge_level(Run.read(path), Goal(Slo.parse("ttft=1min"), 0.99)).meets_slo is False
    assert [each["code"] for each in point["warnings"]] == ["queue_grew"]
