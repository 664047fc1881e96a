"""Interleaves the classes of traffic, and gives each request its conversation, its turn and its time."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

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
    queues = [iter(selection.offsets) for selection in selections]
    origins_ns = [_origin_ns(selection) for selection in selections]
    # The ids are part of both hashes, so a trace that is only filtered or retimed keeps them.
    keeps_ids = len(selections) == 1 and selections[0].are_all_numbered
    starts = itertools.repeat(None) if starts_ns is None else starts_ns.tolist()
    entries = array("q")
    for position, (traffic, start_ns) in enumerate(zip(classes, starts, strict=False)):
        offset = next(queues[traffic])
        conversation = selections[traffic].spool.get(offset)
        if start_ns is None:
            start_ns = (conversation.time_ns or 0) - origins_ns[traffic]
        session = conversation.session_id if keeps_ids and conversation.session_id is not None else position
        for index, turn in enumerate(conversation.turns):
            if start_ns + turn.offset_ns > LATEST_NS:
                source = selections[traffic].traffic.source
                raise InputError(f"The times of {source} span over ten years. Check them and {setting('time_unit')}.")
            entries.extend((start_ns + turn.offset_ns, session, index, traffic, offset))
    rows = np.array(entries, np.int64).reshape(-1, len(Entry._fields))
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _origin_ns(selection: Selection) -> int:
    """The recorded time that becomes 0. A trace of ours keeps its times, unless a window is cut from it."""
    if not selection.offsets:
        return 0
    first = selection.spool.get(selection.offsets[0])
    is_of_a_trace = first.session_id is not None
    if is_of_a_trace and not selection.traffic.window:
        return 0
    return first.time_ns or 0
