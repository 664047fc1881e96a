"""The HTML page of a sweep."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from replay.analyze.metrics import Latency
from replay.analyze.slo import Slo
from replay.render import page
from replay.render.diff import caveats_in
from replay.render.levels import levels_table
from replay.render.plots import BLUE, GREEN, ORANGE, RED, Json, Plot, axis_of, line_of
from replay.render.table import WEAK_NOTE, percent


def sweep_page(sweep: dict[str, Any]) -> str:
    """Takes the `sweep --json` document."""
    load = "concurrency" if any(level.get("concurrency") for level in sweep["levels"]) else "rate"
    levels = sorted(sweep["levels"], key=lambda level: level[load])
    slo, target = (Slo.parse(sweep["slo"]), sweep["attainment"]) if sweep.get("slo") else (Slo(), None)
    note = f"Each point is a level, labelled with its {load}."
    if target is not None:
        note += " The SLO also counts each request's wait, which these latencies leave out."
    parts = [
        page.opening("sweep", sweep["conclusion"], caveats_in(sweep)),
        page.facts({} if target is None else {"SLO": f"{slo}, for {percent(target)} of requests"}),
        page.notes(dict.fromkeys(line for level in levels for line in level["notes"])),
        page.section("Latency against throughput", page.row(*_latency_curves(levels, load, slo)), note=note),
        page.section("Under load", page.row(*_load_curves(levels, load, target)), page.row(levels_table(levels, load))),
        page.notes([WEAK_NOTE]),
    ]
    return page.document("replay sweep", parts)


def _latency_curves(levels: list[Json], load: str, slo: Slo) -> list[Plot]:
    """Latency against throughput, a point for each level."""
    plots = []
    for latency, limit_ms in ("ttft", slo.ttft_ms), ("tpot", slo.tpot_ms), ("e2el", slo.e2e_ms):
        x = [level["output_throughput"] for level in levels]
        lines = {
            name: np.array([level[f"{name}_{latency}_ms"] for level in levels], float) for name in ("median", "p99")
        }
        labels: Json = {
            "text": [f"{level[load]:.3g}" if level[load] < 100 else f"{level[load]:.0f}" for level in levels]
        }
        labels |= {
            "textposition": "top left",
            "hovertemplate": f"{load} %{{text}}: %{{y:,.1f}} ms",
            "cliponaxis": False,
        }
        data = [
            line_of("median", x, lines["median"], BLUE, mode="lines+markers", **labels),
            line_of("p99", x, lines["p99"], ORANGE, mode="lines+markers+text", **labels),
            *([_limit("SLO", x, limit_ms)] if limit_ms else []),
        ]
        layout = {"xaxis": axis_of("output tokens/s"), "yaxis": axis_of("ms", list(lines.values()))}
        plots.append(Plot(Latency(latency).label, data, layout, height=320))
    return plots


def _load_curves(levels: list[Json], load: str, attainment: float | None) -> list[Plot]:
    x = [level[load] for level in levels]
    x_axis = axis_of("requests/s offered" if load == "rate" else load)

    def line(name: str, key: str, colour: str) -> Json:
        return line_of(name, x, [level[key] for level in levels], colour, mode="lines+markers")

    done = [line("completed", "request_throughput", BLUE)]
    if attainment is None:
        return [Plot("Throughput", done, {"xaxis": x_axis, "yaxis": axis_of("requests/s")})]
    done.append(line("within the SLO", "request_goodput", GREEN))
    met = [line("met the SLO", "slo_attainment", BLUE), _limit("target", x, attainment)]
    return [
        Plot("Throughput and goodput", done, {"xaxis": x_axis, "yaxis": axis_of("requests/s")}),
        Plot("SLO attainment", met, {"xaxis": x_axis, "yaxis": {"tickformat": ".0%", "range": [-0.03, 1.05]}}),
    ]


def _limit(name: str, x: Iterable[float | None], y: float) -> Json:
    return line_of(name, [0, max(each or 0 for each in x)], [y, y], RED, "dash")
