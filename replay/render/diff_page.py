"""The HTML page of a diff."""

from collections.abc import Mapping
from pathlib import Path

from replay.analyze.charts import RunCharts, Sample
from replay.analyze.diff import Change, Diff, Verdict
from replay.analyze.metrics import Latency, Metric
from replay.render import page, plots
from replay.render.diff import detail_tables, facts, gate_sentence, metrics_table, shown_changes
from replay.render.plots import BLUE, GREEN, GREY, RED, Plot, axis_of, line_of, points_of, sample_caption
from replay.render.report_page import DISTRIBUTIONS, FIRST_RUN
from replay.render.table import WEAK, change

_VERDICT_COLOURS = {Verdict.WORSE: RED, Verdict.BETTER: GREEN, Verdict.UNCLEAR: GREY}


def diff_page(diff: Diff, a: RunCharts, b: RunCharts, paired: dict[Latency, Sample]) -> str:
    sides, which = {"A": a, "B": b}, FIRST_RUN if max(a.runs, b.runs) > 1 else ""
    gate = {"Gate": gate_sentence(diff.gate)} if diff.gate else {}
    changes = _changes(shown_changes(diff), diff.method.least_change)
    scatters = [_paired(latency, sample) for latency, sample in paired.items() if sample.of]
    parts = [
        page.opening("diff", diff.conclusion, diff.warnings),
        page.facts(gate | facts(diff)),
        page.row(metrics_table(diff), changes),
        page.notes(diff.notes),
        page.section("Latency", page.row(*plots.distributions(sides)), note=DISTRIBUTIONS),
        page.section(
            "Request by request",
            page.row(*scatters),
            page.row(*detail_tables(diff)),
            note="Each point is one request on both sides. Above the line, B was slower." if scatters else "",
        ),
        page.section(
            "Over time and by prompt",
            page.row(plots.over_time(sides)),
            page.row(plots.ttft_by_prompt(sides)),
            note=f"A is blue and B is orange. {which}",
        ),
    ]
    return page.document(f"replay diff: {Path(diff.a.path).name} and {Path(diff.b.path).name}", parts)


def _paired(latency: Latency, sample: Sample) -> Plot:
    a, b = sample.records["a"], sample.records["b"]
    ends = [min(a.min(), b.min()), max(a.max(), b.max())]
    hover = "request %{customdata}: %{x:,.2f} to %{y:,.2f} ms"
    data = [
        line_of("", ends, ends, GREY, "dash", hoverinfo="skip"),
        points_of("", a, b, BLUE, sample.records["request_id"], hover),
    ]
    layout = {"xaxis": axis_of("A, ms", [a, b]), "yaxis": axis_of("B, ms", [a, b]), "showlegend": False}
    return Plot(latency.label, data, layout, sample_caption(sample), 300)


def _changes(metrics: Mapping[Metric, Change], least: float) -> Plot:
    """Each metric's change and its interval, beside the band of changes too small for a verdict."""
    known = {key: metric for key, metric in metrics.items() if metric.change is not None}
    data = []
    for key, metric in known.items():
        middle, colour = metric.change or 0, _VERDICT_COLOURS[metric.verdict]
        low, high = (middle if end is None else end for end in (metric.low, metric.high))
        bars = {"array": [high - middle], "arrayminus": [middle - low], "color": colour, "width": 0, "thickness": 2}
        data.append(
            {"x": [middle], "y": [key.label + WEAK * metric.weak], "mode": "markers", "error_x": bars}
            | {"marker": {"color": colour, "size": 9}, "hoverinfo": "text", "text": change(middle)}
        )
    band = {"x0": -least, "x1": least, "y0": 0, "y1": 1, "yref": "paper", "layer": "below", "line": {"width": 0}}
    layout = {
        "xaxis": {"tickformat": "+,~%", "zeroline": True, "zerolinecolor": GREY},
        "yaxis": {"autorange": "reversed", "dtick": 1},
        "shapes": [{"type": "rect", "fillcolor": GREY, "opacity": 0.15, **band}],
        "showlegend": False,
    }
    caption = f"A change in the grey band, ±{least:.0%}, is too small for a verdict."
    return Plot("Change from A to B, with 95% intervals", data, layout, caption, 40 + 25 * len(known))
