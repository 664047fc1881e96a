"""The whole explanation of one run."""

from pathlib import Path

import msgspec
import numpy as np

from replay.analyze.account import ServerAccount
from replay.analyze.cache import CurvePoint
from replay.analyze.document import Hidden
from replay.analyze.explain.causes import Cause
from replay.analyze.explain.culprits import Culprit
from replay.analyze.explain.fit import Fit, fit_cache
from replay.analyze.explain.tail import Slow, Tail, slow_tail
from replay.analyze.explain.timings import Timings
from replay.analyze.findings import Finding, warnings_in
from replay.analyze.report import Report, report_of
from replay.analyze.run import Run
from replay.analyze.runs import result_paths
from replay.errors import InputError

_NOTABLE_WAIT = 1.05  # p99 TTFT with the wait, over p99 TTFT without: from here it visibly differs from the report's


class Inferred(Finding, frozen=True):
    """The shares and sizes are inferred from timings."""

    observed: bool  # the server gave its own account beside them


class WaitIncluded(Finding, frozen=True):
    p99_from_send_ms: float


class MissesUnseen(Finding, frozen=True):
    """The prompts repeat, and the server does not say what it had cached."""


class Share(msgspec.Struct, frozen=True):
    cause: Cause
    share: float


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """Its TTFT counts from when a request was due."""

    path: str
    requests: int
    median_ttft_ms: float | None
    p99_ttft_ms: float | None
    tail_requests: int
    tail_from_ms: float | None
    causes: list[Share]
    culprits: list[int]
    culprit_details: list[Culprit]
    delayed_requests: int
    stalled_streams: int
    p99_ttft_without_culprits_ms: float | None
    slowest: list[Slow]
    cache_finding: Fit
    cache_hit_rate_lost_to_routing: float | None
    cache_hit_rate: float | None
    ideal_cache_hit_rate: float | None
    effective_cache_tokens: int | None
    least_cache_tokens: int | None
    most_cache_tokens: int | None
    cache_hit_rate_at_twice: float | None
    cache_curve: list[CurvePoint]
    server_account: ServerAccount
    report: Hidden[Report]
    timings: Hidden[Timings]
    tail: Hidden[Tail | None]
    findings: Hidden[list[Finding]]  # the report's warnings, and its own notes


def explain_result(path: str | Path) -> Explanation:
    first, *others = result_paths(path)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} runs, and each has its own tail. Name one, like {first}.")
    run = Run.read(first)
    return explain(run, report_of(run))


def explain(run: Run, report: Report) -> Explanation:
    """`report` is that run's."""
    cache = fit_cache(run)
    timings, findings = Timings.of(run), warnings_in(report.audit.findings)
    account = report.server_account
    median = p99 = tail = None
    if len(timings):
        median, p99 = np.percentile(timings.felt, [50, 99]).tolist()
        tail = slow_tail(timings)
        findings += [Inferred(account.preemptions is not None or account.mean_queue_ms is not None), *cache.findings]
        from_send = float(np.percentile(timings.first - timings.sent, 99))
        if p99 > _NOTABLE_WAIT * from_send + 1:
            findings.append(WaitIncluded(from_send))
        if tail and cache.fit is Fit.NOT_REPORTED and timings.reusable.any():
            findings.append(MissesUnseen())
    hit_rate, culprits = report.figures.cache_hit_rate, tail.blame.culprits if tail else []
    at_twice = None
    if hit_rate is not None and cache.gain_at_twice is not None:
        at_twice = hit_rate + cache.gain_at_twice
    return Explanation(
        path=report.path,
        requests=len(timings),
        median_ttft_ms=median,
        p99_ttft_ms=p99,
        tail_requests=tail.requests if tail else 0,
        tail_from_ms=tail.from_ms if tail else None,
        causes=[Share(*each) for each in tail.shares.items()] if tail else [],
        culprits=[each.request.request_id for each in culprits],
        culprit_details=culprits,
        delayed_requests=tail.blame.delayed if tail else 0,
        stalled_streams=tail.blame.stalled if tail else 0,
        p99_ttft_without_culprits_ms=tail.blame.p99_without_ms if tail else None,
        slowest=tail.slowest if tail else [],
        cache_finding=cache.fit,
        cache_hit_rate_lost_to_routing=cache.lost_to_routing,
        cache_hit_rate=hit_rate,
        ideal_cache_hit_rate=report.figures.ideal_cache_hit_rate,
        effective_cache_tokens=cache.tokens,
        least_cache_tokens=cache.least_tokens,
        most_cache_tokens=cache.most_tokens,
        cache_hit_rate_at_twice=at_twice,
        cache_curve=cache.curve,
        server_account=account,
        report=report,
        timings=timings,
        tail=tail,
        findings=findings,
    )
