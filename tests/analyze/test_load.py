"""`load_not_held` on both sides: each way to lose load is named, and a calm run is not accused."""

import heapq
import re

import pyarrow.parquet as pq
import pytest
from pytest import approx

import replay
from replay.analyze.run import Run
from tests.analyze.results import failed, ns, row, unsent, write
from tests.mock import Exchange
from tests.support import warnings_of

DURATION = {"reason": "duration", "message": "time was up"}


def call(i, due, ms, lag=0.0, connecting=0.0, **columns):
    return row(i, due=due, lag=lag + connecting, at=[ms], tokens=1, started_ns=ns(due + lag), **columns)


def closed(lengths, users, first_id=0, starts=None, **delays):
    """Each request goes to the first slot that comes free."""
    free, rows = starts or [0] * users, []
    for i, ms in enumerate(lengths, first_id):
        rows.append(call(i, heapq.heappop(free), ms, **delays))
        heapq.heappush(free, rows[-1]["end_ns"] / 1e6)
    return rows


def talks(users, rounds, lag=0.0):
    """Conversations of a call, a second of thought, and two sub-agents side by side."""
    rows = []
    for k in range(users * rounds):
        start = k // users * (1200 + 2 * lag)
        later = {"due": start + lag + 1100, "ms": 100, "lag": lag, "session_id": k, "think_ns": ns(1000), "after": [0]}
        rows += [call(3 * k, start, 100, lag, session_id=k), *(call(3 * k + t, turn=t, **later) for t in (1, 2))]
    return rows


def capped(rows):
    """The same requests, all due at the start and held back by a cap."""
    return [each | {"scheduled_ns": 0} for each in rows]


def run(stopped=None, **load):
    return {"settings": {"load": load}, "stopped": stopped}


DEALT = closed([400] * 100, 4) + closed([20] * 100, 4, first_id=100)
CALM = {
    "a closed loop": (closed([400, 20] * 100, 8, lag=0.3), run(concurrency=8)),
    "a long drain": (closed([50] * 40 + [60_000], 8), run(concurrency=8)),
    "one request for each user": (closed([100] * 64, 64, lag=3), run(concurrency=64)),
    "users who think": (talks(4, 5), run(concurrency=4)),
    "slots that a warm-up hands over": (closed([100] * 12, 4, starts=[0, 90, 180, 270]), run(concurrency=4)),
    "an instant server": (closed([0.3] * 200, 1, lag=0.3), run(concurrency=1)),
    "a cap": (capped(closed([400, 20] * 100, 8, lag=0.3)), run(max_in_flight=8)),
    "a cap that is never reached": ([row(i) for i in range(50)], run(max_in_flight=64)),
    "one late send in hundreds": ([row(i, lag=80 * (i == 7)) for i in range(200)], run()),
    "a duration that ran out": (
        closed([100] * 40, 4) + [unsent(i) for i in range(40, 400)],
        run(DURATION, concurrency=4, duration_s=1),
    ),
    "users still thinking at the end": (
        [each if each["turn"] == 0 else unsent(i, session_id=i // 3, turn=i % 3) for i, each in enumerate(talks(4, 1))],
        run(DURATION, concurrency=4, duration_s=1),
    ),
    "passes of a loop": (
        [each | {"session_id": i % 2, "pass": i // 2} for i, each in enumerate(closed([100] * 80, 8))],
        run(DURATION, concurrency=8, duration_s=1, loop=True),
    ),
    "a trace that all but fills the duration": (closed([100] * 40, 4), run(duration_s=1.05)),
}
SHORT = {
    "slots dealt to workers": (DEALT, run(concurrency=8), "4.3 of the 8 users", True),
    "a cap dealt to workers": (capped(DEALT), run(max_in_flight=8), "stood empty", True),
    "slots refilled late": (closed([30] * 200, 8, lag=10), run(concurrency=8), "6.0 of the 8", True),
    "late turns": (talks(4, 5, lag=600), run(concurrency=4), "2.0 of the 4", True),
    "a slow accept": (closed([100] * 80, 8, connecting=900), run(concurrency=8), "for a connection", False),
    "a client at its limit": (
        closed([0.3] * 200, 2, lag=0.3),
        run(concurrency=2) | {"client": {"busy": 1.0}},
        "`--workers 2`",
        True,
    ),
    "late sends": ([row(i, lag=9 * i) for i in range(101)], run(), "95 of 101 requests.*up to 900 ms", True),
    "slow connections": ([call(i, 100 * i, 50, 2, 900) for i in range(50)], run(), "for a connection", False),
    "a short trace": (closed([100] * 40, 4), run(duration_s=30), "after 1.0 s of the 30 s.*--loop", False),
    "users who rest while a replica is down": (
        closed([100] * 20, 2) + [failed(20 + i, due=100 * (i // 2), ttft=1) for i in range(20)],
        run(DURATION, concurrency=4, duration_s=1, loop=True),
        "while a server is down",
        False,
    ),
    "a slow replica that holds its share": (
        [each | {"url": "ab"[each["request_id"] // 100]} for each in capped(DEALT)],
        {"settings": {"url": ["a", "b"], "load": {"max_in_flight": 8}}},
        "its share of the slots",
        False,
    ),
    "too few conversations": (talks(4, 1), run(concurrency=12), "At most 4 of the 12", False),
    "a stall until the end": (
        closed([100] * 20, 4) + [unsent(i) for i in range(20, 400)],
        run(DURATION, concurrency=4, duration_s=1),
        "2.0 of the 4",
        True,
    ),
}


@pytest.mark.parametrize("case", CALM)
def test_a_load_that_was_held_raises_nothing(tmp_path, case):
    assert "load_not_held" not in (found := warnings_of(write(tmp_path / "r", *CALM[case])))
    assert set(found) <= {"client_lag"} if "late" in case else not found


@pytest.mark.parametrize("case", SHORT)
def test_a_shortfall_is_named_with_its_size_and_whether_it_is_the_clients(tmp_path, case):
    rows, metadata, said, ours = SHORT[case]
    path = write(tmp_path / "r", rows, metadata)
    assert re.search(said, warnings_of(path)["load_not_held"])
    assert Run.read(path).client.lost_load == ours


def test_a_run_that_was_broken_off_is_partial_and_no_more(tmp_path):
    rows = [*closed([100] * 40, 4), failed(40, "interrupted", due=1000), *map(unsent, range(41, 99))]
    metadata = run({"reason": "interrupted"}, concurrency=4, duration_s=30)
    assert list(found := warnings_of(write(tmp_path / "r", rows, metadata))) == ["partial"]
    assert "quicker" in found["partial"]
    assert "quicker" not in warnings_of(write(tmp_path / "r", rows[:40] + rows[41:], metadata))["partial"]


@pytest.mark.timed
def test_mean_in_flight_is_the_servers_own_and_a_filtered_result_is_not_accused(serve, trace_of, run):
    server = serve(lambda exchange: Exchange.stream(exchange, ttft=0.2))
    run(trace_of(12), server, concurrency=4)
    open_ns = sum(each.ended_ns - each.arrived_ns for each in server.requests)
    span_ns = max(each.ended_ns for each in server.requests) - server.requests[0].arrived_ns
    assert replay.summarize(run.path)["mean_in_flight"] == approx(open_ns / span_ns, rel=0.15)
    some = replay.summarize(pq.read_table(run.path).take([0, 1, 11]))
    assert "load_not_held" not in [warning["code"] for warning in some["warnings"]]
