import csv
import json
import re
import subprocess

import pytest
from pytest import approx

from replay.analyze.findings import Finding, OfReplies
from replay.cli.output import Form
from replay.cli.report import show_report
from replay.render.blocks import Table, number, percent
from replay.render.findings import words
from replay.render.terminal import print_table
from tests.analyze.results import failed, row, summarize, varied, whole, write
from tests.support import COMMAND, cli, environment, write_trace

HOSTILE = "[red]x[/red] \x1b[2J <b>|@someone"


@pytest.fixture
def sides(tmp_path):
    return write(tmp_path / "a.parquet", varied()), write(tmp_path / "b.parquet", varied(slower=1.6))


@pytest.fixture
def hostile(tmp_path):
    rows = [row(i, tag=HOSTILE if i % 2 else "plain") for i in range(30)]
    return write(tmp_path / "hostile.parquet", [*rows, failed(30, error=HOSTILE)])


def test_json_is_alone_on_stdout_and_warnings_go_to_stderr(hostile, tmp_path):
    done = cli("report", hostile, "--json", "--slo", "ttft=1s", "--csv", tmp_path / "rows.csv")
    assert json.loads(done.stdout) == summarize(hostile, slo="ttft=1s")
    assert "warning [errors]" in done.stderr


def test_a_tripped_gate_exits_1_and_still_prints_the_diff(sides):
    done = cli("diff", *sides, "--json", "--max-regression", "median_ttft_ms=5%", expect=1)
    assert json.loads(done.stdout)["metrics"]["median_ttft_ms"]["verdict"] == "worse"
    assert "median_ttft_ms is worse by 60.0%" in done.stderr
    assert "| **worse** |" in cli("diff", *sides, "--markdown", "--max-regression", "median_ttft_ms=80%").stdout


def test_bad_input_exits_2_with_its_cure(sides, hostile, tmp_path):
    (taken := tmp_path / "taken.html").write_text("mine")
    (tmp_path / "empty").mkdir()
    for arguments, cure in [
        (["diff", sides[0], hostile], "--allow-different"),
        (["report", write_trace(tmp_path / "trace.parquet", 1)], "replay run"),
        (["report", tmp_path / "empty"], "holds no result"),
        (["report", hostile, "--window", "soon"], "START,END"),
        (["report", hostile, "--attainment", "99%"], "--slo"),
        (["report", hostile, "--percentiles", "50,nan"], "between 0 and 100"),
        (["report", hostile, "--html", taken], "--force"),
        (["report", hostile, "--csv", hostile, "--force"], "another name"),
    ]:
        done = cli(*arguments, expect=2)
        assert cure in done.stderr and not done.stdout
    assert taken.read_text() == "mine"


def test_other_peoples_text_is_shown_and_not_obeyed(hostile):
    for done in cli("report", hostile, "--details"), cli("diff", hostile, hostile, "--details"):
        for stream in done.stdout, done.stderr:
            assert "[red]x[/red] \\x1b[2J" in stream and "\x1b" not in stream
    markdown = cli("diff", hostile, hostile, "--markdown").stdout + cli("report", hostile, "--markdown").stdout
    assert "\\<b\\>\\|" in markdown and "@someone" not in markdown and "\x1b" not in markdown


@pytest.mark.parametrize("columns", [80, 40])
def test_no_figure_is_cut_on_a_narrow_terminal(tmp_path, columns):
    a, b = (
        write(tmp_path / name, [row(i, ttft=ttft, tag="a rather long name of a class" * (i % 2)) for i in range(40)])
        for name, ttft in [("a.parquet", 123_456), ("b.parquet", 654_321)]
    )
    commands = ("report", a, "--slo", "ttft=1s"), ("diff", a, b)
    out = "".join(cli(*command, "--details", env={"COLUMNS": str(columns)}).stdout for command in commands)
    assert "…" not in out and "123,456*" in out and re.search(r"123,456 +654,321 +\+430% +\+430% to \+430%", out)
    assert max(len(line) for line in out.splitlines() if "─" in line) <= 80


def test_a_word_stays_whole_in_a_table_that_is_wider_than_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = [["large", "32 users", *["1,985"] * 6, "burst_delivery, client_lag"]]
    print_table(Table("Points", ["name", "load", *"abcdef", "warnings"], rows, (0, 1, 8)))
    assert {"large", "users", "burst_delivery,", "client_lag"} <= set(capsys.readouterr().out.split())


def test_figures_never_round_to_a_false_all_or_none():
    assert [percent(share) for share in (1, 0.99996, 0.5, 0.00004, 0)] == ["100%", "99.996%", "50.0%", "0.004%", "0%"]
    assert [number(value) for value in (None, 0.5, 999.97, 12345.6)] == ["-", "0.50", "1,000", "12,346"]


def test_csv_has_every_request_and_keeps_text_as_text(tmp_path):
    tags = ["=SUM(A1)", "@x", "007", "1-2", 'a,"b"\nc', "é"]
    rows = [row(i, tag=tag, wait=5) for i, tag in enumerate(tags)]
    result = write(tmp_path / "result.parquet", [*rows, failed(6, error=" -2+3")])
    show_report(result, Form.SCREEN, "ttft=1s", csv=tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        *good, bad = csv.DictReader(file)
    assert [each["tag"] for each in good] == ["'=SUM(A1)", "'@x", "'007", "'1-2", 'a,"b"\nc', "é"]
    assert [float(good[0][name]) for name in ("wait_ms", "ttft_ms", "tpot_ms", "meets_slo")] == [5, 100, 10, 1]
    assert (bad["error"], bad["ttft_ms"], bad["meets_slo"]) == ("' -2+3", "", "0")


def test_attainment_gates_on_the_slo_and_a_run_that_was_cut_short_cannot_pass(tmp_path):
    rows = [row(i, ttft=100 + 900 * (i < 3)) for i in range(100)]
    gate = "report", write(tmp_path / "whole.parquet", rows), "--slo", "ttft=500ms", "--attainment"
    assert "passed" in cli(*gate, "97%").stderr
    done = cli(*gate, "0.98", "--json", expect=1)
    assert json.loads(done.stdout)["slo_attainment"] == 0.97 and "97.0% of the requests met" in done.stderr
    write(gate[1], [*rows, failed(100, "interrupted")])
    assert "cut short" in cli(*gate, "50%", expect=1).stderr.splitlines()[-1]


def test_chosen_percentiles_are_shown_and_added_to_the_json(tmp_path):
    result = write(tmp_path / "result.parquet", [row(i, ttft=i, gap=i) for i in range(1, 102)])
    summary = json.loads(cli("report", result, "--percentiles", "p99.9, 25", "--json").stdout)
    assert [summary[key] for key in ("p25_ttft_ms", "p25_itl_ms", "p99.9_ttft_ms", "p90_ttft_ms")] == [
        26,
        26,
        approx(100.9),
        91,
    ]
    assert "p99.9_ttft_ms" in summary["weak"] and "p25_ttft_ms" not in summary["weak"]
    assert re.search(r"mean +p25 +p99.9 +max", cli("report", result, "--percentiles", "25,99.9").stdout)


@pytest.mark.parametrize(("tokens", "absent"), [(20, "TTFT|TPOT|ITL"), (0, "TTFT|TPOT|ITL|output| out")])
def test_replies_that_are_not_streamed_leave_no_empty_rows(tmp_path, capsys, tokens, absent):
    rows = [whole(i, 300, tokens) | {"tag": "ab"[i % 2]} for i in range(60)]
    show_report(write(tmp_path / "result.parquet", rows), Form.DETAILS, html=tmp_path / "page.html")
    out, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "E2E" in out and not re.search(f"{absent}| - ", out.replace(str(tmp_path), ""))
    assert not re.search("TTFT|TPOT", page[page.index("<main>") : page.index("</main>")])


def test_files_are_written_though_nobody_reads_the_output(hostile, tmp_path):
    command = [*COMMAND, "report", hostile, "--csv", tmp_path / "rows.csv"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment())
    process.stdout.close()
    assert "Traceback" not in process.stderr.read()
    process.wait()
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 32


def test_a_report_fits_one_screen_and_says_each_doubt_once(tmp_path):
    for name in "123":
        rows = [row(i, session_id=i // 24, turn=i % 24, tag="ab"[i % 2], output_tokens=30) for i in range(96)]
        write(tmp_path / "runs" / f"{name}.parquet", rows)
    done = cli("report", tmp_path / "runs", "--slo", "ttft=1s")
    assert len((done.stdout + done.stderr).splitlines()) <= 24 and done.stdout.startswith("288 of 288 requests")
    assert done.stderr.count("length_mismatch") == 1 and "By turn" not in done.stdout
    assert "By turn" in cli("report", tmp_path / "runs", "--details").stdout


def test_a_diff_leads_with_what_changed(tmp_path):
    a, b = (
        write(tmp_path / f"{gap}.parquet", [row(i, gap=gap, output_tokens=30) for i in range(60)]) for gap in (10, 20)
    )
    done = cli("diff", a, b)
    verdicts = re.findall(r"(worse|unclear)\b.*$", done.stdout.partition("\n")[2], re.M)
    assert done.stdout.startswith("In these two runs, B was worse") and done.stderr.count("length_mismatch") == 1
    assert verdicts == sorted(verdicts, reverse=True) and verdicts[0] == "worse" and verdicts.count("unclear") <= 3


def test_pages_and_spreadsheets_are_no_more_public_than_their_result(hostile, tmp_path):
    hostile.chmod(0o600)
    cli("report", hostile, "--html", tmp_path / "1.html", "--csv", tmp_path / "1.csv")
    cli("compare", hostile, "--csv", tmp_path / "2.csv")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("[12].*")} == {0o600}


def test_every_finding_has_its_words():
    def kinds(kind):
        return [each for own in kind.__subclasses__() for each in (own, *kinds(own))]

    assert set(kinds(Finding)) - set(words.registry) == {OfReplies}


def test_two_warnings_with_one_cause_give_its_cure_once(tmp_path):
    rows = [row(i, lag=200) for i in range(50)]
    said = cli("report", write(tmp_path / "late.parquet", rows)).stderr
    assert "load_not_held" in said and "client_lag" in said and said.count("--workers") == 1
