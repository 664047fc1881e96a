"""The charts of a diff."""

import math
from collections.abc import Mapping

from replay.analyze.diff import Change, PairSample, Verdict
from replay.analyze.metrics import Latency, Metric
from replay.render.blocks import WEAK, Json, Plot, change
from replay.render.plots import BLUE, GREEN, GREY, RED, axis_of, line_of, points_of, sample_caption

_VERDICT_COLOURS = {Verdict.WORSE: RED, Verdict.BETTER: GREEN, Verdict.UNCLEAR: GREY}
_LARGE = 3  # beside a change of over +300%, the others can be seen only on a scale of ratios
_LEAST_RATIO = 1 / 64  # where a fall to zero is drawn on that scale


def paired(latency: Latency, sample: PairSample) -> Plot:
    a, b = sample.a, sample.b
    ends = [min(a.min(), b.min()), max(a.max(), b.max())]
    hover = "request %{customdata}: %{x:,.2f} to %{y:,.2f} ms"
    data = [
        line_of("", ends, ends, GREY, "dash", hoverinfo="skip"),
        points_of("", a, b, BLUE, sample.request_ids, hover),
    ]
    layout = {"xaxis": axis_of("A, ms", [a, b]), "yaxis": axis_of("B, ms", [a, b]), "showlegend": False}
    return Plot(latency.label, data, layout, sample_caption(len(a), sample.of), 300)


def changes(metrics: Mapping[Metric, Change], too_small: tuple[float, float]) -> Plot:
    """Each metric's change and its interval, beside the band of changes too small for a verdict."""
    known = {key: metric for key, metric in metrics.items() if metric.change is not None and not metric.is_spoiled}
    largest = max((metric.high or metric.change or 0 for metric in known.values()), default=0)
    place = _doublings if largest > _LARGE else float
    data = []
    for key, metric in known.items():
        middle, colour = place(metric.change or 0), _VERDICT_COLOURS[metric.verdict]
        low, high = (middle if end is None else place(end) for end in (metric.low, metric.high))
        bars = {"array": [high - middle], "arrayminus": [middle - low], "color": colour, "width": 0, "thickness": 2}
        data.append(
            {"x": [middle], "y": [key.label + (WEAK if metric.weak else "")], "mode": "markers", "error_x": bars}
            | {"marker": {"color": colour, "size": 9}, "hoverinfo": "text", "text": change(metric.change)}
        )
    least, most = too_small
    band: Json = {"x0": place(least), "x1": place(most), "y0": 0, "y1": 1, "yref": "paper"}
    band |= {"layer": "below", "line": {"width": 0}}
    ticks = _ticks_of_ratios(largest) if largest > _LARGE else {"tickformat": "+,~%"}
    layout = {
        "xaxis": {**ticks, "zeroline": True, "zerolinecolor": GREY},
        "yaxis": {"autorange": "reversed", "dtick": 1},
        "shapes": [{"type": "rect", "fillcolor": GREY, "opacity": 0.15, **band}],
        "showlegend": False,
    }
    caption = f"A change in the grey band, {least:+.0%} to {most:+.0%}, is too small for a verdict."
    return Plot("Change from A to B, with 95% intervals", data, layout, caption, 40 + 25 * len(known))


def _doublings(fraction: float) -> float:
    return math.log2(max(1 + fraction, _LEAST_RATIO))


def _ticks_of_ratios(largest: float) -> Json:
    """About five above zero."""
    step = math.ceil(_doublings(largest) / 5)
    places = range(-6 * step, 6 * step, step)
    return {
        "tickvals": list(places),
        "ticktext": [f"{2**each:,g}\N{MULTIPLICATION SIGN}" if each >= 0 else f"1/{2**-each:,}" for each in places],
    }
