"""Dynamo's production front end, over its mock engine."""

import pytest

from tests.servers.results import column
from tests.support import cli, metadata_of

pytestmark = pytest.mark.servers


@pytest.mark.timed
def test_it_is_recognised_takes_the_forcing_fields_and_gives_its_gauges(dynamo, synth, tmp_path):
    trace, result = synth("-n 6 --input-tokens 64 --output-tokens 400 --seed 11"), tmp_path / "result.parquet"
    cli("run", trace, "--url", dynamo, "-o", result, "--concurrency", 3, "--server-metrics")
    metadata = metadata_of(result)

    assert (metadata["server"]["engine"], metadata["server"]["fresh_cache"]) == ("dynamo", "salt")
    assert column(result, "server_output_tokens") == [400] * 6
    assert max(metadata["server_metrics"]["running"]) == 3


def test_the_field_that_it_refuses_is_named_and_no_other(dynamo, synth, tmp_path):
    trace = synth("-n 200 --input-tokens 8 --output-tokens 2 --rate 20")
    said = cli(
        "run", trace, "--url", dynamo, "-o", tmp_path / "r.parquet", "--extra-body", '{"bogus": 1}', expect=1
    ).stderr

    assert "all refused" in said and "`bogus`" in said
    assert "--no-force-length" not in said


def test_each_reply_names_its_worker_and_the_front_end_counts_the_tokens(start, synth, tmp_path):
    url, result = start("dynamo", "--num-workers", 2, "--speedup-ratio", 10), tmp_path / "result.parquet"
    cli("run", synth("-n 20 --input-tokens 64 --output-tokens 40"), "--url", url, "-o", result, "--concurrency", 2)

    assert len(set(column(result, "replica"))) == 2
    times = zip(*(column(result, name) for name in ("server_prefill_ns", "sent_ns", "first_token_ns")), strict=True)
    assert all(0 < prefill < first - sent for prefill, sent, first in times)
    counted = metadata_of(result)["server_metrics"]["counted"]
    assert counted == {"prompt_tokens": sum(column(result, "server_input_tokens")), "output_tokens": 20 * 40}
