"""The charts of an explanation."""

import math
from collections.abc import Mapping

import numpy as np

from replay.analyze.explain import Cause, Explanation
from replay.render.blocks import Plot
from replay.render.plots import BLUE, GREEN, GREY, ORANGE, RED, axis_of, line_of, points_of

_COLOURS = dict(zip(Cause, (BLUE, ORANGE, "#8e55d1", "#c2408f", GREEN, RED, "#465060"), strict=True))
_MOST_POINTS = 2000  # of each colour


def shares(found: Explanation, meanings: Mapping[Cause, str], title: str, caption: str) -> Plot:
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [meanings[each.cause] for each in found.causes],
        "x": [each.share for each in found.causes],
        "marker": {"color": [_COLOURS[each.cause] for each in found.causes]},
        "texttemplate": "%{x:.0%}",
        "textposition": "outside",
        "hoverinfo": "skip",
    }
    layout = {"xaxis": {"visible": False, "range": [0, 1.15]}, "yaxis": {"autorange": "reversed"}}
    return Plot(title, [bars] if found.causes else [], layout, caption, 320)


def over_time(found: Explanation) -> Plot:
    run, felt, due_s = found.timings, found.timings.felt, found.timings.due / 1e3
    ids = run.requests.request_id[run.rows]
    causes = found.tail.causes if found.tail else np.full(len(run), -1)
    groups = [("not slow", "#b9c1cd"), *((cause.replace("_", " "), colour) for cause, colour in _COLOURS.items())]
    hover, data, shown = "request %{customdata}: %{y:,.0f} ms", [], 0
    for index, (name, colour) in enumerate(groups, -1):
        at = np.flatnonzero(causes == index)
        if len(at):
            at = at[:: math.ceil(len(at) / _MOST_POINTS)]
            data.append(points_of(name, due_s[at], felt[at], colour, ids[at], hover))
            shown += len(at)
    caption = "Each point is a request. A slow one has the colour of its main cause." if found.tail else ""
    if culprits := found.culprit_details[:_MOST_POINTS]:
        at = np.array([each.position for each in culprits])
        at = at[causes[at] >= 0]
        ring = {"symbol": "circle-open", "size": 14, "color": RED, "line": {"width": 1.5}}
        data.append(points_of("culprit", due_s[at], felt[at], RED, ids[at], hover) | {"marker": ring})
    if shown < len(run):
        caption += f" A sample: {shown:,} of {len(run):,} requests."
    layout = {"xaxis": axis_of("seconds from the start"), "yaxis": axis_of("TTFT, ms", [felt]), "showlegend": True}
    return Plot("TTFT over the run", data, layout, caption, 320)


def cache_curve(found: Explanation) -> Plot:
    curve, size, hit_rate = found.cache_curve, found.effective_cache_tokens, found.cache_hit_rate
    if len(curve) < 2 or not curve[-1].hit_rate or hit_rate is None:
        return Plot("", [], {})
    sizes, hover = [point.tokens for point in curve], {"hovertemplate": "%{y:.1%} with %{x:,.0f} tokens"}
    data = [line_of("an LRU cache of that size", sizes, [point.hit_rate for point in curve], BLUE, **hover)]
    if size:
        marks = line_of("this server", [size, 2 * size], [hit_rate, found.cache_hit_rate_at_twice], ORANGE, **hover)
        labels = {"text": ["this server", "twice the size"], "textposition": "top left", "showlegend": False}
        data.append(marks | labels | {"mode": "markers+text", "marker": {"size": 11, "color": ORANGE}})
    else:
        data.append(line_of("this server's hit rate", [sizes[0], sizes[-1]], [hit_rate] * 2, GREY, "dash"))
    ticks = "D2" if sizes[-1] > 10 * sizes[0] else "D1"  # 1, 2 and 5 of each decade, or all its digits
    layout = {
        "xaxis": {"title": {"text": "cache size, tokens (log)"}, "type": "log", "dtick": ticks, "tickformat": "~s"},
        "yaxis": {"title": {"text": "hit rate"}, "tickformat": ".0%", "range": [0, 1]},
        "showlegend": True,
    }
    return Plot(
        "Hit rate against cache size", data, layout, "For these prompts, in the order in which they were sent.", 300
    )
