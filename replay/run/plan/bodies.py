"""What the bodies for one server will hold, given its engine, and what that cannot promise."""

from collections.abc import Iterator
from typing import Any

import msgspec

from replay.errors import setting
from replay.run.plan.preflight import Server
from replay.settings import PROMPT_FIELDS, Settings
from replay.trace.read import TraceFile
from replay.trace.rows import Message, Request, requests_in
from replay.wire import Api, BodyOptions, api_of, build_body, constraints_of

_ANY_LENGTH = 1_234_567  # stands for a row's own in a sample body


def body_options(server: Server, settings: Settings, cache_salt: str | None) -> BodyOptions:
    fields = dict(settings.extra_body)
    if cache_salt:
        fields["cache_salt"] = cache_salt
    return BodyOptions(
        server.model,
        server.engine,
        settings.endpoint,
        settings.force_length,
        fields=fields,
        stream=settings.stream,
        mark_cache=settings.mark_cache,
        aliases=server.aliases,
    )


def takes_cache_salt(server: Server, apis: list[Api]) -> bool:
    """Only a server that names its engine itself: a router before it may drop the field, and say nothing."""
    engine = server.engine
    return server.named_itself and all(api.name in engine.cache_salt_apis for api in apis)


def has_own_cache_salts(trace: TraceFile) -> bool:
    """They keep tenants apart in the cache, and one salt for the whole run would let them share it."""
    return any(extra and '"cache_salt"' in extra for extra in trace.distinct("extra"))


def fields_sent(api: Api, options: BodyOptions) -> dict[str, Any]:
    """What every body holds besides its model, its prompt and its row's own fields."""
    body = build_body(Request([Message("user", "a"), Message("user", "b")], _ANY_LENGTH, None, api.name), options)
    varying = {name: "output_tokens" for name, value in body.items() if value == _ANY_LENGTH}
    if str(body.get("cache_salt")).startswith("replay-"):
        varying["cache_salt"] = "run_id"
    return {name: value for name, value in (body | varying).items() if name not in ("model", *PROMPT_FIELDS)}


def unforced_apis(apis: list[Api], options: BodyOptions) -> list[str]:
    """The APIs on which a reply may end early."""
    return [
        api.name
        for api in apis
        if api.generates and not any(map(fields_sent(api, options).get, options.engine.forcing(api.name)))
    ]


def changed_lengths(trace: TraceFile, options: BodyOptions, apis: list[Api]) -> Iterator[str]:
    """Why some replies may not be as long as the trace says, though the engine can force a length."""
    engine = options.engine
    for api in apis:
        least = engine.least_output.get(api.name)
        short = (trace.integers("output_tokens") < least).sum() if least else 0
        if short:
            yield f"{engine.name}'s {api.name} API takes no limit under {least} tokens, so {short:,} requests get that."
    if options.force_length and any(engine.forcing(api.name) for api in apis) and _has_grammar(trace, options):
        tools = "tools" if engine.tools_have_grammar else "a required or strict tool"
        yield (
            f"Requests with a schema, a grammar or {tools} end where the model ends them: a length that is forced "
            "against a grammar fails the request, or crashes the server."
        )


def _has_grammar(trace: TraceFile, options: BodyOptions) -> bool:
    return any(constraints_of(extra, options.fields, options.engine).grammar for extra in trace.distinct("extra"))


def lost_names(trace: TraceFile, options: BodyOptions, apis: list[Api]) -> Iterator[str]:
    """Only chat can name a speaker. A tool's result needs no name, as its call has one."""
    if all(api.name == "chat" or not api.generates for api in apis):
        return
    for request in (each for batch in trace.batches(trace.request_columns) for each in requests_in(batch)):
        extras = (message.extra for message in request.messages if message.extra and message.role != "tool")
        api = api_of(request, options)
        if api.name != "chat" and any(msgspec.json.decode(extra).get("name") for extra in extras):
            yield f"The {api.name} API has no place for a message's `name`, so the names in this trace are left out."
            return


def server_caveats(server: Server, body: BodyOptions, settings: Settings, apis: list[Api]) -> Iterator[str]:
    engine = server.engine
    if server.assumed and any(api.generates for api in apis):
        forcing = sorted({name for api in apis for name in engine.forcing(api.name) if name in fields_sent(api, body)})
        follows = f", and to obey {' and '.join(forcing)}" if forcing else ""
        yield f"The server is assumed to be {engine.name}{follows}; {setting('engine')} names it."
    has_grammar = constraints_of(None, body.fields, engine).grammar  # of which `changed_lengths` tells
    if settings.force_length and not has_grammar and (unforced := unforced_apis(apis, body)):
        where = f"{engine.name}'s {' or '.join(unforced)} API" if engine.forced_by else engine.name
        yield f"Output length cannot be forced on {where}: replies may end early (`length_mismatch`)."
    if server.route.proxy:
        yield "Requests go through the environment's proxy, so its delay is in every figure."
