"""Reads a source into conversations: recognises each file's format, runs its reader, and links the calls."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, OnStep, Tally
from replay.compile.media import batched
from replay.compile.recipe import Traffic
from replay.compile.sources.advice import SKIP_BAD_ROWS, SUPPLY_LENGTHS, Cure, Refusal, merged
from replay.compile.sources.datasets import Format, MessageRows, read_rows
from replay.compile.sources.files import SourceTable, listed, source_files, tables
from replay.compile.sources.link import Linker
from replay.compile.sources.logs import read_log
from replay.compile.sources.reading import Reading
from replay.compile.sources.recognise import Candidates
from replay.compile.sources.traces import is_trace, read_trace
from replay.compile.text.tokenizer import WORDS, Tokenizer
from replay.errors import InputError, setting

_TRIED_ROWS = 1000  # as many as `balance` weighs before its first verdict
_MOST_STEPS = 3  # of cures that each uncover the need for another
_LATER_CALLS = f"Later turns that {setting('turns', 'first')} left out: {{}}."


def read_source(traffic: Traffic, tokenizer: Tokenizer, tally: Tally, on_step: OnStep) -> Iterator[Conversation]:
    """A refusal advises only settings that have been tried on the source's first rows."""
    try:
        yield from _conversations(traffic, tokenizer, tally, on_step)
    except Refusal as refusal:
        if not (os.path.isfile(traffic.source or "") or os.path.isdir(traffic.source or "")):
            raise  # a pipe cannot be read again, and the hub is slow
        working = (_completed(cure, traffic, _MOST_STEPS) if cure.changes else cure for cure in refusal.cures)
        raise Refusal(refusal.problem, *filter(None, working)) from None


def finished(conversation: Conversation) -> Conversation:
    """Less the messages after its last prompt."""
    del conversation.parts[max([turn.stop for turn in conversation.turns]) :]
    return conversation


def _conversations(
    traffic: Traffic, tokenizer: Tokenizer, tally: Tally, on_step: OnStep, most_rows: int | None = None
) -> Iterator[Conversation]:
    if is_trace(traffic):
        conversations = read_trace(traffic, tally, on_step)
    else:
        conversations = _read_files(Reading(traffic, tally), tokenizer, on_step, most_rows)
    if traffic.turns == "first":
        conversations = _first_turns(conversations, tally)
    return map(finished, batched(conversations, traffic, tally))


def _read_files(
    reading: Reading, tokenizer: Tokenizer, on_step: OnStep, most_rows: int | None
) -> Iterator[Conversation]:
    traffic, tally = reading.traffic, reading.tally
    candidates, paths = Candidates.left_by(traffic), source_files(traffic, tally)
    if len(paths) > 1:
        paths = _logs_among(paths, candidates, reading) or paths
    opened = tables(paths, traffic, candidates.hints, tally, on_step)
    if most_rows:
        opened = _first_rows(opened, most_rows)
    linker = Linker(tokenizer, tally, not (traffic.supplies_lengths or traffic.endpoint in WITHOUT_OUTPUT))
    for found, group in itertools.groupby(map(candidates.recognise, opened), key=lambda pair: pair[0]):
        alike = (table for _, table in group)
        reading.translation.is_log, reading.translation.folder = False, None
        if isinstance(found, Format):
            yield from linker.conversations(read_rows(alike, found, candidates.formats, reading), compact=False)
        elif isinstance(found, MessageRows):
            tally.say(f"Read as {found.name}.")
            yield from found.conversations(alike, reading)
        else:
            tally.say(f"Read as {found.name}.")
            yield from linker.conversations(read_log(alike, found, reading), compact=True, timed=found.has_clock)
    reading.tell_what_is_unsent()


def _logs_among(paths: list[Path], candidates: Candidates, reading: Reading) -> list[Path]:
    """The files of a folder that are logs, by format. Programs keep other files beside their logs."""
    logs: dict[str, list[Path]] = {}
    for path in paths:
        with contextlib.suppress(InputError):  # if the folder is no log, reading the file will say the same
            for table in tables([path], reading.traffic, candidates.hints, Tally(), _no_progress):
                found, _ = candidates.recognise(table, strictly=True)
                if not isinstance(found, Format):
                    logs.setdefault(found.name, []).append(path)
    chosen = [path for alike in logs.values() for path in alike]
    others = sorted(set(paths) - set(chosen))
    if chosen and others:
        reading.tally.say(f"Of these, {len(others):,} are not {' or '.join(logs)} and were left out: {listed(others)}.")
    return chosen


def _first_turns(conversations: Iterator[Conversation], tally: Tally) -> Iterator[Conversation]:
    for conversation in conversations:
        if conversation.is_branch:  # even its first turn is a later one
            tally.remarks[_LATER_CALLS] += len(conversation.turns)
        else:
            tally.remarks[_LATER_CALLS] += len(conversation.turns) - 1
            del conversation.turns[1:]
            yield conversation


def _completed(cure: Cure, traffic: Traffic, steps: int) -> Cure | None:
    """The cure, with any further settings that it needs to give a request; None if it gives none."""
    changed = Traffic(**merged(asdict(traffic), cure.changes))
    try:
        if sum(1 for _ in _conversations(changed, WORDS, Tally(), _no_progress, _TRIED_ROWS)):
            return cure
        further = [] if changed.supplies_lengths else [SUPPLY_LENGTHS]
    except Refusal as refusal:
        further = [each for each in refusal.cures if each.changes]
        further.sort(key=lambda each: each is SKIP_BAD_ROWS)
    except InputError:
        return None
    longer = (_completed(cure.followed_by(each), traffic, steps - 1) for each in further if steps)
    return next(filter(None, longer), None)


def _first_rows(opened: Iterator[SourceTable], most: int) -> Iterator[SourceTable]:
    """Of all the files together."""
    places_left = iter(range(most))
    for table in opened:
        yield table._replace(rows=(row for _, row in zip(places_left, table.rows, strict=False)))


def _no_progress(step: str, done: int, total: int | None) -> None:
    pass
