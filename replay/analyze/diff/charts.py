"""What a diff's charts show."""

import numpy as np

from replay.analyze.charts import RunCharts, Sample, run_charts, sample_of
from replay.analyze.diff.document import Diff
from replay.analyze.metrics import Latency


def diff_charts(diff: Diff) -> tuple[RunCharts, RunCharts, dict[Latency, Sample]]:
    """Each side's charts, and for each latency a sample of pairs with the fields `a`, `b` and `request_id`."""
    paired = {}
    if pairs := diff.pairs:
        for name in pairs.a:
            columns = [pairs.a[name], pairs.b[name], pairs.requests["request_id"]]
            records = np.rec.fromarrays(columns, names="a,b,request_id")  # type: ignore[call-overload]
            paired[name] = sample_of(records, (pairs.a[name] >= 0) & (pairs.b[name] >= 0))
    a, b = (run_charts([run.file for run in side.runs], side.runs[0].requests) for side in (diff.a, diff.b))
    return a, b, paired
