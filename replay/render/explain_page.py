"""The HTML page of an explanation, and the sections of it that a report carries too."""

from pathlib import Path

import numpy as np

from replay.analyze.explain import MEANINGS, Cause, Explanation, Tail
from replay.render import page
from replay.render.explain import tail_tables
from replay.render.plots import BLUE, GREEN, GREY, ORANGE, RED, Plot, axis_of, line_of, points_of
from replay.render.report import heading
from replay.render.report_page import FIRST_RUN
from replay.render.table import Table, percent

_COLOURS = dict(zip(Cause, (BLUE, ORANGE, "#8e55d1", GREEN, RED, "#465060"), strict=True))
_MOST_POINTS = 2000  # of each colour


def explain_page(found: Explanation) -> str:
    parts = [
        page.opening("explain", found.conclusion, found.report.findings.warnings),
        page.facts({"Result": heading(found.report)}),
        page.tiles(_tiles(found)),
        *_sections(found, []),
    ]
    return page.document(f"replay explain: {Path(found.report.path).name}", parts)


def explain_sections(found: Explanation, first_of: int) -> list[str]:
    """For the report on so many runs."""
    return _sections(found, [found.conclusion], FIRST_RUN if first_of > 1 else "") if len(found.run) else []


def _sections(found: Explanation, sentences: list[str], note: str = "") -> list[str]:
    said = " ".join(filter(None, [*sentences, found.culprits_conclusion]))
    rows = [] if said else [page.row(_over_time(found))]
    if found.tail:
        causes, culprits, slowest = tail_tables(found.tail)
        rows = [page.row(_shares(found.tail, causes), _over_time(found)), page.row(culprits), page.row(slowest)]
    return [
        page.section("The slow tail", said and page.lead(said), *rows, note=note),
        page.section("The prefix cache", page.lead(found.cache_conclusion), page.row(_curve(found)), note=note),
        page.notes(found.notes),
    ]


def _tiles(found: Explanation) -> dict[str, str]:
    without = found.tail.blame.p99_without_ms if found.tail else None
    times = {"Median TTFT": found.median_ms, "p99 TTFT": found.p99_ms, "p99 without the culprits": without}
    rates = {"Cache hit rate": found.report.figures.cache_hit_rate, "With twice the cache": found.hit_rate_at_twice}
    return {
        **{name: f"{ms:,.0f} ms" for name, ms in times.items() if ms is not None},
        **{name: percent(rate) for name, rate in rates.items() if rate is not None},
    }


def _shares(tail: Tail, table: Table) -> Plot:
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [MEANINGS[cause] for cause in tail.shares],
        "x": list(tail.shares.values()),
        "marker": {"color": [_COLOURS[cause] for cause in tail.shares]},
        "texttemplate": "%{x:.0%}",
        "textposition": "outside",
        "hoverinfo": "skip",
    }
    layout = {"xaxis": {"visible": False, "range": [0, 1.15]}, "yaxis": {"autorange": "reversed"}}
    return Plot(table.title, [bars], layout, table.caption, 320)


def _over_time(found: Explanation) -> Plot:
    run, felt = found.run, found.run.felt
    causes = found.tail.causes if found.tail else np.full(len(run), -1)
    groups = [("not slow", "#b9c1cd"), *((cause.replace("_", " "), colour) for cause, colour in _COLOURS.items())]
    hover, data, shown = "request %{customdata}: %{y:,.0f} ms", [], 0
    for index, (name, colour) in enumerate(groups, -1):
        if len(at := np.flatnonzero(causes == index)):
            at = at[:: -(-len(at) // _MOST_POINTS)]
            data.append(points_of(name, run.due[at] / 1e3, felt[at], colour, run.ids[at], hover))
            shown += len(at)
    caption = "Each point is a request. A slow one has the colour of its main cause." if found.tail else ""
    if culprits := found.tail and found.tail.blame.culprits[:_MOST_POINTS]:
        at = np.flatnonzero(np.isin(run.ids, [each.request_id for each in culprits]) & (causes >= 0))
        ring = {"symbol": "circle-open", "size": 14, "color": RED, "line": {"width": 1.5}}
        data.append(points_of("culprit", run.due[at] / 1e3, felt[at], RED, run.ids[at], hover) | {"marker": ring})
    caption += f" A sample: {shown:,} of {len(run):,} requests." if shown < len(run) else ""
    layout = {"xaxis": axis_of("seconds from the start"), "yaxis": axis_of("TTFT, ms", [felt]), "showlegend": True}
    return Plot("TTFT over the run", data, layout, caption, 320)


def _curve(found: Explanation) -> Plot:
    curve, size, hit_rate = found.cache.curve, found.cache.tokens, found.report.figures.cache_hit_rate
    if len(curve) < 2 or not curve[-1].hit_rate or hit_rate is None:
        return Plot("", [], {})
    sizes, hover = [point.tokens for point in curve], {"hovertemplate": "%{y:.1%} with %{x:,.0f} tokens"}
    data = [line_of("an LRU cache of that size", sizes, [point.hit_rate for point in curve], BLUE, **hover)]
    if size:
        marks = line_of("this server", [size, 2 * size], [hit_rate, found.hit_rate_at_twice], ORANGE, **hover)
        labels = {"text": ["this server", "twice the size"], "textposition": "top left", "showlegend": False}
        data.append(marks | labels | {"mode": "markers+text", "marker": {"size": 11, "color": ORANGE}})
    else:
        data.append(line_of("this server's hit rate", [sizes[0], sizes[-1]], [hit_rate] * 2, GREY, "dash"))
    layout = {
        "xaxis": {"title": {"text": "cache size, tokens (log)"}, "type": "log", "dtick": "D2", "tickformat": "~s"},
        "yaxis": {"title": {"text": "hit rate"}, "tickformat": ".0%", "range": [0, 1]},
        "showlegend": True,
    }
    return Plot(
        "Hit rate against cache size", data, layout, "For these prompts, in the order in which they were sent.", 300
    )
