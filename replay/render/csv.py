"""One line a request, for a spreadsheet."""

import csv
import math
from collections.abc import Iterable
from typing import Any, TextIO

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.figures import FigureCalculator
from replay.analyze.metrics import Floats, Latency
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.printable import printable
from replay.render.lookup import ids_sent, wall_clock
from replay.trace.metadata import RunMetadata

_STORED = (
    *("request_id", "session_id", "turn", "tag", "model", "status", "http_status", "finish_reason", "error"),
    *("input_tokens", "output_tokens", "server_input_tokens", "server_output_tokens", "cached_tokens"),
    *("reasoning_tokens", "agent", "url", "replica", "output_fault"),
)
_TIMES = ("scheduled", "sent", "end")
_SERVER_TIMES = ("server_queue", "server_prefill")
CSV_COLUMNS = (
    *_STORED,
    "attempts",
    "retry_causes",
    "cancel_reason",
    *(f"{name}_ns" for name in (*_TIMES, *_SERVER_TIMES)),
)
_LATENCIES = (Latency.WAIT, Latency.LAG, Latency.TTFT, Latency.TTFA, Latency.TPOT, Latency.E2E)
_FORMULA_STARTS = "=+-@.\uff1d\uff0b\uff0d\uff20"  # and the full-width forms of the first four
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 as a local code page


def write_csv_header(out: TextIO, has_slo: bool) -> None:
    header = [*_STORED, "pass", "events", *(f"{name}_s" for name in _TIMES), *(f"{name}_ms" for name in _LATENCIES)]
    header += [*(f"{name}_ms" for name in _SERVER_TIMES), "x_request_id", "traceparent", "sent_at"]
    header += ["attempts", "retry_causes", "cancel_reason"]
    out.write(BYTE_ORDER_MARK)
    csv.writer(out).writerow(["run", *header, *(["meets_slo"] if has_slo else [])])


def write_csv_lines(out: TextIO, run: Run, stored: Batch, requests: Requests, calculator: FigureCalculator) -> None:
    """Of some requests and their stored `CSV_COLUMNS`. One that failed keeps whatever times it reached."""
    columns = _columns(stored, requests, calculator, run.metadata)
    csv.writer(out).writerows(zip([as_text(run.path.name)] * len(stored), *columns, strict=True))


def _columns(
    stored: Batch, requests: Requests, calculator: FigureCalculator, metadata: RunMetadata
) -> Iterable[list[Any]]:
    for name in _STORED:
        yield [as_text(value) if isinstance(value, str) else value for value in stored.values(name)]
    yield requests.passes.tolist()
    yield requests.events.tolist()
    yield from (_decimals(stored[f"{name}_ns"] / 1e9, 9) for name in _TIMES)
    for latency in _LATENCIES:
        is_known = (requests.connected | (latency is Latency.LAG)) & (latency not in calculator.untrue)
        if latency in (Latency.TPOT, Latency.E2E):  # of a whole reply
            is_known &= ~requests.cancelled
        yield _decimals(np.where(is_known, requests.latency(latency), np.nan), 6)
    yield from (_decimals(stored.ms(f"{name}_ns"), 6) for name in _SERVER_TIMES)
    which = zip(requests.passes.tolist(), requests.request_id.tolist(), strict=True)
    ids = [ids_sent(metadata, pass_number, request_id) for pass_number, request_id in which]
    yield [x_request_id for x_request_id, _ in ids]
    yield [traceparent for _, traceparent in ids]
    yield [wall_clock(metadata, at_ms) for at_ms in stored.ms("sent_ns").tolist()]
    yield stored.values("attempts")
    yield [each and as_text(" ".join(each)) for each in stored.values("retry_causes")]
    yield [each and as_text(each) for each in stored.values("cancel_reason")]
    if calculator.slo:
        yield calculator.good(requests).astype(np.int8).tolist()


def _decimals(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.round(digits).tolist()]


def as_text(value: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number, a date or a truth value."""
    text = printable(value)
    start = text.lstrip()[:1]
    risky = start and (start in _FORMULA_STARTS or start.isdigit() or text.lower() in ("true", "false"))
    return f"'{text}" if risky or text.startswith(("\t", "\n")) else text
