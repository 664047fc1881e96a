"""Whether the requests fit the server's context, once its chat template or its special tokens are around them."""

import shlex
from collections.abc import Callable, Iterator

import numpy as np

from replay.errors import InputError, setting
from replay.run.plan.preflight import NO_CHECK, Server
from replay.settings import Settings
from replay.trace.read import TraceFile
from replay.trace.rows import requests_in
from replay.trace.template import TEMPLATE_TOKENS, TOKENS_A_TURN
from replay.wire import APIS

_LEAST_TEMPLATE, _LEAST_A_TURN = 8, 4  # role marks alone, which nearly every template has
_UNLIMITED = 2**62  # in place of a context that is unknown: it still fits 64 bits once a template is added
_SPECIAL_TOKENS = {"embeddings": 2, "rerank": 3}  # an encoder marks the start, and the end of each text
_CUTTING_FIELDS = ("truncate_prompt_tokens", "truncate", "max_tokens_per_doc")  # ask the server to cut a text to fit


def check_context(
    trace: TraceFile, settings: Settings, server: Server, salt_tokens: int, notify: Callable[[str], None]
) -> None:
    """Refuses requests that even a short template takes over the context, and names those that a long one would."""
    if not server.contexts:
        return
    tokens = trace.prompt_tokens() + trace.integers("output_tokens") + salt_tokens
    turns = trace.integers("turn")
    template = TEMPLATE_TOKENS + TOKENS_A_TURN * turns
    if (tokens + template + salt_tokens).max() <= min(server.contexts.values()):
        return
    _check_texts(trace, settings, server, salt_tokens)
    limits, templated = [], []
    for batch in trace.batches(["model", "endpoint"]):
        for model, endpoint in zip(batch["model"].to_pylist(), batch["endpoint"].to_pylist(), strict=True):
            api = APIS[settings.endpoint or endpoint or "chat"]
            limited = api.generates and model in server.contexts
            limits.append(server.contexts[model] if limited else _UNLIMITED)
            templated.append(api.name != "completions" and server.engine.has_template)
    contexts = np.minimum(limits, _UNLIMITED)
    template = np.minimum(np.where(templated, template, 0), contexts // 4)  # a tiny model has no wordy template
    least = np.minimum(_LEAST_TEMPLATE + _LEAST_A_TURN * turns, template)
    over = tokens + least > contexts
    if over.any():
        context = int(contexts[over].min())
        room = context - salt_tokens - int(template[contexts == context].max())
        extra = least[over].max()
        source, fitting = (
            shlex.quote(str(path)) for path in (trace.path, trace.path.with_name(f"{trace.path.stem}-fits.parquet"))
        )
        convert = f"replay convert {source} -o {fitting}"
        cures = [f"If the text is generated, this scales every request to fit:\n  {convert} --fit-context {context}"]
        if (tokens - salt_tokens <= room).any():
            cures.append(f"This keeps only those that fit:\n  {convert} --max-total-tokens {room}")
        raise InputError(
            f"{over.sum():,} of the {trace.num_rows:,} requests do not fit the server's context of {context:,} tokens: "
            f"the longest has {tokens[over].max():,}, prompt and reply"
            + (f" with {salt_tokens} of salt" if salt_tokens else "")
            + (f", and a chat template adds {extra} or more" if extra else "")
            + f" ({NO_CHECK}). "
            + "\n".join(cures)
        )
    if close := (tokens + template > contexts).sum():
        notify(f"{close:,} requests nearly fill the server's context, and its chat template may take them over it.")


def _check_texts(trace: TraceFile, settings: Settings, server: Server, salt_tokens: int) -> None:
    """For embeddings each text has the context to itself, and for rerank each document with the query."""
    if any(map(settings.extra_body.get, _CUTTING_FIELDS)):
        return
    over = list(_texts_over(trace, settings, server, salt_tokens))
    if over:
        tokens, context = max(over)
        cutting = setting("extra_body", '{"truncate_prompt_tokens": -1}')
        raise InputError(
            f"{len(over):,} of the {trace.num_rows:,} requests hold a text that does not fit the server's context of "
            f"{context:,} tokens. The longest needs about {tokens:,}, with special tokens and any query and salt "
            f"({NO_CHECK}). Compile the trace with shorter texts, or let the server cut them: on vLLM, {cutting}."
        )


def _texts_over(trace: TraceFile, settings: Settings, server: Server, salt_tokens: int) -> Iterator[tuple[int, int]]:
    """For each request that does not fit, the tokens that it needs at once, and its context."""
    if settings.endpoint and settings.endpoint not in _SPECIAL_TOKENS:
        return
    named = set(trace.distinct("endpoint"))
    if not settings.endpoint and named.isdisjoint(_SPECIAL_TOKENS):
        return
    for batch in trace.batches(["input_tokens", *trace.request_columns]):
        for request, tokens in zip(requests_in(batch), batch["input_tokens"].to_pylist(), strict=True):
            api, context = settings.endpoint or request.endpoint, server.contexts.get(request.model)
            if api not in _SPECIAL_TOKENS or not (context and tokens):
                continue
            texts = [message.content or "" for message in request.messages]
            needed = round(tokens * _longest_share(texts, with_query=api == "rerank"))
            needed += salt_tokens * (2 if api == "rerank" else 1)
            needed += _SPECIAL_TOKENS[api] if server.engine.has_template else 0
            if needed > context and not any(f'"{name}"' in (request.extra or "") for name in _CUTTING_FIELDS):
                yield needed, context


def _longest_share(texts: list[str], with_query: bool) -> float:
    """A trace counts a row's texts together. The longest one's share is taken by bytes or by words, whichever is
    less, so that a request is refused only where both say so."""
    shares = []
    for sizes in ([len(text.encode()) for text in texts], [len(text.split()) for text in texts]):
        longest = sizes[0] + max(sizes[1:], default=0) if with_query else max(sizes)
        shares.append(longest / max(sum(sizes), 1))
    return min(shares)
