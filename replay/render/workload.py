"""The view of a workload."""

import math
import sys
from collections.abc import Mapping

from replay.analyze.workload import Bin, Workload
from replay.render.blocks import Block, Facts, Table, Text, View, number, percent
from replay.render.findings import doubts_of

_BAR_WIDTH, _CHART_WIDTH, _CHART_HEIGHT, _MOST_LABELS = 30, 60, 5, 8  # so that all fits 80 columns
# Rows of the cache's curve, which is left out where even an endless cache would hit less than this.
_MOST_SIZES, _LEAST_HIT_RATE = 12, 0.005
_STATISTICS = ("min", "mean", "median", "p90", "p99", "max")


def workload_view(name: str, workload: Workload) -> View:
    levels = " ▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else " ....####"
    sides = {"Input": workload.input_tokens, "Output": workload.output_tokens}
    known = {side: lengths for side, lengths in sides.items() if lengths}
    rows = [[side, *(f"{getattr(lengths, key):,.0f}" for key in _STATISTICS)] for side, lengths in known.items()]
    blocks: list[Block] = [Facts(_facts(workload)), Table("Tokens a request", ["", *_STATISTICS], rows)]
    blocks += [
        _histogram(f"{side} lengths", each.bins, levels[-1]) for side, each in known.items() if len(each.bins) > 1
    ]
    if workload.cache_curve and workload.cache_curve[-1].hit_rate >= _LEAST_HIT_RATE:
        blocks.append(_cache_curve(workload, levels[-1]))
    if len(workload.arrival_rates) > 1:
        blocks.append(
            Text("\n".join(["Arrivals, requests/s", *_chart(workload.arrival_rates, workload.span_s, levels)]))
        )
    return View("inspect", name, f"{name}: a {workload.kind}", doubts_of(workload.findings), blocks)


def _facts(workload: Workload) -> dict[str, str]:
    requests, conversations, span_s = workload.requests, workload.conversations, workload.span_s
    inputs, longest, reuse = workload.total_input_tokens, workload.longest_request_tokens, workload.prefix_reuse
    tools = f" and {workload.total_tool_tokens:,} of tools" if workload.total_tool_tokens else ""
    agents, cache = workload.sub_agents, workload.asked_cache
    tokens_in = "unknown" if inputs is None else f"{inputs:,}"
    hit_rate = f"{percent(cache.cache_hit_rate)} with a cache of {cache.cache_tokens:,} tokens" if cache else ""
    facts = {
        "Requests": f"{requests:,}" + (f" in {conversations:,} conversations" if conversations < requests else ""),
        "Sub-agents": f"{agents:,}, which make {workload.sub_agent_requests:,} of the requests" if agents else "",
        "Tokens": f"{tokens_in} in{tools}, {workload.total_output_tokens:,} out",
        "Context needed": "unknown" if longest is None else f"{longest:,} tokens and the chat template's",
        "Arrivals": f"{workload.rate:,.4g} a second over {span_s:,.3f} s" if span_s else "all due at once",
        "Prefix reuse": "unknown" if reuse is None else f"{percent(reuse)} of input tokens, with an unbounded cache",
        "Cache hit rate": hit_rate,
        "Tags": _counted(workload.tags),
        "Models": _counted(workload.models),
        "Tokenizer": workload.tokenizer or "not recorded",
        "requests_hash": workload.requests_hash,
        "schedule_hash": workload.schedule_hash,
    }
    return {label: value for label, value in facts.items() if value}


def _counted(counts: Mapping[str, int]) -> str:
    named = [f"{' '.join(name.split())} ({count:,})" for name, count in counts.items()]
    more = len(named) - _MOST_LABELS
    return ", ".join(named[:_MOST_LABELS]) + (f" and {more:,} more" if more > 0 else "")


def _histogram(title: str, bins: list[Bin], block: str) -> Table:
    most = max(each.requests for each in bins)
    rows = [
        [
            *(f"{count:,}" for count in (each.low, each.high, each.requests)),
            block * math.ceil(_BAR_WIDTH * each.requests / most),
        ]
        for each in bins
    ]
    return Table(title, ["from", "to", "requests", ""], rows, text_columns=(3,))


def _cache_curve(workload: Workload, block: str) -> Table:
    rows = [
        [f"{each.tokens:,}", f"{each.hit_rate:.1%}", block * round(_BAR_WIDTH * each.hit_rate)]
        for each in workload.cache_curve[-_MOST_SIZES:]
    ]
    caption = f"For one LRU cache and {workload.cache_order}. A larger one gains nothing."
    return Table("Prefix cache", ["size, tokens", "hit rate", ""], rows, (2,), caption)


def _chart(rates: list[float], span_s: float, levels: str) -> list[str]:
    steps, width, peak = len(levels) - 1, _CHART_WIDTH // len(rates), max(rates)
    heights = [math.ceil(rate / peak * _CHART_HEIGHT * steps) for rate in rates]
    labels, lines = {0: "0", _CHART_HEIGHT - 1: f"{peak:,.4g}"}, []
    for row in reversed(range(_CHART_HEIGHT)):
        label = labels.get(row, "")
        cells = "".join(levels[min(steps, max(0, height - row * steps))] * width for height in heights)
        lines.append(f"{label:>9} {cells}")
    time_axis = "0 s" + f"{number(span_s)} s".rjust(width * len(rates) - len("0 s"))
    return [*lines, f"{'':>9} {time_axis}"]
