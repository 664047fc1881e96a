"""Chats with a row for each message, as MLPerf's agentic benchmark has them."""

from collections import defaultdict
from collections.abc import Iterator

from replay.compile.conversation import Conversation, Part
from replay.compile.sources.chats import REQUEST_FIELDS, exchanges, request_fields, with_system_prompt
from replay.compile.sources.guesses import shaping_role, snake
from replay.compile.sources.messages import CONVERSATION_IDS, INSTRUCTING, is_message, read_messages
from replay.compile.sources.reading import File, Reading, Record, Row, StreamFormat
from replay.compile.sources.values import as_json, count, is_blank, label, nested, pause_ns


def _is_message_row(record: Record) -> bool:
    """A user's rows alone may be a list of prompts."""
    record = {snake(key): value for key, value in record.items()}
    is_header = {"role", "content"} <= record.keys() and not record["role"] and record.keys() & set(CONVERSATION_IDS)
    is_reply = is_message(record) and str(record.get("role")).lower() not in ("user", "human", "none", *INSTRUCTING)
    is_mlperf = record.keys() >= {"conversation_id", "turn", "role"}
    return bool(is_header or is_reply or is_mlperf) and "prompt" not in record


def _read_message_rows(files: Iterator[File], reading: Reading) -> Iterator[Conversation]:
    for file in files:
        reading.folder = file.path and file.path.parent
        conversations: defaultdict[str | None, list[tuple[int, str, Record]]] = defaultdict(list)
        for place, record in file.records:
            with reading.at(place):
                record = {snake(key): value for key, value in record.items() if not is_blank(value)}
                name = label(next((record[key] for key in CONVERSATION_IDS if key in record), None))
                conversations[name].append((count(record.get("turn", 0), "turn"), place, record))
        for rows in conversations.values():
            rows.sort(key=lambda row: row[0])
            parts: list[Part] = []
            pauses_ns: dict[int, int] = {}
            settings: Row = {}
            for _, place, record in rows:
                with reading.at(place):
                    settings = {
                        key: record.pop(key) for key in ("system", *REQUEST_FIELDS[:3]) if key in record
                    } | settings
                    if pause := next((key for key in record if shaping_role(key) == "delay"), None):
                        pauses_ns[len(parts)] = pause_ns(record.pop(pause), pause, reading.traffic.time_unit)
                    message = {key: value for key, value in record.items() if key not in ("turn", *CONVERSATION_IDS)}
                    if "tool_calls" in message:
                        message["tool_calls"] = nested(message["tool_calls"], "tool calls")
                    parts += read_messages([message], reading)
            with reading.at(rows[0][1]):
                whole = with_system_prompt(parts, settings, reading)
                pauses_ns = {index + len(whole) - len(parts): pause for index, pause in pauses_ns.items()}
                extra = as_json(request_fields(settings, reading))
                conversation = exchanges(whole, extra, reading, reading.traffic.turns or "calls", pauses_ns)
                conversation.compact = True
                yield conversation


MESSAGE_ROWS = StreamFormat("mlperf", _is_message_row, _read_message_rows)
