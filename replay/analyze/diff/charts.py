"""What a diff's charts show."""

from pathlib import Path

import numpy as np

from replay.analyze.charts import RunCharts, Sample, run_charts, sample_of
from replay.analyze.diff.pairs import pair_up
from replay.analyze.requests import load_requests
from replay.analyze.runs import open_runs


def diff_charts(a: str | Path, b: str | Path) -> tuple[RunCharts, RunCharts, dict[str, Sample]]:
    """Each side's charts, and for each latency a sample of pairs with the fields `a`, `b` and `request_id`."""
    sides = open_runs(a), open_runs(b)
    loaded = [[load_requests(file) for file in files] for files in sides]
    paired = {}
    if pairs := pair_up(*loaded):
        for name in pairs.a:
            columns = [pairs.a[name], pairs.b[name], pairs.requests["request_id"]]
            records = np.rec.fromarrays(columns, names="a,b,request_id")  # type: ignore[call-overload]
            paired[name] = sample_of(records, (pairs.a[name] >= 0) & (pairs.b[name] >= 0))
    return run_charts(sides[0], loaded[0][0]), run_charts(sides[1], loaded[1][0]), paired
