"""Servers whose events are not one token each, on real sockets. In each, a token truly takes one step."""

import asyncio
import time

import pytest

from tests.analyze.results import summarize
from tests.mock import DONE, HEAD, delta, usage

pytestmark = pytest.mark.timed

STEP_S = 0.015
WORD, THOUGHT, BLANK = delta(content=" word"), delta(reasoning_content=" hm"), delta(content="")
HIDDEN = {"completion_tokens_details": {"reasoning_tokens": 12}}
# What is sent at each step, the usage, the steps from the first event to the first answer, and the warnings.
CASES = {
    "hidden reasoning": ([b""] * 12 + [WORD] * 20, usage(32, **HIDDEN), 0, set()),
    "streamed reasoning": ([THOUGHT] * 12 + [WORD] * 20, usage(32, **HIDDEN), 12, set()),
    "reasoning left out of the count": ([THOUGHT] * 24 + [WORD] * 8, usage(8), 24, set()),
    "text only in the first event": ([WORD] + [BLANK] * 31, usage(32), 0, set()),
    "text only in the middle": ([BLANK] * 12 + [WORD] * 10 + [BLANK] * 10, usage(32), 0, set()),
    "16 tokens an event": (([b""] * 15 + [delta(content=" word" * 16)]) * 2, usage(32), 0, {"burst_delivery"}),
}


@pytest.mark.parametrize("case", CASES)
def test_tpot_is_the_servers_own_pace(serve, trace_of, run, case):
    steps, counts, steps_to_answer, warnings = CASES[case]
    sent_s = {}

    async def script(exchange):
        await exchange.write(HEAD)
        for step, data in enumerate(steps):
            await asyncio.sleep(STEP_S)
            if data:
                sent_s[step] = time.monotonic()
                await exchange.chunk(data)
        await exchange.end(delta("length") + counts + DONE)

    run(trace_of(1, output_tokens=32), serve(script))
    summary, first, last = summarize(run.path), min(sent_s), max(sent_s)
    assert summary["mean_tpot_ms"] == pytest.approx(1000 * (sent_s[last] - sent_s[first]) / (last - first), rel=0.15)
    to_answer_ms = 1000 * (sent_s[first + steps_to_answer] - sent_s[first])
    assert summary["mean_ttfa_ms"] - summary["mean_ttft_ms"] == pytest.approx(to_answer_ms, rel=0.25)
    assert summary["total_output_tokens"] == 32
    assert {each["code"] for each in summary["warnings"]} - {"client_lag"} == warnings
    assert not any("proxy" in each["message"] for each in summary["warnings"])
