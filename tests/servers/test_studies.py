"""Studies on a server that takes `cache_salt` and ignores it."""

import json

import pytest

from tests.support import cli

pytestmark = pytest.mark.servers


def test_no_run_finds_another_in_the_cache_and_each_keeps_its_own_reuse(dynamo, synth, tmp_path):
    trace = synth("-n 4 --turns 3 --input-tokens 200 --output-tokens 4 --seed 31")
    sides = "--url", dynamo, "--url", dynamo, "--engine", "vllm"
    document = json.loads(cli("ab", trace, *sides, "-o", tmp_path / "ab", "--runs", 2, "--json").stdout)

    for side in document["a"], document["b"]:
        assert side["cache"] == "cold"
        assert side["cache_hit_rate"] == pytest.approx(side["ideal_cache_hit_rate"], abs=0.07)
        assert side["cache_hit_rate"] > 0.4
