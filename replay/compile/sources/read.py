"""Reads a source into conversations."""

from collections.abc import Iterator

from replay.compile.conversation import Conversation, Progress, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.traces import read_trace


def read_source(traffic: Traffic, tally: Tally, progress: Progress) -> Iterator[Conversation]:
    return read_trace(traffic, tally, progress)
