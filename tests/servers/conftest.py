"""The servers that tools/servers/with_servers.py started. They are fresh, so a prompt's first use finds no cache."""

import os

import pytest

from tests.support import cli


def provided(name):
    if name not in os.environ:
        pytest.fail(f"{name} is not set: `make test-servers` starts the servers and runs these tests.", pytrace=False)
    return os.environ[name]


@pytest.fixture
def llamacpp():
    return provided("LLAMACPP_URL")


@pytest.fixture
def ollama():
    return provided("OLLAMA_URL")


@pytest.fixture
def tokenizer():
    return provided("SMOL_FOLDER")


@pytest.fixture
def synth(tmp_path, tokenizer):
    def compile_trace(options):
        cli("synth", "-o", tmp_path / "trace.parquet", "--tokenizer", tokenizer, *options.split())
        return tmp_path / "trace.parquet"

    return compile_trace
