"""The step that all logs share: from calls to conversations, and the notes on what became of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from replay.compile.calls import Call, Histories, Sized
from replay.compile.conversation import NO_LENGTHS, Conversation, Part, Skip
from replay.compile.sources.agents.chains import predecessors
from replay.compile.sources.agents.graph import agents_of, waits
from replay.compile.sources.agents.logged import COUNTED_ONCE, LoggedCall
from replay.compile.sources.reading import Reading

_AS_IT_WAS = "Calls whose whole prompt is in the log, and is replayed as it was: {}."
_FROM_BLOCKS = "Calls whose text is generated to the recorded lengths and block ids: {}."
_FROM_COUNTS = "Calls whose whole prompt is not in the log, so text is generated to the recorded lengths and reuse: {}."
_ASSUMED = (
    "Calls with no record of reuse, taken to continue the longest earlier prompt of their conversation that fits: {}."
)
_NO_END = "Calls with no recorded end, so that the pause after each holds the recorded server's time too: {}."


class Groups:
    """Sets of things that belong together."""

    def __init__(self) -> None:
        self._above: dict[Hashable, Hashable] = {}

    def join(self, one: Hashable, other: Hashable) -> None:
        self._above[self.of(one)] = self.of(other)

    def of(self, member: Hashable) -> Hashable:
        above = self._above
        while (up := above.get(member, member)) != member:
            above[member], member = above.get(up, up), up
        return member

    def among(self, calls: Iterable[LoggedCall]) -> Iterable[list[LoggedCall]]:
        members: dict[Hashable, list[LoggedCall]] = defaultdict(list)
        for call in calls:
            members[self.of(call)].append(call)
        return members.values()


def conversations(
    logged: Iterable[LoggedCall],
    reading: Reading,
    histories: Histories | None = None,
    *,
    timed: bool = True,
    global_ids: bool = True,
) -> Iterator[Conversation]:
    """`timed`: whether conversations have a clock in common. `global_ids`: whether they have block ids in common."""
    histories = histories or Histories()
    calls = sorted(_usable(logged, reading), key=lambda call: call.start_ns)
    before = predecessors(calls)
    _find_openings([call for call in calls if call not in before and not (call.body or call.blocks)])
    groups = Groups()
    for call in calls:
        for other in (call.thread, call.parent, before.get(call)):
            groups.join(call, other or call)
    for each in groups.among(calls):
        linked = list(_linked(each, before, reading))
        yield histories.conversation(linked, each[0].start_ns if timed else None, global_ids)


def _usable(calls: Iterable[LoggedCall], reading: Reading) -> Iterator[LoggedCall]:
    tally, ids = reading.tally, set()
    messages: dict[tuple[str | None, ...], Part] = {}  # each is held once, however many prompts repeat it
    extras: dict[str | None, str | None] = {}
    for call in calls:
        makes_text = not call.body or call.body.endpoint in (None, "completions")
        if call.id and call.id in ids:
            tally.remarks[COUNTED_ONCE] += 1
        elif not (call.body or call.input_tokens):
            tally.skip(Skip("calls with neither a whole prompt nor its length"))
        elif makes_text and call.output_tokens is None and not (call.reply or reading.traffic.supplies_lengths):
            tally.skip(Skip("calls with neither a reply nor its length", NO_LENGTHS))
        else:
            ids.add(call.id)
            if makes_text and call.output_tokens == 0:
                tally.remarks["Calls with a reply of 0 tokens, which ask for 1: {}."] += 1
                call.output_tokens = 1
            if body := call.body:
                parts = [messages.setdefault((part.role, part.content, part.extra), part) for part in body.parts]
                call.body = body._replace(parts=parts, extra=extras.setdefault(body.extra, body.extra))
            yield call


def _find_openings(firsts: Sequence[LoggedCall]) -> None:
    """Tokens that a first call found in the cache are an opening, such as a system prompt, that an earlier one had."""
    writers: dict[str, LoggedCall | None] = {}  # the call that may have put each opening in the cache
    for call in firsts:
        kind = f"{call.model}/{'sub-agent' if call.parent else 'main'}"
        if call.cached_tokens:
            call.opening = (kind, min(call.cached_tokens, call.input_tokens))
            if writer := writers.get(kind):
                writer.opening = (kind, min(call.cached_tokens, writer.input_tokens))
            writers[kind] = None
        elif writers.get(kind, call):
            writers[kind] = call


def _linked(calls: Sequence[LoggedCall], before: Mapping[LoggedCall, LoggedCall], reading: Reading) -> Iterator[Call]:
    remarks = reading.tally.remarks
    remarks[_NO_END] += sum(call.end_ns is None and not call.wait for call in calls[:-1])
    turn_of = {call: turn for turn, call in enumerate(calls)}
    agent_of = agents_of(calls, before)
    stated = [call.wait for call in calls if call.wait]
    openers: dict[str, int] = {}  # the first turn that has each opening
    for turn, (call, wait) in enumerate(zip(calls, stated or waits(calls, agent_of), strict=True)):
        body, base = call.body, before.get(call)
        remarks[_AS_IT_WAS if body else _FROM_BLOCKS if call.blocks else _FROM_COUNTS] += 1
        remarks[_ASSUMED] += (
            bool(base and not (body or call.blocks or call.resends_history)) and call.cached_tokens is None
        )
        after = sorted(turn_of[each] for each in wait.after)
        yield Call(
            body.parts if body else _sized(call, base, turn_of, openers),
            output_tokens=call.output_tokens or 0,
            reply=None if call.output_tokens else call.reply,
            after=None if after == [turn - 1] or turn == wait.think_ns == 0 else after,
            agent=agent_of[call].name,
            think_ns=wait.think_ns,
            offset_ns=wait.floor_ns,
            tag=call.model,
            endpoint=body.endpoint if body else None,
            extra=body.extra if body else call.extra,
        )


def _sized(
    call: LoggedCall, base: LoggedCall | None, turn_of: Mapping[LoggedCall, int], openers: dict[str, int]
) -> Sized:
    opening_name, opening = call.opening
    reused, turn = 0, None
    if base:
        has_grown = call.input_tokens >= base.input_tokens
        repeats_it_all = has_grown and (call.resends_history or call.cached_tokens is None)
        reused, turn = base.input_tokens if repeats_it_all else call.cached_tokens or 0, turn_of[base]
    elif opening and (opener := openers.setdefault(opening_name, turn_of[call])) != turn_of[call]:
        reused, turn = opening, opener
    return Sized(call.input_tokens, call.blocks, call.block_tokens, reused, turn, opening, opening_name)
