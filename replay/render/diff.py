"""The view of a diff. It leads with what changed."""

from collections.abc import Iterator
from pathlib import Path

from replay.analyze.charts import RunCharts
from replay.analyze.diff import (
    DRIFT,
    FEWEST_ROWS,
    FEWEST_RUNS,
    MOST_RUNS_NEEDED,
    Change,
    Diff,
    Gate,
    Ground,
    Method,
    Pairs,
    Reason,
    Ruling,
    Side,
    Slowdown,
    State,
    Verdict,
)
from replay.analyze.findings import warnings_in
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.sessions import Activity
from replay.render import diff_plots, plots
from replay.render.blocks import (
    NONE,
    WEAK,
    WEAK_NOTE,
    Block,
    Facts,
    Row,
    Section,
    Table,
    Text,
    View,
    change,
    listed,
    number,
    percent,
)
from replay.render.findings import doubts_of
from replay.render.junit import CaseOutcome, Check
from replay.render.report import ACTIVITIES, account_line, cache_line, describe, errors_table, faults_line
from replay.render.slo import standing_words
from replay.units import counted

_USUAL_LATENCIES = Latency.TTFT, Latency.TTFA, Latency.TPOT, Latency.ITL, Latency.E2E, Latency.SESSION
_USUAL: tuple[Metric, ...] = (
    *(LatencyMetric(statistic, latency) for latency in _USUAL_LATENCIES for statistic in ("mean", "median", "p99")),
    *(Rate.REQUESTS, Rate.INPUT, Rate.OUTPUT, Rate.GOODPUT),
)
_EXCUSES: dict[object, str] = {  # for an `unclear` beside an interval that looks clear
    Reason.CLIENT: "client",
    Reason.ONE_RUN: "one run",
    Reason.A_LOST: "A lost more",
    Reason.B_LOST: "B lost more",
    Reason.BROKEN: "broken replies",
}
_UNITS: dict[Metric, str] = {rate: "req/s" if rate in (Rate.REQUESTS, Rate.GOODPUT) else "tok/s" for rate in Rate}
_WHERE = {
    Activity.THINKING: "between requests",
    Activity.WAITING: "in waiting to be sent",
    Activity.FIRST_TOKENS: "before the first token",
    Activity.DECODING: "in decoding",
}


def diff_view(diff: Diff, charts: tuple[RunCharts, RunCharts] | None = None, with_gate: bool = True) -> View:
    """A page adds each side's `charts`. In the terminal, the command itself says last how its gate went."""
    leading = leading_changes(diff)
    rest = {metric: each for metric, each in diff.telling.items() if metric in _USUAL and metric not in leading}
    blocks: list[Block] = [
        Text(gate_sentence(diff.gate) if diff.gate and with_gate else ""),
        Row([metrics_table("", leading), diff_plots.changes(leading, diff.method.band)]),
        Facts(_facts(diff)),
        Section(
            "More metrics",
            [metrics_table("The usual ones that are not shown above", rest), *map(Text, method_notes(diff))],
        ),
        *(_chart_sections(diff, *charts) if charts else []),
        Section("Details", [Row(_detail_tables(diff))]),
    ]
    subject = f"{Path(diff.a.path).name} and {Path(diff.b.path).name}"
    return View("diff", subject, conclusion(diff), doubts_of(diff.findings), blocks)


def leading_changes(diff: Diff) -> dict[Metric, Change]:
    """What changed, and then the other headline and gated metrics.

    A metric that is neither is there only if it changed, and no statistic of the same latency shows that already.
    """
    telling = diff.telling
    shown = {metric for metric, each in telling.items() if each.headline} | {*(diff.gate.limits if diff.gate else ())}

    def finding(metric: Metric) -> tuple[object, bool]:
        return Rate if isinstance(metric, Rate) else metric.latency, (diff.metrics[metric].change or 0) > 0

    told = {finding(metric) for metric in shown if _moved(diff.metrics[metric])}
    for metric in sorted(telling, key=lambda metric: getattr(metric, "statistic", "") != "median"):
        is_news = _moved(telling[metric]) and finding(metric) not in told
        if is_news or metric is Rate.GOODPUT:
            shown.add(metric)
            told.add(finding(metric))
    ordered = sorted((metric for metric in diff.metrics if metric in shown), key=lambda x: _rank(diff.metrics[x]))
    return {metric: diff.metrics[metric] for metric in ordered}


def _moved(each: Change) -> bool:
    return each.verdict is not Verdict.UNCLEAR or each.reason is Reason.ONE_RUN


def _rank(each: Change) -> tuple[int, bool]:
    return list(Verdict).index(each.verdict), not _moved(each)


def metrics_table(title: str, changes: dict[Metric, Change]) -> Table:
    rows = []
    for metric, each in changes.items():
        excuse = each.reason if each.is_spoiled else _EXCUSES.get(each.reason)
        rows.append(
            [
                f"{metric.label}{WEAK if each.weak else ''}, {_UNITS.get(metric, 'ms')}",
                *(number(each.a), number(each.b), change(each.change)),
                NONE if each.low is None else f"{change(each.low)} to {change(each.high)}",
                f"{each.verdict} ({excuse})" if excuse else each.verdict,
            ]
        )
    caption = WEAK_NOTE if not title and any(each.weak for each in changes.values()) else ""
    return Table(title, ["", "A", "B", "change", "95% interval", "verdict"], rows, (0, 5), caption)


def conclusion(diff: Diff) -> str:
    sentences = []
    if diff.broke_more:
        sentences.append(f"{diff.broke_more.upper()} has clearly more broken replies, so it cannot win.")
    if diff.gate and diff.gate.state is State.INCONCLUSIVE:
        sentences.append("The gate is inconclusive.")
    sentences += _claims(diff)
    sentences += _why_slower(diff)
    if diff.lost_more:
        sentences.append(f"{diff.lost_more.upper()} lost more of its requests, so it cannot win.")
    if warnings_in(diff.findings):
        sentences.append("Read the warnings before you trust this.")
    return " ".join(sentences)


def _claims(diff: Diff) -> Iterator[str]:
    """Without repeats, they are about those runs, and not about the servers."""
    repeated = diff.method is Method.WELCH
    these = "these two runs" if len(diff.a.runs) == len(diff.b.runs) == 1 else "these runs"
    headline = {metric: each for metric, each in diff.metrics.items() if each.headline}
    clear = [metric.label for metric, each in diff.telling.items() if each.verdict is not Verdict.UNCLEAR]
    excused = [metric.label for metric, each in headline.items() if each.reason is Reason.CLIENT]
    spoiled = [metric.quantity.label for metric, each in headline.items() if each.is_spoiled]
    happened = _with_changes({metric: each for metric, each in headline.items() if each.reason is Reason.ONE_RUN})
    claims = []
    for verdict in Verdict.WORSE, Verdict.BETTER:
        moved = {metric: each for metric, each in headline.items() if each.verdict is verdict}
        if moved:
            claims.append(f"{verdict} in {_with_changes(moved)}")
    if claims:
        subject = "B is" if repeated else f"In {these}, B was"
        yield f"{subject} {', but '.join(claims)}."
    elif all(each.low is None for each in headline.values()) and not spoiled:
        yield f"There is too little to tell: a verdict needs {FEWEST_ROWS} requests that succeeded on both sides."
        return
    elif happened:
        yield f"In {these}, B differed in {happened}."
    elif clear:  # or the table would contradict this sentence
        where = "" if repeated else f" in {these}"
        yield f"No headline metric clearly differs{where}, but see {listed(clear[:3])}."
    elif not excused and not spoiled:
        yield f"There is no clear difference between {'A and B' if repeated else these}."
    yield from _tasks_claim(diff)
    if spoiled:
        yield f"The sides cannot be compared in {listed([*dict.fromkeys(spoiled)])}."
    if excused:
        yield f"The client, and not a server, may have caused the change in {listed(excused)}."
    if clear and not repeated:
        yield "Runs of one server differ too, so confirm it with replay ab."
    elif happened:
        yield "Two runs of one server can differ as much, so that is no verdict: replay ab --runs 3 gives one."


def _why_slower(diff: Diff) -> Iterator[str]:
    if not diff.why:
        for side, other in (diff.a, diff.b), (diff.b, diff.a):
            preemptions = side.server_account.preemptions
            if preemptions and other.server_account.preemptions == 0:
                yield f"Only {side.label} ran out of KV cache, and preempted {counted(preemptions, 'request')}."
        return
    slower, other = (diff.a, diff.b) if diff.why.slower == diff.a.name else (diff.b, diff.a)
    own, others = slower.server_account, other.server_account
    match diff.why.cause:
        case Slowdown.PREEMPTION:
            over = f" in {len(slower.runs)} runs" if len(slower.runs) > 1 else ""
            against = f", against {others.preemptions:,}" if others.preemptions else ""
            cause = f"it ran out of KV cache and preempted {counted(own.preemptions or 0, 'request')}{over}{against}"
        case Slowdown.CACHE_MISS:
            cause = f"its prefix cache hit {percent(slower.hit_rate)}, against {percent(other.hit_rate)}"
        case Slowdown.QUEUE:
            cause = (
                f"requests spent {number(own.mean_queue_ms)} ms in its queue, against {number(others.mean_queue_ms)}"
            )
        case Slowdown.ACCEPTANCE:
            cause = (
                f"it accepted {number(own.acceptance_length)} tokens a step, against {number(others.acceptance_length)}"
            )
        case _:
            where = _WHERE[Activity.DECODING if diff.why.cause is Slowdown.DECODE else Activity.FIRST_TOKENS]
            yield f"No cause was observed; inferred from the timings, {slower.label} loses most {where}."
            return
    yield f"By the server's own count, {slower.label} is slower because {cause}."


def _with_changes(changes: dict[Metric, Change]) -> str:
    return listed([f"{metric.label} ({change(each.change)})" for metric, each in changes.items()]) if changes else ""


def _tasks_claim(diff: Diff) -> Iterator[str]:
    """How much sooner or later conversations finish, and in which of their parts."""
    each = diff.metrics[LatencyMetric("mean", Latency.SESSION)]
    is_too_few = each.reason is Reason.TOO_FEW and abs(each.change or 0) >= diff.method.least_change
    if not (diff.session_phases_ms and each.change and (_moved(each) or is_too_few)):
        return
    gains = {name: ((ms.b or 0) - (ms.a or 0)) * each.change for name, ms in diff.session_phases_ms.items()}
    most = max(gains, key=gains.__getitem__)
    is_streamed = diff.metrics[LatencyMetric("median", Latency.TTFT)].headline
    where = f", mostly {_WHERE[most]}" if gains[most] > sum(gains.values()) / 2 and is_streamed else ""
    finish = "finish" if diff.method is Method.WELCH and not is_too_few else "finished"
    by = f"{abs(each.change):.0%} {'later' if each.change > 0 else 'sooner'}"
    if each.change >= 1:
        by = f"in {1 + each.change:,.1f} times the time"
    yield f"Tasks {finish} {by} on B{where}{', though they are too few for a verdict' if is_too_few else ''}."


def method_notes(diff: Diff) -> Iterator[str]:
    runs = len(diff.a.runs), len(diff.b.runs)
    if diff.method is Method.WELCH:
        yield (
            f"Intervals are over {runs[0]} and {runs[1]} runs (Welch's t). A verdict needs significance after Holm's "
            f"correction, and a change of {diff.method.least_change:.0%} or more."
        )
    else:
        yield (
            f"{'Each side counts as one run' if max(runs) > 1 else 'There is one run a side'}, so intervals leave out "
            f"run-to-run variation, and a verdict needs the whole interval beyond a factor of {DRIFT:g}. To see less, "
            f"diff folders of {FEWEST_RUNS} or more runs each; `replay ab` makes them."
        )
    if not diff.pairs:
        yield "The sides share no set of successful requests to pair, so each side's figures are over its own."
    elif any(side.completed != diff.pairs.count * len(side.runs) for side in (diff.a, diff.b)):
        yield f"Latencies are over the {diff.pairs.count:,} requests that succeeded in every run of both sides."


def gate_sentence(gate: Gate) -> str:
    if gate.state is State.PASSED:
        return "The gate passed."
    why, needed = "; ".join(rulings_in(gate, gate.state)), gate.runs_needed
    if gate.state is State.FAILED:
        return f"The gate failed: {why}."
    if needed is None:
        return f"The gate is inconclusive: {why}."
    cure = f"About {needed} runs a side would decide; `replay ab --runs {needed}` makes them"
    if needed >= MOST_RUNS_NEEDED:
        cure = f"It would take {needed} runs a side or more: use a longer trace, a quieter machine or another limit"
    return f"The gate is inconclusive: {why}. {cure}."


def checks_of(diff: Diff) -> list[Check]:
    """One for each limit. Without a gate nothing can fail, and so nothing is said to have passed."""
    if not diff.gate:
        return [Check("gate", CaseOutcome.SKIPPED, f"There is no --max-regression. {conclusion(diff)}")]
    names = {Ground.B_LOST: "failed requests", Ground.B_BROKEN: "broken replies"}
    checks = []
    for each in diff.gate.rulings:
        name = names.get(each.ground, each.metric.key)
        if each.ground.state is State.PASSED:
            checks.append(
                Check(name, CaseOutcome.PASSED, f"{change(each.change.change)}, within {each.limit * 100:g}%")
            )
        elif each.ground.state is State.FAILED:
            checks.append(Check(name, CaseOutcome.FAILED, _ruling(each)))
        else:
            outcome = CaseOutcome.SKIPPED if diff.gate.passed else CaseOutcome.UNDECIDED
            checks.append(Check(name, outcome, f"inconclusive: {_ruling(each)}"))
    return checks


def error_check(diff: Diff, tolerated: float) -> Check:
    for side in diff.a, diff.b:
        failed = side.failed / (side.failed + side.completed)
        if failed > tolerated:
            said = f"{failed:.1%} of the requests of {side.path} failed, over --max-error-rate."
            return Check("error rate", CaseOutcome.FAILED, said)
    return Check("error rate", CaseOutcome.PASSED)


def rulings_in(gate: Gate, state: State) -> list[str]:
    return [_ruling(each) for each in gate.rulings if each.ground.state is state]


def _ruling(ruling: Ruling) -> str:
    key, each, limit = ruling.metric.key, ruling.change, f"{ruling.limit * 100:g}%"
    match ruling.ground:
        case Ground.REGRESSION:
            return f"{key} is worse by {abs(each.change or 0):.1%}, over the limit of {limit}"
        case Ground.B_LOST:
            return "B lost more of its requests than A, and may have lost the slow ones"
        case Ground.B_BROKEN:
            return "B has clearly more broken replies than A"
        case Ground.B_HAS_NONE:
            return f"B has no {key}"
        case Ground.ZERO_ON_ONE_SIDE:
            return f"{key} {'rose from' if each.b else 'fell to'} zero"
        case Ground.SPOILED:
            return f"{key} (spoiled by {each.reason})"
        case Ground.A_HAS_NONE:
            return f"{key} (A has none)"
        case Ground.A_LOST:
            return f"{key} ({Reason.A_LOST})"
        case Ground.CLIENT:
            return f"{key} ({Reason.CLIENT})"
        case Ground.NO_INTERVAL if ruling.looks_within or each.change is None:
            return f"{key} ({each.reason})"
        case Ground.NO_INTERVAL:
            return f"{key} ({change(each.change)} against a limit of {limit}, but {each.reason})"
        case _:
            interval = f"in an interval of {change(each.low)} to {change(each.high)}"
            one_run = f", but {each.reason}" if each.reason is Reason.ONE_RUN else ""
            return f"{key} ({change(each.change)}, {interval}, against a limit of {limit}{one_run})"


def _facts(diff: Diff) -> dict[str, str]:
    lines = {}
    for side in diff.a, diff.b:
        output = "" if Rate.INPUT in diff.telling else f" and {side.total_output_tokens:,} output"
        run = describe(side.path, len(side.runs), side.audit.metadata.settings)
        tokens = f"{side.total_input_tokens:,} input{output} tokens"
        lines[side.label] = f"{run}: {side.completed:,} ok, {side.failed:,} failed, {tokens}"
    of_a, of_b = _side_facts(diff.a), _side_facts(diff.b)
    for label in of_a:
        if of_a[label] == of_b[label]:
            own = {f"{label} A, B": of_a[label]}
        else:
            own = {f"{label} A": of_a[label], f"{label} B": of_b[label]}
        lines |= {name: text for name, text in own.items() if text}
    if diff.pairs and diff.pairs.outputs_compared:
        lines["Outputs"] = f"{diff.pairs.outputs_differ:,} of {diff.pairs.outputs_compared:,} differ"
    return lines


def _side_facts(side: Side) -> dict[str, str]:
    """Each is empty if there is nothing to say."""
    hit, ideal = side.hit_rates.cache_hit_rate, side.hit_rates.ideal_cache_hit_rate
    return {
        "Cache": cache_line(hit, ideal, side.audit.cache) if hit or ideal else "",
        "Server": account_line(side.server_account),
        "Broken": faults_line(side.audit.output_faults),
        "SLO": standing_words(side.slo_limits) if side.slo_limits else "",
    }


def _chart_sections(diff: Diff, a: RunCharts, b: RunCharts) -> list[Block]:
    sides, which = {"A": a, "B": b}, plots.FIRST_RUN if max(a.runs, b.runs) > 1 else ""
    samples = diff.pairs.samples if diff.pairs else {}
    scatters = [diff_plots.paired(latency, sample) for latency, sample in samples.items() if sample.of]
    over_time = [plots.over_time(sides), plots.ttft_by_prompt(sides)]
    return [
        Section("Latency", [Row(plots.distributions(sides))], plots.DISTRIBUTIONS),
        Section("Request by request", [Row(scatters)], "Each point is a request. Above the line, B was slower."),
        Section("Over time and by prompt", over_time, f"A is blue and B is orange. {which}"),
    ]


def _detail_tables(diff: Diff) -> list[Table]:
    activities = [
        [ACTIVITIES[name], number(ms.a), number(ms.b), f"{(ms.b or 0) - (ms.a or 0):+z,.0f}"]
        for name, ms in diff.session_phases_ms.items()
    ]
    a, b = diff.a.by_turn, diff.b.by_turn
    hit_rates = [
        [turn, *map(percent, (a[turn].cache_hit_rate, b[turn].cache_hit_rate, a[turn].ideal_cache_hit_rate))]
        for turn in a
        if turn in b and (a[turn].cache_hit_rate, b[turn].cache_hit_rate) != (None, None)
    ]
    return [
        Table("Where a conversation's time went (mean, ms)", ["", "A", "B", "B - A"], activities),
        Table("Cache hit rate by turn", ["turn", "A", "B", "ideal"], hit_rates),
        *(_pair_tables(diff, diff.pairs) if diff.pairs else []),
        *(errors_table(f"Failures of {side.label}", side.audit.errors) for side in (diff.a, diff.b)),
    ]


def _pair_tables(diff: Diff, pairs: Pairs) -> list[Table]:
    known = [latency for latency, sample in pairs.samples.items() if sample.of]
    where = [
        [
            "" if index else kind.replace("_", " "),
            each.group,
            f"{each.count:,}",
            *(change(each.changes[x]) for x in known),
        ]
        for kind, groups in pairs.by.items()
        if len(groups) > 1
        for index, each in enumerate(groups)
    ]
    timed = [x for x in (Latency.TTFT, Latency.E2E) if LatencyMetric("mean", x) in diff.telling]
    generates = Rate.OUTPUT in diff.telling
    movers = []
    for each in pairs.moved_most:
        lengths = [each.input_tokens, each.output_tokens] if generates else [each.input_tokens]
        times = [each.ttft_ms if latency is Latency.TTFT else each.e2el_ms for latency in timed]
        counts = [NONE if tokens is None else f"{tokens:,}" for tokens in lengths]
        movers.append([str(each.request_id), *counts, *(number(ms) for both in times for ms in (both.a, both.b))])
    sizes = ["in", "out"] if generates else ["in"]
    return [
        Table(
            "Where it changed (median change of a request)",
            ["by", "", "requests", *(latency.label for latency in known)],
            where,
            (0, 1),
        ),
        Table(
            "Requests that moved most, ms",
            ["request", *sizes, *(f"{latency.label} {side}" for latency in timed for side in "AB")],
            movers,
            (),
        ),
    ]
