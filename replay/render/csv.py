"""One line a request, for a spreadsheet."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from replay.analyze.metrics import METRIC_COLUMNS, Floats, Rows, read_rows
from replay.analyze.runs import open_runs
from replay.analyze.slo import Slo
from replay.printable import printable
from replay.trace.output import atomic_output

_STORED = (
    *("request_id", "session_id", "turn", "tag", "model", "status", "http_status", "finish_reason", "error"),
    *("input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens", "cached_tokens"),
)
_TIMES = ("scheduled", "sent", "end")
_LATENCIES = ("wait", "lag", "ttft", "tpot", "e2el")


def write_csv(summary: dict[str, Any], path: Path) -> None:
    """The requests of the result, or folder, that was summarised. A failed one keeps whatever times it reached."""
    slo = Slo.parse(summary["slo"]) if summary["slo"] else None
    header = [*_STORED, "events", *(f"{name}_s" for name in _TIMES), *(f"{name}_ms" for name in _LATENCIES)]
    # Without the byte order mark, Excel reads UTF-8 as a local code page.
    with atomic_output(path) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as out:
        writer = csv.writer(out)
        writer.writerow(["run", *header, *(["meets_slo"] if slo else [])])
        for file in open_runs(summary["path"]):
            for rows in read_rows(file, [*_STORED, *METRIC_COLUMNS]):
                writer.writerows(zip([_text(file.path.name)] * len(rows), *_columns(rows, slo), strict=True))


def _columns(rows: Rows, slo: Slo | None) -> Iterable[list[Any]]:
    for name in _STORED:
        yield [_text(value) if isinstance(value, str) else value for value in rows.batch[name].to_pylist()]
    yield rows.events.tolist()
    yield from (_decimals(rows[f"{name}_ns"] / 1e9, 9) for name in _TIMES)
    yield from (_decimals(getattr(rows, name), 6) for name in _LATENCIES)
    if slo:
        yield rows.meets(slo).astype(np.int8).tolist()


def _decimals(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.round(digits).tolist()]


def _text(value: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number, a date or a truth value."""
    text = printable(value)
    start = text.lstrip()[:1]
    risky = start and (start in "=+-@.\uff1d\uff0b\uff0d\uff20" or start.isdigit() or text.lower() in ("true", "false"))
    return f"'{text}" if risky or text.startswith(("\t", "\n")) else text
