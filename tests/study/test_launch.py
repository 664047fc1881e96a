"""Servers that a study starts itself, and `tune`. They are judged by the record that those servers keep."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from replay.errors import InputError
from replay.study.folder import open_folder
from replay.study.grid import candidates_of
from replay.study.server import ServerCommand
from tests.mock import reserve_port
from tests.support import ROOT, cli, start_cli

ENV = {"PYTHONPATH": str(ROOT)}


class Launchable:
    def __init__(self, folder, port):
        self.port = port
        self.url, self.record = f"http://127.0.0.1:{self.port}", folder / "starts.jsonl"

    def command(self, step_ms, rest=""):
        return (
            f"{sys.executable} {Path(__file__).with_name('launchable.py')} {self.record} {self.port} {step_ms} {rest}"
        )

    @property
    def starts(self):
        return [json.loads(line) for line in self.record.read_text().splitlines()] if self.record.exists() else []

    @property
    def survivors(self):
        def lives(pid):
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return [pid for start in self.starts for pid in start["pids"] if lives(pid)]


@pytest.fixture
def server(tmp_path):
    with reserve_port() as reserved:
        yield Launchable(tmp_path, reserved.getsockname()[1])


def wait_until(holds, process=None):
    deadline = time.monotonic() + 90
    while not holds():
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_two_builds_take_turns_on_one_port_and_leave_nothing_behind(server, trace_of, tmp_path):
    rest = "--api-key hunter2hunter2 '$(touch pwned)' ;"
    flags = ["--url", server.url, "--url", server.url, "-o", "out", "--runs", 2, "--junit", "gate.xml", "--markdown"]
    flags += ["--launch", server.command(1, rest), "--launch", server.command(2, rest)]
    done = cli("ab", trace_of(4), *flags, cwd=tmp_path)
    assert [start["step_ms"] for start in server.starts] == ["1", "2", "2", "1"]
    assert server.starts[0]["rest"] == ["--api-key", "hunter2hunter2", "$(touch pwned)", ";"]
    assert not server.survivors and not (tmp_path / "pwned").exists()
    assert "--api-key [hidden]" in (tmp_path / "out/b/run-02.log").read_text()
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in data for data in [*written, (done.stdout + done.stderr).encode()])

    assert "nothing was sent" in cli("ab", trace_of(4), *flags, cwd=tmp_path, expect=2).stderr
    assert len(server.starts) == 4


def test_a_server_that_does_not_start_shows_the_end_of_its_log(server, trace_of, tmp_path):
    flags = ["--url", server.url, "--launch", server.command("crash"), "--concurrency", "1", "-o", tmp_path / "out"]
    assert "out of memory" in cli("sweep", trace_of(4), *flags, expect=1).stderr
    assert len(server.starts) == 1 and not server.survivors


def test_a_command_that_did_not_start_can_be_mended_without_force(server, trace_of, tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit(5)")  # the user's own, which the keeper must not import
    flags = [trace_of(4), "--url", server.url, "--concurrency", "1", "-o", "out", "--launch"]
    assert "out of memory" in cli("sweep", *flags, server.command("crash"), cwd=tmp_path, expect=1).stderr
    assert "must stay in the foreground" in cli("sweep", *flags, "true", cwd=tmp_path, expect=1).stderr


@pytest.mark.slow
def test_a_server_that_dies_is_reported_and_started_again(server, trace_of, tmp_path):
    flags = [trace_of(200), "--url", server.url, "--launch", server.command("mortal"), "-o", tmp_path / "out", "--json"]
    first = cli("sweep", *flags, "--rate", "100,1000", env=ENV)
    assert "out of memory" in first.stderr and len(server.starts) == 2
    resumed = cli("sweep", *flags, "--rate", "100,1000,2000", env=ENV)
    for done in first, resumed:
        [said] = [x["message"] for x in json.loads(done.stdout)["warnings"] if "which counts" in x["message"]]
        assert "ended with code 7" in said and "rate-100.parquet" in said
    assert not server.survivors


def test_a_port_that_answers_is_refused_and_left_alone(server, serve, trace_of, tmp_path):
    other = serve()
    flags = ["--url", other.url, "--launch", server.command(1), "--concurrency", "1", "-o", tmp_path / "out"]
    assert "already answers" in cli("sweep", trace_of(4), *flags, expect=2).stderr
    assert not server.starts and not other.requests


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_server_ends_with_the_study_however_that_ends(server, trace_of, tmp_path, number):
    flags = ["--url", server.url, "--launch", server.command(50), "--concurrency", "1,2", "-o", tmp_path / "out"]
    with start_cli("sweep", trace_of(50, output_tokens=100), *flags) as study:
        journal = tmp_path / "out/concurrency-1.parquet.journal"
        wait_until(lambda: journal.exists() and journal.stat().st_size, study)
        study.send_signal(number)
        study.communicate(timeout=90)
    wait_until(lambda: not server.survivors)
    assert len(server.starts) == 1


def study_file(server, trace, tmp_path, grid, rest=""):
    path = tmp_path / "study.toml"
    path.write_text(
        f'trace = "{trace.name}"\nurl = "{server.url}"\nlaunch = "{server.command("{step}", rest)}"\n'
        f'slo = "p90_ttft=150ms"\nconcurrency = "auto"\nduration = 1.5\n[grid]\n{grid}'
    )
    return path


@pytest.mark.slow
@pytest.mark.timed
def test_tune_finds_the_largest_batch_and_records_what_fails(server, trace_of, tmp_path):
    trace = trace_of(40, output_tokens=80)
    study = study_file(server, trace, tmp_path, 'step = [3, "crash"]\nbatch = [8, 2]', "--max-batch={batch}")
    found = json.loads(cli("tune", study, "-o", tmp_path / "out", "--json", "--html", tmp_path / "page.html").stdout)
    assert found["best"]["values"] == {"step": 3, "batch": 8} and found["best"]["confirmation"] == "confirmed"
    assert 8 <= found["best"]["concurrency"] <= 16 and found["best"]["command"].endswith("--max-batch=8")
    assert [trial["outcome"] for trial in found["trials"]] == ["measured", "dropped", "not_started", "not_started"]
    assert found["trials"][1]["runs"] == 1 and "out of memory" in found["trials"][2]["log_end"]
    assert not server.survivors and "--max-batch=8" in (tmp_path / "page.html").read_text()
    assert "nothing was sent" in cli("tune", study, "-o", tmp_path / "out", expect=2).stderr


@pytest.mark.slow
@pytest.mark.timed
def test_tune_rejects_a_leader_whose_replies_are_corrupt_and_resumes_after_a_kill(server, trace_of, tmp_path):
    study = study_file(server, trace_of(40, output_tokens=50), tmp_path, 'step = [2, "broken"]', "--max-batch=2")
    flags = [study, "-o", tmp_path / "out", "--concurrency", "1,12", "--duration", 1, "--json"]
    with start_cli("tune", *flags, env=ENV) as first:
        wait_until(lambda: len(server.starts) == 2, first)
        first.kill()
        first.communicate()
    wait_until(lambda: not server.survivors)
    kept = (tmp_path / "out/step=2/concurrency-1.parquet").read_bytes()
    found = json.loads(cli("tune", *flags, env=ENV).stdout)
    assert [trial["outcome"] for trial in found["trials"]] == ["measured", "rejected"]
    assert found["best"]["values"] == {"step": 2} and found["trials"][1]["verify"] == "corrupt"
    assert (tmp_path / "out/step=2/concurrency-1.parquet").read_bytes() == kept


@pytest.mark.slow
@pytest.mark.timed
def test_tune_rejects_a_configuration_that_meets_the_slo_with_short_replies(server, trace_of, tmp_path):
    study = study_file(server, trace_of(40, output_tokens=50), tmp_path, 'step = ["lazy"]')
    flags = ["--concurrency", 2, "--duration", 1, "--slo", "p90_e2e=5s", "--engine", "vllm", "--json"]
    found = json.loads(cli("tune", study, "-o", tmp_path / "out", *flags, env=ENV, expect=1).stdout)
    assert found["best"] is None and found["trials"][0]["outcome"] == "rejected"
    assert "length_mismatch" in found["trials"][0]["error"]


def test_tune_keeps_its_findings_until_it_has_new_ones(server, trace_of, tmp_path):
    study = study_file(server, trace_of(4), tmp_path, 'step = ["crash"]')
    flags = [study, "-o", tmp_path / "out", "--html", tmp_path / "page.html"]
    cli("tune", *flags, expect=1)
    assert "nothing was sent" in cli("tune", *flags, expect=2).stderr
    assert "Wrote" in cli("tune", *flags, "--slo", "p90_ttft=1s", expect=1).stderr  # it is not the same study
    (tmp_path / "out/step=crash/concurrency-9.parquet").touch()
    assert "in the way" in cli("tune", *flags, "--concurrency", 9, expect=2).stderr
    assert (tmp_path / "out/tune.json").exists()


def test_force_deletes_the_runs_of_every_trial_before_the_first(server, trace_of, tmp_path):
    study = study_file(server, trace_of(4), tmp_path, "step = [1, 2]")
    old = [tmp_path / "out" / name / "run.parquet" for name in ("step=2", "confirm/step=2/step=1/8", "mine")]
    for path in old:
        with open_folder(path.parent, {}) as folder, folder.making(path):
            path.touch()
    (tmp_path / "out/step=1").touch()  # which ends the tuning at its first trial
    cli("tune", study, "-o", tmp_path / "out", "--force", expect=2)
    assert [path.exists() for path in old] == [False, False, True]


def test_the_grid_is_found_as_any_other_key_is(server, trace_of, tmp_path):
    study = study_file(server, trace_of(4), tmp_path, "step = [1, 2]")
    flags = [study, "-o", tmp_path / "out", "--dry-run"]
    study.write_text(study.read_text().replace("[grid]", "[Grid]"))
    assert len(cli("tune", *flags).stdout.splitlines()) == 2
    study.write_text(study.read_text().replace("[Grid]", "[gird]"))
    assert "Did you mean `grid`?" in cli("tune", *flags, expect=2).stderr


def test_a_dry_run_lists_the_trials_and_starts_nothing(server, trace_of, tmp_path):
    study = study_file(server, trace_of(4), tmp_path, 'step = [1, 2]\nkey = ["a b; c"]', "--x {key}")
    lines = cli("tune", study, "-o", tmp_path / "out", "--dry-run").stdout.splitlines()
    assert len(lines) == 2 and lines[1].endswith("2 --x 'a b; c'")
    assert not server.starts and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("grid", "said"),
    [
        (None, "no table"),
        ({"b": [1]}, "not in"),
        ({"a": [1], "b": [1]}, "would change nothing"),
        ({"a": []}, "must be a list"),
        ({"a": [1, "1"]}, "twice"),
        ({"a": list(range(1001))}, "The most is"),
    ],
)
def test_a_bad_grid_is_refused(grid, said):
    with pytest.raises(InputError, match=said):
        candidates_of(grid, ServerCommand.parse("serve --a {a}"))


def test_a_value_is_one_argument_and_json_keeps_its_braces():
    command = ServerCommand.parse("""A=1 serve {flag} --x={a} '{"k": {a}}' --hf-token {key}""")
    [candidate] = candidates_of({"a": ["../{flag} 2"], "flag": [""], "key": ["abcdefgh"]}, command)
    expected = ("env", "A=1", "serve", "--x=../{flag} 2", '{"k": ../{flag} 2}', "--hf-token", "abcdefgh")
    assert candidate.command.arguments == expected
    assert "/" not in candidate.folder_name and "abcdefgh" not in candidate.folder_name + candidate.name
