"""The body of a request to any of the APIs, in the form that a trace holds: a chat's."""

from typing import Any, NamedTuple

from replay.compile.conversation import WITHOUT_OUTPUT, Part
from replay.compile.sources.messages import read_messages, says_something
from replay.compile.sources.reading import Reading, Record
from replay.compile.sources.values import BadRow, as_json, count, inside, nested, shown, text

CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
SET_BY_RUN = {"messages", "prompt", "model", "stream", "stream_options", *CAPS}
_ONLY_EMBEDDINGS = {"encoding_format", "dimensions"}
_ONLY_MESSAGES = {"system", "stop_sequences", "anthropic_version"}
# Fields of Responses and Messages that a chat server would refuse.
_NOT_FOR_CHAT = {
    *("anthropic_version", "background", "betas", "cache_control", "container", "context_management", "conversation"),
    *("include", "max_tool_calls", "mcp_servers", "metadata", "output_config", "previous_response_id", "reasoning"),
    *("service_tier", "store", "text", "thinking", "truncation"),
}


class Body(NamedTuple):
    parts: list[Part]
    extra: str | None  # the other fields, such as tools, as JSON
    cap: int | None
    endpoint: str | None  # None for all that a chat can hold: the run chooses among those APIs
    model: str | None


def api_of(body: Record) -> str | None:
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


def read_body(body: Record, reading: Reading, api: str | None = None) -> Body:
    """`api` is the one that the body was sent to, where that is known."""
    shown_api = api_of(body)
    if {api, shown_api} not in ({"chat", "messages"}, {"responses", "embeddings"}):  # else the route knows better
        api = shown_api
    fields = {name: value for name, value in body.items() if name not in SET_BY_RUN}
    match api:
        case "chat":
            parts = read_messages(body["messages"], reading, verbatim=True)
        case "completions":
            parts = [Part("user", text(body["prompt"], "prompt"))]
        case "messages":
            parts = system_prompt(fields.pop("system", None), reading) + read_messages(body["messages"], reading)
        case "responses":
            items = [said] if isinstance(said := fields.pop("input"), str) else said
            parts = system_prompt(fields.pop("instructions", None), reading) + read_messages(items, reading)
        case "embeddings":
            parts = _texts(fields.pop("input"))
        case "rerank":
            parts = _texts(fields.pop("query")) + _texts(fields.pop("documents" if "documents" in body else "texts"))
        case _:
            raise BadRow("is not a request of chat, completions, Responses, Messages, embeddings or rerank")
    if api in ("messages", "responses"):
        fields = _for_chat(fields, reading)
    cap = next((count(body[name], "output length") for name in CAPS if body.get(name) is not None), None)
    model = text(body.get("model"), "model") or None
    return Body(parts, as_json(fields), cap, api if api in ("completions", *WITHOUT_OUTPUT) else None, model)


def system_prompt(value: Any, reading: Reading) -> list[Part]:
    """A text or a list of blocks, less the line with which Claude Code bills each request and which servers drop."""
    value = value.get("parts", [value]) if isinstance(value, dict) else value
    if isinstance(value, list):
        *_, whole = read_messages(
            [{"role": "system", "content": [each for each in value if not _bills(each)]}], reading
        )
        value = whole.content
    return [part] if says_something(part := Part("system", text(value, "system prompt"))) else []


def _bills(block: Any) -> bool:
    return isinstance(block, dict) and str(block.get("text")).startswith("x-anthropic-billing-header")


def _texts(value: Any) -> list[Part]:
    texts = [
        each.get("text") if isinstance(each, dict) else each for each in (value if isinstance(value, list) else [value])
    ]
    if not all(isinstance(each, str) for each in texts):
        raise BadRow(f"has {shown(value)} where texts should be (token ids cannot be replayed)")
    return [Part("user", text(each, "text")) for each in texts]


def _for_chat(fields: Record, reading: Reading) -> Record:
    chat = {name: value for name, value in fields.items() if name not in _NOT_FOR_CHAT and value is not None}
    if stops := chat.pop("stop_sequences", None):
        chat["stop"] = stops
    if effort := inside(fields, "reasoning", "effort"):
        chat["reasoning_effort"] = effort
    if (kind := inside(fields, "text", "format", "type")) in ("json_object", "json_schema"):
        schema = {name: value for name, value in fields["text"]["format"].items() if name != "type"}
        chat["response_format"] = {"type": kind} | ({"json_schema": schema} if schema else {})
    reading.unsent_fields |= fields.keys() & _NOT_FOR_CHAT - {"reasoning", "text"}
    return with_chat_tools(chat, reading)


def with_chat_tools(fields: Record, reading: Reading) -> Record:
    """The fields, with `tools` and `tool_choice` as a chat spells them."""
    fields = dict(fields)
    tools = nested(given := fields.pop("tools", None), "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"has {shown(given)} as its tools, which is not a list of objects")
    if functions := [function for tool in tools if (function := _function(tool, reading))]:
        fields["tools"] = functions
    choice = fields.get("tool_choice")
    if isinstance(choice, dict) and "name" in choice:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif isinstance(choice, dict) and choice.get("type") in ("auto", "any", "none"):
        fields["tool_choice"] = "required" if choice["type"] == "any" else choice["type"]
    if inside(choice, "disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    return fields


def _function(tool: Record, reading: Reading) -> Record | None:
    kind = tool.get("type")
    if isinstance(kind, str) and kind in tool:
        return tool
    if kind is None and "function" in tool:
        return {"type": "function"} | tool
    if kind not in (None, "function", "custom"):  # one that the provider runs, such as a web search
        reading.unsent_parts.add(str(kind))
        return None
    described = {name: value for name, value in tool.items() if name not in ("type", "cache_control", "format")}
    function = {"parameters" if name == "input_schema" else name: value for name, value in described.items()}
    return {"type": "function", "function": function}
