"""Files as format 1 was released. They must open, whole, for ever: add to them, and never make them again."""

import shutil
from pathlib import Path

import pytest

import replay
from replay.trace.journal import MAGIC, frames
from replay.trace.read import TraceFile
from replay.trace.result import recover

FORMAT_1 = Path(__file__).parent / "format-1"
HASHES = {"requests_hash": "12fe95dd8db0a2a6910a39e45fd3d3e4", "schedule_hash": "2ad1ea5a705fbbed333b4d7056217ccb"}
AGENTS = Path(__file__).parent / "agents"  # a compact graph, and its result from a looped run on a fleet
STEADY = Path(__file__).parent / "steady"  # a steady start, with its journal of version 3
AGENT_HASHES = {
    "requests_hash": "57928f855c38667f6b506f250db3dc2a",
    "schedule_hash": "630afa745ddccad374452ce44112cf2f",
}


@pytest.mark.parametrize("name", ["trace.parquet", "result.parquet"])
def test_the_hashes_of_released_files_stay(name):
    assert TraceFile(FORMAT_1 / name).count_hashes() == HASHES


def test_a_released_trace_replays(serve, run):
    server = serve(models=[{"id": "m"}, {"id": "lora", "parent": "m"}])
    rows = run(FORMAT_1 / "trace.parquet", server)
    assert server.ids == [0, 1, 2, 3]
    assert [row["request_hash"] for row in rows] == replay.load(FORMAT_1 / "result.parquet")["request_hash"].to_pylist()


def test_a_released_result_reports():
    summary = replay.summarize(FORMAT_1 / "result.parquet")
    assert (summary["completed"], summary["failed"], summary["total_output_tokens"]) == (3, 1, 9)


def near_the_ends_of_frames(journal):
    return [min(end + off, len(journal)) for *_, end in frames(journal, len(MAGIC)) for off in (-1, 0, 1, 8, 17)]


def test_a_released_journal_gives_its_result_and_cut_at_any_byte_loses_only_the_rest(tmp_path):
    shutil.copy(FORMAT_1 / "trace.parquet", tmp_path)
    whole, final = (FORMAT_1 / "result.parquet.journal").read_bytes(), replay.load(FORMAT_1 / "result.parquet")
    kept = []
    for size in sorted({*range(0, len(whole), 13), *near_the_ends_of_frames(whole)}):
        (tmp_path / "r.journal").write_bytes(whole[:size])
        try:
            recover(tmp_path / "r", force=True)
        except replay.InputError as error:
            assert "within its header" in str(error) and not kept
            continue
        rows = zip(replay.load(tmp_path / "r", final.column_names).to_pylist(), final.to_pylist(), strict=True)
        kept.append([row == expected for row, expected in rows if row["status"] not in ("unsent", "interrupted")])
    assert all(map(all, kept)) and kept == sorted(kept, key=len)
    assert {len(each) for each in kept} == {0, 1, 2, 3, 4}
    assert replay.load(tmp_path / "r", final.column_names).equals(final, check_metadata=True)


def test_a_stored_compact_graph_replays_in_its_order(serve, run):
    server = serve()
    assert TraceFile(AGENTS / "trace.parquet").count_hashes() == AGENT_HASHES
    rows = run(AGENTS / "trace.parquet", server)
    assert [row["request_hash"] for row in rows] == replay.load(AGENTS / "looped.parquet")["request_hash"].to_pylist()[
        :7
    ]
    seen = {request.request_id: request for request in server.requests}
    by_turn = {(row["session_id"], row["turn"]): seen[row["request_id"]] for row in rows}
    waits = [(by_turn[row["session_id"], turn], seen[row["request_id"]]) for row in rows for turn in row["after"] or ()]
    assert waits and all(earlier.ended_ns < later.arrived_ns for earlier, later in waits)
    assert all(request.body["tools"] for request in server.requests)


def test_a_stored_looped_result_of_a_fleet_reports_and_is_the_trace_of_its_first_pass():
    looped = TraceFile(AGENTS / "looped.parquet")
    assert looped.metadata["requires"] == ["compact", "graph", "passes"]
    assert looped.count_hashes() == AGENT_HASHES
    assert replay.summarize(looped.path)["completed"] == 56


def test_a_journal_of_a_looped_run_on_a_fleet_gives_its_passes(tmp_path):
    for name in ("trace.parquet", "killed.parquet.journal"):
        shutil.copy(AGENTS / name, tmp_path)
    recover(tmp_path / "killed.parquet")
    rows = replay.load(tmp_path / "killed.parquet").to_pylist()
    assert TraceFile(tmp_path / "killed.parquet").count_hashes() == AGENT_HASHES
    assert ({row["pass"] for row in rows}, len({row["url"] for row in rows} - {None})) == ({0, 1}, 2)
    assert [row["status"] for row in rows].count("ok") == 9


def test_a_stored_steady_start_opens_and_its_journal_gives_the_same_rows(tmp_path):
    for name in ("trace.parquet", "result.parquet.journal"):
        shutil.copy(STEADY / name, tmp_path)
    recover(tmp_path / "result.parquet")
    stored = replay.load(STEADY / "result.parquet")
    assert TraceFile(STEADY / "result.parquet").metadata["requires"] == ["copies", "passes", "phases"]
    assert replay.load(tmp_path / "result.parquet", stored.column_names).equals(stored)
    assert set(stored["phase"].to_pylist()) == {"measured", "primer", "skipped"}
