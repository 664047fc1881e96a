"""What finds one request of a result in the server's logs: its ids, its time on the wall clock, and its timings."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np

from replay.analyze.metrics import Latency
from replay.analyze.run import Run
from replay.render.blocks import number
from replay.trace.metadata import RunMetadata
from replay.trace.request_ids import ids_of

_OURS = re.compile(r"[0-9a-f]+")  # a run's id. Any other text is another tool's, and is not safe in a spreadsheet
_LATEST_S = 2**33  # the year 2242


def ids_sent(metadata: RunMetadata, pass_number: int, request_id: int) -> tuple[str | None, str | None]:
    """Its `X-Request-Id` and `traceparent`, where it had ours."""
    run_id = metadata.stored.get("run_id")
    if not (isinstance(run_id, str) and _OURS.fullmatch(run_id)):
        return None, None
    x_request_id, traceparent = ids_of(run_id, pass_number, request_id)
    return x_request_id, traceparent if metadata.client.traceparent else None


def wall_clock(metadata: RunMetadata, at_ms: float) -> str | None:
    at_s = (metadata.started_unix_ns or math.nan) / 1e9 + at_ms / 1e3
    return datetime.fromtimestamp(at_s, UTC).isoformat(timespec="milliseconds") if 0 < at_s < _LATEST_S else None


def request_lines(run: Run, request_id: int, replies: Mapping[int, str | None]) -> list[str]:
    """Of a loop's passes, for the one in which it was slowest. `replies` has the text that was saved in each."""
    rows = np.flatnonzero((run.requests.request_id == request_id) & run.requests.connected)
    if not len(rows):
        return ["It was not sent."]
    took_ms = np.nan_to_num(run.requests.end[rows] - run.requests.sent[rows])
    request = run.requests[rows[[int(took_ms.argmax())]]]
    pass_number = int(request.passes[0])
    x_request_id, traceparent = ids_sent(run.metadata, pass_number, request_id)
    shown = Latency.WAIT, Latency.TTFT, Latency.TPOT, Latency.E2E
    times = {latency.label: float(request.latency(latency)[0]) for latency in shown}
    if request.tells_queue[0]:
        times["in the server's queue"] = float(request.server_queue[0])
    failure = "its user left" if request.cancelled[0] else "it did not succeed"
    facts = {
        "Slowest in pass": str(pass_number) if len(rows) > 1 else None,
        "X-Request-Id": x_request_id,
        "traceparent": traceparent,
        "Sent at": wall_clock(run.metadata, float(request.sent[0])),
        "Served by": ", ".join(filter(None, (run.names[x][getattr(request, x)[0]] for x in ("url", "replica")))),
        "Times, ms": ", ".join(f"{name} {number(ms)}" for name, ms in times.items() if not math.isnan(ms)),
        "Attempts": f"{request.retries[0] + 1:.0f}" if request.retries[0] else None,
        "Outcome": "ok" if request.ok[0] else failure,
        "Fault": run.names["output_fault"][request.fault[0]],
        "Reply": replies.get(pass_number),
    }
    return [f"{name}: {value}" for name, value in facts.items() if value]
