"""A finished diff, what it says in words, and its JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from replay.analyze.caveats import Caveat
from replay.analyze.diff.gate import Gate
from replay.analyze.diff.pairs import Pairs
from replay.analyze.diff.side import Side
from replay.analyze.diff.verdicts import FEWEST_ROWS, FEWEST_RUNS, Change, Method, Verdict, losing_side, method_for
from replay.analyze.metrics import Metric
from replay.analyze.slo import Slo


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
    def conclusion(self) -> str:
        sentences = [_finding(self.changes)]
        if loser := losing_side(self.a, self.b):
            sentences.append(f"{loser.label} lost more of its requests, so it cannot win.")
        if any(warning.side or isinstance(warning.code, Difference) for warning in self.warnings):
            sentences.append("Read the warnings before you trust this.")
        return " ".join(sentences)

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
            "metrics": {metric.key: msgspec.to_builtins(each) for metric, each in self.changes.items()},
            "gate": self.gate and self.gate.as_json(),
            "lost_more": loser and loser.name,
            "pairs": self.pairs and self.pairs.as_json(),
            **{side.name: side.as_json() for side in (self.a, self.b)},
            "notes": self.notes,
        }


def _finding(changes: dict[Metric, Change]) -> str:
    clear = {metric: each for metric, each in changes.items() if each.verdict is not Verdict.UNCLEAR}
    claims = []
    for verdict in Verdict.WORSE, Verdict.BETTER:
        moved = [(metric, each) for metric, each in clear.items() if each.headline and each.verdict is verdict]
        if moved:
            claims.append(f"{verdict} in {_listed([f'{metric.label} ({each.change:+.1%})' for metric, each in moved])}")
    if claims:
        return f"B is {', but '.join(claims)}."
    if all(each.low is None for each in changes.values() if each.headline):
        return f"There is too little to tell: a verdict needs {FEWEST_ROWS} requests that succeeded on both sides."
    if clear:  # or the table would contradict this sentence
        return f"No headline metric clearly differs, but see {_listed([metric.label for metric in clear][:3])}."
    return "There is no clear difference between A and B."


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
    for note in dict.fromkeys(diff.a.findings.notes + diff.b.findings.notes):
        yield f"{' and '.join(side.label for side in sides if note in side.findings.notes)}: {note}"
