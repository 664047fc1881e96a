"""What was found, in sentences."""

from replay.analyze.explain.causes import Cause
from replay.analyze.explain.culprits import Blame
from replay.analyze.explain.fit import CacheFit, Finding
from replay.analyze.explain.tail import Slow, Tail
from replay.units import counted

INFERRED = "Causes and sizes are inferred from the client's side. The server's scheduler was not observed."
MEANINGS = {
    Cause.OWN_PROMPT: "their own long prompts",
    Cause.OTHER_PREFILLS: "waiting for others' prefills",
    Cause.QUEUE: "queueing for the server",
    Cause.CACHE_MISS: "prefix cache misses",
    Cause.CLIENT: "delay in the client",
    Cause.UNEXPLAINED: "nothing that the client can see",
}
_NAMED = 5
_WIDE = 1.3  # the largest size that fits, over the smallest


def tail_conclusion(tail: Tail | None, median_ms: float | None, p99_ms: float | None) -> str:
    if median_ms is None or p99_ms is None:
        return "No request has a TTFT, so there is no tail to explain."
    figures = f"p99 TTFT is {p99_ms:,.0f} ms and the median {median_ms:,.0f} ms"
    if not tail:
        return f"This run has no slow tail: {figures}."
    if p99_ms < tail.from_ms:
        figures += f", but the slowest took {tail.slowest[0].ttft_ms:,.0f} ms"
    cause, share = next(iter(tail.shares.items()))
    return f"{figures}. Of the slow tail's extra time, {share:.0%} is due to {MEANINGS[cause]}."


def culprits_conclusion(blame: Blame) -> str | None:
    if not (culprits := blame.culprits):
        return None
    least, most = (_rounded(pick(each.uncached_tokens for each in culprits), 2) for pick in (min, max))
    length = f"about {most:,}" if least == most else f"{least:,} to {most:,}"
    ids = ", ".join(str(each.request_id) for each in culprits[:_NAMED]) + " and more" * (len(culprits) > _NAMED)
    harms = [f"delayed {counted(blame.delayed, 'other')}"] * bool(blame.delayed)
    harms += [f"stalled {counted(blame.stalled, 'stream')}"] * bool(blame.stalled)
    said = f"{counted(len(culprits), 'prompt')} of {length} uncached tokens ({ids}) {' and '.join(harms)}."
    them = "them" if len(culprits) > 1 else "it"
    if blame.p99_without_ms is None:
        return f"{said} Too few requests were out of the way to tell what p99 TTFT would be without {them}."
    return f"{said} Without {them} p99 TTFT would be about {blame.p99_without_ms:,.0f} ms."


def reason(slow: Slow) -> str:
    match slow.cause:
        case Cause.OWN_PROMPT:
            why = f"prefilling its own {slow.uncached_tokens:,} tokens"
        case Cause.OTHER_PREFILLS if slow.held_by is not None:
            why = f"behind the prefill of request {slow.held_by}"
        case Cause.CACHE_MISS:
            why = "in prefills that the cache could have saved"
        case Cause.UNEXPLAINED:
            why = "unexplained"
        case Cause.CLIENT:
            why = "in the client"
        case _:
            why = MEANINGS[slow.cause]
    return f"{slow.cause_ms:,.0f} ms {why}"


def cache_conclusion(fit: CacheFit, hit_rate: float | None, ideal: float | None, servers: int) -> str:
    if fit.finding == Finding.NOT_REPORTED or hit_rate is None:
        return "The server does not report `cached_tokens`, so its cache cannot be sized."
    hits = f"The prefix cache hit {hit_rate:.1%} of prompt tokens" + (f", of an ideal {ideal:.1%}." if ideal else ".")
    unit = "tokens" + " on each server" * (servers > 1)
    match fit.finding:
        case Finding.FITS if fit.tokens and fit.least_tokens and fit.most_tokens:
            size = f"about {_rounded(fit.tokens, 3):,} {unit}"
            if fit.most_tokens > _WIDE * fit.least_tokens:
                size += f" ({_rounded(fit.least_tokens, 2):,} to {_rounded(fit.most_tokens, 2):,} fit as well)"
            twice = hit_rate + (fit.gain_at_twice or 0)
            return f"{hits} It behaved like a cache of {size}. Twice that would hit {twice:.1%}."
        case Finding.HELD_ALL:
            return f"{hits} It kept all that was reused, which takes {fit.least_tokens:,} {unit}: more would not help."
        case Finding.HELD_NOTHING:
            return f"{hits} It kept nothing that was reused: it is off, or holds under {fit.most_tokens:,} {unit}."
        case Finding.NO_REUSE:
            return f"{hits} The prompts repeat too little to tell its size."
        case Finding.NO_PROMPTS:
            return f"{hits} Its size cannot be told without the prompts."
        case _:
            return (
                f"{hits} No size of cache fits which requests hit and which missed. The usual cause is a router that "
                "scatters conversations over several workers; other traffic, or eviction by age, does it too."
            )


def _rounded(number: int, digits: int) -> int:
    return round(number, digits - len(str(number)))
