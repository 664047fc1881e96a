"""LiteLLM's logs: the rows of its spend log, and its standard logging payloads."""

from collections import Counter
from collections.abc import Iterator

from replay.compile.conversation import Skip
from replay.compile.sources.agents.fields import (
    block_ids,
    first,
    instant_ns,
    name,
    options,
    records_in,
    reply_text,
    tokens,
    unpacked,
    whole_body,
)
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record

_CALL_TYPES = ("completion", "text_completion", "responses", "anthropic_messages", "generate_content")
_CACHED = " ".join(
    f"{usage}.{key}"
    for usage in ("metadata.usage_object", "response.usage")
    for key in ("prompt_tokens_details.cached_tokens", "cache_read_input_tokens")
)
_ADDED_BY_THE_PROXY = ("metadata", "litellm_", "proxy_server_request", "secret_fields", "api_", "headers", "user")


def recognises(record: Record) -> bool:
    return record.keys() >= {"call_type", "startTime"}


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    found: list[LoggedCall] = []
    for place, record in records_in(files):
        with reading.at(place):
            found.append(_call(record, reading))
    sizes = Counter(call.thread for call in found)
    for call in found:
        call.loose = sizes[call.thread] == 1  # the proxy makes up an id for each request that brings none
        yield call


def _call(record: Record, reading: Reading) -> LoggedCall:
    if name(record, "status metadata.status") == "failure":
        raise Skip("failed calls")
    if str(record.get("cache_hit")).lower() == "true":
        raise Skip("calls that the proxy answered from its own cache")
    kind = (name(record, "call_type") or "").removesuffix("_stream")
    if kind not in _CALL_TYPES and kind.removeprefix("a") not in _CALL_TYPES:
        raise Skip("calls that generate no text, such as embeddings")
    input_tokens, output_tokens = tokens(record, "prompt_tokens") or 0, tokens(record, "completion_tokens")
    end = first(record, "endTime")
    call = LoggedCall(
        id=name(record, "request_id id"),
        start_ns=instant_ns(record.get("startTime"), "s", reading),
        end_ns=instant_ns(end, "s", reading) if end else None,
        model=name(record, "model_group model"),
        thread=name(record, "session_id trace_id"),
        body=whole_body(_request(record, kind), input_tokens, reading),
        input_tokens=input_tokens,
        cached_tokens=tokens(record, _CACHED),
        output_tokens=output_tokens,
        reply=None if output_tokens else reply_text(record.get("response"), reading),
    )
    hashes = first(record, "metadata.spend_logs_metadata.prefix_block_hashes")
    if isinstance(ids := first(hashes, "hash_ids"), list) and not call.body:
        # They are of LiteLLM's own rendering of the prompt, which may have more or fewer blocks than the server's.
        call.block_tokens = size = tokens(hashes, "block_size") or 512
        call.blocks = block_ids(ids[: -(-input_tokens // size)], input_tokens, size, all_named=False)
    return call


def _request(record: Record, kind: str) -> Record:
    sent = unpacked(first(record, "proxy_server_request.body proxy_server_request"))
    if isinstance(sent, dict) and sent.keys() & {"messages", "input", "prompt"}:
        return {key: value for key, value in sent.items() if not key.startswith(_ADDED_BY_THE_PROXY)}
    messages, stated = unpacked(record.get("messages")), record.get("model_parameters")
    request = options(stated) | {"system": first(stated, "system instructions")}
    return request | {"prompt" if isinstance(messages, str) and "text" in kind else "messages": messages}
