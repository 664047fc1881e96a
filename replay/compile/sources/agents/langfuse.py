"""Langfuse's observations: in a downloaded trace, in camel case, or as the rows of an export, in snake case."""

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
    tokens,
    unpacked,
    whole_body,
)
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.agents.spans import Span, calls_in
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow, count, shown

_OBSERVATION_KEYS = {"parentObservationId", "parent_observation_id", "usageDetails", "usage_details"}
_SESSION = "sessionId session_id"
_CACHED = "input_cached_tokens input_cache_read cache_read_input_tokens prompt_details.cache_read"


def recognises(record: Record) -> bool:
    holds_observations = "observations" in record and bool(record.keys() & {"trace", "sessionId", "htmlPath"})
    is_exported_trace = record.keys() >= {"id", "session_id", "project_id", "bookmarked"}
    return holds_observations or is_exported_trace or ("type" in record and bool(record.keys() & _OBSERVATION_KEYS))


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    def spans() -> Iterator[Span]:
        for place, record in records_in(files):
            observations = [record]
            if "type" not in record:
                observations, trace = [], first(record, "trace") or record
                with reading.at(place):
                    yield Span(trace=name(trace, "id"), id=None, session=name(trace, _SESSION))
                    observations = objects(record.get("observations") or first(trace, "observations"), "observations")
            for each in observations:
                with reading.at(f"{place}, observation {each.get('id')}"):
                    yield _span(each, reading)

    return calls_in(spans(), reading)


def _span(record: Record, reading: Reading) -> Span:
    kind, id_ = (name(record, "type") or "").upper(), name(record, "id")
    if id_ is None:
        raise BadRow("has no id")
    return Span(
        trace=name(record, "traceId trace_id"),
        id=id_,
        parent=name(record, "parentObservationId parent_observation_id"),
        session=name(record, _SESSION),
        agent=(name(record, "name") or "agent") if kind == "AGENT" else None,
        call=_call(record, reading) if kind == "GENERATION" else None,
    )


def _call(record: Record, reading: Reading) -> LoggedCall:
    if record.get("level") == "ERROR":
        raise Skip("failed calls")
    usage, end = _usage(record), first(record, "endTime end_time")
    input_tokens, output_tokens = _totals(usage)
    return LoggedCall(
        start_ns=instant_ns(first(record, "startTime start_time"), "ms", reading),
        end_ns=instant_ns(end, "ms", reading) if end else None,
        model=name(record, "model provided_model_name providedModelName"),
        body=whole_body(_request(record), input_tokens, reading),
        input_tokens=input_tokens,
        cached_tokens=tokens(usage, _CACHED),
        output_tokens=output_tokens or None,
        reply=None if output_tokens else reply_text(_from_langchain(unpacked(record.get("output"))), reading),
    )


def _usage(record: Record) -> dict[str, int]:
    details = unpacked(first(record, "usageDetails usage_details"))
    try:
        counts = dict(details or {})  # Parquet gives a map as a list of pairs
    except (TypeError, ValueError):
        raise BadRow(f"has {shown(details)} as its usage details, which is not JSON of names and counts") from None
    older = {
        "input": first(record, "usage.input promptTokens"),
        "output": first(record, "usage.output completionTokens"),
    }
    return {str(key): count(value, str(key)) for key, value in (counts or older).items() if value is not None}


def _totals(usage: dict[str, int]) -> tuple[int, int]:
    """Details such as `input_cached_tokens` come on top of `input` and `output`, unless the total shows otherwise."""
    plain = [
        tokens(usage, names) or 0
        for names in ("input input_tokens prompt_tokens", "output output_tokens completion_tokens")
    ]
    on_top = [
        sum(value for key, value in usage.items() if key.startswith(starts) and key != own and "." not in key)
        for starts, own in ((("input_", "cache_"), "input_tokens"), (("output_",), "output_tokens"))
    ]
    unexplained = usage.get("total", sum(plain) + sum(on_top)) - sum(plain)
    adds_input = unexplained >= on_top[0] or on_top[0] > plain[0]
    adds_output = unexplained - adds_input * on_top[0] >= on_top[1]
    return plain[0] + adds_input * on_top[0], plain[1] + adds_output * on_top[1]


def _request(record: Record) -> Record:
    """`input` is a request, its messages, or a text."""
    given, request = unpacked(record.get("input")), options(first(record, "modelParameters model_parameters"))
    if isinstance(defined := unpacked(first(record, "toolDefinitions tool_definitions")), dict) and defined:
        request["tools"] = [
            {"name": key} | each for key, tool in defined.items() if isinstance(each := unpacked(tool), dict)
        ]
    if isinstance(given, str) and not given.startswith(("[{", '{"')):
        given = [{"role": "user", "content": given}]
    request |= given if isinstance(given, dict) and "role" not in given else {"messages": given}
    if isinstance(messages := _from_langchain(request.get("messages")), list):
        # LangChain's callback lists the tools' definitions as if they were messages.
        tools = [each["content"] for each in messages if _is_definition(each)]
        request["tools"] = tools or request.get("tools")
        request["messages"] = [each for each in messages if not _is_definition(each)]
    return request


def _from_langchain(messages: Any) -> Any:
    listed = [messages] if isinstance(messages, dict) and "role" in messages else messages
    for message in listed if isinstance(listed, list) else ():
        if isinstance(message, dict) and (calls := first(message.pop("additional_kwargs", None), "tool_calls")):
            message["tool_calls"] = calls
    return listed


def _is_definition(message: Any) -> bool:
    is_tools = first(message, "role") == "tool" and "tool_call_id" not in message
    return (
        is_tools and isinstance(message.get("content"), dict) and bool(first(message["content"], "function.name name"))
    )
