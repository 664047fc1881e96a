"""The words of every finding: what happened, what that does to the figures, and what to do.

After the few functions that views call, this is a catalogue in sections by subject. Each kind of finding has one
entry, which `words` picks by its type. They stand in one file so that their wording can be read side by side.
"""

import math
from collections.abc import Iterable
from functools import singledispatch

from replay.analyze import capacity, client, counts, diff, explain, report
from replay.analyze.cache import PartlyModelled
from replay.analyze.checks import cache, leaving, outcomes, prompts, replicas, replies, server
from replay.analyze.compare import NotRepeats
from replay.analyze.drift import Drift
from replay.analyze.findings import Code, Finding, OfReplies, notes_in, warnings_in
from replay.analyze.runs import UnlikeRepeats
from replay.analyze.spoils import untrue
from replay.analyze.steady import ThinWindow
from replay.analyze.workload import StaleReuse, UncountedRows
from replay.errors import as_flag, spell
from replay.render.blocks import Doubt, listed, sentences_of
from replay.trace.metadata import ClientInfo
from replay.units import counted

_TARGET_BUSY = 0.5  # of a core, for each worker: a busier one has no time to spare when replies come together
_LONGER = "Use a longer trace, or --loop with a longer --duration."


def message_of(finding: Finding) -> str:
    """With whose it is."""
    first, *others = finding.runs or [""]
    likewise = f" (and likewise {listed(others)})" if others else ""
    owner = f"{finding.owner}: " if finding.owner else ""
    place = f"In {first}{likewise}: " if first else ""
    return f"{owner}{place}{words(finding)}"


def doubts_of(findings: Iterable[Finding]) -> list[Doubt]:
    """The warnings and then the notes, each kind once, however many sides or points have it."""
    findings = list(findings)
    kinds: dict[tuple[object, ...], list[Finding]] = {}
    for finding in warnings_in(findings) + notes_in(findings):
        own_words = None if finding.owner else words(finding)  # without an owner, only the same words are one
        kind = type(finding), finding.is_warning, own_words
        kinds.setdefault(kind, []).append(finding)
    doubts = []
    said: set[str] = set()
    for first, *others in kinds.values():
        owners = [each.owner for each in (first, *others) if each.owner]
        if len(owners) > 1 and all(words(each) == words(first) for each in others):
            text = _without_repeated_advice(f"{listed(owners)}: {words(first)}", said)
        else:
            text = _without_repeated_advice(message_of(first), said)
            text += f" Likewise {listed(owners[1:])}." if len(owners) > 1 else ""
        doubts.append(Doubt(text, first.code if first.is_warning else None))
    return doubts


def _without_repeated_advice(message: str, said: set[str]) -> str:
    """Two findings with one cause end in the same cure, which only the first keeps. Its sentences join `said`."""
    sentences = sentences_of(message)
    while len(sentences) > 1 and sentences[-1] in said:
        sentences.pop()
    said.update(sentences)
    return " ".join(sentences)


def warning_codes(findings: Iterable[Finding]) -> str:
    return ", ".join(dict.fromkeys(str(finding.code) for finding in warnings_in(findings)))


def less_work(codes: Iterable[Code]) -> str:
    return f"did less work than it was asked ({', '.join(codes)})"


@singledispatch
def words(finding: Finding) -> str:
    raise NotImplementedError(type(finding))


def _some(finding: OfReplies) -> str:
    return f"{finding.count:,} of {finding.replies:,} replies"


def rates(values: Iterable[float]) -> str:
    return f"{', '.join(f'{rate:g}' for rate in values)} requests/s"


def _loads(axis: capacity.Axis, values: Iterable[float]) -> str:
    if axis is capacity.Axis.RATE:
        return rates(values)
    return "concurrency " + ", ".join(f"{users:g}" for users in values)


# What became of the requests.


@words.register
def _(found: outcomes.Errors) -> str:
    top = found.commonest
    label = " ".join(str(part) for part in (top.status, top.http_status) if part)
    message = top.message.removeprefix(f"HTTP {top.http_status}: ").rstrip(".")  # the label has the status
    said = f": {message}" if message else ""
    sentences = [f"{found.failed:,} of {found.finished:,} requests failed, {top.count:,} of them with {label}{said}."]
    if found.outage:
        sentences.append(
            f"Nothing succeeded after {found.outage.since_s:,.2f} s, and {found.outage.requests:,} that were sent "
            "later failed: see in the server's log whether it died."
        )
    if found.lost_turns:
        sentences.append(f"{found.lost_turns:,} later turns of their conversations were not sent, and miss any SLO.")
    sentences.append("Failed requests are in no latency figure, so the server may look quicker than it is.")
    if found.by_the_client:
        sentences.append(
            f"{found.by_the_client:,} (client_error) are the client's fault, not the server's: this machine ran out of "
            "files, ports or memory. Raise `ulimit -n`, or lower the load."
        )
    if found.failed > found.by_the_client:
        was_refused = 400 <= (top.http_status or 0) < 500 and top.http_status not in (408, 429)  # whatever the load
        sentences.append(f"Mend the cause{'' if was_refused else ' or lower the load'}, and run again.")
    return " ".join(sentences)


@words.register
def _(found: outcomes.Partial) -> str:
    why = f" ({found.why.rstrip('.')})" if found.why else ""
    bias = ", which tend to be the quicker ones" if found.interrupted else ""
    return (
        f"The run was cut short{why}: of {found.requests:,} requests, {found.interrupted:,} were interrupted and "
        f"{found.unsent:,} never sent. The figures cover only those that finished{bias}. For the whole workload, run "
        "it to its end."
    )


@words.register
def _(found: leaving.GaveUp) -> str:
    waited = f" after {found.patience_s:g} s" if found.patience_s else ""
    turns = f", as do {counted(found.lost_turns, 'later turn')} of theirs" if found.lost_turns else ""
    return (
        f"The users of {found.gave_up:,} of {found.requests:,} requests gave up{waited} with no first token. Those "
        f"miss any SLO{turns}. They are in no latency figure, so the server looks quicker than it is."
    )


@words.register
def _(found: leaving.Cancelled) -> str:
    return (
        f"Users left {counted(found.cancelled, 'request')} as planned, {found.before_first_token:,} before the first "
        "token. Those are in no latency, throughput or SLO."
    )


@words.register
def _(found: leaving.Retries) -> str:
    return (
        f"{found.retried:,} of {found.requests:,} requests were tried again, and {found.succeeded:,} of those then "
        "succeeded. TTFT, TPOT and E2E are of the last attempt, and compare with no other run. The earlier ones count "
        "as wait, which an SLO includes."
    )


@words.register
def _(found: leaving.KeptGenerating) -> str:
    return (
        f"The server went on after {counted(found.hang_ups, 'hang-up')}: it made {found.wasted_tokens:,} tokens for "
        f"nobody, of the {found.possible_tokens:,} that were left to make. Check that it, and any proxy before it, "
        "cancels a request whose connection closes."
    )


@words.register
def _(found: leaving.NotIdle) -> str:
    held = [counted(round(found.requests or 0), "request")]
    if found.kv_cache:
        held.append(f"{found.kv_cache:.1%} of its KV cache")
    return (
        f"The server had not come back to idle {found.waited_s:.0f} s after the run: it still held {listed(held)}. "
        "Unless it has other traffic, it does not let go of requests whose users leave. See its log."
    )


@words.register
def _(found: replicas.UnevenReplicas) -> str:
    faults: dict[str, list[str]] = {}
    for each in found.outliers:
        if each.latency:
            fault = f"its median {each.latency.label} is {each.own:,.1f} ms, against {each.peer:,.1f}"
        else:
            fault = f"{each.own:.0%} of its requests {'hung' if each.hung else 'failed'}, against {each.peer:.0%}"
        faults.setdefault(each.url, []).append(fault)
    sentences = [f"{url} stands out from the other replicas: {'; '.join(own)}." for url, own in faults.items()]
    return f"{' '.join(sentences)} The run's figures pool all replicas, and so describe none. Look at that server."


@words.register
def _(found: outcomes.UntimedConversations) -> str:
    return f"The conversations cannot be timed: {spell(found.why, as_flag)}"


@words.register
def _(found: outcomes.UnfinishedConversations) -> str:
    if not found.finished:
        return f"No conversation finished, of {found.left_out:,} that began, so there are no session times."
    return (
        f"Session times are of the {found.finished:,} conversations that finished. {found.left_out:,} more began, and "
        "failed or were cut off, as long ones are more likely to be."
    )


@words.register
def _(found: outcomes.OnlyReasoning) -> str:
    return f"{_some(found)} were all reasoning, so TTFA leaves them out."


@words.register
def _(found: ThinWindow) -> str:
    cure = (
        f"Run it longer, for {found.advised_s:,} s or more: a longer trace, or `--loop --duration {found.advised_s}`."
    )
    if not found.has_pace:
        cure = f"Its requests were all due at once: give it a `--concurrency` or a `--rate`. {cure}"
    return f"The run is too short for a steady window, so its throughput holds ramp-up and drain. {cure}"


@words.register
def _(found: Drift) -> str:
    moved = [f"median {name.label} from {a:,.1f} to {b:,.1f} ms" for name, (a, b) in found.medians_ms.items()]
    if found.hit_rate:
        moved.append(f"the hit rate from {found.hit_rate[0]:.0%} to {found.hit_rate[1]:.0%}")
    return (
        f"Figures still drift in the steady window: {listed(moved)}, between its first third and its last. Unless the "
        "load was meant to change, run it longer, since a longer run would give other figures."
    )


@words.register
def _(found: report.TtftOfWholeReplies) -> str:
    return "No reply was streamed, so the SLO's limit on TTFT is held against the whole reply."


@words.register
def _(found: report.NoTpot) -> str:
    return "No reply has a TPOT or an ITL, so a limit on those cannot be judged, and none meets it. Limit e2e instead."


@words.register
def _(found: UnlikeRepeats) -> str:
    names = ["arrival times", *found.settings] if found.schedules else found.settings
    return f"The runs in {found.folder} count as repeats, though they differ in {', '.join(names)}."


# The client.


@words.register
def _(found: client.ClientLag) -> str:
    effect = "Latencies may hold that delay"
    if untrue([found]):
        effect += ", and most gaps between tokens are its own, so there is no ITL"
    elif found.doubted_gaps:
        effect += "; ITL leaves out the gaps that it moved"
    return (
        f"The client fell behind on {found.touched:,} of {found.requests:,} requests: it sent up to "
        f"{found.worst_send_ms:,.1f} ms late and read up to {found.worst_read_ms:,.1f} ms late. {effect}. "
        f"{_workers_advice(found.client)}"
    )


@words.register
def _(found: client.LoadNotHeld) -> str:
    return " ".join(_shortfall(each, found.client) for each in found.shortfalls)


def _shortfall(found: client.Shortfall, info: ClientInfo) -> str:
    match found:
        case client.LateSends():
            return (
                f"{found.late:,} of {found.requests:,} requests left more than {client.LATE_MS} ms late, and up to "
                f"{found.worst_ms:,.0f} ms, so the server did not get the schedule that was asked for. "
                f"{_bottleneck(found.cause, info)}"
            )
        case client.IdleSlots():
            size = f"Requests waited while slots of the {found.slots:,} allowed stood empty"
            if found.closed_loop:
                busy = found.slots * (1 - found.share)
                size = f"On average {busy:,.1f} of the {found.slots:,} users were in flight or thinking"
            less = f"so the server got {found.share:.0%} less load than was asked for"
            return f"{size}, {less}. {_bottleneck(found.cause, info)}"
        case client.TraceRanOut():
            return (
                f"The trace ran out after {found.length_s:,.1f} s of the {found.duration_s:,g} s that `--duration` "
                "asked for. Add `--loop` to go round it, or compile a longer one."
            )
        case client.TooFewConversations():
            return (
                f"At most {found.conversations:,} of the {found.users:,} users had work, since the trace holds only "
                "that many conversations. Compile a longer one, or lower `--concurrency`."
            )
    raise NotImplementedError(type(found))


def _bottleneck(cause: client.Bottleneck, info: ClientInfo) -> str:
    if cause is client.Bottleneck.CONNECTING:
        return (
            "Most of that time went on waiting for a connection. Look at how quickly the server, or a proxy before it, "
            "accepts connections and TLS, and whether it keeps them alive."
        )
    if cause is client.Bottleneck.OUTAGE:
        return "Users rest after a failure while a server is down, so as not to race through the loop. See its log."
    if cause is client.Bottleneck.FULL_REPLICA:
        return (
            "A replica holds at most its share of the slots, and requests waited for one that had its share. Look "
            "for a slow replica, or raise `--max-in-flight`."
        )
    if cause is client.Bottleneck.IDLE_CLIENT:
        cure = "Try `--workers 1`." if (info.workers or 1) > 1 else "Look for a stall of its process."
        return f"The client had work for the free slots, and left them idle. {cure}"
    return f"The client fell behind. {_workers_advice(info)}"


def _workers_advice(info: ClientInfo) -> str:
    busy, workers = info.busy, max(info.workers or 1, 1)
    if busy is None:
        return f"The file does not say how busy the client was: try `--workers {2 * workers}` on idle cores."
    needed = math.ceil(busy * workers / _TARGET_BUSY)
    if needed <= workers:
        return (
            f"It used only {busy:.0%} of a core, so more workers would not help: it was stalled. Look for other work "
            "on its cores (the server too), a CPU limit, swapping or a suspended process."
        )
    advice = f"Its busiest worker used {busy:.0%} of a core; `--workers {needed}` would do"
    if info.cores and needed > info.cores:
        return f"{advice}, which is more than this machine has cores ({info.cores}): add machines with `--ray`."
    return f"{advice}."


@words.register
def _(found: outcomes.ThroughProxy) -> str:
    return "Requests went through a proxy, so its delay is in every figure."


@words.register
def _(found: outcomes.UnstampedReads) -> str:
    which = f"{found.reads:,} reads" if found.reads else "With the aiohttp transport, reads"
    return (
        f"{which} had no time from the kernel, and were timed when the client got to them: at most "
        f"{found.worst_ms:,.1f} ms late."
    )


# The prompts, and the cache.


@words.register
def _(found: cache.WarmCache) -> str:
    cure = "Run again without `--no-fresh-cache`, or restart the server."
    if found.avoided_by == "salt":
        cure = "Run again with a new `--salt` or none, or restart the server."
    elif found.avoided_by:
        cure = f"It may have ignored `{found.avoided_by}`. Run again with `--salt TEXT`, or restart the server."
    edited = "" if found.compiled else " If an edit made prompts repeat, `replay convert` counts that reuse."
    which = f"{found.hits:,} of {found.prompts:,} opening prompts" if found.hits else "by its counters, the prompts"
    return (
        f"The server's prefix cache was warm: {which} found "
        f"{found.hit_tokens:,} more tokens cached than the trace's own reuse and a chat template explain. TTFT, E2E "
        f"and throughput look better than on new prompts, and do not compare with a cold run's. {cure}{edited}"
    )


@words.register
def _(found: cache.CacheUnknown) -> str:
    why = {
        cache.WhyUnknown.NOT_REPORTED: "the server did not report `cached_tokens`",
        cache.WhyUnknown.NO_FIRST_TURNS: "it shows only in first turns of a known length, and the file has none",
        cache.WhyUnknown.REUSE_UNKNOWN: (
            "the file does not say how much its prompts repeat each other (`prefix_tokens`)"
        ),
    }[found.why]
    risk = "If it had seen these prompts before, TTFT is too good."
    return (
        f"The cache state is unknown: {why}. {'The run was salted, so it should be cold.' if found.avoided else risk}"
    )


@words.register
def _(found: counts.CachedMiscounted) -> str:
    return {
        counts.Miscount.TWICE: "The server's `input_tokens` already holds the cached part, so that is counted once.",
        counts.Miscount.ALL_CACHED: (
            "Every reply says that its whole prompt was cached, new ones too, as a server does that prefills on other "
            "workers, or a warm one that ignores `cache_salt`. Those counts are left out."
        ),
        counts.Miscount.NEVER_CACHED: (
            "Every reply says that nothing was cached, though the server's counters or the TTFT of repeated prompts "
            "show hits. Those counts are left out."
        ),
    }[found.how]


@words.register
def _(found: cache.SilentReplicas) -> str:
    return f"{listed(found.urls)} gave no `cached_tokens`, so the hit rate is that of the other replicas."


@words.register
def _(found: prompts.PromptMismatch) -> str:
    what = f"tokenizer seems to differ: it counts {100 + 100 * found.slope:.0f} tokens for 100 of the trace's"
    if differing := found.shorter + found.longer:
        what = (
            f"counts differ from the trace's for {differing:,} of {found.prompts:,} prompts ({found.shorter:,} "
            f"shorter, {found.longer:,} longer than a chat template explains)"
        )
    cure = "If it cuts long prompts to fit its context, raise that. Otherwise compile" if found.shorter else "Compile"
    return (
        f"The server's {what}. With its template, it counted {found.server_tokens:,} prompt tokens where the trace has "
        f"{found.trace_tokens:,}. That is other prefill work, so TTFT, E2E and throughput compare only with a run that "
        f"did the same. {cure} the trace with the model's `--tokenizer`."
    )


# The server's own account.


@words.register
def _(found: server.OtherTraffic) -> str:
    more = f"{found.output_tokens:,} more output tokens than this run's {found.our_output_tokens:,}"
    if not found.output_tokens:
        more = f"{found.prompt_tokens:,} more prompt tokens than this run's {found.our_prompt_tokens:,}"
    return (
        f"The server counted {more}, so it had other traffic. The figures, and its own account, are of a shared "
        "server, and compare with no other run's. Stop the other clients, and run again."
    )


@words.register
def _(found: server.UnreadPages) -> str:
    why = "were missing, lost, reset or another server's"
    return f"The metrics of {listed(found.urls)} {why}, so the server's account lacks them."


@words.register
def _(found: server.AcceptanceOnGeneratedText) -> str:
    return (
        "The accepted tokens a step were measured on generated text, which a draft model guesses more or less often "
        "than real text. To judge speculative decoding, replay a dataset."
    )


# The replies.


@words.register
def _(found: replies.HeldTokens) -> str:
    lacking = [
        f"{count:,} have no {name}"
        for name, count in (("TTFT", found.without_ttft), ("TPOT", found.without_tpot))
        if count
    ]
    effect = "Their TTFT and TPOT allow for that."
    if lacking:
        effect = (
            f"Where the first event was not the first token, {listed(lacking)}; TTFA is when output first came. "
            "Chat and Responses give them on a vLLM with --enable-per-request-metrics."
        )
    return (
        f"In {_some(found)} the server's parser of tool calls held tokens back, so their E2E runs to the end of the "
        f"response, and ITL leaves them out. {effect}"
    )


@words.register
def _(found: replies.Bursts) -> str:
    some = f"{found.buffered + found.packed:,} of {found.replies:,} replies"
    if found.packed > found.buffered:
        return (
            f"{some} came in events of many tokens each, so ITL is not per token, and TTFT includes all the tokens of "
            "the first event. Make the server send each token by itself (lower its stream interval)."
        )
    effect = "there is no TPOT or ITL" if untrue([found]) else "TPOT and ITL leave them out"
    return (
        f"{some} arrived in bursts, not token by token, so {effect}, and TTFT may be too high. Something held the "
        "tokens back: a proxy on the way (in nginx, set `proxy_buffering off`), the server's parser of tool calls, "
        "or a stall of its machine."
    )


@words.register
def _(found: replies.LengthMismatch) -> str:
    cure = "Check that the server obeys `ignore_eos` and `max_tokens`, and that replies fit its context."
    if found.under_grammar and found.under_grammar == found.shorter:
        cure = "They had a schema or a tool call to complete, against which a length cannot be forced."
    elif found.forced is False:
        cure = "Their length was not forced, so each ended where the model chose to."
    return (
        f"{found.shorter + found.longer:,} of {found.replies:,} replies were not of the length asked "
        f"({found.shorter:,} shorter, {found.longer:,} longer): {'' if found.all_counted else 'at least '}"
        f"{found.got_tokens:,} tokens came for {found.asked_tokens:,} asked. So E2E and throughput compare only with a "
        f"run whose replies were as long. {cure}"
    )


@words.register
def _(found: replies.NoUsage) -> str:
    opening = f"{_some(found)} came without token counts"
    if found.unstreamed:
        return f"{opening}, so their output is unknown. Stream them, so that events are counted."
    effect = ""
    if found.miscounted:
        result = "there is no TPOT or output throughput" if untrue([found]) else "throughput may be a little low"
        effect = (
            f" {found.miscounted:,} had fewer events than tokens asked for, so an event may hold several: {result}."
        )
    return (
        f"{opening}, so each event counts as one token.{effect} Make the server, or its proxy, obey "
        "`stream_options.include_usage`."
    )


@words.register
def _(found: replies.SilentTokens) -> str:
    return (
        f"{_some(found)} went on well after their last event, and the server counted tokens that no event showed. "
        "Special tokens have no text, and a model may write them when forced past its end. Their E2E, and their TPOT "
        "if they had two events, run to the end of the response, and may be a little high; ITL leaves those tokens "
        """out. On vLLM or SGLang, pass --extra-body '{"skip_special_tokens": false}'."""
    )


@words.register
def _(found: replies.Undercounted) -> str:
    return (
        f"{_some(found)} had more events than the server counted tokens, so they have no TPOT. It may leave reasoning "
        "out of its count, and throughput is then too low; or a gateway splits tokens. TTFT and E2E hold."
    )


@words.register
def _(found: replies.FirstEventUnknown) -> str:
    return (
        f"{_some(found)} had fewer events than tokens, and the result does not say how many the first event held, so "
        "they have no TPOT. E2E and throughput hold. Run the trace again, or have each token sent by itself."
    )


@words.register
def _(found: replies.HiddenTokens) -> str:
    return (
        f"The server counted {found.tokens_an_event:.1f} tokens an event, and had the time to make the extra ones "
        f"before the first, as reasoning that its `usage` does not declare. So {_some(found)} have no TPOT, and an SLO "
        "is held against the time between their events. Make the server stream its reasoning or count it, and send "
        "each token by itself."
    )


@words.register
def _(found: replies.SharedEvents) -> str:
    return f"The server sent {found.tokens_an_event:.1f} tokens an event, so ITL is not per token."


# Runs that are compared.


@words.register
def _(found: diff.DifferentRequests) -> str:
    return "A and B differ in their requests. Any change may be the workload's. Replay one trace on both sides."


@words.register
def _(found: diff.DifferentSchedule) -> str:
    names = ["arrival times", *found.settings] if found.arrivals else found.settings
    return (
        f"{listed(found.between)} differ in their schedule: {', '.join(names)}. Latency and throughput follow the "
        "load. To compare servers, use the same load on both."
    )


@words.register
def _(found: diff.DifferentSettings) -> str:
    return (
        f"{listed(found.between)} differ in their settings: {', '.join(found.settings)}. The servers were asked for "
        "different work. Unless you are testing that, use the same flags."
    )


@words.register
def _(found: diff.BrokenReplies) -> str:
    return (
        f"{found.ours:.1%} of the replies are empty, loop, or fail their schema, against {found.theirs:.1%} on the "
        "other side. A broken server is often the quicker one. `replay verify` looks closer, and --save-text keeps "
        "the replies."
    )


@words.register
def _(found: diff.OtherPromptCounts) -> str:
    return (
        f"For the same requests B counted {abs(found.more):.0%} {'more' if found.more > 0 else 'fewer'} prompt tokens "
        "than A. Another chat template or tokenizer is other prefill work, which moves TTFT."
    )


@words.register
def _(found: NotRepeats) -> str:
    why = "are too far apart to be repeats" if found.by_figures else "are of several servers"
    return (
        f"The results in {found.folder} {why}, so they count as {found.configurations:,} configurations. To pool some, "
        "give them one name: NAME=FILE NAME=FILE."
    )


# Studies.


@words.register
def _(found: capacity.NotDrained) -> str:
    return (
        f"{found.url} still held {found.held:g} requests when {found.result} began, so that run may look too slow. "
        "Stop any other traffic to it, delete that result, and run this again."
    )


@words.register
def _(found: capacity.ServerDied) -> str:
    how = "stopped listening" if found.exit_code is None else f"ended with code {found.exit_code}"
    return (
        f"The server {how} during {found.result}, which counts all the same. See its log in that folder. If the "
        "load was not the cause, delete that result, and run this again."
    )


@words.register
def _(found: capacity.QueueGrew) -> str:
    return (
        f"The requests met the SLO only because the trace ended: the server got through about {found.pace:.3g} of the "
        f"{found.rate:.4g} requests/s, and its queue kept growing. A longer trace would miss it, so this rate "
        "counts as missed."
    )


@words.register
def _(found: capacity.HeldBack) -> str:
    return (
        f"At --rate {found.level.load:g} only {rates([found.level.got])} came due, because later turns wait for "
        "replies and think times, which no rate shortens. max_rate is what came due. Use a trace whose arrivals last "
        "many times as long as a conversation, or search for users with --concurrency auto."
    )


@words.register
def _(found: capacity.NeverSettled) -> str:
    level = found.level
    if level.axis is capacity.Axis.CONCURRENCY:
        return (
            f"At concurrency {level.load:g} the run was too short for a steady window, so it was judged with its "
            f"ramp-up and drain, and max_concurrency may be off either way. {_LONGER}"
        )
    return (
        f"At {rates([level.got])} the trace is sent in {level.span_s:.3g} s and a request takes "
        f"{level.latency_s:.3g} s, so the load never settled, and the server may not keep that rate up. {_LONGER}"
    )


@words.register
def _(found: capacity.TooFewUsers) -> str:
    return (
        f"The trace keeps no more than {found.users:g} users busy, and the server may hold more. Add a time for each "
        "level, such as --duration 5min, and the search goes round the trace."
    )


@words.register
def _(found: capacity.NeverOverloaded) -> str:
    return (
        f"The trace is too short to overload the server past {found.slo}, which it met even at {rates([found.rate])}. "
        f"So max_rate shows at most where a queue starts to grow. {_LONGER}"
    )


@words.register
def _(found: capacity.FewerRequestsThanUsers) -> str:
    return f"The trace has only {counted(found.requests, 'request')}, so no level had more in flight. Try --loop."


@words.register
def _(found: capacity.ClientLimit) -> str:
    return (
        f"The client lagged at {_loads(found.axis, found.loads)}, so nothing is known of the server there, and it may "
        f"take more than max_{found.axis}. Give the client idle cores, --workers or --ray, and sweep again with "
        "--force."
    )


@words.register
def _(found: capacity.WideBracket) -> str:
    return (
        f"The runs were used up with the limit between {found.held:g} and {found.failed:g}, which is more than "
        f"{capacity.PROMISED - 1:.0%} apart, so max_{found.axis} may be that much too low. Give loads between them "
        f"with --{found.axis}."
    )


@words.register
def _(found: capacity.ClientHiccup) -> str:
    return (
        f"The client had a hiccup at {_loads(found.axis, [found.load])}. That level counts, because nearly all its "
        "requests left on time and it met the SLO with the delay included; its latencies may be too high."
    )


@words.register
def _(found: capacity.Unsteady) -> str:
    return (
        f"The SLO was missed at {_loads(found.axis, found.missed)}, yet met at {found.held:g}, so max_{found.axis} may "
        "not hold every time. Look for a cold start (--warmup) or other traffic on the server."
    )


# `explain` and `inspect`.


@words.register
def _(found: explain.Inferred) -> str:
    if found.observed:
        return "The server's own account was observed. Each cause's share, and the cache's size, are inferred."
    return "Causes and sizes are inferred from the client's side. The server's scheduler was not observed."


@words.register
def _(found: explain.WaitIncluded) -> str:
    return (
        "TTFT counts from when a request was due. From its send, as in the report, p99 is "
        f"{found.p99_from_send_ms:,.0f} ms."
    )


@words.register
def _(found: explain.MissesUnseen) -> str:
    return "Without `cached_tokens` a cache miss cannot be seen, so its time falls under another cause."


@words.register
def _(found: explain.UnreadablePrompts) -> str:
    return spell(found.why, as_flag)


@words.register
def _(found: PartlyModelled) -> str:
    return f"The model of the cache covers only the first {found.modelled:,} of {found.requests:,} requests."


@words.register
def _(found: UncountedRows) -> str:
    return (
        f"{found.rows:,} rows have no {found.column}, so figures that need it are unknown. "
        f"`replay convert {found.path} -o NEW --tokenizer T` counts it."
    )


@words.register
def _(found: StaleReuse) -> str:
    return (
        "The file was made or edited elsewhere, so prefix_reuse may count prompts that are no longer in it. "
        f"`replay convert {found.path} -o NEW` counts it again."
    )
