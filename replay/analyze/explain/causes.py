"""Splits each request's TTFT among its causes, from what a client can see of one server.

A client sees when each request was sent, when its first token came, and the gaps in the streams that were open
meanwhile. From those, a TTFT is taken apart in four steps, each of which shares out what the last one left:

1. **The client**: how late it sent, and how late it may have read.
2. **Its own prefill**, which ends at its first token, and lasts as long as prompts of that length took at best. The
   part that was for tokens which the prefix cache should have held is a cache miss.
3. **Others' prefills**: as much of its wait as those overlap.
4. **A queue**: as much of the rest as the server spent decoding for others. It had time for the request, but no room.
   A reply that states its own time in the queue gets at least that.

What is left is unexplained. If the server was preempting meanwhile, that and the queue are put down to preemption.

For example, a request waits 400 ms for its first token, and prompts like its own take 50 ms. A long prompt that was
sent before it has a prefill of 500 ms, and gets its first token 300 ms into that wait. No stream moves meanwhile.

    -200 ms          0                          300       350       400
      |--------------- the long prefill ---------|
                     |------ other_prefills -----|-- ? ---|-- own ---|

So 50 ms are its own prompt's, 300 another's prefill, and 50 are unexplained.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from replay.analyze.explain.prefill import is_long, prefill_cost
from replay.analyze.explain.spans import Spans
from replay.analyze.explain.streams import Streams
from replay.analyze.explain.timings import Timings
from replay.analyze.metrics import Floats, Mask


class Cause(StrEnum):
    """What a part of a TTFT was spent on."""

    OWN_PROMPT = auto()
    OTHER_PREFILLS = auto()
    QUEUE = auto()
    PREEMPTION = auto()  # waiting, while the server was so short of KV cache that it preempted
    CACHE_MISS = auto()
    CLIENT = auto()
    UNEXPLAINED = auto()


@dataclass(frozen=True)
class Split:
    """One entry a request, in ms."""

    parts: Floats  # a column for each cause; a row adds up to the felt TTFT
    prefill: Floats
    behind: Floats  # others' prefills, those of cache misses too
    stalled: Mask  # whether its longest gap was a stall


def split(run: Timings) -> Split:
    """Works on one server's requests at a time, and on only so many of those as keep the memory bounded."""
    rows = len(run)
    whole = Split(np.zeros((rows, len(Cause)), np.float32), np.zeros(rows), np.zeros(rows), np.zeros(rows, bool))
    for own, core in run.stretches():
        for name, values in vars(_split(run[own])).items():
            getattr(whole, name)[own[core]] = values[core]
    return whole


def _split(run: Timings) -> Split:
    streams = Streams(run)
    ttft, before_send = run.first - run.sent, run.sent - run.due
    cost_of, taken_up = prefill_cost(run, streams.step_ms), streams.taken_up()

    # 1. The client.
    lag = np.clip(run.lag, 0, before_send)
    read_late = np.minimum(run.read_late, np.maximum(ttft - cost_of(run.uncached), 0))

    # 2. Its own prefill, and what that would have been without cache misses.
    prefill = np.minimum(cost_of(run.uncached), run.first - taken_up)
    missed_tokens = np.nan_to_num(np.clip(run.reusable - run.cached, 0, run.uncached))
    own = np.minimum(cost_of(run.uncached - missed_tokens), prefill)
    wait = _Wait(run, prefill, ms=ttft - prefill - read_late, taken_up=taken_up, in_turn=_in_turn(run))

    # 3. Others' prefills. In a full batch, a short one is only part of its request's stay, which is the queue's time.
    # A long one holds everybody up even so.
    began = run.first - prefill
    behind_any = wait.behind(np.ones(len(run)))
    behind_long = wait.behind(is_long(run, prefill).astype(float))
    others = np.where(wait.in_turn & streams.batch_was_full(began), behind_long, behind_any)
    missed_share = 1 - own / np.maximum(prefill, 1e-9)
    others_missed = np.minimum(wait.behind(missed_share), others)

    # 4. A queue.
    busy = streams.moving_ms(began) + behind_any - others
    seen_queued = np.where(wait.in_turn, np.minimum(busy, wait.ms - others), 0)
    stated_queued = np.minimum(run.server_queue, wait.ms) - others
    queued = np.maximum(seen_queued, stated_queued)
    unexplained = wait.ms - others - queued

    preempting = run.saw_preemption
    parts = {
        Cause.OWN_PROMPT: own,
        Cause.OTHER_PREFILLS: others - others_missed,
        # With the wait for one of the run's own slots, which the server kept taken.
        Cause.QUEUE: np.where(preempting, 0, queued) + before_send - lag,
        Cause.PREEMPTION: np.where(preempting, queued + unexplained, 0),
        Cause.CACHE_MISS: prefill - own + others_missed,
        Cause.CLIENT: lag + read_late,
        Cause.UNEXPLAINED: np.where(preempting, 0, unexplained),
    }
    return Split(np.column_stack([parts[cause] for cause in Cause]), prefill, others, streams.stalled)


@dataclass(frozen=True)
class _Wait:
    """The part of each TTFT that was neither the client's nor the request's own prefill."""

    run: Timings
    prefill: Floats  # each request's own
    ms: Floats
    taken_up: Floats  # the earliest time at which the server can have begun that prefill
    in_turn: Mask  # few later requests overtook it

    def behind(self, weights: Floats) -> Floats:
        """How much of it others' prefills filled, each of which counts by its weight."""
        run = self.run
        began = run.first - self.prefill
        prefills = Spans.of(began, run.first, weights)
        # A request that later ones overtook was not waiting for their prefills, but only for those sent before it.
        earlier_answered = np.maximum.accumulate(np.append(0, run.first[:-1]))
        until = np.where(self.in_turn, run.first, np.minimum(began, earlier_answered))
        # Prefills that end together ran one after another, so once it was taken up they fill no more than the time.
        since = np.minimum(self.taken_up, until)
        overlap = prefills.within(run.sent, since) + np.minimum(prefills.within(since, until), until - since)
        its_own = np.where(self.in_turn, weights * self.prefill, 0)
        return np.asarray(np.clip(overlap - its_own, 0, self.ms))


def _in_turn(run: Timings) -> Mask:
    """In a queue, few of those that come while a request waits are served before it."""
    position = np.arange(len(run))
    came_meanwhile = np.searchsorted(run.sent, run.first) - position - 1
    overtaken_by = np.searchsorted(np.sort(run.first), run.first - 1) - position  # by 1 ms: not within a step
    in_turn: Mask = overtaken_by <= np.maximum(came_meanwhile, 0) / 2
    return in_turn
