"""The charts of a comparison of configurations."""

from collections.abc import Callable
from itertools import cycle

from replay.analyze.compare import Comparison, Point, Trend
from replay.analyze.metrics import Latency, LatencyMetric, Metric
from replay.render.blocks import Json, Plot, number, price
from replay.render.labels import apart
from replay.render.plots import BLUE, GREY, PALETTE, RED, axis_of, line_of, plain_label

Figure = Callable[[Point], float | None]


def curves(comparison: Comparison) -> list[Plot]:
    """The frontier, and latency against throughput."""
    if not any(point.is_steady for point in comparison.points):
        return []
    unit, slow = f"{comparison.tokens} tokens", LatencyMetric("p99", comparison.first_latency)
    if any(point.tokens_per_s_per_user for point in comparison.points):
        speed: tuple[str, Figure] = "tokens/s per user (from median TPOT)", lambda point: point.tokens_per_s_per_user
    else:
        speed = "median E2E, ms", lambda point: point.values[LatencyMetric("median", Latency.E2E)]
    frontier = _curves(
        "Throughput per GPU against speed per user",
        comparison,
        speed,
        (f"{unit}/s per GPU", lambda point: point.tokens_per_s_per_gpu),
    )
    edge = sorted((speed[1](point), point.tokens_per_s_per_gpu) for point in comparison.points if point.on_frontier)
    if edge:
        line = line_of("frontier", [x for x, _ in edge], [y for _, y in edge], GREY, hoverinfo="skip", opacity=0.35)
        frontier.data.insert(0, line | {"line": {"color": GREY, "width": 12}, "mode": "lines+markers"})
    latency = _curves(
        f"{slow.latency.label} against throughput",
        comparison,
        (f"{unit}/s", lambda point: point.values[point.tokens]),
        (f"{slow.label}, ms", lambda point: point.values[slow]),
    )
    if not any(point.p90_interactivity for point in comparison.points):
        return [frontier, latency]
    interactivity = _curves(
        "Throughput per GPU against p90 interactivity",
        comparison,
        ("tokens/s per user (from p90 TPOT)", lambda point: point.p90_interactivity),
        (f"{unit}/s per GPU", lambda point: point.tokens_per_s_per_gpu),
    )
    return [frontier, interactivity, latency]


def _colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip((each.name for each in comparison.configurations), cycle(PALETTE)))


def _curves(title: str, comparison: Comparison, x: tuple[str, Figure], y: tuple[str, Figure]) -> Plot:
    points, colours = comparison.points, _colours(comparison)
    xs, ys = (list(map(figure, points)) for _, figure in (x, y))
    layout: Json = {"showlegend": True}
    for key, (name, _), values in ("xaxis", x, xs), ("yaxis", y, ys):
        layout[key] = axis_of(name, [[value or 0 for value in values]]) | {"rangemode": "tozero"}
    loads = [f"{load:g}" if (load := point.concurrency or point.rate) else "" for point in points]
    order = sorted(range(len(points)), key=lambda index: not points[index].on_frontier)
    labels, places = apart(loads, xs, ys, layout, (260, 300), order)
    data = []
    for name, colour in colours.items():
        own = [index for index, point in enumerate(points) if point.name == name]
        fills = [colour if points[index].meets_slo or not comparison.goal else "white" for index in own]
        details: Json = {
            "marker": {"color": fills, "size": 9, "line": {"color": colour, "width": 2}},
            "text": [labels[index] for index in own],
            "textposition": [places[index] for index in own],
            "textfont": {"color": colour, "size": 11},
            "hovertext": [points[index].load for index in own],
            "hovertemplate": "%{hovertext}: %{x:,.1f}, %{y:,.1f}",
            "mode": "lines+markers+text",
            "cliponaxis": False,
        }
        data.append(line_of(name, [xs[index] for index in own], [ys[index] for index in own], colour, **details))
    return Plot(title, data, layout, height=400)


def bars(comparison: Comparison) -> Plot:
    ranking, colours = comparison.ranking, _colours(comparison)
    priced = any(point.cost_per_million_tokens for point in ranking)

    def figure(point: Point) -> str:
        cost = point.cost_per_million_tokens
        return price(cost) if cost else number(point.tokens_per_s_per_gpu)

    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [plain_label(point.name) for point in ranking],
        "x": [point.cost_per_million_tokens or point.tokens_per_s_per_gpu for point in ranking],
        "text": [figure(point) for point in ranking],
        "marker": {"color": [colours[point.name] for point in ranking]},
        "textfont": {"color": "white"},
        "hoverinfo": "skip",
    }
    unit = f"{comparison.tokens} tokens"
    per_gpu = " per GPU" if comparison.gpus_known else ""
    title = f"Cost per million {unit}" if priced else f"{unit.capitalize()}/s{per_gpu}"
    layout = {"yaxis": {"autorange": "reversed", "type": "category"}, "xaxis": {"rangemode": "tozero"}}
    return Plot(title, [bars] if ranking else [], layout, height=50 + 34 * len(ranking))


def trend_plots(trend: Trend) -> list[Plot]:
    def plot(metric: Metric, values: list[float]) -> Plot:
        steps = [step for step in trend.steps if step.metric == metric]
        line = line_of("", [], values, BLUE, mode="lines+markers", hovertemplate="%{x}: %{y:,.1f}<extra></extra>")
        upright = {
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "type": "line",
            "line": {"color": RED, "width": 1, "dash": "dash"},
        }
        flag = {"y": 0, "yref": "paper", "yanchor": "bottom", "xanchor": "right", "showarrow": False}
        layout = {
            "xaxis": {"type": "date"},
            "yaxis": axis_of("ms" if isinstance(metric, LatencyMetric) else "tokens/s") | {"rangemode": "tozero"},
            "shapes": [upright | {"x0": times[step.path], "x1": times[step.path]} for step in steps],
            "annotations": [
                flag | {"x": times[step.path], "text": f"{step.change:+.0%}", "font": {"color": RED}} for step in steps
            ],
        }
        return Plot(metric.label, [line | {"x": [*times.values()]}], layout, height=240)

    times = {run.path: run.started_ms for run in trend.runs}
    return [plot(metric, [run.values[metric] for run in trend.runs]) for metric in trend.runs[0].values]
