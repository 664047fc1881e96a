"""The parts of a run that get figures of their own: each tag, turn, agent and replica."""

from collections.abc import Iterator
from enum import StrEnum, auto

import numpy as np

from replay.analyze.metrics import Integers
from replay.analyze.requests import Requests
from replay.analyze.run import Run

NO_TAG, MAIN_AGENT = "(no tag)", "(main)"
_MOST_TURNS = 20  # later ones are pooled: few conversations reach each, and an agent's may have hundreds


class Grouping(StrEnum):
    """The value is the column."""

    TAG = auto()
    TURN = auto()
    AGENT = auto()
    URL = auto()
    REPLICA = auto()  # behind a URL


# For each column of text: the name of the requests that have none, if they are a group, and how many names get a group
# before the rarest are pooled.
_LABELS = {
    Grouping.TAG: (NO_TAG, 50),
    Grouping.AGENT: (MAIN_AGENT, 20),
    Grouping.URL: (None, 5000),
    Grouping.REPLICA: (None, 500),
}


def groups_of(run: Run, grouping: Grouping) -> Iterator[tuple[str, Requests]]:
    """Each group's name and requests, in order of name. There are none if no request has that column."""
    values: Integers = getattr(run.requests, grouping)
    if not values.any():
        return
    if grouping is Grouping.TURN:
        names: list[str | None] = [*map(str, range(_MOST_TURNS)), f"{_MOST_TURNS}+"]
        numbers = np.minimum(values, _MOST_TURNS).astype(np.int16)
    else:
        of_text = _group_names(run.names[grouping], np.bincount(values), grouping)
        names = sorted(set(of_text), key=lambda name: name or "")
        places = {name: place for place, name in enumerate(names)}
        numbers = np.array([places[name] for name in of_text], np.int16)[values]
    parts = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=len(names)))[:-1])
    for name, rows in zip(names, parts, strict=True):
        if name is not None and len(rows):
            yield name, run.requests if len(rows) == len(values) else run.requests[rows]


def _group_names(texts: list[str | None], counts: Integers, grouping: Grouping) -> list[str | None]:
    unnamed, most = _LABELS[grouping]
    commonest = set((1 + np.argsort(-counts[1:], kind="stable")[:most]).tolist())
    others = f"(other {grouping}s)"
    return [unnamed, *(texts[number] if number in commonest else others for number in range(1, len(texts)))]
