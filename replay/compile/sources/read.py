"""Reads a source into conversations: recognises each file's format, and accounts for every row."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from replay.compile.conversation import Conversation, OnStep, Skip, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.files import AS_TEXT, Table, tables
from replay.compile.sources.formats import ALIASES, FORMATS, GENERIC, TEXT, Binding, Format, plain, unit_in
from replay.compile.sources.row import Reading, Row
from replay.compile.sources.traces import is_trace, read_trace
from replay.compile.sources.values import BadRow, Broken, column, label, shown, time_ns
from replay.errors import InputError, setting

_LOOK_AHEAD = 20  # rows in which a format may show itself
_BAD_ROWS_SHOWN = 3


def read_source(traffic: Traffic, tally: Tally, progress: OnStep) -> Iterator[Conversation]:
    if is_trace(traffic):
        yield from read_trace(traffic, tally, progress)
        return
    formats = _candidates(traffic)

    def is_header(names: list[str], maybe_prose: bool) -> bool:
        bindings = ((each, each.bind(names, traffic.columns)) for each in formats)
        return any(each.needs <= bound.keys() and len(bound) > maybe_prose for each, bound in bindings)

    reading = Reading(traffic, tally)
    seen: set[str | None] = set()
    for rows in tables(traffic, is_header, tally, progress):
        for conversation in _conversations(rows, formats, reading):
            if traffic.turns == "first" and conversation.name is not None:
                later = conversation.parent in seen
                seen.add(conversation.name)
                if later:
                    tally.skipped[f"later turns, under {setting('turns', 'first')}"] += 1
                    continue
            yield conversation
    if reading.unsent_fields:
        names = ", ".join(sorted(reading.unsent_fields)[:12])
        tally.remarks[f"Fields of messages that are not the API's are not sent: {names}."] = 1


def _candidates(traffic: Traffic) -> list[Format]:
    """The formats that the user's flags leave open."""
    formats = list(FORMATS)
    if traffic.format:
        name = plain(ALIASES.get(plain(traffic.format), traffic.format))
        if not (formats := [each for each in (*FORMATS, TEXT) if plain(each.name) == name]):
            names = ", ".join(each.name for each in (*FORMATS, TEXT))
            raise InputError(f"{setting('format', traffic.format)} is not known. Use one of {names}, trace.")
    elif "prompt" in traffic.columns or "input_tokens" in traffic.columns:
        # A named column does not make a log Azure's or BurstGPT's, whose units it would then be given.
        formats = [each for each in formats if each in GENERIC]
    roles = {role for each in formats for role in each.columns}
    if not (able := [each for each in formats if traffic.columns.keys() <= each.columns.keys()]):
        unknown = traffic.columns.keys() - roles
        problem = f"{min(unknown)} is not a role here" if unknown else "these roles do not go together"
        raise InputError(
            f"{setting('columns')}: {problem}. Text has prompt or messages, context, reply and system; a log has "
            "input_tokens, blocks and session; both have output_tokens, time, model and tag."
        )
    return able


def _conversations(rows: Table, formats: Sequence[Format], reading: Reading) -> Iterator[Conversation]:
    traffic, tally = reading.traffic, reading.tally
    found, rows = _recognise(rows, formats, traffic)
    reading.block_tokens = traffic.block_tokens or found.block_tokens

    @functools.lru_cache(256)
    def bind(keys: tuple[str, ...]) -> tuple[Binding, str | None]:
        binding = found.bind(keys, traffic.columns)
        if missing := found.needs - binding.keys():
            raise BadRow(f"has no {' or '.join(sorted(missing))}, unlike other {found.name} rows")
        stated = unit_in(binding["time"][-1]) if "time" in binding else None
        unit = traffic.time_unit or stated or (None if "time" in traffic.columns else found.time_unit)
        tally.remarks[_how_it_is_read(found, binding, unit, reading.block_tokens)] = 1
        used = {key for key, *_ in binding.values()}
        if found in GENERIC and (unused := [key for key in keys if key and key not in used]):
            tally.remarks[
                f"Columns that are not used: {', '.join(map(shown, unused[:12]))}. See {setting('columns')}."
            ] = 1
        if "time" not in binding and "time" not in traffic.columns and "timestamp" in map(plain, keys):
            tally.remarks[f"Its timestamps are not used as arrivals; {column('time', 'timestamp')} would do so."] = 1
        return binding, unit

    timed = False
    for number, value in rows.numbered:
        try:
            record = _record(value)
            binding, unit = bind(tuple(record))
            row = _by_role(record, binding)
            conversation = found.read(row, reading)
            if timed := timed or "time" in row:
                conversation.time_ns = time_ns(row.get("time"), unit, traffic.date_order)
            for turn in conversation.turns:
                turn.model, turn.tag = label(row.get("model")), label(row.get("tag"))
        except Skip as skip:
            tally.skip(skip)
        except BadRow as fault:
            _bad_row(f"{rows.place} {number} {fault}", isinstance(fault, Broken), reading)
        except InputError as error:
            raise InputError(f"{rows.place} {number} {error.message}") from None
        else:
            yield conversation


def _how_it_is_read(found: Format, binding: Binding, unit: str | None, block_tokens: int | None) -> str:
    """Says each guess that would spoil the trace if it were wrong."""
    if found is TEXT:
        return "Read as text, one prompt a line."
    guessed = ["time", *(("prompt", "reply", "input_tokens", "output_tokens") if found in GENERIC else ())]
    facts = [f"{role} from {'.'.join(binding[role])!r}" for role in guessed if role in binding]
    facts += [f"time in {unit}"] if unit and "time" in binding else []
    facts += [f"blocks of {block_tokens} tokens"] if block_tokens and "blocks" in binding else []
    return f"Read as {found.name}{': ' * bool(facts)}{', '.join(facts)}."


def _bad_row(problem: str, fatal: bool, reading: Reading) -> None:
    if fatal:
        raise InputError(f"{problem}. Mend the file; the rows after this one cannot be found.")
    if not reading.traffic.skip_bad_rows:
        raise InputError(f"{problem}. Mend it, or pass {setting('skip_bad_rows', True)}.")
    reading.tally.skipped["bad rows"] += 1
    if reading.tally.skipped["bad rows"] <= _BAD_ROWS_SHOWN:
        reading.tally.remarks[f"Skipped: {problem}.".replace("{}", "{ }")] = 1


def _record(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | list):
        return {"prompt" if isinstance(value, str) else "messages": value}
    raise BadRow(f"is {shown(value)}, not an object")


def _by_role(record: dict[str, Any], binding: Binding) -> Row:
    row = {}
    for role, (key, *inner) in binding.items():
        value = record[key]
        for name in inner:
            value = value.get(name) if isinstance(value, dict) else None
        row[role] = value
    return row


def _recognise(rows: Table, formats: Sequence[Format], traffic: Traffic) -> tuple[Format, Table]:
    """The format of a file, and all its rows."""
    top = list(itertools.islice(rows.numbered, _LOOK_AHEAD))
    numbered = itertools.chain(top, rows.numbered)
    records = [_record(value) for _, value in top if isinstance(value, dict | list)]
    if not records:  # lines of text, or nothing but bad rows to report
        return TEXT, rows._replace(numbered=numbered)
    file = rows.place.rpartition(",")[0]
    named = {role for role, name in traffic.columns.items() if name}
    for each in formats:
        bound = [_by_role(record, each.bind(record, traffic.columns)) for record in records]
        told = bool(traffic.format) or each.needs <= named
        if any(each.needs | named <= row.keys() and (told or each.fits(row)) for row in bound):
            return each, rows._replace(numbered=numbered)
    lists = [value for value in records[0].values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(top) == len(lists) == 1 and not rows.place.endswith("item"):  # rows wrapped as in {"data": [...]}
        return _recognise(Table(f"{file}, item", enumerate(lists[0], 1)), formats, traffic)
    columns = ", ".join(shown(key) for key in itertools.islice(records[0], 20))
    for role in sorted(named):
        if all(role not in each.bind(records[0], traffic.columns) for each in formats):
            raise InputError(f"{file} has no column {traffic.columns[role]!r} for the role {role}. It has {columns}.")
    raise InputError(
        f"{file} is not in {f'the format {traffic.format}' if traffic.format else 'a known format'}: its columns are "
        f"{columns}. Name them: {column('prompt')} for text, or {column('time')} {column('input_tokens')} "
        f"{column('output_tokens')} for a log. For one prompt a line, pass {AS_TEXT}."
    )
