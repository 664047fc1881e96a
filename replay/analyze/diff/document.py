"""A finished diff, what it says in words, and its JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from replay.analyze.caveats import Caveat, Code
from replay.analyze.diff.gate import Gate, State
from replay.analyze.diff.pairs import Pairs
from replay.analyze.diff.side import FEWEST_ROWS, Side
from replay.analyze.diff.verdicts import FEWEST_RUNS, Change, Method, Reason, Verdict, losing_side, method_for
from replay.analyze.metrics import Latency, LatencyMetric, Metric, Rate
from replay.analyze.sessions import Phase
from replay.analyze.slo import Slo

_TWINS = {Latency.TTFA: Latency.TTFT, Latency.SESSION: Latency.E2E}  # equal, without reasoning and without turns
_OTHER_PROMPTS = 0.1  # a salt changes the count by less
_WHERE = {
    Phase.THINKING: "between requests",
    Phase.WAITING: "in waiting to be sent",
    Phase.FIRST_TOKENS: "before the first token",
    Phase.DECODING: "in decoding",
}


class Difference(StrEnum):
    REQUESTS = "different_requests"
    SCHEDULE = "different_schedule"
    SETTINGS = "different_settings"


@dataclass(frozen=True)
class SideCaveat(Caveat):
    side: str | None = None

    def as_json(self) -> dict[str, str | None]:
        return super().as_json() | {"side": self.side}


@dataclass(frozen=True)
class Diff:
    a: Side
    b: Side
    slo: Slo | None
    changes: dict[Metric, Change]
    gate: Gate | None
    pairs: Pairs | None
    warnings: list[SideCaveat]
    workload_notes: list[str]

    @property
    def method(self) -> Method:
        return method_for(self.a, self.b)

    @property
    def telling(self) -> dict[Metric, Change]:
        """The changes but for those that mean nothing here, or only repeat another."""

        def tells(metric: Metric, each: Change) -> bool:
            if isinstance(metric, Rate):
                only_input = self.changes[Rate.INPUT].headline
                return metric not in ((Rate.OUTPUT, Rate.TOTAL) if only_input else (Rate.INPUT,))
            twin = self.changes[LatencyMetric(metric.statistic, _TWINS.get(metric.latency, metric.latency))]
            repeats = twin is not each and all(own in (None, its) for own, its in ((each.a, twin.a), (each.b, twin.b)))
            return (each.a, each.b) != (None, None) and not repeats

        return {metric: each for metric, each in self.changes.items() if tells(metric, each)}

    @property
    def conclusion(self) -> str:
        sentences = ["The gate is inconclusive."] if self.gate and self.gate.state is State.INCONCLUSIVE else []
        sentences += _findings(self)
        if loser := losing_side(self.a, self.b):
            sentences.append(f"{loser.label} lost more of its requests, so it cannot win.")
        if self.warnings:
            sentences.append("Read the warnings before you trust this.")
        return " ".join(sentences)

    @property
    def phases(self) -> dict[Phase, tuple[float, float]]:
        a, b = self.a.phases, self.b.phases
        return {phase: (a[phase], b[phase]) for phase in a if b}

    @property
    def notes(self) -> list[str]:
        return [*_notes(self), *self.workload_notes]

    def as_json(self) -> dict[str, Any]:
        codes, loser = {warning.code for warning in self.warnings}, losing_side(self.a, self.b)
        return {
            "conclusion": self.conclusion,
            "same_requests": Difference.REQUESTS not in codes,
            "same_schedule": Difference.SCHEDULE not in codes,
            "warnings": [warning.as_json() for warning in self.warnings],
            "method": self.method.value,
            "slo": self.slo and str(self.slo),
            "metrics": {metric.key: each.as_json() for metric, each in self.changes.items()},
            "gate": self.gate and self.gate.as_json(),
            "lost_more": loser and loser.name,
            "pairs": self.pairs and self.pairs.as_json(),
            "session_phases_ms": {phase.value: {"a": a, "b": b} for phase, (a, b) in self.phases.items()},
            **{side.name: side.as_json() for side in (self.a, self.b)},
            "notes": self.notes,
        }


def _findings(diff: Diff) -> Iterator[str]:
    """Without repeats, they are about those runs, and not about the servers."""
    changes, repeated = diff.telling, diff.method is Method.WELCH
    these = f"these {'two ' if len(diff.a.runs) == len(diff.b.runs) == 1 else ''}runs"
    clear = {metric: each for metric, each in changes.items() if each.verdict is not Verdict.UNCLEAR}
    excused = [metric.label for metric, each in changes.items() if each.headline and each.reason is Reason.CLIENT]
    claims = []
    for verdict in Verdict.WORSE, Verdict.BETTER:
        moved = [(metric, each) for metric, each in clear.items() if each.headline and each.verdict is verdict]
        if moved:
            claims.append(f"{verdict} in {_listed([f'{metric.label} ({each.change:+.1%})' for metric, each in moved])}")
    if claims:
        yield f"{'B is' if repeated else f'In {these}, B was'} {', but '.join(claims)}."
    elif all(each.low is None for each in changes.values() if each.headline):
        yield f"There is too little to tell: a verdict needs {FEWEST_ROWS} requests that succeeded on both sides."
        return
    elif clear:  # or the table would contradict this sentence
        where = "" if repeated else f" in {these}"
        yield f"No headline metric clearly differs{where}, but see {_listed([metric.label for metric in clear][:3])}."
    elif not excused:
        yield f"There is no clear difference between {'A and B' if repeated else these}."
    yield from _tasks_finding(diff)
    if excused:
        yield f"The client, and not a server, may have caused the change in {_listed(excused)}."
    if clear and not repeated:
        yield "Runs of one server differ too, so confirm it with replay ab."


def _tasks_finding(diff: Diff) -> Iterator[str]:
    each = diff.changes[LatencyMetric("mean", Latency.SESSION)]
    is_sure, is_too_few = each.verdict is not Verdict.UNCLEAR, each.reason is Reason.TOO_FEW
    if not (diff.phases and each.change and (is_sure or (is_too_few and abs(each.change) >= diff.method.least_change))):
        return
    gains = {phase: (b - a) * each.change for phase, (a, b) in diff.phases.items()}
    most = max(gains, key=gains.__getitem__)
    is_clear = gains[most] > sum(gains.values()) / 2 and diff.changes[LatencyMetric("median", Latency.TTFT)].headline
    finish = "finish" if diff.method is Method.WELCH and is_sure else "finished"
    by = f"{abs(each.change):.0%} {'later' if each.change > 0 else 'sooner'}"
    yield (
        f"Tasks {finish} {by if each.change < 1 else f'in {1 + each.change:,.1f} times the time'} on B"
        f"{f', mostly {_WHERE[most]}' * is_clear}{', though they are too few for a verdict' * is_too_few}."
    )


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _notes(diff: Diff) -> Iterator[str]:
    least, sides, runs = diff.method.least_change, (diff.a, diff.b), (len(diff.a.runs), len(diff.b.runs))
    if diff.method is Method.WELCH:
        yield (
            f"Intervals are over {runs[0]} and {runs[1]} runs (Welch's t). A verdict needs significance after Holm's "
            f"correction, and a change of {least:.0%} or more."
        )
    else:
        yield (
            f"{'Each side counts as one run' if max(runs) > 1 else 'There is one run a side'}, so intervals leave out "
            f"run-to-run variation, and a verdict needs the whole interval beyond {least:.0%}. To include it, diff "
            f"folders of {FEWEST_RUNS} or more runs each; `replay ab` makes them."
        )
    if not diff.pairs:
        yield "The sides share no set of successful requests to pair, so each side's figures are over its own."
    elif any(run.report.figures.completed != diff.pairs.count for side in sides for run in side.runs):
        yield f"Latencies are over the {diff.pairs.count:,} requests that succeeded in every run of both sides."
    comparable = diff.pairs and not {each.code for each in diff.warnings} & {Difference.REQUESTS, Code.NO_USAGE}
    if comparable and abs(more := diff.b.compared_tokens_in / diff.a.compared_tokens_in - 1) > _OTHER_PROMPTS:
        yield (
            f"For the same requests B counted {abs(more):.0%} {'more' if more > 0 else 'fewer'} prompt tokens than A. "
            "Another chat template or tokenizer is other prefill work, which moves TTFT."
        )
    for note in dict.fromkeys(diff.a.findings.notes + diff.b.findings.notes):
        yield f"{' and '.join(side.label for side in sides if note in side.findings.notes)}: {note}"
