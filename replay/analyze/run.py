"""One result, read once. Every command that concludes anything starts from a `Run`.

It holds about 150 bytes a request, and leaves no file open. Only what is too large to hold goes back to the file: the
events of a large run, and the prompts, which images and the model of a cache need.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from replay.analyze.batch import Batch, Codes, read_batches
from replay.analyze.cache import image_reuse
from replay.analyze.client import Client, judge_client
from replay.analyze.counts import CachedMiscounted, mend_cached
from replay.analyze.distribution import Quantiles, Statistics, statistics_by_rereading
from replay.analyze.events import EventBatch, Events, doubted_gaps
from replay.analyze.failures import Failure, Failures
from replay.analyze.hidden import mark_hidden_tokens
from replay.analyze.metrics import Floats, Integers, Mask, total
from replay.analyze.requests import COLUMNS, STORED, Array, Requests
from replay.analyze.sessions import Conversations, SessionTimes, conversation_keys, session_times
from replay.analyze.steady import ThinWindow, Window, steady_window
from replay.errors import InputError
from replay.trace.graph import Waits, waits
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import StopReason
from replay.trace.read import TraceFile
from replay.trace.template import TEMPLATE_TOKENS, TOKENS_A_TURN

_MOST_KEPT_EVENTS = 2_000_000  # 16 MB. A run with more reads them again whenever they are needed


@dataclass(frozen=True)
class Run:
    path: Path
    metadata: RunMetadata
    requests: Requests  # the measured ones, in the order of the file
    names: Mapping[str, list[str | None]]  # for each column of text, the text of each number
    events: Events
    conversations: Conversations
    sessions: SessionTimes | InputError | None  # None if each request is a conversation; an error if edits broke them
    statuses: Counter[str]
    failures: list[Failure]
    retry_causes: Counter[str]
    arrival_rate: float  # of the trace, as it was compiled
    miscount: CachedMiscounted | None  # what was wrong with the replies' counts of cached tokens

    @classmethod
    def read(cls, path: str | Path) -> Self:
        file = TraceFile(path)
        file.require_result()
        reading = _Reading(file)
        requests, conversations = reading.requests, Conversations.of(reading.requests)
        _mark_lost_turns(requests, conversations)
        metadata = RunMetadata.read(file.metadata)
        _fill_in_cache_misses(requests)
        mark_hidden_tokens(requests, metadata)
        miscount = mend_cached(requests, metadata, list(reading.codes["endpoint"]))
        _count_images(requests, file)
        return cls(
            path=file.path,
            metadata=metadata,
            requests=requests,
            names={column: list(numbers) for column, numbers in reading.codes.items()},
            events=reading.events(),
            conversations=conversations,
            sessions=_sessions(file, reading, conversations) if conversations.have_turns else None,
            statuses=reading.statuses,
            failures=reading.failures.commonest_first(),
            retry_causes=reading.retry_causes,
            arrival_rate=reading.arrival_rate(),
            miscount=miscount,
        )

    def file(self) -> TraceFile:
        return TraceFile(self.path)

    @cached_property
    def hashes(self) -> dict[str, str]:
        return self.file().hashes()

    @property
    def ran_its_duration(self) -> bool:
        """It ended at its duration, as was asked."""
        return self.metadata.stopped is not None and self.metadata.stopped.reason == StopReason.DURATION

    @property
    def broken_off(self) -> bool:
        return self.metadata.stopped is not None and not self.ran_its_duration

    @property
    def owed(self) -> Mask:
        """The requests that the run set out to send: all but those that lay beyond its duration."""
        requests = self.requests
        return ~requests.unsent | requests.lost if self.ran_its_duration else np.ones(len(requests), bool)

    @cached_property
    def span(self) -> tuple[float, float]:
        """The first send and the last end."""
        requests = self.requests
        first = np.fmin.reduce(requests.began, where=requests.connected, initial=np.inf)
        last = np.fmax.reduce(requests.end, initial=-np.inf)
        return (float(first), float(last)) if first <= last else (0, 0)

    @cached_property
    def client(self) -> Client:
        return judge_client(self.requests, self.conversations, self.metadata, self._stop, self._was_edited)

    @cached_property
    def steady(self) -> Window | ThinWindow | None:
        """None if no request succeeded."""
        if not (self.requests.ok & self.requests.connected).any():
            return None
        return steady_window(self.requests, self.conversations, self.metadata.settings.load, self._stop)

    def gaps(self, labels: Integers) -> Iterator[tuple[Floats, Integers]]:
        """ITL's values, some at a time, each with its request's label. A request labelled -1 is left out, and so is
        any gap whose stamps are not true."""
        untrue = ~self.requests.ok | self.requests.buffered | self.requests.held | self.client.loose_stamps
        labels = np.where(untrue, -1, labels).astype(np.int8)
        for rows, batch in self.events:
            gaps, counts, some = batch.gaps(), batch.gap_counts, self.requests[rows]
            of_gaps = np.repeat(labels[rows], counts)
            if some.merged.any():
                pace = some.e2el / np.maximum(some.tokens_out, 1)
                of_gaps[doubted_gaps(gaps, counts, pace, some.merged, some.stamp_error)] = -1
            kept = of_gaps >= 0
            yield (gaps, of_gaps) if kept.all() else (gaps[kept], of_gaps[kept])

    @property
    def _stop(self) -> float:
        """When it stopped sending."""
        duration_s = self.metadata.settings.load.duration_s
        if self.ran_its_duration and duration_s:
            return duration_s * 1e3
        return float(np.fmax.reduce(self.requests.began, initial=0))

    def _was_edited(self) -> bool:
        stored = self.metadata.stored.get("requests_hash")
        return stored is not None and stored != self.hashes["requests_hash"]


def gap_statistics(parts: Sequence[tuple[Run, Mask]], quantiles: Quantiles) -> Statistics:
    """Of all the gaps between tokens in the chosen requests of each run."""

    def read() -> Iterator[Floats]:
        for run, chosen in parts:
            labels = np.where(chosen, 0, -1)
            for gaps, _ in run.gaps(labels):
                yield gaps

    return statistics_by_rereading(read, quantiles)


class _Reading:
    """The pass over the file."""

    def __init__(self, file: TraceFile) -> None:
        self.codes: Codes = {}
        self.statuses: Counter[str] = Counter()
        self.failures = Failures()
        self.retry_causes: Counter[str] = Counter()
        self.measured = np.zeros(file.num_rows, bool)  # for each row of the file
        self._path = file.path
        self._kept: list[EventBatch] = []
        self._event_count = 0
        self._arrivals: list[tuple[int, float, float]] = []

        arrays: dict[str, Array] = {}
        count = 0
        for batch in read_batches(file, STORED, self.codes):
            rows, count = slice(count, count + len(batch)), count + len(batch)
            for column in COLUMNS:
                values = column.define(batch)
                if column.name not in arrays:
                    arrays[column.name] = np.zeros(file.num_rows, values.dtype)
                if values.any():  # zeros that are never written take no memory, and most columns are all zeros
                    arrays[column.name][rows] = values
            self._tally(batch)
        if not count:
            arrays = {column.name: column.define(Batch.empty(self.codes)) for column in COLUMNS}
        self.requests = Requests(count, lambda column: arrays[column.name][:count])

    def _tally(self, batch: Batch) -> None:
        self.measured[batch.positions] = True
        statuses, indices = batch.labels("status")
        self.statuses.update(dict(zip(statuses, np.bincount(indices).tolist(), strict=True)))
        self.failures.add(batch)
        if (batch["attempts"] > 1).any():
            self.retry_causes.update(cause for each in batch.values("retry_causes") for cause in each or ())
        arrivals = batch["arrival_ns"][batch.integers("pass") == 0]
        if len(arrivals):
            self._arrivals.append((len(arrivals), arrivals.min(), arrivals.max()))
        self._event_count += len(batch.events.times_ns)
        self._kept.append(batch.events)
        if self._event_count > _MOST_KEPT_EVENTS:
            self._kept.clear()

    def events(self) -> Events:
        kept, path = self._kept, self._path
        if self._event_count <= _MOST_KEPT_EVENTS:
            return Events(lambda: kept)
        return Events(lambda: (batch.events for batch in read_batches(TraceFile(path), ["chunk_ns"])))

    def arrival_rate(self) -> float:
        if not self._arrivals:
            return math.inf
        counts, firsts, lasts = zip(*self._arrivals, strict=True)
        span_ns = max(lasts) - min(firsts)
        return float((sum(counts) - 1) / span_ns * 1e9) if span_ns > 0 else math.inf


def _mark_lost_turns(requests: Requests, conversations: Conversations) -> None:
    """The later turns of a conversation that failed, or whose user gave up. They count as due when it did."""
    broke_off = requests.failed | requests.gave_up
    if conversations.have_turns and broke_off.any():
        failed_at = conversations.spread(conversations.earliest(np.where(broke_off, requests.when, np.nan)))
        lost = requests.unsent & (requests.turn > 0) & ~np.isnan(failed_at)
        requests.lost[lost], requests.due[lost] = True, failed_at[lost]


def _fill_in_cache_misses(requests: Requests) -> None:
    """Some servers leave out a count of none. So if a replica ever gives one, its silence is a miss."""
    silent = np.isnan(requests.cached)
    if silent.any():
        reports = np.bincount(requests.url, ~silent) > 0
        requests.cached[silent & requests.ok & reports[requests.url]] = 0


def _count_images(requests: Requests, file: TraceFile) -> None:
    """Only the server can count an image. The prompts are read only where the recipe or that count points to some."""
    added = requests.tokens_in - requests.input_tokens
    unexplained = added > TEMPLATE_TOKENS + TOKENS_A_TURN * requests.turn + requests.field_tokens
    has_images = '"images"' in json.dumps(file.metadata.get("recipe"))
    if not (has_images or total(unexplained, requests.ok & ~requests.outputless)):
        return
    try:
        found = image_reuse(file.first_pass())
    except InputError:  # an edit has removed rows that others build on
        return
    if found.images.any():
        rows = trace_rows(requests, file)
        images, shown = found.images[rows], found.images[rows] > 0
        tokens = np.where(shown, np.fmax(added - requests.tool_tokens, 0), 0)
        text_repeated = np.minimum(requests.prefix_tokens, found.text_before_new[rows] * requests.input_tokens)
        repeated = np.rint(text_repeated + tokens * found.repeated[rows] / np.maximum(images, 1))
        requests.image_tokens[:] = tokens
        requests.image_reuse[:] = np.where(shown, np.nan_to_num(repeated - requests.prefix_tokens), 0)


def trace_rows(requests: Requests, file: TraceFile) -> Integers:
    """Each request's position in the trace, which every pass of a loop goes through again."""
    ids = file.first_pass().integers("request_id")
    order = np.argsort(ids, kind="stable")
    return order.take(np.searchsorted(ids, requests.request_id, sorter=order), mode="clip")


def _sessions(file: TraceFile, reading: _Reading, conversations: Conversations) -> SessionTimes | InputError:
    requests, measured = reading.requests, reading.measured
    try:
        graph = waits(file)
    except InputError as error:
        return error.with_traceback(None)
    if measured.all():
        return session_times(requests, conversations, graph, np.zeros(len(requests), bool))
    # A steady start leaves rows unmeasured. The graph is cut down to the others, under their new positions.
    passes = file.integers("pass") if file.is_looped else np.zeros(file.num_rows, np.int64)
    keys = conversation_keys(file.integers("session_id"), passes)
    waiting = np.repeat(np.arange(file.num_rows), np.diff(graph.starts))
    kept, renumbered = measured[waiting] & measured[graph.rows], np.cumsum(measured) - 1
    starts = np.append(0, np.bincount(renumbered[waiting[kept]], minlength=len(requests)).cumsum())
    joined_late = np.isin(keys[measured], keys[~measured])
    return session_times(requests, conversations, Waits(starts, renumbered[graph.rows[kept]]), joined_late)
