"""`--max-regression`: limits that make a diff fail."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from replay.errors import InputError

_LIMIT = re.compile(r"\s*(\w+)\s*=\s*(\d+\.?\d*|\.\d+)\s*%\s*")


def parse_limits(texts: Iterable[str], keys: Collection[str]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for text in (part for each in texts for part in each.split(",")):
        if not (match := _LIMIT.fullmatch(text)):
            raise InputError(f"--max-regression {text!r} is not KEY=PERCENT%. Write it as p99_ttft_ms=5%.")
        key, limit = match[1], float(match[2]) / 100
        if key == "request_goodput" and key not in keys:
            raise InputError("--max-regression request_goodput needs an objective. Add --slo.")
        if key not in keys:
            near = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(key, keys, 1))
            raise InputError(
                f"--max-regression: diff does not compare {key}. {near}"
                "The keys are {mean,median,p90,p95,p99}_{ttft,tpot,itl,e2el,wait}_ms, "
                "{request,output,total_token}_throughput and request_goodput."
            )
        limits[key] = min(limit, limits.get(key, limit))
    return limits


def apply_limits(
    limits: Mapping[str, float], metrics: Mapping[str, dict[str, Any]], b_lost_more: bool
) -> dict[str, Any]:
    """`tripped` says why the gate failed; `unjudged` names the limits that there was too little to test."""
    tripped = ["B lost more of its requests than A, and may have lost the slow ones"] if b_lost_more else []
    unjudged = []
    for key, limit in limits.items():
        metric = metrics[key]
        if metric["b"] is None:
            tripped.append(f"B has no {key}")
        elif metric["verdict"] == "worse" and abs(metric["change"]) > limit:
            tripped.append(f"{key} is worse by {abs(metric['change']):.1%}, over the limit of {limit * 100:g}%")
        elif metric["a"] and not metric["b"] and not key.endswith("_ms"):
            tripped.append(f"{key} fell to zero")
        elif metric["low"] is None or metric["reason"] == "A lost more requests":
            unjudged.append(f"{key} ({metric['reason']})")
    return {"limits": dict(limits), "passed": not tripped, "tripped": tripped, "unjudged": unjudged}
