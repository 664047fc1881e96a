"""Codex's session logs, in which a count of tokens closes each call.

A `session_meta` line begins a thread. A fork of one may begin with a copy of its parent's lines, counts and all, each
stamped with the time of the fork. Those are no calls, but they say which of the parent's prompts the fork continues.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replay.compile.conversation import Note
from replay.compile.sources.call import Call, Found
from replay.compile.sources.dialects import Translation
from replay.compile.sources.logs.fields import name
from replay.compile.sources.logs.reader import LogReader, Options
from replay.compile.sources.values import SourceRecord, first, tokens

_COUNTS = ("input_tokens", "cached_input_tokens", "output_tokens")
_QUICKEST_NS = 5_000_000  # lines are copied in far less than this, and no server answers so soon

_Usage = tuple[int, ...]  # as `_COUNTS`


class _Kind(enum.Enum):
    META = enum.auto()
    CONTEXT = enum.auto()
    QUESTION = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    # Newer versions count each call twice, once in each of these ways.
    TOKEN_COUNT = enum.auto()
    USAGE_RECORD = enum.auto()


class _Meta(NamedTuple):
    id: str | None
    forked_from: str | None = None
    parent: str | None = None
    agent: str | None = None
    first_own_line: int = 0


class _Line(NamedTuple):
    time_ns: int
    kind: _Kind
    number: int | None = None
    meta: _Meta = _Meta(None)
    model: str | None = None
    usage: _Usage = ()  # of one call
    totals: _Usage = ()  # of the thread so far


@dataclass
class _Thread:
    meta: _Meta
    begun_ns: int
    lines: list[_Line] = field(default_factory=list)


class _Counted(NamedTuple):
    call: Call
    usage: _Usage
    line: _Line


class Codex(LogReader):
    name = "codex"
    keys = "timestamp type payload ordinal"

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._lines: list[_Line] = []  # of the file that is being read
        self._threads: dict[str | None, _Thread] = {}

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        kinds = ("session_meta", "turn_context", "response_item", "event_msg")
        return "payload" in record and record.get("type") in kinds

    def read(self, record: SourceRecord) -> list[Found]:
        payload = record.get("payload")
        if not (kind := _kind(name(record, "type"), payload)):
            return []
        line = _Line(self.instant_ns(record.get("timestamp"), "s"), kind, tokens(record, "ordinal"))
        if kind is _Kind.META:
            line = line._replace(meta=_meta(payload))
        elif kind is _Kind.CONTEXT:
            line = line._replace(model=name(payload, "model"))
        elif kind is _Kind.USAGE_RECORD:
            line = line._replace(usage=_counts(payload, "usage"))
        elif kind is _Kind.TOKEN_COUNT:
            totals = _counts(payload, "info.total_token_usage", is_sum=True)
            line = line._replace(usage=_counts(payload, "info.last_token_usage"), totals=totals)
        self._lines.append(line)
        return []

    def end_file(self) -> list[Found]:
        """A file may be several that were joined, or have its newest line first."""
        lines, self._lines = self._lines, []
        if lines and lines[-1].kind is _Kind.META and lines[0].kind is not _Kind.META:
            lines.reverse()
        metas = [line for line in lines if line.kind is _Kind.META]
        thread = None
        for line in lines:
            if thread is None or (line.kind is _Kind.META and not _is_copy_in(thread, line)):
                first_line = line if line.kind is _Kind.META or not metas else metas[0]
                meta = first_line.meta._replace(id=first_line.meta.id or f"thread {len(self._threads)}")
                thread = self._threads.setdefault(meta.id, _Thread(meta, first_line.time_ns))
            if line.kind is not _Kind.META:
                thread.lines.append(line)
        return []

    def end(self) -> Iterator[Found]:
        counted = {id_: list(_calls_of(thread)) for id_, thread in self._threads.items()}
        for id_, thread in self._threads.items():
            inherited = counted.get(thread.meta.forked_from, []) if thread.meta.forked_from else []
            copies = _copies(thread, counted[id_], inherited)
            own = [each.call for each in counted[id_][copies:]]
            yield Note("Calls that a fork copied from its parent, which are not its own: {}.", copies)
            if own and inherited:
                earlier = [each for each in inherited if each.call.until_ns <= own[0].start_ns]
                base = _last_with(counted[id_][copies - 1].usage, earlier) if copies else None
                own[0].continues = (base or earlier[-1]).call.id if earlier else None
            for call in own:
                if inherited and not call.parent:  # the user's own fork, for which the parent does not wait
                    call.parent, call.agent, call.background = thread.meta.forked_from, "fork", True
                yield call


def _kind(line_type: str | None, payload: Any) -> _Kind | None:
    item_type = name(payload, "type") or ""
    match line_type:
        case "session_meta":
            return _Kind.META
        case "turn_context":
            return _Kind.CONTEXT
        case "token_usage_record":
            return _Kind.USAGE_RECORD
        case "response_item" if name(payload, "role") == "user":
            return _Kind.QUESTION
        case "response_item":  # a message from another agent, like any kind that is new to us, is input
            is_output = name(payload, "role") == "assistant" or item_type == "reasoning" or item_type.endswith("_call")
            return _Kind.OUTPUT if is_output else _Kind.INPUT
    return _Kind.TOKEN_COUNT if "token_count" in (line_type, item_type) else None


def _meta(payload: Any) -> _Meta:
    return _Meta(
        name(payload, "id"),
        name(payload, "forked_from_id"),
        name(payload, "parent_thread_id source.subagent.thread_spawn.parent_thread_id"),
        name(payload, "agent_nickname source.subagent.thread_spawn.agent_nickname"),
        tokens(payload, "subagent_history_start_ordinal") or 0,
    )


def _counts(payload: Any, key: str, is_sum: bool = False) -> _Usage:
    """A running sum may pass the limit on one call's tokens."""
    usage, found = first(payload, key), []
    for each in _COUNTS:
        value = first(usage, each)
        found.append(value if is_sum and type(value) is int else tokens(usage, each) or 0)
    return tuple(found) if any(found) else ()


def _is_copy_in(thread: _Thread, line: _Line) -> bool:
    """Of a `session_meta` line: an ancestor's comes before a fork's other lines, or is stamped after the fork began."""
    is_of_parent = line.meta.id == thread.meta.forked_from and line.time_ns >= thread.begun_ns
    return bool(thread.meta.forked_from) and (not thread.lines or is_of_parent)


def _calls_of(thread: _Thread) -> Iterator[_Counted]:
    model = None
    totals: _Usage = (0, 0, 0)
    fed_ns = start_ns = None  # when the next call may have begun, and when the one that is being answered did
    output_ns = 0
    unpaired: _Line | None = None  # the last count, until the same one has come in the other way
    seen: set[_Line] = set()  # a log may have been saved twice
    for line in sorted(thread.lines, key=lambda line: line.time_ns):
        match line.kind:
            case _Kind.CONTEXT:
                model = line.model
            case _Kind.QUESTION:  # output before it that has no count is of a call that was interrupted
                fed_ns, start_ns = line.time_ns, None
            case _Kind.INPUT:
                fed_ns = line.time_ns
            case _Kind.OUTPUT:
                start_ns, output_ns = start_ns or fed_ns or line.time_ns, line.time_ns
            case _ if line not in seen and line.totals != totals:
                seen.add(line)
                usage = line.usage or tuple(max(0, now - then) for now, then in zip(line.totals, totals, strict=False))
                totals = line.totals or totals
                if not any(usage):
                    continue
                if unpaired and unpaired.kind is not line.kind and unpaired.usage == usage:
                    unpaired = None
                    continue
                counted_after_tools = start_ns is not None and (fed_ns or 0) > output_ns
                call = Call(
                    id=f"{thread.meta.id}/{len(seen)}",
                    start_ns=start_ns or fed_ns or line.time_ns,
                    end_ns=output_ns if counted_after_tools else line.time_ns,
                    session=thread.meta.id,
                    parent=thread.meta.parent,
                    agent=thread.meta.agent,
                    tag=model,
                    resends_history=True,
                )
                call.input_tokens, call.cached_tokens, call.output_tokens = usage
                unpaired, start_ns, fed_ns = line._replace(usage=usage), None, max(fed_ns or 0, call.until_ns)
                yield _Counted(call, usage, line)


def _copies(thread: _Thread, counted: list[_Counted], inherited: list[_Counted]) -> int:
    """How many of a thread's first calls are its parent's."""

    def is_copy(index: int, each: _Counted) -> bool:
        if thread.meta.first_own_line and each.line.number is not None:
            return each.line.number < thread.meta.first_own_line
        is_instant = each.call.until_ns - each.call.start_ns < _QUICKEST_NS
        is_the_parents = index < len(inherited) and each.usage == inherited[index].usage
        return bool(thread.meta.forked_from) and (is_instant or is_the_parents or each.call.until_ns < thread.begun_ns)

    return next((index for index, each in enumerate(counted) if not is_copy(index, each)), len(counted))


def _last_with(usage: _Usage, counted: list[_Counted]) -> _Counted | None:
    return next((each for each in reversed(counted) if each.usage == usage), None)
