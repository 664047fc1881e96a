"""`--max-regression`: limits that make a diff fail."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replay.analyze.diff.verdicts import METRICS, Change, Reason, Verdict
from replay.analyze.metrics import Metric, Rate
from replay.errors import InputError, setting

_LIMIT = re.compile(r"\s*(\w+)\s*=\s*(\d+\.?\d*|\.\d+)\s*%\s*")


@dataclass(frozen=True)
class Gate:
    limits: dict[Metric, float]
    tripped: list[str]  # why it failed
    unjudged: list[str]  # the limits that there was too little to test

    def as_json(self) -> dict[str, Any]:
        limits = {metric.key: limit for metric, limit in self.limits.items()}
        return {"limits": limits, "passed": not self.tripped, "tripped": self.tripped, "unjudged": self.unjudged}


def parse_limits(texts: Iterable[str], has_slo: bool) -> dict[Metric, float]:
    limits: dict[Metric, float] = {}
    metrics, flag = {metric.key: metric for metric in METRICS}, setting("max_regression")
    for text in (part for each in texts for part in each.split(",")):
        if not (match := _LIMIT.fullmatch(text)):
            raise InputError(f"{flag} {text!r} is not KEY=PERCENT%. Write it as p99_ttft_ms=5%.")
        metric, limit = metrics.get(match[1]), float(match[2]) / 100
        if metric is Rate.GOODPUT and not has_slo:
            raise InputError(f"{flag} request_goodput needs an objective. Add {setting('slo')}.")
        if metric is None:
            near = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(match[1], metrics, 1))
            raise InputError(
                f"{flag}: diff does not compare {match[1]}. {near}"
                "The keys are {mean,median,p90,p95,p99}_{ttft,tpot,itl,e2el,wait}_ms, "
                "{request,output,total_token}_throughput and request_goodput."
            )
        limits[metric] = min(limit, limits.get(metric, limit))
    return limits


def apply_limits(limits: dict[Metric, float], changes: Mapping[Metric, Change], b_lost_more: bool) -> Gate:
    tripped = ["B lost more of its requests than A, and may have lost the slow ones"] if b_lost_more else []
    unjudged = []
    for metric, limit in limits.items():
        each = changes[metric]
        if each.b is None:
            tripped.append(f"B has no {metric.key}")
        elif each.verdict is Verdict.WORSE and (worse_by := abs(each.change or 0)) > limit:
            tripped.append(f"{metric.key} is worse by {worse_by:.1%}, over the limit of {limit * 100:g}%")
        elif each.a and not each.b and isinstance(metric, Rate):
            tripped.append(f"{metric.key} fell to zero")
        elif each.low is None or each.reason is Reason.A_LOST:
            unjudged.append(f"{metric.key} ({each.reason})")
    return Gate(limits, tripped, unjudged)
