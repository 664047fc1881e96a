import json
import random

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replay
from replay.trace.read import TraceFile
from replay.trace.schema import TRACE_SCHEMA
from replay.trace.write import write_file
from tests.support import metadata_of, write_trace


def random_columns(rng, n):
    def text():
        return "".join(rng.choices('ab \n"\\é😀\0', k=rng.randint(0, 30)))

    def maybe(value):
        return rng.choice([None, value])

    def message():
        return {
            "role": rng.choice(["user", "tool"]),
            "content": maybe(text()),
            "extra": maybe(json.dumps({"k": text()})),
        }

    return {
        "arrival_ns": sorted(rng.randrange(10**15) for _ in range(n)),
        "think_ns": [rng.randrange(10**9) for _ in range(n)],
        "messages": [[message() for _ in range(rng.randint(1, 3))] for _ in range(n)],
        "output_tokens": [rng.randint(1, 2**31 - 1) for _ in range(n)],
        "prefix_tokens": [maybe(1) for _ in range(n)],
        "model": [maybe(text()) for _ in range(n)],
        "extra": [maybe("{}") for _ in range(n)],
    }


@pytest.mark.parametrize("seed", range(20))
def test_rows_come_back_as_written_and_hashes_ignore_their_order(tmp_path, seed):
    rng = random.Random(seed)
    columns = random_columns(rng, rng.randint(1, 40))
    file = TraceFile(write_trace(tmp_path / "t", **columns))
    table = pa.Table.from_batches(file.batches(most_rows=rng.randint(1, 9)))
    assert table.select(list(columns)).to_pydict() == columns
    shuffled = table.take(rng.sample(range(len(table)), len(table))).to_batches(rng.randint(1, 9))
    assert write_file(tmp_path / "s", TRACE_SCHEMA, shuffled, {}) == file.metadata
    assert file.hashes().items() <= file.metadata.items()


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ({"messages": [[{"role": "user", "content": "other"}]] * 2}, {"requests_hash"}),
        *(
            ({name: value}, {"requests_hash"})
            for name, value in {"output_tokens": 4, "model": "", "extra": "{}"}.items()
        ),
        ({"endpoint": "completions"}, {"requests_hash"}),
        ({"arrival_ns": 1}, {"schedule_hash"}),
        ({"think_ns": 1}, {"schedule_hash"}),
        ({"session_id": [0, 0], "turn": [0, 1]}, {"requests_hash", "schedule_hash"}),
        ({"session_id": [1, 0]}, {"requests_hash"}),
        ({"request_id": [5, 9], "tag": "x", "input_tokens": 9}, set()),
    ],
)
def test_each_hash_covers_its_own_columns(trace_of, change, changed):
    before, after = TraceFile(trace_of(2)).hashes(), TraceFile(trace_of(2, **change)).hashes()
    assert {name for name in before if before[name] != after[name]} == changed


def by_pandas(source, target):
    frame = pandas.read_parquet(source).query("request_id % 2 == 1").iloc[::-1]
    frame.astype({"output_tokens": "float64", "turn": "int64", "tag": "category"}).assign(mine=7).to_parquet(target)


def by_polars(source, target):
    import polars

    frame = polars.read_parquet(source).filter(polars.col("request_id") % 2 == 1)
    frame.cast({"output_tokens": polars.UInt64}).drop("think_ns", "extra").with_columns(mine=7).write_parquet(target)


def by_duckdb(source, target):
    import duckdb

    select = "* REPLACE (output_tokens::BIGINT AS output_tokens, NULL AS model), 7 AS mine"
    duckdb.sql(f"COPY (SELECT {select} FROM '{source}' WHERE request_id % 2 = 1) TO '{target}' (FORMAT parquet)")


def by_pyarrow(source, target):  # which keeps the metadata, hashes and all
    table = pq.read_table(source).take([1, 3, 5])
    pq.write_table(table.append_column("mine", pa.array([7] * 3)), target)


@pytest.mark.parametrize("edit", [by_pandas, by_polars, by_duckdb, by_pyarrow])
def test_an_edited_trace_replays_and_its_result_has_the_hashes_of_what_was_sent(serve, trace_of, run, tmp_path, edit):
    source, server = trace_of(arrival_ns=list(range(6)), tag="a", prefix_tokens=[None, 1] * 3), serve()
    edit(source, tmp_path / "edited.parquet")
    rows = run(tmp_path / "edited.parquet", server, concurrency=1, fresh_cache=False)
    assert [r.body["messages"][0]["content"][:7] for r in server.requests] == ["prompt1", "prompt3", "prompt5"]
    assert [(row["mine"], row["status"]) for row in rows] == [(7, "ok")] * 3
    same = write_file(tmp_path / "same", TRACE_SCHEMA, replay.load(source).take([1, 3, 5]).to_batches(), {})
    assert same.items() <= metadata_of(run.path).items()


@pytest.mark.slow
def test_a_result_is_a_trace_and_opens_in_other_tools(serve, trace_of, run, tmp_path):
    import datasets
    import polars

    trace, server = trace_of(3), serve()
    run(trace, server, save_text=True, fresh_cache=False)
    rows = run(run.path, server, fresh_cache=False)
    first, second = (sorted(r.raw for r in each) for each in (server.requests[:3], server.requests[3:]))
    assert first == second
    assert "output_text" not in rows[0]
    assert replay.load(run.path, TRACE_SCHEMA.names).equals(replay.load(trace))
    assert datasets.Dataset.from_parquet(str(run.path), cache_dir=str(tmp_path)).to_list() == rows
    assert polars.read_parquet(run.path).to_dicts() == rows


def replaced(table, name, values):
    return table.drop_columns(name).append_column(name, pa.array(values))


def stamped(table, **metadata):
    return table.replace_schema_metadata({"replay": json.dumps(metadata)})


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda t: pa.table({"prompt": ["a"]}), "not a trace"),
        (lambda t: stamped(t, format_version=2), "Upgrade"),
        (lambda t: stamped(t, format_version=1, requires=["audio"]), "requires audio"),
        (lambda t: t.slice(0, 0), "no rows"),
        (lambda t: pa.concat_tables([t, t]), "request_id 0 more than once"),
        (lambda t: replaced(t, "session_id", [4, 4]), "turn 0 of session_id 4"),
        (lambda t: replaced(t, "output_tokens", [1.5, 2]), "Round it"),
        (lambda t: replaced(t, "output_tokens", [0, 2]), "asks for no output"),
        (lambda t: replaced(t, "output_tokens", [float("nan"), 2]), "no `output_tokens`"),
        (lambda t: replaced(t, "arrival_ns", [None, 2]), "no `arrival_ns`"),
        (lambda t: replaced(t, "arrival_ns", [0, 2 * 10**18]), "ten years"),
        (lambda t: replaced(t, "messages", ["a", "b"]), "`messages` as string"),
        (lambda t: replaced(t, "messages", [[], [{"role": "user", "content": "a"}]]), "no messages"),
        (lambda t: replaced(t, "messages", [[{"role": "user", "name": "a"}]] * 2), "field `name`"),
        (lambda t: replaced(t, "extra", ["[1]", None]), "JSON object"),
        (lambda t: replaced(t, "endpoint", ["audio", None]), "one of chat, completions"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused_with_the_cause(serve, trace_of, run, tmp_path, edit, said):
    server = serve()
    pq.write_table(edit(replay.load(trace_of(2))), tmp_path / "bad.parquet")
    with pytest.raises(replay.InputError, match=said):
        run(tmp_path / "bad.parquet", server)
    assert not server.requests


@pytest.mark.slow
def test_a_damaged_or_cut_file_is_refused_or_read_right(tmp_path):
    path = write_trace(tmp_path / "t", **random_columns(random.Random(1), 20))
    whole, table, refused = path.read_bytes(), replay.load(path), 0
    rng = random.Random(2)
    for _ in range(1500):
        at = rng.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(whole[:at] if rng.random() < 0.05 else flipped)
        try:
            assert replay.load(path).equals(table), at
        except replay.InputError:
            refused += 1
    assert refused > 750


@pytest.mark.slow
def test_damage_to_the_footer_of_an_edited_file_is_refused_or_harmless_but_never_a_crash(tmp_path):
    path = write_trace(tmp_path / "t", 3)
    pq.write_table(pq.read_table(path), path)
    whole, refused = path.read_bytes(), 0
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    for at in range(footer, min(footer + 1500, len(whole))):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        try:
            replay.load(path)
        except replay.InputError:
            refused += 1
    assert refused > 100
