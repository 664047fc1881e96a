"""Tells a file's format from its first rows, or says why it is in none that we read."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from replay.compile.recipe import Traffic
from replay.compile.sources.advice import Refusal
from replay.compile.sources.datasets import (
    ALIASES,
    FORMATS,
    GENERIC,
    SHARED_BY_ITEMS,
    TEXT,
    Format,
    MessageRows,
    as_record,
    by_role,
    likely_columns,
    unfolded,
)
from replay.compile.sources.dialects import is_lone_message
from replay.compile.sources.files import AS_TEXT, Hints, SourceTable
from replay.compile.sources.logs import LOGS, LogReader
from replay.compile.sources.values import SourceRecord, plain, shown
from replay.errors import InputError, setting

StreamFormat = type[LogReader] | MessageRows  # a format whose rows mean something only together
STREAMS: Sequence[StreamFormat] = (*LOGS, MessageRows())  # tried before those of datasets
_LOOK_AHEAD = 20  # rows in which a format may show itself
_OF_PLAIN_ROWS = {"prompt", "messages", "input_tokens", "time"}
_LOG_LOOK_AHEAD = 200  # a log may open with much bookkeeping


def _has_branches(record: SourceRecord) -> bool:
    turns = record["turns"] if isinstance(record.get("turns"), list) else []
    return any(isinstance(turn, dict) and turn.keys() & {"forks", "spawns", "messages"} for turn in turns)


def _is_of_a_tree(record: SourceRecord) -> bool:
    has_relatives = bool(record.keys() & {"parent_id", "parent_message_id", "replies", "children"})
    return "message_tree_id" in record or (has_relatives and is_lone_message(record))


# Formats that we know and do not read. Some would pass for one that we do.
_UNREAD: dict[str, Callable[[SourceRecord], bool]] = {
    "an HTTP archive (HAR)": lambda record: isinstance(record.get("log"), dict) and "entries" in record["log"],
    "an ATIF trajectory": lambda record: str(record.get("schema_version")).startswith("ATIF"),
    "a trie workload": lambda record: record.keys() >= {"input_prompt_length", "tool_call_output_length"},
    "one of AIPerf's graph files": _has_branches,
    "a tree of messages, as OpenAssistant's are": _is_of_a_tree,
}


@dataclass(frozen=True)
class Candidates:
    """The formats that the user's flags leave open."""

    traffic: Traffic
    streams: Sequence[StreamFormat]
    formats: Sequence[Format]

    @classmethod
    def left_by(cls, traffic: Traffic) -> Self:
        streams, formats = list(STREAMS), list(FORMATS)
        if traffic.format:
            name = plain(ALIASES.get(plain(traffic.format), traffic.format))
            streams = [each for each in STREAMS if plain(each.name) == name]
            formats = [each for each in (*FORMATS, TEXT) if plain(each.name) == name]
            if not (streams or formats):
                names = ", ".join(
                    dict.fromkeys([each.name for each in (*FORMATS, TEXT)] + [each.name for each in STREAMS])
                )
                raise InputError(f"{setting('format', traffic.format)} is not known. Use one of {names}, trace.")
        elif "prompt" in traffic.columns or "input_tokens" in traffic.columns:
            # A named column does not make a log Azure's or BurstGPT's, whose units it would then be given.
            formats = list(GENERIC)
        if not traffic.columns:
            return cls(traffic, streams, formats)
        able = [each for each in formats if traffic.columns.keys() <= each.columns.keys()]
        if not able:
            unknown = traffic.columns.keys() - {role for each in formats for role in each.columns}
            problem = f"{min(unknown)} is not a role here" if unknown else "these roles do not go together"
            raise InputError(
                f"{setting('columns')}: {problem}. Text has prompt (with passage, context, choices) or messages, and "
                "reply, system, images and extra; a log has input_tokens and blocks; both have output_tokens, time, "
                "session, delay, model and tag."
            )
        return cls(traffic, streams, able)

    @property
    def hints(self) -> Hints:
        return Hints(self._is_header, is_lone_message)

    def _is_header(self, names: list[str], maybe_prose: bool) -> bool:
        bindings = ((each, each.bind(names, self.traffic.columns)) for each in self.formats)
        fewest = 2 if maybe_prose else 1  # a line of prose may be one known name by chance
        is_of_rows = any(each.needs <= bound.keys() and len(bound) >= fewest for each, bound in bindings)
        return is_of_rows or any(each.recognises(dict.fromkeys(names, "")) for each in self.streams)

    def recognise(self, table: SourceTable, strictly: bool = False) -> tuple[Format | StreamFormat, SourceTable]:
        """The format of a file, and all its rows. `strictly` does not take a stream format on the user's word."""
        top: list[tuple[str, Any]] = []
        for size in (_LOOK_AHEAD, _LOG_LOOK_AHEAD):
            top += itertools.islice(table.rows, size - len(top))
            if stream := self._stream([value for _, value in top if isinstance(value, dict)], table.name):
                break
        table = table._replace(rows=itertools.chain(top, table.rows))
        if stream or (self.streams and not self.formats and not strictly):
            return stream or self.streams[0], table
        values = itertools.islice(unfolded(top, self.traffic), _LOOK_AHEAD)
        records = [as_record(value) for _, value in values if isinstance(value, dict | list)]
        if not records:  # lines of text, or nothing but bad rows to report
            return TEXT, table
        if found := self._format(records):
            return found, table._replace(rows=unfolded(table.rows, self.traffic))
        lists = [each for each in records[0].values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(top) == len(lists) == 1 and not table.unwrapped:  # rows wrapped as in {"data": [...]}
            shared = {key: value for key, value in records[0].items() if key in SHARED_BY_ITEMS}
            merged = (shared | item if isinstance(item, dict) else item for item in lists[0])
            items = ((f"{table.name}, item {number}", item) for number, item in enumerate(merged, 1))
            return self.recognise(table._replace(rows=items, unwrapped=True), strictly)
        raise self._unknown(table, records)

    def _stream(self, records: list[SourceRecord], file: str) -> StreamFormat | None:
        if not (self.traffic.format or any(self.traffic.columns.values())):
            for name, shows in _UNREAD.items():
                if any(map(shows, records)):
                    raise InputError(f"{file} is {name}, which we do not read. Export it as chats or as a log.")
        found = next((each for each in self.streams if any(map(each.recognises, records))), None)
        if not (found and self.traffic.columns):
            return found
        # Naming the prompt or the time asks for plain rows. A lesser role must not lose a log its conversations.
        if not (self.traffic.columns.keys() & _OF_PLAIN_ROWS or found.name in (each.name for each in FORMATS)):
            raise InputError(f"{file} is read as {found.name}, whose columns are fixed. Remove {setting('columns')}.")
        return None

    def _format(self, records: list[SourceRecord]) -> Format | None:
        named = {role for role, name in self.traffic.columns.items() if name}
        for each in self.formats:
            rows = [by_role(record, each.bind(record, self.traffic.columns)) for record in records]
            told = bool(self.traffic.format or (each.needs and each.needs <= named))
            if any(each.needs | named <= row.keys() and (told or each.fits(row)) for row in rows):
                return each
        return None

    def _unknown(self, table: SourceTable, records: list[SourceRecord]) -> InputError:
        file, is_json = table.name, ".json" in table.name
        columns, named = ", ".join(shown(key) for key in itertools.islice(records[0], 20)), self.traffic.columns
        for role, name in sorted(named.items()):
            if name and all(role not in each.bind(records[0], named) for each in self.formats):
                return InputError(f"{file} has no column {name!r} for the role {role}. It has {columns}.")
        known = f"the format {self.traffic.format}" if self.traffic.format else "a known format"
        problem = f"{file} is not in {known}: its columns are {columns}"
        return Refusal(problem, *likely_columns(records), *([] if is_json else [AS_TEXT]))
