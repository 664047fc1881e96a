"""Describes the workload in a trace or a result: its lengths, its arrivals and how much of it repeats."""

from collections import Counter
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.errors import InputError
from replay.trace.read import TraceFile
from replay.trace.rows import Request, requests_in
from replay.trace.schema import TRACE_SCHEMA

_LENGTH_BINS, _TIME_BINS = 10, 60

Integers = npt.NDArray[np.int64]


def describe_workload(trace: TraceFile) -> dict[str, Any]:
    """Plain data, from the rows. A figure that the file cannot give is None, and `notes` says why."""
    notes: list[str] = []
    arrivals, inputs, prefixes, outputs = map(
        trace.integers, ("arrival_ns", "input_tokens", "prefix_tokens", "output_tokens")
    )
    missing: Counter[str] = Counter()
    labels: dict[str, Counter[str | None]] = {"tag": Counter(), "model": Counter()}
    for batch in trace.batches(["input_tokens", "prefix_tokens", *labels]):
        missing.update({name: batch[name].null_count for name in ("input_tokens", "prefix_tokens")})
        for name, counts in labels.items():
            counts.update(batch[name].to_pylist())
    for name, count in (+missing).items():
        notes.append(
            f"{count:,} rows have no {name}, so figures that need it are unknown. "
            f"`replay convert {trace.path} -o NEW --tokenizer T` counts it."
        )
    hashes = trace.hashes()
    if trace.metadata.get("requests_hash") != hashes["requests_hash"] and not missing["prefix_tokens"]:
        notes.append(
            "The file was made or edited elsewhere, so prefix_reuse may count prompts that are no longer in it. "
            f"`replay convert {trace.path} -o NEW` counts it again."
        )
    counted = not missing["input_tokens"]
    span_s = int(np.ptp(arrivals)) / 1e9 if trace.num_rows else 0.0
    return {
        "kind": "result" if trace.is_result else "trace",
        "requests": trace.num_rows,
        "conversations": len(np.unique(trace.integers("session_id"))),
        "total_input_tokens": int(inputs.sum()) if counted else None,
        "total_output_tokens": int(outputs.sum()),
        "span_s": span_s,
        "rate": (trace.num_rows - 1) / span_s if span_s else None,
        "prefix_reuse": float(prefixes.sum() / inputs.sum()) if inputs.any() and not +missing else None,
        **hashes,
        "input_tokens": _lengths(inputs) if counted else None,
        "output_tokens": _lengths(outputs),
        "longest_request_tokens": int((inputs + outputs).max(initial=0)) if counted else None,
        "arrival_rates": _rates(arrivals, span_s) if span_s else [],
        "tags": _named(labels["tag"]),
        "models": _named(labels["model"]),
        "tokenizer": trace.metadata.get("tokenizer"),
        "recipe": trace.metadata.get("recipe"),
        "notes": notes,
    }


def _named(counts: Counter[str | None]) -> dict[str, int]:
    return {name: count for name, count in counts.most_common() if name is not None}


def _lengths(values: Integers) -> dict[str, Any] | None:
    if not len(values):
        return None
    low, high = int(values.min()), int(values.max())
    median, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    # With a long tail, bins of one width would put nearly everything in the first.
    spaced = np.geomspace if high > 8 * median and low > 0 else np.linspace
    edges = np.unique(np.rint(spaced(low, high + 1, _LENGTH_BINS + 1)).astype(np.int64))
    counts = np.histogram(values, edges)[0].tolist()
    bins = [
        {"low": int(a), "high": int(b) - 1, "requests": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)
    ]
    return {
        "min": low,
        "mean": float(values.mean()),
        "median": median,
        "p90": p90,
        "p99": p99,
        "max": high,
        "bins": bins,
    }


def _rates(arrivals: Integers, span_s: float) -> list[float]:
    """Requests a second in equal slices of the span, each with about ten requests or more."""
    slices = max(1, min(_TIME_BINS, len(arrivals) // 10))
    rates: list[float] = (np.histogram(arrivals - arrivals.min(), slices)[0] * slices / span_s).tolist()
    return rates


def find_request(trace: TraceFile, request_id: int) -> tuple[Request, dict[str, Any]]:
    """One row: what it asks of the server, and its numbers."""
    ids = trace.integers("request_id")
    if request_id not in ids:
        have = f"Its ids run from {ids.min()} to {ids.max()}." if len(ids) else "It has no rows."
        raise InputError(f"{trace.path} has no request {request_id}. {have}")
    position = int(np.argmax(ids == request_id))
    for batch in trace.batches(TRACE_SCHEMA.names):
        if position < len(batch):
            break
        position -= len(batch)
    row = batch.slice(position, 1)
    return requests_in(row)[0], row.drop_columns(["messages", "extra"]).to_pylist()[0]
