"""The HTTP API."""

from contextlib import suppress
from functools import partial

from aiohttp import web

from replay.sim.batcher import Batcher, Job
from replay.sim.cache import blocks_of
from replay.sim.reply import Reply
from replay.sim.request import Refusal, read_request

MAX_BODY_BYTES = 256 << 20


def application(batcher: Batcher) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/chat/completions", partial(_generate, batcher, True))
    app.router.add_post("/v1/completions", partial(_generate, batcher, False))
    app.router.add_get("/v1/models", partial(_models, batcher))
    app.router.add_get("/metrics", partial(_metrics, batcher))
    app.router.add_get("/health", _health)
    return app


async def _generate(batcher: Batcher, chat: bool, http: web.Request) -> web.StreamResponse:
    try:
        request = read_request(await http.read(), chat, batcher.settings)
    except Refusal as refusal:
        error = {"message": str(refusal), "type": "invalid_request_error", "code": refusal.status}
        return web.json_response({"error": error}, status=refusal.status)
    blocks = blocks_of(request.prompt, scope=(request.model, request.cache_salt))
    job, reply = Job(len(request.prompt), request.output_tokens, blocks), Reply(request)
    with batcher.queued(job):
        if request.stream:
            return await _stream(http, job, reply)
        async for _ in job.progress():
            pass
        return web.json_response(reply.whole(job.cached_tokens))


async def _stream(http: web.Request, job: Job, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):  # the client left
        await response.prepare(http)
        opening = reply.opening()
        async for count in job.progress():
            await response.write(opening + reply.tokens(count))
            opening = b""
        await response.write_eof(reply.closing(job.cached_tokens))
    return response


async def _models(batcher: Batcher, _: web.Request) -> web.Response:
    base = batcher.settings.models[0]
    shared = {"object": "model", "owned_by": "replay-sim", "max_model_len": batcher.settings.context_tokens}
    models = [{"id": name, "parent": None if name == base else base, **shared} for name in batcher.settings.models]
    return web.json_response({"object": "list", "data": models})


async def _metrics(batcher: Batcher, _: web.Request) -> web.Response:
    series = (
        ("num_requests_running", "gauge", len(batcher.running)),
        ("num_requests_waiting", "gauge", len(batcher.waiting)),
        ("kv_cache_usage_perc", "gauge", batcher.cache_usage()),
        ("prompt_tokens_total", "counter", batcher.prompt_tokens_total),
        ("generation_tokens_total", "counter", batcher.generated_total),
    )
    lines = (f"# TYPE vllm:{name} {kind}\nvllm:{name} {value}\n" for name, kind, value in series)
    return web.Response(text="".join(lines))


async def _health(_: web.Request) -> web.Response:
    return web.Response()
