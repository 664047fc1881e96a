"""One line a request, for a spreadsheet."""

import csv
import math
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch
from replay.analyze.metrics import Floats
from replay.analyze.slo import Slo
from replay.printable import printable

_STORED = (
    *("request_id", "session_id", "turn", "tag", "model", "status", "http_status", "finish_reason", "error"),
    *("input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens", "cached_tokens"),
    *("reasoning_tokens", "agent", "url"),
)
CSV_COLUMNS = (*_STORED, "pass", *METRIC_COLUMNS)
_TIMES = ("scheduled", "sent", "end")
_LATENCIES = ("wait", "lag", "ttft", "ttfa", "tpot", "e2el")


def write_csv(out: TextIO, runs: Mapping[str, Iterable[Batch]], slo: Slo | None) -> None:
    """Takes each run's name and its `CSV_COLUMNS`. A failed request keeps whatever times it reached."""
    header = [*_STORED, "pass", "events", *(f"{name}_s" for name in _TIMES), *(f"{name}_ms" for name in _LATENCIES)]
    out.write("\ufeff")  # without the byte order mark, Excel reads UTF-8 as a local code page
    writer = csv.writer(out)
    writer.writerow(["run", *header, *(["meets_slo"] if slo else [])])
    for run, batches in runs.items():
        for rows in batches:
            writer.writerows(zip([as_text(run)] * len(rows), *_columns(rows, slo), strict=True))


def _columns(rows: Batch, slo: Slo | None) -> Iterable[list[Any]]:
    for name in _STORED:
        yield [as_text(value) if isinstance(value, str) else value for value in rows.batch[name].to_pylist()]
    yield rows.passes.tolist()
    yield rows.events.tolist()
    yield from (_decimals(rows[f"{name}_ns"] / 1e9, 9) for name in _TIMES)
    yield from (_decimals(getattr(rows, name), 6) for name in _LATENCIES)
    if slo:
        yield rows.meets(slo).astype(np.int8).tolist()


def _decimals(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.round(digits).tolist()]


def as_text(value: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number, a date or a truth value."""
    text = printable(value)
    start = text.lstrip()[:1]
    risky = start and (start in "=+-@.\uff1d\uff0b\uff0d\uff20" or start.isdigit() or text.lower() in ("true", "false"))
    return f"'{text}" if risky or text.startswith(("\t", "\n")) else text
