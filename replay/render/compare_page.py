"""The HTML page of a comparison of configurations."""

from collections.abc import Callable
from itertools import cycle

from replay.analyze.compare import Comparison, Point, Trend, price
from replay.analyze.metrics import Latency, LatencyMetric, Metric
from replay.render import page
from replay.render.compare import points_table, trend_table
from replay.render.labels import apart
from replay.render.levels import server_and_dates
from replay.render.plots import BLUE, GREY, PALETTE, RED, Json, Plot, axis_of, line_of, plain_label
from replay.render.table import number

Figure = Callable[[Point], float | None]


def compare_page(comparison: Comparison) -> str:
    servers = {
        name: ", ".join(filter(None, server_and_dates([run for point in points for run in point.runs])))
        for name, points in comparison.configurations.items()
    }
    trends = [
        page.section(f"{trend.name} over time", page.row(*_trend_plots(trend)), page.row(trend_table(trend)))
        for trend in comparison.trends
    ]
    parts = [
        page.opening("compare", comparison.conclusion, []),
        page.facts({"SLO": str(comparison.goal)} if comparison.goal else {}),
        page.notes(comparison.notes),
        *([] if comparison.leads_with_trend else _choice(comparison)),
        *trends,
        page.section("Warnings", page.warnings(comparison.warnings)),
        page.section("What was measured", page.facts(servers) if any(servers.values()) else ""),
    ]
    return page.document("replay compare", parts)


def _choice(comparison: Comparison) -> list[str]:
    ranking, unit, slow = comparison.ranking, comparison.unit, LatencyMetric("p99", comparison.first_latency)
    within = " within the SLO" if comparison.goal else ""
    legend = "Each line is a configuration, and each point a load, labelled with its users or its rate."
    legend += " A hollow point did not meet the SLO." if comparison.goal else ""
    if any(point.per_user for point in comparison.points):
        speed: tuple[str, Figure] = "tokens/s per user (from median TPOT)", lambda point: point.per_user
    else:
        speed = "median E2E, ms", lambda point: point.value(LatencyMetric("median", Latency.E2E))
    frontier = _curves(
        "Throughput per GPU against speed per user",
        comparison,
        speed,
        (f"{unit}/s per GPU", lambda point: point.per_gpu),
    )
    edge = sorted((speed[1](point), point.per_gpu) for point in comparison.points if point.on_frontier)
    if edge:
        line = line_of("frontier", [x for x, _ in edge], [y for _, y in edge], GREY, hoverinfo="skip", opacity=0.35)
        frontier.data.insert(0, line | {"line": {"color": GREY, "width": 12}, "mode": "lines+markers"})
    latency = _curves(
        f"{slow.latency.label} against throughput",
        comparison,
        (f"{unit}/s", lambda point: point.value(point.tokens)),
        (f"{slow.label}, ms", lambda point: point.value(slow)),
    )
    return [
        page.row(points_table(f"Each configuration at its best{within}", comparison, ranking), _bars(comparison)),
        page.section(
            "Speed and throughput",
            page.row(frontier, latency),
            note=f"{legend} On the grey frontier, no other point is both quicker for a user and does more with a GPU.",
        ),
        page.section("Every point", page.row(points_table("", comparison, comparison.points))),
    ]


def _colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.configurations, cycle(PALETTE)))


def _curves(title: str, comparison: Comparison, x: tuple[str, Figure], y: tuple[str, Figure]) -> Plot:
    points, colours = comparison.points, _colours(comparison)
    xs, ys = (list(map(figure, points)) for _, figure in (x, y))
    layout: Json = {"showlegend": True}
    for key, (name, _), values in ("xaxis", x, xs), ("yaxis", y, ys):
        layout[key] = axis_of(name, [[value or 0 for value in values]]) | {"rangemode": "tozero"}
    loads = [f"{load:g}" if (load := point.load.concurrency or point.load.rate) else "" for point in points]
    order = sorted(range(len(points)), key=lambda index: not points[index].on_frontier)
    labels, places = apart(loads, xs, ys, layout, (440, 300), order)
    data = []
    for name, colour in colours.items():
        own = [index for index, point in enumerate(points) if point.name == name]
        fills = [colour if points[index].meets_slo or not comparison.goal else "white" for index in own]
        details: Json = {
            "marker": {"color": fills, "size": 9, "line": {"color": colour, "width": 2}},
            "text": [labels[index] for index in own],
            "textposition": [places[index] for index in own],
            "textfont": {"color": colour, "size": 11},
            "hovertext": [points[index].load_label for index in own],
            "hovertemplate": "%{hovertext}: %{x:,.1f}, %{y:,.1f}",
            "mode": "lines+markers+text",
            "cliponaxis": False,
        }
        data.append(line_of(name, [xs[index] for index in own], [ys[index] for index in own], colour, **details))
    return Plot(title, data, layout, height=400)


def _bars(comparison: Comparison) -> Plot:
    ranking, colours = comparison.ranking, _colours(comparison)
    priced = any(point.cost for point in ranking)
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [plain_label(point.name) for point in ranking],
        "x": [point.cost or point.per_gpu for point in ranking],
        "text": [price(point.cost) if point.cost else number(point.per_gpu) for point in ranking],
        "marker": {"color": [colours[point.name] for point in ranking]},
        "textfont": {"color": "white"},
        "hoverinfo": "skip",
    }
    title = f"Cost per million {comparison.unit}" if priced else f"{comparison.unit.capitalize()}/s per GPU"
    layout = {"yaxis": {"autorange": "reversed", "type": "category"}, "xaxis": {"rangemode": "tozero"}}
    return Plot(title, [bars] if ranking else [], layout, height=50 + 34 * len(ranking))


def _trend_plots(trend: Trend) -> list[Plot]:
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
            "shapes": [upright | {"x0": times[step.at], "x1": times[step.at]} for step in steps],
            "annotations": [
                flag | {"x": times[step.at], "text": f"{step.change:+.0%}", "font": {"color": RED}} for step in steps
            ],
        }
        return Plot(metric.label, [line | {"x": times}], layout, height=240)

    times = [(run.findings.metadata.started_unix_ns or 0) // 10**6 for run in trend.runs]
    return [plot(metric, values) for metric, values in trend.series.items()]
