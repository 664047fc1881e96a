"""Dynamo's request traces: an event a line, with block hashes that hold across conversations."""

from collections.abc import Iterator

from replay.compile.conversation import Note
from replay.compile.sources.blocks import block_ids
from replay.compile.sources.call import Call, Found
from replay.compile.sources.logs.fields import name, span_ns
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import BadRow, SourceRecord, first, tokens


class Dynamo(LogReader):
    name = "dynamo"
    keys = "event schema event_type event_time_unix_ms agent_context request"

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return str(first(record, "event.schema schema")).startswith(("dynamo.request.trace.", "dynamo.agent.trace."))

    def read(self, record: SourceRecord) -> Iterator[Found]:
        event = record.get("event", record)
        if not (kind := name(event, "event_type")):
            raise BadRow("has no event_type")
        if kind != "request_end":
            yield Note("Events that are not a request's end, such as those of tools: {}.")
            return
        request, context = first(event, "request"), first(event, "agent_context")
        start_ns, took_ns = span_ns(request, "request_received_ms", "ms"), span_ns(request, "total_time_ms", "ms")
        end_ns = span_ns(event, "event_time_unix_ms", "ms")
        if start_ns is None:
            if end_ns is None:
                raise BadRow("has neither request_received_ms nor event_time_unix_ms")
            start_ns = end_ns - (took_ns or 0)
        input_tokens = tokens(request, "replay.input_length input_tokens") or 0
        block_tokens = self.options.block_tokens or tokens(request, "replay.trace_block_size") or 0
        yield Call(
            id=name(request, "request_id"),
            start_ns=start_ns,
            end_ns=end_ns if took_ns is None else start_ns + took_ns,
            tag=name(request, "model"),
            session=name(context, "trajectory_id session_id"),
            parent=name(context, "parent_trajectory_id parent_session_id"),
            blocks=block_ids(first(request, "replay.input_sequence_hashes"), input_tokens, block_tokens),
            block_tokens=block_tokens,
            input_tokens=input_tokens,
            cached_tokens=tokens(request, "cached_tokens"),
            output_tokens=tokens(request, "output_tokens"),
        )
