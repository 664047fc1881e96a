"""The charts of a sweep."""

from collections.abc import Iterable

import numpy as np

from replay.analyze.capacity import Axis, Sweep
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.slo import Slo
from replay.render.blocks import Json, Plot
from replay.render.labels import apart
from replay.render.plots import BLUE, GREEN, ORANGE, RED, axis_of, line_of, plain_label


def latency_curves(sweep: Sweep) -> list[Plot]:
    """Latency against throughput, a point for each level."""
    plots, slo, x = [], sweep.goal.slo if sweep.goal else Slo(), _values(sweep, sweep.tokens)
    loads = [f"{load:.3g}" if load < 100 else f"{load:.0f}" for load in sweep.steps]
    first = sorted(range(len(loads)), key=lambda index: list(sweep.steps)[index] != sweep.best)  # to get its label
    hover: Json = {"hovertext": loads, "hovertemplate": f"{sweep.axis} %{{hovertext}}: %{{y:,.1f}} ms"}
    x_range = [0, 1.15 * max(each or 0 for each in x)]  # with room for a label
    x_axis = axis_of(f"{sweep.tokens.label.split()[0]} tokens/s") | {"range": x_range, "rangemode": "tozero"}
    for latency in Latency.TTFT, Latency.TPOT, Latency.E2E:
        limits = [limit for limit in slo.limits if limit.latency is latency]
        median, p99 = (_values(sweep, LatencyMetric(name, latency)) for name in ("median", "p99"))
        if not (any(median) and any(x)):
            continue
        drawn = np.array([*median, *p99, *(limit.ms for limit in limits)], float)
        y_axis = axis_of("ms", [drawn]) | {"rangemode": "tozero"}
        layout = {"xaxis": x_axis, "yaxis": y_axis}
        texts, places = apart(loads, x * 2, p99 + median, layout, (230, 190), first)
        labels: Json = {"text": texts, "textposition": places, "cliponaxis": False}
        data = [
            line_of("median", x, median, BLUE, mode="lines+markers", **hover),
            line_of("p99", x, p99, ORANGE, mode="lines+markers+text", **hover, **labels),
            *(_limit("SLO" if slo.is_plain else plain_label(str(limit)), x, limit.ms) for limit in limits),
        ]
        plots.append(Plot(latency.label, data, layout, height=320))
    return plots


def load_curves(sweep: Sweep) -> list[Plot]:
    x = list(sweep.steps)
    x_axis = axis_of("requests/s offered" if sweep.axis is Axis.RATE else sweep.axis)
    done = [line_of("completed", x, _values(sweep, Rate.REQUESTS), BLUE, mode="lines+markers")]
    if not sweep.goal:
        return [Plot("Throughput", done, {"xaxis": x_axis, "yaxis": axis_of("requests/s")})]
    done.append(line_of("within the SLO", x, _values(sweep, Rate.GOODPUT), GREEN, mode="lines+markers"))
    shares = [step.standings[0].attainment if step.standings else 0 for step in sweep.steps.values()]
    met = [line_of("met the SLO", x, shares, BLUE, mode="lines+markers"), _limit("target", x, sweep.attainment)]
    plots = [Plot("Throughput and goodput", done, {"xaxis": x_axis, "yaxis": axis_of("requests/s")})]
    if not any(limit.percentile for limit in sweep.goal.slo.limits):  # which each have a target of their own
        y_axis = {"tickformat": ".0%", "range": [-0.03, 1.05]}
        plots.append(Plot("SLO attainment", met, {"xaxis": x_axis, "yaxis": y_axis}))
    return plots


def _values(sweep: Sweep, metric: Metric) -> list[float | None]:
    return [step.report.steady_value(metric) for step in sweep.steps.values()]


def _limit(name: str, x: Iterable[float | None], y: float) -> Json:
    return line_of(name, [0, max(each or 0 for each in x)], [y, y], RED, "dash")
