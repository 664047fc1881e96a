"""What the charts show, binned or sampled so that its size does not depend on the run's."""

from dataclasses import dataclass

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_arrays, read_batches
from replay.analyze.distribution import Histogram
from replay.analyze.metrics import Floats, Integers, Latency, Mask
from replay.analyze.report import MAIN_AGENT
from replay.analyze.requests import Records, Requests, load_requests
from replay.analyze.sessions import Phase, session_times
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile

CHARTED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.ITL, Latency.E2E)
_MOST_POINTS = 2000
_MOST_BARS = 100
_MOST_BINS = 150
_MOST_GAUGE_POINTS = 1000
_SHARES = np.concatenate([np.linspace(0, 0.99, 199), np.linspace(0.991, 1, 10)])

Line = tuple[Floats, Floats]


@dataclass(frozen=True)
class Sample:
    records: Records
    of: int  # how many there were to choose from


@dataclass(frozen=True)
class RunCharts:
    """Of a folder, the distributions pool all runs, and the rest is of the first."""

    runs: int
    distributions: dict[Latency, Line]  # latency in ms, and the share of values at or below it
    over_time: dict[str, Line]  # seconds, and a value; only the series that the run has
    timeline: Sample
    points: Sample
    first: Latency  # how soon a user hears anything: TTFT, or E2E where nothing is streamed
    tags: list[str]


@dataclass(frozen=True)
class Waterfall:
    """One conversation's requests, in the order in which they were sent."""

    calls: Sample
    agents: list[str]
    critical: Mask
    total_ms: float


def run_charts(files: list[TraceFile], requests: Requests | None = None) -> RunCharts:
    """`requests` are the first run's, if they have been loaded."""
    requests = requests or load_requests(files[0])
    records = requests.records
    ended = records["end_ns"] >= records["sent_ns"]
    edges_ns = _time_bins(records["sent_ns"][ended], records["end_ns"][ended])
    tallies = {name: Histogram() for name in CHARTED_LATENCIES}
    tokens = np.zeros(len(edges_ns) - 1)
    for file in files:
        for rows in read_batches(file, METRIC_COLUMNS):
            for name, tally in tallies.items():
                tally.add(rows.samples(name, rows.ok))
            if file is files[0]:
                bins = len(tokens), (edges_ns[0], edges_ns[-1])
                tokens += np.histogram(rows.output[0], *bins, weights=rows.output[1])[0]
    first = Latency.TTFT if (records["ttft"] >= 0).any() else Latency.E2E
    over_time = _over_time(records, edges_ns, tokens, first) if ended.any() else {}
    return RunCharts(
        runs=len(files),
        distributions={name: _curve(*tally.table()) for name, tally in tallies.items() if tally.table()[1].any()},
        over_time={name: line for name, line in (over_time | _gauges(files[0])).items() if (line[1] >= 0).any()},
        timeline=_around_slowest(records, ended, first),
        points=sample_of(records, records["ok"] & (records[first] >= 0)),
        first=first,
        tags=requests.tags,
    )


def slowest_conversation(file: TraceFile, requests: Requests) -> Waterfall | None:
    """The one that the server kept longest: a long pause says nothing of it."""
    sessions = session_times(file)
    if not len(sessions.total):
        return None
    slowest = (sessions.total - sessions.phases[Phase.THINKING]).argmax()
    rows = np.flatnonzero(sessions.of_row == slowest)
    shown = rows[np.argsort(requests.records["sent_ns"][rows], kind="stable")[:_MOST_BARS]]
    (agents,) = read_arrays(file, ["agent"], _agents_in)
    names = [agent or MAIN_AGENT for agent in agents[shown]]
    calls = Sample(requests.records[shown], len(rows))
    return Waterfall(calls, names, sessions.critical[shown], float(sessions.total[slowest]))


def _agents_in(rows: Batch) -> tuple[Records]:
    labels, codes = rows.labels("agent")
    return (np.array(labels, object)[codes],)


def sample_of(records: Records, eligible: Mask) -> Sample:
    """At random, since even steps would lock on to a trace that repeats itself."""
    rows = np.flatnonzero(eligible)
    chosen = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _MOST_POINTS), replace=False))
    return Sample(records[chosen], len(rows))


def _around_slowest(records: Records, eligible: Mask, by: Latency) -> Sample:
    """Requests that were sent one after another: bars spread over a long run would be too short to see."""
    rows = np.flatnonzero(eligible)
    rows = rows[np.argsort(records["sent_ns"][rows], kind="stable")]
    slowest = np.nan_to_num(records[by][rows]).argmax() if len(rows) else 0
    start = max(0, min(slowest - _MOST_BARS // 2, len(rows) - _MOST_BARS))
    return Sample(records[rows[start : start + _MOST_BARS]], len(rows))


def _curve(values: Floats, counts: Integers) -> Line:
    running = counts.cumsum()
    return values[np.searchsorted(running, _SHARES * running[-1])], _SHARES


def _time_bins(sent_ns: Floats, end_ns: Floats) -> Floats:
    start, end = (sent_ns.min(), end_ns.max()) if len(sent_ns) else (0, 0)
    return np.linspace(start, max(end, start + 1e6), np.clip(len(sent_ns) // 8, 20, _MOST_BINS) + 1)


def _over_time(records: Records, edges_ns: Floats, tokens: Floats, first: Latency) -> dict[str, Line]:
    width_ns, ended = edges_ns[1] - edges_ns[0], records["end_ns"] >= records["sent_ns"]
    open_ns = _time_since(records["sent_ns"][ended], edges_ns) - _time_since(records["end_ns"][ended], edges_ns)
    series = {"in_flight": np.maximum(np.diff(open_ns), 0) / width_ns}
    if tokens.any():
        series["output_throughput"] = tokens / width_ns * 1e9
    else:
        tokens_in = np.histogram(
            records["end_ns"][records["ok"]], edges_ns, weights=records["tokens_in"][records["ok"]]
        )
        series["input_throughput"] = tokens_in[0] / width_ns * 1e9
    if records["failed"].any():
        times_ns = records["end_ns"][records["failed"]].clip(edges_ns[0], edges_ns[-1])
        series["failures"] = np.histogram(times_ns, edges_ns)[0] / width_ns * 1e9
    for name in (first, Latency.TPOT):
        known = records["ok"] & ended & (records[name] >= 0)
        bins = np.searchsorted(edges_ns[1:-1], records["sent_ns"][known], "right")
        order = np.argsort(bins, kind="stable")
        parts = np.split(records[name][known][order], np.searchsorted(bins[order], np.arange(1, len(tokens))))
        quantiles = np.array([np.quantile(part, [0.5, 0.99]) if len(part) else [np.nan] * 2 for part in parts])
        series[f"median_{name}"], series[f"p99_{name}"] = quantiles.T
    return {name: ((edges_ns[1:] - width_ns / 2) / 1e9, values) for name, values in series.items()}


def _time_since(events_ns: Floats, times_ns: Floats) -> Floats:
    """At each time, the sum of the ages of the events before it."""
    events_ns = np.sort(events_ns) - times_ns[0]
    elapsed_ns = times_ns - times_ns[0]
    before = np.searchsorted(events_ns, elapsed_ns)
    return np.asarray(before * elapsed_ns - np.append(0, events_ns.cumsum())[before])


def _gauges(file: TraceFile) -> dict[str, Line]:
    gauges = RunMetadata.read(file.metadata).gauges
    step = len(gauges.time_ns) // _MOST_GAUGE_POINTS + 1
    times_s = np.array(gauges.time_ns[::step], float) / 1e9
    series = {"running": gauges.running, "waiting": gauges.waiting, "kv_cache": gauges.kv_cache}
    return {name: (times_s, np.array(values[::step], float)) for name, values in series.items()}
