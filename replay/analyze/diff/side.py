"""One side of a diff: each run's figures over the requests compared, and those figures resampled."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

from replay.analyze.diff.statistics import BLOCKS, geometric_mean
from replay.analyze.diff.tasks import Tasks
from replay.analyze.distribution import QUANTILES, statistics_of
from replay.analyze.metrics import Integers, Latency, Metric, Rate
from replay.analyze.report import Figures, Findings, Grouping, Report, latencies_of, pooled
from replay.analyze.requests import Requests
from replay.analyze.sessions import Phase
from replay.trace.outcome import Status
from replay.trace.read import TraceFile

FEWEST_ROWS = 2 * BLOCKS  # for an interval
COMPARED_LATENCIES = [latency for latency in Latency if latency is not Latency.LAG]


class Totals(NamedTuple):
    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int


class HitRates(NamedTuple):
    cache_hit_rate: float | None
    ideal_cache_hit_rate: float | None

    @classmethod
    def of(cls, runs: list[Figures]) -> Self:
        """Each is the mean of the runs', if all have one."""
        shares = ([getattr(run, name) for run in runs] for name in cls._fields)
        return cls(*(None if None in each else fmean(each) for each in shares))


@dataclass(frozen=True)
class Run:
    file: TraceFile
    report: Report
    requests: Requests
    compared: Integers  # the rows whose latencies are compared, in order of time
    tasks: Tasks

    @cached_property
    def figures(self) -> Figures:
        """The report's, with the latencies taken over the compared requests only."""
        figures, latencies = self.report.figures, self.report.figures.latencies
        if len(self.compared) != figures.completed:
            latencies = latencies_of(self.file, np.isin(np.arange(self.file.num_rows), self.compared))
        return replace(figures, latencies=latencies | {Latency.SESSION: statistics_of(self.tasks.total_ms)})

    def samples(self, metric: Metric) -> int:
        """How many requests it rests on. One reply's many gaps are not independent, so they count as one."""
        if isinstance(metric, Rate):
            return self.figures.completed
        return self.figures.latencies[Latency.TPOT if metric.latency is Latency.ITL else metric.latency].count

    def owed(self) -> int:
        """The requests that reached the server, and the unsent too if anything but its duration stopped it."""
        findings = self.report.findings
        not_due = 0 if findings.broken_off else findings.statuses[Status.UNSENT]
        return findings.requests - findings.statuses[Status.CLIENT_ERROR] - not_due


@dataclass(frozen=True)
class Side:
    name: str  # `a` or `b`
    path: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.name.upper()

    @cached_property
    def findings(self) -> Findings:
        return pooled([run.report.findings for run in self.runs])

    @cached_property
    def totals(self) -> Totals:
        figures = (run.report.figures for run in self.runs)
        counts = [(each.completed, each.failed, each.input_tokens, each.output_tokens) for each in figures]
        return Totals(*np.sum(counts, axis=0).tolist())

    def values(self, metric: Metric) -> list[float]:
        """Of each run, or none unless all have one."""
        values = [value for run in self.runs if (value := run.figures.value(metric)) is not None]
        return values if len(values) == len(self.runs) else []

    def value(self, metric: Metric) -> float | None:
        values = self.values(metric)
        return (geometric_mean(values) if min(values) > 0 else sum(values) / len(values)) if values else None

    @property
    def phases(self) -> dict[Phase, float]:
        """The mean ms of each part of a conversation."""
        known = [run.tasks.phases for run in self.runs if run.tasks.phases]
        return {phase: round(fmean(each[phase] for each in known), 6) for phase in Phase if known}

    @property
    def compared_tokens_in(self) -> float:
        """In its first run; at least 1."""
        return max(float(self.runs[0].requests.records["tokens_in"][self.runs[0].compared].sum()), 1)

    @property
    def hit_rates(self) -> HitRates:
        return HitRates.of([run.report.figures for run in self.runs])

    @property
    def hit_rates_by_turn(self) -> dict[str, HitRates]:
        runs = [run.report.groups[Grouping.TURN] for run in self.runs]
        return {turn: HitRates.of([each[turn] for each in runs if turn in each]) for turn in runs[0]}

    def runs_for_an_interval(self, metric: Metric) -> int:
        return math.ceil(FEWEST_ROWS / max(self.runs[0].samples(metric), 1))

    @property
    def load_spoilt(self) -> bool:
        """By the client's fault, the server got less load than was asked for, in half of the runs or more."""
        return 2 * sum(run.report.findings.load_spoilt for run in self.runs) >= len(self.runs)

    def lateness_ms(self, statistic: str, per_token: bool) -> float:
        """How late the client sent and read, as this statistic over the requests. 0 if it was too little to matter."""

        def of(run: Run) -> float:
            records = run.requests.records[run.compared]
            if not (run.report.findings.client_spoilt and len(records)):
                return 0
            late_ms = np.nan_to_num(records["lag"]) + np.nan_to_num(records["stamp_error"])
            late_ms /= np.maximum(records["tokens_out"] - 1, 1) if per_token else 1
            return float(late_ms.mean() if statistic == "mean" else np.quantile(late_ms, QUANTILES[statistic]))

        return sum(map(of, self.runs)) / len(self.runs)

    def lost_share(self) -> float:
        owed = sum(run.owed() for run in self.runs)
        return 1 - self.totals.completed / owed if owed else 1

    def as_json(self) -> dict[str, Any]:
        paths = [run.report.path for run in self.runs]
        by_turn = {turn: each._asdict() for turn, each in self.hit_rates_by_turn.items()}
        cache = {**self.hit_rates._asdict(), "by_turn": by_turn}
        return {"path": self.path, "runs": paths, **self.totals._asdict(), **cache, **self.findings.as_json()}
