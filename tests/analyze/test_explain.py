"""Runs with a known cause: from a queue worked out here, and from the simulated server."""

import heapq
import itertools
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

import replay
from replay.sim.child import simulated_server
from tests.analyze.engine import planted
from tests.analyze.results import failed, row, unsent, varied, write
from tests.analyze.test_cache_model import plain_lru
from tests.support import cli

LONG = (61, 147, 233)
DOCUMENTS = {"prefix_tokens": 320, "prefixes": 30, "prefix_pick": "zipf", "input_tokens": 30, "output_tokens": 1}


def served(each=lambda i: {}, n=400, rate=10, slots=99, skip=()):
    """One prefill at a time, of 0.05 ms a token, in order of arrival. `late` is a delay that holds up nobody else."""
    chance, rows, due, prefilled, free = random.Random(0), [], 0, 0, [0] * slots
    for i in range(n):
        due += chance.expovariate(rate / 1000)
        columns = {"input_tokens": chance.randint(150, 250), "cached_tokens": 0, "lag": 0, "late": 0} | each(i)
        if i not in skip:
            sent, late = due + columns["lag"], columns.pop("late")
            start = due if columns["lag"] else max(due, prefilled, free[0])
            prefilled = start + 0.05 * (columns["input_tokens"] - columns["cached_tokens"])
            heapq.heapreplace(free, prefilled + 200)
            rows.append(row(i, due=due, ttft=prefilled + 10 + late - min(sent, start), **columns))
    return rows


def long_prompts(i):
    return {"input_tokens": 30_000} if i in LONG else {}


def documents(i):
    return {"input_tokens": 6000, "prefix_tokens": 5900, "cached_tokens": 0 if i % 20 == 7 else 5888}


PLANTED = {
    "other_prefills": served(long_prompts),
    "own_prompt": served(long_prompts, rate=0.02),
    "queue": served(rate=17, slots=4),
    "cache_miss": served(documents, rate=0.2),
    "client": served(lambda i: {"lag": 400 * (i % 50 == 9)}),
    "unexplained": served(lambda i: {"late": 700 * (i % 25 == 9)}),
}


@pytest.fixture
def explained(tmp_path):
    return lambda rows: replay.explain(write(tmp_path / "result.parquet", rows))


@pytest.mark.parametrize("cause", PLANTED)
def test_the_planted_cause_has_most_of_the_tail(explained, cause):
    found = explained(PLANTED[cause])
    shares = [each["share"] for each in found["causes"]]
    assert found["causes"][0]["cause"] == cause and shares[0] > 0.7
    assert shares == sorted(shares, reverse=True) and sum(shares) == approx(1) and len(shares) == 6
    assert bool(found["culprits"]) == (cause == "other_prefills")


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        ("full batch", "queue"),
        ("many prefills", "other_prefills"),
        ("long prompts", "other_prefills"),
        ("pause", "unexplained"),
    ],
)
def test_the_cause_is_found_nine_times_in_ten_whatever_the_engine(explained, plant, cause):
    runs = itertools.islice(filter(None, (planted(plant, seed) for seed in range(1000))), 20)
    firsts = [next(iter(explained(rows)["causes"]), {}).get("cause") for rows in runs]
    assert firsts.count(cause) >= 18


def test_a_wait_for_what_others_missed_is_the_caches_too(explained):
    found = explained(served(documents, rate=12))
    assert found["causes"][0]["cause"] == "cache_miss" and found["causes"][0]["share"] > 0.8
    assert {each % 20 for each in found["culprits"]} == {7} and found["delayed_requests"] > 20


def test_an_overloaded_server_has_a_tail_though_its_median_waited_too(explained):
    burst = [row(i, due=i, ttft=20 + 100 * i, tokens=10) for i in range(20)]
    rows = [*burst, *(row(i, due=90 * i - 1800, ttft=1820 + 10 * i, tokens=10) for i in range(20, 30))]
    found = explained(rows)
    assert found["p99_ttft_ms"] < 1.8 * found["median_ttft_ms"] and found["causes"][0]["cause"] == "queue"


def test_culprits_that_delayed_most_of_the_run_are_all_named(explained):
    every = range(5, 400, 25)
    found = explained(served(lambda i: {"input_tokens": 30_000} if i in every else {}))
    assert found["median_ttft_ms"] > 200 and sorted(found["culprits"]) == list(every)


def test_the_culprits_are_named_and_the_run_without_them_foreseen(explained):
    rows, without = served(long_prompts), served(skip=LONG)
    found, really = explained(rows), explained(without)
    assert sorted(found["culprits"]) == list(LONG) and "3 prompts of about 30,000" in found["conclusion"]
    assert found["p99_ttft_without_culprits_ms"] == approx(really["p99_ttft_ms"], rel=0.1)
    ttft = [{each["request_id"]: each["first_token_ns"] - each["sent_ns"] for each in run} for run in (rows, without)]
    assert found["delayed_requests"] == approx(sum(ttft[0][i] > ns + 50e6 for i, ns in ttft[1].items()), abs=4)
    for slow in found["slowest"]:
        culprit = max(i for i in LONG if i <= slow["request_id"])
        assert ("own 30,000" if slow["request_id"] in LONG else f"request {culprit}") in slow["reason"]


def test_a_prefill_that_only_stalls_streams_is_a_culprit(explained):
    streams = [row(i, due=50 * i, ttft=20, tokens=4) for i in range(40)]
    streams += [row(i, due=2000 + i, ttft=20, at=[*range(20, 2000 - i, 10), 3500 - i], tokens=195) for i in (45, 65)]
    found = explained([*streams, row(99, due=4000, ttft=1500, input_tokens=30_000)])
    assert (found["culprits"], found["stalled_streams"], found["delayed_requests"]) == ([99], 2, 0)


def test_a_server_that_froze_is_no_queue(explained):
    def thawed(each):
        """Nothing comes between 20 s and 22 s."""
        at = [ns if not 20e9 < ns < 22e9 else 22e9 for ns in each["chunk_ns"]]
        return row(each["request_id"], due=each["sent_ns"] / 1e6, at=[(ns - each["sent_ns"]) / 1e6 for ns in at])

    assert explained(map(thawed, served(rate=15)))["causes"][0]["cause"] == "unexplained"


def test_a_prefill_holds_up_only_its_own_server_of_a_fleet(tmp_path):
    rows = served(long_prompts)
    table = pq.read_table(write(tmp_path / "r", rows))
    urls = ["http://a" if each["request_id"] in LONG else "http://b" for each in rows]
    pq.write_table(table.append_column("url", pa.array(urls)), tmp_path / "r")
    assert replay.explain(tmp_path / "r")["culprits"] == []


@pytest.mark.parametrize(
    "rows",
    [served(), varied(), [row(0)], [], [unsent(0)], [failed(0)], [row(0, at=[], tokens=1)], [row(0, ttft=0, tokens=1)]],
    ids=range(8),
)
def test_nothing_is_claimed_of_a_run_with_no_tail(tmp_path, rows):
    path, page = write(tmp_path / "result.parquet", rows), tmp_path / "page.html"
    found = json.loads(cli("explain", path, "--json", "--html", page).stdout)
    assert (found["causes"], found["culprits"], found["slowest"], found["effective_cache_tokens"]) == ([], [], [], None)
    assert " no " in found["conclusion"] and "<h1>" in page.read_text()


def test_the_terminal_the_page_and_the_report_say_the_same_and_that_it_is_inferred(tmp_path):
    path = write(tmp_path / "result.parquet", [*served(long_prompts), failed(400)])
    done = cli("explain", path, "--html", tmp_path / "why.html")
    cli("report", path, "--html", tmp_path / "report.html")
    for text in done.stdout + done.stderr, (tmp_path / "why.html").read_text(), (tmp_path / "report.html").read_text():
        assert "3 prompts of about 30,000" in text and "are inferred" in text and "1 of 401 requests failed" in text
    assert "--force" in cli("explain", path, "--html", tmp_path / "why.html", expect=2).stderr


def test_repeats_and_traces_are_refused_with_a_cure(tmp_path, trace_of):
    for name in "12":
        write(tmp_path / "runs" / f"{name}.parquet", [row(0)])
    assert "1.parquet" in cli("explain", tmp_path / "runs", expect=2).stderr
    assert "replay run" in cli("explain", trace_of(1), expect=2).stderr


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    recipe = {"tokenizer": "words", "n": 300, "traffic": [DOCUMENTS]}
    return replay.compile_trace(recipe, tmp_path_factory.mktemp("trace") / "trace.parquet")


def cached_by(trace, cache_tokens, workers=1):
    """Rows of a run on so many plain caches, which get the requests in turn."""
    rows, hits = replay.load(trace).to_pylist(), np.zeros(300, int)
    for worker in range(workers):
        hits[worker::workers] = plain_lru(rows[worker::workers], cache_tokens)
    return [
        row(i, ttft=20, tokens=1, cached_tokens=hit) | each | {"server_input_tokens": 350}
        for i, (each, hit) in enumerate(zip(rows, hits, strict=True))
    ]


@pytest.mark.parametrize("size", [1500, 4000, 8000])
def test_the_size_of_a_cache_is_found_and_what_twice_that_gives(explained, trace, size):
    found, twice = explained(cached_by(trace, size)), explained(cached_by(trace, 2 * size))
    assert found["effective_cache_tokens"] == approx(size, rel=0.05)
    assert found["cache_hit_rate_at_twice"] == approx(twice["cache_hit_rate"], abs=0.01)


@pytest.mark.parametrize(
    ("size", "workers", "finding"),
    [
        (10**6, 1, "held_all"),
        (0, 1, "held_nothing"),
        (10**6, 2, "no_size_fits"),
        (10**6, 8, "no_size_fits"),
        (3000, 3, "no_size_fits"),
    ],
)
def test_no_size_is_given_where_none_is_known(explained, trace, size, workers, finding):
    found = explained(cached_by(trace, size, workers))
    assert (found["cache_finding"], found["effective_cache_tokens"]) == (finding, None)


def test_what_a_router_costs_is_told_where_replies_name_their_replica(explained, trace):
    alone = explained(cached_by(trace, 10**6))
    found = explained(each | {"replica": str(i % 8)} for i, each in enumerate(cached_by(trace, 10**6, 8)))
    lost = alone["cache_hit_rate"] - found["cache_hit_rate"]
    assert lost > 0.1 and found["cache_hit_rate_lost_to_routing"] == approx(lost, abs=0.02)
    assert alone["cache_hit_rate_lost_to_routing"] is None


def test_a_server_with_larger_blocks_is_sized_too(explained, trace):
    rows = (each | {"cached_tokens": each["cached_tokens"] // 128 * 128} for each in cached_by(trace, 4000))
    assert explained(rows)["effective_cache_tokens"] == approx(4000, rel=0.15)


def test_a_server_that_does_not_count_its_hits_is_not_sized(explained, trace):
    found = explained(each | {"cached_tokens": None} for each in cached_by(trace, 4000))
    assert found["cache_finding"] == "not_reported" and "cached_tokens" in found["cache_conclusion"]


def test_the_simulated_servers_cache_is_found_with_requests_side_by_side(trace, tmp_path):
    with simulated_server(cache_tokens=4096, step_ms=0.5, prefill_ms=0) as url:
        replay.run_trace(trace, tmp_path / "r", url=url, concurrency=3)
    assert replay.explain(tmp_path / "r")["effective_cache_tokens"] == approx(4096, rel=0.15)


def test_a_replica_that_does_not_count_its_hits_is_left_out_of_the_fit(explained, trace):
    replicas = {"url": "http://counts"}, {"url": "http://silent", "cached_tokens": None}
    found = explained(each | replicas[i % 2] for i, each in enumerate(cached_by(trace, 4000, 2)))
    assert found["effective_cache_tokens"] == approx(4000, rel=0.1)


def test_a_left_out_count_is_a_miss_where_the_server_gives_others(explained):
    rows = [each | {"cached_tokens": each["cached_tokens"] or None} for each in PLANTED["cache_miss"]]
    found = explained(rows)
    assert found["causes"][0]["cause"] == "cache_miss" and found["slowest"][0]["uncached_tokens"] == 6000


def test_a_culprit_in_a_loop_is_named_with_its_pass(explained):
    rows = [
        each | {"request_id": i % 100, "session_id": i % 100, "pass": i // 100}
        for i, each in enumerate(served(long_prompts))
    ]
    found = explained(rows)
    assert sorted((each["request_id"], each["pass"]) for each in found["culprit_details"]) == [
        (33, 2),
        (47, 1),
        (61, 0),
    ]
    assert "47 in pass 1" in found["conclusion"]


def test_the_passes_of_a_loop_share_one_cache(explained, tmp_path):
    """Four conversations of three turns go round twelve times, with six passes under way at once."""
    recipe = {"tokenizer": "words", "n": 4, "traffic": [{"turns": 3, "input_tokens": 400, "output_tokens": 1}]}
    trace = replay.load(replay.compile_trace(recipe, tmp_path / "trace.parquet")).to_pylist()

    def looped(cache_tokens):
        sent = sorted(((number, each) for number in range(12) for each in trace), key=lambda x: x[0] + 3 * x[1]["turn"])
        hits = plain_lru([each | {"model": number} for number, each in sent], cache_tokens)
        rows = [
            row(i, ttft=20, tokens=1, cached_tokens=hit)
            | each
            | {"pass": number, "server_input_tokens": each["input_tokens"]}
            for i, ((number, each), hit) in enumerate(zip(sent, hits, strict=True))
        ]
        return explained(sorted(rows, key=lambda each: (each["pass"], each["request_id"])))

    assert looped(14_000)["effective_cache_tokens"] == approx(14_000, rel=0.15)
    ample = looped(10**6)
    assert ample["cache_finding"] == "held_all" and looped(ample["least_cache_tokens"])["cache_finding"] == "held_all"


def test_a_cache_that_missed_much_under_load_is_not_said_to_have_kept_all(explained, trace):
    rows = cached_by(trace, 10**6)
    crowded = [
        each | {"first_token_ns": 10**11, "cached_tokens": each["cached_tokens"] * (i % 2)}
        for i, each in enumerate(rows)
    ]
    found = explained(rows[:100] + crowded[100:])
    assert found["cache_finding"] != "held_all" and "would not help" not in found["cache_conclusion"]


def test_a_long_run_is_explained_a_stretch_at_a_time(explained, monkeypatch):
    whole = explained(served(long_prompts))
    monkeypatch.setattr("replay.analyze.explain.timings._STRETCH", 150)
    monkeypatch.setattr("replay.analyze.explain.timings._CONTEXT", 50)
    parts = explained(served(long_prompts))
    assert sorted(parts["culprits"]) == list(LONG) and parts["delayed_requests"] == approx(
        whole["delayed_requests"], abs=2
    )
