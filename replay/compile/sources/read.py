"""Reads a source into conversations: recognises each file's format, and hands the file to that format's reader."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replay.compile.conversation import Conversation, OnStep, Tally
from replay.compile.media import batched
from replay.compile.recipe import Traffic
from replay.compile.sources.files import Table, listed, source_files, tables
from replay.compile.sources.reading import LATER_CALLS, File, Reading, Record, StreamFormat
from replay.compile.sources.recognise import Candidates
from replay.compile.sources.rows import read_rows
from replay.compile.sources.traces import is_trace, read_trace
from replay.compile.sources.values import BadRow, CutShort, shown
from replay.errors import InputError


def read_source(traffic: Traffic, tally: Tally, on_step: OnStep) -> Iterator[Conversation]:
    conversations = (read_trace if is_trace(traffic) else _read_files)(traffic, tally, on_step)
    if traffic.turns == "first":
        conversations = _first_turns(conversations, tally)
    for conversation in batched(conversations, traffic, tally):
        del conversation.parts[max(turn.stop for turn in conversation.turns) :]  # which no prompt holds
        yield conversation


def _read_files(traffic: Traffic, tally: Tally, on_step: OnStep) -> Iterator[Conversation]:
    reading, candidates = Reading(traffic, tally), Candidates.left_by(traffic)
    paths = source_files(traffic, tally)
    if len(paths) > 1:
        paths = _logs_among(paths, candidates, reading) or paths
    recognised = map(candidates.recognise, tables(paths, traffic, candidates.is_header, tally, on_step))
    for found, group in itertools.groupby(recognised, key=lambda pair: pair[0]):
        alike = (table for _, table in group)
        if isinstance(found, StreamFormat):
            reading.tally.say(f"Read as {found.name}.")
            yield from found.read((File(table.path, _records(table, reading)) for table in alike), reading)
        else:
            yield from read_rows(alike, found, candidates.formats, reading)
    fields, parts = (", ".join(sorted(names)[:12]) for names in (reading.unsent_fields, reading.unsent_parts))
    if fields:
        reading.tally.say(f"Fields that the chat API does not have are not sent: {fields}.")
    tally.warnings[f"Kinds of content or tool that a chat cannot hold are not sent: {parts}."] = bool(parts)


def _logs_among(paths: list[Path], candidates: Candidates, reading: Reading) -> list[Path]:
    """The files of a folder that are in a stream format, by format. Programs keep other files beside their logs."""
    logs: dict[str, list[Path]] = {}
    for path in paths:
        with contextlib.suppress(InputError):  # if the folder is no log, reading the file will say the same
            for table in tables([path], reading.traffic, candidates.is_header, Tally(), lambda *_: None):
                if isinstance(found := candidates.recognise(table, strictly=True)[0], StreamFormat):
                    logs.setdefault(found.name, []).append(path)
    chosen = [path for alike in logs.values() for path in alike]
    if chosen and (others := sorted(set(paths) - set(chosen))):
        reading.tally.say(f"Of these, {len(others):,} are not {' or '.join(logs)} and were left out: {listed(others)}.")
    return chosen


def _records(table: Table, reading: Reading) -> Iterator[tuple[str, Record]]:
    value: Any
    for place, value in table.rows:
        if isinstance(value, dict):
            yield place, value
        elif isinstance(value, CutShort):  # its writer is still at work, or was killed
            reading.tally.remarks[f"Lines of {table.name} that are cut short, and were left out: {{}}."] += 1
        else:
            with reading.at(place):
                raise value if isinstance(value, BadRow) else BadRow(f"is {shown(value)}, not an object")


def _first_turns(conversations: Iterator[Conversation], tally: Tally) -> Iterator[Conversation]:
    seen: set[str] = set()
    for conversation in conversations:
        is_later = conversation.parent in seen
        if conversation.name is not None:
            seen.add(conversation.name)
        tally.remarks[LATER_CALLS] += len(conversation.turns) - (not is_later)
        if not is_later:
            del conversation.turns[1:]
            yield conversation
