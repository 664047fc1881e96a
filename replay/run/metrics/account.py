"""From readings of the pages to what a result stores as `server_metrics`.

A counter's change is its last reading less its *baseline*, the reading just before the first measured request. But a
warm-up runs straight into the measured load, so some of its tokens are counted after that. Its replies say how many
it had, so the baseline is never less than the reading before the warm-up plus those. Say that the server had made
1,000 tokens, the warm-up took 200, and the page showed 1,150 at the start and 6,200 at the end. The baseline is 1,200,
and the run's are 5,000.

A gauge has a peak, over all readings, and a series, which is thinned to a bounded number of points.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from replay.run.metrics.sampler import Round
from replay.run.shard.messages import TokenCounts
from replay.wire.metrics import COUNTERS, GAUGES, SHARES, Meaning, Reading

_MOST_POINTS = 1000  # about as many as a chart has pixels
_MOST_POINTS_OF_ALL_PAGES = 16_000  # each page's series is stored too, and a result's metadata must stay small
_ALWAYS_LISTED = (Meaning.RUNNING, Meaning.WAITING, Meaning.KV_CACHE)
_COUNTERS_OVER_TIME = (Meaning.PREEMPTIONS, Meaning.OUTPUT_TOKENS, Meaning.ENERGY_J)

Readings = Sequence[Reading | None]


@dataclass
class PageHistory:
    """What is known of one page."""

    url: str
    own: bool  # a server's own, not one that the user named
    found: Reading  # before anything was sent
    first: Reading  # the baseline, and the gauges at that time
    last: Reading | None = None
    reset: bool = False
    unused: bool = False  # it is of a server that got none of the run's requests

    def has(self, meaning: Meaning) -> bool:
        return not self.unused and (meaning in self.first or meaning in (self.last or {}))

    def value_in(self, reading: Reading | None, meaning: Meaning) -> float | None:
        """A gauge, or how far a counter has moved. Servers leave out a count until they have had a request."""
        if reading is None:
            return None
        if meaning not in reading:
            return None if meaning in self.first or meaning in SHARES else 0
        if meaning in GAUGES:
            return reading[meaning]
        return None if self.reset else reading[meaning] - self.first.get(meaning, 0)


def changes(pages: Sequence[PageHistory], unmeasured: TokenCounts) -> dict[Meaning, float]:
    """How far each counter moved for the measured requests, where that is known."""
    ours = {
        Meaning.PROMPT_TOKENS: unmeasured.prompt_tokens,
        Meaning.CACHE_QUERIES: unmeasured.prompt_tokens,
        Meaning.CACHE_HITS: unmeasured.cached_tokens,
        Meaning.OUTPUT_TOKENS: unmeasured.output_tokens,
    }
    moved: dict[Meaning, float] = {}
    for meaning in COUNTERS:
        change = _total(pages, [page.last for page in pages], meaning)
        if change is None:
            continue
        sources = [pages[index] for index in _sources(pages, meaning)]
        counted_before = sum(page.first.get(meaning, 0) - page.found.get(meaning, 0) for page in sources)
        counted_after = max(ours.get(meaning, 0) - counted_before, 0)
        moved[meaning] = max(change - counted_after, 0)
    return moved


def load_on(pages: Sequence[PageHistory], readings: Readings) -> tuple[float | None, float | None]:
    """How many requests the servers hold, and the share of their KV cache that is in use, as far as they say."""
    counts = [_total(pages, readings, meaning) for meaning in (Meaning.RUNNING, Meaning.WAITING)]
    held = None if counts == [None, None] else sum(filter(None, counts))
    return held, _total(pages, readings, Meaning.KV_CACHE)


def account(
    pages: Sequence[PageHistory], rounds: Iterable[Round], start_ns: int, end_ns: int, unmeasured: TokenCounts
) -> dict[str, Any]:
    """`rounds` are the readings between the first and the last."""
    most_points = min(_MOST_POINTS, _MOST_POINTS_OF_ALL_PAGES // len(pages))
    points = [Round(start_ns, [page.first for page in pages])]
    peaks: dict[Meaning, float] = {}
    latest = [page.found for page in pages]
    _follow(pages, points[0].readings, latest, peaks={})  # SGLang's gauges may still show the run before
    for each in rounds:
        _follow(pages, each.readings, latest, peaks)
        if each.at_ns - points[-1].at_ns >= (end_ns - start_ns) / most_points:
            points.append(each)
    was_sampled = len(points) > 1
    points.append(Round(end_ns, [page.last for page in pages]))
    _follow(pages, points[-1].readings, latest, peaks)

    stored: dict[str, Any] = {"time_ns": [point.at_ns - start_ns for point in points]}
    stored |= _series(pages, [point.readings for point in points])
    stored["counted"] = _as_json(changes(pages, unmeasured))
    # A 0 from just after the run says nothing of the run.
    stored["peaks"] = _as_json({meaning: peak for meaning, peak in peaks.items() if peak or was_sampled})
    if len(pages) > 1:
        stored["by_url"] = {
            page.url: _series([page], [[point.readings[index]] for point in points])
            | {"counted": _as_json(changes([page], TokenCounts()))}
            for index, page in enumerate(pages)
        }
    return stored


def _follow(
    pages: Sequence[PageHistory], readings: Readings, latest: list[Reading], peaks: dict[Meaning, float]
) -> None:
    """Notes the peaks, and any page whose counters began again."""
    for index, reading in enumerate(readings):
        if reading is not None:
            pages[index].reset |= _began_again(latest[index], reading)
            latest[index] = latest[index] | reading
    for meaning in GAUGES:
        if meaning is Meaning.KV_CACHE:  # of the fullest replica
            values = [
                reading.get(meaning)
                for page, reading in zip(pages, readings, strict=True)
                if reading and not page.unused
            ]
        else:
            values = [_total(pages, readings, meaning)]
        for value in values:
            if value is not None:
                peaks[meaning] = max(peaks.get(meaning, 0), value)


def _began_again(before: Reading, now: Reading) -> bool:
    """The server restarted, or a load balancer gave us another replica's page."""
    if any(now[meaning] < before.get(meaning, 0) for meaning in COUNTERS if meaning in now):
        return True
    starts = [each[Meaning.STARTED_S] for each in (before, now) if Meaning.STARTED_S in each]
    return len(set(starts)) > 1


def _series(pages: Sequence[PageHistory], points: list[Readings]) -> dict[str, Any]:
    listed = [each for each in (*GAUGES, *_COUNTERS_OVER_TIME) if each in _ALWAYS_LISTED or _sources(pages, each)]
    return {meaning.value: [_rounded(_total(pages, point, meaning)) for point in points] for meaning in listed}


def _sources(pages: Sequence[PageHistory], meaning: Meaning) -> list[int]:
    """The pages that add up to this meaning. A front end and its workers count the same tokens, so it is either the
    servers' own pages or the others."""
    having = [index for index, page in enumerate(pages) if page.has(meaning)]
    return [index for index in having if pages[index].own] or having


def _total(pages: Sequence[PageHistory], readings: Readings, meaning: Meaning) -> float | None:
    """None unless every part is known."""
    values = [pages[index].value_in(readings[index], meaning) for index in _sources(pages, meaning)]
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    return fmean(known) if meaning in SHARES else sum(known)


def _as_json(values: dict[Meaning, float]) -> dict[str, float | None]:
    return {meaning.value: _rounded(value) for meaning, value in values.items()}


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    return int(value) if value == int(value) else round(value, 6)
