"""Watches the servers' pages over one run. This process reads them only while it sends nothing that is measured."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from replay.errors import setting
from replay.run.metrics.account import PageHistory, account, changes, load_on
from replay.run.metrics.pages import Page, find_page, read_all, side_by_side
from replay.run.metrics.sampler import Sampler
from replay.run.shard.messages import Replica, Route, TokenCounts
from replay.wire.metrics import Meaning

# Counters that are still behind our own count are read again, until they have stood still for the first of these
# times, and for the second at most. The engines that we run count within a step; others do so on a timer.
_STILL_S, _LONGEST_LAG_S = 2.0, 6.0
_POLL_S = 0.1

# After hang-ups, a server that is not idle is watched until nothing has moved for the first of these times, which
# outlasts a step of prefill on a slow one, and for the second at most.
_STUCK_S, _LONGEST_WAIT_S = 3.0, 30.0
_QUIET_S = 0.5  # of one that has only a counter of tokens to go by
_SPARE_KV = 0.01  # an engine may keep a block or two for itself


class Watch:
    def __init__(self, replicas: Sequence[Replica], named: Sequence[Route], notify: Callable[[str], None]) -> None:
        """Finds the pages: the replicas' own, and those that the user `named`."""
        self._notify = notify
        self._gauges_lag = any(replica.body.engine.gauges_lag for replica in replicas)
        self._pages: list[Page] = []
        self._histories: list[PageHistory] = []
        self._unread: dict[str, str] = {}  # why, by URL
        self._sampler: Sampler | None = None
        routes = [*(replica.route for replica in replicas), *named]
        addresses: set[str] = set()
        for index, (route, found) in enumerate(zip(routes, side_by_side(find_page, routes), strict=True)):
            is_own = index < len(replicas)
            if found is None:
                self._unread[route.target.shown] = "missing"
                self._say_why_missing(route, replicas[index] if is_own else None)
                continue
            page, reading = found
            address = route.target.origin + page.path
            if address not in addresses:  # else it would be counted twice
                addresses.add(address)
                self._pages.append(page)
                self._histories.append(PageHistory(route.target.shown, is_own, found=reading, first=reading))
        if self._pages:
            with contextlib.suppress(OSError):  # without a process or a file to spare, there are still the counters
                self._sampler = Sampler(self._pages)

    def await_ready(self) -> None:
        if self._sampler:
            self._sampler.await_ready()

    def begin(self) -> None:
        """Just before the first measured request."""
        for history, reading in zip(self._histories, read_all(self._pages), strict=True):
            history.first = history.found if reading is None else reading
        if self._sampler:
            self._sampler.start()

    def end(
        self, start_ns: int, output_tokens: int, unmeasured: TokenCounts, awaits_idle: bool
    ) -> dict[str, Any] | None:
        """After the last request. It waits for the counters to reach so many `output_tokens`, and gives the JSON.

        Where users may have hung up, it `awaits_idle` first, so that all which is made for nobody is counted.
        """
        if not self._pages:
            return None
        if self._sampler:
            self._sampler.stop()
        end_ns = time.monotonic_ns()
        afterwards = self._await_idle() if awaits_idle else None
        self._read_last(output_tokens, unmeasured)
        if output_tokens and (unused := self._unused_pages()):
            afterwards = None  # they may be all that looked idle
            for history in unused:
                history.unused = True
        rounds = self._sampler.rounds() if self._sampler else ()
        stored = account(self._histories, rounds, start_ns, end_ns, unmeasured)
        if afterwards:
            stored["afterwards"] = afterwards
        for history in self._histories:
            if history.reset:
                self._unread[history.url] = "reset"
                cause = "began again during the run, as after a restart or behind a load balancer"
                self._notify(f"The counters of {history.url} {cause}, so they are left out.")
            elif history.unused:
                self._unread[history.url] = "unused"
                self._notify(f"{history.url} counted none of the run's tokens, so it is left out as another server's.")
            elif history.last is None:
                self._unread[history.url] = "lost"
                self._notify(
                    f"The metrics of {history.url} could not be read after the run, so its counts are unknown."
                )
        return stored | {"unread": self._unread} if self._unread else stored

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _unused_pages(self) -> list[PageHistory]:
        """The named pages that count tokens, if none of them counted any. One idle worker among busy ones stays."""
        tokens = Meaning.OUTPUT_TOKENS
        named = [page for page in self._histories if not page.own and page.has(tokens)]
        stood_still = all(page.last and page.last.get(tokens) == page.found.get(tokens) for page in named)
        return named if stood_still else []

    def _read_again(self) -> None:
        for history, reading in zip(self._histories, read_all(self._pages), strict=True):
            if history.last and Meaning.ENERGY_J in history.last and reading:
                reading[Meaning.ENERGY_J] = history.last[Meaning.ENERGY_J]  # what is used since is not the run's
            history.last = history.last if reading is None else reading

    def _await_idle(self) -> dict[str, Any]:
        """Until the servers hold no more than they did before the run."""
        pages = self._histories
        held_before, kv_before = load_on(pages, [page.found for page in pages])
        began_s = moved_s = time.monotonic()
        state, has_told = None, False
        while True:
            self._read_again()
            held, kv_cache = load_on(pages, [page.last for page in pages])
            tokens = changes(pages, TokenCounts()).get(Meaning.OUTPUT_TOKENS)
            before, state = state, (held, kv_cache, tokens)
            now_s = time.monotonic()
            if state != before:
                moved_s = now_s
            cache_is_free = (kv_cache or 0) <= (kv_before or 0) + _SPARE_KV
            idle = None if held is None else (held <= (held_before or 0) and cache_is_free)
            is_still = now_s > moved_s + (_QUIET_S if held is None else _STUCK_S)
            if idle or is_still or now_s > began_s + _LONGEST_WAIT_S:
                is_in_doubt = not idle and is_still and self._gauges_lag
                waited_s = round(now_s - began_s, 3)
                return {
                    "idle": None if is_in_doubt else idle,
                    "waited_s": waited_s,
                    "requests": held,
                    "kv_cache": kv_cache,
                }
            if now_s > began_s + 1 and not has_told:
                has_told = True
                self._notify(f"Waiting up to {_LONGEST_WAIT_S:g} s for the server to come back to idle.")
            time.sleep(_POLL_S)

    def _read_last(self, output_tokens: int, unmeasured: TokenCounts) -> None:
        began_s = moved_s = time.monotonic()
        counted = None
        while True:
            self._read_again()
            before, counted = counted, changes(self._histories, unmeasured).get(Meaning.OUTPUT_TOKENS)
            now_s = time.monotonic()
            if counted != before:
                moved_s = now_s
            caught_up = counted is None or counted >= output_tokens
            if caught_up or now_s > moved_s + _STILL_S or now_s > began_s + _LONGEST_LAG_S:
                return
            time.sleep(_POLL_S)

    def _say_why_missing(self, route: Route, replica: Replica | None) -> None:
        """Many servers have no page, so that is told only where the user can do something about it."""
        if replica is None:
            where = f"{setting('metrics_url')} {route.target.shown}"
            self._notify(f"{where} does not answer in time with metrics that replay knows. The run goes on without it.")
        elif flag := replica.body.engine.metrics_flag:
            self._notify(f"{route.target.shown} gives no metrics. Start it with {flag} for its own account of the run.")
