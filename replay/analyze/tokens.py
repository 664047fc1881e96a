"""The token balance: the server's counts against the events that were seen.

TPOT is the time between two stamps, over the tokens that were made between them. If each token came in an event of its
own, that is (last event - first event) / (tokens - 1). Real replies depart from that in five ways, and `balance`
settles them in this order. A TPOT that they leave in doubt is NaN.

1. The count leaves out the reasoning, so there are more events than tokens. The reasoning is added to it.
2. The reasoning was hidden, or only summarised. The timed *span* of the reply then starts at its first answer.
3. The last tokens had no text, and so no event. One end token is dropped; more extend the span to the response's end.
4. Events hold several tokens each. Those of the first event were made before the span began, and do not count.
5. A tool parser *held back* tokens: the markup around a call, its name until that is whole, or all of it. Such a reply
   ends when its response does. If it began with text, its first event is its first token. If it began with the call,
   only the server's own time for decoding can say when that was, and without it there is no TTFT or TPOT.

For example, each of these replies has 50 events, and 490 ms between the first and the last:

    step  counted  what else is known                                   TPOT
          50       nothing                                              490 / 49  = 10 ms
    1     30       20 events of reasoning came before the answer        490 / 49  = 10 ms
    2     70       20 tokens were reasoning, and no event showed any    490 / 49  = 10 ms
    3     51       the model stopped by itself                          490 / 49  = 10 ms
    3     60       the response ended 100 ms after the last event       590 / 59  = 10 ms
    4     200      the first event held 4 tokens                        490 / 196 = 2.5 ms
    5     60       text, then a call that ended 100 ms after its event  590 / 59  = 10 ms

Every value here is an array with one entry a request, so a step is a mask and an `np.where`, not an `if`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from replay.analyze.metrics import MS, Floats, Integers, Mask

_DOUBT = 0.05  # the most that a TPOT may be off by, for want of a count: one run a side shows no smaller change
_SPARE_EVENTS = 2  # a tool's name, say, may have an event and no token of its own
_SILENT_SHARE = 0.1  # of a reply's tokens, and of its decode time: a shorter silence may be the response's ordinary end
_LEAST_SILENCE_NS = 20e6  # a busy server may take this long to send its usage and close the stream
_LONGEST_TOKEN = 3  # in mean tokens' worth of text: a first event that is shorter may be one long word
_HIDDEN_PACE = 0.8  # hidden tokens take at least this share of the time that shown ones do; the rest allows for jitter
_SEVERAL = 1.5  # tokens an event: below this, a first event of one token is no different from the others

Columns = Callable[[str], Floats]  # a stored column, by its name


@dataclass(frozen=True)
class Tokens:
    """One value a request."""

    counted: Mask  # the server gave a count; without one, each event counts as one token
    output: Floats  # all that were generated, reasoning included
    shown: Floats  # those that the events held
    last_ns: Floats  # when the last was generated
    tpot: Floats  # in ms
    tpot_at_most: Floats  # the same, but for one in doubt the highest that it can be
    silent: Mask  # the reply ended in tokens that no event showed
    undercounted: Mask  # it had more events than tokens, and reasoning does not explain them
    first_unknown: Mask  # events held several tokens, and the result does not say how many the first did
    maybe_hidden: Mask  # the tokens that have no event of their own could have been made before the first event
    held: Mask  # a tool parser held tokens back
    held_first_ms: Floats  # how long it held the first: 0 as a rule, and NaN if that is unknown


@dataclass(frozen=True)
class _Span:
    """The part of each reply that is timed: all of it, or without reasoning that was not streamed."""

    tokens: Floats
    events: Floats
    first_ns: Floats
    summarised: Mask  # events of reasoning came before it, but too few to be all of that


def balance(column: Columns, events: Integers, thoughts: Integers, ended_itself: Mask, ended_in_call: Mask) -> Tokens:
    """`thoughts` are the events before the first answer."""
    counted = column("server_output_tokens") >= np.minimum(events, 1)  # some servers fill `usage` with zeros
    stated = np.where(counted, column("server_output_tokens"), events)
    output = _with_uncounted_reasoning(column, counted, stated, events, thoughts)
    span = _timed_span(column, counted, output, events, thoughts, ended_itself)

    last_event_ns, end_ns = column("last_token_ns"), column("end_ns")
    silent = _ended_in_silence(span, last_event_ns, end_ns)
    last_ns = np.where(silent, end_ns, last_event_ns)
    span_ns = last_ns - span.first_ns

    # The first event's tokens are known only by its share of the reply's text.
    an_event = np.maximum(span.tokens / np.maximum(span.events, 1), 1)
    first_by_text = column("first_chunk_tokens") * span.tokens / np.maximum(stated, 1)
    first_by_text = np.where(span.summarised, np.nan, first_by_text)
    streamed_to_the_end = (span.events > 1) & ~silent
    first_matters = an_event - 1 > _DOUBT * (span.tokens - 1)
    first_unknown = streamed_to_the_end & np.isnan(first_by_text) & first_matters
    in_first = np.select([first_unknown, silent], [an_event, 1], _in_first_event(first_by_text, an_event))
    between = np.maximum(span.tokens - in_first, np.minimum(span.tokens, span.events) - 1)

    can_be_timed = (span_ns > 0) & (span.events > 1) & (between > 0)
    tpot = span_ns / MS / np.where(can_be_timed, between, np.nan)
    undercounted = span.events > _with_slack(span.tokens)

    # Undeclared reasoning looks like several tokens an event, but it takes time, and leaves the first event no smaller
    # than the rest. Speculative decoding sends the first token alone.
    gaps = span.events - 1.0
    has_extra = streamed_to_the_end & (between > _with_slack(gaps))
    time_for_extra_ns = _HIDDEN_PACE * (between - gaps) * span_ns / np.maximum(gaps, 1)
    had_the_time = span.first_ns - column("sent_ns") >= time_for_extra_ns
    first_alone = (an_event >= _SEVERAL) & (first_by_text <= 1)

    found = Tokens(
        counted=counted,
        output=output,
        shown=np.where(silent, events, span.tokens + np.where(span.summarised, thoughts, 0)),
        last_ns=last_ns,
        tpot=np.where(first_unknown | undercounted, np.nan, tpot),
        tpot_at_most=tpot,
        silent=silent,
        undercounted=undercounted,
        first_unknown=first_unknown,
        maybe_hidden=counted & has_extra & had_the_time & ~first_alone,
        held=np.zeros_like(counted),
        held_first_ms=np.zeros_like(tpot),
    )
    showed_a_call = (ended_in_call | (column("first_call_ns") >= 0)) & (events > 0)
    showed_nothing = (column("offers_tools") > 0) & (events == 0) & np.isnan(last_event_ns)
    held = counted & (showed_a_call | showed_nothing) & (span.tokens > span.events + _SPARE_EVENTS)
    return _with_held(found, held, column, span) if held.any() else found


def _with_uncounted_reasoning(
    column: Columns, counted: Mask, stated: Floats, events: Integers, thoughts: Integers
) -> Floats:
    """All that was generated. A count has left the reasoning out if the events, or the reasoning alone, exceed it."""
    declared = np.nan_to_num(column("reasoning_tokens"))
    reasoning = np.where(declared > 0, declared, thoughts)
    left_out = counted & ((events - stated > reasoning / 2) | (declared > stated))
    return np.where(left_out, stated + reasoning, stated)


def _timed_span(
    column: Columns, counted: Mask, output: Floats, events: Integers, thoughts: Integers, ended_itself: Mask
) -> _Span:
    declared = np.nan_to_num(column("reasoning_tokens"))
    answer, answer_events = output - declared, events - thoughts
    # The most reasoning that its events can have held, at the answer's tokens an event.
    most_shown = np.where(thoughts > 0, _with_slack(thoughts * answer / np.maximum(answer_events, 1)), 0)
    hidden = counted & (declared > most_shown) & (answer_events <= _with_slack(answer)) & (events < output)
    summarised = hidden & (thoughts > 0)
    tokens, span_events = np.where(hidden, answer, output), np.where(hidden, answer_events, events)
    has_end_token = ended_itself & (tokens == span_events + 1)  # which has no text
    return _Span(
        tokens=np.where(has_end_token, tokens - 1, tokens),
        events=span_events,
        first_ns=np.where(summarised, column("first_answer_ns"), column("first_token_ns")),
        summarised=summarised,
    )


def _with_held(found: Tokens, held: Mask, column: Columns, span: _Span) -> Tokens:
    """Times the `held` replies up to the end of their responses, or by the server's own time for decoding."""
    sent_ns, end_ns, decode_ns = column("sent_ns"), column("end_ns"), column("server_decode_ns")
    call_ns = np.where(np.isnan(column("first_call_ns")), column("first_answer_ns"), column("first_call_ns"))
    opens_with_call = ~(call_ns > span.first_ns)  # and so does one with no stamp at all
    first_made_ns = np.maximum(end_ns - decode_ns, sent_ns)
    held_first_ms = np.where(opens_with_call, np.maximum(column("first_token_ns") - first_made_ns, 0) / MS, 0)

    # What was held before the first event moves the TPOT of a long call too little to matter.
    span_is_whole = ~opens_with_call | (span.tokens <= _with_slack(span.events))
    gaps = np.maximum(span.tokens - 1, 1)
    seen_gaps = np.where(opens_with_call, np.maximum(span.events - 1, 1), gaps)
    by_events = np.where(span_is_whole & (span.events > 1), (end_ns - span.first_ns) / seen_gaps, np.nan)
    by_server = decode_ns / np.maximum(found.output - 1, 1)
    tpot = np.where(decode_ns > 0, by_server, by_events) / MS
    at_most = np.where(np.isnan(tpot), (end_ns - sent_ns) / gaps / MS, tpot)
    return replace(
        found,
        last_ns=np.where(held, end_ns, found.last_ns),
        tpot=np.where(held, tpot, found.tpot),
        tpot_at_most=np.where(held, at_most, found.tpot_at_most),
        silent=found.silent & ~held,
        first_unknown=found.first_unknown & ~held,
        maybe_hidden=found.maybe_hidden & ~held,
        held=held,
        held_first_ms=np.where(held, held_first_ms, 0),
    )


def _with_slack(tokens: Floats) -> Floats:
    """The most that still passes for the same count."""
    return tokens * (1 + _DOUBT) + _SPARE_EVENTS


def _ended_in_silence(span: _Span, last_event_ns: Floats, end_ns: Floats) -> Mask:
    """The time after the last event fits the tokens that had none. Several tokens an event leave no such time."""
    unseen, streaming_ns = span.tokens - span.events, last_event_ns - span.first_ns
    unseen_ns = unseen * streaming_ns / np.maximum(span.events - 1, 1)  # at the pace of the events
    least_ns = np.maximum(unseen_ns / 2, _SILENT_SHARE * streaming_ns)
    many_unseen: Mask = (span.events > 0) & (unseen >= np.maximum(_SILENT_SHARE * span.tokens, 1))
    long_enough: Mask = end_ns - last_event_ns > np.maximum(least_ns, _LEAST_SILENCE_NS)
    return many_unseen & long_enough


def _in_first_event(by_text: Floats, an_event: Floats) -> Floats:
    """Servers send the first token alone, or as many as in any event. The text is too rough to tell finer than that,
    unless it is far from both."""
    as_the_others = np.abs(by_text - an_event) <= 2 * _DOUBT * an_event
    return np.select([as_the_others, by_text > _LONGEST_TOKEN], [an_event, by_text], 1)
