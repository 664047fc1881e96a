"""Puts a sweep's outcome into words: one sentence, and a warning for each reason to doubt it."""

from collections.abc import Iterator, Sequence

from replay.analyze.capacity import Axis, Doubt, Goal, Level, Step, main_rate
from replay.analyze.caveats import Caveat, Code
from replay.study.search import PROMISED, Bracket

_LONGER = "Use a longer trace, or --loop with a longer --duration."
_STEADY_LATENCIES = 3  # a run shorter than this many requests' time is mostly ramp-up


def rate_conclusion(levels: Sequence[Level], goal: Goal) -> str:
    bracket = Bracket.of(levels)
    best, failed = bracket.best, bracket.failed
    if best is None:
        if failed is None or bracket.unknown:
            return f"No rate is known to meet {goal}: the client lagged at {_rates(bracket.unknown)}."
        if failed.meets_slo:
            return f"The server kept up with no rate: even at {_rates([failed])} its queue grew, though within the SLO."
        if failed.beyond_reach:
            return f"No rate meets {goal}: too many miss it even when they have the server to themselves."
        return f"No rate that was run met {goal}, down to {_rates([failed])}."
    met = f"The server met {goal} at {_rates([best])}"
    if _held_back(best):
        met += f" (of which only {best.offered:.3g} came due)"
    if _found(bracket) or (failed and not bracket.unknown):
        assert failed
        how = "its queue grew" if failed.meets_slo else "it did not"
        return f"{met}; at {failed.rate:g} {how}{'' if _found(bracket) else ', and its limit lies between the two'}."
    if bracket.unknown:
        return f"{met}, but that is not its limit: at {bracket.unknown[0].rate:g} the client lagged."
    if best.at_once:
        return f"{met}, but that is not its limit: the trace is too short to overload it, even sent all at once."
    return f"{met}, the highest rate that was run, so its limit may be higher."


def rate_warnings(levels: Sequence[Level], goal: Goal, searched: bool) -> Iterator[Caveat]:
    bracket = Bracket.of(levels)
    best, failed = bracket.best, bracket.failed
    if best and _held_back(best):
        yield Caveat(
            Doubt.SHORT_TRACE,
            f"At {_rates([best])} only {best.offered:.3g} a second came due, because later turns wait for replies and "
            "think times, which no rate shortens. So the server is known to take that many, not max_rate. Use a "
            "trace whose arrivals last many times as long as a conversation.",
        )
    elif best and best.span_s < _STEADY_LATENCIES * best.latency_s:
        yield Caveat(
            Doubt.SHORT_TRACE,
            f"At {_rates([best])} the trace is sent in {best.span_s:.3g} s and a request takes "
            f"{best.latency_s:.3g} s, so the load never settled, and the server may not keep that rate up. "
            f"{_LONGER}",
        )
    elif searched and all(level.meets_slo for level in levels):
        yield Caveat(
            Doubt.SHORT_TRACE,
            f"The trace is too short to overload the server past {goal.slo}, which it met even at "
            f"{max(level.rate for level in levels):g} requests/s. So max_rate shows at most where a queue starts to "
            f"grow. {_LONGER}",
        )
    if bracket.unknown and not _found(bracket):
        yield Caveat(
            Doubt.CLIENT_LIMIT,
            f"The client lagged at {_rates(bracket.unknown)}, so nothing is known of the server there, and it may "
            "take more than max_rate. Give the client idle cores, --workers or --ray, and sweep again with --force.",
        )
    elif searched and best and failed and not _found(bracket):
        yield Caveat(
            Doubt.WIDE_BRACKET,
            f"The runs were used up with the limit between {best.rate:g} and {_rates([failed])}, which is more than "
            f"{PROMISED - 1:.0%} apart, so max_rate may be that much too low. Give rates between them with --rate.",
        )
    if best and best.lagged:
        yield Caveat(
            Doubt.CLIENT_HICCUP,
            f"The client had a hiccup at {_rates([best])}. That level counts, because nearly all its requests left on "
            "time and it met the SLO with the delay included; its latencies may be too high.",
        )
    if best and (lower := [level for level in levels if level.rate < best.rate and level.meets_slo is False]):
        yield Caveat(
            Doubt.UNSTEADY,
            f"The SLO was missed at {_rates(lower)}, yet met at {best.rate:g}, so max_rate may not hold every time. "
            "Look for a cold start (--warmup) or other traffic on the server.",
        )


def concurrency_conclusion(best: float | None, steps: Sequence[Step], goal: Goal) -> str:
    met = f"The server met {goal} at concurrency {best}" if best else f"No concurrency is known to meet {goal}"
    if any(step.load == best and step.report.findings.has(Code.LOAD_NOT_HELD) for step in steps):
        met += " (though it did not get all of that load)"
    if not (above := next((step for step in steps if step.load > (best or 0)), None)):
        return f"{met}, the highest that was run."
    how = "the client lagged, so nothing is known" if above.meets_slo is None else "the server missed it"
    return f"{met}; at {above.load} {how}."


def throughput_conclusion(steps: Sequence[Step], axis: Axis) -> str:
    """A late client can only lower a throughput, so the highest that was measured is true, if perhaps not the limit."""
    rate = main_rate([step.report for step in steps])
    top = max(steps, key=lambda step: step.report.figures.value(rate) or 0)
    tokens = f"{top.report.figures.value(rate) or 0:,.0f} {rate.label.split()[0]} tokens/s"
    said = f"The highest throughput was {tokens}, at {axis} {top.load:g}."
    findings = {step.load: step.report.findings for step in steps if step.load >= top.load}
    if spoilt := [f"{load:g}" for load, each in findings.items() if each.client_spoilt or each.load_spoilt]:
        return f"{said} The client lagged at {', '.join(spoilt)}, so the server may do more."
    return said


def _held_back(level: Level) -> bool:
    return 0 < level.offered * PROMISED < level.rate


def _found(bracket: Bracket) -> bool:
    return bool(bracket.best and bracket.failed and bracket.failed.rate <= bracket.best.rate * PROMISED)


def _rates(levels: Sequence[Level]) -> str:
    return f"{', '.join(f'{rate:g}' for rate in sorted(level.rate for level in levels))} requests/s"
