"""Waits until a server has finished with one run, so that the next starts on an idle one."""

import math
import time

from replay.analyze.metrics import Rate
from replay.analyze.report import Report
from replay.run import Route, requests_held
from replay.trace.outcome import Status

_SHORT_PAUSE_S = 0.5  # for a server that has answered everything to close its connections and free its cache
_LONGEST_PAUSE_S = 60.0  # most servers drop a request when its client leaves, so a longer pause is likely wasted
_PATIENCE_S = 5.0  # the least wait for one more request to end, before the rest are taken to be somebody else's
_POLL_S = 0.1


def pause_after(report: Report) -> float:
    """Seconds to allow. A server may work on at requests that the client has left, at the pace it has shown."""
    left = sum(
        report.audit.statuses.get(status, 0) for status in (Status.INTERRUPTED, Status.TIMEOUT, Status.CANCELLED)
    )
    return min(_SHORT_PAUSE_S + left / (report.figures.values[Rate.REQUESTS] or 1), _LONGEST_PAUSE_S)


def drain(route: Route, pause_s: float) -> float:
    """Follows the server's gauges, or without any just pauses. Returns how many requests it still holds."""
    pause_ends = time.monotonic() + pause_s
    fewest = give_up = math.inf
    while (held := requests_held(route)) and time.monotonic() < give_up:
        if held < fewest:
            fewest, give_up = held, time.monotonic() + max(_PATIENCE_S, pause_s)
        time.sleep(_POLL_S)
    if held is None:
        time.sleep(max(0, pause_ends - time.monotonic()))
    return held or 0
