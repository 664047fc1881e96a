"""Works out from a conversation's times which agent made each call, what it waited for, and how long it paused.

An agent makes one call at a time. Its first call follows the last thing that its parent saw end. Each later call
follows the one before, and the sub-agents that have finished since. A pause runs from an end to a start, so that
none of the recorded server's time is replayed.
"""

import bisect
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from replay.compile.sources.agents.logged import LoggedCall, Wait

Chain = list[LoggedCall]


@dataclass(eq=False)
class Agent:
    name: str | None  # None: the main one
    calls: list[LoggedCall]
    parent: "Agent | None" = None
    cause: LoggedCall | None = None  # what its first call waited for
    seen: LoggedCall | None = None  # the last call that it saw end
    ended: dict[LoggedCall, None] = field(default_factory=dict)  # what its next call waits for

    def begin(self) -> list[LoggedCall]:
        """What the call that it begins now has waited for."""
        after, self.ended = list(self.ended), {}
        if not after and self.parent and self.parent.seen:
            self.cause = self.seen = self.parent.seen
            return [self.cause]
        return after

    def end(self, call: LoggedCall) -> None:
        self.seen, self.ended[call] = call, None
        if call is self.calls[-1] and self.parent and not call.background:
            if self.cause:
                self.parent.ended.pop(self.cause, None)
            self.parent.seen, self.parent.ended[call] = call, None


def agents_of(calls: Sequence[LoggedCall], before: Mapping[LoggedCall, LoggedCall]) -> dict[LoggedCall, Agent]:
    """For one conversation's calls in order of start, and the call that each continues."""
    chain_of: dict[LoggedCall, Chain] = {}
    threads: dict[str | None, list[Chain]] = defaultdict(list)  # the main agent's is None
    for call in calls:
        if call in before:
            chain_of[call] = chain_of[before[call]]
        else:
            chain_of[call] = []
            threads[call.thread if call.parent else None].append(chain_of[call])
        chain_of[call].append(call)

    owners: dict[str | None, Agent] = {None: Agent(None, [])}
    unmarked: list[Agent] = []
    for thread, chains in threads.items():
        own, others = _split(chains)
        owners[thread] = Agent(thread and (own[0].agent or thread), own)
        unmarked += [Agent("agent", chain, owners[thread]) for chain in others]
    for thread, agent in owners.items():
        if thread is not None:
            agent.parent = owners.get(agent.calls[0].parent, owners[None])

    agent_of = {call: agent for agent in (*owners.values(), *unmarked) for call in agent.calls}
    _tell_apart(list(dict.fromkeys(agent_of[call] for call in calls)))
    return agent_of


def _split(chains: list[Chain]) -> tuple[Chain, list[Chain]]:
    """A thread's own calls, and the chains of the agents that it does not mark.

    The chain that lasts longest is its own. So is each on the same model that runs beside none of its own, as after a
    compaction.
    """
    if chains[0][0].wait:
        return [call for chain in chains for call in chain], []
    longest, *rest = sorted(chains, key=lambda chain: chain[0].start_ns - chain[-1].until_ns)
    own, others = [longest], []
    for chain in rest:
        at = bisect.bisect(own, chain[0].start_ns, key=lambda each: each[0].start_ns)
        neighbours = [*own[max(0, at - 1) : at], chain, *own[at : at + 1]]
        is_alone = all(first[-1].until_ns <= then[0].start_ns for first, then in itertools.pairwise(neighbours))
        if is_alone and chain[0].model in (longest[0].model, longest[-1].model):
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


def waits(calls: Sequence[LoggedCall], agent_of: Mapping[LoggedCall, Agent]) -> Iterator[Wait]:
    """The wait of each call. It lists no call that another in the list has waited for."""
    for agent in set(agent_of.values()):
        for call, then in itertools.pairwise(agent.calls):
            call.end_ns = min(call.until_ns, then.start_ns)
    running: list[tuple[int, int, LoggedCall]] = []
    for index, call in enumerate(calls):
        while running and running[0][0] <= call.start_ns:
            *_, over = heapq.heappop(running)
            agent_of[over].end(over)
        heapq.heappush(running, (call.until_ns, index, call))
        after = agent_of[call].begin()
        yield Wait(after, call.start_ns - max((each.until_ns for each in after), default=calls[0].start_ns))
