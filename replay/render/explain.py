"""The view of an explanation, and the sections of it that a report's page carries too."""

from pathlib import Path

from replay.analyze.explain import Cause, Explanation, Fit, Named, Slow
from replay.analyze.findings import notes_in
from replay.analyze.metrics import Latency, LatencyMetric
from replay.render import explain_plots
from replay.render.blocks import Block, Facts, Row, Section, Table, Text, Tiles, View, listed, number, percent
from replay.render.findings import doubts_of, message_of
from replay.render.plots import FIRST_RUN
from replay.render.report import account_line, heading
from replay.units import counted

_MEANINGS = {
    Cause.OWN_PROMPT: "their own long prompts",
    Cause.OTHER_PREFILLS: "waiting for others' prefills",
    Cause.QUEUE: "queueing for the server",
    Cause.PREEMPTION: "waiting for KV cache, while the server preempted",
    Cause.CACHE_MISS: "prefix cache misses",
    Cause.CLIENT: "delay in the client",
    Cause.UNEXPLAINED: "nothing that the client can see",
}
_LISTED = 10  # culprits: as many as fit on a screen. The JSON has all
_LEAST_SHARE = 0.005  # of the tail: a cause with less would be listed as 0%
_LONG_QUEUE_MS, _MOST_OF_TTFT = 50, 0.5  # a request waits for the server's next step even where nobody queues
_LEAST_LOST = 0.05  # of prompt tokens: every fleet loses a little, as each replica must see a shared prefix once
_WIDE = 1.3  # the largest size that fits, over the smallest: beyond this, one figure would claim too much


def explain_view(found: Explanation, with_charts: bool = False) -> View:
    account = account_line(found.server_account)
    blocks: list[Block] = [
        Text(culprits_conclusion(found)),
        Text(cache_conclusion(found)),
        Tiles(_tiles(found)),
        Facts({"Result": heading(found.report)} | ({"Server": account} if account else {})),
        *_tail_blocks(found, with_charts),
        *([explain_plots.cache_curve(found)] if with_charts else []),
    ]
    return View("explain", Path(found.path).name, tail_conclusion(found), doubts_of(found.findings), blocks)


def explain_sections(found: Explanation, first_of: int) -> list[Block]:
    """For the page of a report on so many runs."""
    if not found.requests:
        return []
    notes = " ".join([*map(message_of, notes_in(found.findings)), *([FIRST_RUN] if first_of > 1 else [])])
    tail = _tail_blocks(found, with_charts=True) if found.tail else []
    return [
        Section("The slow tail", [Text(conclusion(found)), *tail], notes),
        Section("The prefix cache", [Text(cache_conclusion(found)), explain_plots.cache_curve(found)]),
    ]


def conclusion(found: Explanation) -> str:
    return f"{tail_conclusion(found)} {culprits_conclusion(found)}".rstrip()


def tail_conclusion(found: Explanation) -> str:
    """What the server observed comes first."""
    if preemptions := found.server_account.preemptions:
        observed = f"By its own count the server ran out of KV cache, and preempted {counted(preemptions, 'request')}."
        return f"{observed} {_inferred_tail(found)}"
    queue_ms = found.server_account.mean_queue_ms or 0
    ttft_ms = found.report.figures.values[LatencyMetric("mean", Latency.TTFT)]
    if ttft_ms and queue_ms > max(_LONG_QUEUE_MS, _MOST_OF_TTFT * ttft_ms):
        observed = f"By the server's own count, {queue_ms:,.0f} ms of the mean TTFT of {ttft_ms:,.0f} ms"
        return f"{observed} were spent in its queue. {_inferred_tail(found)}"
    return _inferred_tail(found)


def _inferred_tail(found: Explanation) -> str:
    if found.median_ttft_ms is None or found.p99_ttft_ms is None:
        return "No request has a TTFT, so there is no tail to explain."
    figures = f"p99 TTFT is {found.p99_ttft_ms:,.0f} ms and the median {found.median_ttft_ms:,.0f} ms"
    if found.tail_from_ms is None:
        return f"This run has no slow tail: {figures}."
    if found.p99_ttft_ms < found.tail_from_ms:
        figures += f", but the slowest took {found.slowest[0].ttft_ms:,.0f} ms"
    main = found.causes[0]
    return f"{figures}. Of the slow tail's extra time, {main.share:.0%} is due to {_MEANINGS[main.cause]}."


def culprits_conclusion(found: Explanation) -> str:
    culprits = found.culprit_details
    if not culprits:
        return ""
    lengths = [each.uncached_tokens for each in culprits]
    least, most = _rounded(min(lengths), 2), _rounded(max(lengths), 2)
    length = f"about {most:,}" if least == most else f"{least:,} to {most:,}"
    harms = []
    if found.delayed_requests:
        harms.append(f"delayed {counted(found.delayed_requests, 'other')}")
    if found.stalled_streams:
        harms.append(f"stalled {counted(found.stalled_streams, 'stream')}")
    names = listed([_name(each.request) for each in culprits])
    said = f"{counted(len(culprits), 'prompt')} of {length} uncached tokens ({names}) {' and '.join(harms)}."
    them = "them" if len(culprits) > 1 else "it"
    if found.p99_ttft_without_culprits_ms is None:
        return f"{said} Too few requests were out of the way to tell what p99 TTFT would be without {them}."
    return f"{said} Without {them} p99 TTFT would be about {found.p99_ttft_without_culprits_ms:,.0f} ms."


def reason(slow: Slow) -> str:
    match slow.cause:
        case Cause.OWN_PROMPT:
            why = f"prefilling its own {slow.uncached_tokens:,} tokens"
        case Cause.OTHER_PREFILLS if slow.culprit:
            why = f"behind the prefill of request {_name(slow.culprit)}"
        case Cause.CACHE_MISS:
            why = "in prefills that the cache could have saved"
        case Cause.UNEXPLAINED:
            why = "unexplained"
        case Cause.CLIENT:
            why = "in the client"
        case _:
            why = _MEANINGS[slow.cause]
    return f"{slow.cause_ms:,.0f} ms {why}"


def cache_conclusion(found: Explanation) -> str:
    lost = found.cache_hit_rate_lost_to_routing or 0
    if lost < _LEAST_LOST:
        return _cache_size(found)
    return (
        f"{_cache_size(found)} But {lost:.0%} of prompt tokens went to a replica that had not seen them, though "
        "another had: route by conversation or by prefix."
    )


def _cache_size(found: Explanation) -> str:
    hit_rate, ideal = found.cache_hit_rate, found.ideal_cache_hit_rate
    if hit_rate is None:
        return "The server does not report `cached_tokens`, so its cache cannot be sized."
    hits = f"The prefix cache hit {hit_rate:.1%} of prompt tokens" + (f", of an ideal {ideal:.1%}." if ideal else ".")
    unit = "tokens on each server" if max(len(found.report.by_url), len(found.report.by_replica)) > 1 else "tokens"
    tokens, least, most = found.effective_cache_tokens, found.least_cache_tokens, found.most_cache_tokens
    match found.cache_finding:
        case Fit.FITS if tokens and least and most:
            size = f"about {_rounded(tokens, 3):,} {unit}"
            if most > _WIDE * least:
                size += f" ({_rounded(least, 2):,} to {_rounded(most, 2):,} fit as well)"
            return (
                f"{hits} It behaved like a cache of {size}. Twice that would hit {found.cache_hit_rate_at_twice:.1%}."
            )
        case Fit.NOT_REPORTED:
            return f"{hits} That is by its counters: without `cached_tokens` in replies, its size cannot be told."
        case Fit.HELD_ALL if found.server_account.preemptions:
            return f"{hits} It kept all that was reused, but the running requests needed more KV cache than it had."
        case Fit.HELD_ALL:
            return f"{hits} It kept all that was reused, which takes {least:,} {unit}: more would not help."
        case Fit.HELD_NOTHING:
            return f"{hits} It kept nothing that was reused: it is off, or holds under {most:,} {unit}."
        case Fit.FELL_SHORT:
            return (
                f"{hits} Its misses do not show its size. The running requests may have taken its room, so that more "
                "KV cache would help; or requests came before the prefix that they share had been prefilled."
            )
        case Fit.NO_REUSE:
            return f"{hits} The prompts repeat too little to tell its size."
        case Fit.NO_PROMPTS:
            return f"{hits} Its size cannot be told without the prompts."
        case _:
            return (
                f"{hits} No size of cache fits which requests hit and which missed. The running requests may have "
                "taken its room, other traffic may share it, or conversations are scattered over several workers "
                "behind one URL."
            )


def _name(request: Named) -> str:
    return str(request.request_id) if request.in_pass is None else f"{request.request_id} in pass {request.in_pass}"


def _rounded(number: int, digits: int) -> int:
    return round(number, digits - len(str(number)))


def _tiles(found: Explanation) -> dict[str, str]:
    times = {
        "Median TTFT": found.median_ttft_ms,
        "p99 TTFT": found.p99_ttft_ms,
        "p99 without the culprits": found.p99_ttft_without_culprits_ms,
    }
    rates = {"Cache hit rate": found.cache_hit_rate, "With twice the cache": found.cache_hit_rate_at_twice}
    return {
        **{name: f"{ms:,.0f} ms" for name, ms in times.items() if ms is not None},
        **{name: percent(rate) for name, rate in rates.items() if rate is not None},
    }


def _tail_blocks(found: Explanation, with_charts: bool) -> list[Block]:
    size = counted(found.tail_requests, "request")
    caption = f"The tail is {size}, with a TTFT of {found.tail_from_ms or 0:,.0f} ms or more."
    causes = [
        [each.cause, f"{each.share:.0%}", _MEANINGS[each.cause]] for each in found.causes if each.share >= _LEAST_SHARE
    ]
    culprits = [
        [
            *(_name(each.request), number(each.sent_s), f"{each.uncached_tokens:,}", f"{each.prefill_ms:,.0f}"),
            *(f"{each.delayed:,}", f"{each.stalled:,}"),
        ]
        for each in found.culprit_details[:_LISTED]
    ]
    slowest = [[_name(x.request), f"{x.ttft_ms:,.0f}", f"{x.input_tokens:,}", reason(x)] for x in found.slowest]
    more = len(found.culprit_details) - _LISTED
    title = "Where the tail's extra TTFT went"
    shares: Block = Table(title, ["cause", "share", ""], causes, (0, 2), caption)
    if with_charts:
        shares = Row([explain_plots.shares(found, _MEANINGS, title, caption), explain_plots.over_time(found)])
    return [
        shares,
        Table(
            "Culprits, worst first",
            ["request", "sent at, s", "uncached tokens", "prefill, ms", "others delayed", "streams stalled"],
            culprits,
            caption=f"And {more:,} more." if more > 0 else "",
        ),
        Table("The slowest requests", ["request", "TTFT, ms", "prompt tokens", "main reason"], slowest, (0, 3)),
    ]
