"""Reads files in which each row stands for itself, by the roles that its columns play."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation
from replay.compile.recipe import Traffic
from replay.compile.sources.advice import column
from replay.compile.sources.call import Call, Found, Wait
from replay.compile.sources.datasets.balance import Balance
from replay.compile.sources.datasets.formats import GENERIC, TEXT, Format, as_record, by_role
from replay.compile.sources.datasets.sessions import HeldRows
from replay.compile.sources.files import SourceTable
from replay.compile.sources.reading import ROW_ERRORS, Binding, Reading
from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    SourceRow,
    is_blank,
    label,
    name_in,
    pause_ns,
    pause_unit,
    plain,
    time_ns,
    unit_in,
)

_MOST_LAYOUTS = 256  # that are remembered and told of; a file whose every row has other columns has no more


class _Layout(NamedTuple):
    """How rows with a given set of columns are read."""

    format: Format
    binding: Binding
    time_unit: str | None


def read_rows(
    tables: Iterable[SourceTable], found: Format, formats: Sequence[Format], reading: Reading
) -> Iterator[Found]:
    """`found` is what the files were recognised as. A row of text may be in another of `formats`."""
    with contextlib.closing(HeldRows(reading)) as held:
        for table in tables:
            reader = RowReader(table, found, formats, reading)
            for place, value in table.rows:
                read, row = reader.read(place, value)
                if isinstance(read, Call) or (read and not held.holds(read, row)):
                    yield read
            reader.balance.check()
        yield from held.released()


class RowReader:
    """For the rows of one file."""

    def __init__(self, table: SourceTable, found: Format, formats: Sequence[Format], reading: Reading) -> None:
        reading.block_tokens = reading.traffic.block_tokens or found.block_tokens
        reading.translation.folder = table.path and table.path.parent
        self.balance = Balance(table.name, reading)
        self._found, self._reading = found, reading
        self._others = [each for each in formats if each.has_text and found.has_text and each is not found]
        self._layout_of = functools.lru_cache(_MOST_LAYOUTS)(functools.partial(_layout, traffic=reading.traffic))
        self._told: set[tuple[Format, tuple[str, ...]]] = set()
        self._is_timed = False

    def read(self, place: str, value: Any) -> tuple[Conversation | Call | None, SourceRow]:
        """None for a row that is skipped."""
        read = None
        row: SourceRow = {}
        try:
            record = as_record(value)
            layout, row = self._laid_out(record)
            self.balance.weigh(place, record, row, layout.binding)
            self._reading.binding = layout.binding
            read = self._placed(layout.format.read(row, self._reading), row, layout)
        except ROW_ERRORS as error:
            self._reading.account_for(place, error)
        self.balance.check_in_time()
        return read, row

    def read_again(self, value: Any) -> Conversation | Call:
        """A row that `read` has made something of."""
        layout, row = self._laid_out(as_record(value))
        return self._placed(layout.format.read(row, self._reading), row, layout)

    def _laid_out(self, record: SourceRecord) -> tuple[_Layout, SourceRow]:
        keys, found = tuple(record), self._found
        layout = self._layout_of(found, keys)
        row = by_role(record, layout.binding)
        if None in map(row.get, found.needs):
            for other in (self._layout_of(each, keys) for each in self._others):
                other_row = by_role(record, other.binding)
                if other.format.fits(other_row):
                    layout, row = other, other_row
                    break
            if missing := layout.format.needs.difference(row):
                raise BadRow(f"has no {' or '.join(sorted(missing))}, unlike other {found.name} rows")
        if (layout.format, keys) not in self._told and len(self._told) < _MOST_LAYOUTS:
            self._told.add((layout.format, keys))
            _say_how(layout, keys, self._reading)
        return layout, row

    def _placed(self, read: Conversation | Call, row: SourceRow, layout: _Layout) -> Conversation | Call:
        """With what any row may have: a time, a session, a delay, a model and a tag."""
        traffic = self._reading.traffic
        session = label(row["session"]) if "session" in row else None
        self._is_timed = self._is_timed or "time" in row
        start_ns, think_ns = None, 0
        if self._is_timed and not (session and layout.format.has_text and is_blank(row.get("time"))):
            start_ns = time_ns(row.get("time"), layout.time_unit, traffic.date_order)
        if "delay" in row and not is_blank(row["delay"]):
            think_ns = pause_ns(row["delay"], layout.binding["delay"][-1], traffic.time_unit)
        if isinstance(read, Call):
            read.start_ns, read.is_timed = start_ns or 0, start_ns is not None
            read.session = None if "chat" in row or traffic.endpoint in WITHOUT_OUTPUT else session
            if think_ns:
                read.wait = Wait(think_ns=think_ns)
        else:
            read.time_ns, read.turns[0].think_ns = start_ns, think_ns
        if "model" in row or "tag" in row:
            for request in [read] if isinstance(read, Call) else read.turns:
                request.model, request.tag = name_in(row.get("model")), name_in(row.get("tag"))
        return read


def _layout(found: Format, keys: tuple[str, ...], traffic: Traffic) -> _Layout:
    binding = found.bind(keys, traffic.columns)
    usual = None if "time" in traffic.columns else found.time_unit
    if found.has_text and "timestamp" in keys and "output_length" in keys:  # Mooncake's keys, with text
        usual = usual or "ms"
    time_unit = traffic.time_unit or unit_in(binding.get("time", ("",))[-1]) or usual
    return _Layout(found, binding, time_unit)


def _say_how(layout: _Layout, keys: tuple[str, ...], reading: Reading) -> None:
    """Says each guess that would spoil the trace if it were wrong."""
    found, binding = layout.format, layout.binding
    guessed = ["time", "passage", "choices", "delay"]
    if found in GENERIC:
        guessed += ["prompt", "reply", "reference", "input_tokens", "output_tokens"]
    facts = [f"{role} from {'.'.join(binding[role])!r}" for role in guessed if role in binding]
    if layout.time_unit and "time" in binding:
        facts.append(f"time in {layout.time_unit}")
    if "delay" in binding and (unit := pause_unit(binding["delay"][-1], reading.traffic.time_unit)):
        facts.append(f"delays in {unit}")
    if reading.block_tokens and "blocks" in binding:
        facts.append(f"blocks of {reading.block_tokens} tokens")
    how = f": {', '.join(facts)}" if facts else ""
    if found is TEXT:
        how = ", one prompt a line"
    reading.tally.say(f"Read as {found.name}{how}.")
    if "time" not in binding and "time" not in reading.traffic.columns and "timestamp" in map(plain, keys):
        reading.tally.say(f"Its timestamps are not used as arrivals; {column('time', 'timestamp')} would do so.")
