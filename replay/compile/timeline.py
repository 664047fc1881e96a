"""Interleaves the classes of traffic, and gives each request its conversation, its turn and its time."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from replay.compile.conversation import Conversation
from replay.compile.draws import Stream
from replay.compile.selection import Selection
from replay.errors import InputError, setting
from replay.trace.schema import LATEST_NS


class Entry(NamedTuple):
    """A row of the trace, and where its content waits."""

    arrival_ns: int
    session_id: int
    turn: int
    traffic: int  # the class
    offset: int  # of its conversation in the spool
    step: int  # its place among that conversation's turns


def apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, by largest remainder."""
    exact = [total * share / sum(shares) for share in shares]
    counts = [int(each) for each in exact]
    for index in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[index] += 1
    return counts


def timeline(
    selections: Sequence[Selection], counts: Sequence[int], starts_ns: npt.NDArray[np.int64] | None, stream: Stream
) -> npt.NDArray[np.int64]:
    """One `Entry` a row, in order of arrival. Without `starts_ns`, conversations keep their recorded times."""
    classes = np.repeat(np.arange(len(counts)), counts)[stream.shuffled(sum(counts))].tolist()
    queues = [_laps(selection) for selection in selections]
    # The ids are part of both hashes, so a trace that is only filtered or retimed keeps them.
    keeps_ids = len(counts) == 1 and counts[0] == len(selections[0].offsets)
    new_ids = itertools.count()
    open_ends: dict[tuple[int, str | None], tuple[int, int]] = {}  # the session and next turn after a named row
    entries = array("q")
    for position, traffic in enumerate(classes):
        offset, conversation, own_ns = next(queues[traffic])
        start_ns = own_ns if starts_ns is None else int(starts_ns[position])
        kept_id = conversation.session_id if keeps_ids else None
        fresh = kept_id is not None or (traffic, conversation.parent) not in open_ends
        session, first = (
            (next(new_ids) if kept_id is None else kept_id, 0)
            if fresh
            else open_ends.pop((traffic, conversation.parent))
        )
        if conversation.name is not None:
            open_ends[traffic, conversation.name] = (session, first + len(conversation.turns))
        for index, turn in enumerate(conversation.turns):
            if start_ns + turn.offset_ns > LATEST_NS:
                source = selections[traffic].traffic.source
                raise InputError(f"The times of {source} span over ten years. Check them and {setting('time_unit')}.")
            entries.extend(Entry(start_ns + turn.offset_ns, session, first + index, traffic, offset, index))
    rows = np.array(entries, np.int64).reshape(-1, len(Entry._fields))
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _laps(selection: Selection) -> Iterator[tuple[int, Conversation, int]]:
    """A class's conversations with their own times, over and over, each lap a mean gap after the last."""
    get, offsets = selection.spool.get, selection.offsets
    first, last = get(offsets[0]), get(offsets[-1])
    span_ns = (last.time_ns or 0) - (first.time_ns or 0)
    origin_ns = 0 if first.session_id is not None and not selection.traffic.window else first.time_ns or 0
    for lap in itertools.count():
        shift_ns = lap * span_ns * len(offsets) // max(1, len(offsets) - 1) - origin_ns
        for offset in offsets:
            conversation = get(offset)
            yield offset, conversation, (conversation.time_ns or 0) + shift_ns
