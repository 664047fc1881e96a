import json
import shlex

import pytest

from tests.support import cli


@pytest.mark.slow
@pytest.mark.timed
def test_the_demo_finds_the_slower_server_twice_in_a_row_and_its_commands_are_true(tmp_path):
    out = tmp_path / "replay-demo"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    for _ in range(2):
        shown = cli("demo", cwd=tmp_path).stdout
        assert "B was worse in" in shown and "The prefix cache hit 0.0%" in shown
    assert "<html" in (out / "diff.html").read_text() and (out / "notes.txt").read_text() == "mine"

    compiling, _, _, diff = (shlex.split(line)[2:] for line in shown.splitlines() if line.startswith("$ replay"))
    assert "B was worse in" in cli(*diff, "--force", cwd=tmp_path).stdout
    cli(*compiling, "--force", cwd=tmp_path)
    made, run = (json.loads(cli("inspect", out / name, "--json").stdout) for name in ("trace.parquet", "a.parquet"))
    assert (made["requests_hash"], made["schedule_hash"]) == (run["requests_hash"], run["schedule_hash"])


def test_the_demo_replaces_no_file_that_it_did_not_make(tmp_path):
    (tmp_path / "b.parquet").write_text("mine")
    assert "in the way" in cli("demo", "-o", tmp_path, expect=2).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("b.parquet", "mine")]
