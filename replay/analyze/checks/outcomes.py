"""The requests that are in no figure, what the client did to the rest, and the figures that cover only a part."""

from collections.abc import Iterator

import msgspec
import numpy as np

from replay.analyze.client import LoadNotHeld
from replay.analyze.failures import Failure
from replay.analyze.findings import Code, Finding, OfReplies
from replay.analyze.metrics import total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.analyze.steady import ThinWindow
from replay.errors import InputError

_FEW_READS = 0.01  # for each request: too few to decide a p99
_LEAST_OUTAGE = 10  # requests: fewer failures at the end of a run may be chance


class FinalOutage(msgspec.Struct, frozen=True):
    """The server answered for a while, and then failed every request that it was sent."""

    since_s: float
    requests: int


class Errors(Finding, frozen=True):
    code = Code.ERRORS
    failed: int
    finished: int
    commonest: Failure
    lost_turns: int
    by_the_client: int
    outage: FinalOutage | None


class Partial(Finding, frozen=True):
    code = Code.PARTIAL
    why: str | None
    requests: int
    interrupted: int
    unsent: int


class ThroughProxy(Finding, frozen=True):
    pass


class UnstampedReads(Finding, frozen=True):
    reads: int | None  # None for all of them
    worst_ms: float


class UntimedConversations(Finding, frozen=True):
    why: str


class UnfinishedConversations(Finding, frozen=True):
    finished: int
    left_out: int


class OnlyReasoning(OfReplies, frozen=True):
    pass


def check_failures(run: Run) -> Iterator[Finding]:
    requests, stopped = run.requests, run.metadata.stopped
    if run.failures:
        failed = total(requests.failed)
        after_failures = run.conversations.spread(run.conversations.any(requests.failed))
        lost, ours = total(requests.lost, after_failures), total(requests.client_failed)
        finished = failed + total(requests.ok | requests.cancelled)
        yield Errors(failed, finished, run.failures[0], lost, ours, _final_outage(requests))
    interrupted, unsent = total(requests.interrupted), total(requests.unsent & ~requests.lost)
    if interrupted or ((stopped or unsent) and not run.ran_its_duration):
        why = (stopped.message or stopped.reason) if stopped else None
        yield Partial(why, len(requests), interrupted, unsent)


def _final_outage(requests: Requests) -> FinalOutage | None:
    if not requests.ok.any():
        return None
    last_success_ms = float(requests.end[requests.ok].max())
    failed_since = total(requests.failed & ~requests.client_failed, requests.sent >= last_success_ms)
    return FinalOutage(last_success_ms / 1e3, failed_since) if failed_since >= _LEAST_OUTAGE else None


def check_client(run: Run) -> Iterator[Finding]:
    client = run.metadata.client
    if run.client.shortfalls:
        yield LoadNotHeld(run.client.shortfalls, client)
    if client.proxy:
        yield ThroughProxy()
    if run.client.lag:
        yield run.client.lag
        return
    many_unstamped = (client.unstamped_reads or 0) > max(_FEW_READS * len(run.requests), 1)
    if many_unstamped or client.transport == "aiohttp":
        worst_ms = float(run.requests.stamp_error.max(initial=0))
        yield UnstampedReads(client.unstamped_reads if many_unstamped else None, worst_ms)


def check_coverage(run: Run) -> Iterator[Finding]:
    requests, sessions = run.requests, run.sessions
    if isinstance(sessions, InputError):
        yield UntimedConversations(sessions.message)
    elif sessions and sessions.left_out:
        yield UnfinishedConversations(len(sessions.total), sessions.left_out)
    first_tokens, answers = (total(~np.isnan(stamps), requests.ok) for stamps in (requests.first, requests.answer))
    if 0 < answers < first_tokens:
        yield OnlyReasoning(first_tokens - answers, first_tokens)
    if isinstance(run.steady, ThinWindow):
        yield run.steady
