"""The requests of a run that got a first token, as arrays in order of sending."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from replay.analyze.batch import METRIC_COLUMNS, Batch, read_batches
from replay.analyze.metrics import MS, Floats, Integers, Mask
from replay.trace.read import TraceFile

_COLUMNS = ("request_id", "stamp_error_ns")
_MOST_STEPS, _STEPS_A_STREAM = 2_000_000, 32


@dataclass(frozen=True)
class Timings:
    """Times are in ms from the start of the run."""

    ids: Integers
    rows: Integers  # positions in the file
    server: Integers  # which of a fleet's URLs
    due: Floats
    sent: Floats
    first: Floats
    end: Floats
    lag: Floats
    read_late: Floats  # at most
    gap_start: Floats  # of the longest gap in the reply's stream
    gap_end: Floats
    step_starts: Floats  # a row for each request: some of its stream's gaps, evenly spread
    step_ends: Floats
    tokens: Floats  # of the prompt, as the next three
    reusable: Floats
    cached: Floats  # NaN where the server did not say
    uncached: Floats
    replied: Floats  # tokens

    def __getitem__(self, chosen: Mask | Integers) -> Self:
        return type(self)(*(getattr(self, each.name)[chosen] for each in fields(self)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def felt(self) -> Floats:
        """TTFT as a user feels it: from when the request was due."""
        return self.first - self.due

    @property
    def ahead(self) -> Integers:
        """How many others were waiting for their first token when each was sent."""
        return np.maximum(np.arange(len(self)) - np.searchsorted(np.sort(self.first), self.sent, "right"), 0)


def read_timings(file: TraceFile) -> Timings:
    fleet = ["url"] if "url" in file.columns else []
    parts, urls, start = [], dict[str | None, int](), 0
    steps = min(_MOST_STEPS // max(file.num_rows, 1) + 1, _STEPS_A_STREAM)
    for batch in read_batches(file, [*METRIC_COLUMNS, *_COLUMNS, *fleet]):
        labels, codes = batch.labels("url") if fleet else ([None], np.zeros(len(batch), np.int64))
        server = np.array([urls.setdefault(url, len(urls)) for url in labels])[codes]
        parts.append(_timings(batch, start + np.arange(len(batch)), server, steps)[batch.ok & (batch.ttft >= 0)])
        start += len(batch)
    whole = Timings(*(np.concatenate([getattr(part, each.name) for part in parts] or [[]]) for each in fields(Timings)))
    return whole[np.argsort(whole.sent, kind="stable")]


def _timings(batch: Batch, rows: Integers, server: Integers, steps: int) -> Timings:
    due, sent, first, end = (batch[f"{name}_ns"] / MS for name in ("scheduled", "sent", "first_token", "end"))
    lag, read_late = np.nan_to_num(batch.lag), np.nan_to_num(batch["stamp_error_ns"]) / MS
    tokens, cached = batch.tokens_in, batch["cached_tokens"]
    repeated, length = np.nan_to_num(batch.reuse)
    reusable = tokens * np.minimum(repeated / np.maximum(length, 1), 1)
    uncached = np.maximum(tokens - np.where(np.isnan(cached), reusable, cached), 1)
    times = np.fmin(due, sent), sent, first, np.fmax(end, first), lag, read_late
    gaps, counts = (*_longest_gaps(batch), *_some_gaps(batch, steps)), (tokens, reusable, cached, uncached)
    return Timings(batch.integers("request_id"), rows, server, *times, *gaps, *counts, batch.tokens_out)


def _some_gaps(batch: Batch, count: int) -> tuple[Floats, Floats]:
    """When each began and ended. A short reply gives some twice, and one with no gap gives zeros."""
    phases = np.random.default_rng(0).random((len(batch), 1))  # so that streams are not all sampled at one age
    within = (batch.gaps[:, None] * (np.arange(count) + phases) / count).astype(int)
    at, streamed = (np.cumsum(batch.events) - batch.events)[:, None] + within, batch.gaps[:, None] > 0
    event_ms = np.append(batch.event_ns, [0, 0]) / MS
    return event_ms[at] * streamed, event_ms[at + 1] * streamed


def _longest_gaps(batch: Batch) -> tuple[Floats, Floats]:
    """When each began and ended. Both are 0 for a reply with no gap."""
    start, length, streamed = np.zeros(len(batch)), np.zeros(len(batch)), np.flatnonzero(batch.gaps)
    if len(streamed):
        firsts = (np.cumsum(batch.gaps) - batch.gaps)[streamed]
        length[streamed] = np.maximum.reduceat(batch.itl, firsts)
        longest = np.flatnonzero(batch.itl == np.repeat(length, batch.gaps))
        within = longest[np.searchsorted(longest, firsts)] - firsts
        start[streamed] = batch.event_ns[(np.cumsum(batch.events) - batch.events)[streamed] + within] / MS
    return start, start + length
