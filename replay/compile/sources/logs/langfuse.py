"""Langfuse's observations: in a downloaded trace, in camel case, or as the rows of an export, in snake case."""

import functools
from collections.abc import Iterator
from typing import Any

from replay.compile.conversation import Skip
from replay.compile.sources.call import Call, Found, Outcome
from replay.compile.sources.dialects import LoggedUsage, read_usage
from replay.compile.sources.logs.attributes import attributes_in, fields_in
from replay.compile.sources.logs.fields import api_for, from_langchain, name, objects, options, request_in
from replay.compile.sources.logs.reader import LogReader, take_usage
from replay.compile.sources.logs.spans import Span, calls_in
from replay.compile.sources.values import BadRow, SourceRecord, count, first, is_blank, shown, tokens, unpacked

_OBSERVATION_KEYS = {"parentObservationId", "parent_observation_id", "usageDetails", "usage_details"}
_NO_CALLS = {"SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "GUARDRAIL"}
_SESSION = "sessionId session_id"
_INPUT, _OUTPUT = "input input_tokens prompt_tokens", "output output_tokens completion_tokens"
_TOTAL = "total total_tokens"
_CACHED = "input_cached_tokens input_cache_read cache_read_input_tokens prompt_details.cache_read cached_tokens"
_OLDER_USAGE = {
    "input": "usage.input promptTokens inputUsage",
    "output": "usage.output completionTokens outputUsage",
    "total": "usage.total totalTokens totalUsage",
}


class Langfuse(LogReader):
    name = "langfuse"
    keys = (
        f"{' '.join(sorted(_OBSERVATION_KEYS))} {_SESSION} id type name traceId trace_id startTime start_time endTime "
        "end_time level model provided_model_name input output metadata modelParameters toolDefinitions trace "
        "observations promptTokens completionTokens totalTokens inputUsage outputUsage totalUsage"
    )

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        holds_observations = "observations" in record and bool(record.keys() & {"trace", "sessionId", "htmlPath"})
        is_exported_trace = record.keys() >= {"id", "session_id", "project_id", "bookmarked"}
        is_observation = "type" in record and bool(record.keys() & _OBSERVATION_KEYS)
        is_generation = record.get("type") == "GENERATION" and first(record, "startTime start_time") is not None
        return holds_observations or is_exported_trace or is_observation or is_generation

    @functools.cached_property
    def _spans(self) -> list[Span]:
        return []

    def pieces(self, record: SourceRecord) -> Iterator[tuple[str, SourceRecord]]:
        observations = [record]
        if "type" not in record:
            trace = first(record, "trace") or record
            self._spans.append(Span(trace=name(trace, "id"), id=None, session=name(trace, _SESSION)))
            observations = objects(record.get("observations") or first(trace, "observations"), "observations")
        return ((f", observation {each.get('id')}", each) for each in observations)

    def read(self, record: SourceRecord) -> list[Found]:
        kind, id_ = (name(record, "type") or "").upper(), name(record, "id")
        if id_ is None:
            raise BadRow("has no id")
        span = Span(
            trace=name(record, "traceId trace_id"),
            id=id_,
            parent=name(record, "parentObservationId parent_observation_id"),
            name=name(record, "name"),
            session=name(record, _SESSION),
            agent=(name(record, "name") or "agent") if kind == "AGENT" else None,
            call=self._call(record) if kind == "GENERATION" else None,
        )
        self._spans.append(span)
        is_told = span.call or kind in _NO_CALLS
        return [] if is_told else [Skip(f"observations of the type {shown(kind)}, which are not read as calls")]

    def end(self) -> Iterator[Found]:
        return calls_in(self._spans)

    def _call(self, record: SourceRecord) -> Call:
        end, attributes = first(record, "endTime end_time"), _attributes(record)
        call = Call(
            id=name(attributes, "gen_ai.response.id"),
            start_ns=self.instant_ns(first(record, "startTime start_time"), "ms"),
            end_ns=self.instant_ns(end, "ms") if end else None,
            outcome=Outcome.FAILED if record.get("level") == "ERROR" else Outcome.ANSWERED,
            tag=name(record, "model provided_model_name providedModelName"),
            reply=self.reply_in(from_langchain(unpacked(record.get("output")))),
        )
        older = {key: first(record, names) for key, names in _OLDER_USAGE.items()}
        take_usage(call, usage_of_details(unpacked(first(record, "usageDetails usage_details")) or older))
        fields = fields_in(attributes) | options(first(record, "modelParameters model_parameters")) | _tools(record)
        request = fields | request_in(record.get("input"))
        if isinstance(messages := request.get("messages"), list) and messages and name(messages[0], "role") == "system":
            request.pop("system", None)  # Langfuse has put it there
        if not self.take_request(call, request, api_for(request)):
            self.take_request(call, fields | {"messages": []}, "messages")
        return call


def usage_of_details(details: Any) -> LoggedUsage:
    """Details such as `input_cached_tokens` come on top of `input` and `output`, unless the total shows otherwise."""
    try:
        given = dict(unpacked(details))  # Parquet gives a map as a list of pairs
    except (TypeError, ValueError):
        raise BadRow(f"has {shown(details)} as its usage details, which is not JSON of names and counts") from None
    if any(isinstance(value, dict) for value in given.values()):  # the API's own, which the server has yet to flatten
        return read_usage(given)
    usage = {str(key): count(value, str(key)) for key, value in given.items() if not is_blank(value)}
    input_tokens, output_tokens, total = tokens(usage, _INPUT) or 0, tokens(usage, _OUTPUT) or 0, tokens(usage, _TOTAL)
    rest = {key: value for key, value in usage.items() if key not in f"{_INPUT} {_OUTPUT} {_TOTAL}".split()}
    more_input = sum(value for key, value in rest.items() if key.startswith(("input_", "cache")) and "." not in key)
    more_output = sum(value for key, value in rest.items() if key.startswith("output_") and "." not in key)
    unexplained = more_input + more_output if total is None else total - input_tokens - output_tokens
    if unexplained >= more_input or more_input > input_tokens:
        input_tokens, unexplained = input_tokens + more_input, unexplained - more_input
    if unexplained >= more_output:
        output_tokens, unexplained = output_tokens + more_output, unexplained - more_output
    if unexplained == sum(value for key, value in rest.items() if "." in key):
        total = None  # it is the sum of all the keys, those that are within others too
    return LoggedUsage(input_tokens, output_tokens or None, tokens(usage, _CACHED), total)


def _attributes(record: SourceRecord) -> SourceRecord:
    """Of the span that the observation was made of."""
    metadata = unpacked(record.get("metadata"))
    if isinstance(metadata, dict) and isinstance(given := unpacked(metadata.get("attributes")), dict):
        return attributes_in(given)
    pairs = metadata.items() if isinstance(metadata, dict) else ()
    return {str(key).removeprefix("attributes."): value for key, value in pairs}


def _tools(record: SourceRecord) -> SourceRecord:
    if isinstance(defined := unpacked(first(record, "toolDefinitions tool_definitions")), dict) and defined:
        tools = ((key, unpacked(tool)) for key, tool in defined.items())
        return {"tools": [_with_schema({"name": key} | tool) for key, tool in tools if isinstance(tool, dict)]}
    listed = unpacked(first(record, "metadata.tools"))
    return {"tools": listed} if isinstance(listed, list) and all(isinstance(each, dict) for each in listed) else {}


def _with_schema(tool: SourceRecord) -> SourceRecord:
    return tool | {"parameters": unpacked(tool["parameters"]) or None} if "parameters" in tool else tool
