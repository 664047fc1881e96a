"""The figures of a set of requests, under the keys of `vllm bench serve`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.analyze.distribution import Distribution, is_weak
from replay.analyze.metrics import Mask, Rows
from replay.analyze.slo import Slo

LATENCIES = ("ttft", "tpot", "itl", "e2el", "wait", "lag")


class Figures:
    """Give it the same rows with `add`, then call `end_reading`; repeat both until `settled`."""

    def __init__(self, latencies: Sequence[str], slo: Slo | None) -> None:
        self._slo = slo
        self._totals: Counter[str] = Counter()
        self._distributions = {name: Distribution() for name in latencies}
        self._first_reading = True

    @property
    def settled(self) -> bool:
        return all(distribution.settled for distribution in self._distributions.values())

    def add(self, rows: Rows, chosen: Mask) -> None:
        ok = chosen & rows.ok
        for name, distribution in self._distributions.items():
            if not distribution.settled:
                distribution.add(rows.samples(name, ok))
        if self._first_reading:
            self._totals.update(
                completed=int(ok.sum()),
                failed=int(rows.failed[chosen].sum()),
                good=int(rows.meets(self._slo)[chosen].sum()) if self._slo else 0,
                tokens_in=int(np.sum(rows.tokens_in, where=ok)),
                tokens_out=int(np.sum(rows.tokens_out, where=ok)),
            )

    def end_reading(self) -> None:
        self._first_reading = False
        for distribution in self._distributions.values():
            distribution.end_reading()

    def as_dict(self, duration_s: float) -> dict[str, Any]:
        totals = self._totals
        finished = totals["completed"] + totals["failed"]
        document: dict[str, Any] = {
            "completed": totals["completed"],
            "failed": totals["failed"],
            "error_rate": totals["failed"] / max(finished, 1),
            "duration": duration_s,
            "total_input_tokens": totals["tokens_in"],
            "total_output_tokens": totals["tokens_out"],
            "request_throughput": per_second(totals["completed"], duration_s),
            "request_goodput": per_second(totals["good"], duration_s) if self._slo else None,
            "output_throughput": per_second(totals["tokens_out"], duration_s),
            "total_token_throughput": per_second(totals["tokens_in"] + totals["tokens_out"], duration_s),
            "slo_attainment": totals["good"] / max(finished, 1) if self._slo else None,
        }
        weak = []
        for name, distribution in self._distributions.items():
            for statistic, value in distribution.statistics().items():
                document[key := f"{statistic}_{name}_ms"] = value
                if value is not None and is_weak(statistic, distribution.count):
                    weak.append(key)
        samples = {name: distribution.count for name, distribution in self._distributions.items()}
        return document | {"samples": samples, "weak": weak}


def per_second(total: float, duration_s: float) -> float | None:
    if not total:
        return 0.0
    return total / duration_s if duration_s > 0 else None
