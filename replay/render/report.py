"""The view of a report. Its first screen has the answer, the main figures and what is in doubt, each said once."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from replay.analyze.account import ServerAccount
from replay.analyze.charts import RunCharts
from replay.analyze.checks import Audit
from replay.analyze.checks.cache import CacheState
from replay.analyze.failures import Failure
from replay.analyze.figures import Figures
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import Report, Steady
from replay.analyze.sessions import Activity
from replay.render import plots
from replay.render.blocks import NONE, WEAK, WEAK_NOTE, Block, Facts, Row, Section, Table, Tiles, View, number, percent
from replay.render.findings import doubts_of, less_work
from replay.render.junit import CaseOutcome, Check
from replay.render.slices import recovery_line, slices_plot, slices_table, stages_table
from replay.render.slo import standing_words
from replay.settings import Settings
from replay.trace.outcome import OutputFault
from replay.units import counted

ACTIVITIES = {
    Activity.THINKING: "thinking and tools",
    Activity.WAITING: "waiting",
    Activity.FIRST_TOKENS: "first tokens",
    Activity.DECODING: "decoding",
}
_PERCENTILES = ("median", "p90", "p95", "p99")
_OF_A_GROUP: dict[str, Metric] = {
    "TTFT\nmedian": LatencyMetric("median", Latency.TTFT),
    "TTFT\np99": LatencyMetric("p99", Latency.TTFT),
    "TPOT\nmedian": LatencyMetric("median", Latency.TPOT),
    "E2E\nmedian": LatencyMetric("median", Latency.E2E),
    "E2E\np99": LatencyMetric("p99", Latency.E2E),
    "input\ntokens/s": Rate.INPUT,
    "output\ntokens/s": Rate.OUTPUT,
}
_CACHE_STATES = {CacheState.COLD: "; cold at the start", CacheState.WARM: "", CacheState.UNKNOWN: ""}
_FAULTS = {
    OutputFault.EMPTY: "empty",
    OutputFault.LOOP: "looping",
    OutputFault.BAD_TEXT: "with broken text",
    OutputFault.BAD_JSON: "with JSON that fails its schema",
    OutputFault.BAD_TOOL_CALL: "with a bad tool call",
}
_SESSIONS = "From first send to last token, along the critical path: the chain of calls that each waited for the last."
_CAUSES = {"patience": "--patience ran out"}  # of retries; the others are statuses
_MOST_CAUSES = 10  # as many as fit on a screen. The JSON has the rest
_NOTABLE_GAIN = 0.001  # a hit rate is shown to a tenth of a point
_NOTABLE_WAIT_MS = 5  # a shorter one is the client's jitter


def report_view(
    report: Report, percentiles: Sequence[str] = (), charts: RunCharts | None = None, more: Sequence[Block] = ()
) -> View:
    """A page adds `charts`, and `more` sections."""
    figures, main = report.figures, _main_latencies(report)
    others = [latency for latency in (Latency.WAIT, Latency.LAG) if latency not in main]
    runs = {Path(run.path).name: run.figures for run in report.runs}
    _, dates = server_and_dates(report.runs or [report])
    has_reuse = bool(figures.ideal_cache_hit_rate)
    by_slice = slices_table("By slice", report.slices)
    details = [
        _latency_table("The client, ms", figures, others, percentiles),
        groups_table(
            "The steady window (latencies in ms)", "", {"steady": report.steady.figures} if report.steady else {}
        ),
        *(
            groups_table(f"By {kind} (latencies in ms)", kind, groups, has_reuse)
            for kind, groups in (*report.groups.items(), ("run", runs))
            if len(groups) > 1
        ),
        errors_table("Errors by cause", report.audit.errors),
    ]
    blocks = [
        Tiles(_tiles(report)),
        Facts(_facts(report) | ({"Date": dates} if charts and dates else {})),
        _latency_table("", figures, main, percentiles),
        slices_plot(report.slices or list(report.by_stage.values()), report.lapse),
        stages_table(report.by_stage, with_caption=bool(charts) or not report.slices),
        *(_chart_sections(report, charts, more) if charts else []),
        Section("Slices", [by_slice]) if charts else by_slice,  # a long table, which on a page would bury the charts
        Section("Details", details),
    ]
    return View("report", Path(report.path).name, _answer(report), doubts_of(report.audit.findings), blocks)


def attainment_sentence(report: Report, least: float) -> str:
    """What `--attainment` found."""
    met = f"{percent(report.figures.slo_attainment)} of the requests met {report.slo}, and {least * 100:.10g}% must"
    if report.slo_limits:
        met = standing_words(report.slo_limits, least)
    if report.meets(least):
        return f"The gate passed: {met}."
    if not report.figures.completed:
        return "The gate failed: no request succeeded."
    if report.slo_unjudged:
        return "The gate failed: the run has no TPOT or ITL, so a limit on those cannot be judged. Limit e2e instead."
    if report.is_partial:
        return f"The gate failed: the run was cut short. Until then, {met}."
    if report.slo_eased_by:
        return f"The gate failed: the server {less_work(report.slo_eased_by)}. With that, {met}."
    return f"The gate failed: {met}."


def attainment_check(report: Report, least: float | None) -> Check:
    if least is None:
        return Check("attainment", CaseOutcome.SKIPPED, f"There is no --attainment. {_answer(report)}")
    return Check(
        "attainment",
        CaseOutcome.PASSED if report.meets(least) else CaseOutcome.FAILED,
        attainment_sentence(report, least),
    )


def heading(report: Report) -> str:
    return describe(report.path, len(report.runs), report.audit.metadata.settings)


def describe(path: str, runs: int, settings: Settings) -> str:
    """The path, and what the metadata says of the run."""
    load = settings.load
    facts = [
        runs > 1 and f"{runs} runs",
        " at ".join(filter(None, (settings.model, ", ".join(settings.urls)))),
        labels_of(settings),
        load.concurrency and f"concurrency {load.concurrency}",
        load.rate and f"rate {load.rate:g}",
        load.speed not in (None, 1) and f"speed {load.speed:g}",
        load.max_in_flight and f"max in flight {load.max_in_flight}",
        load.duration_s and f"{'looped for' if load.loop else 'duration'} {load.duration_s:g} s",
    ]
    known = ", ".join(fact for fact in facts if fact)
    return f"{path} ({known})" if known else path


def labels_of(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.labels.items())


def server_and_dates(reports: Sequence[Report]) -> tuple[str, str]:
    """Each is empty where the files do not say."""
    metadata = reports[0].audit.metadata
    dates = sorted(f"{each.audit.started:%Y-%m-%d %H:%M} UTC" for each in reports if each.audit.started)
    server = " at ".join(filter(None, (metadata.settings.model, ", ".join(metadata.settings.urls))))
    engine = f" ({metadata.server.engine})" if metadata.server.engine else ""
    return server + engine, " to ".join(dict.fromkeys(dates[:1] + dates[-1:]))


def _answer(report: Report) -> str:
    figures = report.figures
    done = f"{figures.completed:,} of {report.num_prompts:,} requests succeeded, in {number(figures.duration)} s"
    if not report.slo:
        return f"{done}."
    if report.slo_unjudged:
        return f"{done}; none is known to meet {report.slo}."
    if report.slo_limits:
        return f"{done}; {standing_words(report.slo_limits)}."
    return f"{done}; {percent(figures.slo_attainment)} met {report.slo}."


def _facts(report: Report) -> dict[str, str]:
    figures = report.figures
    in_trace, generates = figures.trace_input_tokens, figures.main_rate is Rate.OUTPUT
    tokens = f"{figures.total_input_tokens:,} in"
    if in_trace not in (None, figures.total_input_tokens):
        tokens += f" (the trace counts {in_trace:,})"
    lines = {"Result": heading(report), "Throughput": _throughput(figures, generates)}
    if report.steady:
        lines["Steady"] = _steady(report.steady, generates)
    if figures.p90_interactivity:
        lines["Per user"] = (
            f"{number(figures.p90_interactivity)} tokens/s or more in 9 replies of 10 (p90 interactivity)"
        )
    lines["Tokens"] = f"{tokens}, {figures.total_output_tokens:,} out" if generates else tokens
    if figures.cache_hit_rate is not None or (generates and figures.ideal_cache_hit_rate):
        lines["Cache"] = cache_line(figures.cache_hit_rate, figures.ideal_cache_hit_rate, report.audit.cache)
        live = report.live_cache_hit_rate
        if live and live - (figures.ideal_cache_hit_rate or 0) >= _NOTABLE_GAIN:
            lines["Cache"] += f"; up to {percent(live)} with --history live"
    if line := account_line(report.server_account):
        lines["Server"] = line
    if report.audit.retry_causes:
        lines["Attempts"] = _attempts(report.audit)
    if report.lapse and (report.lapse.began_well or report.lapse.recovered):  # else it is the whole run
        lines["Recovery"] = recovery_line(report.lapse)
    if line := faults_line(report.audit.output_faults):
        lines["Broken"] = line
    if total_ms := sum(_activities(report).values()):
        shares = (f"{ms / total_ms:.0%} {name}" for name, ms in _activities(report).items() if ms >= total_ms / 200)
        lines["Sessions"] = ", ".join(shares)
    return lines


def _throughput(figures: Figures, generates: bool) -> str:
    rates = figures.values
    good = f" ({number(rates[Rate.GOODPUT])} good)" if figures.has(Rate.GOODPUT) else ""
    output = f"{number(rates[Rate.OUTPUT])} output and " if generates and rates[Rate.OUTPUT] is not None else ""
    return (
        f"{output}{number(rates[Rate.INPUT])} input tokens/s, {number(rates[Rate.REQUESTS])} requests/s{good}, "
        f"{number(figures.mean_in_flight)} in flight"
    )


def _attempts(audit: Audit) -> str:
    requests = max(audit.attempts - sum(audit.retry_causes.values()), 1)
    causes = []
    for cause, count in audit.retry_causes.items():
        why = f"HTTP {cause}" if cause.isdigit() else _CAUSES.get(cause, cause)
        causes.append(f"{count:,} after {why}")
    return f"{number(audit.attempts / requests)} a request. Retries: {', '.join(causes)}"


def _steady(steady: Steady, generates: bool) -> str:
    return f"{_throughput(steady.figures, generates)}, from {number(steady.start_s)} to {number(steady.end_s)} s"


def cache_line(hit: float | None, ideal: float | None, state: CacheState) -> str:
    found = "hit rate not reported" if hit is None else f"{percent(hit)} of prompt tokens hit"
    if ideal is not None:
        found += f" (ideal {percent(ideal)})"
    return found + _CACHE_STATES[state]


def faults_line(faults: Mapping[OutputFault, int] | None) -> str:
    """Empty if no reply is broken."""
    found = {fault: count for fault, count in (faults or {}).items() if count}
    line = ", ".join(
        f"{count:,} {'reply' if count == 1 else 'replies'} {_FAULTS[fault]}" for fault, count in found.items()
    )
    if OutputFault.LOOP in found:
        return f"{line}. Forced lengths and random words make healthy models loop too"
    return line


def account_line(account: ServerAccount) -> str:
    """Empty if the server said none of this."""
    said = []
    if account.preemptions is not None:
        said.append(counted(account.preemptions, "preemption"))
    if account.max_kv_cache is not None:
        said.append(f"KV cache {percent(account.max_kv_cache)} full at most")
    if account.mean_queue_ms is not None:
        said.append(f"{number(account.mean_queue_ms)} ms in its queue on average")
    if account.acceptance_length:
        said.append(f"{number(account.acceptance_length)} tokens accepted a step")
    if account.joules_per_output_token:
        said.append(f"{account.joules_per_output_token:.3g} J an output token")
    if account.wasted_tokens:
        said.append(f"{counted(account.wasted_tokens, 'token')} made for nobody")
    if account.idle_after_s is not None:
        said.append(f"idle {number(account.idle_after_s)} s after the run")
    return ", ".join(said)


def _activities(report: Report) -> dict[str, float]:
    names = ACTIVITIES if report.figures.has(Latency.TTFT) else ACTIVITIES | {Activity.FIRST_TOKENS: "replies"}
    return {names[activity]: ms for activity, ms in (report.session_split_ms or {}).items()}


def _main_latencies(report: Report) -> list[Latency]:
    """Without those that would only repeat another, or say nothing of the server."""

    def mean(latency: Latency) -> float | None:
        return report.figures.values[LatencyMetric("mean", latency)]

    shown = {
        Latency.TTFA: mean(Latency.TTFA) != mean(Latency.TTFT),
        Latency.SESSION: bool(report.session_split_ms),
        Latency.WAIT: (report.figures.values[LatencyMetric("p99", Latency.WAIT)] or 0) >= _NOTABLE_WAIT_MS,
        Latency.LAG: False,
    }
    return [latency for latency in Latency if shown.get(latency, True)]


def _latency_table(title: str, figures: Figures, latencies: list[Latency], percentiles: Sequence[str]) -> Table:
    statistics = ["mean", *(percentiles or _PERCENTILES), "max"]
    rows = [
        [
            latency.label[0].upper() + latency.label[1:],
            *(figure(figures, LatencyMetric(x, latency)) for x in statistics),
        ]
        for latency in latencies
        if figures.has(latency)
    ]
    caption = WEAK_NOTE if not title and any(cell.endswith(WEAK) for row in rows for cell in row) else ""
    return Table(title, ["" if title else "Latency, ms", *statistics], rows, caption=caption)


def groups_table(title: str, kind: str, groups: Mapping[str, Figures], with_cache: bool = False) -> Table:
    """One line for each set of figures, without the columns that none of them has."""
    lines = groups.values()
    streamed = any(each.has(Latency.TTFT) for each in lines)
    generated = any(each.total_output_tokens for each in lines)
    stand_ins = {"E2E\np99": streamed, "input\ntokens/s": generated}  # each is left out where its better is there
    columns = {"ok": [f"{each.completed:,}" for each in lines], "failed": [f"{each.failed:,}" for each in lines]}
    if any(each.cancelled for each in lines):
        columns["left"] = [f"{each.cancelled:,}" for each in lines]
    for name, metric in _OF_A_GROUP.items():
        if any(each.completed and each.has(metric.quantity) for each in lines) and not stand_ins.get(name):
            columns[name] = [figure(each, metric) for each in lines]
    shares = {
        "cache\nhit": [each.cache_hit_rate for each in lines if with_cache],
        "ideal\nhit": [each.ideal_cache_hit_rate for each in lines if with_cache],
        "met\nSLO": [each.slo_attainment for each in lines],
    }
    columns |= {name: [*map(percent, values)] for name, values in shares.items() if set(values) - {None}}
    return Table(title, [kind, *columns], [[*cells] for cells in zip(groups, *columns.values(), strict=True)])


def errors_table(title: str, causes: list[Failure]) -> Table:
    rows = [
        [f"{cause.count:,}", cause.status, str(cause.http_status or NONE), cause.message]
        for cause in causes[:_MOST_CAUSES]
    ]
    rest = sum(cause.count for cause in causes[_MOST_CAUSES:])
    caption = f"{rest:,} more failed for rarer causes, which `replay report --json` lists." if rest else ""
    return Table(title, ["count", "status", "HTTP", "first message"], rows, (3,), caption)


def figure(figures: Figures, metric: Metric) -> str:
    return number(figures.values[metric]) + (WEAK if metric in figures.weak else "")


def _tiles(report: Report) -> dict[str, str]:
    figures = report.figures
    first = Latency.TTFT if figures.has(Latency.TTFT) else Latency.E2E
    metrics: list[Metric] = [LatencyMetric("median", first), LatencyMetric("p99", first)]
    metrics += [LatencyMetric("median", Latency.TPOT), LatencyMetric("median", Latency.E2E)]
    tiles = {f"{each.label}, ms".replace("median", "Median"): each for each in metrics}
    tiles["Output tokens/s" if figures.main_rate is Rate.OUTPUT else "Input tokens/s"] = figures.main_rate
    tiles |= {"Goodput, requests/s": Rate.GOODPUT} if report.slo else {"Requests/s": Rate.REQUESTS}
    return {name: figure(figures, metric) for name, metric in tiles.items() if figures.has(metric.quantity)}


def _chart_sections(report: Report, charts: RunCharts, more: Sequence[Block]) -> list[Block]:
    sides, which = {"": charts}, plots.FIRST_RUN if charts.runs > 1 else ""
    conversations = []
    if report.session_split_ms:
        conversations.append(plots.shares("Where the average conversation's time went", _activities(report)))
    if charts.conversation:
        conversations.append(plots.waterfall(charts.conversation))
    return [
        Section("Latency", [Row(plots.distributions(sides))], plots.DISTRIBUTIONS),
        *more,
        Section("Conversations", conversations, _SESSIONS),
        Section("Over time", [plots.over_time(sides, None if which else report.steady)], which),
        Section("Requests", [Row([plots.timeline(charts.timeline), plots.ttft_by_prompt(sides)])], which),
    ]
