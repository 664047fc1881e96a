"""`--max-idle` shortens only the time in which nothing is in flight."""

import pytest

from tests.mock import until
from tests.support import metadata_of

MS, HOUR = 1_000_000, 3600 * 10**9


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("load", [{}, {"concurrency": 2}, {"max_in_flight": 2}])
def test_all_timers_move_together_so_the_order_stays(serve, trace_of, run, load, workers):
    server = serve()
    think = [0, HOUR, 2 * HOUR, 0, 2 * HOUR, 2 * HOUR]
    trace = trace_of(session_id=[0] * 3 + [1] * 3, turn=[0, 1, 2] * 2, think_ns=think, arrival_ns=HOUR)
    rows = run(trace, server, max_idle_s=0.05, workers=workers, **load)
    later = server.requests[2:]
    assert [x.request_id for x in later] == [1, 4, 2, 5]
    assert all(b.arrived_ns - a.ended_ns >= 50 * MS for a, b in zip(server.requests[1:], later, strict=False))
    assert all(row["scheduled_ns"] <= row["released_ns"] <= row["sent_ns"] < HOUR for row in rows)
    assert metadata_of(run.path)["client"]["skipped_idle_ns"] > 3.9 * HOUR


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pause_is_kept_while_anything_is_in_flight(serve, trace_of, run, workers):
    async def script(x):
        await until(lambda: x.request_id != 2 or len(server.requests) == 3)
        await x.stream()

    server = serve(script)
    trace = trace_of(session_id=[0, 0, 1], turn=[0, 1, 0], think_ns=[0, 400 * MS, 0])
    run(trace, server, max_idle_s=0, workers=workers)
    first, second, _ = sorted(server.requests, key=lambda x: x.request_id)
    assert second.arrived_ns - first.ended_ns >= 400 * MS


@pytest.mark.timed
@pytest.mark.parametrize("workers", [1, 2])
def test_no_wait_is_longer_and_no_request_is_late_for_it(serve, trace_of, run, workers):
    server = serve()
    rows = run(trace_of(arrival_ns=[n * HOUR for n in range(6)]), server, max_idle_s=0.1, workers=workers)
    waits = sorted(b.arrived_ns - a.ended_ns for a, b in zip(server.requests, server.requests[1:], strict=False))
    assert 100 * MS <= waits[0] <= waits[2] < 130 * MS
    assert sorted(row["sent_ns"] - row["scheduled_ns"] for row in rows)[3] < 20 * MS


def test_rows_that_are_not_yet_read_are_not_skipped_over(serve, trace_of, run):
    server, n = serve(), 700
    think = [0] + [HOUR] * (n - 1) + [0]
    trace = trace_of(session_id=[0] * n + [1], turn=[*range(n), 0], think_ns=think, arrival_ns=[0] * n + [HOUR // 2])
    run(trace, server, max_idle_s=0, duration_s=1)
    assert [x.request_id for x in server.requests[:3]] == [0, n, 1]
