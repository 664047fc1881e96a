"""Graphs and compact prompts in a file."""

import random

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import replay
from replay.trace.read import TraceFile
from tests.support import metadata_of
from tests.trace.graphs import random_sessions, write_graph


@pytest.mark.parametrize("seed", range(10))
def test_a_compact_trace_has_the_prompts_and_hashes_of_its_whole_form_in_any_order(tmp_path, seed):
    rng = random.Random(seed)
    sessions = random_sessions(rng)
    whole, compact = (write_graph(tmp_path / str(form), sessions, form) for form in (False, True))
    assert metadata_of(compact)["requires"] == ["compact", "graph"]
    stored = pq.read_table(compact)
    assert stored["messages"].null_count == len(stored)
    assert replay.load(compact).equals(replay.load(whole))
    pq.write_table(stored.take(rng.sample(range(len(stored)), len(stored))), tmp_path / "shuffled")
    assert replay.load(tmp_path / "shuffled").sort_by("request_id").equals(replay.load(whole))
    assert TraceFile(tmp_path / "shuffled").hashes() == TraceFile(compact).hashes() == TraceFile(whole).count_hashes()


def test_an_edit_that_removes_a_base_is_refused_by_name(tmp_path):
    stored = pq.read_table(write_graph(tmp_path / "t", [[{}, {"base": 0}, {"base": 1}]], compact=True))
    pq.write_table(stored.filter(pc.field("turn") != 1), tmp_path / "edited")
    with pytest.raises(replay.InputError, match=r"turn 2 of session_id 0 builds on turn 1, which is not in the file"):
        replay.load(tmp_path / "edited")


@pytest.mark.parametrize(
    ("turns", "said"),
    [
        ([{"after": [1]}, {"after": [0]}], "cycle"),
        ([{}, {"after": [1]}], "cycle"),
        ([{}, {"after": [7]}], "turn 7, which is not in the file"),
        ([{}, {"after": [-3]}], "turn -3, which is not in the file"),
    ],
)
def test_a_cycle_or_a_turn_that_does_not_exist_is_refused(serve, run, tmp_path, turns, said):
    server = serve()
    with pytest.raises(replay.InputError, match=said):
        run(write_graph(tmp_path / "t", [turns]), server)
    assert not server.requests


def test_the_graph_is_part_of_the_schedule_and_not_of_the_requests(tmp_path):
    chain, fork = (TraceFile(write_graph(tmp_path / str(n), [[{}, {}, {"after": [n]}]])).hashes() for n in (1, 0))
    assert chain["requests_hash"] == fork["requests_hash"]
    assert chain["schedule_hash"] != fork["schedule_hash"]


def test_columns_that_only_share_a_name_with_ours_are_the_users_own(serve, trace_of, run, tmp_path):
    table = pq.read_table(trace_of(output_tokens=[1, 1, 1]))
    pq.write_table(table.append_column("pass", [[0, 1, 2]]).append_column("agent", [["a", "b", "c"]]), tmp_path / "own")
    assert [row["agent"] for row in run(tmp_path / "own", serve())] == ["a", "b", "c"]
