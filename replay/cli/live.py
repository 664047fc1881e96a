"""The view of a run while it lasts. It is drawn between two sends, so it is plain strings and one write."""

import contextlib
import math
import os
import select
import statistics
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from replay.cli.console import say

if TYPE_CHECKING:
    from replay.run import Progress, Watcher
    from replay.trace.outcome import Record

_FRAME_S = 0.25
_LINE_S = 5.0
_RECENT = 100  # requests
_SAMPLED = 8  # of each update
_BAR = 24


@contextlib.contextmanager
def live_view() -> Iterator["Watcher"]:
    """Redrawn in place on a terminal; elsewhere, a plain line every few seconds."""
    from replay.run import Watcher

    view = _View(sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
    try:
        yield Watcher(view.notify, view.show)
    finally:
        view.erase()


class _View:
    def __init__(self, on_terminal: bool) -> None:
        from replay.analyze.metrics import measure_records

        self._on_terminal, self._measure = on_terminal, measure_records
        self._period_s = _FRAME_S if on_terminal else _LINE_S
        self._drawn = 0  # lines on the screen
        self._recent: deque[Record] = deque(maxlen=_RECENT)
        self._marks = deque([(0.0, 0)], maxlen=8 if on_terminal else 1)  # (seconds, tokens) of the last frames
        self._run: Progress | None = None

    def notify(self, message: str) -> None:
        self.erase()
        say(message)

    def erase(self) -> None:
        with contextlib.suppress(OSError):
            self._write("")

    def show(self, progress: "Progress") -> None:
        if progress is not self._run:  # the next run of a study
            self._run = progress
            self._recent.clear()
            self._marks.clear()
            self._marks.append((0.0, 0))
        self._recent += progress.records(_SAMPLED)
        if progress.elapsed_s < self._marks[-1][0] + self._period_s:
            return
        since_s, since_tokens = self._marks[0]
        self._marks.append((progress.elapsed_s, progress.tokens))
        rate = max(0, progress.tokens - since_tokens) / (progress.elapsed_s - since_s)
        minutes, seconds = divmod(int(progress.elapsed_s), 60)
        count = f"{progress.finished:,}/{progress.total:,} done  {minutes}:{seconds:02}"
        load = f"{progress.in_flight:,} in flight  {rate:,.0f} tokens/s  {progress.failed:,} errors"
        recent = self._measure(list(self._recent))
        times = f"recent TTFT {_median(recent.ttft)}  TPOT {_median(recent.tpot)}  lag {_median(recent.lag)}"
        # A terminal that is paused or gone, or a pipe that is full, loses a frame rather than holding up the run.
        with contextlib.suppress(OSError):
            if select.select([], [sys.stderr], [], 0)[1]:
                self._draw(progress, count, load, times)

    def _draw(self, progress: "Progress", count: str, load: str, times: str) -> None:
        if not self._on_terminal:
            return say(f"{count}  {load}  {times}")
        filled, width = _BAR * progress.finished // progress.total, os.get_terminal_size(2).columns or 80
        lines = [f"{'█' * filled}{'░' * (_BAR - filled)}  {count}", load, times]
        if progress.last_error:
            lines.append(ascii(" ".join(progress.last_error[:200].split()))[1:-1])  # no control codes, no wide letters
        self._write("".join(f"{line[: width - 1]}\n" for line in lines))

    def _write(self, text: str) -> None:
        if text or self._drawn:
            sys.stderr.write((f"\r\x1b[{self._drawn}A\x1b[J" if self._drawn else "") + text)
            sys.stderr.flush()
            self._drawn = text.count("\n")


def _median(values_ms: Iterable[float]) -> str:
    known = [value for value in values_ms if not math.isnan(value)]
    return f"{statistics.median(known):,.2f} ms" if known else "-"
