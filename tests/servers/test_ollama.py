"""Ollama cannot force a reply's length, and cuts a long prompt without a word. Its context here is 256 tokens."""

import pytest

from tests.servers.results import codes, column, report
from tests.support import cli, write_trace

pytestmark = pytest.mark.servers


def test_a_run_says_first_that_length_cannot_be_forced(ollama, synth, tmp_path):
    trace, result = synth("-n 3 --input-tokens 24 --output-tokens 8"), tmp_path / "result.parquet"
    said = cli("run", trace, "--url", ollama, "--model", "smol", "-o", result, timeout=600).stderr

    assert "cannot be forced" in said.splitlines()[0]
    assert column(result, "status") == ["ok"] * 3
    assert max(column(result, "server_output_tokens")) <= 8
    assert "prompt_mismatch" not in codes(report(result))


def test_a_prompt_that_the_server_cuts_is_flagged(ollama, synth, tmp_path):
    trace, result = synth("-n 2 --input-tokens 600 --output-tokens 2"), tmp_path / "result.parquet"
    cli("run", trace, "--url", ollama, "--model", "smol", "-o", result, timeout=600)

    assert max(column(result, "server_input_tokens")) <= 256
    assert "prompt_mismatch" in codes(report(result))


def test_a_wrong_model_is_refused_with_those_that_exist(ollama, tmp_path):
    trace, result = write_trace(tmp_path / "trace.parquet", 1), tmp_path / "result.parquet"
    refusal = cli("run", trace, "--url", ollama, "--model", "smol", "-o", result, "--model", "large", expect=2).stderr

    assert "smol:latest" in refusal
    assert not result.exists()
