import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx

from replay import diff
from replay.analyze import distribution, run
from replay.analyze.requests import measure_records
from replay.analyze.slo import Slo
from replay.errors import InputError
from replay.trace.journal import Record
from replay.trace.read import TraceFile
from tests.analyze.results import failed, ns, row, summarize, unsent, varied, whole, write
from tests.support import write_trace


@pytest.fixture
def report(tmp_path):
    return lambda rows, **options: summarize(write(tmp_path / "result.parquet", rows), **options)


def test_each_metric_follows_its_definition(report):
    summary = report([row(0, wait=30, lag=2, at=[500, 510, 520], tokens=3)])
    medians = {name: summary[f"median_{name}_ms"] for name in ("ttft", "tpot", "itl", "e2el", "wait", "lag")}
    assert medians == {"ttft": 500, "tpot": 10, "itl": 10, "e2el": 520, "wait": 32, "lag": 2}
    assert summary["samples"]["itl"] == 2
    assert summary["duration"] == 0.52
    assert summary["output_throughput"] == approx(3 / 0.52)
    assert summary["total_token_throughput"] == approx(103 / 0.52)


def test_tokens_are_the_servers_count_and_gaps_are_between_events(report):
    summary = report([row(0, at=range(100, 490, 39), tokens=40, server_input_tokens=130, first_chunk_tokens=1)])
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (130, 40)
    assert (summary["mean_tpot_ms"], summary["mean_itl_ms"]) == (9, 39)


@pytest.mark.parametrize("usage", [None, 0])
def test_without_usage_tokens_are_events_and_never_the_length_asked(report, usage):
    summary = report([row(0, tokens=24, output_tokens=512, server_output_tokens=usage)])
    assert summary["total_output_tokens"] == 24


@pytest.mark.parametrize("reply", [{"tokens": 1}, {"at": [100], "tokens": 50}, {"at": [100] * 50, "tokens": 50}])
def test_a_reply_that_came_at_once_has_no_tpot_but_is_counted(report, reply):
    summary = report([row(0, **reply)])
    assert summary["mean_tpot_ms"] is None
    assert summary["output_throughput"] == approx(reply["tokens"] / 0.1)


def test_gaps_never_span_two_replies_nor_come_from_failed_ones(report):
    rows = [row(0, at=[]), row(1, at=[1, 3]), row(2, at=[5]), row(3, at=[0, 90], status="timeout"), row(4, at=[7, 11])]
    summary = report([*rows, unsent(5)])
    assert (summary["samples"]["itl"], summary["min_itl_ms"], summary["max_itl_ms"]) == (2, 2, 4)


SHAPES = {
    "long tail": lambda random: random.lognormal(3, 2, 20_000),
    "ties": lambda random: random.choice([0, 10, 10.000001], 20_000, p=[0.5, 0.49, 0.01]),
    "needle in a tail": lambda random: np.append(50 + random.random(19_000) * 1e-9, random.lognormal(4, 3, 1000)),
    "both signs": lambda random: random.normal(0, 1, 20_000),
    "two values": lambda random: np.array([1.0, 3.0]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_percentiles_equal_numpys_however_small_the_table(monkeypatch, shape):
    monkeypatch.setattr(distribution, "_MOST_DISTINCT", 64)
    values = SHAPES[shape](np.random.default_rng(1)).astype(float)
    found = distribution.statistics_by_rereading(lambda: np.array_split(values, 37))
    expected = [values.mean(), values.std(), values.min(), *np.percentile(values, [50, 90, 95, 99]), values.max()]
    assert list(found.values.values()) == approx(expected, rel=1e-12, abs=1e-15)


def test_figures_are_exact_over_many_batches_and_readings(tmp_path, monkeypatch):
    monkeypatch.setattr(distribution, "_MOST_DISTINCT", 64)
    monkeypatch.setattr(run, "_MOST_KEPT_EVENTS", 5000)
    rows = [each | {"tag": "ab"[each["request_id"] % 2]} for each in varied(1500, noise=0.5)]
    path = write(tmp_path / "result.parquet", rows)
    pq.write_table(pq.read_table(path), path, row_group_size=101)
    summary = summarize(path)
    gaps = np.concatenate([np.diff(each["chunk_ns"]) for each in rows]) / 1e6
    ttfts = [(each["first_token_ns"] - each["sent_ns"]) / 1e6 for each in rows]
    assert summary["completed"] == 1500
    assert summary["p99_itl_ms"] == approx(np.percentile(gaps, 99), rel=1e-12)
    assert summary["by_tag"]["b"]["p90_ttft_ms"] == approx(np.percentile(ttfts[1::2], 90), rel=1e-12)


@pytest.mark.parametrize("rows", [[failed(0), failed(1, "timeout")], [unsent(0)], []])
def test_a_result_with_no_success_has_null_latencies_and_valid_json(report, rows):
    summary = json.loads(json.dumps(report(rows, slo="ttft=1s"), allow_nan=False))
    assert (summary["completed"], summary["output_throughput"], summary["slo_attainment"]) == (0, 0, 0)
    assert summary["p99_ttft_ms"] is summary["mean_itl_ms"] is None


def test_unsent_and_interrupted_rows_are_not_failures_but_unknown_statuses_are(report):
    summary = report([row(0), row(1), row(2), failed(3, "from_the_future"), failed(4, "interrupted"), unsent(5)])
    assert (summary["failed"], summary["error_rate"]) == (1, 0.25)
    assert summary["statuses"] == {"ok": 3, "from_the_future": 1, "interrupted": 1, "unsent": 1}


def test_the_slo_counts_the_wait_and_the_failures(report):
    rows = [row(0, ttft=200), row(1, wait=150), row(2, gap=21), row(3, tokens=1), row(4, tokens=99), failed(5)]
    summary = report(rows, slo="ttft=200ms,tpot=20ms,e2e=1s")
    assert summary["slo_attainment"] == 2 / 6
    assert summary["request_goodput"] == approx(2 / summary["duration"])
    assert report(rows)["request_goodput"] is None


def test_a_journals_records_measure_as_their_stored_rows_do(report):
    rows = [row(0, ttft=200), row(1, wait=150), row(2, gap=21), row(3, tokens=1), failed(4), unsent(5)]
    live = measure_records([Record(**{name: each.get(name) for name in Record.__struct_fields__}) for each in rows])
    assert live.meets(Slo.parse("ttft=200ms,tpot=20ms")).tolist() == [True, False, False, True, False, False]
    assert (np.nanmean(live.ttft), np.nanmean(live.tpot)) == approx(
        [report(rows)[f"mean_{x}_ms"] for x in ("ttft", "tpot")]
    )


def test_an_slo_is_read_in_any_unit_and_printed_back():
    slo = Slo.parse("TTFT=0.5s, e2e=2m,tpot=500us")
    assert str(slo) == "ttft=500ms,tpot=0.5ms,e2e=120s" and slo == Slo.parse(str(slo))


@pytest.mark.parametrize("text", ["", "ttft", "ttft=500", "ttft=0ms", "ttft=-1s", "wait=5ms", "e2e=1s,e2el=2s"])
def test_a_bad_slo_is_refused(text):
    with pytest.raises(InputError, match="slo="):
        Slo.parse(text)


def test_a_p99_of_fifty_samples_is_weak(report):
    assert {"p99_ttft_ms", "p95_ttft_ms"} == {key for key in report(varied(50))["weak"] if "ttft" in key}
    assert report(varied(500))["weak"] == []


def test_tags_and_turns_get_figures_of_their_own(report):
    rows = [row(i, tag=["a", "b", None][i % 3], session_id=i // 24, turn=i % 24, ttft=100 + i % 3) for i in range(48)]
    summary = report(rows)
    assert {tag: each["mean_ttft_ms"] for tag, each in summary["by_tag"].items()} == {
        "a": 100,
        "b": 101,
        "(no tag)": 102,
    }
    assert [(turn, each["completed"]) for turn, each in summary["by_turn"].items()][-2:] == [("19", 2), ("20+", 8)]


def test_every_request_is_in_some_tag_however_many_there_are(report):
    by_tag = report([row(i, tag=f"user{i}") for i in range(70)])["by_tag"]
    assert by_tag["(other tags)"]["completed"] + len(by_tag) - 1 == 70


def test_errors_are_grouped_by_cause(report):
    rows = [failed(i, http_status=400, error=f"request {i * 977} is over 2048 tokens") for i in range(3)]
    causes = report([failed(3, "timeout", http_status=None), *rows])["errors"]
    assert [(each["count"], each["status"], each["http_status"]) for each in causes] == [
        (3, "http_error", 400),
        (1, "timeout", None),
    ]


def test_a_folder_pools_its_repeats_and_names_the_run_with_a_warning(tmp_path):
    write(tmp_path / "1.parquet", [row(0, ttft=100), row(1, ttft=100)])
    write(tmp_path / "2.parquet", [row(0, ttft=400), failed(1)])
    write_trace(tmp_path / "trace.parquet", 2)
    summary = summarize(tmp_path)
    assert (summary["completed"], summary["failed"], summary["mean_ttft_ms"]) == (3, 1, 200)
    assert summary["duration"] == approx(sum(run["duration"] for run in summary["runs"]))
    assert [each["message"][:12] for each in summary["warnings"]] == ["In 2.parquet"]


def test_a_folder_of_different_loads_or_requests_is_refused(tmp_path):
    write(tmp_path / "1.parquet", [row(0)], {"settings": {"load": {"rate": 1}}})
    write(tmp_path / "2.parquet", [row(0)], {"settings": {"load": {"rate": 2}}})
    with pytest.raises(InputError, match=r"not repeats.*rate \(1 and 2\)"):
        summarize(tmp_path)
    write(tmp_path / "2.parquet", [row(1)])
    with pytest.raises(InputError, match="their requests"):
        summarize(tmp_path)


def test_a_folder_with_a_killed_run_points_to_recover(tmp_path):
    write(tmp_path / "1.parquet", [row(0)])
    (tmp_path / "2.parquet.journal").touch()
    with pytest.raises(InputError, match="replay recover"):
        summarize(tmp_path)


def test_prompts_are_never_read(tmp_path, monkeypatch):
    read, batches = set(), TraceFile.batches
    monkeypatch.setattr(
        TraceFile, "batches", lambda file, columns, *more: read.update(columns) or batches(file, columns, *more)
    )
    path = write(tmp_path / "result.parquet", varied(30))
    summarize(path)
    diff(path, path)
    assert "chunk_ns" in read and "messages" not in read


def test_a_report_loads_no_heavy_library(tmp_path):
    path = write(tmp_path / "result.parquet", [*varied(5), failed(5), unsent(6)])
    script = (
        "import sys; from replay.cli.main import app; app(['report', sys.argv[1]], standalone_mode=False);"
        "sys.exit(' '.join({'pandas', 'scipy', 'plotly'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_time_to_the_first_answer_leaves_out_replies_that_only_reasoned(report):
    summary = report([row(0, first_answer_ns=ns(250)), row(1, first_answer_ns=None)])
    assert (summary["median_ttft_ms"], summary["median_ttfa_ms"], summary["samples"]["ttfa"]) == (100, 250, 1)
    assert "1 of 2 replies were all reasoning" in summary["notes"][0]


def test_the_hit_rate_stands_beside_the_ideal_by_turn_too(report):
    later = {"turn": 1, "input_tokens": 300, "prefix_tokens": 100, "cached_tokens": 60}
    summary = report([row(0), row(1, cached_tokens=None), row(2, session_id=0, **later), failed(3)])
    assert (summary["cache_hit_rate"], summary["ideal_cache_hit_rate"]) == (60 / 500, 100 / 500)
    turns = {turn: (each["cache_hit_rate"], each["ideal_cache_hit_rate"]) for turn, each in summary["by_turn"].items()}
    assert turns == {"0": (0, 0), "1": (60 / 300, 100 / 300)}
    unknown = report([row(0, cached_tokens=None, prefix_tokens=None)])
    assert unknown["cache_hit_rate"] is unknown["ideal_cache_hit_rate"] is None


@pytest.mark.parametrize("tokens", [20, 0])
def test_a_reply_that_is_not_streamed_has_an_e2e_and_rates_and_nothing_made_up(report, tokens):
    summary = report([whole(i, 100 + 100 * (i % 2), tokens) for i in range(100)], slo="e2e=150ms")
    assert (summary["mean_e2el_ms"], summary["slo_attainment"], summary["warnings"]) == (150, 0.5, [])
    assert summary["mean_ttft_ms"] is summary["mean_tpot_ms"] is summary["mean_itl_ms"] is None
    for figures in summary, summary["steady"]:
        assert (figures["input_throughput"], figures["output_throughput"]) == approx((1000, 10 * tokens), rel=0.03)


def test_a_limit_that_cannot_be_judged_is_named(report):
    assert "TPOT" in report([whole(0, 100, 20)], slo="tpot=1ms")["notes"][-1]


@pytest.mark.parametrize(
    ("load", "rate", "most"),
    [({}, 10, None), ({"speed": 2, "max_in_flight": 9}, 20, 9), ({"rate": 3}, 3, None), ({"concurrency": 2}, "inf", 2)],
)
def test_the_set_up_has_the_keys_of_vllm(tmp_path, load, rate, most):
    metadata = {"settings": {"model": "m", "load": load}, "started_unix_ns": 1_700_000_000 * 10**9}
    summary = summarize(write(tmp_path / "r", varied(11), metadata))
    keys = "num_prompts", "model_id", "request_rate", "max_concurrency", "date"
    assert [summary[key] for key in keys] == [11, "m", rate, most, "20231114-221320"]


def fleet(seed, odd_one):
    """Three replicas whose requests vary widely. `odd_one` changes the rows of the last."""
    ttfts = np.random.default_rng(seed).lognormal(4.5, 0.6, 300)
    rows = [row(i, ttft=ttft, url=f"http://r{i % 3}") for i, ttft in enumerate(ttfts)]
    return [odd_one(i, ttfts[i]) | {"url": "http://r2"} if i % 3 == 2 else each for i, each in enumerate(rows)]


@pytest.mark.parametrize(
    ("odd_one", "said"),
    [
        (lambda i, ttft: row(i, ttft=2 * ttft), "median TTFT"),
        (lambda i, ttft: row(i, ttft=ttft, gap=14), "median TPOT is 14.0 ms, against 10.0"),
        (lambda i, ttft: failed(i) if i >= 150 else row(i, ttft=ttft), "50% of its requests failed"),
        (lambda i, ttft: failed(i) if i < 36 else row(i, ttft=ttft), "12% of its requests failed"),
        (lambda i, ttft: failed(i, "timeout"), "100% of its requests hung"),
    ],
)
def test_a_replica_that_stands_out_is_named(report, odd_one, said):
    summary = report(fleet(0, odd_one))
    message = {each["code"]: each["message"] for each in summary["warnings"]}["uneven_replicas"]
    assert message.startswith("http://r2 stands out") and said in message and "r0" not in message
    assert [each["completed"] + each["failed"] for each in summary["by_url"].values()] == [100] * 3


def test_replicas_that_differ_by_chance_are_not_named(report):
    for seed in range(10):
        assert report(fleet(seed, lambda i, ttft: row(i, ttft=ttft))[: 20 + 30 * seed])["warnings"] == []


def test_a_replica_that_reports_no_cached_tokens_does_not_lower_the_hit_rate(report):
    summary = report(
        [row(i, url=f"http://r{i % 2}", prefix_tokens=60, cached_tokens=(60, None)[i % 2]) for i in range(20)]
    )
    assert summary["cache_hit_rate"] == summary["by_url"]["http://r0"]["cache_hit_rate"] == 0.6
    assert any(note.startswith("http://r1 gave no `cached_tokens`") for note in summary["notes"])


def test_a_replica_that_had_answered_nothing_when_the_run_was_stopped_is_named(report):
    hung = [failed(i, "interrupted", url="http://hung", end_ns=ns(9000)) for i in range(4)]
    last = failed(90, "interrupted", url="http://well", due=8900)
    summary = report([*hung, *(row(i, url="http://well") for i in range(4, 80)), last])
    assert "http://hung stands out" in {x["code"]: x["message"] for x in summary["warnings"]}["uneven_replicas"]


@pytest.mark.parametrize(("images", "ideal"), [(range(20), 19 * 90 / (20 * 356)), ([7] * 20, 19 * 90 / (20 * 356))])
def test_the_ideal_hit_rate_counts_images(report, images, ideal):
    def request(i, image):
        parts = [
            {"type": "text", "text": f"question {i}"},
            {"type": "image_url", "image_url": {"url": f"data:{image}"}},
        ]
        asked = {"role": "user", "content": f"question {i}", "extra": json.dumps({"content": parts})}
        messages = [{"role": "system", "content": "rule " * 90}, asked]
        return row(i, messages=messages, prefix_tokens=90 * (i > 0), server_input_tokens=356)

    assert report(map(request, range(20), images))["ideal_cache_hit_rate"] == approx(ideal)


def test_an_image_that_an_earlier_turn_held_can_hit(report):
    parts = [{"type": "image_url", "image_url": {"url": "data:1"}}, {"type": "text", "text": "look"}]
    first = [{"role": "user", "content": "look", "extra": json.dumps({"content": parts})}]
    second = {"session_id": 0, "turn": 1, "input_tokens": 200, "prefix_tokens": 100, "server_input_tokens": 700}
    rows = [row(0, messages=first, server_input_tokens=600), row(1, messages=[*first, {"role": "user"}], **second)]
    assert report(rows)["ideal_cache_hit_rate"] == approx(600 / 1300)


def test_more_results_than_a_process_may_open_files_are_read(tmp_path):
    for index in range(30):
        write(tmp_path / f"{index}.parquet", [row(0)])
    script = (
        "import resource, sys, replay; resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24));"
        "replay.summarize(sys.argv[1]); replay.compare(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
