"""Chats with a row for each message, as MLPerf's agentic benchmark has them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from replay.compile.conversation import Conversation, Part
from replay.compile.sources.datasets.chats import REQUEST_FIELDS, exchanges, request_fields, with_system_prompt
from replay.compile.sources.datasets.guesses import shaping_role
from replay.compile.sources.dialects import CONVERSATION_IDS, INSTRUCTING, is_message, read_messages
from replay.compile.sources.files import SourceTable
from replay.compile.sources.gathered import Gathered
from replay.compile.sources.reading import Reading
from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    SourceRow,
    as_json,
    count,
    is_blank,
    label,
    nested,
    pause_ns,
    snake,
)

_SETTINGS = ("system", *REQUEST_FIELDS[:3])  # of a whole conversation, on any of its rows


class MessageRows:
    """The one format of chats whose rows mean something only together."""

    name = "mlperf"

    def recognises(self, record: SourceRecord) -> bool:
        return _is_message_row(record)

    def conversations(self, tables: Iterable[SourceTable], reading: Reading) -> Iterator[Conversation]:
        return _read_message_rows(tables, reading)


def _is_message_row(record: SourceRecord) -> bool:
    """A user's rows alone may be a list of prompts."""
    record = {snake(key): value for key, value in record.items()}
    is_header = {"role", "content"} <= record.keys() and not record["role"] and record.keys() & set(CONVERSATION_IDS)
    is_reply = is_message(record) and str(record.get("role")).lower() not in ("user", "human", "none", *INSTRUCTING)
    is_mlperf = record.keys() >= {"conversation_id", "turn", "role"}
    return bool(is_header or is_reply or is_mlperf) and "prompt" not in record


def _read_message_rows(tables: Iterable[SourceTable], reading: Reading) -> Iterator[Conversation]:
    conversations = Gathered[tuple[str, Path | None, SourceRecord]]()
    for table in tables:
        for place, record in reading.records(table):
            with reading.at(place):
                record = {snake(key): value for key, value in record.items() if not is_blank(value)}
                ids = [key for key in CONVERSATION_IDS if key in record]
                ids += [key for key in record if shaping_role(key) == "session"]
                name = label(record[ids[0]]) if ids else None
                conversations.add(name, count(record.get("turn", 0), "turn"), (place, table.path, record))
        conversations.end_file()
    for rows in conversations:
        parts: list[Part] = []
        pauses_ns: dict[int, int] = {}
        settings: SourceRow = {}
        before = None
        for place, path, record in rows:
            with reading.at(place):
                if "turn" in record and record == before:
                    raise BadRow(f"has turn {record['turn']} of its conversation a second time")
                before, reading.translation.folder = dict(record), path and path.parent
                settings = {key: record.pop(key) for key in _SETTINGS if key in record} | settings
                if pause := next((key for key in record if shaping_role(key) == "delay"), None):
                    pauses_ns[len(parts)] = pause_ns(record.pop(pause), pause, reading.traffic.time_unit)
                message = {key: value for key, value in record.items() if key not in ("turn", *CONVERSATION_IDS)}
                if "tool_calls" in message:
                    message["tool_calls"] = nested(message["tool_calls"], "tool calls")
                parts += read_messages([message], reading.translation)
        with reading.at(rows[0][0]):
            whole = with_system_prompt(parts, settings, reading)
            pauses_ns = {index + len(whole) - len(parts): pause for index, pause in pauses_ns.items()}
            extra = as_json(request_fields(settings, reading))
            conversation = exchanges(
                whole, extra, reading, "all" if reading.traffic.turns == "all" else "calls", pauses_ns
            )
            conversation.compact = True
            yield conversation
