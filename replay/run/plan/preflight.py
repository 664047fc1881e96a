"""What is checked before the first request. The server sees only GETs."""

import json
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from replay.errors import InputError, ReplayError, setting
from replay.net import Unreachable, raise_file_limit
from replay.run.plan.scan import TraceScan, count_over
from replay.run.shard.messages import Route
from replay.run.shard.refusals import advice_for
from replay.settings import Settings
from replay.trace.read import TraceFile
from replay.wire import message_in
from replay.wire.engines import Engine, context_of, engine_named, engine_of, likely_engine

_ANSWER_S = 10
_STARTING = (502, 503, 504)
_OWN_FILES = 32
_TEMPLATE_TOKENS = 64
_NO_CHECK = f"{setting('check', False)} sends it anyway"
_MODEL = setting("model")

Listing = dict[str, dict[str, Any]]  # the entries of GET /v1/models, by id


@dataclass(frozen=True)
class Server:
    engine: Engine
    model: str | None  # for rows that name none
    owned_by: str | None
    contexts: dict[str | None, int]  # by the rows' `model`, where the server says


def identify_server(route: Route, settings: Settings, scan: TraceScan, notify: Callable[[str], None]) -> Server:
    listing = _await_listing(route, settings, notify)
    model = settings.model or settings.extra_body.get("model")
    if model is None and None in scan.models:
        model = _only_model(listing, route, notify)
    elif settings.model and None not in scan.models:
        notify(f"{_MODEL} is for rows that name none, and every row of this trace names its own. Those are sent.")
        model = None
    wanted = sorted({name or model for name in scan.models} - {None}, key=str)
    entries = {name: _entry_for(str(name), listing) for name in wanted}
    entry = next(filter(None, [*entries.values(), *listing.values()]), {})
    engine = engine_named(settings.engine or "") or engine_of(route.target.host, entry) or likely_engine(entry)
    unlisted = [name for name in wanted if entries[name] is None]
    if listing and settings.check and not engine.any_model and unlisted:
        name = unlisted[0]
        cure = f"Pass one of those as {_MODEL}" if name == model else "The trace's `model` column asks for it: load it"
        has = route.target.scrub(f"has no model {name!r}, only {_names(listing)}")
        raise InputError(f"{route.target.shown} {has}. {cure} ({_NO_CHECK}).")
    # An adapter has its base model's context, and may not state it.
    stated = {name: context_of(entries.get(name or model) or {}) for name in scan.models}
    usual = max(filter(None, stated.values()), default=context_of(entry))
    contexts = {name: tokens for name, own in stated.items() if (tokens := own or usual)}
    if engine.base_model and (model is None or model in listing):
        model = engine.base_model
    owner = entry.get("owned_by")
    return Server(engine, model, None if owner is None else route.target.scrub(str(owner)), contexts)


def check_context(trace: TraceFile, server: Server) -> None:
    for context in sorted(set(server.contexts.values())):
        models = [name for name, tokens in server.contexts.items() if tokens == context]
        over, longest = count_over(trace, context, None if len(models) == len(server.contexts) else models)
        if not over:
            continue
        fitting = trace.path.with_name(f"{trace.path.stem}-fits.parquet")
        room = context - min(_TEMPLATE_TOKENS, context // 8)
        raise InputError(
            f"{over:,} of the {trace.num_rows:,} requests do not fit the server's context of {context:,} tokens: the "
            f"longest has {longest:,}, prompt and reply ({_NO_CHECK}). This keeps those that leave room for a chat "
            f"template:\n  replay convert {shlex.quote(str(trace.path))} -o {shlex.quote(str(fitting))} "
            f"--max-total-tokens {room}"
        )


def check_files(streams: int) -> None:
    if streams + _OWN_FILES > (limit := raise_file_limit()):
        raise InputError(
            f"This run opens {streams:,} connections at once in one process, but the client may open only {limit:,} "
            f"files. Raise the hard limit (`ulimit -n {streams + 2 * _OWN_FILES}`), add {setting('workers')}, or lower "
            f"the load with {setting('concurrency')} or {setting('max_in_flight')}."
        )


def _await_listing(route: Route, settings: Settings, notify: Callable[[str], None]) -> Listing:
    deadline, told = time.monotonic() + settings.wait_s, False
    while True:
        try:
            return _listing(route, settings.check)
        except Unreachable as error:
            if time.monotonic() >= deadline:
                waited = f" after {settings.wait_s:g} s" if settings.wait_s else ""
                raise ReplayError(
                    f"The server at {route.target.shown} does not answer{waited}: {error}. "
                    f"Check the URL and that it is running; {setting('wait_s', 'S')} waits for one that is starting."
                ) from None
        if not told:
            notify(f"Waiting up to {settings.wait_s:g} s for {route.target.shown}.")
            told = True
        time.sleep(0.25)


def _listing(route: Route, check: bool) -> Listing:
    """Empty if the server answers but lists nothing."""
    answer = route.get(route.target.path("/models"), _ANSWER_S)
    if check and (answer.status in (401, 403, 407, *_STARTING) or 300 <= answer.status < 400):
        said = f"a redirect to {answer.location}" if answer.location else message_in(answer.body)
        error = route.target.scrub(f"HTTP {answer.status}: {said}")[:500].rstrip(".: ")
        if answer.status in _STARTING:
            raise Unreachable(error)
        raise ReplayError(f"The server at {route.target.shown} answers {error}. {advice_for(answer.status, said)}")
    try:
        document = json.loads(answer.body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    entries = document.get("data") if isinstance(document, dict) else document
    if answer.status != 200 or not isinstance(entries, list):
        return {}
    return {each["id"]: each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)}


def _only_model(listing: Listing, route: Route, notify: Callable[[str], None]) -> str | None:
    bases = [name for name, entry in listing.items() if not entry.get("parent")] or list(listing)  # not adapters
    if len(bases) > 1:
        names = route.target.scrub(_names(listing))
        raise InputError(f"{route.target.shown} serves several models: {names}. Choose one with {_MODEL}.")
    if not bases:
        notify(f"The server lists no model, so the requests name none. If it needs one, pass {_MODEL}.")
    return bases[0] if bases else None


def _entry_for(name: str, listing: Listing) -> dict[str, Any] | None:
    aliased = (each for each in listing.values() if isinstance(each.get("aliases"), list) and name in each["aliases"])
    return listing.get(name) or listing.get(f"{name}:latest") or next(aliased, None)


def _names(listing: Listing) -> str:
    names = sorted(listing)
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
