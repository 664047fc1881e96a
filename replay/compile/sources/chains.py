"""Finds the earlier call whose prompt each call continues, in a log that does not say. Calls so linked are a chain."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence

from replay.compile.sources.call import Call
from replay.compile.sources.dialects import answered_id, call_ids, instructions_in

_MOST_CANDIDATES = 32  # the latest of the calls that look alike, which bounds the work for each call


def predecessors(
    calls: Sequence[Call], stated: Mapping[Call, Call] = {}, in_part: Mapping[Call, float] = {}
) -> dict[Call, Call]:
    """For calls in order of start. No call is continued twice: a second branch begins a chain of its own.

    `stated` has the calls that name the one that they continue. `in_part` has those whose prompt the log holds
    only a part of, each with the most tokens that may be missing.
    """
    earlier = _Earlier()
    found: dict[Call, Call] = {}
    for call in calls:
        if call.endpoint:  # only a chat is continued
            continue
        if call in stated:
            is_next = stated[call] not in earlier.continued and (call.loose or stated[call].session == call.session)
            before = stated[call] if is_next else None
        else:
            before = earlier.by_tool_call(call) if call.adds else earlier.by_content(call)
            if not before and (call in in_part or not (call.messages or call.blocks)):
                before = earlier.by_length(call, in_part.get(call, math.inf))
        if before:
            found[call] = before
            earlier.continued.add(before)
        earlier.take_in(call)
    return found


class _Earlier:
    """The calls so far."""

    def __init__(self) -> None:
        self.continued: set[Call] = set()
        # By the session, and by the place and the mark of a prompt's last piece; with each call, its number of pieces.
        self._ends: dict[Hashable, deque[tuple[Call, int]]] = {}
        self._recent: dict[str | None, deque[Call]] = defaultdict(lambda: deque(maxlen=_MOST_CANDIDATES))
        self._by_tool_call: dict[str | None, Call] = {}

    def take_in(self, call: Call) -> None:
        if call.session is not None:
            self._recent[call.session].append(call)
        self._by_tool_call |= {each: call for part in call.reply for each in call_ids(part)}

    def by_content(self, call: Call) -> Call | None:
        """Also keeps the call's own content, for those that follow."""
        scope, marks = None if call.loose else call.session, _marks(call)
        if not marks:
            return None
        found = next(self._begun_by(call, scope, marks), None)
        # Agents often rewrite the end of a prompt, but two first questions also share all but their ends.
        has_history = any(part.role == "assistant" for part in call.messages) if call.messages else scope is not None
        sizes = {len(marks), len(marks) - 1} if has_history else {len(marks)}
        for size in sizes - {0}:
            ends = self._ends.setdefault((scope, size, marks[size - 1]), deque(maxlen=_MOST_CANDIDATES))
            ends.appendleft((call, len(marks)))
        return found

    def _begun_by(self, call: Call, scope: str | None, marks: Sequence[int]) -> Iterator[Call]:
        for size in range(len(marks), 0, -1):
            ends = self._ends.get((scope, size, marks[size - 1]))
            if not ends:
                continue
            shorter = [each for each, pieces in ends if (pieces < len(marks) if call.messages else _fits(each, call))]
            free = [each for each in shorter if self._is_free(each, call)]
            yield from sorted(free, key=lambda each: each.session != call.session)

    def by_tool_call(self, call: Call) -> Call | None:
        """The call that asked for a result which this one brings."""
        askers = (self._by_tool_call.get(answered_id(part)) for part in call.messages or ())
        return next((each for each in askers if each and self._is_free(each, call)), None)

    def by_length(self, call: Call, most_tokens: float) -> Call | None:
        recent = self._recent[call.session]
        if call.resends_history:
            return recent[-1] if recent else None
        alike = (each for each in recent if each.tag == call.tag and _open_alike(each, call))
        free = (each for each in alike if self._is_free(each, call))
        fitting = (each for each in free if _fits(each, call) and each.input_tokens <= most_tokens)
        return max(fitting, key=lambda each: (each.input_tokens, each.start_ns), default=None)

    def _is_free(self, earlier: Call, call: Call) -> bool:
        """Whether nobody continues it yet, and it was over. A log may stamp an end a tenth of its time too late."""
        was_over = earlier.until_ns - call.start_ns <= (earlier.until_ns - earlier.start_ns) // 10
        return was_over and earlier not in self.continued


def _marks(call: Call) -> Sequence[int]:
    """A number for each message or full block, which stands for it and for all before it."""
    if call.messages:
        marks = [0]
        for part in call.messages:
            marks.append(hash((marks[-1], part.role, part.content, part.extra)))
        return marks[1:]
    return call.blocks and (call.blocks[: call.input_tokens // call.block_tokens] or call.blocks)


def _open_alike(earlier: Call, call: Call) -> bool:
    """A prompt with instructions of its own is another agent's."""
    own = instructions_in(call.messages or [])
    return not (own and earlier.messages) or own == instructions_in(earlier.messages)


def _fits(earlier: Call, call: Call) -> bool:
    """Whether a prompt is long enough to continue another. Where nothing else shows it, it must hold the reply too."""
    if call.adds and not call.input_tokens:
        return True
    is_shown = call.adds or (bool(call.blocks) and call.session is not None)
    reply_tokens = 0 if is_shown else (earlier.output_tokens or 0)
    return call.input_tokens >= earlier.input_tokens + reply_tokens
