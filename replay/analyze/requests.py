"""A run as one record a request, for the views that need all requests at once: pairs and charts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.analyze.batch import METRIC_COLUMNS, NO_TAG, read_batches
from replay.analyze.metrics import MS
from replay.analyze.slo import Slo
from replay.trace.read import TraceFile

Records = npt.NDArray[Any]

_IDS = ("request_id", "session_id", "turn")
_STORED = ("input_tokens", "output_tokens", "scheduled_ns", "sent_ns", "first_token_ns", "end_ns")
_DERIVED = ("ttft", "ttfa", "tpot", "e2el", "lag", "tokens_in", "tokens_out")
_RECORD = np.dtype(
    [
        *((name, np.int64) for name in (*_IDS, "pass", "tag", "output")),
        *((name, np.float64) for name in (*_STORED, *_DERIVED, "stamp_error")),
        *((name, bool) for name in ("ok", "failed", "good")),
    ]
)


@dataclass(frozen=True)
class Requests:
    records: Records  # in file order; `tag` indexes `tags`, and `output` stands for the output's hash, 0 if unknown
    tags: list[str]


def load_requests(file: TraceFile, slo: Slo | None = None) -> Requests:
    records, start = np.zeros(file.num_rows, _RECORD), 0
    tags: dict[str, int] = {}
    for rows in read_batches(file, [*METRIC_COLUMNS, *_IDS, "pass", "stamp_error_ns", "tag", "output_hash"]):
        part, start = records[start : start + len(rows)], start + len(rows)
        for name in _IDS:
            part[name] = rows.integers(name)
        for name in _STORED:
            part[name] = rows[name]
        for name in (*_DERIVED, "ok", "failed"):
            part[name] = getattr(rows, name)
        part["pass"], part["stamp_error"] = rows.passes, rows["stamp_error_ns"] / MS
        part["good"] = rows.meets(slo) if slo else False
        labels, codes = rows.labels("tag")
        part["tag"] = np.array([tags.setdefault(NO_TAG if tag is None else tag, len(tags)) for tag in labels])[codes]
        part["output"] = [hash(text) if text else 0 for text in rows.batch["output_hash"].to_pylist()]
    return Requests(records, list(tags))
