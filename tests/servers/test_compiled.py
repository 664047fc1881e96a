"""What the compiler promises of a trace, by the servers' own counts."""

import pytest

import replay
from tests.servers.results import column
from tests.support import cli, public_data

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("server", ["llamacpp", "dynamo"])
def test_with_the_template_the_server_counts_exactly_the_tokens_asked_for(server, request, synth, tmp_path):
    trace = synth("-n 3 --turns 2 --input-tokens 100 --output-tokens 4 --with-template --seed 21")
    cli("run", trace, "--url", request.getfixturevalue(server), "-o", tmp_path / "r", "--concurrency", 1)
    assert column(tmp_path / "r", "server_input_tokens") == [100, 100 + 4 + 100] * 3


def test_an_anonymous_copy_gets_the_same_hit_rate(start, tokenizer, tmp_path):
    source = (public_data("sharegpt_v3_multiturn.json"), "--turns", "all", "--tokenizer", tokenizer, "-n", 15)
    url, rates = start("dynamo", "--speedup-ratio", 100), []
    for name, flags in (("original", ()), ("copy", ("--anonymize",))):
        cli("convert", *source, "-o", tmp_path / name, "--output-tokens", 4, "--max-total-tokens", 6000, *flags)
        cli("run", tmp_path / name, "--url", url, "-o", tmp_path / f"{name}.result", "--concurrency", 1)
        rates.append(replay.summarize(tmp_path / f"{name}.result")["cache_hit_rate"])
    assert rates[0] > 0.3
    assert rates[1] == pytest.approx(rates[0], abs=0.01)
