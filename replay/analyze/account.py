"""The server's own account of a run, from its counters and gauges, and how its count of the work compares with ours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import msgspec
import numpy as np

from replay.analyze.metrics import Floats, all_hold, known, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.analyze.steady import Window
from replay.trace.metadata import Gauges
from replay.trace.template import TEMPLATE_TOKENS

_NOTABLE_SHARE = 0.02  # of our own tokens: the least change that repeats can give a verdict
_STALE_MS = 3000  # a GPU always draws power, and DCGM's exporter reads it every 30 s by default
# Tokens that are too few to be another's load: a health check may be a real request.
_STRAY_OUTPUT, _STRAY_PROMPT = 8, 64


class ServerAccount(msgspec.Struct, frozen=True, kw_only=True):
    """Each is None if the server does not say. Those of several runs are pooled."""

    preemptions: int | None
    cache_hit_rate: float | None
    mean_queue_ms: float | None
    max_kv_cache: float | None
    acceptance_length: float | None  # tokens a step, with speculative decoding
    joules_per_output_token: float | None
    wasted_tokens: int | None  # made for requests that the client had given up
    came_back_idle: bool | None  # after a run whose users could hang up,
    idle_after_s: float | None  # and how long that took

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Self:
        counted = [run.metadata.counted for run in runs]
        preemptions = _sum(each.preemptions for each in counted)
        queue_s = _ratio(_sum(each.queue_s for each in counted), _sum(each.queued_requests for each in counted))
        accepted = _ratio(_sum(each.accepted_tokens for each in counted), _sum(each.drafts for each in counted))
        peaks = [peak for run in runs if (peak := _peak_kv_cache(run)) is not None]
        energy_j, wasted = _sum(map(_energy_j, runs)), _sum(surplus_of(run).wasted for run in runs)
        afterwards = [run.metadata.afterwards for run in runs]
        idle = all_hold(each.idle for each in afterwards)
        return cls(
            preemptions=None if preemptions is None else round(preemptions),
            cache_hit_rate=_ratio(_sum(x.cache_hits for x in counted), _sum(x.cache_queries for x in counted)),
            mean_queue_ms=_mean_queue_in_replies(runs) if queue_s is None else queue_s * 1e3,
            max_kv_cache=max(peaks, default=None),
            acceptance_length=_mean_acceptance(runs) if accepted is None else 1 + accepted,
            joules_per_output_token=_ratio(energy_j, sum(total(run.requests.tokens_out) for run in runs)),
            wasted_tokens=None if wasted is None else round(wasted),
            came_back_idle=idle,
            idle_after_s=max(each.waited_s or 0.0 for each in afterwards) if idle else None,
        )


@dataclass(frozen=True)
class Surplus:
    """What the server counted beyond the tokens that came to us."""

    wasted: int | None  # as many of them as our unfinished requests can have had
    unread: int  # that most: all that was asked for and never read
    other_output: int  # the rest, where that is enough to matter
    other_prompt: int


def surplus_of(run: Run) -> Surplus:
    """Where our own count is in doubt it is taken as high as it can be, so that nobody is accused wrongly."""
    counted, sent = run.metadata.counted, run.requests[run.requests.connected]
    # Of several pages, one may be a prefill worker's, which counts each prompt again, and one token of each reply.
    has_several_pages = run.metadata.metrics_pages > 1
    wasted, unread, other_output, other_prompt = None, 0, 0, 0
    if counted.output_tokens is not None:
        asked = np.fmax(sent.asked, sent.tokens_out)
        read = np.where(sent.ok & ~sent.counted, asked, np.fmin(_tokens_read(sent), asked))
        ours = total(read) + (len(sent) if has_several_pages else 0)
        beyond = max(round(counted.output_tokens) - ours, 0)
        unread = total(asked - read, ~sent.ok) + total(run.requests.asked * run.requests.dropped_attempts)
        wasted = min(beyond, unread)
        other_output = _if_notable(beyond - wasted, ours, _STRAY_OUTPUT)
    if counted.prompt_tokens is not None and not has_several_pages and sent.prompt_counted[sent.ok].all():
        uncounted = np.fmax(sent.tokens_in + sent.field_tokens + TEMPLATE_TOKENS, sent.tokens_in.max(initial=0))
        ours = total(np.where(sent.prompt_counted, sent.tokens_in, uncounted) * (1 + sent.retries))
        other_prompt = _if_notable(round(counted.prompt_tokens) - ours, ours, _STRAY_PROMPT)
    return Surplus(wasted, unread, other_output, other_prompt)


def _tokens_read(requests: Requests) -> Floats:
    """A reply that its user cut has no count. Its events held as many tokens each as those of the whole replies."""
    whole = requests.ok & requests.counted & (requests.events > 0)
    an_event = total(requests.tokens_out, whole) / total(requests.events, whole) if whole.any() else 1
    return np.where(requests.cancelled & ~requests.counted, requests.events * an_event, requests.tokens_out)


def mean_power_w(run: Run, window: Window) -> float | None:
    times_ms, joules = _energy_over_time(run.metadata.gauges)
    if len(joules) < 2 or not joules[-1]:
        return None
    before, after = np.interp([window.start, window.end], times_ms, joules)
    return float((after - before) / (window.end - window.start) * 1e3)


def series_of(gauges: Gauges, values: Sequence[float | None]) -> tuple[Floats, Floats]:
    """The times in ms at which one of the lists has a value, and those values."""
    numbers = np.array(values, float)
    has_value = ~np.isnan(numbers)
    return np.array(gauges.time_ns[: len(numbers)], float)[has_value] / 1e6, numbers[has_value]


def _if_notable(tokens: int, ours: int, stray: int) -> int:
    return tokens if tokens > max(_NOTABLE_SHARE * ours, stray) else 0


def _sum(values: Iterable[float | None]) -> float | None:
    """None unless every run has one."""
    values = list(values)
    return None if None in values else sum(filter(None, values))


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _peak_kv_cache(run: Run) -> float | None:
    """A result of 0.1 has only the list, whose every point is from during the run."""
    if "peaks" in run.metadata.server_metrics:
        return run.metadata.peaks.kv_cache
    return max((share for share in run.metadata.gauges.kv_cache if share is not None), default=None)


def _mean_queue_in_replies(runs: Sequence[Run]) -> float | None:
    times = np.concatenate([run.requests.server_queue[run.requests.tells_queue] for run in runs])
    return float(times.mean(dtype=float)) if len(times) else None


def _mean_acceptance(runs: Sequence[Run]) -> float | None:
    """The first reading is from before the run."""
    readings = [known(np.array(run.metadata.gauges.acceptance_length[1:], float)) for run in runs]
    return fmean(float(each.mean()) for each in readings) if all(map(len, readings)) else None


def _energy_j(run: Run) -> float | None:
    """A counter that has not moved was not brought up to date during the run."""
    counted_j, gauges = run.metadata.counted.energy_j, run.metadata.gauges
    if not _energy_is_stale(gauges) and (counted_j is not None or gauges.energy_j):
        return counted_j or None
    _, joules = _energy_over_time(gauges)
    return float(joules[-1]) if len(joules) > 1 else None


def _energy_over_time(gauges: Gauges) -> tuple[Floats, Floats]:
    """Since the start: by the counter, at the times when it moved, or else by the power."""
    if not gauges.energy_j:
        times_ms, watts = series_of(gauges, gauges.power_w)
        steps_j = np.diff(times_ms) / 1e3 * (watts[1:] + watts[:-1]) / 2
        return times_ms, np.append(np.zeros(min(len(watts), 1)), steps_j.cumsum())
    times_ms, joules = series_of(gauges, gauges.energy_j)
    if not _energy_is_stale(gauges):
        moved = np.diff(joules, prepend=-1) > 0
        return times_ms[moved], joules[moved]

    # Its first move holds time from before the run, and its last lacks the run's end. Between the two it is true.
    moves = np.flatnonzero(np.diff(joules) > 0) + 1
    if len(moves) < 2:
        return np.empty(0), np.empty(0)
    first, last = moves[[0, -1]]
    per_ms = (joules[last] - joules[first]) / (times_ms[last] - times_ms[first])
    at_moves = joules[moves] - joules[first] + per_ms * (times_ms[first] - times_ms[0])
    at_end = at_moves[-1] + per_ms * (times_ms[-1] - times_ms[last])
    return np.concatenate([times_ms[:1], times_ms[moves], times_ms[-1:]]), np.concatenate([[0], at_moves, [at_end]])


def _energy_is_stale(gauges: Gauges) -> bool:
    """Whether the counter stood still for long, as that of an exporter does which reads its GPUs only now and then.

    A short run cannot show that it does not, and nor can one move, which may hold 30 s of energy.
    """
    times_ms, joules = series_of(gauges, gauges.energy_j)
    if not len(joules):
        return False
    _, firsts = np.unique(joules, return_index=True)
    moves = len(firsts) - 1
    if moves < 2 or times_ms[-1] - times_ms[0] <= _STALE_MS:
        return True
    last_seen = np.append(firsts[1:], len(joules)) - 1
    return bool((times_ms[last_seen] - times_ms[firsts] > _STALE_MS).any())
