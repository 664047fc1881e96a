"""The simulated server's queue and batch, and the time that its steps take."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from replay.sim.child import simulated_server
from tests.sim.client import FREE, endless_stream, metrics, post, words
from tests.support import eventually


def load(url):
    gauges = metrics(url)
    return gauges["num_requests_running"], gauges["num_requests_waiting"]


@pytest.mark.timed
@pytest.mark.parametrize(
    ("costs", "prompt_tokens", "least_s"),
    [
        ({"step_ms": 30}, 1, 10 * 0.030),
        ({"step_ms": 15, "max_batch": 2}, 1, 2 * 10 * 0.015),
        ({"decode_ms": 8}, 1, 4 * 10 * 0.008),
        ({"prefill_ms": 0.03}, 3000, 4 * 3000 * 0.00003),
    ],
)
def test_four_requests_take_what_the_costs_add_up_to(costs, prompt_tokens, least_s):
    """A request may just miss the first step. A cost paid twice, or a batch not shared, would double the time."""
    with simulated_server(**FREE | costs) as url, ThreadPoolExecutor(4) as pool:
        started = time.monotonic()
        list(
            pool.map(lambda stem: post(url, prompt=words(prompt_tokens, stem), max_tokens=10, ignore_eos=True), "abcd")
        )
        assert least_s <= time.monotonic() - started < 1.4 * least_s


def test_a_short_request_joins_and_leaves_a_running_batch():
    with simulated_server() as url, endless_stream(url):
        assert post(url, prompt="a", max_tokens=3)["usage"]["completion_tokens"] == 3
        assert load(url) == (1, 0)
        assert 0 < metrics(url)["kv_cache_usage_perc"] < 1


def test_requests_beyond_the_batch_queue_and_clients_that_leave_free_their_place():
    with simulated_server(max_batch=2) as url:
        with endless_stream(url), endless_stream(url):
            with endless_stream(url):
                eventually(lambda: load(url) == (2, 1))
            eventually(lambda: load(url) == (2, 0))
        eventually(lambda: load(url) == (0, 0))
        assert post(url, prompt="a", max_tokens=3)["usage"]["completion_tokens"] == 3
