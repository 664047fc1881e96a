"""The whole explanation of one run, and its JSON."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.explain import words
from replay.analyze.explain.fit import CacheFit, fit_cache
from replay.analyze.explain.tail import Tail, slow_tail
from replay.analyze.explain.timings import Timings, read_timings
from replay.analyze.report import Report, run_report
from replay.analyze.runs import open_runs
from replay.errors import InputError
from replay.trace.read import TraceFile

_NOTABLE_WAIT = 1.05  # p99 TTFT with the wait, over p99 TTFT without


@dataclass(frozen=True)
class Explanation:
    report: Report
    run: Timings
    median_ms: float | None  # as everywhere here, of TTFT from when a request was due
    p99_ms: float | None
    tail: Tail | None
    cache: CacheFit
    notes: list[str]

    @property
    def conclusion(self) -> str:
        return words.tail_conclusion(self.tail, self.median_ms, self.p99_ms)

    @property
    def culprits_conclusion(self) -> str | None:
        return words.culprits_conclusion(self.tail.blame) if self.tail else None

    @property
    def cache_conclusion(self) -> str:
        figures, servers = self.report.figures, len(np.unique(self.run.server))
        return words.cache_conclusion(self.cache, figures.cache_hit_rate, figures.ideal_cache_hit_rate, servers)

    @property
    def hit_rate_at_twice(self) -> float | None:
        hit_rate, gain = self.report.figures.cache_hit_rate, self.cache.gain_at_twice
        return None if hit_rate is None or gain is None else hit_rate + gain

    def as_json(self) -> dict[str, Any]:
        tail, cache, figures = self.tail, self.cache, self.report.figures
        culprits = tail.blame.culprits if tail else []
        return {
            "path": self.report.path,
            "conclusion": " ".join(filter(None, (self.conclusion, self.culprits_conclusion))),
            "requests": len(self.run),
            "median_ttft_ms": self.median_ms,
            "p99_ttft_ms": self.p99_ms,
            "tail_requests": tail.requests if tail else 0,
            "tail_from_ms": tail and tail.from_ms,
            "causes": [{"cause": cause.value, "share": share} for cause, share in tail.shares.items()] if tail else [],
            "culprits": [each.request_id for each in culprits],
            "culprit_details": list(map(asdict, culprits)),
            "delayed_requests": tail.blame.delayed if tail else 0,
            "stalled_streams": tail.blame.stalled if tail else 0,
            "p99_ttft_without_culprits_ms": tail and tail.blame.p99_without_ms,
            "slowest": [
                asdict(each) | {"cause": each.cause.value, "reason": words.reason(each)}
                for each in (tail.slowest if tail else [])
            ],
            "cache_conclusion": self.cache_conclusion,
            "cache_finding": cache.finding.value,
            "cache_hit_rate": figures.cache_hit_rate,
            "ideal_cache_hit_rate": figures.ideal_cache_hit_rate,
            "effective_cache_tokens": cache.tokens,
            "least_cache_tokens": cache.least_tokens,
            "most_cache_tokens": cache.most_tokens,
            "cache_hit_rate_at_twice": self.hit_rate_at_twice,
            "cache_curve": list(map(asdict, cache.curve)),
            "warnings": [each.as_json() for each in self.report.findings.warnings],
            "notes": self.notes,
        }


def explain(path: str | Path) -> Explanation:
    first, *others = open_runs(path)
    if others:
        raise InputError(
            f"{path} holds {len(others) + 1} runs, and each has its own tail. Name one, like {first.path}."
        )
    return explain_run(first, run_report(first, None))


def explain_run(file: TraceFile, report: Report) -> Explanation:
    """`report` is that file's."""
    run = read_timings(file)
    cache = fit_cache(file, run)
    if not len(run):
        return Explanation(report, run, None, None, None, cache, [])
    median, p99 = np.percentile(run.felt, [50, 99]).tolist()
    tail, notes = slow_tail(run), [words.INFERRED, *cache.notes]
    if p99 > _NOTABLE_WAIT * (from_send := np.percentile(run.first - run.sent, 99)) + 1:
        notes.append(
            f"TTFT counts from when a request was due. From its send, as in the report, p99 is {from_send:,.0f} ms."
        )
    if left_out := report.figures.failed:
        notes.append(f"The {left_out:,} failed requests are left out, though they too may have held others up.")
    if tail and np.isnan(run.cached).all() and run.reusable.any():
        notes.append("Without `cached_tokens` a cache miss cannot be seen, so its time falls under another cause.")
    return Explanation(report, run, median, p99, tail, cache, notes)
