"""Works out which agent made each call of a conversation, what it waited for, and how long it paused.

Some files state that. In the others it follows from the times. An agent makes one call at a time. Its first call
follows the last thing that its parent saw end. Each later call follows the one before, and the sub-agents that have
finished since. A pause runs from an end to a start, so that none of the recorded server's time is replayed.
"""

import bisect
import graphlib
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from replay.compile.sources.call import IN_TURN, Call
from replay.compile.sources.values import shown
from replay.errors import InputError

Chain = list[Call]


class Due(NamedTuple):
    """A call is sent `think_ns` after the last of `after` has ended, and no sooner than `floor_ns`."""

    after: Sequence[Call]
    think_ns: int = 0
    floor_ns: int = 0  # from its conversation's start


@dataclass(eq=False)
class Agent:
    name: str | None  # None: the main one
    calls: list[Call]
    parent: "Agent | None" = None
    cause: Call | None = None  # what its first call waited for
    seen: Call | None = None  # the last call that it saw end
    ended: dict[Call, None] = field(default_factory=dict)  # what its next call waits for

    def begin(self) -> list[Call]:
        """What the call that it begins now has waited for."""
        after, self.ended = list(self.ended), {}
        if not after and self.parent and self.parent.seen:
            self.cause = self.seen = self.parent.seen
            return [self.cause]
        return after

    def end(self, call: Call) -> None:
        self._see(call)
        if call is self.calls[-1] and self.parent and not call.background:
            if self.cause:
                self.parent.ended.pop(self.cause, None)
            self.parent._see(call)

    def _see(self, ended: Call) -> None:
        self.seen = ended
        self.ended[ended] = None  # a set that keeps its order


def agents_of(calls: Sequence[Call], before: Mapping[Call, Call]) -> dict[Call, Agent]:
    """For one conversation's calls in order of start, and the call that each continues."""
    chain_of: dict[Call, Chain] = {}
    sessions: dict[str | None, list[Chain]] = defaultdict(list)  # the main agent's is None
    for call in calls:
        if call in before:
            chain_of[call] = chain_of[before[call]]
        else:
            chain_of[call] = []
            sessions[call.session if call.parent else None].append(chain_of[call])
        chain_of[call].append(call)

    owners: dict[str | None, Agent] = {None: Agent(None, [])}
    unmarked: list[Agent] = []
    for session, chains in sessions.items():
        own, others = _split(chains)
        owners[session] = Agent(session and (own[0].agent or session), own)
        unmarked += [Agent("agent", chain, owners[session]) for chain in others]
    for session, agent in owners.items():
        if session is not None:
            agent.parent = owners.get(agent.calls[0].parent, owners[None])

    agent_of = {call: agent for agent in (*owners.values(), *unmarked) for call in agent.calls}
    _tell_apart(list(dict.fromkeys(agent_of[call] for call in calls)))
    return agent_of


def _split(chains: list[Chain]) -> tuple[Chain, list[Chain]]:
    """A session's own calls, and the chains of the agents that it does not mark.

    The chain that lasts longest is its own. So is each on the same model that runs beside none of its own, as after a
    compaction.
    """
    longest, *rest = sorted(chains, key=lambda chain: chain[0].start_ns - chain[-1].until_ns)
    own, others = [longest], []
    for chain in rest:
        at = bisect.bisect(own, chain[0].start_ns, key=lambda each: each[0].start_ns)
        neighbours = [*own[max(0, at - 1) : at], chain, *own[at : at + 1]]
        is_alone = all(first[-1].until_ns <= then[0].start_ns for first, then in itertools.pairwise(neighbours))
        if is_alone and chain[0].tag in (longest[0].tag, longest[-1].tag):
            own.insert(at, chain)
        else:
            others.append(chain)
    return [call for chain in own for call in chain], others


def _tell_apart(agents: list[Agent]) -> None:
    """Numbers the sub-agents that have the same name."""
    uses, seen = Counter(agent.name for agent in agents), Counter[str | None]()
    for agent in agents:
        if uses[agent.name] > 1:
            seen[agent.name] += 1
            agent.name = f"{agent.name}-{seen[agent.name]}"


def recorded_waits(calls: Sequence[Call], agent_of: Mapping[Call, Agent]) -> Iterator[Due]:
    """The wait of each call. It lists no call that another in the list has waited for."""
    for agent in set(agent_of.values()):
        for call, then in itertools.pairwise(agent.calls):
            call.end_ns = min(call.until_ns, then.start_ns)
    running: list[tuple[int, int, Call]] = []
    for index, call in enumerate(calls):
        while running and running[0][0] <= call.start_ns:
            *_, over = heapq.heappop(running)
            agent_of[over].end(over)
        heapq.heappush(running, (call.until_ns, index, call))
        after = agent_of[call].begin()
        yield Due(after, call.start_ns - max((each.until_ns for each in after), default=calls[0].start_ns))


def in_stated_order(calls: Sequence[Call]) -> list[Call]:
    """By turn, or else by time, or else as the file has them; and each after all that it waits for."""
    by_time = all(call.is_timed for call in calls)
    ordered = sorted(calls, key=lambda call: (call.turn, call.start_ns if by_time else 0))
    if not any(call.wait and call.wait.edges for call in calls):
        return ordered
    index_of = {call.id: index for index, call in enumerate(ordered)}
    sorter = graphlib.TopologicalSorter[int]()
    for index, call in enumerate(ordered):
        awaited = [edge.call for edge in (call.wait or IN_TURN).edges or ()]
        if unknown := [each for each in awaited if each not in index_of]:
            raise InputError(
                f"{call.place} waits for {shown(unknown[0])}, which no row is. Add it, or remove the wait."
            )
        sorter.add(index, *(index_of[each] for each in awaited))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        place = ordered[error.args[1][0]].place
        raise InputError(f"{place} waits for itself, by way of others. Remove a wait.") from None
    ready: list[int] = []
    found = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        sorter.done(index)
        found.append(ordered[index])
    return found


def stated_waits(calls: Sequence[Call], continued: Mapping[Call, Call]) -> Iterator[Due]:
    """For calls in their stated order. One that waits for several has the longest of their delays."""
    first = calls[0]
    latest: dict[str | None, Call] = {}  # by session
    earlier: dict[str | None, tuple[Call, Due]] = {}  # by id
    placed: set[Call] = set()
    for call in calls:
        wait = call.wait or IN_TURN
        is_floor = call.is_timed and first.is_timed and (wait.is_floor or not wait.edges)
        floor_ns = max(0, call.start_ns - first.start_ns) if is_floor else 0
        if wait.edges is None:
            before = continued[call] if continued.get(call) in placed else latest.get(call.session)
            due = Due([before] if before else [], wait.think_ns, floor_ns)
        else:
            due = Due([], wait.think_ns, floor_ns)
            for edge in wait.edges:
                cause, its_own = earlier[edge.call]
                # An edge that fires when a call is sent becomes a longer wait for what that call waited for.
                awaited = its_own if edge.on_dispatch else Due([cause])
                think_ns = max(due.think_ns, awaited.think_ns + edge.delay_ns)
                due = Due([*due.after, *awaited.after], think_ns, max(due.floor_ns, awaited.floor_ns))
        latest[call.session] = call
        earlier[call.id] = call, due
        placed.add(call)
        yield due


def stated_agents(calls: Sequence[Call]) -> list[str | None]:
    """The session that begins a conversation is its main agent's, and each other one is a sub-agent's."""
    main = calls[0].session
    return [call.agent or (None if call.session == main else call.session) for call in calls]
