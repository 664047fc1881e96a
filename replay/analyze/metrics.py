"""Each metric's name and its one definition, for stored rows and for a running journal's records alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
import numpy.typing as npt

from replay.analyze.slo import Slo
from replay.trace.outcome import Record, Status

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

MS = 1e6  # nanoseconds
NOT_FAILURES = (Status.OK, Status.INTERRUPTED, Status.UNSENT)


class Latency(StrEnum):
    """The value is its name in JSON keys, and the attribute of `Measures` that holds it."""

    TTFT = "ttft"
    TTFA = "ttfa"  # to the first output that is not reasoning
    TPOT = "tpot"
    ITL = "itl"
    E2E = "e2el"
    SESSION = "session"  # of a conversation, so it is in `sessions` and not in `Measures`
    WAIT = "wait"
    LAG = "lag"

    @property
    def label(self) -> str:
        return self.value if self in (Latency.SESSION, Latency.WAIT, Latency.LAG) else self.name


class Rate(StrEnum):
    REQUESTS = "request_throughput"
    GOODPUT = "request_goodput"
    INPUT = "input_throughput"
    OUTPUT = "output_throughput"
    TOTAL = "total_token_throughput"

    @property
    def key(self) -> str:
        return self.value

    @property
    def label(self) -> str:
        return self.value.replace("_", " ")


@dataclass(frozen=True)
class LatencyMetric:
    statistic: str  # such as `mean` or `p99`
    latency: Latency

    @property
    def key(self) -> str:
        return f"{self.statistic}_{self.latency}_ms"

    @property
    def label(self) -> str:
        return f"{self.statistic} {self.latency.label}"


Metric = LatencyMetric | Rate


class Measures(ABC):
    """Some requests, as arrays. Latencies are in ms. A missing value is NaN, which fails every comparison."""

    @abstractmethod
    def __getitem__(self, column: str) -> Floats: ...

    @abstractmethod
    def among(self, column: str, *values: str | None) -> Mask: ...

    @cached_property
    @abstractmethod
    def events(self) -> Integers:
        """How many events with output each reply had."""

    @cached_property
    def ok(self) -> Mask:
        return self.among("status", Status.OK)

    @cached_property
    def failed(self) -> Mask:
        return ~self.among("status", *NOT_FAILURES)

    @cached_property
    def has_usage(self) -> Mask:
        """Some servers fill `usage` with zeros, which is no count of a reply that had output."""
        return self["server_output_tokens"] >= np.minimum(self.events, 1)

    @cached_property
    def tokens_out(self) -> Floats:
        return np.where(self.has_usage, self["server_output_tokens"], self.events)

    @cached_property
    def ttft(self) -> Floats:
        return self.ms("sent_ns", "first_token_ns")

    @cached_property
    def ttfa(self) -> Floats:
        return self.ms("sent_ns", "first_answer_ns")

    @cached_property
    def e2el(self) -> Floats:
        return self.ms("sent_ns", "last_token_ns")

    @cached_property
    def tpot(self) -> Floats:
        decode = self.ms("first_token_ns", "last_token_ns")
        return decode / np.where((decode > 0) & (self.tokens_out > 1), self.tokens_out - 1, np.nan)

    @cached_property
    def wait(self) -> Floats:
        return self.ms("scheduled_ns", "sent_ns")

    @cached_property
    def lag(self) -> Floats:
        return self.ms("released_ns", "started_ns")

    def ms(self, since: str, until: str) -> Floats:
        return np.asarray((self[until] - self[since]) / MS)

    def meets(self, slo: Slo) -> Mask:
        """A reply whose tokens had no text is judged by its end, and one with no TPOT meets any limit on that."""
        due = np.where(np.isnan(self["scheduled_ns"]), self["sent_ns"], self["scheduled_ns"])
        stamps = self["first_token_ns"], self["last_token_ns"]
        first, last = (np.where(np.isnan(stamp), self["end_ns"], stamp) for stamp in stamps)
        good = self.ok & (self.tokens_out > 0)
        for felt, limit in ((first - due) / MS, slo.ttft_ms), (self.tpot, slo.tpot_ms), ((last - due) / MS, slo.e2e_ms):
            if limit is not None:
                good &= ~(felt > limit)
        return good


class _Records(Measures):
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records

    def __getitem__(self, column: str) -> Floats:
        return np.array([getattr(record, column) for record in self._records], float)

    def among(self, column: str, *values: str | None) -> Mask:
        return np.array([getattr(record, column) in values for record in self._records], bool)

    @cached_property
    def events(self) -> Integers:
        return np.array([len(record.chunk_ns or ()) for record in self._records], np.int64)


def measure_records(records: Sequence[Record]) -> Measures:
    """Much of the cost is the call's, not a record's, so give it many at a time."""
    return _Records(records)
