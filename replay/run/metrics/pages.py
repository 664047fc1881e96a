"""Finds and reads Prometheus pages. A page that cannot be read gives None, and never an error."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from replay.net import Unreachable
from replay.run.shard.messages import Route
from replay.wire.metrics import Meaning, Reading, read_page

_TIMEOUT_S = 2  # a busy vLLM answers in well under a second. The start of a run may wait this long
_AT_ONCE = 32  # pages: a large fleet is read in a few rounds, without a thread for each replica

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Page:
    route: Route
    path: str

    def read(self) -> Reading | None:
        try:
            return _fetch(self)
        except Unreachable:
            return None


def find_page(route: Route) -> tuple[Page, Reading] | None:
    """The first of the route's places that has a page which we know."""
    for path in route.metrics_paths:
        try:
            reading = _fetch(page := Page(route, path))
        except Unreachable:
            return None  # the other places would keep us waiting too
        if reading is not None:
            return page, reading
    return None


def requests_held(route: Route) -> float | None:
    """How many requests the server is running or has waiting, if it says."""
    _, reading = find_page(route) or (None, {})
    counts = [reading[meaning] for meaning in (Meaning.RUNNING, Meaning.WAITING) if meaning in reading]
    return sum(counts) if counts else None


def measures_gpus(route: Route) -> bool:
    """Whether its page tells of whole GPUs, whoever uses them, and not of one server."""
    _, reading = find_page(route) or (None, {})
    return any(meaning in reading for meaning in (Meaning.ENERGY_J, Meaning.POWER_W, Meaning.GPU_USE))


def read_all(pages: Sequence[Page]) -> list[Reading | None]:
    return side_by_side(Page.read, pages)


def side_by_side(function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """Its threads have ended when it returns, so none is left to take turns with the sending."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(function, items))


def _fetch(page: Page) -> Reading | None:
    answer = page.route.get(page.path, _TIMEOUT_S)
    return read_page(answer.body.decode(errors="replace")) if answer.status == 200 and answer.whole else None
