"""The view of a comparison of configurations."""

from collections.abc import Callable, Iterator
from pathlib import Path

from replay.analyze.compare import Comparison, Point, Trend
from replay.analyze.findings import Code, warnings_in
from replay.analyze.metrics import LatencyMetric
from replay.render import compare_plots, sizing
from replay.render.blocks import (
    NONE,
    WEAK,
    WEAK_NOTE,
    Block,
    Doubt,
    Facts,
    Row,
    Section,
    Table,
    View,
    listed,
    number,
    price,
)
from replay.render.findings import doubts_of, less_work, warning_codes
from replay.render.report import server_and_dates
from replay.render.sweep import OUTCOMES

_CLOSE = 0.05  # two runs of one configuration may differ by as much


def compare_view(comparison: Comparison, with_charts: bool = False) -> View:
    goal = comparison.goal
    blocks: list[Block] = [Facts({"SLO": str(goal)} if goal else {})]
    if len(comparison.sizings) > 1:
        blocks.append(sizing.replicas_table(comparison))
    if not comparison.leads_with_trend:
        blocks.append(_points_table(comparison))
    if with_charts and not comparison.leads_with_trend:
        legend = "Each line is a configuration, and each point a load, labelled with its users or its rate."
        if goal:
            legend += " A hollow point did not meet the SLO."
        legend += " On the grey frontier, no other point is both quicker for a user and does more with a GPU."
        if not comparison.target:  # which ranks by the cost of a fleet, and not of a token
            blocks.insert(1, compare_plots.bars(comparison))
        blocks.append(Section("Speed and throughput", [Row(compare_plots.curves(comparison))], legend))
    for trend in comparison.trends:
        series: list[Block] = [Row(compare_plots.trend_plots(trend) if with_charts else []), _trend_table(trend)]
        blocks += series if trend.steps or comparison.leads_with_trend else [Section(f"{trend.name} over time", series)]
    servers = {
        each.name: ", ".join(filter(None, server_and_dates([run for point in each.points for run in point.reports])))
        for each in comparison.configurations
    }
    blocks.append(Section("What was measured", [Facts(servers if any(servers.values()) else {})]))
    doubts = [*doubts_of(comparison.findings), *map(Doubt, advice(comparison))]
    return View("compare", "", conclusion(comparison), doubts, blocks)


def conclusion(comparison: Comparison) -> str:
    is_series = comparison.leads_with_trend
    broken = [*dict.fromkeys(x.name for x in comparison.points if Code.BROKEN_REPLIES in x.spoiled.values())]
    sentences = [f"{listed(broken)} gave clearly more broken replies, and cannot win."] if broken else []
    if not is_series:
        sentences += _choice(comparison)
    sentences += [_trend_sentence(trend, comparison) for trend in comparison.trends if trend.steps or is_series]
    deciding = comparison.points if is_series else comparison.ranking[:2] or comparison.points
    if warnings_in(comparison.differences) or any(warnings_in(point.audit.findings) for point in deciding):
        sentences.append("Read the warnings before you trust this.")
    return " ".join(sentences)


def _choice(comparison: Comparison) -> Iterator[str]:
    goal, unit = comparison.goal, f"{comparison.tokens} tokens"
    contenders = [point for point in comparison.points if point.meets_slo or not goal]
    ranked = {point.name for point in comparison.ranking}
    unranked = {point.name: _why_unranked(point, comparison) for point in contenders if point.name not in ranked}
    if not contenders:
        yield f"No configuration is known to meet {goal}, at any load that was run."
    elif not comparison.ranking:
        yield "No configuration can be ranked."
    elif comparison.target:
        yield from sizing.answer(comparison, comparison.target)
    else:
        best, *others = comparison.ranking
        cost = best.cost_per_million_tokens
        figure = f"{price(cost)} per million {unit}" if cost else f"{best.tokens_per_s_per_gpu:,.0f} {unit}/s per GPU"
        claim = "is the cheapest" if cost else "does the most with a GPU"
        if len(comparison.configurations) == 1:
            claim = "does best"
        elif unranked and not others:
            claim = "is the only one that can be ranked"
        yield f"{best.name} {claim}{' within the SLO' if goal else ''}: {figure}, at {best.load}."
        if others:
            extra = others[0].dearness / best.dearness - 1
            more = f"costs {extra:.0%} more" if cost else f"needs {extra:.0%} more GPU time"
            yield f"{others[0].name} {more}{', which is too close to be sure of' if extra < _CLOSE else ''}."
    if comparison.best and (codes := comparison.best.point.eased_by):
        yield f"But {comparison.best.name} {less_work(codes)}, so it may cost more."
    for why in dict.fromkeys(unranked.values()):
        yield f"{listed([name for name, own in unranked.items() if own == why])} {why}."


def _why_unranked(point: Point, comparison: Comparison) -> str:
    if point.audit.broken_off:
        return "did not run to the end"
    if point.spoiled and (point.slo_spoiled or point.tokens in point.spoiled):
        return f"cannot be compared ({point.spoiled.get(point.tokens) or next(iter(point.spoiled.values()))})"
    if comparison.target and point.is_candidate:
        return "did not meet the SLO in a run with a number of users"
    return "did not run long enough for a steady window"


def advice(comparison: Comparison) -> Iterator[str]:
    if comparison.leads_with_trend:
        return
    if comparison.target and comparison.ranking:
        yield from sizing.assumptions(comparison, comparison.target)
    if not comparison.gpus_known:
        yield "Each configuration counts as one GPU; --gpus gives the true numbers."
    heaviest = [each.points[-1] for each in comparison.configurations]
    if not comparison.goal:
        yield "With no --slo, the heaviest load usually wins, however slow it is for each user."
    elif names := [point.name for point in heaviest if point.meets_slo]:
        yield f"{listed(names)} met the SLO at the highest load that was run, and may be cheaper at a higher one."


def _trend_sentence(trend: Trend, comparison: Comparison) -> str:
    if not trend.steps:
        return (
            f"{trend.name} shows no step in {len(trend.runs)} runs, from {trend.runs[0].date} to {trend.runs[-1].date}."
        )
    clauses = []
    for path, date in dict.fromkeys((step.path, step.date) for step in trend.steps):
        moved = ", ".join(f"{step.metric.label} {step.change:+.0%}" for step in trend.steps if step.path == path)
        latest = ", its latest run" if path == trend.runs[-1].path else ""
        clauses.append(f"on {date} ({Path(path).name}{latest}): {moved}")
    subject = f"If it is one server over time, {trend.name}" if comparison.split_a_folder else trend.name
    return f"{subject} stepped {'; and '.join(clauses)}."


def _points_table(comparison: Comparison) -> Table:
    """A column that has nothing to show is left out."""
    points, slow = comparison.points, LatencyMetric("p99", comparison.first_latency)
    weak = any(slow in (run.steady or run).figures.weak for point in points for run in point.reports)
    labels: dict[str, Callable[[Point], str]] = {
        "name": lambda point: point.name,
        "labels": lambda point: "" if point.name == _labels(point, ",") else _labels(point, " "),
        "load": lambda point: f"{point.load} ({len(point.runs)} runs)" if len(point.runs) > 1 else point.load,
    }
    figures: dict[str, Callable[[Point], str]] = {
        "GPUs": lambda point: f"{point.hardware.gpus:g}",
        "tokens/s": lambda point: number(point.values[point.tokens]),
        "per\nGPU": lambda point: number(point.tokens_per_s_per_gpu),
        "per\nuser": lambda point: number(point.tokens_per_s_per_user),
        "p90 per\nuser": lambda point: number(point.p90_interactivity),
        f"p99{WEAK if weak else ''}\n{slow.latency.label}": lambda point: number(point.values[slow]),
        "cost": lambda point: price(point.cost_per_million_tokens) if point.cost_per_million_tokens else NONE,
        "Wh": lambda point: number(point.joules_per_million_tokens and point.joules_per_million_tokens / 3600),
    }
    if not comparison.gpus_known:
        del figures["GPUs"], figures["per\nGPU"]
    verdicts: dict[str, Callable[[Point], str]] = {
        "SLO": lambda point: OUTCOMES[point.meets_slo] if comparison.goal else "",
        "frontier": lambda point: "yes" if point.on_frontier else "",
        "warnings": lambda point: warning_codes(point.audit.findings),
    }
    columns = {name: list(map(cell, points)) for name, cell in (labels | figures | verdicts).items()}
    columns = {name: cells for name, cells in columns.items() if set(cells) - {NONE, ""}}
    text_columns = tuple(index for index, name in enumerate(columns) if name not in figures)
    rows = list(map(list, zip(*columns.values(), strict=True)))
    per_million = [name for name in ("cost", "Wh") if name in columns]
    verb = "are" if len(per_million) > 1 else "is"
    cost = f", and {listed(per_million)} {verb} per million of them" if per_million else ""
    caption = f"Tokens are {comparison.tokens} tokens in the steady window{cost}. {slow.latency.label} is in ms."
    return Table("", list(columns), rows, text_columns, f"{caption} {WEAK_NOTE}" if weak else caption)


def _labels(point: Point, between: str) -> str:
    return between.join(f"{key}={value}" for key, value in (point.labels or {}).items())


def _trend_table(trend: Trend) -> Table:
    """A step follows the figure that it led to."""
    steps = {(step.metric, step.path): f" ({step.change:+.0%})" for step in trend.steps}
    rows = [
        [run.date, *(number(value) + steps.get((metric, run.path), "") for metric, value in run.values.items())]
        for run in trend.runs
    ]
    header = ["date", *(metric.label.replace(" ", "\n") for metric in trend.runs[0].values)]
    caption = "Latencies are in ms, and throughput in tokens/s. A step is in brackets."
    return Table(f"The runs of {trend.name}", header, rows, tuple(range(len(header))), caption)
