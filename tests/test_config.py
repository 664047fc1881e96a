"""`--config FILE.toml`, judged by what the server gets."""

import pytest

from tests.support import ROOT, cli, metadata_of


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (tmp_path / "settings.toml").write_text(text, encoding=encoding)
        return tmp_path / "settings.toml"

    return config


def test_a_file_gives_any_flag_and_its_paths_start_from_its_folder(serve, trace_of, config, tmp_path):
    server, trace = serve(), trace_of(6)
    path = config(f"""
        trace = "{trace.name}"
        output = "result.parquet"
        url = "{server.url}"
        concurrency = 1
        duration = "5min"
        force_length = false
        no_fresh_cache = true
        check = false
        extra_body = {{ top_p = 0.5 }}
        [header]
        X-Team = "search"
    """)
    cli("run", "--config", path, cwd="/")
    assert server.most_in_flight == 1 and len(server.requests) == 6
    for request in server.requests:
        assert request.headers["x-team"] == "search" and request.body["top_p"] == 0.5
        assert "ignore_eos" not in request.body and request.body["messages"][0]["content"].startswith("prompt")
    assert metadata_of(tmp_path / "result.parquet")["settings"]["load"]["duration_s"] == 300


def test_flags_override_the_file_and_another_pace_replaces_its_own(serve, trace_of, config, tmp_path):
    unused, server = serve(), serve()
    path = config(f'url = ["{unused.url}"]\nrate = 5\nmax_in_flight = 9\nforce_length = false', encoding="utf-8-sig")
    flags = ["--url", server.url, "--concurrency", 2, "--force-length"]
    cli("run", trace_of(4), "-o", tmp_path / "r.parquet", "--config", path, *flags)
    load = metadata_of(tmp_path / "r.parquet")["settings"]["load"]
    assert (load["rate"], load["concurrency"], load["max_in_flight"]) == (None, 2, None)
    assert not unused.requests and all(request.body["ignore_eos"] for request in server.requests)


def test_a_label_or_a_header_overrides_only_the_one_of_its_name(serve, trace_of, config, tmp_path):
    server = serve()
    path = config('label = { gpu = "H100", pr = 1 }\nheader = { X-Team = "search", X-Tier = "free" }')
    flags = ["--url", server.url, "--label", "pr=2", "--header", "x-tier: paid"]
    cli("run", trace_of(1), "-o", tmp_path / "r.parquet", "--config", path, *flags)
    assert metadata_of(tmp_path / "r.parquet")["settings"]["labels"] == {"gpu": "H100", "pr": "2"}
    assert [server.requests[0].headers[name] for name in ("x-team", "x-tier")] == ["search", "paid"]


def test_a_gate_is_added_to_those_of_the_file(serve, trace_of, config, tmp_path):
    path = config(f'url = ["{serve().url}", "{serve().url}"]\nmax_regression = {{ request_goodput = "5%" }}')
    flags = ["-o", tmp_path / "out", "--config", path, "--max-regression", "median_ttft_ms=5%"]
    assert "--slo" in cli("ab", trace_of(1), *flags, expect=2).stderr  # which only the file's gate needs


def test_a_key_that_is_like_no_other_gets_no_guess(config):
    assert "Did you mean" not in cli("run", "--config", config("zzz = 4"), expect=2).stderr


@pytest.mark.parametrize("command", ["run", "ab", "sweep", "verify"])
def test_an_unknown_key_is_refused_with_the_nearest(command, config):
    assert "Did you mean `concurrency`?" in cli(command, "--config", config("concurency = 4"), expect=2).stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("loop = 'yes'", "true or false"),
        ("model = ['a', 'b']", "one value"),
        ("model = true", "a string or a number"),
        ("duration = 3\nduration_s = 4", "one setting"),
        ("concurrency = 2.5", "--concurrency"),
        ("url: http://x", "is not TOML"),
        ("config = 'settings.toml'", "not a setting"),
    ],
)
def test_a_bad_value_is_refused(text, said, config, trace_of, tmp_path):
    assert said in cli("run", trace_of(1), "-o", tmp_path / "r.parquet", "--config", config(text), expect=2).stderr


def test_the_file_for_agentx_runs(serve, trace_of, tmp_path):
    server, trace = serve(), trace_of(session_id=[0, 0, 1, 1], turn=[0, 1, 0, 1])
    flags = ["--url", server.url, "--concurrency", 2, "--duration", 0.6]
    cli("run", trace, "-o", tmp_path / "r.parquet", "--config", ROOT / "traces/agentx.config.toml", *flags)
    assert len(server.requests) > 4
