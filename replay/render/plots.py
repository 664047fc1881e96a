"""Charts, as the plain JSON that plotly.js draws."""

import html
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay.analyze.charts import CHARTED_LATENCIES, RunCharts, Sample, Waterfall
from replay.analyze.metrics import Floats
from replay.analyze.report import Steady
from replay.analyze.requests import Requests
from replay.printable import printable
from replay.render.blocks import Json, Plot

BLUE, ORANGE, GREY, RED, GREEN = "#2f6fde", "#e8850c", "#8a94a3", "#d23b3b", "#1a8f52"
PALETTE = (BLUE, ORANGE, GREEN, "#8e55d1", "#12a3b4", "#c94f9c", "#8a6d3b")
DISTRIBUTIONS = "The share of values at or below each latency: further left is quicker."
FIRST_RUN = "Of the first run only."
_SQUEEZED_SHARE, _SQUEEZE = 0.4, 12  # so many values in a twelfth of an axis cannot be told apart
_PANELS = {  # an axis title, then its series and their names: the first is solid, the second dotted
    "in flight": {"in_flight": "in flight"},
    "tokens/s": {"output_throughput": "output tokens/s"},
    "input tokens/s": {"input_throughput": "input tokens/s"},
    "E2E, ms": {"median_e2el": "median", "p99_e2el": "p99"},
    "TTFT, ms": {"median_ttft": "median", "p99_ttft": "p99"},
    "TPOT, ms": {"median_tpot": "median", "p99_tpot": "p99"},
    "failures/s": {"failures": "failures/s"},
    "on the server": {"running": "running", "waiting": "waiting"},
    "KV cache": {"kv_cache": "KV cache used"},
    "preemptions": {"preemptions": "preemptions so far"},
    "tokens a step": {"acceptance_length": "accepted tokens a step"},
    "watts": {"power_w": "watts"},
}


def distributions(sides: Mapping[str, RunCharts]) -> list[Plot]:
    plots = []
    for latency in CHARTED_LATENCIES:
        curves = {name: side.distributions[latency] for name, side in sides.items() if latency in side.distributions}
        if curves:
            hover = "%{y:.1%} within %{x:,.2f} ms"
            data = [line_of(name, *curve, _colour(name), hovertemplate=hover) for name, curve in curves.items()]
            x = axis_of("ms", [values for values, _ in curves.values()])
            plots.append(Plot(latency.label, data, {"xaxis": x, "yaxis": {"tickformat": ".0%"}}, height=240))
    return plots


def over_time(sides: Mapping[str, RunCharts], steady: Steady | None = None) -> Plot:
    """Panels on one time axis."""
    have = {series for side in sides.values() for series in side.over_time}
    panels = {title: names for title, names in _PANELS.items() if have & names.keys()}
    data: list[Json] = []
    layout: Json = {"hovermode": "x unified", "hoversubplots": "axis", "showlegend": False}
    for row, (title, names) in enumerate(panels.items(), 1):
        top = 1 - (row - 1) / len(panels)
        axis = {"domain": [top - 0.82 / len(panels), top], "rangemode": "tozero", "nticks": 4, "fixedrange": True}
        axis |= {"zeroline": True, "zerolinecolor": "#cdd4de"}
        layout[f"yaxis{row}" if row > 1 else "yaxis"] = axis | {
            "title": {"text": title},
            "tickformat": "~%" if "kv_cache" in names else ",",
        }
        data += [
            line_of(f"{name} {label}".strip(), *side.over_time[series], _colour(name), dash, yaxis=f"y{row}")
            for name, side in sides.items()
            for (series, label), dash in zip(names.items(), ("solid", "dot"), strict=False)
            if series in side.over_time
        ]
    layout["xaxis"] = {"title": {"text": "seconds from the start"}, "anchor": f"y{len(panels)}", "hoverformat": ".2f"}
    caption = "Latencies, placed by when a request was sent, are the median and (dotted) the p99."
    if "waiting" in have:
        caption += " On the server are requests running and (dotted) waiting."
    if steady:
        edge = {"type": "line", "y0": 0, "y1": 1, "yref": "paper", "line": {"color": GREY, "width": 1, "dash": "dash"}}
        layout["shapes"] = [edge | {"x0": at_s, "x1": at_s} for at_s in (steady.start_s, steady.end_s)]
        caption += " The steady window lies between the dashed lines."
    return Plot("Load and latency", data, layout, caption, 60 + 115 * len(panels))


def timeline(sample: Sample) -> Plot:
    y = {"autorange": "reversed", "showticklabels": False, "showgrid": False, "title": {"text": "in order of sending"}}
    layout = {"barmode": "overlay", "showlegend": True, "xaxis": axis_of("seconds from the start"), "yaxis": y}
    shown = len(sample.requests)
    caption = f"A sample: the {shown:,} of {sample.of:,} requests that were sent around the slowest to answer."
    return Plot("Request timeline", _bars(sample.requests), layout, caption if shown < sample.of else "", 400)


def waterfall(conversation: Waterfall) -> Plot:
    requests, agents = conversation.calls.requests, conversation.agents
    names = [f"turn {turn}" for turn in requests.turn]
    if len(set(agents)) > 1:
        names = [plain_label(f"{agent[:30]}, {name}") for agent, name in zip(agents, names, strict=True)]
    y = {"autorange": "reversed", "showgrid": False, "tickvals": [*range(len(names))], "ticktext": names}
    layout = {"barmode": "overlay", "showlegend": True, "xaxis": axis_of("seconds from its start"), "yaxis": y}
    caption = "The gaps are thinking and tools."
    if not conversation.critical.all():
        caption += " Pale calls ran beside the critical path, so it did not wait for them."
    if len(requests) < conversation.calls.of:
        caption += f" These are the first {len(requests):,} of its {conversation.calls.of:,} calls."
    title = f"The slowest on the server: conversation {requests.session_id[0]}, {conversation.total_ms / 1e3:,.2f} s"
    bars = _bars(requests, requests.due[0], np.where(conversation.critical, 1, 0.35))
    return Plot(title, bars, layout, caption, 110 + 15 * len(requests))


def _bars(requests: Requests, origin_ms: float = 0, opacity: Floats | None = None) -> list[Json]:
    """A line for each request, with a bar for each of its stages."""
    stages = requests.due, requests.sent, requests.first, requests.end
    due, sent, first, end = ((times - origin_ms) / 1e3 for times in stages)
    ok, opacity = requests.ok, np.ones(len(requests)) if opacity is None else opacity
    phases = {
        "wait": (due, sent, sent > due, GREY),
        "to first token": (sent, first, ok & (first >= sent), ORANGE),
        "streaming": (first, end, ok & (end > first), BLUE),
        "to reply": (sent, end, ok & np.isnan(first), BLUE),
        "failed or interrupted": (sent, end, ~ok & ~requests.cancelled, RED),
        "left by its user": (sent, end, requests.cancelled, PALETTE[-1]),
    }
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "marker": {"color": colour, "line": {"width": 0}, "opacity": opacity[rows].tolist()},
            "y": np.flatnonzero(rows).tolist(),
            "base": values_of(start[rows]),
            "x": values_of((stop - start)[rows]),
            "customdata": np.stack([requests.request_id, (stop - start) * 1e3], 1)[rows].tolist(),
            "hovertemplate": "request %{customdata[0]:d}: %{customdata[1]:,.1f} ms",
            "width": 0.8,
        }
        for name, (start, stop, rows, colour) in phases.items()
        if rows.any()
    ]


def shares(title: str, parts: Mapping[str, float]) -> Plot:
    """One bar, cut into parts that are given in ms."""
    data = [
        {"type": "bar", "orientation": "h", "name": name, "x": [ms / 1e3], "marker": {"color": colour}}
        | {"text": f"{ms / sum(parts.values()):.0%}", "insidetextanchor": "middle", "textposition": "inside"}
        | {"hovertemplate": "%{x:,.3f} s"}
        for (name, ms), colour in zip(parts.items(), ("#c9d1dc", GREY, ORANGE, BLUE), strict=True)
        if ms > 0
    ]
    layout = {"barmode": "stack", "xaxis": axis_of("seconds"), "yaxis": {"visible": False}, "showlegend": True}
    layout |= {"legend": {"traceorder": "normal"}, "uniformtext": {"mode": "hide", "minsize": 11}}
    return Plot(title, data, layout, height=130)


def ttft_by_prompt(sides: Mapping[str, RunCharts]) -> Plot:
    """Coloured by side, or for a single run by tag."""
    groups = {name: (side.points.requests, _colour(name)) for name, side in sides.items()}
    first = next(iter(sides.values()))
    if len(sides) == 1 and 1 < len(first.tags) <= len(PALETTE):
        requests = first.points.requests
        groups = {
            tag: (requests[requests.tag == number], colour)
            for (number, tag), colour in zip(first.tags.items(), PALETTE, strict=False)
        }
    hover = "request %{customdata}: %{x:,} tokens, %{y:,.1f} ms"
    data = [
        points_of(name, requests.tokens_in, requests.latency(first.first), colour, requests.request_id, hover)
        for name, (requests, colour) in groups.items()
        if len(requests)
    ]
    lengths = [requests.tokens_in for requests, _ in groups.values()]
    ttfts = [requests.latency(first.first) for requests, _ in groups.values()]
    layout = {"xaxis": axis_of("prompt tokens", lengths), "yaxis": axis_of(f"{first.first.label}, ms", ttfts)}
    return Plot(
        f"{first.first.label} against prompt length",
        data,
        layout,
        sample_caption(len(first.points.requests), first.points.of),
        400,
    )


def _colour(side: str) -> str:
    return ORANGE if side == "B" else BLUE


def values_of(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else round(value, 6) for value in np.asarray(values, float).tolist()]


def plain_label(text: str) -> str:
    """plotly.js reads tags in every label, and understands these entities."""
    return html.escape(printable(text), quote=False)


def line_of(name: str, x: Any, y: Any, colour: str, dash: str = "solid", **more: Any) -> Json:
    line = {"color": colour, "width": 2 if dash == "solid" else 1.3, "dash": dash}
    return {
        "name": plain_label(name),
        "x": values_of(x),
        "y": values_of(y),
        "mode": "lines",
        "line": line,
        "connectgaps": True,
    } | more


def points_of(name: str, x: Any, y: Any, colour: str, ids: Any, hover: str) -> Json:
    marker = {"color": colour, "size": 6 if len(x) < 500 else 4, "opacity": 0.6}
    details = {"customdata": [str(each) for each in ids.tolist()], "hovertemplate": hover}
    return {
        "name": plain_label(name),
        "x": values_of(x),
        "y": values_of(y),
        "mode": "markers",
        "marker": marker,
    } | details


def axis_of(title: str, series: Iterable[Any] = ()) -> Json:
    """Logarithmic where a few large values would squeeze the rest into a corner."""
    values = np.concatenate([[], *series])
    values = values[values > 0]
    if len(values) and values.max() > _SQUEEZE * np.quantile(values, _SQUEEZED_SHARE):
        decades = np.log10(values.max() / values.min())
        return {
            "title": {"text": f"{title} (log)"},
            "type": "log",
            "dtick": 1 if decades > 2 else "D2",
            "tickformat": ",~g",
        }
    return {"title": {"text": title}, "tickformat": ",~g"}


def sample_caption(shown: int, of: int) -> str:
    return f"A random sample: {shown:,} of {of:,} requests." if shown < of else ""
