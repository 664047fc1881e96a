"""Reads files in which each row stands for itself, by the roles that its columns play."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from replay.compile.conversation import Conversation
from replay.compile.recipe import Traffic
from replay.compile.sources.balance import Balance
from replay.compile.sources.files import Table
from replay.compile.sources.formats import GENERIC, TEXT, Binding, Format, as_record, by_role
from replay.compile.sources.reading import Reading, Record, Row
from replay.compile.sources.sessions import Sessions
from replay.compile.sources.values import (
    BadRow,
    column,
    is_blank,
    label,
    name_in,
    pause_ns,
    pause_unit,
    plain,
    time_ns,
    unit_in,
)


class _Layout(NamedTuple):
    """How rows with a given set of columns are read."""

    format: Format
    binding: Binding
    time_unit: str | None


def read_rows(
    tables: Iterable[Table], found: Format, formats: Sequence[Format], reading: Reading
) -> Iterator[Conversation]:
    """`found` is what the files were recognised as. A row of text may be in another of `formats`."""
    reading.block_tokens = reading.traffic.block_tokens or found.block_tokens
    others = [each for each in formats if each.has_text and found.has_text and each is not found]
    layout_of = functools.lru_cache(256)(functools.partial(_layout, traffic=reading.traffic))
    said: set[tuple[Format, tuple[str, ...]]] = set()

    def lay_out(record: Record) -> tuple[_Layout, Row]:
        keys = tuple(record)
        layout = layout_of(found, keys)
        row = by_role(record, layout.binding)
        if others and any(row.get(role) is None for role in found.needs):
            tried = ((other, by_role(record, other.binding)) for other in (layout_of(each, keys) for each in others))
            layout, row = next((pair for pair in tried if pair[0].format.fits(pair[1])), (layout, row))
        if missing := layout.format.needs.difference(row):
            raise BadRow(f"has no {' or '.join(sorted(missing))}, unlike other {found.name} rows")
        if len(said) < 256 and (layout.format, keys) not in said:
            said.add((layout.format, keys))
            _say_how(layout, keys, reading)
        return layout, row

    with contextlib.closing(Sessions(reading)) as sessions:
        for table in tables:
            reading.folder = table.path and table.path.parent
            balance, timed = Balance(table.name, reading), False
            for place, value in table.rows:
                conversation = None
                with reading.at(place):
                    layout, row = lay_out(record := as_record(value))
                    balance.weigh(place, record, row, layout.binding)
                    timed = timed or "time" in row
                    conversation = _read(row, layout, timed, reading)
                balance.check_in_time()
                if conversation and layout.format.has_text and sessions.holds(conversation, row):
                    continue
                if conversation:
                    yield conversation
            balance.check()
        yield from sessions.joined()


def _layout(found: Format, keys: tuple[str, ...], traffic: Traffic) -> _Layout:
    binding = found.bind(keys, traffic.columns)
    usual = None if "time" in traffic.columns else found.time_unit
    if found.has_text and "timestamp" in keys and "output_length" in keys:  # Mooncake's keys, with text
        usual = usual or "ms"
    time_unit = traffic.time_unit or unit_in(binding.get("time", ("",))[-1]) or usual
    return _Layout(found, binding, time_unit)


def _read(row: Row, layout: _Layout, timed: bool, reading: Reading) -> Conversation:
    conversation = layout.format.read(row, reading)
    may_follow = layout.format.has_text and label(row.get("session")) is not None
    if timed and not (may_follow and is_blank(row.get("time"))):
        conversation.time_ns = time_ns(row.get("time"), layout.time_unit, reading.traffic.date_order)
    if not is_blank(row.get("delay")):
        conversation.turns[0].think_ns = pause_ns(row["delay"], layout.binding["delay"][-1], reading.traffic.time_unit)
    for turn in conversation.turns if "model" in row or "tag" in row else ():
        turn.model, turn.tag = name_in(row.get("model")), name_in(row.get("tag"))
    return conversation


def _say_how(layout: _Layout, keys: tuple[str, ...], reading: Reading) -> None:
    """Says each guess that would spoil the trace if it were wrong."""
    found, binding = layout.format, layout.binding
    guessed = ["time", "passage", "choices", "delay"]
    guessed += ("prompt", "reply", "reference", "input_tokens", "output_tokens") if found in GENERIC else ()
    facts = [f"{role} from {'.'.join(binding[role])!r}" for role in guessed if role in binding]
    facts += [f"time in {layout.time_unit}"] if layout.time_unit and "time" in binding else []
    if "delay" in binding and (unit := pause_unit(binding["delay"][-1], reading.traffic.time_unit)):
        facts.append(f"delays in {unit}")
    facts += [f"blocks of {reading.block_tokens} tokens"] if reading.block_tokens and "blocks" in binding else []
    facts = ["one prompt a line"] if found is TEXT else facts
    reading.tally.say(f"Read as {found.name}{(', ' if found is TEXT else ': ') * bool(facts)}{', '.join(facts)}.")
    if "time" not in binding and "time" not in reading.traffic.columns and "timestamp" in map(plain, keys):
        reading.tally.say(f"Its timestamps are not used as arrivals; {column('time', 'timestamp')} would do so.")
