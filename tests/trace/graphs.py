"""Traces with the optional columns, in whole and in compact form."""

import pyarrow as pa

from replay.trace.rows import Message, Request, columns_of, compacted, request_hash
from replay.trace.schema import COMPACT_FIELDS, GRAPH_FIELDS, TRACE_SCHEMA
from replay.trace.write import write_file


def write_graph(path, sessions, compact=False):
    """A session is a list of turns, each a dict of `after`, `agent`, `think_ns`, `arrival_ns`, `request` and `base`."""
    rows = [{"session_id": s, "turn": t, **turn} for s, turns in enumerate(sessions) for t, turn in enumerate(turns)]
    wholes = {
        (row["session_id"], row["turn"]): row.get("request") or Request([Message("user", f"prompt {i}")], 2)
        for i, row in enumerate(rows)
    }
    stored = [
        compacted(request, wholes[key[0], row["base"]], row["base"]) if compact and "base" in row else request
        for row, (key, request) in zip(rows, wholes.items(), strict=True)
    ]
    schema = pa.schema([*TRACE_SCHEMA, *GRAPH_FIELDS, *(COMPACT_FIELDS if compact else [])])
    defaults = {"arrival_ns": 0, "think_ns": 0, "input_tokens": 2, "prefix_tokens": 0}
    columns = {
        field.name: pa.array([row.get(field.name, defaults.get(field.name)) for row in rows], field.type)
        for field in schema
    }
    columns |= columns_of(stored, compact) | {"request_id": pa.array(range(len(rows)))}
    hashed = pa.record_batch(columns, schema).append_column(
        "request_hash", pa.array(map(request_hash, wholes.values()))
    )
    write_file(path, schema, [hashed], {})
    return path


def random_sessions(rng, count=4):
    """Each prompt keeps some of an earlier one, up to the middle of a message, and adds to that."""
    sessions = []
    for _ in range(count):
        turns = []
        for index in range(rng.randint(1, 8)):
            turn = {"base": rng.randrange(index)} if index and rng.random() < 0.9 else {}
            earlier = turns[turn["base"]]["request"].messages if turn else []
            kept = rng.randint(0, len(earlier))
            opening = (earlier[kept].content or "")[: rng.randint(0, 9)] if kept < len(earlier) else ""
            added = [
                Message(rng.choice(["user", "tool"]), opening * (not n) + "".join(rng.choices("aé😀 ", k=6)))
                for n in range(rng.randint(0 if kept else 1, 2))
            ]
            extra = rng.choice([None, '{"top_p": 0.5}', '{"seed": 1}'])
            turns.append(turn | {"request": Request(earlier[:kept] + added, 2, extra=extra)})
        sessions.append(turns)
    return sessions
