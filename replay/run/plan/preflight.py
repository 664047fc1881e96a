"""What is checked before the first request. The server sees only GETs."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from replay.errors import InputError, ReplayError, setting
from replay.net import OtherProtocol, Unreachable, raise_file_limit
from replay.run.shard.messages import Route
from replay.run.shard.refusals import ONLY_HTTP1, advice_for
from replay.settings import Settings
from replay.wire import message_in
from replay.wire.engines import Engine, context_of, engine_named, engine_of, likely_engine

_ANSWER_S = 10  # a list of models takes no work, so a server that needs longer is not ready
_STARTING = (502, 503, 504)  # what a gateway answers until the server behind it is up
_REFUSING = (401, 403, 407, 426, 464, 505)  # a key or HTTP/1.1, and so every request
_OWN_FILES = 32  # that the process needs besides its connections: the trace, the journal, pipes and libraries
NO_CHECK = f"{setting('check', False)} sends it anyway"
_MODEL = setting("model")

Listing = dict[str, dict[str, Any]]  # the entries of GET /v1/models, by id


@dataclass(frozen=True)
class Server:
    route: Route
    engine: Engine
    assumed: bool  # neither it nor the user named its engine
    model: str | None  # for rows that name none
    aliases: dict[str, str]  # what to send for a model that this engine spells in another way
    owned_by: str | None
    contexts: dict[str | None, int]  # by the rows' `model`, where the server says
    named_itself: bool  # its own list of models names that engine


def identify_server(route: Route, settings: Settings, models: set[str | None], notify: Callable[[str], None]) -> Server:
    """`models` are the rows' own."""
    listing, scrub = _await_listing(route, settings, notify), route.target.scrub
    model = settings.model or settings.extra_body.get("model")
    if model is None and None in models:
        model = _only_model(listing, route, notify)
    elif settings.model and None not in models:
        notify(f"{_MODEL} is for rows that name none, and every row of this trace names its own. Those are sent.")
        model = None
    asked_for = sorted({str(each or model) for each in models if each or model})
    entries = {name: _entry_for(name, listing) for name in asked_for}
    entry = next(filter(None, [*entries.values(), *listing.values()]), {})
    named = engine_named(settings.engine or "") or engine_of(route.target.host, entry)
    engine = named or likely_engine(entry)
    unlisted = [name for name, found in entries.items() if not found]
    if listing and settings.check and not engine.any_model and unlisted:
        name = unlisted[0]
        cure = f"Pass one of those as {_MODEL}" if name == model else "The trace's `model` column asks for it: load it"
        has = scrub(f"has no model {name!r}, only {_names(listing)}")
        raise InputError(f"{route.target.shown} {has}. {cure} ({NO_CHECK}).")
    stated = {name: _context(entries.get(str(name or model)) or entry, listing) for name in models}
    aliases = {
        name: f"{each['parent']}:{each['id']}"
        for name, each in entries.items()
        if each.get("parent") and engine.joins_adapters
    }
    if engine.base_model and (model is None or model in listing):
        model = engine.base_model
    owner = None if entry.get("owned_by") is None else scrub(str(entry["owned_by"]))
    contexts = {name: tokens for name, tokens in stated.items() if tokens}
    route = replace(route, metrics_paths=tuple(map(route.target.path_outside_api, engine.metrics_paths)))
    itself = engine_of(route.target.host, entry) is engine
    return Server(route, engine, named is None, aliases.get(str(model), model), aliases, owner, contexts, itself)


def check_files(streams: int) -> None:
    limit = raise_file_limit()
    if streams + _OWN_FILES > limit:
        raise InputError(
            f"This run opens {streams:,} connections at once in one process, but the client may open only {limit:,} "
            f"files. Raise the hard limit (`ulimit -n {streams + 2 * _OWN_FILES}`), add {setting('workers')}, or lower "
            f"the load with {setting('concurrency')} or {setting('max_in_flight')}."
        )


def _await_listing(route: Route, settings: Settings, notify: Callable[[str], None]) -> Listing:
    """Dynamo answers with an empty list until its first worker has loaded the model, so that too is waited out."""
    deadline, told, server = time.monotonic() + settings.wait_s, False, f"The server at {route.target.shown}"
    waited = f" after {settings.wait_s:g} s" if settings.wait_s else ""
    while True:
        try:
            listing = _listing(route, settings.check)
        except OtherProtocol as error:
            raise ReplayError(f"{server} cannot be used: {error}. {ONLY_HTTP1}") from None
        except Unreachable as error:
            failure = (
                f"{server} does not answer{waited}: {error}. "
                f"Check the URL and that it is running; {setting('wait_s', 'S')} waits for one that is starting."
            )
        else:
            if listing is None:
                return _listing_of_tei(route)
            if listing or not settings.wait_s or (time.monotonic() >= deadline and not settings.check):
                return listing
            failure = f"{server} lists no model{waited}. See its workers' logs, or wait longer ({NO_CHECK})."
        if time.monotonic() >= deadline:
            raise ReplayError(failure)
        if not told:
            notify(f"Waiting up to {settings.wait_s:g} s for {route.target.shown}.")
            told = True
        time.sleep(0.25)


def _listing(route: Route, check: bool) -> Listing | None:
    """None if the server answers, but has no such list."""
    answer = route.get(route.target.path("/models"), _ANSWER_S)
    if check and (answer.status in (*_REFUSING, *_STARTING) or 300 <= answer.status < 400):
        said = f"a redirect to {answer.location}" if answer.location else message_in(answer.body)
        error = route.target.scrub(f"HTTP {answer.status}: {said}")[:500].rstrip(".: ")
        if answer.status in _STARTING:
            raise Unreachable(error)
        raise ReplayError(f"The server at {route.target.shown} answers {error}. {advice_for(answer.status, said)}")
    try:
        document = json.loads(answer.body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    entries = document.get("data") if isinstance(document, dict) else document
    if answer.status != 200 or not isinstance(entries, list):
        return None
    return {each["id"]: each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)}


def _listing_of_tei(route: Route) -> Listing:
    """Text Embeddings Inference tells of its one model at /info. Empty for any other server."""
    try:
        info = json.loads(route.get(route.target.path_outside_api("/info"), _ANSWER_S).body)
        return {str(info["model_id"]): info | {"id": str(info["model_id"])}} if likely_engine(info).own_rerank else {}
    except (Unreachable, ValueError, RecursionError, LookupError, AttributeError):
        return {}


def _only_model(listing: Listing, route: Route, notify: Callable[[str], None]) -> str | None:
    bases = [name for name, entry in listing.items() if not entry.get("parent")] or list(listing)  # not adapters
    if len(bases) > 1:
        names = route.target.scrub(_names(listing))
        raise InputError(f"{route.target.shown} serves several models: {names}. Choose one with {_MODEL}.")
    if not bases:
        notify(
            f"The server lists no model, so the requests name none. If it needs one, pass {_MODEL}; "
            f"if it is still starting, {setting('wait_s', 'S')}."
        )
    return bases[0] if bases else None


def _entry_for(name: str, listing: Listing) -> dict[str, Any]:
    """Empty if it is not listed, in its own spelling or in Ollama's, Gemini's or SGLang's."""
    for each in listing.values():
        aliases = each["aliases"] if isinstance(each.get("aliases"), list) else []
        spellings = (each["id"].removesuffix(":latest"), each["id"].removeprefix("models/"), *aliases)
        if name not in listing and (name in spellings or name == f"{each.get('parent')}:{each['id']}"):
            return each
    return listing.get(name, {})


def _context(entry: dict[str, Any], listing: Listing) -> int | None:
    """An adapter has its base model's, and may not state it."""
    return context_of(entry) or context_of(listing.get(str(entry.get("parent")), {}))


def _names(listing: Listing) -> str:
    names = sorted(listing)
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
