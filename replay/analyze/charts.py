"""What the charts show, binned or sampled so that its size does not depend on the run's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.analyze.distribution import Histogram
from replay.analyze.figures import FigureCalculator
from replay.analyze.groups import MAIN_AGENT, NO_TAG
from replay.analyze.metrics import MS, Floats, Integers, Latency, Mask, Rate, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.analyze.sessions import Activity, SessionTimes

CHARTED_LATENCIES = (Latency.TTFT, Latency.TPOT, Latency.ITL, Latency.E2E)
# About as much as a chart has room to show. More would only make the page larger and slower.
_MOST_POINTS = 2000
_MOST_BARS = 100
_MOST_BINS = 150
_MOST_GAUGE_POINTS = 1000
_REQUESTS_A_BIN, _FEWEST_BINS = 8, 20  # emptier bins make a jagged line, and fewer bins hide its shape
_CHARTED_GAUGES = ("running", "waiting", "kv_cache", "preemptions", "acceptance_length", "power_w")
# At which a distribution is drawn: finer in the tail.
_SHARES = np.concatenate([np.linspace(0, 0.99, 199), np.linspace(0.991, 1, 10)])

Series = tuple[Floats, Floats]


@dataclass(frozen=True)
class Sample:
    requests: Requests
    of: int  # how many there were to choose from


@dataclass(frozen=True)
class Waterfall:
    """One conversation's requests, in the order in which they were sent."""

    calls: Sample
    agents: list[str]
    critical: Mask
    total_ms: float


@dataclass(frozen=True)
class RunCharts:
    """Of a folder, the distributions pool all runs, and the rest is of the first."""

    runs: int
    distributions: dict[Latency, Series]  # latency in ms, and the share of values at or below it
    over_time: dict[str, Series]  # seconds, and a value; only the series that the run has
    timeline: Sample
    points: Sample
    conversation: Waterfall | None
    first: Latency  # how soon a user hears anything: TTFT, or E2E where nothing is streamed
    tags: dict[int, str]


def run_charts(runs: Sequence[Run], calculators: Sequence[FigureCalculator]) -> RunCharts:
    """What a calculator withholds is not drawn either."""
    run, requests = runs[0], runs[0].requests
    untrue = {quantity for calculator in calculators for quantity in calculator.untrue}
    first = Latency.TTFT if (requests.ttft >= 0).any() and Latency.TTFT not in untrue else Latency.E2E
    curves = {latency: _distribution(runs, latency) for latency in CHARTED_LATENCIES if latency not in untrue}
    ended = requests.connected & (requests.end >= requests.sent)
    latencies = [latency for latency in (first, Latency.TPOT) if latency not in untrue]
    over_time = _over_time(run, ended, latencies) if ended.any() else {}
    if Rate.OUTPUT in untrue:
        over_time.pop("output_throughput", None)
    plotted = requests.ok & (requests.latency(first) >= 0)
    return RunCharts(
        runs=len(runs),
        distributions={latency: curve for latency, curve in curves.items() if curve},
        over_time={name: line for name, line in (over_time | _gauges(run)).items() if (line[1] >= 0).any()},
        timeline=_around_slowest(requests, ended, first),
        points=Sample(requests[some_of(plotted)], total(plotted)),
        conversation=_slowest_conversation(run),
        first=first,
        tags={int(tag): run.names["tag"][tag] or NO_TAG for tag in np.flatnonzero(np.bincount(requests.tag))},
    )


def some_of(eligible: Mask) -> Integers:
    """The rows to draw: chosen at random, since even steps would lock on to a trace that repeats itself."""
    rows = np.flatnonzero(eligible)
    return np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _MOST_POINTS), replace=False))


def _distribution(runs: Sequence[Run], latency: Latency) -> Series | None:
    histogram = Histogram()
    for run in runs:
        if latency is Latency.ITL:
            for gaps, _ in run.gaps(np.zeros(len(run.requests), np.int8)):
                histogram.add(gaps)
        else:
            histogram.add(known(run.requests.latency(latency)[run.requests.ok]))
    values, counts = histogram.table()
    if not counts.any():
        return None
    running = counts.cumsum()
    return values[np.searchsorted(running, _SHARES * running[-1])], _SHARES


def _slowest_conversation(run: Run) -> Waterfall | None:
    """The one that the server kept longest: a long pause says nothing of it."""
    sessions, own = run.sessions, run.conversations.of_request
    if not isinstance(sessions, SessionTimes) or not len(sessions.total) or own is None:
        return None
    slowest = (sessions.total - sessions.activities[Activity.THINKING]).argmax()
    rows = np.flatnonzero(own == own[sessions.final[slowest]])
    shown = rows[np.argsort(run.requests.sent[rows], kind="stable")[:_MOST_BARS]]
    agents = [run.names["agent"][agent] or MAIN_AGENT for agent in run.requests.agent[shown]]
    calls = Sample(run.requests[shown], len(rows))
    return Waterfall(calls, agents, sessions.critical[shown], float(sessions.total[slowest]))


def _around_slowest(requests: Requests, eligible: Mask, by: Latency) -> Sample:
    """Requests that were sent one after another: bars spread over a long run would be too short to see."""
    rows = np.flatnonzero(eligible)
    rows = rows[np.argsort(requests.sent[rows], kind="stable")]
    slowest = int(np.nan_to_num(requests.latency(by)[rows]).argmax()) if len(rows) else 0
    start = max(0, min(slowest - _MOST_BARS // 2, len(rows) - _MOST_BARS))
    return Sample(requests[rows[start : start + _MOST_BARS]], len(rows))


def _over_time(run: Run, ended: Mask, latencies: list[Latency]) -> dict[str, Series]:
    requests = run.requests
    sent, end = requests.sent[ended], requests.end[ended]
    bins = np.clip(len(sent) // _REQUESTS_A_BIN, _FEWEST_BINS, _MOST_BINS)
    edges = np.linspace(sent.min(), max(end.max(), sent.min() + 1), bins + 1)
    width = edges[1] - edges[0]
    series = {"in_flight": in_flight_between(edges, sent, end) / width}
    tokens = output_between(run, edges)
    if tokens.any():
        series["output_throughput"] = tokens / width * 1e3
    else:
        ok = requests[requests.ok]
        series["input_throughput"] = np.histogram(ok.end, edges, weights=ok.tokens_in)[0] / width * 1e3
    if requests.failed.any():
        series["failures"] = (
            np.histogram(requests.end[requests.failed].clip(edges[0], edges[-1]), edges)[0] / width * 1e3
        )
    for latency in latencies:
        values = requests.latency(latency)
        rows = np.flatnonzero(requests.ok & ended & (values >= 0))
        rows = rows[np.argsort(requests.sent[rows], kind="stable")]
        parts = np.split(values[rows], np.searchsorted(requests.sent[rows], edges[1:-1]))
        quantiles = np.array([np.quantile(part, [0.5, 0.99]) if len(part) else [np.nan] * 2 for part in parts])
        series[f"median_{latency}"], series[f"p99_{latency}"] = quantiles.T
    return {name: ((edges[1:] - width / 2) / 1e3, values) for name, values in series.items()}


def output_between(run: Run, edges: Floats) -> Floats:
    """The tokens of successful replies: an equal part with each event, or all at the end of one that had none."""
    requests = run.requests
    whole = requests[requests.ok & requests.unstreamed]
    tokens = sums_between(edges, whole.last, whole.tokens_out)
    for rows, batch in run.events:
        an_event = requests.ok[rows] * requests.tokens_out[rows] / np.maximum(batch.counts, 1)
        tokens += sums_between(edges, batch.times_ns / MS, np.repeat(an_event, batch.counts))
    return tokens


def sums_between(edges: Floats, times: Floats, weights: Floats) -> Floats:
    """As a histogram, which NumPy makes far more slowly if its bins may be unequal."""
    inside = (times >= edges[0]) & (times <= edges[-1])
    bins = np.searchsorted(edges[1:-1], times[inside], "right")
    return np.bincount(bins, weights[inside], len(edges) - 1).astype(float)


def in_flight_between(edges: Floats, sent: Floats, end: Floats) -> Floats:
    """The time that requests spent in flight between each two edges, added up."""
    so_far = _time_since(sent, edges) - _time_since(end, edges)
    return np.maximum(np.diff(so_far), 0)


def _time_since(events: Floats, times: Floats) -> Floats:
    """At each time, the sum of the ages of the events before it."""
    events, since_start = np.sort(events) - times[0], times - times[0]
    before = np.searchsorted(events, since_start)
    return np.asarray(before * since_start - np.append(0, events.cumsum())[before])


def _gauges(run: Run) -> dict[str, Series]:
    gauges = run.metadata.gauges
    step = len(gauges.time_ns) // _MOST_GAUGE_POINTS + 1
    times_s = np.array(gauges.time_ns[::step], float) / 1e9
    lines = {name: (times_s, np.array(getattr(gauges, name)[::step], float)) for name in _CHARTED_GAUGES}
    if not (lines["preemptions"][1] > 0).any():
        del lines["preemptions"]
    return lines
