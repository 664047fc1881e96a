"""The body of a request to any of the APIs, in the form that a trace holds: a chat's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from replay.compile.conversation import WITHOUT_OUTPUT, Part, Passage
from replay.compile.sources.dialects.blocks import Translation, full_name
from replay.compile.sources.dialects.messages import read_messages, says_something
from replay.compile.sources.values import (
    MOST_DEPTH,
    BadRow,
    SourceRecord,
    as_json,
    count,
    inside,
    label,
    nested,
    shown,
    text,
)
from replay.secrets import without_secrets

CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
SET_BY_RUN = {"messages", "prompt", "model", "stream", "stream_options", *CAPS}
_ONLY_EMBEDDINGS = {"encoding_format", "dimensions"}
_ONLY_MESSAGES = {"system", "stop_sequences", "anthropic_version"}
# Arguments of an SDK or a gateway, which a log may show among the fields of the body.
_OF_THE_CLIENT = {
    *("api_base", "api_key", "api_version", "base_url", "extra_body", "extra_headers", "extra_query", "headers"),
    *("max_retries", "timeout"),
}
# Of Responses and Messages, a chat gets these fields and any that hold a number or a switch. Their other fields would
# be refused, or tell who the client is.
_FOR_CHAT = {
    "tools",
    "tool_choice",
    "stop",
    "chat_template_kwargs",
    "logit_bias",
    "response_format",
    "reasoning_effort",
}
_SWITCHES_NOT_FOR_CHAT = {"background", "max_tool_calls", "store", "generate"}
_TRANSLATED = {"cache_control", "output_config", "previous_response_id", "reasoning", "stop_sequences", "text"}


class Body(NamedTuple):
    parts: list[Part]
    extra: str | None  # the other fields, such as tools, as JSON
    cap: int | None
    endpoint: str | None  # None for all that a chat can hold: the run chooses among those APIs
    model: str | None
    continues: str | None  # the id of the response that the server kept, and that `parts` only add to
    lacks_history: bool  # whether the server kept it, under that id or in another way
    is_complete: bool  # whether a chat has a form for all that a model would read


def api_of(body: SourceRecord) -> str | None:
    """Which API a body is for, as far as it shows."""
    if "messages" in body:
        tools = body.get("tools") if isinstance(body.get("tools"), list) else []
        has_schema = any(isinstance(tool, dict) and "input_schema" in tool for tool in tools or ())
        return "messages" if has_schema or body.keys() & _ONLY_MESSAGES else "chat"
    if "query" in body and body.keys() & {"documents", "texts"}:
        return "rerank"
    if "input" in body:
        texts = isinstance(body["input"], list) and not any(isinstance(each, dict) for each in body["input"])
        embeds = texts or body.keys() & _ONLY_EMBEDDINGS or "embed" in str(body.get("model")).lower()
        return "embeddings" if embeds else "responses"
    return "completions" if "prompt" in body else None


def read_body(body: SourceRecord, translation: Translation, api: str | None = None) -> Body:
    """`api` is the one that the body was sent to, where that is known."""
    shown_api, losses = api_of(body), translation.losses
    if {api, shown_api} not in ({"chat", "messages"}, {"responses", "embeddings"}):  # else the route knows better
        api = shown_api
    fields = {name: value for name, value in body.items() if name not in SET_BY_RUN}
    match api:
        case "chat":
            parts = read_messages(body["messages"], translation, verbatim=True)
        case "completions":
            parts = _texts([body["prompt"]] if isinstance(body["prompt"], str) else body["prompt"])
            if len(parts) != 1:
                raise BadRow(f"has {len(parts)} prompts in one request, whose replies cannot be timed apart")
        case "messages":
            parts = system_prompt(fields.pop("system", None), translation)
            parts += read_messages(body["messages"], translation)
        case "responses":
            said = fields.pop("input")
            items = _without_tools([said] if isinstance(said, str) else said, fields)
            parts = system_prompt(fields.pop("instructions", None), translation) + read_messages(items, translation)
        case "embeddings":
            parts = _texts(fields.pop("input"))
        case "rerank":
            parts = _texts(fields.pop("query")) + _texts(fields.pop("documents" if "documents" in body else "texts"))
        case _:
            raise BadRow("is not a request of chat, completions, Responses, Messages, embeddings or rerank")
    if api in ("messages", "responses"):
        fields = _for_chat(fields, translation)
    if api in ("chat", "messages") and _is_marked_for_caching(body):
        fields["cache_control"] = {"type": "ephemeral"}
    continues = label(body.get("previous_response_id"))
    return Body(
        parts,
        as_json(sendable(fields, translation)),
        cap=next((count(body[name], "output length") for name in CAPS if body.get(name) is not None), None),
        endpoint=api if api in ("completions", *WITHOUT_OUTPUT) else None,
        model=text(body.get("model"), "model") or None,
        continues=continues,
        lacks_history=bool(continues or (api == "responses" and body.get("conversation"))),
        is_complete=translation.losses == losses,
    )


def sendable(fields: SourceRecord, translation: Translation) -> SourceRecord:
    """The fields of a request, less its credentials and what its client did not put in the body."""
    if isinstance(fields.get("extra_body"), dict):
        fields = fields | {name: value for name, value in fields["extra_body"].items() if name not in SET_BY_RUN}
    kept, lessened = without_secrets({name: value for name, value in fields.items() if name not in _OF_THE_CLIENT})
    translation.unsent_fields |= {*lessened, *(fields.keys() & _OF_THE_CLIENT)} - {"extra_body"}
    return kept


def system_prompt(value: Any, translation: Translation) -> list[Part]:
    """A text or a list of blocks, less the line with which Claude Code bills each request and which servers drop."""
    value = value.get("parts", [value]) if isinstance(value, dict) else value
    if isinstance(value, list):
        blocks = [each for each in value if not _bills(each)]
        said = read_messages([{"role": "system", "content": blocks}], translation)
        value = said[-1].content if said else None
    part = Part("system", text(value, "system prompt"))
    return [part] if says_something(part) else []


def _bills(block: Any) -> bool:
    return str(inside(block, "text") or inside(block, "content")).startswith("x-anthropic-billing-header")


def _is_marked_for_caching(body: SourceRecord) -> bool:
    """Clients move the marks with each turn, so a trace keeps only that there are some."""
    messages = body["messages"] if isinstance(body["messages"], list) else []
    lists = [body.get("system"), body.get("tools"), *(inside(message, "content") for message in messages)]
    blocks = [body, *(block for each in lists if isinstance(each, list) for block in each)]
    return any(inside(block, "cache_control") for block in blocks)


def _texts(value: Any) -> list[Part]:
    """Token ids are of a tokenizer that we may not have, so they become generated text: equal ids, equal text."""
    parts = []
    for each in value if isinstance(value, list) and not _are_token_ids(value) else [value]:
        if _are_token_ids(each):
            number = xxhash.xxh3_64_intdigest(repr(each).encode()) >> 2
            parts.append(Part("user", passages=[Passage("ids", len(each), [number])]))
        elif isinstance(said := each.get("text") if isinstance(each, dict) else each, str):
            parts.append(Part("user", text(said, "text")))
        else:
            raise BadRow(f"has {shown(value)} where texts should be")
    return parts


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _without_tools(items: Any, fields: SourceRecord) -> Any:
    """Responses also takes tools as an item of the input. They are moved to `fields`."""
    if not isinstance(items, list):
        return items
    for item in items:
        if isinstance(more := inside(item, "tools"), list) and isinstance(given := fields.get("tools") or [], list):
            fields["tools"] = given + [tool for tool in more if tool not in given]
    return [item for item in items if inside(item, "type") != "additional_tools"]


def _for_chat(fields: SourceRecord, translation: Translation) -> SourceRecord:
    chat = {name: value for name, value in fields.items() if _suits_chat(name, value)}
    translation.unsent_fields |= {name for name in fields.keys() - chat.keys() - _TRANSLATED if fields[name]}
    if stops := fields.get("stop_sequences"):
        chat["stop"] = stops
    if effort := inside(fields, "reasoning", "effort") or inside(fields, "output_config", "effort"):
        chat["reasoning_effort"] = effort
    if (kind := inside(fields, "text", "format", "type")) in ("json_object", "json_schema"):
        schema = {name: value for name, value in fields["text"]["format"].items() if name != "type"}
        chat["response_format"] = {"type": kind} | ({"json_schema": schema} if schema else {})
    if schema := inside(fields, "output_config", "format", "schema"):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return with_chat_tools(chat, translation)


def _suits_chat(name: str, value: Any) -> bool:
    if name in _FOR_CHAT or name == "extra_body":
        return value is not None
    return isinstance(value, int | float) and name not in _SWITCHES_NOT_FOR_CHAT


def with_chat_tools(fields: SourceRecord, translation: Translation) -> SourceRecord:
    """The fields, with `tools` and `tool_choice` as a chat spells them."""
    fields = dict(fields)
    given = fields.pop("tools", None)
    tools = nested(given, "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"has {shown(given)} as its tools, which is not a list of objects")
    if functions := [function for tool in tools for function in _functions(tool, translation)]:
        fields["tools"] = functions
    choice = fields.get("tool_choice")
    if isinstance(choice, dict) and "name" in choice:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif isinstance(choice, dict) and choice.get("type") in ("auto", "any", "none"):
        fields["tool_choice"] = "required" if choice["type"] == "any" else choice["type"]
    if inside(choice, "disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    if translation.is_log and not functions:  # a server refuses these without tools
        fields = {name: value for name, value in fields.items() if name not in ("tool_choice", "parallel_tool_calls")}
    return fields


def _functions(
    tool: SourceRecord, translation: Translation, namespace: Any = None, depth: int = 0
) -> Iterator[SourceRecord]:
    kind = tool.get("type")
    if kind == "namespace" and isinstance(tool.get("tools"), list) and depth < MOST_DEPTH:
        for inner in (each for each in tool["tools"] if isinstance(each, dict)):
            yield from _functions(inner, translation, tool.get("name"), depth + 1)
    elif isinstance(kind, str) and kind in tool:
        yield tool
    elif kind is None and "function" in tool:
        yield {"type": "function"} | tool
    elif kind not in (None, "function", "custom"):  # one that the provider runs, such as a web search
        translation.leave_out(str(kind))
    else:
        described = {name: value for name, value in tool.items() if name not in ("type", "cache_control", "format")}
        function = {"parameters" if name == "input_schema" else name: value for name, value in described.items()}
        if translation.is_log:  # loggers write out the fields that were not set
            function = {name: value for name, value in function.items() if value is not None}
        if namespace:
            function["name"] = full_name(namespace, function.get("name"))
        yield {"type": "function", "function": function}
