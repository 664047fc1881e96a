"""A comparison of configurations as tables, in the terminal and as CSV."""

import csv
import io
from collections.abc import Callable

from replay.analyze.compare import Comparison, Point, Trend, price
from replay.analyze.metrics import LatencyMetric
from replay.render.csv import as_text
from replay.render.levels import OUTCOMES
from replay.render.table import NONE, WEAK, WEAK_NOTE, Table, number
from replay.render.terminal import print_caveats, print_line, print_table


def print_comparison(comparison: Comparison) -> None:
    """The answer first, then the tables, and the warnings to stderr."""
    print_line(comparison.conclusion, "bold")
    if comparison.goal:
        print_line(f"The SLO is {comparison.goal}.")
    if not comparison.leads_with_trend:
        print_table(points_table("Every configuration and load", comparison, comparison.points))
    for trend in comparison.trends:
        if trend.steps or comparison.leads_with_trend:
            print_table(trend_table(trend))
    print_caveats(comparison.warnings, comparison.notes)


def points_table(title: str, comparison: Comparison, points: list[Point]) -> Table:
    """A column that has nothing to show is left out."""
    slow = LatencyMetric("p99", comparison.first_latency)
    weak = any(run.figures.is_weak(slow) for point in points for run in point.runs)
    labels: dict[str, Callable[[Point], str]] = {
        "name": lambda point: point.name,
        "load": lambda point: point.load_label + f" ({len(point.runs)} runs)" * (len(point.runs) > 1),
    }
    figures: dict[str, Callable[[Point], str]] = {
        "GPUs": lambda point: f"{point.hardware.gpus:g}",
        "tokens/s": lambda point: number(point.value(point.tokens)),
        "per\nGPU": lambda point: number(point.per_gpu),
        "per\nuser": lambda point: number(point.per_user),
        f"p99{WEAK * weak}\n{slow.latency.label}": lambda point: number(point.value(slow)),
        "cost": lambda point: price(point.cost) if point.cost else NONE,
    }
    verdicts: dict[str, Callable[[Point], str]] = {
        "SLO": lambda point: OUTCOMES[point.meets_slo] if comparison.goal else "",
        "frontier": lambda point: "yes" * point.on_frontier,
        "warnings": lambda point: ", ".join(warning.code for warning in point.warnings),
    }
    columns = {name: list(map(cell, points)) for name, cell in (labels | figures | verdicts).items()}
    columns = {name: cells for name, cells in columns.items() if set(cells) - {NONE, ""}}
    text_columns = tuple(index for index, name in enumerate(columns) if name not in figures)
    rows = list(map(list, zip(*columns.values(), strict=True)))
    cost = ", and cost is per million of them" * ("cost" in columns)
    caption = f"Tokens are {comparison.unit}{cost}. {slow.latency.label} is in ms. {WEAK_NOTE * weak}".strip()
    return Table(title, list(columns), rows, text_columns, caption)


def trend_table(trend: Trend) -> Table:
    steps = {(step.metric, step.at): f"({step.change:+.0%}) " for step in trend.steps}
    rows = [
        [trend.date(at), *(steps.get((metric, at), "") + number(each[at]) for metric, each in trend.series.items())]
        for at in range(len(trend.runs))
    ]
    header = [metric.label.replace(" ", "\n") for metric in trend.series]
    caption = "Latencies are in ms, and throughput in tokens/s. A step is in brackets."
    return Table(f"The runs of {trend.name}", ["date", *header], rows, caption=caption)


def comparison_csv(comparison: Comparison) -> str:
    lines = [
        {"configuration": point.name, **vars(point.hardware), **point.as_json()}
        | {"runs": len(point.runs), "warnings": " ".join(warning.code for warning in point.warnings)}
        for point in comparison.points
    ]
    text = io.StringIO("\ufeff")  # without the byte order mark, Excel reads UTF-8 as a local code page
    text.seek(1)
    writer = csv.writer(text)
    writer.writerow(lines[0])
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in line.values()] for line in lines)
    return text.getvalue()
