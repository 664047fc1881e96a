"""Dynamo's request traces: an event a line, with block hashes that hold across conversations."""

from collections.abc import Iterator
from typing import Any

from replay.compile.sources.agents.fields import block_ids, first, name, records_in, span_ns, tokens
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow


def recognises(record: Record) -> bool:
    return str(first(record, "event.schema schema")).startswith(("dynamo.request.trace.", "dynamo.agent.trace."))


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    for place, record in records_in(files):
        with reading.at(place):
            event = record.get("event", record)
            if not (kind := name(event, "event_type")):
                raise BadRow("has no event_type")
            if kind == "request_end":
                yield _call(event, reading)
            else:
                reading.tally.remarks["Events that are not a request's end, such as those of tools: {}."] += 1


def _call(event: Any, reading: Reading) -> LoggedCall:
    request, context = first(event, "request"), first(event, "agent_context")
    start_ns, took_ns = span_ns(request, "request_received_ms", "ms"), span_ns(request, "total_time_ms", "ms")
    end_ns = span_ns(event, "event_time_unix_ms", "ms")
    if start_ns is None:
        if end_ns is None:
            raise BadRow("has neither request_received_ms nor event_time_unix_ms")
        start_ns = end_ns - (took_ns or 0)
    input_tokens = tokens(request, "replay.input_length input_tokens") or 0
    block_tokens = reading.traffic.block_tokens or tokens(request, "replay.trace_block_size") or 0
    return LoggedCall(
        id=name(request, "request_id"),
        start_ns=start_ns,
        end_ns=end_ns if took_ns is None else start_ns + took_ns,
        model=name(request, "model"),
        thread=name(context, "trajectory_id session_id"),
        parent=name(context, "parent_trajectory_id parent_session_id"),
        blocks=block_ids(first(request, "replay.input_sequence_hashes"), input_tokens, block_tokens),
        block_tokens=block_tokens,
        input_tokens=input_tokens,
        cached_tokens=tokens(request, "cached_tokens"),
        output_tokens=tokens(request, "output_tokens"),
    )
