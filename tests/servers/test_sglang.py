"""Real SGLang on the CPU, by itself and behind its router."""

import pytest

from tests.servers.engines import HISTORY, LOOSE_TOOLS, EngineTests, replayed, trace_with, warm_up

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def engine(servers, tmp_path_factory):
    with servers.sglang() as url:
        warm_up(url, tmp_path_factory.mktemp("warm"))
        yield url


@pytest.fixture(scope="module")
def router(servers, engine):
    with servers.sglang_router(engine) as url:
        yield url


class TestSglang(EngineTests):
    hits = "cached_tokens_total"


@pytest.mark.timed
def test_retractions_are_the_engines_count(engine, synth):
    """It keeps room for the whole of a forced reply, and for only a part of any other that is already running."""
    run = replayed(synth("-n 4 --input-tokens 20 --output-tokens 420"), engine, "--no-force-length", "--rate", 5)
    run.check_tokens()
    assert run.counted["preemptions"] == run.moved("num_retracted_requests_total") > 0


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_behind_the_router_tool_calls_are_taken_and_the_engines_page_is_read(engine, router, tmp_path, api):
    trace = trace_with(tmp_path, LOOSE_TOOLS, 8, messages=[HISTORY] * 2)
    replayed(trace, router, "--endpoint", api, "--metrics-url", engine, engine_url=engine).check_tokens()


def test_behind_the_router_a_second_run_is_cold_too(engine, router, synth):
    trace, options = synth("-n 2 --input-tokens 200 --output-tokens 2"), ("--metrics-url", engine, "--concurrency", 1)
    for name in "first", "second":
        run = replayed(trace, router, *options, name=name, engine_url=engine)
        run.check_tokens()
        assert run.counted["cache_hits"] == run.moved("cached_tokens_total") < 20  # the template's first words
