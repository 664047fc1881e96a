"""Slices, stages and the time to recover; and that leaving or retrying never makes a side look quicker."""

import json

import pytest
from pytest import approx

import replay
from replay.errors import InputError
from replay.sim.child import simulated_server
from tests.analyze.results import failed, ns, row, write
from tests.support import cli

STAGES = [{"seconds": 10, "rate": 5}, {"seconds": 4, "rate": 20}, {"seconds": 16, "rate": 5}]


def queued(stages=STAGES, slower=1):
    """A server that takes one request at a time, each for 100 ms."""
    dues, start = [], 0
    for stage in stages:
        dues += [slower * (start + 1000 * k / stage["rate"]) for k in range(stage["seconds"] * stage["rate"])]
        start += 1000 * stage["seconds"]
    rows, free = [], 0
    for i, due in enumerate(dues):
        begun = max(due, free)
        rows.append(row(i, due=due, ttft=begun - due + 9, gap=10, tokens=10))
        free = begun + 100
    return rows


@pytest.fixture
def spike(tmp_path):
    return write(tmp_path / "spike.parquet", queued(), {"recipe": {"stages": STAGES}})


def test_each_stage_has_the_load_that_was_offered_and_what_was_served(spike):
    stages = replay.summarize(spike, slo="ttft=1s")["by_stage"]
    assert [(name, each["start_s"], each["offered"], each["offered_rate"]) for name, each in stages.items()] == [
        ("1", 0, 50, 5),
        ("2", 10, 80, 20),
        ("3", 14, 80, 5),
    ]
    assert [each["request_throughput"] for each in stages.values()] == [5, 10, 7.5]
    assert [each["output_throughput"] for each in stages.values()] == approx([50, 100, 75])
    assert [each["slo_attainment"] for each in stages.values()] == [1, 20 / 80, 49 / 80]


def test_the_last_moment_of_a_run_is_no_slice_with_a_rate_of_its_own(spike):
    (only,) = replay.summarize(spike, slice_s=29.89)["slices"]
    assert (only["end_s"], only["request_throughput"]) == (approx(29.899), approx(210 / 29.899))


def test_the_slices_add_up_to_the_run(spike):
    report = replay.summarize(spike, slice_s=4)
    slices = report["slices"]
    assert [each["start_s"] for each in slices] == list(range(0, 30, 4)) and slices[-1]["end_s"] == approx(29.899)
    assert sum(each["completed"] for each in slices) == sum(each["offered"] for each in slices) == 210
    for rate, amount in {"output_throughput": 2100, "input_throughput": 21_000, "request_throughput": 210}.items():
        assert sum(each[rate] * each["duration"] for each in slices) == approx(amount)
    assert slices[0]["median_ttft_ms"] == 9 and slices[3]["max_ttft_ms"] == approx(4009)
    assert report["recovery_s"] is None and replay.summarize(spike)["slices"] == []


def test_the_time_to_recover_counts_from_the_end_of_the_spike(spike, tmp_path):
    report = replay.summarize(spike, slo="ttft=1s")
    lapse = {"first_missed_s": 11, "last_missed_s": 20, "missed": 91, "spike_ended_s": 14, "recovered": True}
    assert (report["lapse"], report["recovery_s"]) == (lapse, 6)
    shown = cli("report", spike, "--slo", "ttft=1s", "--slice", "5s", "--html", tmp_path / "page.html").stdout
    assert "first missed at 11.00 s, and met again 6.00 s after the spike ended at 14.00 s" in shown
    assert all(title in shown for title in ("By stage", "By slice"))
    assert "Load offered and served" in (tmp_path / "page.html").read_text()
    assert json.loads(cli("report", spike, "--slice", "0.5min", "--json").stdout)["slices"][0]["offered"] == 210


def test_stages_follow_the_pace_of_the_run_and_a_closed_loop_has_none(tmp_path):
    def stages(load):
        path = write(tmp_path / "result", queued(slower=2), {"recipe": {"stages": STAGES}, "settings": {"load": load}})
        return [(each["end_s"], each["offered"]) for each in replay.summarize(path)["by_stage"].values()]

    assert stages({"speed": 0.5}) == [(20, 50), (28, 80), (60, 80)]
    assert stages({"concurrency": 4}) == []


def test_a_lost_replica_is_timed_from_its_first_miss_and_stray_misses_are_not(tmp_path):
    def lapse(broken):
        path = write(tmp_path / "result", [failed(i) if i in broken else row(i) for i in range(600)])
        report = replay.summarize(path, slo="ttft=1s")
        return report["lapse"] and report["lapse"]["first_missed_s"], report["recovery_s"]

    strays = {20, 150, 480, 599}
    assert lapse(strays) == (None, None)
    assert lapse({*range(200, 301, 4), *strays}) == (20, 10)
    assert lapse({*range(200, 600, 4), *strays}) == (20, None)


def test_the_misses_that_a_percentile_allows_are_no_lapse(tmp_path):
    path = write(tmp_path / "result", [row(i, ttft=100 if i % 3 else 900) for i in range(300)])
    assert replay.summarize(path, slo="p50_ttft=500ms")["lapse"] is None
    assert replay.summarize(path, slo="p95_ttft=500ms")["lapse"]["recovered"] is False


@pytest.mark.parametrize("slice_s", [0, -1, 0.001, float("inf"), "10s"])
def test_a_slice_that_makes_no_sense_is_refused(spike, slice_s):
    with pytest.raises(InputError, match="slice_s"):
        replay.summarize(spike, slice_s=slice_s)


@pytest.mark.slow
@pytest.mark.timed
def test_the_time_to_recover_is_what_sims_arithmetic_says(run, tmp_path):
    """20 tokens at 10 ms a step, four at a time, are 20 requests a second. The spike leaves 20 in the queue, the SLO
    allows 6, and the spare 10 a second clear the other 14 in 1.4 s."""
    stages = [{"seconds": 1, "rate": 10}, {"seconds": 1, "rate": 40}, {"seconds": 2.6, "rate": 10}]
    recipe = {"tokenizer": "words", "arrival": "constant", "stages": stages}
    trace = replay.compile_trace(recipe | {"traffic": [{"input_tokens": 8, "output_tokens": 20}]}, tmp_path / "trace")
    with simulated_server(step_ms=10, decode_ms=0, prefill_ms=0, max_batch=4) as url:
        run(trace, url)
    report = replay.summarize(run.path, slo="ttft=310ms")
    assert report["lapse"]["first_missed_s"] == approx(1.3, abs=0.15)
    assert report["recovery_s"] == approx(1.4, abs=0.25)


def left(i, reason, **more):
    return row(i, at=[], status="cancelled", cancel_reason=reason, server_output_tokens=None, **more)


QUICKER = {
    "gave up": ([left(i, "patience") if i % 3 else row(i, ttft=20, gap=2) for i in range(120)], {}),
    "cancelled": ([left(i, "planned") if i % 3 else row(i, ttft=20, gap=2) for i in range(120)], {"cancel": 0.67}),
    "retried": (
        [
            row(i, wait=500, ttft=20, gap=2, attempts=2, first_sent_ns=ns(100 * i), retry_causes=["429"])
            for i in range(120)
        ],
        {"retry": "openai"},
    ),
}


@pytest.mark.parametrize("how", QUICKER)
def test_a_side_whose_users_left_or_retried_more_never_wins(tmp_path, how):
    rows, settings = QUICKER[how]
    a = write(tmp_path / "a.parquet", map(row, range(120)), {"settings": {"model": "m"}})
    b = write(tmp_path / "b.parquet", rows, {"settings": {"model": "m"} | settings})
    found = replay.diff(a, b, max_regression="median_ttft_ms=5%")
    assert found["metrics"]["median_ttft_ms"]["change"] < -0.5 and not found["gate"]["passed"]
    assert "better" not in {each["verdict"] for each in found["metrics"].values()}
    points = {each["name"]: each["points"][0] for each in replay.compare({"a": a, "b": b})["configurations"]}
    assert "median_ttft_ms" in points["b"]["spoiled"] and not points["a"]["spoiled"]
    assert points["a"]["on_frontier"] and not points["b"]["on_frontier"]


def test_sides_that_cancel_the_same_share_compare_as_usual(tmp_path):
    def side(name, ttft):
        rows = [row(i, ttft=ttft) if i % 3 else left(i, "planned") for i in range(120)]
        return write(tmp_path / name, rows, {"settings": {"cancel": 0.33}})

    found = replay.diff(side("a", 100), side("b", 20))
    assert (found["metrics"]["median_ttft_ms"]["verdict"], found["lost_more"]) == ("better", None)


def test_the_pause_before_a_retry_is_no_idle_slot(tmp_path):
    retried = {"attempts": 2, "retry_causes": ["429"]}
    rows = [row(i, due=790 * i, wait=500, first_sent_ns=ns(790 * i), **retried) for i in range(20)]
    report = replay.summarize(write(tmp_path / "result", rows, {"settings": {"load": {"concurrency": 1}}}))
    assert [each["code"] for each in report["warnings"]] == ["retries"]
    assert report["duration"] == approx(20 * 0.79)
