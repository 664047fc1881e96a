"""Checks replies against the schemas that their requests gave: a `response_format`, or those of `tools`.

That may take milliseconds, so it waits until the sending has ended and the result is written. A reply that our own
length limit cut short is not broken for that: it can only be half a document, or a call with half its arguments.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from replay.wire.constraints import format_in, requires_call
from replay.wire.faults import OutputFault


class ToolCall(msgspec.Struct, gc=False, array_like=True):
    name: str
    arguments: str


class Structured(msgspec.Struct, gc=False, array_like=True):
    """The part of a reply that a schema has a say in. It is in the journal only until the result is written."""

    answer: str  # left empty where there are calls
    calls: list[ToolCall]
    cut_short: bool


class SchemaChecker:
    def __init__(self, extra_body: Mapping[str, Any]) -> None:
        self._extra_body = dict(extra_body)
        self._fields = lru_cache(64)(self._fields_of)  # most rows of a trace have the same tools

    def fault(self, reply: Structured, extra: str | None) -> OutputFault | None:
        """`extra` is the request's own body fields, as a trace stores them."""
        fields = self._fields(extra)
        if reply.calls:
            return None if _calls_fit(reply, _tools_in(fields)) else OutputFault.BAD_TOOL_CALL
        if requires_call(fields) and not reply.cut_short:
            return OutputFault.BAD_TOOL_CALL
        match format_in(fields):
            case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
                pass
            case {"type": "json_schema" | "json_object"}:
                schema = {"type": "object"}
            case _:
                return None
        return None if _fits(reply.answer, schema, reply.cut_short) else OutputFault.BAD_JSON

    def _fields_of(self, extra: str | None) -> dict[str, Any]:
        return (json.loads(extra) if extra else {}) | self._extra_body


def _tools_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of each tool's arguments, by its name. None for a tool that is not a function."""
    schemas: dict[str, Any] = {}
    for tool in [*_listed(fields.get("tools")), *_listed(fields.get("functions"))]:
        match tool:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                schemas[name] = function.get("parameters") or function.get("input_schema") or {}
            case {"custom": {"name": str(name)}}:
                schemas[name] = None
    return schemas


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _calls_fit(reply: Structured, tools: dict[str, Any]) -> bool:
    for call in reply.calls:
        unfinished = reply.cut_short and call is reply.calls[-1]
        if unfinished and not call.arguments:  # even its name may be unfinished
            continue
        if call.name not in tools:
            return False
        if tools[call.name] is not None and not _fits(call.arguments or "{}", tools[call.name], unfinished):
            return False
    return True


def _fits(text: str, schema: Any, unfinished: bool) -> bool:
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return unfinished and text.lstrip()[:1] in '{["'  # or it is empty so far
    return _validator(json.dumps(schema))(document)


@lru_cache(256)
def _validator(schema_json: str) -> Callable[[Any], bool]:
    """A schema that cannot be used, such as one that refers to a remote document, says nothing against a reply."""
    import jsonschema
    import referencing
    import referencing.exceptions

    schema = json.loads(schema_json)
    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
    except (jsonschema.SchemaError, TypeError):
        return lambda document: True
    validator = kind(schema, registry=referencing.Registry())  # an empty registry fetches nothing

    def is_valid(document: Any) -> bool:
        try:
            return bool(validator.is_valid(document))
        except (referencing.exceptions.Unresolvable, RecursionError):
            return True

    return is_valid
