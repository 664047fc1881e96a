"""One side of a diff: its runs, and each one's figures over the requests that are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import msgspec
import numpy as np

from replay.analyze.account import ServerAccount
from replay.analyze.checks import Audit, pooled
from replay.analyze.diff.statistics import BLOCKS, geometric_mean
from replay.analyze.distribution import QUANTILES
from replay.analyze.document import Hidden, IfAny, Inline
from replay.analyze.drift import Drift
from replay.analyze.figures import Figures
from replay.analyze.metrics import Floats, Integers, Latency, Metric, Rate, known
from replay.analyze.report import Report
from replay.analyze.run import Run
from replay.analyze.sessions import Activity, SessionTimes
from replay.analyze.standing import Standing, standings
from replay.analyze.steady import ThinWindow

FEWEST_ROWS = 2 * BLOCKS  # for an interval: a block of one request has no spread of its own
COMPARED_LATENCIES = [latency for latency in Latency if latency is not Latency.LAG]


@dataclass(frozen=True)
class Compared:
    """A run, and the part of it that is compared."""

    run: Run
    report: Report
    rows: Integers  # the requests, in order of time
    conversations: Integers | None  # likewise, among `run.sessions`; None if it has none

    def values(self, latency: Latency) -> Floats:
        """Of any latency but ITL, in order of time."""
        sessions = self.run.sessions
        if latency is not Latency.SESSION:
            return self.run.requests[self.rows].latency(latency)
        if isinstance(sessions, SessionTimes):
            return sessions.total[self.conversations]
        return np.empty(0) if sessions else known(self.values(Latency.E2E))

    @cached_property
    def figures(self) -> Figures:
        """The report's, with the latencies taken over the compared requests only."""
        figures, calculator = self.report.figures, self.report.calculator
        if len(self.rows) == figures.completed:
            return figures
        chosen = np.zeros(len(self.run.requests), bool)
        chosen[self.rows] = True
        others = (latency for latency in COMPARED_LATENCIES if latency is not Latency.ITL)
        latencies = {latency: calculator.statistics(latency, self.values(latency)) for latency in others}
        return figures.with_latencies(latencies | {Latency.ITL: calculator.gap_statistics([(self.run, chosen)])})

    def samples(self, metric: Metric) -> int:
        """How many requests it rests on. One reply's many gaps are not independent, so they count as one."""
        if isinstance(metric, Rate):
            return self.figures.completed
        return self._streams if metric.latency is Latency.ITL else self.figures.samples[metric.latency]

    @cached_property
    def _streams(self) -> int:
        return int((self.run.requests.events[self.rows] > 1).sum())

    def lateness_ms(self, statistic: str, per_token: bool) -> float:
        """How late the client sent and read, as this statistic over the requests. 0 if it was too little to matter."""
        if not (self.run.client.disturbed and len(self.rows)):
            return 0
        requests = self.run.requests[self.rows]
        late_ms = np.nan_to_num(requests.lag) + requests.stamp_error
        if per_token:
            late_ms /= np.maximum(requests.tokens_out - 1, 1)
        return float(late_ms.mean() if statistic == "mean" else np.quantile(late_ms, QUANTILES[statistic]))


class HitRates(msgspec.Struct, frozen=True):
    cache_hit_rate: float | None
    ideal_cache_hit_rate: float | None

    @classmethod
    def of(cls, runs: list[Figures]) -> Self:
        """Each is the mean of the runs', if all have one."""
        shares = ([getattr(run, name) for run in runs] for name in cls.__struct_fields__)
        return cls(*(None if None in each else fmean(each) for each in shares))


class Side(msgspec.Struct, frozen=True, kw_only=True):
    name: Hidden[str]  # `a` or `b`
    path: str
    runs: list[str]
    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int
    hit_rates: Inline[HitRates]
    by_turn: dict[str, HitRates]
    server_account: ServerAccount
    slo_limits: IfAny[list[Standing]]  # over all its runs
    audit: Inline[Audit]
    compared: Hidden[list[Compared]]

    @classmethod
    def of(cls, name: str, path: str, compared: Sequence[Compared]) -> Self:
        reports = [each.report for each in compared]
        figures, audit = [report.figures for report in reports], pooled([report.audit for report in reports])
        # A diff is of whole runs, so what is said of the steady window does not apply.
        findings = [each for each in audit.findings if not isinstance(each, ThinWindow | Drift)]
        slo, untrue = reports[0].slo, {quantity for report in reports for quantity in report.calculator.untrue}
        parts = [(each.run, each.run.owed) for each in compared]
        return cls(
            name=name,
            slo_limits=standings(slo, parts, untrue) if slo and not slo.is_plain else [],
            path=path,
            runs=[report.path for report in reports],
            completed=sum(each.completed for each in figures),
            failed=sum(each.failed for each in figures),
            total_input_tokens=sum(each.total_input_tokens for each in figures),
            total_output_tokens=sum(each.total_output_tokens for each in figures),
            hit_rates=HitRates.of(figures),
            by_turn={
                turn: HitRates.of([report.by_turn[turn] for report in reports if turn in report.by_turn])
                for turn in reports[0].by_turn
            },
            server_account=ServerAccount.of([each.run for each in compared]),
            audit=msgspec.structs.replace(audit, findings=findings),
            compared=list(compared),
        )

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def hit_rate(self) -> float | None:
        """Of the prefix cache: by the server's counters, or else by its replies."""
        counted = self.server_account.cache_hit_rate
        return self.hit_rates.cache_hit_rate if counted is None else counted

    def values(self, metric: Metric) -> list[float]:
        """Of each run, or none unless all have one."""
        values = [value for each in self.compared if (value := each.figures.values[metric]) is not None]
        return values if len(values) == len(self.compared) else []

    def value(self, metric: Metric) -> float | None:
        if not (values := self.values(metric)):
            return None
        return geometric_mean(values) if min(values) > 0 else fmean(values)

    def activities(self) -> dict[Activity, float]:
        """The mean ms of each part of a conversation; none where a conversation is one request."""
        timed = [
            (each.run.sessions, each.conversations)
            for each in self.compared
            if isinstance(each.run.sessions, SessionTimes)
            and each.conversations is not None
            and len(each.conversations)
        ]
        if not timed:
            return {}
        return {
            name: round(fmean(float(sessions.activities[name][chosen].mean()) for sessions, chosen in timed), 6)
            for name in Activity
        }

    def runs_for_an_interval(self, metric: Metric) -> int:
        return math.ceil(FEWEST_ROWS / max(self.compared[0].samples(metric), 1))

    def lateness_ms(self, statistic: str, per_token: bool) -> float:
        return fmean(each.lateness_ms(statistic, per_token) for each in self.compared)
