import asyncio
import json
import shlex
import signal
import subprocess

import pytest

from replay.study.ab import turns
from tests.support import COMMAND, cli, environment

VLLM = ({"id": "m", "owned_by": "vllm"},)


def urls(*servers):
    return [word for server in servers for word in ("--url", server.url)]


@pytest.mark.parametrize("sides", [2, 3, 4])
def test_a_linear_drift_falls_equally_on_every_side(sides):
    order = [side for _, side in turns(sides, 4)]
    assert len({sum(at for at, each in enumerate(order) if each == side) for side in range(sides)}) == 1


@pytest.mark.slow
@pytest.mark.timed
def test_servers_take_turns_with_a_fresh_cache_and_the_slower_one_trips_the_gate(serve, trace_of, tmp_path):
    a = serve(lambda exchange: exchange.stream(ttft=0.02), VLLM)
    b = serve(lambda exchange: exchange.stream(ttft=0.5), ({"id": "other", "owned_by": "vllm"},))
    out, page = tmp_path / "new" / "ab", tmp_path / "ab.html"
    flags = "--runs", 4, "--json", "--html", page, "--max-regression", "median_ttft_ms=5%"
    document = json.loads(cli("ab", trace_of(30), *urls(a, b), "-o", out, *flags, expect=1).stdout)

    arrivals = sorted((each.arrived_ns, name) for name, server in {"a": a, "b": b}.items() for each in server.requests)
    assert "".join(name for _, name in arrivals) == "".join(side * 30 for side in "abbaabba")
    assert len({each.body["cache_salt"] for each in a.requests}) == 4
    assert {each.body["model"] for each in b.requests} == {"other"}
    assert document["method"] == "welch" and not document["gate"]["passed"]
    assert document["metrics"] == json.loads(cli("diff", out / "a", out / "b", "--json").stdout)["metrics"]
    assert "<html" in page.read_text()


def test_three_servers_give_two_diffs_and_no_secret_reaches_a_file(serve, trace_of, tmp_path):
    servers, out = [serve() for _ in range(3)], tmp_path / "ab"
    flags = "--runs", 1, "--json", "--html", out / "diff.html", "--header", "X-Team: hush-hush"
    done = cli("ab", trace_of(3), *urls(*servers), "-o", out, *flags, env={"OPENAI_API_KEY": "sk-hush-hush"})
    document = json.loads(done.stdout)
    assert (document["b"]["path"], document["others"]["c"]["b"]["path"]) == (str(out / "b"), str(out / "c"))
    assert (out / "diff-c.html").exists()
    assert not [path for path in out.rglob("*.*") if b"hush-hush" in path.read_bytes()]


def test_a_wrong_second_server_costs_nothing(serve, trace_of, tmp_path):
    a, gone = serve(), serve()
    gone.die()
    assert "does not answer" in cli("ab", trace_of(3), *urls(a, gone), "-o", tmp_path / "ab", expect=1).stderr
    assert not a.requests and not (tmp_path / "ab").exists()


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.slow
def test_a_stopped_study_goes_on_and_sends_no_whole_run_again(serve, trace_of, tmp_path, ending, status):
    a, b = serve(), serve(lambda exchange: asyncio.sleep(100))
    arguments = ["ab", trace_of(4), *urls(a, b), "-o", tmp_path / "ab", "--runs", 1]
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment()) as process:
        try:
            b.wait_for(4)
        finally:
            process.send_signal(ending)
    assert process.returncode == status

    b.script = a.script
    cli(*arguments)
    assert (len(a.requests), len(b.requests)) == (4, 8)
    assert [path.name for path in (tmp_path / "ab" / "b").iterdir()] == ["run-01.parquet"]


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ([], "--url for each"),
        (["--runs", 0], "1 or more"),
        (["--runs", 10**9], "at most 1,000"),
        (["--max-regression", "ttft=5%"], "does not compare"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(serve, trace_of, tmp_path, flags, cure):
    server = serve()
    servers = [server] * (2 if flags else 1)
    assert cure in cli("ab", trace_of(3), *urls(*servers), "-o", tmp_path / "ab", *flags, expect=2).stderr
    assert not server.requests


def test_each_server_may_have_a_model_of_its_own(serve, trace_of, tmp_path):
    a, b = (serve(models=[{"id": name}, {"id": "other"}]) for name in ("old", "new"))
    command = "ab", trace_of(2), *urls(a, b), "-o", tmp_path / "ab", "--runs", 1, "--model", "old", "--model", "new"
    assert "3 times for 2" in cli(*command, "--model", "other", expect=2).stderr
    cli(*command)
    assert [each.body["model"] for each in a.requests + b.requests] == ["old", "old", "new", "new"]


def test_a_side_may_be_a_fleet_and_gets_only_its_own_key(serve, trace_of, tmp_path):
    old, *fleet = (serve() for _ in range(3))
    sides = "--url", old.url, "--url", ",".join(each.url for each in fleet)
    keys = "--api-key-env", "OLD_KEY", "--api-key-env", "NEW_KEY"
    cli("ab", trace_of(4), *sides, *keys, "-o", tmp_path / "ab", "--runs", 1, env={"OLD_KEY": "o-1", "NEW_KEY": "n-2"})
    seen = [[each.headers["authorization"] for each in server.requests] for server in (old, *fleet)]
    assert seen == [["Bearer o-1"] * 4, ["Bearer n-2"] * 2, ["Bearer n-2"] * 2]


def test_two_apis_of_one_server_are_paired_and_said_to_differ(serve, trace_of, tmp_path):
    server, apis = serve(), ("--endpoint", "chat", "--endpoint", "completions")
    done = cli("ab", trace_of(3), *urls(server, server), *apis, "-o", tmp_path / "ab", "--runs", 1, "--json")
    assert [each.path for each in server.requests] == ["/v1/chat/completions"] * 3 + ["/v1/completions"] * 3
    assert json.loads(done.stdout)["pairs"]["count"] == 3 and 'endpoint ("chat" and "completions")' in done.stderr


def test_looped_sides_that_got_unequally_far_are_paired_over_what_both_did(serve, trace_of, tmp_path):
    a, b = serve(lambda exchange: exchange.stream(ttft=0.01)), serve(lambda exchange: exchange.stream(ttft=0.15))
    flags = "--runs", 1, "--concurrency", 1, "--loop", "--duration", "0.7s", "--json"
    document = json.loads(cli("ab", trace_of(2), *urls(a, b), "-o", tmp_path / "ab", *flags).stdout)
    assert 2 < document["pairs"]["count"] == len(b.requests) < len(a.requests)
    assert document["lost_more"] is None and "partial" not in {each["code"] for each in document["warnings"]}


def test_a_finished_study_is_refused_and_names_the_command_that_shows_it(serve, trace_of, tmp_path):
    server = serve()
    command = "ab", trace_of(2), *urls(server, server), "-o", tmp_path / "ab", "--runs", 1, "--slo", "e2e=1min"
    first = json.loads(cli(*command, "--json").stdout)
    refusal = cli(*command, expect=2).stderr.splitlines()[-1]
    assert "--force" in refusal and len(server.requests) == 4
    again = cli(*shlex.split(refusal.partition("with: replay ")[2]), "--json")
    assert json.loads(again.stdout)["metrics"] == first["metrics"]
