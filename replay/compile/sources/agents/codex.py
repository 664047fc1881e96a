"""Codex's session logs: a file a thread, in which a count of tokens closes each call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from replay.compile.sources.agents.fields import first, in_time_order, name, tokens
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record

_COUNTS = ("input_tokens", "cached_input_tokens", "output_tokens")


def recognises(record: Record) -> bool:
    return "payload" in record and record.get("type") in ("session_meta", "turn_context", "response_item", "event_msg")


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    origins: dict[str | None, str] = {}  # for a fork, the thread whose history it copied, counts and all
    for number, file in enumerate(files):
        thread = _Thread(str(number), str(number))
        for time_ns, place, line in in_time_order(file, "s", reading):
            with reading.at(place):
                kind, payload = line.get("type"), line.get("payload")
                if kind == "session_meta" and (id_ := name(payload, "id")) not in (
                    thread.id,
                    thread.forked_from,
                    thread.origin,
                ):
                    thread = _begun(id_ or thread.id, payload, origins)
                elif kind == "turn_context":
                    thread.model = name(payload, "model")
                elif kind == "response_item":
                    thread.note(payload, time_ns)
                elif name(payload, "type") == "token_count" and (call := thread.close(first(payload, "info"), time_ns)):
                    yield call


@dataclass
class _Thread:
    id: str
    origin: str
    forked_from: str | None = None
    parent: str | None = None
    agent: str | None = None
    model: str | None = None
    totals: tuple[int, ...] = (0, 0, 0)
    fed_ns: int | None = None  # the latest time at which the next call may have begun
    start_ns: int | None = None  # of the call that is being answered
    output_ns: int = 0  # and of its latest output

    def note(self, item: Any, time_ns: int) -> None:
        is_input = (name(item, "type") or "").endswith("_output") or name(item, "role") not in (None, "assistant")
        if name(item, "role") == "user":  # output before it that has no count is of a call that was interrupted
            self.start_ns = None
        if is_input:
            self.fed_ns = time_ns
        else:
            self.start_ns, self.output_ns = self.start_ns or self.fed_ns or time_ns, time_ns

    def close(self, info: Any, time_ns: int) -> LoggedCall | None:
        """None for a count that only repeats the one before."""
        totals, last = tuple(_so_far(info, key) for key in _COUNTS), first(info, "last_token_usage")
        if not any(totals):
            totals = tuple(then + (tokens(last, key) or 0) for then, key in zip(self.totals, _COUNTS, strict=True))
        if totals == self.totals:
            return None
        grown = (max(0, now - then) for now, then in zip(totals, self.totals, strict=True))
        input_tokens, cached_tokens, output_tokens = (tokens(last, key) or 0 for key in _COUNTS) if last else grown
        counted_after_tools = self.start_ns is not None and (self.fed_ns or 0) > self.output_ns
        call = LoggedCall(
            id=f"{self.origin}/{totals}",
            start_ns=self.start_ns or self.fed_ns or time_ns,
            end_ns=self.output_ns if counted_after_tools else time_ns,
            model=self.model,
            thread=self.id,
            parent=self.parent,
            agent=self.agent,
            input_tokens=input_tokens,
            cached_tokens=cached_tokens,
            resends_history=True,
            output_tokens=output_tokens,
        )
        self.totals, self.start_ns, self.fed_ns = totals, None, max(self.fed_ns or 0, call.until_ns)
        return call


def _so_far(info: Any, key: str) -> int:
    """A running sum, which may pass the limit on one call's tokens."""
    value = first(info, f"total_token_usage.{key}")
    return value if isinstance(value, int) else tokens(info, f"total_token_usage.{key}") or 0


def _begun(id_: str, meta: Any, origins: dict[str | None, str]) -> _Thread:
    forked_from = name(meta, "forked_from_id")
    origins[id_] = origins.get(forked_from, forked_from or id_)
    parent = name(meta, "parent_thread_id source.subagent.thread_spawn.parent_thread_id")
    return _Thread(id_, origins[id_], forked_from, parent, name(meta, "agent_nickname"))
