"""From the replies to a verdict, and to where the trouble lies."""

import math
from collections import Counter
from collections.abc import Callable
from statistics import fmean, median

from replay.analyze.verify.damage import PLAIN_FAULTS, Damaged, Pair, damage_in, gives_code, leaks_in, pair_of, pairs_in
from replay.analyze.verify.document import (
    AgainstReference,
    Agreement,
    Canaries,
    Damage,
    Evidence,
    Leak,
    Shown,
    Soundness,
    Unchecked,
    Verification,
    Where,
)
from replay.analyze.verify.replies import Condition, ProbeReply
from replay.trace.outcome import Status

_FEWEST_PROBES = 8  # with fewer, a check would miss most servers that damage one reply in ten
_DAMAGED_PROBES = 2  # one may be a rare accident of rounding, and gives `unclear`
_MOST_FAILED = 0.1  # beyond this share, too much of what the server does under load went unseen
_CHANCE = 0.05
_SHOWN_PAIRS, _SHOWN_PROMPT = 5, 300

# A server differs from its reference if it drifts this many times as far from that as the reference does from itself,
_DRIFT_RATIO = 2.0
_LEAST_DRIFT = 0.02  # and by more than this: a reference in 32-bit floats has no noise of its own to speak of


def judge(replies: list[ProbeReply], concurrency: int, reference: list[ProbeReply] | None = None) -> Verification:
    probes = [reply for reply in replies if reply.probe is not None]
    pairs = pairs_in(replies)
    damaged = damage_in(replies, pairs)
    canaries = _canaries(probes, pairs, damaged)
    failed = sum(reply.status not in (Status.OK, Status.STREAM_ERROR) for reply in probes)
    not_checked = _not_checked(probes, pairs, canaries, failed)
    leaks = [Leak(code, reply.code, _shown(reply)) for reply, code in leaks_in(replies)]
    always_broken = _always_broken(probes)
    against = None if reference is None else _against(reference, replies, concurrency)

    could_have_failed = not {Unchecked.NO_LOGPROBS, Unchecked.NO_CODES} <= set(not_checked)
    left_open = Unchecked.MANY_FAILED in not_checked or (against is not None and against.differs is None)
    if leaks or always_broken or _distinct(damaged) >= _DAMAGED_PROBES:
        verdict = Soundness.CORRUPT
    elif against and against.differs:
        verdict = Soundness.DIFFERS
    elif damaged or left_open or not could_have_failed:
        verdict = Soundness.UNCLEAR
    else:
        verdict = Soundness.SOUND
    return Verification(
        verdict=verdict,
        concurrency=concurrency,
        replies=len(probes),
        failed=failed,
        damaged=dict(Counter(each.damage for each in damaged)),
        always_broken=bool(always_broken),
        leaks=leaks,
        canaries=canaries,
        divergence=_agreement(pairs),
        where=_where(probes, damaged),
        not_checked=not_checked,
        pairs=_worst(damaged or always_broken) or _furthest(pairs),
        reference=against,
    )


def damaged_probes(replies: list[ProbeReply], result: str) -> int:
    """How many have a damaged reply in one of the results."""
    return _distinct([each for each in damage_in(replies, pairs_in(replies)) if each.reply.result == result])


def _distinct(damaged: list[Damaged]) -> int:
    """A probe counts once: one accident can show in each of its replies."""
    return len({each.reply if each.reply.probe is None else each.reply.probe for each in damaged})


def _canaries(probes: list[ProbeReply], pairs: list[Pair], damaged: list[Damaged]) -> Canaries:
    asked = [pair for pair in pairs if gives_code(pair.twin)]
    wrong = {each.reply for each in damaged}
    return Canaries(
        conversations=len({reply.probe for reply in probes if reply.code}),
        usable=len({pair.twin for pair in asked}),
        asked=len(asked),
        missing=sum(pair.reply in wrong and not gives_code(pair.reply) for pair in asked),
    )


def _always_broken(probes: list[ProbeReply]) -> list[Damaged]:
    """The idle server's replies to the canaries that loop or are empty, if most are.

    Such a server agrees with itself. But the canaries are plain prose, to which no healthy model answers so.
    """
    idle = [reply for reply in probes if reply.code and reply.ok and reply.condition.alone]
    broken = [reply for reply in idle if reply.fault in PLAIN_FAULTS and not gives_code(reply)]
    if 2 * len(broken) <= len(idle):
        return []
    return [Damaged(PLAIN_FAULTS[reply.fault], reply) for reply in broken]


def _not_checked(probes: list[ProbeReply], pairs: list[Pair], canaries: Canaries, failed: int) -> list[Unchecked]:
    def cached(condition: Condition) -> dict[int | None, int]:
        counted = [reply for reply in probes if reply.condition is condition and reply.cached_tokens is not None]
        return {reply.probe: reply.cached_tokens or 0 for reply in counted}

    warm, later = cached(Condition.LOAD_WARM), cached(Condition.AFTER_PRESSURE)
    evicted = any(tokens < warm[probe] for probe, tokens in later.items() if probe in warm)
    holds = {
        Unchecked.NO_LOGPROBS: len({pair.twin for pair in pairs if pair.apart}) < _FEWEST_PROBES,
        Unchecked.NO_CODES: canaries.usable < _FEWEST_PROBES,
        Unchecked.NO_CACHE_HITS: bool(warm) and not any(warm.values()),
        Unchecked.NO_PRESSURE: any(warm.values()) and not evicted,
        Unchecked.MANY_FAILED: failed > _MOST_FAILED * len(probes),
    }
    return [each for each, true in holds.items() if true]


def _agreement(pairs: list[Pair]) -> Agreement:
    measured = [pair.apart for pair in pairs if pair.apart]
    gaps = [each.gap for each in measured if each.gap is not None and math.isfinite(each.gap)]
    tokens = sum(each.shared_tokens for each in measured)
    return Agreement(
        pairs=len(pairs),
        identical=sum(pair.twin.text == pair.reply.text for pair in pairs),
        with_logprobs=len(measured),
        median_gap=median(gaps) if gaps else None,
        max_gap=max(gaps, default=None),
        drift=sum(each.drift * each.shared_tokens for each in measured) / tokens if tokens else None,
    )


def _against(reference: list[ProbeReply], replies: list[ProbeReply], concurrency: int) -> AgainstReference:
    """The two servers, each alone and cold, are weighed against what load and a warm cache do to the reference."""
    noise = [pair for pair in pairs_in(reference) if pair.twin.condition.cold and not pair.reply.condition.alone]
    twins = {pair.twin.probe: pair.twin for pair in noise}
    across = [
        pair_of(twins[reply.probe], reply)
        for reply in replies
        if reply.ok and reply.condition is Condition.ALONE_COLD and reply.probe in twins
    ]
    verdict = judge(reference, concurrency).verdict
    differs = None if verdict is Soundness.CORRUPT else _differs(noise, across)
    return AgainstReference(verdict, _agreement(noise), _agreement(across), differs, _furthest(across))


def _differs(noise: list[Pair], across: list[Pair]) -> bool | None:
    from scipy import stats

    def parted(pairs: list[Pair]) -> int:
        return sum(pair.twin.text != pair.reply.text for pair in pairs)

    measured = [pair for pair in across if pair.apart]
    if len(measured) < _FEWEST_PROBES:
        # Without logprobs, equal text still shows two servers alike, unless the text is the same whatever is asked.
        varied = len({pair.twin.text for pair in across}) >= _FEWEST_PROBES
        if varied and not parted(across):
            return False
        return None
    if sum(pair.is_wide for pair in measured) >= _DAMAGED_PROBES + sum(pair.is_wide for pair in noise):
        return True
    ours, theirs = _agreement(across).drift or 0, _agreement(noise).drift or 0
    if ours <= max(_DRIFT_RATIO * theirs, _LEAST_DRIFT):
        return False
    # The mean may be the work of a prompt or two. Most prompts must drift further than they do under load.
    own: dict[int | None, list[float]] = {}
    for pair in noise:
        if pair.apart:
            own.setdefault(pair.twin.probe, []).append(pair.apart.drift)
    further = [pair.apart.drift > fmean(own.get(pair.twin.probe, [0])) for pair in measured if pair.apart]
    return bool(stats.binomtest(sum(further), len(further), alternative="greater").pvalue < _CHANCE)


def _where(probes: list[ProbeReply], damaged: list[Damaged]) -> Where:
    wrong = [each.reply for each in damaged if each.reply.probe is not None]

    def only(applies: Callable[[ProbeReply], bool]) -> bool:
        """Whether it applies to all the damaged replies, which damage at random would seldom bring about."""
        share = sum(map(applies, probes)) / max(1, len(probes))
        return all(map(applies, wrong)) and share ** len(wrong) < _CHANCE

    replica = wrong[0].replica if wrong else None
    if only(lambda reply: reply.condition is Condition.AFTER_PRESSURE):
        where = Where(after_pressure=True)
    else:
        where = Where(only(lambda reply: not reply.condition.cold), only(lambda reply: not reply.condition.alone))
    where.replica = replica if replica and only(lambda reply: reply.replica == replica) else None
    return where


def _worst(damaged: list[Damaged]) -> list[Evidence]:
    """One of each kind first."""
    seen: Counter[Damage] = Counter()
    ranked = []
    for each in sorted(damaged, key=lambda each: -(each.gap or 0)):
        ranked.append((seen[each.damage], list(Damage).index(each.damage), each))
        seen[each.damage] += 1
    ranked.sort(key=lambda entry: entry[:2])
    return [_evidence(each.damage, each.reply, each.other, each.gap) for *_, each in ranked[:_SHOWN_PAIRS]]


def _furthest(pairs: list[Pair]) -> list[Evidence]:
    parted = sorted((pair for pair in pairs if pair.twin.text != pair.reply.text), key=lambda pair: -(pair.gap or 0))
    return [_evidence(None, pair.reply, pair.twin, pair.gap) for pair in parted[:_SHOWN_PAIRS]]


def _evidence(damage: Damage | None, reply: ProbeReply, twin: ProbeReply | None, gap: float | None) -> Evidence:
    finite = gap if gap is not None and math.isfinite(gap) else None
    return Evidence(damage, reply.prompt[-_SHOWN_PROMPT:], finite, _shown(reply), _shown(twin) if twin else None)


def _shown(reply: ProbeReply) -> Shown:
    return Shown(reply.result, reply.request_id, reply.condition, reply.replica, reply.text)
