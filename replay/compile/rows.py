"""Turns the timeline into rows: generates their text, and counts what each shares with those before."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.compile.conversation import OnStep
from replay.compile.prefixes import PrefixTree
from replay.compile.selection import Selection
from replay.compile.timeline import Entry
from replay.trace.schema import TRACE_SCHEMA

_BATCH_ROWS, _BATCH_TOKENS = 4096, 500_000


def row_batches(
    entries: npt.NDArray[np.int64], selections: Sequence[Selection], earlier: PrefixTree, progress: OnStep
) -> Iterator[pa.RecordBatch]:
    rows: list[tuple[Any, ...]] = []
    tokens, loaded = 0, None
    for request_id, values in enumerate(entries):
        entry = Entry(*values.tolist())
        selection = selections[entry.traffic]
        if entry.offset != loaded:
            conversation, loaded = selection.spool.get(entry.offset), entry.offset
        turn = conversation.turns[entry.step]
        parts = conversation.parts[turn.start : turn.stop]
        for part in parts:
            if part.passages:
                part.content, generated = selection.writer().write(part.passages)
                part.passages, part.ids = [], generated.tobytes()
        ids = np.frombuffer(b"".join(part.ids for part in parts), np.uint32)
        # The two lengths are equal, unless a trace is rewritten without the tokenizer that counted it.
        prefix_tokens = earlier.add(ids, turn.model) * turn.input_tokens // max(1, len(ids))
        messages = [(part.role, part.content, part.extra) for part in parts]
        timing = (entry.arrival_ns, entry.session_id, entry.turn, turn.think_ns if entry.turn else 0)
        lengths = (turn.input_tokens, prefix_tokens, turn.output_tokens)
        rows.append((request_id, *timing, messages, *lengths, turn.model, turn.tag, turn.endpoint, turn.extra))
        tokens += len(ids) + (len(turn.extra or "") + sum(len(part.extra or "") for part in parts)) // 4
        if len(rows) == _BATCH_ROWS or tokens >= _BATCH_TOKENS or request_id + 1 == len(entries):
            yield pa.record_batch(list(zip(*rows, strict=True)), schema=TRACE_SCHEMA)
            progress("Writing", request_id + 1, len(entries))
            rows, tokens = [], 0
