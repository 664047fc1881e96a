"""Traces and results in a real S3 server."""

import json
import os
from contextlib import ExitStack

import pytest

from tests.support import cli

pytestmark = pytest.mark.servers


@pytest.fixture
def store(servers, monkeypatch):
    """Its `variables`, and `close()` to end it early."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ExitStack() as stack:
        stack.variables = stack.enter_context(servers.seaweedfs())
        yield stack


@pytest.fixture
def replay(store, tmp_path):
    env = store.variables | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def replay(line, expect=0, **variables):
        return cli(*line.split(), env=env | variables, process=True, expect=expect, cwd=tmp_path)

    return replay


def test_a_trace_is_compiled_run_and_compared_in_a_bucket(replay, serve, tmp_path):
    server = serve()
    made = replay("synth -o s3://bucket/in/t.parquet --tokenizer words -n 6 --input-tokens 8 --output-tokens 3")
    assert made.stdout.startswith("Wrote s3://bucket/in/t.parquet:")
    run = f"run s3://bucket/in/t.parquet --url {server.url} -o s3://bucket/out/r.parquet"
    assert json.loads(replay(f"{run} --json").stdout)["path"] == "s3://bucket/out/r.parquet"
    assert "already exists" in replay(run, expect=2).stderr and len(server.requests) == 6
    replay(f"ab s3://bucket/in/t.parquet --url {server.url} --url {server.url} --runs 1 -o s3://bucket/study")
    assert "s3://bucket/study/a" in replay("diff s3://bucket/study/a s3://bucket/out/r.parquet").stdout
    found = json.loads(replay("diff s3://bucket/study/a s3://bucket/out/r.parquet --json").stdout)
    assert found["a"]["completed"] == found["b"]["completed"] == 6
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_bad_destination_is_found_before_the_run_and_a_failed_upload_loses_nothing(
    replay, store, serve, trace_of, tmp_path
):
    async def end_the_store(exchange):
        store.close()
        await exchange.stream()

    server = serve(end_the_store)
    line = f"run {trace_of(1)} --url {server.url} -o s3://bucket/r.parquet"
    assert "Cannot write to" in replay(line, expect=2, AWS_SECRET_ACCESS_KEY="wrong").stderr
    assert not server.requests

    said = replay(line, expect=1).stderr
    [kept] = (tmp_path / "cache").rglob("r.parquet")
    assert str(kept) in said and json.loads(cli("report", kept, "--json").stdout)["completed"] == 1
