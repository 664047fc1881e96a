"""OpenTelemetry's spans of model calls: nested as OTLP or Jaeger, or flat, under three sets of names."""

from collections.abc import Iterator
from typing import Any

from replay.compile.conversation import Skip
from replay.compile.sources.agents.fields import (
    first,
    instant_ns,
    name,
    objects,
    options,
    records_in,
    reply_text,
    span_ns,
    tokens,
    unpacked,
    whole_body,
)
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.agents.spans import Span, calls_in
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import MOST_DEPTH, TOO_DEEP, BadRow

_ENVELOPES = (
    "resourceSpans resource_spans batches scopeSpans scope_spans instrumentationLibrarySpans spans data result trace"
)
_ID = "spanId span_id spanID context.span_id"
_TRACE = "traceId trace_id traceID context.trace_id"
_START = "startTimeUnixNano start_time_unix_nano start_time startTime"
_END = "endTimeUnixNano end_time_unix_nano end_time endTime"

# Attributes: the current names, the older ones of OpenLLMetry, and OpenInference's.
_KIND = "openinference.span.kind gen_ai.operation.name llm.request.type traceloop.span.kind"
_CALL_KINDS = ("chat", "text_completion", "completion", "generate_content", "llm")
_AGENT_KINDS = ("invoke_agent", "agent")
_MODEL = "gen_ai.request.model gen_ai.response.model llm.model_name"
_INPUT = "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt"
_OUTPUT = "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion"
_TOTAL = "gen_ai.usage.total_tokens llm.usage.total_tokens llm.token_count.total"
_CACHE_READ = (
    "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens "
    "llm.token_count.prompt_details.cache_read"
)
_CACHE_WRITE = (
    "gen_ai.usage.cache_write.input_tokens gen_ai.usage.cache_creation.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens llm.token_count.prompt_details.cache_write"
)
_PROMPT = "gen_ai.input.messages llm.input_messages gen_ai.prompt"
_REPLY = "gen_ai.output.messages llm.output_messages gen_ai.completion"
_TOOLS = "gen_ai.tool.definitions llm.tools llm.request.functions"
_SESSION = "gen_ai.conversation.id session.id"
_WRAPPERS = ("message", "message_content", "tool_call", "tool")  # steps of OpenInference's names that add nothing


def recognises(record: Record) -> bool:
    return any(first(span, _START) is not None for span in _spans(record))


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    def spans() -> Iterator[Span]:
        for place, record in records_in(files):
            for span in _spans(record):
                with reading.at(f"{place}, span {first(span, _ID)}"):
                    yield _span(span, reading)

    return calls_in(spans(), reading)


def _spans(envelope: Any) -> Iterator[Record]:
    pending = [envelope]
    while pending:
        value = unpacked(pending.pop())
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict) and first(value, _ID) and first(value, _TRACE):
            yield value
        elif isinstance(value, dict):
            pending += [value[key] for key in _ENVELOPES.split() if key in value]


def _span(record: Record, reading: Reading) -> Span:
    attributes = _attributes(first(record, "attributes tags"))
    parent = name(record, "parentSpanId parent_span_id parentSpanID parent_id")
    for reference in objects(record.get("references"), "references"):
        parent = parent or name(reference, "spanID")
    span = Span(trace=name(record, _TRACE), id=name(record, _ID), parent=parent, session=name(attributes, _SESSION))
    kind = (name(attributes, _KIND) or "").lower()
    if kind in _AGENT_KINDS:
        span.agent = name(attributes, "gen_ai.agent.name agent.name") or name(record, "name operationName") or "agent"
    elif kind in _CALL_KINDS or (not kind and first(attributes, f"{_INPUT} {_PROMPT} gen_ai.prompt.0.content")):
        status = name(record, "status.code status.status_code status_code") or name(attributes, "otel.status_code")
        if (status or "").upper() in ("2", "ERROR", "STATUS_CODE_ERROR") or first(attributes, "error.type error"):
            raise Skip("failed calls")
        span.call = _call(record, attributes, reading)
    return span


def _call(record: Record, attributes: Record, reading: Reading) -> LoggedCall:
    start_ns = instant_ns(first(record, _START), "us" if "spanID" in record else "ns", reading)
    end, took_ns = first(record, _END), span_ns(record, "duration", "us") if "spanID" in record else None
    input_tokens, output_tokens = tokens(attributes, _INPUT) or 0, tokens(attributes, _OUTPUT)
    cached_tokens = tokens(attributes, _CACHE_READ)
    in_cache = (cached_tokens or 0) + (tokens(attributes, _CACHE_WRITE) or 0)
    # The input should include the cached tokens, but some libraries pass on Anthropic's counts, which do not.
    if in_cache > input_tokens or tokens(attributes, _TOTAL) == input_tokens + in_cache + (output_tokens or 0):
        input_tokens += in_cache
    return LoggedCall(
        start_ns=start_ns,
        end_ns=instant_ns(end, "ns", reading) if end else None if took_ns is None else start_ns + took_ns,
        model=name(attributes, _MODEL),
        body=whole_body(_request(attributes), input_tokens, reading),
        input_tokens=input_tokens,
        cached_tokens=cached_tokens,
        output_tokens=output_tokens,
        reply=None if output_tokens else reply_text(_messages(attributes, _REPLY), reading),
    )


def _request(attributes: Record) -> Record:
    request = options(first(attributes, "llm.invocation_parameters")) | options(attributes, "gen_ai.request.")
    if isinstance(tools := _listed(attributes, _TOOLS), list):
        request["tools"] = [_tool(unpacked(first(tool, "json_schema") or tool)) for tool in tools]
    messages = _messages(attributes, _PROMPT)
    if isinstance(messages, list) and (system := unpacked(first(attributes, "gen_ai.system_instructions"))):
        messages.insert(0, {"role": "system", "parts" if isinstance(system, list) else "content": system})
    return request | {"messages": messages}


def _tool(tool: Any) -> Any:
    return tool | {"parameters": unpacked(tool["parameters"])} if first(tool, "parameters") else tool


def _messages(attributes: Record, names: str) -> Any:
    messages = _listed(attributes, names)
    for message in messages if isinstance(messages, list) else ():
        if not isinstance(message, dict):
            return None
        if isinstance(parts := message.pop("contents", None), list):
            images = ((part, first(part, "image.image.url")) for part in parts)
            message["content"] = [
                {"type": "image_url", "image_url": {"url": url}} if url else part for part, url in images
            ]
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [_tool_call(each) for each in message["tool_calls"]]
    return messages


def _tool_call(call: Any) -> Record:
    function = {key: first(call, f"function.{key} {key}") or "" for key in ("name", "arguments")}
    return {"id": first(call, "id"), "type": "function", "function": function}


def _listed(attributes: Record, names: str) -> Any:
    """A list that is one attribute, or is spread over many, as in `llm.input_messages.0.message.role`."""
    for prefix in names.split():
        tree: Record = {}
        for key in (key for key in attributes if key.startswith(f"{prefix}.")):
            *steps, last = [step for step in key[len(prefix) + 1 :].split(".") if step not in _WRAPPERS] or [""]
            node = tree
            for step in steps[:MOST_DEPTH]:
                node = node.setdefault(step, {}) if isinstance(node.get(step, {}), dict) else {}
            node[last] = attributes[key]
        if value := unpacked(first(attributes, prefix)) or _with_lists(tree):
            return value
    return None


def _with_lists(node: Any) -> Any:
    """Only numbers that run from 0 with no gap make a list: an exporter drops the attributes past its limit."""
    if not isinstance(node, dict):
        return node
    indexes = [str(index) for index in range(len(node))]
    items = {key: _with_lists(value) for key, value in node.items()}
    return [items[index] for index in indexes] if node and node.keys() == set(indexes) else items


def _attributes(value: Any, depth: int = 0) -> Record:
    if isinstance(value := unpacked(value), dict):
        return value
    return {str(pair.get("key")): _plain(pair.get("value"), depth) for pair in objects(value, "attributes")}


def _plain(value: Any, depth: int) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict):
        return value
    if depth > MOST_DEPTH:
        raise BadRow(TOO_DEEP)
    if (items := first(value, "arrayValue array_value")) is not None:
        return [_plain(item, depth + 1) for item in objects(first(items, "values"), "array")]
    if (pairs := first(value, "kvlistValue kvlist_value")) is not None:
        return _attributes(first(pairs, "values"), depth + 1)
    return next(iter(value.values()), None)
