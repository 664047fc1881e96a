"""Which figures each finding spoils. Every verdict, gate, SLO and ranking asks this table.

A figure is spoiled in one of two ways.

- It is *untrue*. The replies that a finding touches are left out of it one by one, in `requests` and `run`. Once they
  are too many for the rest to stand for the run, the figure is null, and meets no SLO.
- It is true, but *not comparable*: the server did other work than on the other side. It is shown, but gets no verdict,
  passes no gate and wins no comparison. Where both sides did the same work, it compares as usual.

For example, A's replies are as long as asked and B's end halfway. B has `length_mismatch` and their work differs, so
E2E gets no verdict, while TTFT and TPOT do. If A's replies also end halfway, E2E gets its verdict too.

Three doubts cut only one way, and so have no row. A side that lost more requests (`lost_more`), or more of whose
replies are broken (`broke_more`), cannot win, though it can still lose. And a late client excuses as much of a change
as it can have caused (`diff/verdicts`).

An SLO compares with nothing, so a figure that is not comparable can meet it: users did wait that long, with retries
or among other traffic. But where the server did less than it was asked (`Finding.eased`), that passes no gate.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import msgspec

from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Latency, Quantity, Rate
from replay.analyze.slo import Slo

_TOKENS = 0.02  # of a run's tokens: the least change that repeats can give a verdict
_CUT_PROMPTS = 0.005  # of the prompts: twice as many decide a p99
_WARM = 0.1  # of the new prompt tokens: two warm caches differ by a block a prompt
_LOST, _MOST_LOST = 0.01, 0.1  # of the requests: more than another run, and at all, for a run to be ranked
_EVENTS = 0.1  # of the tokens in an event: characters of several tokens alone make some percent
_BROKEN, _BROKEN_BY_CHANCE = 0.01, 0.02  # more of the replies than on the other side, and how seldom chance gives that


class Work(msgspec.Struct, frozen=True):
    """What a server really did, as shares of what the trace asks. By default, just that."""

    reply_tokens: float = 1
    prompt_tokens: float = 1
    cut_prompts: float = 0
    warm_tokens: float = 0  # of those that no earlier prompt of the run holds
    tokens_an_event: float = 1
    lost_requests: float = 0  # of those that the server owed
    cancelled_requests: float = 0  # as was asked
    broken_replies: float = 0  # of those that were checked,
    checked_replies: float = 0  # which are so many in one run: repeats ask the same, and so add little

    @classmethod
    def mean(cls, works: Sequence["Work"]) -> Self:
        return cls(**{name: fmean(getattr(work, name) for work in works) for name in cls.__struct_fields__})


AS_TRACED = Work()


def _apart(a: float, b: float, tolerance: float) -> bool:
    return abs(a - b) > tolerance * max(a, b)


def _other_replies(a: Work, b: Work) -> bool:
    return _apart(a.reply_tokens, b.reply_tokens, _TOKENS)


def _other_prompts(a: Work, b: Work) -> bool:
    return _apart(a.prompt_tokens, b.prompt_tokens, _TOKENS) or abs(a.cut_prompts - b.cut_prompts) > _CUT_PROMPTS


def _other_cache(a: Work, b: Work) -> bool:
    return bool(a.warm_tokens) != bool(b.warm_tokens) or abs(a.warm_tokens - b.warm_tokens) > _WARM


def _other_events(a: Work, b: Work) -> bool:
    return _apart(a.tokens_an_event, b.tokens_an_event, _EVENTS)


def _other_leaving(a: Work, b: Work) -> bool:
    return _apart(a.cancelled_requests, b.cancelled_requests, _TOKENS)


@dataclass(frozen=True)
class Spoil:
    untrue: tuple[Quantity, ...] = ()
    from_share: float = 0.5  # of the values, which the finding must touch to make the whole figure untrue
    not_comparable: tuple[Quantity, ...] = ()
    where: Callable[[Work, Work], bool] = lambda a, b: True  # the two sides' work differs in what the finding is about


_WHOLE_REPLY = (Latency.E2E, Latency.SESSION, *Rate)
_WITH_PREFILL = (Latency.TTFT, Latency.TTFA, *_WHOLE_REPLY)

SPOILS = {
    Code.BURST_DELIVERY: Spoil(untrue=(Latency.TPOT, Latency.ITL), not_comparable=(Latency.ITL,), where=_other_events),
    Code.CLIENT_LAG: Spoil(untrue=(Latency.ITL,)),
    Code.UNKNOWN_TPOT: Spoil(untrue=(Latency.TPOT,)),
    # No reply can be left out of a throughput, so a few that were miscounted are enough.
    Code.NO_USAGE: Spoil(untrue=(Latency.TPOT, Rate.OUTPUT, Rate.TOTAL), from_share=0.05),
    Code.HELD_TOKENS: Spoil(untrue=(Latency.TTFT, Latency.TPOT, Latency.ITL)),
    # Those replies have no TPOT, so any that is left is of the others alone. An SLO is held against their highest.
    Code.HIDDEN_TOKENS: Spoil(not_comparable=(Latency.TPOT,)),
    Code.SHARED_EVENTS: Spoil(not_comparable=(Latency.ITL,), where=_other_events),
    Code.LENGTH_MISMATCH: Spoil(not_comparable=_WHOLE_REPLY, where=_other_replies),
    Code.PROMPT_MISMATCH: Spoil(not_comparable=_WITH_PREFILL, where=_other_prompts),
    Code.WARM_CACHE: Spoil(not_comparable=_WITH_PREFILL, where=_other_cache),
    Code.CANCELLED: Spoil(not_comparable=(*Latency, *Rate), where=_other_leaving),
    # These are of the last attempt, on a server that had turned load away. The wait and the rates hold all attempts.
    Code.RETRIES: Spoil(not_comparable=tuple(each for each in Latency if each is not Latency.WAIT)),
    # Nobody knows what the others asked, or when, so two runs that both had company did not do the same work either.
    Code.OTHER_TRAFFIC: Spoil(not_comparable=(*Latency, *Rate)),
}

Spoiled = dict[Quantity, Code]


def untrue(findings: Iterable[Finding]) -> Spoiled:
    found: Spoiled = {}
    for finding in findings:
        if finding.code and (row := SPOILS.get(finding.code)):
            touched = [quantity for quantity in row.untrue if finding.share_of(quantity) >= row.from_share]
            found = dict.fromkeys(touched, finding.code) | found
    return found


def spoiled(findings: Sequence[Finding], work: Work, other: Work, slo: Slo | None) -> Spoiled:
    """What is untrue, or not comparable between the two works, each with its first cause. Give both sides' findings."""
    found = untrue(findings)
    for finding in findings:
        if finding.code and (row := SPOILS.get(finding.code)) and row.where(work, other):
            found = dict.fromkeys(row.not_comparable, finding.code) | found
    for latency in slo.latencies if slo else ():
        if latency in found:
            found.setdefault(Rate.GOODPUT, found[latency])
    return found


def spoils_slo(doubts: Spoiled, slo: Slo) -> bool:
    """Whether meeting it says nothing beside the other runs. A limit that holds for the highest TPOT holds for any."""
    return any(doubts.get(latency) not in (None, Code.HIDDEN_TOKENS) for latency in slo.latencies)


def comparable(runs: Sequence[tuple[Sequence[Finding], Work]], slo: Slo | None) -> list[Spoiled]:
    """What is spoiled in each of many runs, beside the work that comes nearest to the trace's.

    So where all did the same, all compare; and where one did less, that one alone drops out.
    """
    nearest = Work(
        **{
            name: _nearest([getattr(work, name) for _, work in runs], ideal)
            for name, ideal in msgspec.structs.asdict(AS_TRACED).items()
        }
    )
    if any(work.cut_prompts for _, work in runs):  # cut prompts may count as many tokens as the trace, with a template
        whole = [work.prompt_tokens for _, work in runs if work.cut_prompts == nearest.cut_prompts]
        nearest = msgspec.structs.replace(nearest, prompt_tokens=_nearest(whole, 1))
    checked = (work for _, work in runs if work.checked_replies)
    soundest = min(checked, key=lambda work: (work.broken_replies, -work.checked_replies), default=AS_TRACED)
    found = []
    for findings, work in runs:
        everything: Spoiled = {}
        if broke_more(work, soundest):
            everything = dict.fromkeys((*Latency, *Rate), Code.BROKEN_REPLIES)
        elif lost_more(work, nearest, _LOST) or work.lost_requests > _MOST_LOST:
            everything = dict.fromkeys((*Latency, *Rate), Code.ERRORS)
        found.append(everything | spoiled(findings, work, nearest, slo))
    return found


def _nearest(values: Iterable[float], ideal: float) -> float:
    return min(values, key=lambda value: abs(value - ideal))


def lost_more(work: Work, other: Work, tolerance: float) -> bool:
    """Whether more of its requests failed, were given up or were cut off. Those may have been the slow ones."""
    return work.lost_requests - other.lost_requests > tolerance


def broke_more(work: Work, other: Work) -> bool:
    """Whether clearly more of its replies are broken. Forced lengths and random words make healthy models loop, so
    only a comparison can tell."""
    if not (work.checked_replies and other.checked_replies and work.broken_replies - other.broken_replies > _BROKEN):
        return False
    from scipy.stats import fisher_exact

    table = [
        [round(each.checked_replies * share) for share in (each.broken_replies, 1 - each.broken_replies)]
        for each in (work, other)
    ]
    return bool(fisher_exact(table, alternative="greater").pvalue < _BROKEN_BY_CHANCE)
