"""Replies that came in bursts, were not of the length asked, or whose counts and events do not agree."""

from collections.abc import Iterator

import numpy as np

from replay.analyze.events import FEWEST_TO_TELL
from replay.analyze.findings import Code, Finding, OfReplies
from replay.analyze.hidden import SHARED, length_known, replies_of, tokens_an_event
from replay.analyze.metrics import Latency, Quantity, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run

_OFTEN = 0.1  # of the replies; what is rarer gets only a note
_FULL_LENGTH = 0.95  # of the tokens asked: a server that leaves its end token uncounted lacks less, in replies of 20


class Bursts(Finding, frozen=True):
    code = Code.BURST_DELIVERY
    buffered: int
    packed: int
    replies: int  # that are long enough to tell

    @property
    def share(self) -> float:
        return self.buffered / self.replies


class LengthMismatch(Finding, frozen=True):
    code = Code.LENGTH_MISMATCH
    shorter: int
    longer: int
    replies: int
    got_tokens: int
    asked_tokens: int
    all_counted: bool
    forced: bool | None
    under_grammar: int  # of the shorter ones

    @property
    def eased(self) -> bool:
        against_orders = bool(self.forced) and self.shorter > self.under_grammar
        return against_orders and self.got_tokens < _FULL_LENGTH * self.asked_tokens


class HeldTokens(OfReplies, frozen=True):
    code = Code.HELD_TOKENS
    without_ttft: int
    without_tpot: int

    def share_of(self, quantity: Quantity) -> float:
        unknown: dict[Quantity, int] = {Latency.TTFT: self.without_ttft, Latency.TPOT: self.without_tpot}
        return unknown.get(quantity, self.count) / self.replies


class NoUsage(OfReplies, frozen=True):
    code = Code.NO_USAGE
    miscounted: int  # those whose events may not be their tokens
    unstreamed: bool

    @property
    def share(self) -> float:
        return self.miscounted / self.replies


class SilentTokens(OfReplies, frozen=True):
    code = Code.SILENT_TOKENS


class Undercounted(OfReplies, frozen=True):
    code = Code.UNKNOWN_TPOT


class FirstEventUnknown(OfReplies, frozen=True):
    code = Code.UNKNOWN_TPOT


class HiddenTokens(OfReplies, frozen=True):
    code = Code.HIDDEN_TOKENS
    tokens_an_event: float


class SharedEvents(Finding, frozen=True):
    code = Code.SHARED_EVENTS
    tokens_an_event: float


def check_delivery(run: Run) -> Iterator[Finding]:
    requests = run.requests
    buffered, packed = total(requests.buffered), total(requests.packed)
    long_enough = total(requests.ok & (requests.shown >= FEWEST_TO_TELL) & (requests.events > 0))
    fewest = 1 if long_enough < FEWEST_TO_TELL else 2  # one among many is a hiccup
    if buffered + packed >= max(_OFTEN * long_enough, fewest):
        yield Bursts(buffered, packed, long_enough)


def check_parser(run: Run) -> Iterator[Finding]:
    replies = replies_of(run.requests)
    held = replies[replies.held]
    if len(held):
        unknown = total(np.isnan(held.ttft)), total(~held.has_tpot)
        yield HeldTokens(len(held), len(replies), *unknown, mild=len(held) < _OFTEN * len(replies))


def check_lengths(run: Run) -> Iterator[Finding]:
    replies = replies_of(run.requests)
    is_short = (replies.tokens_out < replies.asked) & length_known(replies)
    shorter, under_grammar = total(is_short), total(is_short & replies.has_grammar)
    longer = total(replies.tokens_out > replies.asked)
    if shorter or longer:
        tokens = total(replies.tokens_out), total(replies.asked)
        forced = run.metadata.server.forces_length
        yield LengthMismatch(shorter, longer, len(replies), *tokens, bool(replies.counted.all()), forced, under_grammar)


def check_counts(run: Run) -> Iterator[Finding]:
    replies = replies_of(run.requests)
    if uncounted := total(~replies.counted):
        unstreamed = bool((replies.unstreamed & ~replies.counted).any())
        yield NoUsage(uncounted, len(replies), _miscounted(replies), unstreamed)
    kinds = {SilentTokens: replies.silent, Undercounted: replies.undercounted, FirstEventUnknown: replies.first_unknown}
    for kind, chosen in kinds.items():
        if count := total(chosen):
            yield kind(count, len(replies), mild=count < _OFTEN * len(replies))

    if (an_event := tokens_an_event(replies)) >= SHARED:
        if hidden := total(replies.hid_tokens):
            yield HiddenTokens(hidden, len(replies), an_event)
        else:
            yield SharedEvents(an_event, mild=True)


def length_ratio(requests: Requests) -> float:
    """The tokens that came, for each that was asked."""
    replies = replies_of(requests)
    asked = total(replies.asked)
    return total(np.where(length_known(replies), replies.tokens_out, replies.asked)) / asked if asked else 1


def _miscounted(replies: Requests) -> int:
    """A reply that ran to its length shows whether an event is a token. One that stopped early is taken to be alike."""
    ran_to_length = ~replies.counted & ~replies.stopped
    short = total(replies.short_of_events & ran_to_length)
    an_event_is_a_token = short < _OFTEN * total(ran_to_length)
    if an_event_is_a_token:
        return short
    return total(replies.short_of_events & (replies.unstreamed | (replies.events > 0)))
