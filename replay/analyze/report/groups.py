"""The parts of a run that get figures of their own: each tag, turn, agent and replica, and the steady window."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

import numpy as np

from replay.analyze.batch import NO_TAG, Batch, read_batches
from replay.analyze.metrics import MS, Floats, Mask
from replay.errors import InputError, setting
from replay.trace.read import TraceFile

MAIN_AGENT = "(main)"
_MOST_TURNS = 20
_MOST_COUNTED = 5000


class Grouping(StrEnum):
    """The value is the column."""

    TAG = auto()
    TURN = auto()
    AGENT = auto()
    URL = auto()


# For each column of text, the name of rows that have none, and how many names get a group before the rest are pooled.
_LABELS = {Grouping.TAG: (NO_TAG, 50), Grouping.AGENT: (MAIN_AGENT, 20), Grouping.URL: ("(not sent)", _MOST_COUNTED)}


@dataclass(frozen=True)
class Layout:
    """What must be known of a run before its rows are measured."""

    duration_s: float
    arrival_rate: float  # of the trace, as it was compiled
    window_ns: tuple[float, float] | None = None
    names: Mapping[Grouping, frozenset[str | None]] = field(default_factory=dict)
    has_turns: bool = False

    def groups(self, rows: Batch) -> Iterator[tuple[Grouping, str, Mask]]:
        """The kind, name and rows of each group that has some."""
        for kind, known in self.names.items():
            labels, codes = rows.labels(kind)
            names = [_LABELS[kind][0] if x is None else x if x in known else f"(other {kind}s)" for x in labels]
            distinct, of_label = np.unique(np.array(names, object), return_inverse=True)
            for index, name in enumerate(distinct):
                if (kind, name) != (Grouping.URL, _LABELS[Grouping.URL][0]):
                    yield kind, name, (of_label == index)[codes]
        if self.has_turns:
            turns = np.minimum(rows.integers("turn"), _MOST_TURNS)
            for turn in np.unique(turns):
                yield Grouping.TURN, f"{turn}+" if turn == _MOST_TURNS else str(turn), turns == turn

    def in_window(self, times_ns: Floats) -> Mask:
        start, end = self.window_ns or (0, 0)
        return (times_ns >= start) & (times_ns < end)


def lay_out(file: TraceFile, window_s: tuple[float, float] | None = None) -> Layout:
    """Unless given, the steady window opens one mean E2E after the first send, by when the server has filled, and
    closes at the last send, when it begins to drain."""
    first_sent = first_arrival = math.inf
    last_sent = last_end = last_arrival = -math.inf
    e2e_ns, replies, arrivals, has_turns = 0.0, 0, 0, False
    counts: dict[Grouping, Counter[str | None]] = {kind: Counter() for kind in _LABELS}
    for rows in read_batches(file, ["status", "arrival_ns", "pass", "sent_ns", "last_token_ns", "end_ns", *Grouping]):
        first_sent = np.fmin.reduce(rows["sent_ns"], initial=first_sent)
        last_sent = np.fmax.reduce(rows["sent_ns"], initial=last_sent)
        last_end = np.fmax.reduce(rows["end_ns"], initial=last_end)
        arrived = rows["arrival_ns"][rows.passes == 0]
        first_arrival, last_arrival = arrived.min(initial=first_arrival), arrived.max(initial=last_arrival)
        e2el = rows.ms("sent_ns", "last_token_ns")[rows.ok & (rows["last_token_ns"] >= rows["sent_ns"])]
        e2e_ns, replies, arrivals = e2e_ns + e2el.sum() * MS, replies + len(e2el), arrivals + len(arrived)
        has_turns = has_turns or bool(rows["turn"].any())
        for kind, seen in counts.items():
            labels, codes = rows.labels(kind)
            found = zip(labels, np.bincount(codes).tolist(), strict=True)
            seen.update({x: n for x, n in found if x is not None and (x in seen or len(seen) < _MOST_COUNTED)})

    start, end = first_sent + e2e_ns / max(replies, 1), last_sent
    if window_s:
        start, end = max(window_s[0] * 1e9, first_sent), min(window_s[1] * 1e9, last_end)
        if replies and start >= end:
            raise InputError(
                f"{setting('window')} holds none of {file.path}, which ran from {first_sent / 1e9:.2f} s to "
                f"{last_end / 1e9:.2f} s. Choose times between those."
            )
    span_ns = last_arrival - first_arrival
    return Layout(
        duration_s=float(max(last_end - first_sent, 0) / 1e9),
        arrival_rate=float((arrivals - 1) / span_ns * 1e9) if span_ns > 0 else math.inf,
        window_ns=(float(start), float(end)) if replies and start < end else None,
        names={kind: frozenset(dict(seen.most_common(_LABELS[kind][1]))) for kind, seen in counts.items() if seen},
        has_turns=has_turns,
    )
