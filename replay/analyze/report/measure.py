"""Reads the rows of one or more runs once, for the figures of the whole and of each part."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.checks import Check
from replay.analyze.distribution import QUANTILES, Quantiles, Statistics, statistics_by_rereading
from replay.analyze.metrics import Floats, Latency, Mask
from replay.analyze.report.figures import Collector, Figures, rates_of
from replay.analyze.report.groups import Grouping, Layout
from replay.analyze.slo import Slo
from replay.trace.read import TraceFile

_GAP_COLUMNS = ("status", "chunk_ns")
_OF_A_GROUP = (Latency.TTFT, Latency.TPOT, Latency.E2E)
_OF_A_RUN = (*_OF_A_GROUP, Latency.TTFA, Latency.WAIT, Latency.LAG)

Groups = dict[Grouping, dict[str, Figures]]


@dataclass(frozen=True)
class Steady:
    """Counts and latencies are of the requests sent in the window, and rates of what arrived in it."""

    start_s: float
    end_s: float
    figures: Figures


def measure(
    files: list[TraceFile], layouts: list[Layout], slo: Slo | None, quantiles: Quantiles, checks: Sequence[Check] = ()
) -> tuple[Figures, Steady | None, Groups]:
    whole, in_window = Collector(_OF_A_RUN, slo, quantiles), Collector(_OF_A_GROUP, slo, quantiles)
    parts: dict[tuple[Grouping, str], Collector] = defaultdict(lambda: Collector(_OF_A_GROUP, slo, quantiles))
    delivered = np.zeros(5)
    columns = [*METRIC_COLUMNS, "turn", *(column for check in checks for column in check.columns)]
    for file, layout in zip(files, layouts, strict=True):
        for rows in read_batches(file, [*columns, *layout.names]):
            whole.add(rows, np.ones(len(rows), bool))
            in_window.add(rows, layout.in_window(rows["sent_ns"]))
            delivered += _delivered_in_window(rows, layout, slo)
            for kind, name, chosen in layout.groups(rows):
                parts[kind, name].add(rows, chosen)
            for check in checks:
                check.add(rows)

    duration_s = sum(layout.duration_s for layout in layouts)
    figures = whole.figures(duration_s)
    figures.latencies[Latency.ITL] = statistics_by_rereading(lambda: _gaps(files), quantiles)
    groups: Groups = {kind: {} for kind in Grouping}
    for kind, name in sorted(parts, key=lambda key: key[1].rstrip("+").zfill(9) if key[0] == Grouping.TURN else key[1]):
        groups[kind][name] = parts[kind, name].figures(duration_s)
    return figures, _steady(in_window, layouts, delivered, slo), groups


def latencies_of(file: TraceFile, chosen: Mask) -> dict[Latency, Statistics]:
    """Over those of a file's rows that are chosen and succeeded."""

    def batches(columns: Sequence[str]) -> Iterator[tuple[Batch, Mask]]:
        end = 0
        for rows in read_batches(file, columns):
            yield rows, rows.ok & chosen[end : (end := end + len(rows))]

    collector = Collector(_OF_A_RUN, None, QUANTILES)
    for rows, wanted in batches(METRIC_COLUMNS):
        collector.add(rows, wanted)
    gaps = statistics_by_rereading(lambda: (rows.samples(Latency.ITL, ok) for rows, ok in batches(_GAP_COLUMNS)))
    return collector.figures(0).latencies | {Latency.ITL: gaps}


def _gaps(files: list[TraceFile]) -> Iterator[Floats]:
    return (rows.samples(Latency.ITL, rows.ok) for file in files for rows in read_batches(file, _GAP_COLUMNS))


def _delivered_in_window(rows: Batch, layout: Layout, slo: Slo | None) -> Floats:
    """The requests, good requests, tokens in and tokens out that arrived in the window, whenever they were sent, and
    the time for which requests were open in it."""
    ended = rows.ok & layout.in_window(rows["end_ns"])
    prompt_read = rows.ok & layout.in_window(np.fmin(rows["first_token_ns"], rows["last_token_ns"]))
    output_ns, tokens = rows.output
    sent, end = (rows[name].clip(*layout.window_ns or (0, 0)) for name in ("sent_ns", "end_ns"))
    good = rows.meets(slo)[ended].sum() if slo else 0
    tokens_in, tokens_out = rows.tokens_in[prompt_read].sum(), tokens[layout.in_window(output_ns)].sum()
    return np.round([ended.sum(), good, tokens_in, tokens_out, np.nansum(end - sent)])


def _steady(sent_in_window: Collector, layouts: list[Layout], delivered: Floats, slo: Slo | None) -> Steady | None:
    if not (windows := [layout.window_ns for layout in layouts if layout.window_ns]):
        return None
    duration_s = sum(end - start for start, end in windows) / 1e9
    requests, good, tokens_in, tokens_out, open_ns = delivered.tolist()
    rates = rates_of(requests, good if slo else None, tokens_in, tokens_out, duration_s)
    figures = replace(sent_in_window.figures(duration_s), rates=rates, mean_in_flight=open_ns / 1e9 / duration_s)
    starts, ends = zip(*windows, strict=True)
    return Steady(min(starts) / 1e9, max(ends) / 1e9, figures)
