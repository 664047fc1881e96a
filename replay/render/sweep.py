"""The view of a sweep."""

from pathlib import Path

import msgspec

from replay.analyze.capacity import Axis, Bracket, Goal, Step, Sweep
from replay.analyze.figures import Figures
from replay.analyze.metrics import Rate
from replay.render import sweep_plots
from replay.render.blocks import WEAK, WEAK_NOTE, Block, Facts, Row, Section, Table, View
from replay.render.findings import doubts_of, less_work, rates, warning_codes
from replay.render.report import groups_table, server_and_dates
from replay.render.slo import standing_columns

OUTCOMES = {True: "met", False: "missed", None: "unknown"}


def sweep_view(sweep: Sweep) -> View:
    server, dates = server_and_dates([step.report for step in sweep.steps.values()])
    facts = {"Server": server, "Trace": sweep.trace, "Date": dates, "SLO": str(sweep.goal or "")}
    note = f"Each point is a level's steady window, labelled with its {sweep.axis}."
    if sweep.goal:
        note += " The SLO also counts each request's wait, which these latencies leave out."
    blocks: list[Block] = [
        _levels_table(sweep),
        Section("Latency against throughput", [Row(sweep_plots.latency_curves(sweep))], note),
        Section("Under load", [Row(sweep_plots.load_curves(sweep))]),
        Section("What was measured", [Facts({label: text for label, text in facts.items() if text})]),
    ]
    return View("sweep", Path(sweep.trace).name, conclusion(sweep), doubts_of(sweep.findings), blocks)


def conclusion(sweep: Sweep) -> str:
    if sweep.goal is None:
        found = _throughput_conclusion(sweep)
    elif sweep.axis is Axis.RATE:
        found = rate_conclusion(sweep.bracket, sweep.goal)
    else:
        found = users_conclusion(sweep.bracket, sweep.goal)
    if sweep.best and (codes := sweep.steps[sweep.best].report.eased_by):
        return f"{found} But the server {less_work(codes)}, so it may hold less."
    return found


def rate_conclusion(bracket: Bracket, goal: Goal) -> str:
    best, failed = bracket.best, bracket.failed
    if best is None:
        if failed is None or bracket.unknown:
            return f"No rate is known to meet {goal}: the client lagged at {rates(x.got for x in bracket.unknown)}."
        if failed.meets_slo:
            return f"The server kept up with no rate: even at {rates([failed.got])} its queue grew."
        if failed.beyond_reach:
            return f"No rate meets {goal}: too many miss it even when they have the server to themselves."
        return f"No rate that was run met {goal}, down to {rates([failed.got])}."
    met = f"The server met {goal} at {rates([best.got])}"
    asked = "--rate " if bracket.held_back else ""
    if bracket.held_back:
        met += f" (all that came due of --rate {best.load:g})"
    if failed and (bracket.is_tight or not bracket.unknown):
        how = "its queue grew" if failed.meets_slo else "it did not"
        between = "" if bracket.is_tight else ", and its limit lies between the two"
        return f"{met}; at {asked}{failed.load:g} {how}{between}."
    if bracket.unknown:
        return f"{met}, but that is not its limit: at {asked}{bracket.unknown[0].load:g} the client lagged."
    if best.at_once:
        return f"{met}, but that is not its limit: the trace is too short to overload it, even sent all at once."
    return f"{met}, the highest rate that was run, so its limit may be higher."


def users_conclusion(bracket: Bracket, goal: Goal) -> str:
    best, failed = bracket.best, bracket.failed
    met = f"The server met {goal} at concurrency {best.got}" if best else f"No concurrency is known to meet {goal}"
    if best and bracket.held_back:
        met += f" (the trace had no conversations for more, though {best.load} were asked for)"
    if failed and (bracket.is_tight or not bracket.unknown):
        return f"{met}; at {failed.load} the server missed it."
    if bracket.unknown:
        return f"{met}; at {bracket.unknown[0].load} the client lagged, so nothing is known."
    return f"{met}, the highest that was run, so its limit may be higher." if best else f"{met}."


def _throughput_conclusion(sweep: Sweep) -> str:
    """A late client can only lower a throughput, so the highest that was measured is true, if perhaps not the limit."""
    unit = f"{sweep.tokens.label.split()[0]} tokens/s"
    if sweep.best is None:
        has_window = any(step.report.steady for step in sweep.steps.values())
        why = "a throughput that can be trusted" if has_window else "a steady window"
        return f"No level has {why}, so the server's {unit} are not known."
    top = sweep.steps[sweep.best].report.steady_value(sweep.tokens)
    sentences = [f"The highest steady throughput was {top:,.0f} {unit}, at {sweep.axis} {sweep.best:g}."]
    from_best = {load: step.report for load, step in sweep.steps.items() if load >= sweep.best}
    late = [
        f"{load:g}" for load, each in from_best.items() if each.audit.client_disturbed or each.audit.client_lost_load
    ]
    if late:
        sentences.append(f"The client lagged at {', '.join(late)}, so the server may do more.")
    if thin := [f"{load:g}" for load, each in from_best.items() if not each.steady]:
        sentences.append(f"At {', '.join(thin)} the run was too short for a steady window, and the server may do more.")
    return " ".join(sentences)


def _levels_table(sweep: Sweep) -> Table:
    """Each level, with the codes of its warnings."""
    steps = sweep.steps.values()
    table = groups_table("", sweep.axis, {_label(load, step): _figures(step) for load, step in sweep.steps.items()})
    figures = dict(zip(table.header, map(list, zip(*table.rows, strict=True)), strict=True))
    if sweep.goal and not sweep.goal.slo.is_plain:
        figures.pop("met\nSLO", None)
        figures |= standing_columns([step.standings for step in steps])
    verdicts = {
        "verdict": [OUTCOMES[step.meets_slo] if sweep.goal else "" for step in steps],
        "warnings": [warning_codes(step.report.audit.findings) for step in steps],
    }
    columns = figures | {name: cells for name, cells in verdicts.items() if any(cells)}
    rows = list(map(list, zip(*columns.values(), strict=True)))
    weak = WEAK_NOTE if any(cell.endswith(WEAK) for row in rows for cell in row) else ""
    caption = f"Figures are of each level's steady window, and latencies in ms. {weak}".rstrip()
    return Table("Levels", list(columns), rows, (0, *range(len(figures), len(columns))), caption)


def _label(load: float, step: Step) -> str:
    return f"{load:.15g}" if step.got in (None, load) else f"{load:.15g} (got {step.got:g})"


def _figures(step: Step) -> Figures:
    """Without a steady window they are the whole run's, which has no rates to speak of."""
    if step.report.steady and not step.report.audit.broken_off:
        return step.report.steady.figures
    figures = step.report.figures
    return msgspec.structs.replace(
        figures, values=figures.values | {rate: step.report.steady_value(rate) for rate in Rate}
    )
