"""Warm-up requests: prompts of their own, which are stored nowhere and so are in no figure."""

import hashlib
from collections.abc import Iterator

from replay.run.plan.feed import Batch
from replay.run.shard.messages import Row
from replay.trace.read import TraceFile
from replay.trace.rows import Message, Request, requests_in

_MOST_WORDS = 512
_MOST_OUTPUT_TOKENS = 32
_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight")


def warmup_batches(trace: TraceFile, count: int) -> Iterator[Batch]:
    """Shaped like the trace's first rows, in length, model and endpoint, so that they warm the same paths."""
    batch = next(trace.batches(["input_tokens", *Request.__struct_fields__], most_rows=count))
    shapes = list(zip(requests_in(batch), batch["input_tokens"].to_pylist(), strict=True))
    for index in range(count):
        like, tokens = shapes[index % len(shapes)]
        noise = hashlib.shake_128(b"%d" % index).digest(max(0, min(tokens or 0, _MOST_WORDS) - 8))
        prompt = " ".join([f"~{index}~ warm-up", *(_WORDS[byte % len(_WORDS)] for byte in noise)])
        output_tokens = min(like.output_tokens, _MOST_OUTPUT_TOKENS)
        request = Request([Message("user", prompt)], output_tokens, like.model, like.endpoint)
        yield [(index, Row(index, index, 0, 0, -1, True, request))]
