"""Picks the calls out of trees of spans, as OpenTelemetry and Langfuse keep them."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from replay.compile.sources.agents.logged import COUNTED_ONCE, LoggedCall
from replay.compile.sources.reading import Reading

_MOST_ANCESTORS = 200  # which also ends a walk round a cycle


class Span(msgspec.Struct, kw_only=True, eq=False):
    trace: str | None
    id: str | None
    parent: str | None = None
    session: str | None = None  # which holds for its whole trace
    agent: str | None = None  # if it is a run of an agent, that one's name
    call: LoggedCall | None = None


def calls_in(spans: Iterable[Span], reading: Reading) -> Iterator[LoggedCall]:
    """Each call once, in the thread of its conversation or of its sub-agent."""
    remarks = reading.tally.remarks
    by_id: dict[tuple[str | None, str | None], Span] = {}
    sessions: dict[str | None, str] = {}
    for span in spans:
        if span.session and span.trace:
            sessions.setdefault(span.trace, span.session)
        if span.id:
            remarks[COUNTED_ONCE] += bool(span.call) and (span.trace, span.id) in by_id
            by_id[span.trace, span.id] = span
    above = {span: list(_ancestors(span, by_id)) for span in by_id.values() if span.call}
    kept = _innermost(above)
    remarks["Spans that are not model calls, such as those of tools: {}."] += len(by_id) - len(above)
    remarks["Spans that only wrap or repeat another call: {}."] += len(above) - len(kept)

    runs = {span: [each for each in above[span] if each.agent] for span in kept}  # the innermost first
    calls = {span: span.call for span in kept if span.call}
    # In each trace, the main agent is the one that makes the first call.
    mains: dict[str | None, list[Span]] = {}
    for span in sorted(kept, key=lambda span: calls[span].start_ns):
        main, call = mains.setdefault(span.trace, runs[span]), calls[span]
        session = span.session or sessions.get(span.trace)
        sub_agents = [run for run in runs[span] if run not in main]
        threads = [*(f"{run.trace}/{run.id}" for run in sub_agents), session or span.trace, None]
        call.thread, call.parent, call.loose = threads[0], threads[1], session is None
        call.agent = sub_agents[0].agent if sub_agents else None
        yield call


def _ancestors(span: Span, by_id: Mapping[tuple[str | None, str | None], Span]) -> Iterator[Span]:
    each = span
    for _ in range(_MOST_ANCESTORS):
        if (each := by_id.get((span.trace, each.parent), span)) is span:
            return
        yield each


def _innermost(above: Mapping[Span, list[Span]]) -> list[Span]:
    """Layers of libraries each report the one call. The innermost span that has its usage stands for it."""
    counted = {span for span in above if span.call and span.call.input_tokens}
    counted -= {each for span in counted for each in above[span]}
    standing = [span for span in above if counted.isdisjoint(above[span])]
    wrappers = {each for span in standing for each in above[span]}
    return [span for span in standing if span not in wrappers]
