"""The parts of a run that get figures of their own: each tag, each turn, and the steady window."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from replay.analyze.batch import NO_TAG, Batch, read_batches
from replay.analyze.metrics import Floats, Latency, Mask
from replay.errors import InputError
from replay.trace.read import TraceFile

OTHER_TAGS = "(other tags)"
_MOST_TAGS = 50
_MOST_TURNS = 20


class Grouping(StrEnum):
    TAG = auto()
    TURN = auto()


@dataclass(frozen=True)
class Layout:
    """What must be known of a run before its rows can be grouped."""

    duration_s: float
    window_ns: tuple[float, float] | None = None
    tags: frozenset[str] = frozenset()
    has_turns: bool = False

    def groups(self, rows: Batch) -> Iterator[tuple[Grouping, str, Mask]]:
        """The kind, name and rows of each group that has some."""
        if self.tags:
            labels, codes = rows.labels("tag")
            names = [tag if tag in self.tags else NO_TAG if tag is None else OTHER_TAGS for tag in labels]
            distinct, of_label = np.unique(np.array(names, object), return_inverse=True)
            for index, name in enumerate(distinct):
                yield Grouping.TAG, name, (of_label == index)[codes]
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
    first_sent, last_sent, last_end = math.inf, -math.inf, -math.inf
    e2e_ns, replies, has_turns = 0.0, 0, False
    tags: Counter[str | None] = Counter()
    for rows in read_batches(file, ["status", "sent_ns", "last_token_ns", "end_ns", "tag", "turn"]):
        first_sent = np.fmin.reduce(rows["sent_ns"], initial=first_sent)
        last_sent = np.fmax.reduce(rows["sent_ns"], initial=last_sent)
        last_end = np.fmax.reduce(rows["end_ns"], initial=last_end)
        e2el = rows.samples(Latency.E2E, rows.ok)
        e2e_ns, replies = e2e_ns + e2el.sum() * 1e6, replies + len(e2el)
        has_turns = has_turns or bool(rows["turn"].any())
        labels, codes = rows.labels("tag")
        counts = zip(labels, np.bincount(codes).tolist(), strict=True)
        tags.update({tag: count for tag, count in counts if tag in tags or len(tags) < 100 * _MOST_TAGS})
    del tags[None]

    start, end = first_sent + e2e_ns / max(replies, 1), last_sent
    if window_s:
        start, end = max(window_s[0] * 1e9, first_sent), min(window_s[1] * 1e9, last_end)
        if replies and start >= end:
            raise InputError(
                f"--window holds none of {file.path}, which ran from {first_sent / 1e9:.2f} s to "
                f"{last_end / 1e9:.2f} s. Choose times between those."
            )
    return Layout(
        duration_s=float(max(last_end - first_sent, 0) / 1e9),
        window_ns=(float(start), float(end)) if replies and start < end else None,
        tags=frozenset(str(tag) for tag, _ in tags.most_common(_MOST_TAGS)),
        has_turns=has_turns,
    )
