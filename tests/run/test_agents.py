"""Sub-agents, compact traces, loops and fleets, by the server's record."""

import asyncio
import random
from collections import Counter

import pytest

import replay
from replay.trace.read import TraceFile
from tests.support import cli, every, metadata_of, warnings_of
from tests.trace.graphs import random_sessions, write_graph

MS = 1_000_000
FORK_AND_JOIN = [
    {},
    {"after": [0], "agent": "a"},
    {"after": [0], "agent": "b"},
    {"after": [1], "agent": "a"},
    {"after": [2, 3], "think_ns": 40 * MS},
    {"after": [], "agent": "background", "think_ns": 60 * MS},
]


@pytest.mark.parametrize("load", [{}, {"concurrency": 1}, {"concurrency": 2, "workers": 2}, {"max_in_flight": 6}])
def test_sub_agents_overlap_and_their_parent_waits_for_all(serve, run, tmp_path, load):
    async def script(x):
        while x.request_id % 6 in (1, 2) and not {1, 2} <= {each - x.request_id // 6 * 6 for each in server.ids}:
            await asyncio.sleep(0.005)  # neither sub-agent is answered until both have come
        await x.stream(0.02)

    server = serve(script)
    rows = run(write_graph(tmp_path / "t", [FORK_AND_JOIN] * 2), server, timeout_s=20, **load)
    assert {row["status"] for row in rows} == {"ok"}
    seen = sorted(server.requests, key=lambda r: r.request_id)
    for first in (0, 6):
        root, a, b, a2, join, _ = seen[first : first + 6]
        assert min(a.arrived_ns, b.arrived_ns) > root.ended_ns
        assert a2.arrived_ns > a.ended_ns
        assert join.arrived_ns >= max(b.ended_ns, a2.ended_ns) + 40 * MS
        assert rows[first + 5]["scheduled_ns"] == rows[first]["scheduled_ns"] + 60 * MS
    if load.get("concurrency") == 1:
        assert seen[6].arrived_ns > max(r.ended_ns for r in seen[:6])


def test_a_failed_request_leaves_unsent_only_what_waits_for_it(serve, run, tmp_path):
    server = serve(lambda x: x.answer(500, b"boom") if x.request_id == 1 else x.stream())
    rows = run(write_graph(tmp_path / "t", [FORK_AND_JOIN, [{}]]), server, concurrency=1)
    assert [row["status"] for row in rows] == ["ok", "http_error", "ok", "unsent", "unsent", "ok", "ok"]
    assert server.ids == [0, 1, 2, 5, 6]


@pytest.mark.parametrize("load", [{}, {"concurrency": 2, "workers": 2}])
def test_a_compact_trace_sends_the_bodies_of_its_whole_form_and_its_result_stays_compact(serve, run, tmp_path, load):
    sessions, bodies, hashes = random_sessions(random.Random(1), 6), [], []
    for compact in (False, True):
        server = serve()
        run(write_graph(tmp_path / str(compact), sessions, compact), server, salt="s", **load)
        bodies.append({r.request_id: r.raw for r in server.requests})
        hashes.append(replay.load(run.path)["request_hash"].to_pylist())
        assert TraceFile(run.path).is_compact == compact
    assert bodies[0] == bodies[1] and len(bodies[0]) == sum(map(len, sessions))
    assert hashes[0] == hashes[1]


def test_an_open_loop_goes_round_at_its_own_pace(serve, trace_of, run):
    rows = run(trace_of(arrival_ns=every(0.02, 3)), serve(), loop=True, duration_s=0.75)
    assert [row["scheduled_ns"] for row in rows if row["status"] == "ok"][:7] == every(0.02, 7)
    with pytest.raises(replay.InputError, match="all due at once"):
        run(trace_of(3), serve(), loop=True, duration_s=1)


def test_a_session_header_has_one_value_a_conversation_and_new_ones_in_each_run(serve, trace_of, run):
    server, trace = serve(), trace_of(session_id=[5, 5, 9], turn=[0, 1, 0])
    for _ in range(2):
        run(trace, server, session_header="X-Session-ID", concurrency=1)
    values = [r.headers["x-session-id"] for r in server.requests]
    assert [values.index(value) for value in values] == [0, 0, 2, 3, 3, 5]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_fleet_gets_whole_conversations_in_turn(serve, trace_of, run, transport, workers):
    fleet = [serve() for _ in range(3)]
    trace = trace_of(session_id=[n // 2 for n in range(12)], turn=[0, 1] * 6)
    rows = run(trace, [each.url for each in fleet], concurrency=2, workers=workers, transport=transport)
    assert [each.ids for each in fleet] == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]
    assert [row["url"] for row in rows] == [f"{fleet[n // 2 % 3].url}/v1" for n in range(12)]


def test_a_replica_that_dies_costs_only_its_own_requests(serve, trace_of, tmp_path, transport):
    async def dying(x):
        await asyncio.get_running_loop().run_in_executor(None, dead.die)

    alive, dead, result = serve(), serve(dying), tmp_path / "r.parquet"
    flags = ["--url", alive.url, "--url", dead.url, "--concurrency", 2, "--transport", transport]
    cli("run", trace_of(60), "-o", result, *flags, expect=1)
    assert alive.ids == list(range(0, 60, 2))
    outcomes = Counter((row["url"], row["status"] == "ok") for row in replay.load(result).to_pylist())
    assert outcomes == {(f"{alive.url}/v1", True): 30, (f"{dead.url}/v1", False): 30}
    assert metadata_of(result)["stopped"] is None and "errors" in warnings_of(result)
