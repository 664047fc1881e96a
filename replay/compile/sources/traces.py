"""A trace or result of ours as a source."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replay.compile.conversation import Conversation, OnStep, Part, Tally, Turn
from replay.compile.recipe import Traffic
from replay.errors import InputError, setting
from replay.trace.read import TraceFile
from replay.trace.schema import OUTPUT_TEXT, RESULT_SCHEMA, TRACE_SCHEMA

_KEPT = ("output_tokens", "think_ns", "model", "tag", "endpoint", "extra")


def is_trace(traffic: Traffic) -> bool:
    if traffic.format or traffic.columns or not os.path.isfile(traffic.source or ""):
        return traffic.format == "trace"
    try:
        return {"request_id", "arrival_ns", "messages", "output_tokens"} <= set(pq.read_schema(traffic.source).names)
    except (pa.ArrowException, OSError, ValueError):  # if it is Parquet, `TraceFile` will say that it is damaged
        with contextlib.suppress(OSError), open(traffic.source or "", "rb") as file:
            return file.read(4) == b"PAR1"
        return False


def is_counted(traffic: Traffic) -> bool:
    """Whether every prompt's length is known without a tokenizer."""
    unchanged = is_trace(traffic) and not traffic.prefix_tokens
    return unchanged and bool(TraceFile(traffic.source or "").integers("input_tokens").all())


def tokenizer_of(traffic: Traffic) -> str | None:
    name = TraceFile(traffic.source or "").metadata.get("tokenizer")
    return name if isinstance(name, str) else None


def read_trace(traffic: Traffic, tally: Tally, progress: OnStep) -> Iterator[Conversation]:
    trace = TraceFile(traffic.source or "")
    if foreign := [name for name in trace.columns if name not in (*RESULT_SCHEMA.names, OUTPUT_TEXT.name)]:
        tally.remarks[f"Columns that a trace does not have were left out: {', '.join(foreign)}."] = 1
    turns = Counter(trace.integers("session_id").tolist())
    unfinished: dict[int, list[dict[str, Any]]] = {}
    done = 0
    for batch in trace.batches(TRACE_SCHEMA.names):
        for row in batch.to_pylist():
            session = row["session_id"]
            unfinished.setdefault(session, []).append(row)
            if len(unfinished[session]) == turns[session]:
                rows = sorted(unfinished.pop(session), key=lambda row: row["turn"])
                if len({row["turn"] for row in rows}) < len(rows):
                    raise InputError(f"{trace.path} has a turn twice in session {session}. Give each its own.")
                if traffic.turns == "first":
                    tally.remarks[f"Later turns that {setting('turns', 'first')} left out: {{}}."] += len(rows) - 1
                    del rows[1:]
                yield _conversation(rows)
        done += len(batch)
        progress("Reading", done, trace.num_rows)


def _conversation(rows: list[dict[str, Any]]) -> Conversation:
    first = rows[0]
    conversation = Conversation([], [], first["arrival_ns"], first["session_id"])
    parts, start = conversation.parts, 0
    for row in rows:
        messages = [Part(**message) for message in row["messages"]]
        if messages[: len(parts) - start] != parts[start:]:  # it does not carry on from the last prompt
            start = len(parts)
        parts += messages[len(parts) - start :]
        turn = Turn(len(parts), start, input_tokens=row["input_tokens"] or 0, **{name: row[name] for name in _KEPT})
        turn.offset_ns = max(0, row["arrival_ns"] - first["arrival_ns"])
        conversation.turns.append(turn)
    return conversation
