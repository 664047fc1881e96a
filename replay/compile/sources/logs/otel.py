"""OpenTelemetry's spans of model calls: nested as OTLP or Jaeger, flat, or as a table with a column an attribute."""

import functools
from collections.abc import Iterator
from typing import Any

from replay.compile.conversation import Skip
from replay.compile.sources.call import Call, Found, Outcome
from replay.compile.sources.logs.attributes import (
    INPUT_TOKENS,
    PROMPT,
    attributes_in,
    replies_in,
    requests_in,
    usage_in,
)
from replay.compile.sources.logs.fields import api_for, name, objects, span_ns
from replay.compile.sources.logs.langfuse import usage_of_details
from replay.compile.sources.logs.reader import LogReader, take_usage
from replay.compile.sources.logs.spans import Span, calls_in
from replay.compile.sources.values import SourceRecord, first, is_blank, tokens, unpacked

_ENVELOPES = (
    "resourceSpans resource_spans batches scopeSpans scope_spans instrumentationLibrarySpans spans data result trace"
)
_ID = "spanId span_id spanID context.span_id"
_TRACE = "traceId trace_id traceID context.trace_id"
_PARENT = "parentSpanId parent_span_id parentSpanID parent_id"
_START = "startTimeUnixNano start_time_unix_nano start_time startTime"
_END = "endTimeUnixNano end_time_unix_nano end_time endTime"

_KIND = "openinference.span.kind gen_ai.operation.name llm.request.type traceloop.span.kind langfuse.observation.type"
_CALL_KINDS = ("chat", "text_completion", "completion", "generate_content", "llm", "generation", "responses")
_AGENT_KINDS = ("invoke_agent", "agent")
_MODEL = "gen_ai.request.model gen_ai.response.model llm.model_name langfuse.observation.model.name"
_SESSION = "gen_ai.conversation.id session.id"


class OpenTelemetry(LogReader):
    name = "otel"
    keys = f"{_ENVELOPES} {_ID} {_TRACE} {_PARENT} {_START} {_END} name attributes span_kind status status_code"

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        is_header = not any(record.values()) and all(record.keys() & each.split() for each in (_ID, _TRACE, _START))
        return is_header or any(first(span, _START) is not None for span in _spans_in(record))

    @functools.cached_property
    def _spans(self) -> list[Span]:
        return []

    def pieces(self, record: SourceRecord) -> Iterator[tuple[str, SourceRecord]]:
        return ((f", span {first(span, _ID)}", span) for span in _spans_in(record))

    def read(self, record: SourceRecord) -> list[Found]:
        attributes = _attributes(record)
        parent = name(record, _PARENT)
        for reference in objects(record.get("references"), "references"):
            parent = parent or name(reference, "spanID")
        span = Span(trace=name(record, _TRACE), id=name(record, _ID), parent=parent)
        span.name, span.session = name(record, "name operationName"), name(attributes, _SESSION)
        kind = (name(attributes, _KIND) or name(record, "span_kind") or "").lower()
        has_call = first(attributes, f"{INPUT_TOKENS} {PROMPT} gen_ai.prompt.0.content") is not None
        if kind in _AGENT_KINDS:
            span.agent = name(attributes, "gen_ai.agent.name agent.name") or span.name or "agent"
        elif kind.startswith(("embedding", "rerank")):
            raise Skip("calls that generate no text, such as embeddings")
        elif kind in _CALL_KINDS or (has_call and not name(attributes, _KIND)):
            span.call = self._call(record, attributes)
        self._spans.append(span)
        return []

    def end(self) -> Iterator[Found]:
        return calls_in(self._spans)

    def _call(self, record: SourceRecord, attributes: SourceRecord) -> Call:
        is_jaegers = "spanID" in record
        start_ns = self.instant_ns(first(record, _START), "us" if is_jaegers else "ns")
        end = first(record, _END)
        took_ns = span_ns(record, "duration", "us") if is_jaegers else None
        end_ns = None
        if end:
            end_ns = self.instant_ns(end, "ns")
        elif took_ns is not None:
            end_ns = start_ns + took_ns
        call = Call(
            id=name(attributes, "gen_ai.response.id ai.response.id") or _id_in(attributes),
            start_ns=start_ns,
            end_ns=end_ns,
            outcome=_outcome(record, attributes),
            tag=name(attributes, _MODEL),
        )
        details = first(attributes, "langfuse.observation.usage_details")
        take_usage(call, usage_of_details(details) if details else usage_in(attributes))
        for request in requests_in(attributes):
            if self.take_request(call, request, api_for(request)):
                break
        call.reply = next(filter(None, map(self.reply_in, replies_in(attributes))), [])
        return call


def _spans_in(envelope: Any) -> Iterator[SourceRecord]:
    pending = [envelope]
    while pending:
        value = unpacked(pending.pop())
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict) and first(value, _ID) and first(value, _TRACE):
            yield value
        elif isinstance(value, dict):
            pending += [value[key] for key in _ENVELOPES.split() if key in value]


def _attributes(span: SourceRecord) -> SourceRecord:
    """Those of the span, of its columns, and of the events in which some libraries put the messages."""
    attributes: SourceRecord = {}
    events = span.get("events")
    for event in events if isinstance(events, list) else ():
        if (name(event, "name") or "").startswith("gen_ai."):
            attributes |= attributes_in(first(event, "attributes"))
    for key, value in span.items():
        if key.lower().startswith("attributes.") and not is_blank(value):
            attributes[key.partition(".")[2].lower()] = value
    return attributes | attributes_in(first(span, "attributes tags"))


def _id_in(attributes: SourceRecord) -> str | None:
    """OpenInference has the response's id only within the response."""
    response = unpacked(first(attributes, "output.value"))
    return name(response, "id") if first(response, "model") else None


def _outcome(span: SourceRecord, attributes: SourceRecord) -> Outcome:
    status = name(span, "status.code status.status_code status_code") or name(attributes, "otel.status_code")
    error = first(attributes, "error.type error")
    if tokens(attributes, "http.response.status_code") == 429 or "ratelimit" in str(error).lower():
        return Outcome.RATE_LIMITED
    has_failed = (status or "").upper() in ("2", "ERROR", "STATUS_CODE_ERROR") or error not in (None, False, "false")
    return Outcome.FAILED if has_failed else Outcome.ANSWERED
