"""A script for a mock server on any API, and what its record says of the prompts that it got."""

import asyncio
from itertools import accumulate

import replay
from replay.trace.journal import MAGIC, Kind, decode_record, frames, journal_path
from tests.mock import DONE, HEAD, delta, event, usage


def compiled(folder, n=3, compact=False, rate=None, **traffic):
    traffic = {"turns": 2, "prefix_tokens": 40, "input_tokens": 20, "output_tokens": 2} | traffic
    recipe = {"tokenizer": "words", "n": n, "compact": compact, "traffic": [traffic]} | ({"rate": rate} if rate else {})
    return replay.compile_trace(recipe, folder / "compiled.parquet", force=True)


def limit_of(exchange):
    return exchange.body.get("max_tokens") or exchange.body["max_output_tokens"]


def reply_to(exchange):
    """Its words, which no other request gets."""
    return [f"r{pass_of(exchange)}x{exchange.request_id}w{index}" for index in range(limit_of(exchange))]


def answer(x, pause=0.003):
    texts = [f" {word}" for word in reply_to(x)]
    if x.path.endswith("/messages"):
        events = [{"type": "content_block_delta", "delta": {"text": text}} for text in texts]
        events += [{"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}, {"type": "message_stop"}]
        return _after(x, pause, b"".join(map(event, events)))
    if x.path.endswith("/responses"):
        events = [{"type": "response.output_text.delta", "delta": text} for text in texts]
        return _after(x, pause, b"".join(map(event, [*events, {"type": "response.completed", "response": {}}])))
    tokens = [delta(content=text) if "messages" in x.body else event({"choices": [{"text": text}]}) for text in texts]
    return _after(x, pause, b"".join(tokens) + delta("length") + usage(len(texts), len(words_of(x))) + DONE)


async def _after(x, pause, events):
    """The end is noted before the client can see it, or another replica might note the next request first."""
    await x.write(HEAD)
    await asyncio.sleep(pause)
    await x.end(events)


def journaled(result):
    """The latest status of each row that the journal has, in order."""
    data = journal_path(result).read_bytes()
    records = {row: data[start:end] for kind, row, start, end in frames(data, len(MAGIC)) if kind == Kind.RECORD}
    return [decode_record(records[row]).status for row in sorted(records)]


def key_of(exchange):
    return pass_of(exchange), exchange.request_id


def most_at_once(spans):
    edges = sorted(edge for start, end in spans for edge in ((start, 1), (end, -1)))
    return max(accumulate(change for _, change in edges), default=0)


def words_of(exchange):
    """The prompt as `sim` counts it, on any API."""

    def texts(value):
        if isinstance(value, list):
            return [text for each in value for text in texts(each)]
        if isinstance(value, dict):
            return texts(value.get("text") or value.get("content") or value.get("output"))
        return [value] if value else []

    body = exchange.body
    return " ".join(texts([body.get(name) for name in ("system", "messages", "input", "prompt")])).split()


def pass_of(exchange):
    label = exchange.headers["x-request-id"].split("-")[1]
    return int(label.removeprefix("pass")) if label.startswith("pass") else 0


def reuse(prompts):
    """For each list of words, how many at its start an earlier one had: what a cache with no limit would hit."""
    tree, hits = {}, []
    for words in prompts:
        node, known = tree, 0
        for word in words:
            known += word in node
            node = node.setdefault(word, {})
        hits.append(known)
    return hits
