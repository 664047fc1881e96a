"""Warm-up requests: prompts of their own, which are stored nowhere and so are in no figure."""

import hashlib
import math
from statistics import median_low

from replay.run.plan.prepare import RunSetup
from replay.run.shard import PlannedRow
from replay.trace.rows import Message, Request
from replay.trace.schema import TENANT_HEADERS

# Enough to run a server's prefill and decoding, and short enough for a warm-up to take seconds.
_MOST_WORDS = 512
_MOST_OUTPUT_TOKENS = 64
_OVERLAP_TOKENS = 2  # the last reply outlasts the others by so many, in which the measured load begins
_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight")


def warmup_rows(setup: RunSetup, lanes: int) -> list[PlannedRow]:
    """Shaped like the trace's first rows, in length, model, endpoint and tenant, so that they warm the same paths."""
    count, endpoint, replicas = setup.settings.warmup, setup.settings.endpoint, len(setup.replicas)
    columns = ["input_tokens", "output_tokens", "model", "endpoint", TENANT_HEADERS.name]
    shapes = next(setup.trace.batches(columns, most_rows=max(count, 1))).to_pylist()
    rows = []
    longest = min(median_low(max(like["output_tokens"], 1) for like in shapes), _MOST_OUTPUT_TOKENS)
    for index, tokens in enumerate(reply_lengths(count, lanes, longest)):
        like = shapes[index % len(shapes)]
        noise = hashlib.shake_128(b"%d" % index).digest(max(0, min(like["input_tokens"] or 0, _MOST_WORDS) - 8))
        prompt = " ".join([f"~{index}~ warm-up", *(_WORDS[byte % len(_WORDS)] for byte in noise)])
        messages = [Message("user", prompt)] * (2 if (endpoint or like["endpoint"]) == "rerank" else 1)
        request = Request(messages, tokens, like["model"], like["endpoint"])
        tenant = setup.tenants.numbers[like[TENANT_HEADERS.name]]
        rows.append(PlannedRow(-1, index, 0, index, request, replica=index % replicas, tenant=tenant))
    return rows


def reply_lengths(count: int, lanes: int, longest: int) -> list[int]:
    """All lanes end at about the same time. A slot that the warm-up held for longer would stand empty in the run's
    figures, and lower its throughput.

    Ten requests in eight lanes leave two over, so two lanes begin with two replies of half the length each.
    """
    usual, over = max(longest - _OVERLAP_TOKENS, 1), count % lanes
    halved = {*range(over), *range(lanes, lanes + over)}
    lengths = [math.ceil(usual / 2) if index in halved else usual for index in range(count)]
    lengths[-1] += longest - usual
    return lengths
