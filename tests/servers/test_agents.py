"""A real coding agent's trace, with its sub-agents, on a server that we did not write."""

import pyarrow.parquet as pq
import pytest

from tests.servers.results import column, report
from tests.support import cli, public_data

pytestmark = pytest.mark.servers


@pytest.mark.timed
def test_sub_agents_overlap_as_recorded_and_the_hit_rate_is_near_the_ideal(start, tokenizer, tmp_path):
    trace, result = tmp_path / "trace.parquet", tmp_path / "result.parquet"
    shaping = ("--max-pause", 0.2, "--fit-context", 16_000)  # a sixth of its size, with the same share of reuse
    cli("convert", public_data("agents/weka_0277.json"), "-o", trace, "--tokenizer", tokenizer, *shaping)
    cli("run", trace, "--url", start("dynamo", "--speedup-ratio", 20), "-o", result, timeout=300)

    assert column(result, "status") == ["ok"] * 53
    assert column(result, "server_output_tokens") == column(result, "output_tokens")
    times = pq.read_table(result, columns=["agent", "sent_ns", "last_token_ns"]).to_pandas()
    spans = times.groupby("agent").agg(begin=("sent_ns", "min"), end=("last_token_ns", "max"))
    trio, main = spans.loc["agent_001":"agent_003"], times[times.agent.isna()]

    assert main.last_token_ns.iloc[0] < trio.begin.min() <= trio.begin.max() < trio.end.min()
    assert trio.end.max() < main.sent_ns.iloc[1] < spans.begin["agent_004"]
    figures = report(result)
    assert figures["ideal_cache_hit_rate"] == pytest.approx(0.873, abs=0.005)
    assert figures["cache_hit_rate"] == pytest.approx(figures["ideal_cache_hit_rate"], abs=0.03)
