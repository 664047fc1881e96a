"""Our plain format of calls: JSON Lines, a call a line. docs/call.schema.json is its JSON Schema.

It is how anyone brings a log that we do not know, and how a trace goes to another tool. A trace that is written so and
read back has the same hashes. Those cover how the JSON of tools is spelled, so a spelling that is not ours is kept too.
"""

import functools
import json
from collections.abc import Iterator
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
from msgspec import Meta

from replay.compile.conversation import Part
from replay.compile.draws import MOST_TOKENS
from replay.compile.sources.blocks import block_ids
from replay.compile.sources.call import Call, Edge, Found, Wait
from replay.compile.sources.dialects import read_body, sendable
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import BadRow, SourceRecord, as_json, nested, shown, text
from replay.compile.tenants import stored_headers
from replay.errors import InputError
from replay.trace.read import TraceFile
from replay.trace.rows import Message
from replay.wire.tenants import check_headers

_VERSION_KEY, _VERSION = "replay_call", 1
_SPELLED_FIELDS, _SPELLED_TEXT = "replay_fields", "replay_text"  # of a message
_COLUMNS = ("session_id", "turn", "arrival_ns", "think_ns", "after", "agent", "input_tokens", "tool_tokens", "tag")
_COLUMNS_OF_A_USER = ("leave_tokens", "leave_ns", "tenant_headers")

Name = str | int
_Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
Nanoseconds = Annotated[int, Meta(ge=0, lt=2**62)]


class Line(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    replay_call: int
    id: Name | None = None
    session: Name | None = None
    turn: Annotated[int, Meta(ge=0)] | None = None
    agent: str | None = None
    start_ns: Nanoseconds | None = None
    end_ns: Nanoseconds | None = None
    after: list[Name] | None = None
    think_ns: Nanoseconds | None = None
    continues: Name | None = None
    input_tokens: _Count | None = None
    cached_tokens: _Count | None = None
    output_tokens: _Count | None = None
    block_ids: list[Name] | None = None
    block_tokens: _Count | None = None
    endpoint: Literal["chat", "completions", "responses", "messages", "embeddings", "rerank"] | None = None
    model: str | None = None
    tag: str | None = None
    exact: bool = False
    messages: list[dict[str, Any]] | None = None
    extra: dict[str, Any] | str | None = None
    reply: str | None = None
    leave_tokens: _Count | None = None
    leave_ns: Nanoseconds | None = None
    headers: dict[str, str] | None = None


class PlainCalls(LogReader):
    name = "calls"
    keys = " ".join(Line.__struct_fields__)

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return _VERSION_KEY in record

    @functools.cached_property
    def _ids(self) -> set[str]:
        return set()

    def read(self, record: SourceRecord) -> Iterator[Found]:
        line = _checked(record)
        call = Call(
            place=self.place,
            id=_name(line.id),
            start_ns=line.start_ns or 0,
            is_timed=line.start_ns is not None,
            end_ns=line.end_ns,
            session=_name(line.session),
            turn=line.turn or 0,
            agent=_name(line.agent),
            block_tokens=self.options.block_tokens or line.block_tokens or 0,
            input_tokens=line.input_tokens or 0,
            cached_tokens=line.cached_tokens,
            endpoint=line.endpoint,
            model=_name(line.model),
            tag=_name(line.tag),
            output_tokens=line.output_tokens,
            reply=[Part("assistant", text(line.reply, "reply"))] if line.reply else (),
            leave_tokens=line.leave_tokens,
            leave_ns=line.leave_ns,
            tenant_headers=_stored_headers(line.headers) if line.headers else None,
        )
        call.blocks = block_ids(line.block_ids, call.input_tokens, call.block_tokens, all_named=False)
        if line.exact or None in (line.start_ns, line.end_ns) or (line.after, line.think_ns) != (None, None):
            edges = None if line.after is None else [Edge(str(each)) for each in line.after]
            call.wait = Wait(edges, line.think_ns or 0)
        elif line.agent and call.session:
            call.session, call.parent = f"{call.session}/{line.agent}", call.session
        self._take_prompt(call, line)
        if call.id in self._ids:
            raise BadRow(f"has the id {shown(call.id)} a second time")
        if call.id:
            self._ids.add(call.id)
        yield call

    def _take_prompt(self, call: Call, line: Line) -> None:
        if not isinstance(fields := nested(line.extra, "extra") or {}, dict):
            raise BadRow(f"has {shown(fields)} as its extra, which is not an object")
        if line.exact and line.messages:
            kept = sendable(fields, self.translation)
            call.extra = text(line.extra, "extra") if isinstance(line.extra, str) and kept == fields else as_json(kept)
            call.messages, call.is_exact = [self.held_once(_part(each)) for each in line.messages], True
            call.session_id = line.session if isinstance(line.session, int) and 0 <= line.session < 2**63 else None
        elif line.messages or fields.get("tools"):
            self.take_body(call, read_body(fields | {"messages": line.messages or []}, self.translation))
            call.endpoint = line.endpoint
        elif line.input_tokens:
            call.extra = as_json(sendable(fields, self.translation))
        else:
            raise BadRow("has neither messages nor input_tokens")
        call.continues, call.adds = _name(line.continues), line.continues is not None


def write_calls(trace: TraceFile, file: BinaryIO) -> None:
    encode = msgspec.json.Encoder().encode
    rows = (row for batch in trace.batches([*_COLUMNS, *_COLUMNS_OF_A_USER]) for row in batch.to_pylist())
    for row, request in zip(rows, trace.requests(), strict=True):
        session, fields = row["session_id"], json.loads(request.extra) if request.extra else None
        line = Line(
            _VERSION,
            id=f"{session}/{row['turn']}",
            session=session,
            turn=row["turn"],
            agent=row["agent"],
            start_ns=row["arrival_ns"],
            after=row["after"] and [f"{session}/{turn}" for turn in row["after"]],
            think_ns=row["think_ns"] or None,
            input_tokens=(row["input_tokens"] or 0) + (row["tool_tokens"] or 0),
            output_tokens=request.output_tokens,
            endpoint=request.endpoint,  # type: ignore[arg-type]
            model=request.model,
            tag=row["tag"],
            exact=True,
            messages=[_spelled_out(each) for each in request.messages],
            extra=fields if as_json(fields or {}) == request.extra else request.extra,
            leave_tokens=row["leave_tokens"],
            leave_ns=row["leave_ns"],
            headers=json.loads(row["tenant_headers"] or "null"),
        )
        file.write(encode(line) + b"\n")


def _checked(record: SourceRecord) -> Line:
    if isinstance(version := record.get(_VERSION_KEY), int) and version > _VERSION:
        raise InputError(f"is of version {version}, and we read {_VERSION}. Upgrade replay.")
    try:
        return msgspec.convert(record, Line, strict=False)
    except msgspec.ValidationError as error:
        raise BadRow(f"is not a call as docs/call.schema.json has it: {error}") from None


def _stored_headers(headers: dict[str, str]) -> str | None:
    try:
        check_headers(headers)
    except InputError as error:
        raise BadRow(f"has headers that a trace cannot hold. {error.message.rstrip('.')}") from None
    return stored_headers(headers, None)


def _name(value: Name | None) -> str | None:
    return None if value is None else text(value, "name")


def _spelled_out(message: Message) -> SourceRecord:
    """As the chat API has it."""
    if message.extra is None:
        return {"role": message.role, "content": message.content}
    fields = json.loads(message.extra)
    spelled: SourceRecord = (
        {"role": message.role} | ({} if "content" in fields else {"content": message.content}) | fields
    )
    read_back = _part(spelled)
    if read_back.extra != message.extra:
        spelled[_SPELLED_FIELDS] = message.extra
    if read_back.content != message.content:
        spelled[_SPELLED_TEXT] = message.content
    return spelled


def _part(message: SourceRecord) -> Part:
    """The inverse of `_spelled_out`."""
    content, role = message.get("content"), message.get("role")
    if not isinstance(role, str):
        raise BadRow("has a message with no role")
    own = ("role", _SPELLED_FIELDS, _SPELLED_TEXT, *(() if isinstance(content, list) else ("content",)))
    fields = {key: value for key, value in message.items() if key not in own}
    if isinstance(content, list):
        content = "\n".join(text(each["text"], "text") for each in content if isinstance(each, dict) and "text" in each)
    content, spelled = message.get(_SPELLED_TEXT, content), message.get(_SPELLED_FIELDS)
    is_still_true = isinstance(spelled, str) and nested(spelled, _SPELLED_FIELDS) == fields
    extra = text(spelled, _SPELLED_FIELDS) if is_still_true else as_json(fields)
    return Part(text(role, "role"), None if content is None else text(content, "message"), extra)
