"""Requests as columns: the one definition of every value that a request has, for a result and a running journal alike.

All times are in ms from the start of the run. A missing value is NaN, which fails every comparison. To give requests
another value, add a `Column`, and add what it reads to `STORED`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt

from replay.analyze.batch import Batch, JournalBatch
from replay.analyze.metrics import MS, Floats, Integers, Latency, Mask, elapsed
from replay.analyze.slo import Limit, Slo
from replay.trace.outcome import CancelReason, Record, Status
from replay.trace.template import TOOLS_GROWTH, TOOLS_PREAMBLE_TOKENS, most_tokens_of

STORED = (
    *("request_id", "session_id", "turn", "pass", "arrival_ns", "think_ns", "tag", "agent", "url", "model"),
    *("endpoint", "extra", "input_tokens", "prefix_tokens", "tool_tokens", "output_tokens"),
    *("status", "http_status", "error", "finish_reason", "output_hash", "output_fault"),
    *("scheduled_ns", "released_ns", "started_ns", "sent_ns", "first_token_ns", "first_answer_ns", "last_token_ns"),
    *("end_ns", "chunk_ns", "stamp_error_ns"),
    *("server_input_tokens", "server_output_tokens", "cached_tokens", "reasoning_tokens", "first_chunk_tokens"),
    *("offers_tools", "has_grammar", "first_call_ns", "replica", "server_queue_ns", "server_decode_ns"),
    *("attempts", "first_sent_ns", "retry_causes", "cancel_reason"),
)
NOT_FAILURES = (Status.OK, Status.INTERRUPTED, Status.UNSENT, Status.CANCELLED)

_FEWEST_EVENTS = 0.95  # for each token asked: with fewer, the events of an uncounted reply are not its tokens

Array = npt.NDArray[Any]
A = TypeVar("A", bound=Array)


class Column(Generic[A]):
    """A value of every request, and how to make it of stored rows. It is fetched when it is first used."""

    def __init__(self, define: Callable[[Batch], A]) -> None:
        self.define = define

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, requests: "Requests", owner: type) -> A:
        values: A = vars(requests).setdefault(self.name, requests.fetch(self))
        return values


def _small(values: Array) -> Floats:
    """Half the memory, for counts and for times that no figure shows. It is exact up to 16 million."""
    return values.astype(np.float32)


def _or_zero(values: Floats) -> Floats:
    return _small(np.fmax(values, 0))


def _set_later(rows: Batch) -> Floats:
    return np.zeros(len(rows), np.float32)


def _sent(rows: Batch) -> Floats:
    return np.where(np.isnan(rows["sent_ns"]), rows.ms("started_ns"), rows.ms("sent_ns"))


def _dropped_attempts(rows: Batch) -> Floats:
    if not (rows["attempts"] > 1).any():
        return np.zeros(len(rows), np.float32)
    causes = rows.values("retry_causes")
    return np.array([sum(not cause.isdigit() for cause in each or ()) for each in causes], np.float32)


def _unstreamed(rows: Batch) -> Mask:
    return np.asarray(np.isnan(rows["first_token_ns"]) & (rows["last_token_ns"] >= 0))


def _outputless(rows: Batch) -> Mask:
    return _unstreamed(rows) & rows.among("finish_reason", None) & (rows["server_output_tokens"] < 1)


def _checked(rows: Batch) -> Mask:
    return np.asarray(rows.among("status", Status.OK) & ~_outputless(rows) & rows.has("output_fault"))


def _stopped(rows: Batch) -> Mask:
    silent_end = (rows.tokens.output == 0) & ~rows.among("finish_reason", "length")
    return np.asarray(rows.among("finish_reason", "stop", "tool_calls", "content_filter") | silent_end)


def _short_of_events(rows: Batch) -> Mask:
    return ~rows.tokens.counted & (rows.tokens.output < _FEWEST_EVENTS * rows["output_tokens"])


def _buffered_with_tools(rows: Batch) -> Mask:
    """On SGLang's Responses the tool parser holds all text until the end, even where no tool is called."""
    return np.asarray(rows.delivery.buffered & (rows["offers_tools"] > 0))


def _held_first(rows: Batch) -> Floats:
    return _small(np.where(_buffered_with_tools(rows), np.nan, rows.tokens.held_first_ms))


def _has_tpot(rows: Batch) -> Mask:
    miscounted = _short_of_events(rows) & ~_stopped(rows)
    return np.asarray(~(np.isnan(rows.tokens.tpot) | rows.delivery.buffered | rows.delivery.late_start | miscounted))


def _tpot_at_most(rows: Batch) -> Floats:
    tokens, delivery = rows.tokens, rows.delivery
    if not (delivery.buffered | delivery.late_start).any():
        return tokens.tpot_at_most
    gaps = np.maximum(tokens.shown - 1, 1)
    with_lateness = tokens.tpot_at_most + np.where(delivery.late_start, rows.ms("stamp_error_ns") / gaps, 0)
    return np.where(delivery.buffered, (tokens.last_ns - rows["sent_ns"]) / MS / gaps, with_lateness)


def _longest_gap(rows: Batch) -> Floats:
    """Of a buffered reply, the longest that it can have been."""
    counts, longest = rows.events.gap_counts, np.full(len(rows), np.nan)
    if counts.any():
        longest[counts > 0] = np.maximum.reduceat(rows.events.gaps(), (np.cumsum(counts) - counts)[counts > 0])
    return _small(np.where(rows.delivery.buffered, (rows.tokens.last_ns - rows["sent_ns"]) / MS, longest))


def _tag_hash(rows: Batch) -> Integers:
    tags, indices = rows.labels("tag")
    return _hashes(tags).take(indices)


def _hashes(tags: Sequence[str | None]) -> Integers:
    return np.array([hash(tag) if tag else 0 for tag in tags], np.int64)


def _tokens_in(rows: Batch) -> Floats:
    counted = rows["server_input_tokens"]
    return _or_zero(np.where(counted > 0, counted, rows["input_tokens"]))


def _field_tokens(rows: Batch) -> Floats:
    extras, indices = rows.labels("extra")
    of_fields = np.array([most_tokens_of(text) for text in extras]).take(indices)
    tools = np.fmax(rows["tool_tokens"], 0)
    of_tools = np.where(tools > 0, TOOLS_PREAMBLE_TOKENS + TOOLS_GROWTH * tools, 0)
    return _small(np.maximum(of_fields, of_tools))


class Requests:
    """`requests[chosen]` is some of them, and copies only the columns that are then used."""

    # Which it is. A text is a number, which `Run.names` turns back.
    request_id: Column[Integers] = Column(lambda rows: rows.integers("request_id"))
    session_id: Column[Integers] = Column(lambda rows: rows.integers("session_id"))
    turn: Column[Integers] = Column(lambda rows: rows.integers("turn").astype(np.int32))
    passes: Column[Integers] = Column(lambda rows: rows.integers("pass").astype(np.int32))
    tag: Column[Integers] = Column(lambda rows: rows.codes("tag"))
    tag_hash: Column[Integers] = Column(_tag_hash)  # unlike its number, the same in every run
    agent: Column[Integers] = Column(lambda rows: rows.codes("agent"))
    url: Column[Integers] = Column(lambda rows: rows.codes("url"))
    replica: Column[Integers] = Column(lambda rows: rows.codes("replica"))  # behind that URL
    model: Column[Integers] = Column(lambda rows: rows.codes("model"))
    endpoint: Column[Integers] = Column(lambda rows: rows.codes("endpoint"))

    # How it ended.
    ok: Column[Mask] = Column(lambda rows: rows.among("status", Status.OK))
    failed: Column[Mask] = Column(lambda rows: ~rows.among("status", *NOT_FAILURES))
    client_failed: Column[Mask] = Column(lambda rows: rows.among("status", Status.CLIENT_ERROR))
    timed_out: Column[Mask] = Column(lambda rows: rows.among("status", Status.TIMEOUT))
    interrupted: Column[Mask] = Column(lambda rows: rows.among("status", Status.INTERRUPTED))
    unsent: Column[Mask] = Column(lambda rows: rows.among("status", Status.UNSENT))
    lost: Column[Mask] = Column(lambda rows: np.zeros(len(rows), bool))  # unsent, since its conversation failed
    cancelled: Column[Mask] = Column(lambda rows: rows.among("status", Status.CANCELLED))
    gave_up: Column[Mask] = Column(lambda rows: rows.among("cancel_reason", CancelReason.PATIENCE))  # some of those
    retries: Column[Floats] = Column(lambda rows: _or_zero(rows["attempts"] - 1))
    dropped_attempts: Column[Floats] = Column(_dropped_attempts)  # earlier ones that the server did not refuse
    connected: Column[Mask] = Column(lambda rows: ~np.isnan(rows["sent_ns"]))
    output: Column[Integers] = Column(lambda rows: rows.fingerprints("output_hash"))
    fault: Column[Integers] = Column(lambda rows: rows.codes("output_fault"))
    checked: Column[Mask] = Column(_checked)  # for faults

    # Its times.
    due: Column[Floats] = Column(lambda rows: rows.ms("scheduled_ns"))
    sent: Column[Floats] = Column(_sent)  # or, if it got no connection, when that was tried
    first: Column[Floats] = Column(lambda rows: rows.ms("first_token_ns"))
    answer: Column[Floats] = Column(lambda rows: rows.ms("first_answer_ns"))
    last: Column[Floats] = Column(lambda rows: rows.tokens.last_ns / MS)
    end: Column[Floats] = Column(lambda rows: rows.ms("end_ns"))
    think: Column[Floats] = Column(lambda rows: _or_zero(rows.ms("think_ns")))
    lag: Column[Floats] = Column(lambda rows: rows.between("released_ns", "started_ns"))
    connecting: Column[Floats] = Column(lambda rows: _or_zero(rows.between("started_ns", "sent_ns")))
    retrying: Column[Floats] = Column(lambda rows: np.fmax(_sent(rows) - rows.ms("first_sent_ns"), 0))  # of its wait
    stamp_error: Column[Floats] = Column(lambda rows: _or_zero(rows.ms("stamp_error_ns")))
    held_first: Column[Floats] = Column(_held_first)  # how long before `first` the first token was made; NaN if unknown
    tells_queue: Column[Mask] = Column(lambda rows: rows["server_queue_ns"] >= 0)
    server_queue: Column[Floats] = Column(lambda rows: _or_zero(rows.ms("server_queue_ns")))  # as its reply says
    has_tpot: Column[Mask] = Column(_has_tpot)
    tpot_at_most: Column[Floats] = Column(_tpot_at_most)  # its TPOT or, for one in doubt, the highest that it can be
    longest_gap: Column[Floats] = Column(_longest_gap)

    # Its prompt, as the trace counts it and as the server did.
    input_tokens: Column[Floats] = Column(lambda rows: _small(rows["input_tokens"]))
    prefix_tokens: Column[Floats] = Column(lambda rows: _small(rows["prefix_tokens"]))
    tool_tokens: Column[Floats] = Column(lambda rows: _or_zero(rows["tool_tokens"]))
    field_tokens: Column[Floats] = Column(_field_tokens)  # the most that tools and a schema can add
    image_tokens: Column[Floats] = Column(_set_later)
    image_reuse: Column[Floats] = Column(_set_later)  # what images add to `prefix_tokens`, or take from it
    prompt_counted: Column[Mask] = Column(lambda rows: rows["server_input_tokens"] > 0)
    tokens_in: Column[Floats] = Column(_tokens_in)
    cached: Column[Floats] = Column(lambda rows: _small(rows["cached_tokens"]))

    # Its reply. `tokens.py` and `events.py` say what these mean.
    asked: Column[Floats] = Column(lambda rows: _small(rows["output_tokens"]))
    tokens_out: Column[Floats] = Column(lambda rows: _small(rows.tokens.output))
    shown: Column[Floats] = Column(lambda rows: _small(rows.tokens.shown))
    events: Column[Integers] = Column(lambda rows: rows.events.counts.astype(np.int32))
    unstreamed: Column[Mask] = Column(_unstreamed)
    outputless: Column[Mask] = Column(_outputless)  # embeddings and rerank, which generate nothing
    stopped: Column[Mask] = Column(_stopped)  # by itself, and not at the length asked
    counted: Column[Mask] = Column(lambda rows: rows.tokens.counted)
    short_of_events: Column[Mask] = Column(_short_of_events)
    silent: Column[Mask] = Column(lambda rows: rows.tokens.silent)
    undercounted: Column[Mask] = Column(lambda rows: rows.tokens.undercounted)
    first_unknown: Column[Mask] = Column(lambda rows: rows.tokens.first_unknown)
    maybe_hidden: Column[Mask] = Column(lambda rows: rows.tokens.maybe_hidden)
    hid_tokens: Column[Mask] = Column(lambda rows: np.zeros(len(rows), bool))  # `hidden.py` sets it
    has_grammar: Column[Mask] = Column(lambda rows: rows["has_grammar"] > 0)  # so its length was not forced
    held: Column[Mask] = Column(lambda rows: rows.tokens.held | _buffered_with_tools(rows))  # by a tool parser
    buffered: Column[Mask] = Column(lambda rows: rows.delivery.buffered & ~_buffered_with_tools(rows))
    packed: Column[Mask] = Column(lambda rows: rows.delivery.packed)
    merged: Column[Mask] = Column(lambda rows: rows.delivery.merged)
    gaps_together: Column[Floats] = Column(lambda rows: _small(rows.delivery.together))
    gaps_doubted: Column[Floats] = Column(lambda rows: _small(rows.delivery.doubted))

    def __init__(self, count: int, fetch: Callable[[Column[Any]], Any]) -> None:
        self._count, self.fetch = count, fetch

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Those of several runs, whose numbers for texts do not agree."""
        if len(parts) == 1:
            return parts[0]
        return cls(sum(map(len, parts)), lambda column: np.concatenate([part.fetch(column) for part in parts]))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, chosen: Mask | Integers | slice) -> Self:
        fetch = self.fetch
        if isinstance(chosen, slice):
            return type(self)(len(range(self._count)[chosen]), lambda column: fetch(column)[chosen])
        if chosen.dtype == bool and chosen.all():
            return self
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return type(self)(len(rows), lambda column: fetch(column).take(rows))

    @property
    def ttft(self) -> Floats:
        return elapsed(self.sent, self.first - self.held_first)

    @property
    def ttfa(self) -> Floats:
        return elapsed(self.sent, self.answer)

    @property
    def tpot(self) -> Floats:
        return np.where(self.has_tpot, self.tpot_at_most, np.nan)

    @property
    def e2el(self) -> Floats:
        return elapsed(self.sent, self.last)

    @property
    def wait(self) -> Floats:
        return elapsed(self.due, self.sent)

    def latency(self, latency: Latency) -> Floats:
        values: Floats = getattr(self, latency)
        return values

    @property
    def server(self) -> Integers:
        """A number for each replica of each URL."""
        if not self.replica.any():
            return self.url
        pairs = self.url.astype(np.int64) << 32 | self.replica
        return np.unique(pairs, return_inverse=True)[1]

    @property
    def began(self) -> Floats:
        """When its first attempt was sent. `sent` and all later times are those of its last."""
        return self.sent - self.retrying if self.retries.any() else self.sent

    @property
    def when(self) -> Floats:
        """Its place in the run: when it began, or else when it was due."""
        return np.where(np.isnan(self.sent), self.due, self.began)

    @property
    def left_as_planned(self) -> Mask:
        """They would have been left on any server, and so say nothing of this one."""
        return self.cancelled & ~self.gave_up

    @property
    def decided(self) -> Mask:
        """Those that either meet an SLO or miss it. The others were cut off or left as planned, or never came due."""
        return self.ok | self.failed | self.gave_up | self.lost

    @property
    def reuse(self) -> tuple[Floats, Floats]:
        """How many of each prompt's tokens repeat an earlier prompt, and how many it has, without the chat template.

        Tool definitions come before any prefix. They count as far as the server counted them.
        """
        tools = np.clip(self.tokens_in - self.input_tokens, 0, self.tool_tokens)
        repeated = self.prefix_tokens + np.where(self.prefix_tokens > 0, tools, 0) + self.image_reuse
        return repeated, self.input_tokens + tools + self.image_tokens

    def tagged(self, tag: str) -> Mask:
        return np.asarray(self.tag_hash == hash(tag))

    def under(self, limit: Limit) -> Mask:
        """The requests that the limit applies to."""
        chosen = self.tagged(limit.tag) if limit.tag else np.ones(len(self), bool)
        for tag in limit.exempt:
            chosen &= ~self.tagged(tag)
        return chosen

    def felt(self, latency: Latency) -> Floats:
        """As an SLO takes it. A reply with no first token is judged by its end, and a TPOT in doubt by its highest."""
        if latency is Latency.TPOT:
            return self.tpot_at_most
        if latency is Latency.ITL:
            return self.longest_gap.astype(float).round(3)
        stamps = self.first - np.nan_to_num(self.held_first) if latency is Latency.TTFT else self.last
        since = np.where(np.isnan(self.due), self.sent, self.due)
        return elapsed(since, np.where(np.isnan(stamps), self.end, stamps))

    def strain(self, slo: Slo) -> Floats:
        """The highest of its latencies as a multiple of their limits: infinite without a reply, NaN if none applies."""
        highest = np.where(self.ok & ((self.tokens_out > 0) | self.unstreamed), np.nan, np.inf)
        for limit in slo.limits:
            if not limit.is_of_gaps:
                np.fmax(highest, self.felt(limit.latency) / limit.ms, out=highest, where=self.under(limit))
        return highest

    def meets(self, slo: Slo) -> Mask:
        """It succeeded within every time that the SLO names for it, that of a percentile included."""
        return ~(self.strain(slo) > 1)


COLUMNS: list[Column[Any]] = [each for each in vars(Requests).values() if isinstance(each, Column)]


def measure_records(records: Sequence[Record], tags: Sequence[str | None] = ()) -> Requests:
    """The requests of a running journal. Most of the cost is the call's, so give it many records at a time."""
    batch = JournalBatch(records)
    return Requests(len(batch), lambda column: _hashes(tags) if column.name == "tag_hash" else column.define(batch))
