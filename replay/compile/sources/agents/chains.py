"""Finds the earlier call whose prompt each call continues. Calls linked in that way are a chain."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from replay.compile.sources.agents.logged import LoggedCall

_MOST_CANDIDATES = 32  # the latest of the calls that look alike, which bounds the work for each call


def predecessors(calls: Sequence[LoggedCall]) -> dict[LoggedCall, LoggedCall]:
    """For calls in order of start. No call is continued twice: a second branch begins a chain of its own."""
    earlier = _Earlier()
    found: dict[LoggedCall, LoggedCall] = {}
    for call in calls:
        has_content = bool(call.body or call.blocks)
        if before := earlier.by_content(call) if has_content else earlier.by_length(call):
            found[call] = before
            earlier.continued.add(before)
    return found


class _Earlier:
    """The calls so far. Each method finds a call's predecessor, and then takes the call in."""

    def __init__(self) -> None:
        self.continued: set[LoggedCall] = set()
        # By the thread, and by the place and the mark of a prompt's last piece; with each call, its number of pieces.
        self._ends: dict[Hashable, deque[tuple[LoggedCall, int]]] = {}
        self._counted: dict[str, deque[LoggedCall]] = defaultdict(lambda: deque(maxlen=_MOST_CANDIDATES))

    def by_content(self, call: LoggedCall) -> LoggedCall | None:
        scope, marks = None if call.loose else call.thread, _marks(call)
        if call.body and call.body.endpoint:  # only a chat is continued
            return None
        found = next(self._begun_by(call, scope, marks), None)
        # Agents often rewrite the end of a prompt, but two first questions also share all but their ends.
        has_history = any(part.role == "assistant" for part in call.body.parts) if call.body else scope is not None
        for size in {len(marks), len(marks) - has_history} - {0}:
            ends = self._ends.setdefault((scope, size, marks[size - 1]), deque(maxlen=_MOST_CANDIDATES))
            ends.appendleft((call, len(marks)))
        return found

    def _begun_by(self, call: LoggedCall, scope: str | None, marks: Sequence[int]) -> Iterator[LoggedCall]:
        for size in range(len(marks), 0, -1):
            if not (ends := self._ends.get((scope, size, marks[size - 1]))):
                continue
            shorter = [each for each, pieces in ends if (pieces < len(marks) if call.body else _fits(each, call))]
            free = [each for each in shorter if each not in self.continued and _was_over(each, call)]
            yield from sorted(free, key=lambda each: each.thread != call.thread)

    def by_length(self, call: LoggedCall) -> LoggedCall | None:
        if call.thread is None:
            return None
        recent = self._counted[call.thread]
        if call.resends_history or call.wait:
            found = recent[-1] if recent else None
        else:
            free = (each for each in recent if each not in self.continued and _was_over(each, call))
            fitting = (each for each in free if each.model == call.model and _fits(each, call))
            found = max(fitting, key=lambda each: each.input_tokens, default=None)
        recent.append(call)
        return found


def _marks(call: LoggedCall) -> Sequence[int]:
    """A number for each message or full block, which stands for it and for all before it."""
    if call.body is None:
        return call.blocks[: call.input_tokens // call.block_tokens] or call.blocks
    mark = 0
    return [mark := hash((mark, part.role, part.content, part.extra)) for part in call.body.parts]


def _fits(earlier: LoggedCall, call: LoggedCall) -> bool:
    """Whether a prompt is long enough to continue another. Where ids do not show it, it must hold the reply too."""
    is_shown = bool(call.blocks) and call.thread is not None
    return call.input_tokens >= earlier.input_tokens + (0 if is_shown else earlier.output_tokens or 0)


def _was_over(earlier: LoggedCall, call: LoggedCall) -> bool:
    """A log may stamp an end a little after the client has moved on."""
    return earlier.until_ns - call.start_ns <= (earlier.until_ns - earlier.start_ns) // 10
