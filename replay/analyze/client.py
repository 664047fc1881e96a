"""The one judgement of the client: was it late enough to move the figures, and did the server get the load asked for?

**Was it late?** A request's lateness is the larger of how late it was sent and how late its reply may have been read.
Every machine is late now and then, so the later the client was, the fewer requests it takes to give `client_lag`:

    a stall    100 ms or more                                   one request
    a hiccup   over 20 ms, and over 5% of its TTFT or a TPOT    1% of the requests
    a habit    over 4 ms, and over 5% of its TTFT               90% of the requests
    merging    several events came in one late read             a fifth of all gaps

Of 1,000 requests with a TTFT of 100 ms, nine that leave 30 ms late give no warning, and ten do.

**Was the load held?** This looks at the outcome, so it catches a shortfall whatever its cause. `load_not_held` comes of
three comparisons: each send of an open loop with when it could have left, the run's length with its duration, and the
time for which slots were *held* with the time for which work *wanted* them.

For example, one user sends ten requests of 100 ms, and each but the first leaves 50 ms after the last has ended. Work
wanted the slot for 1,450 ms and held it for 1,000, so it was idle for 31% of the time. The idle time is then shared out
among the causes that the rows show (late sends, slow connections, an outage, a full replica), and the largest is named.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
import numpy as np

from replay.analyze.events import CALM_MS, FEWEST_TO_TELL, STALL_MS
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Floats, Integers, Mask, total
from replay.analyze.requests import Requests
from replay.analyze.sessions import Conversations
from replay.trace.metadata import ClientInfo, RunMetadata

# How late the client may be, and for what share of the requests, before it moves their latencies.
HICCUP_MS = 20  # any busy machine is late by less than this now and then
_HICCUP_SHARE = 0.01  # as many as decide a p99
_CALM_SHARE = 0.9  # lateness just over `CALM_MS` moves only a figure that nearly all requests share
_SHARE_OF_TTFT = 0.05  # less than this moves no verdict
_MERGED_SHARE = 0.2  # of all gaps: where fewer are left out, the rest still stand for the run

# How much of the load may be missing.
_TOLERANCE = 0.1  # of the slots' time, and of the duration: the edges of a short run alone may lose some percent
_HANDOVER_MS = 1  # what a client with time to spare may take to refill a slot
_LONGEST_REST_MS = 1000  # of a loop's user, after a request to a server that is down
_SATURATED = 0.9  # of a core: such a client has no time to spare, so none is excused
# An open loop is off its schedule once this share of its sends is later than this. It is well over `HICCUP_MS`, and
# more requests than decide a p99, so that one hiccup is not also told as a lost load.
LATE_MS, _LATE_SHARE = 50, 0.02


class ClientLag(Finding, frozen=True):
    code = Code.CLIENT_LAG
    touched: int
    requests: int
    worst_send_ms: float
    worst_read_ms: float
    doubted_gaps: float  # as a share of all
    client: ClientInfo

    @property
    def share(self) -> float:
        return self.doubted_gaps


class Bottleneck(Enum):
    LATE_CLIENT = auto()
    IDLE_CLIENT = auto()  # it had work for free slots
    CONNECTING = auto()  # connections were slow to open
    OUTAGE = auto()  # a loop's users rested after failures
    FULL_REPLICA = auto()  # requests waited for a replica that held its whole share of the slots
    TRACE = auto()  # it holds too little for the load


class Shortfall(msgspec.Struct, frozen=True):
    cause: Bottleneck


class LateSends(Shortfall, frozen=True):
    late: int
    requests: int
    worst_ms: float


class IdleSlots(Shortfall, frozen=True):
    slots: int
    share: float
    closed_loop: bool


class TraceRanOut(Shortfall, frozen=True):
    length_s: float
    duration_s: float


class TooFewConversations(Shortfall, frozen=True):
    conversations: int
    users: int


class LoadNotHeld(Finding, frozen=True):
    code = Code.LOAD_NOT_HELD
    shortfalls: list[Shortfall]
    client: ClientInfo


@dataclass(frozen=True)
class Client:
    lag: ClientLag | None
    shortfalls: list[Shortfall]
    failed: bool  # some requests, for want of files, ports or memory
    loose_stamps: Mask  # the replies of which no gap can be trusted

    @property
    def disturbed(self) -> bool:
        """It was late or failed, so the server is not to blame for all that the figures show."""
        return self.failed or self.lag is not None

    @property
    def lost_load(self) -> bool:
        """It did not send the load that was asked for, though the trace and the server allowed it."""
        return any(each.cause in (Bottleneck.LATE_CLIENT, Bottleneck.IDLE_CLIENT) for each in self.shortfalls)


def judge_client(
    requests: Requests, conversations: Conversations, metadata: RunMetadata, stop: float, was_edited: Callable[[], bool]
) -> Client:
    """`stop` is when the run stopped sending."""
    lag, loose_stamps = _lag(requests, metadata.client)
    shortfalls: list[Shortfall] = []
    if not np.isnan(requests.sent).all():
        if not metadata.settings.load.concurrency:
            shortfalls += _late_sends(requests)
        absent = [*_short_run(requests, metadata), *_unused_slots(requests, conversations, metadata, stop)]
        if absent and not was_edited():  # rows that someone has filtered out look like load that was never sent
            shortfalls += absent
    return Client(lag, shortfalls, bool(requests.client_failed.any()), loose_stamps)


def _lag(requests: Requests, client: ClientInfo) -> tuple[ClientLag | None, Mask]:
    """The finding, and the replies of which no gap can be trusted."""
    begun = total(~np.isnan(requests.sent))
    gaps = total(np.maximum(requests.events - 1, 0), requests.ok)
    loose = np.zeros(len(requests), bool)
    touched = _touched_by_lateness(requests, begun, gaps)
    if not touched:
        return None, loose
    doubted = total(requests.gaps_doubted)
    # The kernel's stamps are true but for those that share a read. Any other stamp may be as late as its bound.
    if client.transport != "kernel" or (client.unstamped_reads or 0) > _HICCUP_SHARE * begun:
        mean_gap = (requests.last - requests.first) / np.maximum(requests.events - 1, 1)
        loose = requests.ok & (requests.stamp_error > np.maximum(mean_gap / 4, CALM_MS))
        doubted += total(requests.events - 1 - requests.gaps_doubted, loose)
    lag = ClientLag(
        touched=touched,
        requests=max(begun, touched),
        worst_send_ms=float(np.fmax.reduce(requests.lag, initial=0)),
        worst_read_ms=float(np.fmax.reduce(requests.stamp_error, initial=0)),
        doubted_gaps=doubted / max(gaps, 1),
        client=client,
    )
    return lag, loose


def _touched_by_lateness(requests: Requests, begun: int, gaps: int) -> int:
    """How many requests the worst kind of lateness touched, or 0 if no kind touched enough to matter."""
    lateness = np.fmax(requests.lag, requests.stamp_error)
    late, late_ms = requests[lateness > CALM_MS], lateness[lateness > CALM_MS]
    moves_ttft = late_ms > _SHARE_OF_TTFT * np.nan_to_num(np.fmin(late.ttft, late.e2el))
    moves_tpot = late.stamp_error > late.tpot_at_most
    touched = total(late_ms >= STALL_MS)

    hiccups = total((late_ms > HICCUP_MS) & (moves_ttft | moves_tpot))
    if hiccups >= _HICCUP_SHARE * begun:
        touched = max(touched, hiccups)

    # One hiccup touches every open stream, so a habit shows only in several whole sets of them.
    habitual = total(moves_ttft)
    if habitual >= _CALM_SHARE * begun and habitual >= FEWEST_TO_TELL * _mean_in_flight(requests):
        touched = max(touched, habitual)

    many_merged = total(requests.gaps_together, requests.merged) >= _MERGED_SHARE * gaps
    if many_merged or total(requests.gaps_doubted) >= gaps / 2:
        touched = max(touched, total(requests.merged))
    return touched


def _mean_in_flight(requests: Requests) -> float:
    span = np.fmax.reduce(requests.end, initial=0) - np.fmin.reduce(requests.sent, initial=np.inf)
    return max(float(np.nansum(requests.end - requests.sent) / span), 1) if span > 0 else 1


def _late_sends(requests: Requests) -> Iterator[Shortfall]:
    late_ms = requests.lag + requests.connecting
    late, begun = late_ms > LATE_MS, total(~np.isnan(late_ms))
    if late.sum() >= max(_LATE_SHARE * begun, 2):
        yield LateSends(_largest(_delays(requests[late])), total(late), begun, float(np.nanmax(late_ms)))


def _short_run(requests: Requests, metadata: RunMetadata) -> Iterator[Shortfall]:
    duration_s = metadata.settings.load.duration_s
    if duration_s and duration_s < math.inf and not metadata.stopped:
        length_s = float(np.nanmax(np.fmax(requests.end, requests.sent))) / 1e3
        if length_s < (1 - _TOLERANCE) * duration_s:
            yield TraceRanOut(Bottleneck.TRACE, length_s, duration_s)


def _unused_slots(
    requests: Requests, conversations: Conversations, metadata: RunMetadata, stop: float
) -> Iterator[Shortfall]:
    load = metadata.settings.load
    slots = load.slots
    if not slots:
        return
    begun = ~np.isnan(requests.sent)
    end = np.where(begun & np.isnan(requests.end), np.nanmax(requests.sent), requests.end)  # if the client died
    if load.concurrency:
        wanted, held = _users_time(requests, end, conversations, slots, stop)
    else:
        wanted = _time_in_slots(requests.due[begun], end[begun], slots)
        held = float(np.nansum(end - requests.began))

    idle = wanted - held
    excused = 0 if (metadata.client.busy or 0) >= _SATURATED else _HANDOVER_MS * total(begun)
    if idle > max(_TOLERANCE * wanted, excused, HICCUP_MS * slots):
        spent = _delays(requests)
        left = max(idle - sum(spent.values()), 0)
        replicas = len(metadata.settings.urls)
        if load.concurrency:
            rests = total(requests.failed) if load.loop else 0
            spent[Bottleneck.OUTAGE] = min(left, _LONGEST_REST_MS * rests)
        elif replicas > 1:
            beyond_shares = max(wanted - _time_in_shares(requests, end, slots, replicas), 0)
            spent[Bottleneck.FULL_REPLICA] = min(left, beyond_shares)
        spent[Bottleneck.IDLE_CLIENT] = idle - sum(spent.values())
        yield IdleSlots(_largest(spent), slots, idle / wanted, bool(load.concurrency))
    if load.concurrency and conversations.count < (1 - _TOLERANCE) * slots:
        yield TooFewConversations(Bottleneck.TRACE, conversations.count, slots)


def _users_time(
    requests: Requests, end: Floats, conversations: Conversations, users: int, stop: float
) -> tuple[float, float]:
    """How long a closed loop's conversations wanted a slot, and how long they were in flight or thinking."""
    if (own := conversations.of_request) is None:
        held = float(np.nansum(end - requests.began))
    else:
        thought = (requests.think > 0) & ~requests.lost
        in_flight = own, requests.began, end
        thinking = own[thought], (requests.due - requests.think)[thought], requests.due[thought]
        held = _time_covered(*map(np.append, in_flight, thinking))

    handed_over = np.nan_to_num(np.sort(conversations.earliest(requests.due))[:users])  # by a warm-up, one by one
    wanted_from = np.full(conversations.count, handed_over.max(initial=0))
    wanted_from[: len(handed_over)] = handed_over
    last_end = conversations.latest(end)
    had_more = conversations.any(requests.unsent & ~requests.lost)
    wanted_until = np.fmax(last_end, np.where(had_more, stop, 0))
    held += float(np.nansum(wanted_until - last_end))  # one that began and was cut was thinking until the stop
    return _time_in_slots(wanted_from, wanted_until, users), held


def _time_in_slots(starts: Floats, ends: Floats, slots: int) -> float:
    """The sum over time of the spans that are open, counting no more than `slots` at once. It reuses the arrays."""
    starts.sort()
    ends.sort()
    np.maximum(starts[slots:], ends[:-slots], out=starts[slots:])  # a span counts from when a slot is free for it
    return float(np.sum(ends - starts, where=ends > starts))


def _time_in_shares(requests: Requests, end: Floats, slots: int, replicas: int) -> float:
    """How long requests wanted slots that they could have had: no replica holds more than its share."""
    share, begun = math.ceil(slots / replicas), ~np.isnan(requests.sent)
    of_replicas = (begun & (requests.url == url) for url in np.unique(requests.url[begun]))
    return sum(_time_in_slots(requests.due[own], end[own], share) for own in of_replicas)


def _time_covered(owners: Integers, starts: Floats, ends: Floats) -> float:
    """The sum, over owners, of the time in which any of that owner's spans is open."""
    known = ends > starts
    if not known.any():
        return 0
    apart = owners[known] * (np.nanmax(ends) - np.nanmin(starts))  # lays the owners end to end
    starts, ends = starts[known] + apart, ends[known] + apart
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    starts[1:] = np.maximum(starts[1:], reach[:-1])
    return float((reach - starts).sum())


def _delays(requests: Requests) -> dict[Bottleneck, float]:
    """The time between having a slot and leaving, in ms."""
    return {
        Bottleneck.LATE_CLIENT: float(np.nansum(requests.lag)),
        Bottleneck.CONNECTING: float(requests.connecting.sum()),
    }


def _largest(spent: dict[Bottleneck, float]) -> Bottleneck:
    return max(spent, key=spent.__getitem__)
