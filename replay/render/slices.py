"""A run over time: the tables and the plot of its slices and stages, and the words on its recovery."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from replay.analyze.metrics import Latency, LatencyMetric, Rate
from replay.analyze.recovery import Lapse
from replay.analyze.slices import Slice
from replay.render import plots
from replay.render.blocks import WEAK, Json, Plot, Table, number, percent

_CAPTION = "Counts and latencies (ms) are of the requests that came due in a stretch, and rates of what ended in it."


def slices_table(title: str, slices: Sequence[Slice], names: Sequence[str] = ()) -> Table:
    """Without the columns that no line has."""
    lines = [each.figures for each in slices]
    first = Latency.TTFT if any(each.has(Latency.TTFT) for each in lines) else Latency.E2E
    columns: dict[str, list[str]] = {"stage": list(names)} if names else {}
    columns["from, s"] = [f"{each.start_s:,.6g}" for each in slices]
    columns["offered\n/s"] = [number(each.offered_rate) for each in slices]
    columns["served\n/s"] = [number(each.values[Rate.REQUESTS]) for each in lines]
    counts = {
        "failed": [each.failed for each in lines],
        "left": [each.cancelled for each in lines],
        "retries": [each.retries for each in slices],
    }
    columns |= {name: [f"{count:,}" for count in values] for name, values in counts.items() if any(values)}
    for statistic, latency in ("median", first), ("p99", first), ("median", Latency.TPOT):
        if any(each.has(latency) for each in lines):
            metric = LatencyMetric(statistic, latency)
            columns[f"{latency.label}\n{statistic}"] = [
                number(each.values[metric]) + (WEAK if metric in each.weak else "") for each in lines
            ]
    if any(each.values[Rate.OUTPUT] for each in lines):
        columns["output\ntokens/s"] = [number(each.values[Rate.OUTPUT]) for each in lines]
    if any(each.figures.slo_attainment is not None for each in slices):
        columns["met\nSLO"] = [percent(_attainment(each)) for each in slices]
    rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
    return Table(title, list(columns), rows, caption=_CAPTION)


def stages_table(stages: Mapping[str, Slice], with_caption: bool) -> Table:
    """A single stage says nothing that the whole run does not."""
    shown = stages if len(stages) > 1 else {}
    table = slices_table("By stage", list(shown.values()), list(shown))
    return table if with_caption else replace(table, caption="")


def slices_plot(slices: Sequence[Slice], lapse: Lapse | None) -> Plot:
    rates: dict[str, tuple[list[float | None], str]] = {
        "offered": ([each.offered_rate for each in slices], plots.GREY),
        "served": ([each.figures.values[Rate.REQUESTS] for each in slices], plots.BLUE),
        "served within the SLO": ([each.figures.values[Rate.GOODPUT] for each in slices], plots.ORANGE),
    }
    edges = [edge for each in slices for edge in (each.start_s, each.end_s)]
    data = [
        plots.line_of(name, edges, [value for value in values for _ in range(2)], colour)
        for name, (values, colour) in rates.items()
        if len(slices) > 1 and any(value is not None for value in values)
    ]
    layout: Json = {"xaxis": plots.axis_of("seconds from the start"), "hovermode": "x unified", "showlegend": True}
    layout["yaxis"] = plots.axis_of("requests/s") | {"rangemode": "tozero"}
    if lapse:
        shade = {"type": "rect", "y0": 0, "y1": 1, "yref": "paper", "fillcolor": plots.RED, "opacity": 0.08}
        layout["shapes"] = [shade | {"x0": lapse.first_missed_s, "x1": lapse.last_missed_s, "line": {"width": 0}}]
    return Plot("Load offered and served", data, layout, "The SLO was missed in the shaded stretch." if lapse else "")


def recovery_line(lapse: Lapse) -> str:
    began = f"SLO first missed at {number(lapse.first_missed_s)} s"
    spike = None if lapse.spike_ended_s is None else f"the spike ended at {number(lapse.spike_ended_s)} s"
    if lapse.recovery_s is None:
        though = f", though {spike}" if spike else ""
        return f"{began}, and not met again by the end of the run{though}"
    when = f"after {spike}" if spike else "later"
    return f"{began}, and met again {number(lapse.recovery_s)} s {when}"


def _attainment(part: Slice) -> float | None:
    figures = part.figures
    return figures.slo_attainment if figures.completed or figures.failed or figures.gave_up else None
