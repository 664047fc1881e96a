"""Picks the calls out of trees of spans, as OpenTelemetry and Langfuse keep them.

Each layer of libraries may report the one call: a framework, an instrumentation, and the SDK itself. Their spans are
nested or side by side, and each knows a part. The innermost that has the counts stands for the call, and takes what
it lacks from the others.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from replay.compile.conversation import Note
from replay.compile.sources.call import COUNTED_ONCE, Call, Found, Outcome

_MOST_ANCESTORS = 200  # which also ends a walk round a cycle
_MOST_AT_ONCE = 32  # of the spans that began just before one, which bounds the work for each
_LEAST_SHARE_OF_TIME = 0.8  # a layer adds little to the time of the call under it


class Span(msgspec.Struct, kw_only=True, eq=False):
    trace: str | None
    id: str | None
    parent: str | None = None
    name: str | None = None  # which tells the layer that wrote it
    session: str | None = None  # which holds for its whole trace
    agent: str | None = None  # if it is a run of an agent, that one's name
    call: Call | None = None


def calls_in(spans: Iterable[Span]) -> Iterator[Found]:
    """Each call once, in the session of its conversation or of its sub-agent."""
    by_id: dict[tuple[str | None, str | None], Span] = {}
    sessions: dict[str | None, str] = {}
    for span in spans:
        if span.session and span.trace:
            sessions.setdefault(span.trace, span.session)
        if span.call and (span.trace, span.id) in by_id:
            yield Note(COUNTED_ONCE)
        if span.id:
            by_id[span.trace, span.id] = span
    all_calls = {span: span.call for span in by_id.values() if span.call}
    calls = {span: call for span, call in all_calls.items() if call.outcome is Outcome.ANSWERED}
    yield from (call for span, call in all_calls.items() if span not in calls)
    above = {span: list(_ancestors(span, by_id)) for span in calls}
    runs = {span: [each for each in above[span] if each.agent] for span in calls}  # the innermost first
    kept = _without_twins(sorted(_innermost(calls, above), key=lambda span: calls[span].start_ns), calls, runs)
    _take_from_layers(kept, calls, above)
    yield Note("Spans that are not model calls, such as those of tools: {}.", len(by_id) - len(all_calls))
    yield Note("Spans that only wrap or repeat another call: {}.", len(calls) - len(kept))

    mains: dict[str | None, list[Span]] = {}  # in each trace, the main agent is the one that makes the first call
    for span in kept:
        main, call = mains.setdefault(span.trace, runs[span]), calls[span]
        session = span.session or sessions.get(span.trace)
        sub_agents = [run for run in runs[span] if run not in main]
        owners = [*(f"{run.trace}/{run.id}" for run in sub_agents), session or span.trace, None]
        call.session, call.parent, call.loose = owners[0], owners[1], session is None
        call.agent = sub_agents[0].agent if sub_agents else None
        yield call


def _ancestors(span: Span, by_id: Mapping[tuple[str | None, str | None], Span]) -> Iterator[Span]:
    each = span
    for _ in range(_MOST_ANCESTORS):
        each = by_id.get((span.trace, each.parent), span)
        if each is span:
            return
        yield each


def _innermost(calls: Mapping[Span, Call], above: Mapping[Span, list[Span]]) -> list[Span]:
    counted = {span for span, call in calls.items() if call.input_tokens}
    counted -= {each for span in counted for each in above[span]}
    standing = [span for span in calls if counted.isdisjoint(above[span])]
    wrappers = {each for span in standing for each in above[span]}
    return [span for span in standing if span not in wrappers]


def _without_twins(spans: list[Span], calls: Mapping[Span, Call], runs: dict[Span, list[Span]]) -> list[Span]:
    """For spans in order of start. Of two that lie side by side for one call, the later and shorter gives the times."""
    kept: list[Span] = []
    layers: dict[Span, set[str | None]] = defaultdict(set)  # that each span has taken in
    for span in spans:
        layers[span].add(span.name)
        others = (each for each in reversed(kept[-_MOST_AT_ONCE:]) if span.name not in layers[each])
        twin = next((each for each in others if _are_twins(calls[each], calls[span], each.trace == span.trace)), None)
        if twin is None:
            kept.append(span)
            continue
        layers[twin].add(span.name)
        runs[twin] = max(runs[twin], runs[span], key=len)
        calls[twin].take_from(calls[span])
        calls[twin].start_ns, calls[twin].end_ns = calls[span].start_ns, calls[span].end_ns
    return kept


def _are_twins(outer: Call, inner: Call, share_a_trace: bool) -> bool:
    if outer.id and inner.id:
        return outer.id == inner.id and outer.overlaps(inner)
    outer_ns, inner_ns = (call.until_ns - call.start_ns for call in (outer, inner))
    is_within = inner.until_ns <= outer.until_ns and inner_ns >= _LEAST_SHARE_OF_TIME * outer_ns
    models = sorted((outer.tag or "", inner.tag or ""), key=len)
    if not (share_a_trace and is_within and models[0].rpartition("/")[2] in models[1]):
        return False
    signs = [ours == theirs for ours, theirs in zip(_signs(outer), _signs(inner), strict=True) if ours and theirs]
    return bool(signs) and all(signs)


def _signs(call: Call) -> tuple[object, ...]:
    """What two accounts of one call agree on, if both have it."""
    asked, answered = (parts[-1].content if parts else None for parts in (call.messages, call.reply))
    return call.input_tokens, call.output_tokens, asked, answered


def _take_from_layers(kept: list[Span], calls: Mapping[Span, Call], above: Mapping[Span, list[Span]]) -> None:
    """From the spans that wrap one call and no other, and from those inside it."""
    wrapped = Counter(each for span in kept for each in above[span])
    for span in kept:
        for wrapper in above[span]:
            if wrapper in calls and wrapped[wrapper] == 1:
                calls[span].take_from(calls[wrapper])
    standing = set(kept)
    for span in (span for span in calls if span not in standing):
        for holder in standing.intersection(above[span]):
            calls[holder].take_from(calls[span])
