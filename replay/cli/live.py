"""The view of a run while it lasts. It is drawn between two sends, so it is plain strings and one write."""

import contextlib
import os
import select
import sys
from collections import deque
from collections.abc import Iterator

import numpy as np

from replay.analyze.metrics import Floats, Latency, known
from replay.analyze.requests import measure_records
from replay.cli.console import say
from replay.run import Progress, Watcher
from replay.trace.outcome import Record

_FRAME_S = 0.25  # often enough to look alive; each frame takes time between two sends
_LINE_S = 5.0  # where the output is a log, which should stay short
_SAMPLED = 4  # requests of each update, which come some fifty a second
_RECENT = 500  # of those
_BAR = 24  # characters, which leave room for the counts in 80 columns


@contextlib.contextmanager
def live_view() -> Iterator[Watcher]:
    """Redrawn in place on a terminal; elsewhere, a plain line every few seconds."""
    view = _View(sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
    try:
        yield Watcher(view.notify, view.show)
    finally:
        view.erase()


class _View:
    def __init__(self, on_terminal: bool) -> None:
        self._on_terminal = on_terminal
        self._period_s = _FRAME_S if on_terminal else _LINE_S
        self._drawn = 0  # lines on the screen
        self._begin(None)

    def notify(self, message: str) -> None:
        self.erase()
        say(message)

    def erase(self) -> None:
        with contextlib.suppress(OSError):
            self._write("")

    def show(self, progress: Progress) -> None:
        if progress is not self._run:  # the next run of a study
            self._begin(progress)
        self._new += progress.records(_SAMPLED)
        if progress.elapsed_s < self._marks[-1][0] + self._period_s:
            return
        since_s, since_tokens = self._marks[0]
        self._marks.append((progress.elapsed_s, progress.tokens))
        rate = max(0, progress.tokens - since_tokens) / (progress.elapsed_s - since_s)
        load = f"{progress.in_flight:,} in flight  {rate:,.0f} tokens/s  {progress.failed:,} errors"
        # A terminal that is paused or gone, or a pipe that is full, loses a frame rather than holding up the run.
        with contextlib.suppress(OSError):
            if select.select([], [sys.stderr], [], 0)[1]:
                self._draw(progress, load, self._latencies())

    def _begin(self, run: Progress | None) -> None:
        self._run = run
        self._new: deque[Record] = deque(maxlen=_RECENT)
        self._recent: dict[Latency, Floats] = {}
        self._marks = deque([(0.0, 0)], maxlen=8 if self._on_terminal else 1)  # (seconds, tokens) of the last frames

    def _latencies(self) -> str:
        new = measure_records(list(self._new))
        self._new.clear()
        for latency in (Latency.TTFT, Latency.TPOT, Latency.E2E, Latency.LAG):
            values = known(new.latency(latency)[new.ok])
            if len(values):
                self._recent[latency] = np.append(self._recent.get(latency, []), values)[-_RECENT:]
        shown = {latency: np.sort(values) for latency, values in self._recent.items()}
        if Latency.TTFT in shown:
            shown.pop(Latency.E2E, None)
        figures = (f"{each.label} {ms[len(ms) // 2]:,.1f}/{ms[len(ms) * 99 // 100]:,.1f}" for each, ms in shown.items())
        return f"recent median/p99, ms: {'  '.join(figures) or '-'}"

    def _draw(self, progress: Progress, load: str, latencies: str) -> None:
        left_s = _left_s(progress)
        of = f"/{progress.total:,}" if progress.total else ""
        eta = "" if left_s is None else f"  ETA {_clock(left_s)}"
        count = f"{progress.finished:,}{of} done  {_clock(progress.elapsed_s)}{eta}"
        if not self._on_terminal:
            return say(f"{count}  {load}  {latencies}")
        filled = 0 if left_s is None else int(_BAR * progress.elapsed_s / (progress.elapsed_s + left_s))
        lines = [f"{'█' * filled}{'░' * (_BAR - filled)}  {count}", load, latencies]
        if progress.last_error:
            lines.append(ascii(" ".join(progress.last_error[:200].split()))[1:-1])  # no control codes, no wide letters
        width = os.get_terminal_size(2).columns or 80
        self._write("".join(f"{line[: width - 1]}\n" for line in lines))

    def _write(self, text: str) -> None:
        if text or self._drawn:
            sys.stderr.write((f"\r\x1b[{self._drawn}A\x1b[J" if self._drawn else "") + text)
            sys.stderr.flush()
            self._drawn = text.count("\n")


def _left_s(progress: Progress) -> float | None:
    """By the arrivals while any are to come, and else by the pace so far; but no later than the duration."""
    ends_s = [progress.duration_s] if progress.duration_s else []
    if progress.span_s and progress.span_s > progress.elapsed_s:
        ends_s.append(progress.span_s)
    elif progress.total and progress.finished:
        ends_s.append(progress.elapsed_s * progress.total / progress.finished)
    return min(max(0, min(ends_s) - progress.elapsed_s), 1e9) if ends_s else None


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
