"""Describes the workload in a trace or a result: its lengths, its arrivals and how much of it repeats."""

import itertools
from collections import Counter
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from replay.analyze.cache import TOKENS_A_SECOND, CurvePoint, PartlyModelled, planned_order, prompts_in, reuse_in
from replay.analyze.document import Hidden, Inline
from replay.analyze.findings import Finding
from replay.analyze.metrics import Integers
from replay.errors import InputError, as_flag, setting, spell
from replay.trace.read import TraceFile
from replay.trace.rows import Request

_LENGTH_BINS, _TIME_BINS = 10, 60  # as many rows, and as many columns, as a chart in a terminal has room for
_NUMBERS = (
    *("request_id", "arrival_ns", "session_id", "turn", "think_ns", "after", "agent", "input_tokens", "tool_tokens"),
    *("prefix_tokens", "output_tokens", "model", "tag", "endpoint"),
)


class Bin(msgspec.Struct, frozen=True):
    low: int
    high: int
    requests: int


class Lengths(msgspec.Struct, frozen=True):
    min: int
    mean: float
    median: float
    p90: float
    p99: float
    max: int
    bins: list[Bin]


class UncountedRows(Finding, frozen=True):
    path: str
    column: str
    rows: int


class StaleReuse(Finding, frozen=True):
    """The file was made or edited elsewhere."""

    path: str


class AskedCache(msgspec.Struct, frozen=True):
    cache_tokens: int
    cache_hit_rate: float | None


class Workload(msgspec.Struct, frozen=True):
    """A figure that the file cannot give is None, and a finding says why."""

    kind: str
    requests: int
    conversations: int
    sub_agents: int
    sub_agent_requests: int
    total_input_tokens: int | None
    total_tool_tokens: int
    total_output_tokens: int
    span_s: float
    rate: float | None
    prefix_reuse: float | None
    cache_curve: list[CurvePoint]
    cache_order: str | None  # the order of requests that the curve is for
    asked_cache: Inline[AskedCache | None]
    requests_hash: str
    schedule_hash: str
    input_tokens: Lengths | None
    output_tokens: Lengths | None
    longest_request_tokens: int | None
    arrival_rates: list[float]
    tags: dict[str, int]
    models: dict[str, int]
    tokenizer: str | None
    recipe: Any
    findings: Hidden[list[Finding]]


def describe_workload(trace: TraceFile, cache_tokens: int | None = None, concurrency: int | None = None) -> Workload:
    trace = trace.first_pass()
    arrivals, inputs, prefixes, outputs = map(
        trace.integers, ("arrival_ns", "input_tokens", "prefix_tokens", "output_tokens")
    )
    missing: Counter[str] = Counter()
    labels: dict[str, Counter[str | None]] = {"tag": Counter(), "model": Counter()}
    agents: Counter[tuple[int, str]] = Counter()
    for batch in trace.batches(["input_tokens", "prefix_tokens", "session_id", "agent", *labels]):
        missing.update({name: batch[name].null_count for name in ("input_tokens", "prefix_tokens")})
        for name, counts in labels.items():
            counts.update(batch[name].to_pylist())
        called = batch.select(["session_id", "agent"]).drop_null()
        agents.update(zip(called["session_id"].to_pylist(), called["agent"].to_pylist(), strict=True))
    findings: list[Finding] = [UncountedRows(str(trace.path), name, count) for name, count in missing.items() if count]
    hashes = trace.hashes()
    if trace.metadata.get("requests_hash") != hashes["requests_hash"] and not missing["prefix_tokens"]:
        findings.append(StaleReuse(str(trace.path)))
    counted, prompts = not missing["input_tokens"], trace.prompt_tokens()
    reuse = which_order = None
    if counted and prompts.any():
        modelled = prompts_in(trace)
        order, which_order = _order(trace, concurrency)
        reuse = reuse_in(modelled, order[order < len(modelled.lengths)])
        if len(modelled.lengths) < trace.num_rows:
            findings.append(PartlyModelled(len(modelled.lengths), trace.num_rows))
    asked = None
    if cache_tokens is not None:
        asked = AskedCache(cache_tokens, reuse.hit_rate(cache_tokens) if reuse else None)
    span_s = int(np.ptp(arrivals)) / 1e9 if trace.num_rows else 0.0
    return Workload(
        kind="result" if trace.is_result else "trace",
        requests=trace.num_rows,
        conversations=len(np.unique(trace.integers("session_id"))),
        sub_agents=len(agents),
        sub_agent_requests=agents.total(),
        total_input_tokens=int(inputs.sum()) if counted else None,
        total_tool_tokens=int((prompts - inputs).sum()),
        total_output_tokens=int(outputs.sum()),
        span_s=span_s,
        rate=(trace.num_rows - 1) / span_s if span_s else None,
        prefix_reuse=float(prefixes.sum() / inputs.sum()) if inputs.any() and not missing.total() else None,
        cache_curve=reuse.curve() if reuse else [],
        cache_order=which_order,
        asked_cache=asked,
        **hashes,
        input_tokens=_lengths(inputs) if counted else None,
        output_tokens=_lengths(outputs),
        longest_request_tokens=int((prompts + outputs).max(initial=0)) if counted else None,
        arrival_rates=_rates(arrivals, span_s) if span_s else [],
        tags=_named(labels["tag"]),
        models=_named(labels["model"]),
        tokenizer=trace.metadata.get("tokenizer"),
        recipe=trace.metadata.get("recipe"),
        findings=findings,
    )


def _order(trace: TraceFile, concurrency: int | None) -> tuple[Integers, str]:
    """The order in which the requests reach a cache, and the words for it."""
    if trace.is_result and not concurrency and (sent := trace.integers("sent_ns")).any():
        return np.argsort(sent, kind="stable")[(sent == 0).sum() :], "the order in which they were sent"
    if not concurrency and not np.ptp(trace.integers("arrival_ns")):
        concurrency = 1  # a trace with no schedule is for a run with so many users
    speed = f", with replies at {TOKENS_A_SECOND} tokens/s" if trace.integers("turn").any() else ""
    load = spell(setting("concurrency", concurrency), as_flag) if concurrency else "the trace's own schedule"
    try:
        return planned_order(trace, concurrency), load + speed
    except InputError:  # its turns do not fit together, which `run` will say
        return np.arange(trace.num_rows), "the order of the file"


def _named(counts: Counter[str | None]) -> dict[str, int]:
    return {name: count for name, count in counts.most_common() if name is not None}


def _lengths(values: Integers) -> Lengths | None:
    if not len(values):
        return None
    low, high = int(values.min()), int(values.max())
    median, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    # With a long tail, bins of one width would put nearly everything in the first.
    spaced = np.geomspace if high > 8 * median and low > 0 else np.linspace
    edges = np.unique(np.rint(spaced(low, high + 1, _LENGTH_BINS + 1)).astype(np.int64))
    bins = map(Bin, edges.tolist(), (edges[1:] - 1).tolist(), np.histogram(values, edges)[0].tolist())
    return Lengths(low, float(values.mean()), median, p90, p99, high, list(bins))


def _rates(arrivals: Integers, span_s: float) -> list[float]:
    """Requests a second in equal slices of the span, each with about ten requests or more."""
    slices = max(1, min(_TIME_BINS, len(arrivals) // 10))
    rates: list[float] = (np.histogram(arrivals - arrivals.min(), slices)[0] * slices / span_s).tolist()
    return rates


def find_request(trace: TraceFile, request_id: int) -> tuple[Request, dict[str, Any]]:
    """One row: all that it asks of the server, and its numbers."""
    ids = trace.integers("request_id")
    if request_id not in ids:
        have = f"Its ids run from {ids.min()} to {ids.max()}." if len(ids) else "It has no rows."
        raise InputError(f"{trace.path} has no request {request_id}. {have}")
    position = int(np.argmax(ids == request_id))
    request = next(itertools.islice(trace.requests(), position, None))
    return request, trace.read(_NUMBERS).slice(position, 1).to_pylist()[0]


def saved_replies(result: TraceFile, request_id: int) -> dict[int, str | None]:
    """A request's reply in each pass, if the run saved them."""
    if "output_text" not in result.columns:
        return {}
    batches = result.batches(["request_id", "output_text", *(["pass"] if result.is_looped else [])])
    own = (batch.filter(pc.equal(batch["request_id"], request_id)).to_pylist() for batch in batches)
    return {row.get("pass", 0): row["output_text"] for rows in own for row in rows}
