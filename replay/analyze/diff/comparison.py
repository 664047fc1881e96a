"""Checks that two sides can be compared, and compares them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from replay.analyze.checks.cache import WarmCache
from replay.analyze.diff.cause import Why, why_slower
from replay.analyze.diff.gate import Gate, apply_limits, parse_limits
from replay.analyze.diff.pairs import Both, Pairs, describe_pairs, own_rows, paired_rows, timed_conversations
from replay.analyze.diff.side import Compared, Side
from replay.analyze.diff.verdicts import METRICS, Change, Contest, Method, judge
from replay.analyze.document import Hidden
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.report import report_of
from replay.analyze.run import Run
from replay.analyze.runs import check_repeats, read_runs
from replay.analyze.sessions import Activity
from replay.analyze.slo import Slo
from replay.analyze.spoils import spoiled
from replay.errors import InputError, setting
from replay.settings import Role

_TWINS = {Latency.TTFA: Latency.TTFT, Latency.SESSION: Latency.E2E}  # equal, without reasoning and without turns
_OTHER_PROMPTS = 0.1  # a salt changes the count by less


class DifferentRequests(Finding, frozen=True):
    code = Code.DIFFERENT_REQUESTS


class DifferentSchedule(Finding, frozen=True):
    code = Code.DIFFERENT_SCHEDULE
    between: tuple[str, str]
    arrivals: bool
    settings: list[str]


class DifferentSettings(Finding, frozen=True):
    code = Code.DIFFERENT_SETTINGS
    between: tuple[str, str]
    settings: list[str]


class BrokenReplies(Finding, frozen=True):
    code = Code.BROKEN_REPLIES
    ours: float
    theirs: float


class OtherPromptCounts(Finding, frozen=True):
    """B's chat template or tokenizer makes so much more of the same prompts."""

    more: float


class Diff(msgspec.Struct, frozen=True, kw_only=True):
    same_requests: bool
    same_schedule: bool
    method: Method
    slo: Slo | None
    metrics: dict[Metric, Change]
    gate: Gate | None
    lost_more: str | None
    broke_more: str | None
    why: Why | None
    pairs: Pairs | None
    session_phases_ms: dict[Activity, Both]
    a: Side
    b: Side
    findings: Hidden[list[Finding]]  # both sides', and those of the two together

    @property
    def telling(self) -> dict[Metric, Change]:
        """The changes but for those that mean nothing here, or only repeat another."""
        return {metric: each for metric, each in self.metrics.items() if self._tells(metric, each)}

    def _tells(self, metric: Metric, each: Change) -> bool:
        if isinstance(metric, Rate):
            only_input = self.metrics[Rate.INPUT].headline
            return metric not in ((Rate.OUTPUT, Rate.TOTAL) if only_input else (Rate.INPUT,))
        if (each.a, each.b) == (None, None):
            return False
        if metric.latency not in _TWINS:
            return True
        twin = self.metrics[LatencyMetric(metric.statistic, _TWINS[metric.latency])]
        return each.a not in (None, twin.a) or each.b not in (None, twin.b)


def diff_results(
    a: str | Path,
    b: str | Path,
    *,
    slo: str | None = None,
    max_regression: Iterable[str] = (),
    strict: bool = False,
    allow_different: bool = False,
) -> Diff:
    """Each is a result, or a folder of repeats."""
    objective = None if slo is None else Slo.parse(slo)
    limits = parse_limits(max_regression, objective is not None)
    sides = [(str(path), read_runs(path)) for path in (a, b)]
    return diff(sides[0], sides[1], slo=objective, limits=limits, strict=strict, allow_different=allow_different)


def diff(
    a: tuple[str, Sequence[Run]],
    b: tuple[str, Sequence[Run]],
    *,
    slo: Slo | None = None,
    limits: dict[Metric, float] | None = None,
    strict: bool = False,
    allow_different: bool = False,
) -> Diff:
    """Compares B with the baseline A. Each is a path and its runs. `slo` adds goodput to the metrics."""
    (path_a, runs_a), (path_b, runs_b) = a, b
    notes = check_repeats(runs_a) + check_repeats(runs_b)
    differences = [*_differences(runs_a, runs_b)]
    same_requests = DifferentRequests() not in differences
    if not same_requests and not allow_different:
        ours, theirs = (runs[0].hashes["requests_hash"][:8] for runs in (runs_a, runs_b))
        raise InputError(
            f"{path_a} and {path_b} hold different requests ({len(runs_a[0].requests):,} and "
            f"{len(runs_b[0].requests):,} rows; requests_hash {ours} and {theirs}), so a change could be the "
            f"workload's. Replay one trace on both sides, or pass {setting('allow_different', True)}."
        )

    # Latencies are compared over the requests that succeeded everywhere, so that failing a slow one gains nothing.
    runs = [*runs_a, *runs_b]
    reports, in_pairs = [report_of(run, slo) for run in runs], paired_rows(runs)
    conversations = timed_conversations(runs, paired=in_pairs is not None)
    rows = in_pairs or [own_rows(run) for run in runs]
    compared = [Compared(*each) for each in zip(runs, reports, rows, conversations, strict=True)]
    side_a, side_b = Side.of("a", path_a, compared[: len(runs_a)]), Side.of("b", path_b, compared[len(runs_a) :])

    findings = [msgspec.structs.replace(x, owner=side.label) for side in (side_a, side_b) for x in side.audit.findings]
    findings.sort(key=lambda finding: not isinstance(finding, WarmCache))  # it flatters a side more than any other
    doubts = spoiled(findings, side_a.audit.work, side_b.audit.work, slo)
    contest = Contest(side_a, side_b, in_pairs is not None, doubts)
    changes = judge(contest, [metric for metric in METRICS if slo or metric is not Rate.GOODPUT])
    if broken := contest.broken:
        shares = (side.audit.work.broken_replies for side in (broken, side_a if broken is side_b else side_b))
        findings.insert(0, BrokenReplies(*shares, owner=broken.label))

    pairs = None
    if in_pairs:
        of_a, of_b = runs_a[0].metadata.settings, runs_b[0].metadata.settings
        same_prompts = (of_a.salt, of_a.history) == (of_b.salt, of_b.history)
        pairs = describe_pairs(side_a, side_b, [latency for latency in Latency if latency in doubts], same_prompts)
        if same_requests:
            notes += _prompt_counts(side_a, side_b)
    before, after = side_a.activities(), side_b.activities()
    return Diff(
        same_requests=same_requests,
        same_schedule=not any(isinstance(each, DifferentSchedule) for each in differences),
        method=contest.method,
        slo=slo,
        metrics=changes,
        gate=apply_limits(limits, changes, contest, strict) if limits else None,
        lost_more=contest.loser.name if contest.loser else None,
        broke_more=contest.broken.name if contest.broken else None,
        why=None if differences else why_slower(side_a, side_b, changes),
        pairs=pairs,
        session_phases_ms={name: Both(before[name], after[name]) for name in before if after},
        a=side_a,
        b=side_b,
        findings=[*findings, *differences, *_other_settings(side_a, side_b), *notes],
    )


def _differences(a: Sequence[Run], b: Sequence[Run]) -> Iterator[Finding]:
    """The user chose these, so they spoil nothing."""
    if a[0].hashes["requests_hash"] != b[0].hashes["requests_hash"]:
        yield DifferentRequests()
    arrivals = {run.hashes["schedule_hash"] for run in a} != {run.hashes["schedule_hash"] for run in b}
    load = [*a[0].metadata.differences(b[0].metadata, Role.LOAD).values()]
    if arrivals or load:
        yield DifferentSchedule(("A", "B"), arrivals, load)


def _other_settings(a: Side, b: Side) -> list[Finding]:
    settings = a.audit.work_differences(b.audit)
    return [DifferentSettings(("A", "B"), settings)] if settings else []


def _prompt_counts(a: Side, b: Side) -> list[Finding]:
    """Within what a chat template explains, the count is a part of what the server costs, and so only worth a note."""
    if any(side.audit.has(code) for side in (a, b) for code in (Code.NO_USAGE, Code.PROMPT_MISMATCH)):
        return []
    more = b.audit.work.prompt_tokens / a.audit.work.prompt_tokens - 1
    return [OtherPromptCounts(more)] if abs(more) > _OTHER_PROMPTS else []
