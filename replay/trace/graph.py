"""How the turns of a session depend on each other: which a turn waits for, and whose prompt it adds to."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.errors import InputError
from replay.trace.rows import Request, whole

Integers = npt.NDArray[np.int64]


class TraceColumns(Protocol):
    """As much of a `TraceFile` as is needed here."""

    path: Path
    is_looped: bool
    num_rows: int

    @property
    def columns(self) -> list[str]: ...

    def integers(self, name: str) -> Integers: ...

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...


class Waits(NamedTuple):
    """Row `i` waits for the rows `rows[starts[i] : starts[i + 1]]`. All are positions in the file."""

    starts: Integers
    rows: Integers


class _TurnIndex:
    """Finds a turn of a row's session. Each pass of a loop is a session of its own."""

    def __init__(self, trace: TraceColumns) -> None:
        self._path, self._ids, self.turns = trace.path, trace.integers("session_id"), trace.integers("turn")
        self.sessions = np.unique(self._ids, return_inverse=True)[1]
        if trace.is_looped:
            self.sessions = np.unique(self.sessions + trace.integers("pass") * trace.num_rows, return_inverse=True)[1]
        keys = self.sessions << 32 | self.turns
        self.order = np.argsort(keys, kind="stable")
        self._keys = keys[self.order]
        twice = self.order[1:][self._keys[1:] == self._keys[:-1]]
        if len(twice):
            raise InputError(
                f"{self._path} has {self._name(twice[0])} more than once. "
                "Give each conversation a session_id of its own."
            )

    def earlier(self, rows: Integers, turns: Integers, relation: str, cure: str) -> Integers:
        """The position of each of these turns, in the session of its row."""
        keys = self.sessions[rows] << 32 | turns
        found = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        faults = {
            f"which is not in the file. {cure}": self._keys[found] != keys,
            "which does not come before it, so they could form a cycle. Renumber the turns.": turns >= self.turns[rows],
        }
        for fault, bad in faults.items():
            if bad.any():
                at = int(np.argmax(bad))
                raise InputError(f"{self._path}: {self._name(rows[at])} {relation} turn {turns[at]}, {fault}")
        return self.order.take(found)

    def _name(self, row: int) -> str:
        return f"turn {self.turns[row]} of session_id {self._ids[row]}"


def waits(trace: TraceColumns) -> Waits:
    """A row with no `after` waits for the turn before it, if the file has one."""
    index = _TurnIndex(trace)
    follows = index.sessions[index.order[1:]] == index.sessions[index.order[:-1]]
    waiting, waited = index.order[1:][follows], index.order[:-1][follows]
    if "after" in trace.columns:
        after = [each for batch in trace.batches(["after"]) for each in batch["after"].to_pylist()]
        edges = [(row, -1 if turn is None else turn) for row, each in enumerate(after) for turn in set(each or ())]
        rows, turns = np.array(edges, np.int64).reshape(-1, 2).T
        implied = np.array([each is None for each in after], bool)[waiting]
        named = index.earlier(rows, turns, "waits for", "Take it out of `after`, or filter whole conversations.")
        waiting, waited = np.append(waiting[implied], rows), np.append(waited[implied], named)
    starts = np.append(0, np.bincount(waiting, minlength=trace.num_rows).cumsum())
    return Waits(starts, waited[np.argsort(waiting, kind="stable")])


def bases(trace: TraceColumns) -> Integers:
    """Of a compact trace: the position of the row that each builds on, or -1."""
    turns = [each for batch in trace.batches(["base_turn"]) for each in batch["base_turn"].to_pylist()]
    rows, turns_of = np.array([pair for pair in enumerate(turns) if pair[1] is not None], np.int64).reshape(-1, 2).T
    cure = (
        "A compact row stores only what it adds to an earlier one. Filter whole conversations, or edit a copy made "
        "with `replay convert --whole-prompts`."
    )
    found = np.full(trace.num_rows, -1)
    found[rows] = _TurnIndex(trace).earlier(rows, turns_of, "builds on", cure)
    return found


def whole_requests(trace: TraceColumns, stored: Iterable[Request]) -> Iterator[Request]:
    """In file order. A request is held only until the last that builds on it, unless the rows have been shuffled."""
    base = bases(trace)
    if (base > np.arange(len(base))).any():
        requests = list(stored)
        for row in np.argsort(trace.integers("turn"), kind="stable").tolist():
            if base[row] >= 0:
                requests[row] = whole(requests[row], requests[base[row]])
        yield from requests
        return
    uses = np.bincount(base[base >= 0], minlength=len(base)).tolist()  # how many rows are yet to build on each
    held: dict[int, Request] = {}
    for row, (request, on) in enumerate(zip(stored, base.tolist(), strict=True)):
        if on >= 0:
            uses[on] -= 1
            request = whole(request, held[on] if uses[on] else held.pop(on))
        if uses[row]:
            held[row] = request
        yield request
