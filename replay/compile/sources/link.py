"""Makes conversations of calls. Every log goes through here, and nothing else joins calls.

1. Two records of one call become one, as do a client's attempts at one request (`unanswered`). Calls that cannot be
   replayed are counted and left out.
2. `counts` checks each call's text against the log's own counts.
3. Calls are one conversation if they have one session, if one waits for another, or if one's prompt continues the
   other's. Where the log does not say which prompt a call continues, `chains` finds out.
4. `graph` gives each call its agent, what it waits for, and its pause.
5. `prompts` builds each prompt, and generates what the log lacks.

For example, a log has four calls:

    call  session  from  to   messages
    a     s        0 s   2 s  task
    b     none     1 s   2 s  question
    c     s        3 s   6 s  search
    d     s        7 s   8 s  task, reply, findings

d's prompt begins with a's, so it continues a. c continues nothing, but has their session and ran between them, so it
is a sub-agent's. That makes two conversations. One is b alone, which starts at 1 s. The other starts at 0 s with a;
c is sent 1 s after a has ended, and d 1 s after c. So a quicker server gets c and d sooner.

Below, a call's *base* is the call whose prompt it continues. The log states some bases, and `chains` finds the others.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from replay.compile.conversation import NO_LENGTHS, Conversation, Note, Skip, Tally, Turn
from replay.compile.sources.call import COUNTED_ONCE, Boundary, Call, Edge, Found, Outcome
from replay.compile.sources.chains import predecessors
from replay.compile.sources.counts import Counts, reply_text
from replay.compile.sources.graph import Due, agents_of, in_stated_order, recorded_waits, stated_agents, stated_waits
from replay.compile.sources.histories import Shared
from replay.compile.sources.prompts import Fidelity, Prompts
from replay.compile.sources.unanswered import settle_lengths, without_retries
from replay.compile.text.tokenizer import Tokenizer
from replay.errors import InputError

# No server makes 5,000 tokens a second for one request. A span that seems to has ended when its stream began.
_LEAST_NS_A_TOKEN = 200_000

_ASSUMED = (
    "Calls with no record of reuse, taken to continue the longest earlier prompt of their conversation that fits: {}."
)
_NO_END = "Calls with no recorded end, so that the pause after each holds the recorded server's time too: {}."
_FALSE_END = "Calls that end too soon to have made their reply, so that their end is taken as not recorded: {}."
_UNEVEN = "Rows whose dependencies differ in delay, which wait the longest after the last: {}."


class Linker:
    """One for each source. `needs_lengths`: whether a call is of no use without its reply or that one's length."""

    def __init__(self, tokenizer: Tokenizer, tally: Tally, needs_lengths: bool) -> None:
        self._tokenizer, self._tally, self._needs_lengths = tokenizer, tally, needs_lengths
        self._shared = Shared()
        self._openers: dict[bool, str] = {}  # the place of a conversation that has a time, and of one that has none

    def conversations(self, found: Iterable[Found], *, compact: bool, timed: bool = True) -> Iterator[Conversation]:
        """`compact`: whether they are best stored so. `timed`: whether they have a clock in common."""
        held: list[Call] = []
        for each in found:
            match each:
                case Conversation():
                    yield each
                case Call() if _stands_alone(each):
                    if self._is_usable(each):
                        turn = _turn(each, len(each.messages or ()))
                        yield Conversation(each.messages or [], [turn], self._start_ns(each))
                case Call():
                    held.append(each)
                case Boundary():
                    yield from self._linked(held, compact, timed)
                    held = []
                case Note():
                    self._tally.add(each)
                case Skip():
                    self._tally.skip(each)
        yield from self._linked(held, compact, timed)

    def _linked(self, held: list[Call], compact: bool, timed: bool) -> Iterator[Conversation]:
        calls = self._each_once(sorted(held, key=lambda call: call.start_ns) if _have_times(held) else held)
        calls = without_retries(calls, self._tally)
        counts = Counts(calls, self._tokenizer)
        counts.settle_replies(calls, self._tally)
        calls = [call for call in calls if self._is_usable(call)]
        settle_lengths(calls, self._tokenizer, self._tally)
        for call in calls:
            counts.settle_prompt(call)
        in_part = counts.in_part(calls)
        continued, branches = _stated_bases(calls)
        before = predecessors([call for call in calls if not call.wait], continued, in_part)
        bases = continued | before
        firsts = [call for call in calls if call not in bases and not (call.blocks or call.wait)]
        _find_openings([call for call in firsts if call.messages is None or call in in_part])
        for group in _grouped(calls, bases):
            conversation = self._conversation(group, bases, before, Prompts(counts, self._shared))
            conversation.time_ns = conversation.time_ns if timed else None
            conversation.compact = compact and len(group) > 1
            conversation.is_branch = group[0] in branches
            yield conversation

    def _each_once(self, calls: list[Call]) -> list[Call]:
        """Two libraries may each log one call. Some servers give all replies one id, so the times count too."""
        latest: dict[str | None, Call] = {}
        distinct = []
        for call in calls:
            if call.id and (first := latest.get(call.id)) and _is_same_call(first, call):
                self._tally.remarks[COUNTED_ONCE] += 1
                first.take_from(call)
                first.end_ns = max(first.end_ns or 0, call.end_ns or 0) or None
            else:
                latest[call.id] = call
                distinct.append(call)
        return distinct

    def _is_usable(self, call: Call) -> bool:
        if call.outcome is not Outcome.ANSWERED and not call.is_unanswered_load:
            self._tally.skip(Skip("failed calls"))
            return False
        if not (call.messages or call.input_tokens):
            self._tally.skip(Skip("calls with neither a whole prompt nor its length"))
            return False
        if not call.generates or call.is_unanswered_load:
            return True
        if call.output_tokens is None and self._needs_lengths and not reply_text(call):
            self._tally.skip(Skip("calls with neither a reply nor its length", NO_LENGTHS))
            return False
        if call.output_tokens == 0:
            self._tally.remarks["Calls with a reply of 0 tokens, which ask for 1: {}."] += 1
            call.output_tokens = 1
        if _ends_too_soon(call):
            self._tally.remarks[_FALSE_END] += 1
            call.end_ns = None
        return True

    def _conversation(
        self, calls: list[Call], bases: Mapping[Call, Call], before: Mapping[Call, Call], prompts: Prompts
    ) -> Conversation:
        remarks = self._tally.remarks
        dues: Iterable[Due]
        if any(call.wait for call in calls):
            calls = in_stated_order(calls)
            agents, dues = stated_agents(calls), stated_waits(calls, bases)
            bases = _in_turn(calls) | {call: bases[call] for call in calls if call in bases}
            remarks[_UNEVEN] += sum(len({each.delay_ns for each in _edges(call)}) > 1 for call in calls)
        else:
            remarks[_NO_END] += sum(call.end_ns is None for call in calls[:-1])
            agent_of = agents_of(calls, before)
            agents, dues = [agent_of[call].name for call in calls], recorded_waits(calls, agent_of)
        turn_of: dict[Call, int] = {}
        turns: list[Turn] = []
        for call, agent, due in zip(calls, agents, dues, strict=True):
            base = bases[call] if bases.get(call) in turn_of else None
            last, fidelity = prompts.add(call, base)
            self._note(fidelity, call, base)
            turn = _turn(call, last + 1)
            turn.agent, turn.think_ns, turn.offset_ns = agent, due.think_ns, due.floor_ns
            after = sorted({turn_of[each] for each in due.after})
            follows_the_last = not turns or after == [len(turns) - 1]  # which needs no saying
            turn.after = None if follows_the_last else after
            turn_of[call] = len(turns)
            turns.append(turn)
        conversation = Conversation(prompts.tree.parts, turns, self._start_ns(calls[0]), calls[0].session_id)
        counted = [call for call in calls if call.cached_tokens is not None]
        conversation.logged_tokens = sum(call.input_tokens for call in counted)
        conversation.logged_cached = sum(call.cached_tokens or 0 for call in counted)
        return conversation

    def _note(self, fidelity: Fidelity, call: Call, base: Call | None) -> None:
        if fidelity in (Fidelity.LONGER, Fidelity.FRAGMENT):
            self._tally.warnings[fidelity.value] += 1
        elif fidelity is not Fidelity.EXACT:
            self._tally.remarks[fidelity.value] += 1
        reuse_is_known = call.resends_history or call.cached_tokens is not None
        if fidelity is Fidelity.FROM_COUNTS and base and not reuse_is_known:
            self._tally.remarks[_ASSUMED] += 1

    def _start_ns(self, first: Call) -> int | None:
        """When a conversation starts. One with no time cannot be placed among others that have one."""
        if first.place:
            self._openers.setdefault(first.is_timed, first.place)
        if len(self._openers) == 2:
            raise InputError(
                f"{self._openers[False]} begins a conversation but has no time, unlike {self._openers[True]}. "
                "Give it one, or remove it."
            )
        return first.start_ns if first.is_timed else None


def _stands_alone(call: Call) -> bool:
    """Whether nothing can link a call to another. A log of such calls is never held in memory."""
    if call.session or call.id or call.scope or call.continues or call.session_id is not None:
        return False
    return call.is_exact and call.wait is not None and not call.wait.edges


def _ends_too_soon(call: Call) -> bool:
    if call.end_ns is None or call.first_byte_ns is not None:  # a log that has both was there for the whole stream
        return False
    return call.end_ns - call.start_ns < _LEAST_NS_A_TOKEN * (call.output_tokens or 0)


def _have_times(calls: Sequence[Call]) -> bool:
    return all(call.is_timed for call in calls)


def _is_same_call(one: Call, other: Call) -> bool:
    counts = {one.input_tokens, other.input_tokens} - {0}
    return one.outcome is other.outcome and one.overlaps(other) and len(counts) < 2


def _edges(call: Call) -> Sequence[Edge]:
    return (call.wait and call.wait.edges) or ()


def _turn(call: Call, stop: int) -> Turn:
    tokens = call.asked_tokens or call.output_tokens
    text_to_count = reply_text(call) if call.reply and not tokens else ""
    return Turn(
        stop,
        text_to_count or None,
        output_tokens=tokens or 0,
        model=call.model,
        tag=call.tag,
        endpoint=call.endpoint,
        extra=call.extra,
        leave_tokens=call.leave_tokens,
        leave_ns=call.leave_ns,
        tenant_headers=call.tenant_headers,
    )


def _stated_bases(calls: Sequence[Call]) -> tuple[dict[Call, Call], set[Call]]:
    """The calls that name the one that they continue; and those that branch off and need nothing of their base."""
    bases: dict[Call, Call] = {}
    branches: set[Call] = set()
    by_id: dict[str | None, Call] = {}
    taken: set[Call] = set()
    for call in calls:
        if call.continues and (base := by_id.get(call.continues)):
            if call.is_exact and not call.adds and base in taken:
                branches.add(call)
            else:
                bases[call] = base
                taken.add(base)
        by_id[call.id] = call
    return bases, branches


def _in_turn(calls: Sequence[Call]) -> dict[Call, Call]:
    """For each call, the one before it by the same agent."""
    latest: dict[tuple[str | None, str | None], Call] = {}
    found = {}
    for call in calls:
        if before := latest.get((call.session, call.agent)):
            found[call] = before
        latest[call.session, call.agent] = call
    return found


def _find_openings(firsts: Sequence[Call]) -> None:
    """Tokens that a first call found in the cache are an opening, such as a system prompt, that an earlier one had."""
    # The call that may have put each opening in the cache: the last to miss it, and None once another has hit it.
    writers: dict[str, Call | None] = {}
    for call in firsts:
        kind = f"{call.tag}/{'sub-agent' if call.parent else 'main'}"
        if call.cached_tokens:
            call.opening = (kind, min(call.cached_tokens, call.input_tokens))
            if writer := writers.get(kind):
                writer.opening = (kind, min(call.cached_tokens, writer.input_tokens))
            writers[kind] = None
        elif kind not in writers or writers[kind] is not None:
            writers[kind] = call


def _grouped(calls: Sequence[Call], bases: Mapping[Call, Call]) -> Iterable[list[Call]]:
    """The calls of each conversation, in the order given."""
    above: dict[Hashable, Hashable] = {}  # a forest, in which the things that belong together have one root

    def root(member: Hashable) -> Hashable:
        while above.get(member, member) != member:
            parent = above[member]
            above[member] = above.get(parent, parent)  # which shortens the way for the next time
            member = parent
        return member

    by_id = {call.id: call for call in calls if call.id}
    for call in calls:
        names = [(call.scope, name) for name in (call.session, call.parent) if name]
        awaited = [by_id.get(edge.call) for edge in _edges(call)]
        for other in filter(None, (call.scope, bases.get(call), *names, *awaited)):
            above[root(call)] = root(other)
    members: dict[Hashable, list[Call]] = defaultdict(list)
    for call in calls:
        members[root(call)].append(call)
    return members.values()
