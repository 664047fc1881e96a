"""Each metric's one definition, for stored rows and for a running journal's records alike."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from replay.analyze.metrics import MS, Floats, Integers, Mask
from replay.analyze.slo import Slo
from replay.analyze.tokens import Tokens, balance
from replay.trace.outcome import Record, Status

NOT_FAILURES = (Status.OK, Status.INTERRUPTED, Status.UNSENT)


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
    @abstractmethod
    def reasoning_events(self) -> Integers:
        """How many of those came before the first answer; 0 if there was none."""

    @cached_property
    def ok(self) -> Mask:
        return self.among("status", Status.OK)

    @cached_property
    def failed(self) -> Mask:
        return ~self.among("status", *NOT_FAILURES)

    @cached_property
    def unstreamed(self) -> Mask:
        no_first: Mask = np.isnan(self["first_token_ns"])
        return no_first & (self["last_token_ns"] >= 0)

    @cached_property
    def outputless(self) -> Mask:
        """Embeddings and rerank, which generate nothing."""
        return self.unstreamed & self.among("finish_reason", None) & (self["server_output_tokens"] < 1)

    @cached_property
    def tokens(self) -> Tokens:
        return balance(self.__getitem__, self.events, self.reasoning_events, self.among("finish_reason", "stop"))

    @property
    def tokens_out(self) -> Floats:
        return self.tokens.output

    @cached_property
    def ttft(self) -> Floats:
        return self.ms("sent_ns", "first_token_ns")

    @cached_property
    def ttfa(self) -> Floats:
        return self.ms("sent_ns", "first_answer_ns")

    @cached_property
    def e2el(self) -> Floats:
        return (self.tokens.last_ns - self["sent_ns"]) / MS

    @property
    def tpot(self) -> Floats:
        return self.tokens.tpot

    @cached_property
    def wait(self) -> Floats:
        return self.ms("scheduled_ns", "sent_ns")

    @cached_property
    def lag(self) -> Floats:
        return self.ms("released_ns", "started_ns")

    def ms(self, since: str, until: str) -> Floats:
        return np.asarray((self[until] - self[since]) / MS)

    def meets(self, slo: Slo) -> Mask:
        """A reply with no first token is judged by its end, and a TPOT in doubt by the highest that it can be."""
        due = np.where(np.isnan(self["scheduled_ns"]), self["sent_ns"], self["scheduled_ns"])
        stamps = self["first_token_ns"], self.tokens.last_ns
        first, last = (np.where(np.isnan(stamp), self["end_ns"], stamp) for stamp in stamps)
        good, tpot = self.ok & ((self.tokens_out > 0) | self.unstreamed), self.tokens.tpot_at_most
        for felt, limit in ((first - due) / MS, slo.ttft_ms), (tpot, slo.tpot_ms), ((last - due) / MS, slo.e2e_ms):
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

    @cached_property
    def reasoning_events(self) -> Integers:
        return np.array([bisect_left(r.chunk_ns or (), r.first_answer_ns or 0) for r in self._records], np.int64)


def measure_records(records: Sequence[Record]) -> Measures:
    """Much of the cost is the call's, not a record's, so give it many at a time."""
    return _Records(records)
