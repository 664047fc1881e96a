"""The HTTP API."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice

import msgspec
from aiohttp import web

from replay.sim import scores
from replay.sim.batcher import Batcher, Generation
from replay.sim.cache import blocks_of
from replay.sim.reply import ChatWriter, CompletionsWriter, Json, MessagesWriter, ReplyWriter, ResponsesWriter
from replay.sim.request import HttpRefusal, Output, SimRequest, check_context, decide_output, read_request, tokens_of

MAX_BODY_BYTES = 256 << 20  # room for a long prompt with many images; aiohttp's own limit is 1 MB
Handler = Callable[[Batcher, SimRequest, web.Request], Awaitable[web.StreamResponse]]


def application(batcher: Batcher) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    for path, needs, handler in (
        ("chat/completions", ("messages",), partial(_generate, ChatWriter)),
        ("completions", ("prompt",), partial(_generate, CompletionsWriter)),
        ("responses", ("input",), partial(_generate, ResponsesWriter)),
        ("messages", ("messages",), partial(_generate, MessagesWriter)),
        ("embeddings", ("input",), partial(_score, scores.embeddings)),
        ("rerank", ("query", "documents"), partial(_score, scores.ranks)),
    ):
        app.router.add_post(f"/v1/{path}", partial(_answer, batcher, needs, handler))
    app.router.add_get("/v1/models", partial(_models, batcher))
    app.router.add_get("/metrics", partial(_metrics, batcher))
    app.router.add_get("/health", _health)
    return app


async def _answer(batcher: Batcher, needs: tuple[str, ...], handler: Handler, http: web.Request) -> web.StreamResponse:
    try:
        return await handler(batcher, read_request(await http.read(), needs, batcher.settings), http)
    except HttpRefusal as refusal:
        error = {"message": str(refusal), "type": "invalid_request_error", "code": refusal.status}
        return web.json_response({"type": "error", "error": error}, status=refusal.status)


async def _generate(
    kind: Callable[[SimRequest, Output, Generation], ReplyWriter],
    batcher: Batcher,
    request: SimRequest,
    http: web.Request,
) -> web.StreamResponse:
    output = decide_output(request, batcher.settings)
    job = Generation(
        len(request.prompt), output.tokens, blocks_of(request.prompt, (request.model, request.body.cache_salt))
    )
    reply = kind(request, output, job)
    with batcher.queued(job):
        if request.body.stream:
            return await _stream(http, job, reply)
        await job.finished()
    return web.json_response(reply.whole("".join(output.words)))


async def _stream(http: web.Request, job: Generation, reply: ReplyWriter) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):  # the client left
        await response.prepare(http)
        words: list[str] = []
        async for count in job.progress():
            opening, new = b"" if words else reply.opening(), list(islice(reply.output.words, count))
            words += new
            await response.write(opening + b"".join(map(reply.token, new)))
        await response.write_eof(reply.closing("".join(words)))
    return response


async def _score(
    results: Callable[[SimRequest], Json], batcher: Batcher, request: SimRequest, _: web.Request
) -> web.StreamResponse:
    """It ends with the step that computes the last of its prompt, and leaves nothing in the cache."""
    longest = max(len(tokens_of([request.body.query, text])) for text in scores.texts_of(request))
    check_context(longest, 0, batcher.settings)
    tokens = len(request.prompt)
    job = Generation(tokens, 0, [])
    with batcher.queued(job):
        await job.finished()
    reply = {"model": request.model, **results(request), "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return web.Response(body=msgspec.json.encode(reply), content_type="application/json")


async def _models(batcher: Batcher, _: web.Request) -> web.Response:
    base = batcher.settings.models[0]
    shared = {"object": "model", "owned_by": "replay-sim", "max_model_len": batcher.settings.context_tokens}
    models = [{"id": name, "parent": None if name == base else base, **shared} for name in batcher.settings.models]
    return web.json_response({"object": "list", "data": models})


async def _metrics(batcher: Batcher, _: web.Request) -> web.Response:
    counters = batcher.counters
    series = (
        ("num_requests_running", "gauge", len(batcher.running)),
        ("num_requests_waiting", "gauge", len(batcher.waiting)),
        ("kv_cache_usage_perc", "gauge", batcher.cache_usage()),
        ("prompt_tokens_total", "counter", counters.prompt_tokens),
        ("generation_tokens_total", "counter", counters.generated_tokens),
        ("prefix_cache_queries_total", "counter", counters.prompt_tokens),
        ("prefix_cache_hits_total", "counter", counters.cached_tokens),
        ("num_preemptions_total", "counter", counters.preemptions),
    )
    lines = [f"# TYPE vllm:{name} {kind}\nvllm:{name} {value}\n" for name, kind, value in series]
    queue = "vllm:request_queue_time_seconds"
    lines.append(f"# TYPE {queue} summary\n{queue}_sum {counters.queue_s}\n{queue}_count {counters.admitted}\n")
    return web.Response(text="".join(lines))


async def _health(_: web.Request) -> web.Response:
    return web.Response()
