import json
import os
import re
import shutil
import subprocess

import pytest
from pytest import approx

from replay.analyze.capacity import Axis, Goal, judge_level, sweep_of
from replay.analyze.charts import run_charts
from replay.analyze.diff import diff_results
from replay.analyze.run import Run
from replay.analyze.slo import Slo
from replay.cli.diff import write_diff_page
from replay.cli.output import Form
from replay.cli.report import show_report
from replay.render.page import as_page
from replay.render.sweep import sweep_view
from tests.analyze.results import failed, row, unsent, varied, write
from tests.analyze.test_sessions import agent
from tests.support import lacking

HOSTILE = "</script><img src=x onerror=document.title='run'><a href='#'>$body</a>"
GAUGES = {"time_ns": [0, 10**9, 2 * 10**9], "running": [1, None, 3], "waiting": [0, 4, 0], "kv_cache": [None] * 3}
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def result(path, slower=1.0):
    rows = [each | {"tag": HOSTILE if each["request_id"] % 2 else "plain"} for each in varied(60, slower=slower)]
    return write(path, [*rows, failed(60, error=HOSTILE)], {"server_metrics": GAUGES, "settings": {"model": HOSTILE}})


def report_page(folder, page):
    show_report(result(folder / "a.parquet"), Form.SCREEN, "ttft=1s", page)


def diff_page(folder, page):
    write_diff_page(diff_results(result(folder / "a.parquet"), result(folder / "b.parquet", 1.3)), page)


def sweep_page(folder, page):
    goal = Goal(Slo.parse("ttft=300ms"), 0.9)
    steps = {users: judge_level(Run.read(result(folder / f"{users}.parquet", users)), goal) for users in (1, 2, 3)}
    page.write_text(as_page(sweep_view(sweep_of("chat.parquet", Axis.CONCURRENCY, steps, goal, 0.9))))


def main_of(text):
    return text[text.index("<main>") : text.rindex("</main>")]


def plots_of(page):
    sources = re.findall(r'<script type="application/json">(.*?)</script>', main_of(page.read_text()))
    return [json.loads(source) for source in sources]


@pytest.mark.parametrize(("make", "charts"), [(report_page, 7), (diff_page, 10), (sweep_page, 5)])
@pytest.mark.slow
def test_a_browser_draws_every_chart_and_obeys_no_users_text(tmp_path, make, charts):
    if not (browser := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        lacking("Chromium on PATH")
    make(tmp_path, page := tmp_path / "page.html")
    options = [*FLAGS.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}"]
    options += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *options, "--enable-logging=stderr", "--virtual-time-budget=5000", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    body = main_of(done.stdout)
    drawn = body.split("js-plotly-plot")[1:]
    assert len(drawn) == charts and all('class="trace scatter' in each or 'class="trace bars' in each for each in drawn)
    assert "CONSOLE" not in done.stderr  # a script's error, or a fetch that the page's policy refused
    assert "&lt;/script&gt;&lt;img" in body and not re.search(r"<(img|a) ", re.sub(r'="[^"]*"', "", body))
    assert body.index("<h1>") < body.index('class="warning"') < body.index("js-plotly-plot")


def test_server_gauges_share_the_time_axis(tmp_path):
    report_page(tmp_path, page := tmp_path / "page.html")
    (over_time,) = (plot for plot in plots_of(page) if "yaxis2" in plot["layout"])
    lines = {line["name"]: line for line in over_time["data"]}
    assert (lines["running"]["x"], lines["running"]["y"]) == ([0, 1, 2], [1, None, 3])
    assert "in flight" in lines and "KV cache used" not in lines and "xaxis2" not in over_time["layout"]


def test_load_over_time_is_what_was_in_flight_and_delivered(tmp_path):
    lines = run_charts(
        [Run.read(write(tmp_path / "result.parquet", [row(i, tokens=91) for i in range(200)]))], []
    ).over_time
    assert lines["in_flight"][1][5:-5] == approx(10)
    assert lines["output_throughput"][1][5:-5] == approx(910, rel=0.02)


def test_a_large_run_is_sampled_and_says_so(tmp_path):
    path = write(tmp_path / "result.parquet", [row(i, tokens=2) for i in range(5000)])
    show_report(path, Form.SCREEN, html=(page := tmp_path / "page.html"))
    assert max(len(line["x"]) for plot in plots_of(page) for line in plot["data"]) == 2000
    assert "2,000 of 5,000 requests" in page.read_text()


@pytest.mark.parametrize("rows", [[], [unsent(0)], [failed(0)], [row(0, at=[], tokens=1)], [row(0, ttft=0, tokens=1)]])
def test_a_result_with_next_to_nothing_still_gets_its_pages(tmp_path, rows):
    path, page = write(tmp_path / "result.parquet", rows), tmp_path / "page.html"
    show_report(path, Form.SCREEN, html=page)
    assert f"of {len(rows)} requests succeeded" in main_of(page.read_text())
    write_diff_page(diff_results(path, path), page)
    assert "too little to tell" in main_of(page.read_text())
    text = as_page(
        sweep_view(sweep_of("chat.parquet", Axis.CONCURRENCY, {1: judge_level(Run.read(path), None)}, None, 1))
    )
    assert "Levels" in main_of(text)


def test_the_slowest_conversation_is_drawn_with_its_critical_path(tmp_path):
    rows = [each | {"agent": HOSTILE} if each.get("agent") == "slow" else each for each in agent()]
    show_report(write(tmp_path / "result.parquet", [*rows, row(4)]), Form.SCREEN, html=tmp_path / "page.html")
    (waterfall,) = (plot for plot in plots_of(tmp_path / "page.html") if "ticktext" in plot["layout"].get("yaxis", {}))
    streaming = next(bars for bars in waterfall["data"] if bars["name"] == "streaming")
    assert (streaming["base"], streaming["marker"]["opacity"]) == ([0.1, 0.65, 0.337, 1.927], [1, 0.35, 1, 1])
    assert waterfall["layout"]["yaxis"]["ticktext"][2].startswith("&lt;/script&gt;")
