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
