"""Takes values out of a log's records, whose fields go by several names and often hold JSON in a string."""

import contextlib
import json
from typing import Any

from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    first,
    is_number,
    name_in,
    nested,
    shown,
    time_ns,
    unpacked,
)

_PROMPT_KEYS = ("messages", "input", "system", "instructions")
_OPTIONS = (
    *("tools", "tool_choice", "response_format", "temperature", "top_p", "stop", "stop_sequences", "reasoning_effort"),
    *("reasoning", "output_config", "cache_control", "previous_response_id"),
)


def objects(value: Any, what: str) -> list[SourceRecord]:
    items = nested(value, what) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in map(unpacked, items)):
        raise BadRow(f"has {shown(value)} as its {what}, which is not a list of objects")
    return [unpacked(item) for item in items]


def name(record: Any, names: str) -> str | None:
    return name_in(first(record, names))


def span_ns(record: Any, names: str, unit: str) -> int | None:
    """A length of time, or a time from some start."""
    if (value := first(record, names)) is None:
        return None
    if not is_number(value) or (span := time_ns(value, unit, None)) < 0:
        raise BadRow(f"has {shown(value)} as its {names.split()[0]}, which is not a number from 0 up")
    return span


def options(stated: Any, prefix: str = "") -> SourceRecord:
    """The fields that shape a reply, out of a log's own list of parameters, which may spell numbers as text."""
    stated = unpacked(stated)
    found = {key: unpacked(value) for key in _OPTIONS if (value := first(stated, prefix + key)) is not None}
    with contextlib.suppress(ValueError, TypeError):
        found |= {key: float(found[key]) for key in ("temperature", "top_p") if key in found}
    return found


def request_in(value: Any) -> SourceRecord:
    """From what a tracer calls a call's input: a request, its messages, or a text."""
    given = unpacked(value)
    if isinstance(given, str):
        is_cut_json = given.startswith(("[{", '{"'))
        return {} if is_cut_json else {"messages": [{"role": "user", "content": given}]}
    if isinstance(given, dict) and "role" not in given:
        request = {key: given[key] for key in _PROMPT_KEYS if given.get(key)} | options(given)
    else:
        request = {"messages": [given] if isinstance(given, dict) else given}
    if isinstance(messages := from_langchain(request.get("messages")), list):
        # LangChain's callback lists the tools' definitions as if they were messages.
        if tools := [each["content"] for each in messages if _is_definition(each)]:
            request["tools"] = tools
        request["messages"] = [each for each in messages if not _is_definition(each)]
    return request


def api_for(request: SourceRecord) -> str:
    """A request that was pieced together may have fields of any API, so it never passes for a chat's as it is."""
    return "messages" if "messages" in request else "responses"


def from_langchain(messages: Any) -> Any:
    listed = [messages] if isinstance(messages, dict) and "role" in messages else messages
    for message in listed if isinstance(listed, list) else ():
        if isinstance(message, dict):
            calls = first(message.pop("additional_kwargs", None), "tool_calls") or message.get("tool_calls")
            if isinstance(calls, list):
                message["tool_calls"] = [tool_call(each) for each in calls]
    return listed


def tool_call(call: Any) -> SourceRecord:
    """In the chat's form, from any of the ways in which tracers flatten one."""
    arguments = first(call, "function.arguments arguments args input") or "{}"
    spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    function = {"name": first(call, "function.name name") or "", "arguments": spelled}
    return {"id": first(call, "id"), "type": "function", "function": function}


def _is_definition(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") != "tool" or "tool_call_id" in message:
        return False
    return isinstance(message.get("content"), dict) and bool(first(message["content"], "function.name name"))
