"""What a span's attributes say of a call, by the names of OpenTelemetry, OpenLLMetry, OpenInference and others."""

import ast
import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from replay.compile.sources.dialects import LoggedUsage
from replay.compile.sources.logs.fields import objects, options, request_in, tool_call
from replay.compile.sources.values import MOST_DEPTH, TOO_DEEP, BadRow, SourceRecord, first, tokens, unpacked

INPUT_TOKENS = (
    "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt "
    "ai.usage.inputTokens ai.usage.promptTokens"
)
PROMPT = "gen_ai.input.messages llm.input_messages gen_ai.prompt ai.prompt.messages"
_OUTPUT_TOKENS = (
    "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion "
    "ai.usage.outputTokens ai.usage.completionTokens"
)
_TOTAL = "gen_ai.usage.total_tokens llm.usage.total_tokens llm.token_count.total"
_REASONING = (
    "gen_ai.usage.reasoning.output_tokens gen_ai.usage.reasoning_tokens llm.usage.reasoning_tokens "
    "llm.token_count.completion_details.reasoning"
)
_CACHE_READ = (
    "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens "
    "llm.token_count.prompt_details.cache_read ai.usage.cachedInputTokens"
)
_CACHE_WRITE = (
    "gen_ai.usage.cache_write.input_tokens gen_ai.usage.cache_creation.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens llm.token_count.prompt_details.cache_write"
)
_REPLY = "gen_ai.output.messages llm.output_messages gen_ai.completion"
_WHOLE_REPLY = "gen_ai.output.text ai.response.text langfuse.observation.output output.value"
_WHOLE_REQUEST = "langfuse.observation.input input.value gen_ai.input.text"
_PARAMETERS = "llm.invocation_parameters langfuse.observation.model.parameters"
_TOOLS = "gen_ai.tool.definitions llm.tools llm.request.functions ai.prompt.tools"
_WRAPPERS = ("message", "message_content", "tool_call", "tool")  # steps of OpenInference's names that add nothing
_LONGEST_PYTHON = 1 << 22  # characters; Python's own parser takes a hundred times as much memory


def attributes_in(value: Any, depth: int = 0) -> SourceRecord:
    """From an object, or from OTLP's and Jaeger's list of pairs."""
    if isinstance(value := _literal(value), dict):
        return value
    return {str(pair.get("key")): _plain(pair.get("value"), depth) for pair in objects(value, "attributes")}


def usage_in(attributes: SourceRecord) -> LoggedUsage:
    input_tokens, output_tokens = tokens(attributes, INPUT_TOKENS) or 0, tokens(attributes, _OUTPUT_TOKENS)
    cached, total = tokens(attributes, _CACHE_READ), tokens(attributes, _TOTAL)
    in_cache = (cached or 0) + (tokens(attributes, _CACHE_WRITE) or 0)
    # The input should include the cached tokens, but some libraries pass on Anthropic's counts, which do not.
    if in_cache > input_tokens or total == input_tokens + in_cache + (output_tokens or 0):
        input_tokens += in_cache
    reasoning = tokens(attributes, _REASONING) or 0
    if reasoning > (output_tokens or 0):  # nor does Gemini's output include its reasoning
        output_tokens = (output_tokens or 0) + reasoning
    return LoggedUsage(input_tokens, output_tokens, cached, total)


def fields_in(attributes: SourceRecord) -> SourceRecord:
    """All of a request but its messages."""
    fields = options(_literal(first(attributes, _PARAMETERS))) | options(attributes, "gen_ai.request.")
    if isinstance(tools := _listed(attributes, _TOOLS), list):
        fields["tools"] = [_tool(unpacked(first(tool, "json_schema") or tool)) for tool in tools]
    if system := unpacked(first(attributes, "gen_ai.system_instructions")):
        fields["system"] = system
    return fields


def requests_in(attributes: SourceRecord) -> Iterator[SourceRecord]:
    """Each account of the request that the attributes have, the best first."""
    fields, given = fields_in(attributes), unpacked(first(attributes, _WHOLE_REQUEST))
    if isinstance(given, dict) and "model" in given:  # the SDK's own arguments
        yield fields | request_in(given)
    if isinstance(messages := _messages(attributes, PROMPT), list):
        has_system = bool(messages) and messages[0].get("role") == "system"
        yield fields | {"messages": messages} | ({"system": None} if has_system else {})
    elif isinstance(messages, str):
        yield fields | request_in(messages)
    if given:
        yield fields | request_in(given)
    yield fields | {"messages": []}


def replies_in(attributes: SourceRecord) -> Iterator[Any]:
    yield _messages(attributes, _REPLY)
    yield first(attributes, _WHOLE_REPLY)


def _tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and (schema := first(tool, "parameters inputSchema"))):
        return tool
    return {key: value for key, value in tool.items() if key != "inputSchema"} | {"parameters": unpacked(schema)}


def _messages(attributes: SourceRecord, names: str) -> Any:
    messages = _listed(attributes, names)
    for message in messages if isinstance(messages, list) else ():
        if not isinstance(message, dict):
            return None
        if isinstance(parts := message.pop("contents", None), list):
            is_listed_twice = bool(message.get("tool_calls"))
            message["content"] = [_part(each) for each in parts if not (is_listed_twice and first(each, "function"))]
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [tool_call(each) for each in message["tool_calls"]]
        if isinstance(content := message.get("content"), str) and content.startswith('[{"type"'):
            message["content"] = unpacked(content)  # OpenLLMetry's older form of a message of several parts
    return messages


def _part(part: Any) -> Any:
    url = first(part, "image.image.url")
    return {"type": "image_url", "image_url": {"url": url}} if url else part


def _listed(attributes: SourceRecord, names: str) -> Any:
    """A list that is one attribute, or is spread over many, as in `llm.input_messages.0.message.role`."""
    for prefix in names.split():
        value = _literal(first(attributes, prefix))
        if value and prefix.startswith("llm."):  # an export of OpenInference's has those steps inside the list
            value = _gathered(dict(_leaves(value, "", 0)))
        start = f"{prefix}."
        spread = {key[len(start) :]: each for key, each in attributes.items() if str(key).startswith(start)}
        if value := value or _gathered(spread):
            return value
    return None


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    is_whole = path.endswith(("json_schema", "arguments", "parameters", ".content")) or depth > MOST_DEPTH
    if is_whole or not isinstance(value, list | dict):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, f"{path}.{key}" if path else str(key), depth + 1)


def _gathered(spread: SourceRecord) -> Any:
    tree: SourceRecord = {}
    for key, value in spread.items():
        *steps, last = [step for step in key.split(".") if step not in _WRAPPERS] or [""]
        node = tree
        for step in steps[:MOST_DEPTH]:
            node = node.setdefault(step, {}) if isinstance(node.get(step, {}), dict) else {}
        node[last] = value
    return _with_lists(tree, 0)


def _with_lists(node: Any, depth: int) -> Any:
    """Only numbers that run from 0 with no gap make a list: an exporter drops the attributes past its limit."""
    if not isinstance(node, dict) or depth > MOST_DEPTH:
        return node
    indexes = [str(index) for index in range(len(node))]
    items = {key: _with_lists(value, depth + 1) for key, value in node.items()}
    return [items[index] for index in indexes] if node and node.keys() == set(indexes) else items


def _literal(value: Any) -> Any:
    """What a string holds, as JSON or as pandas writes a list into a CSV file."""
    value = unpacked(value)
    if isinstance(value, str) and value.startswith(("[{'", "{'")) and len(value) < _LONGEST_PYTHON:
        unreadable = contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with unreadable, warnings.catch_warnings(action="ignore"):
            return unpacked(json.dumps(ast.literal_eval(value)))
        return None
    return value


def _plain(value: Any, depth: int) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict):
        return value
    if depth > MOST_DEPTH:
        raise BadRow(TOO_DEEP)
    if (items := first(value, "arrayValue array_value")) is not None:
        return [_plain(item, depth + 1) for item in objects(first(items, "values"), "array")]
    if (pairs := first(value, "kvlistValue kvlist_value")) is not None:
        return attributes_in(first(pairs, "values"), depth + 1)
    return next(iter(value.values()), None)
