"""Reads rows that are whole requests: those of a batch, of a gateway's log, or bare bodies."""

from replay.compile.conversation import Part
from replay.compile.sources.advice import column
from replay.compile.sources.call import IN_TURN, Call
from replay.compile.sources.datasets.chats import cap_as_length, check_request, reply_in
from replay.compile.sources.dialects import CAPS, api_of, read_body, read_reply, read_usage
from replay.compile.sources.reading import Reading
from replay.compile.sources.values import (
    BadRow,
    SourceRecord,
    SourceRow,
    count,
    first,
    inside,
    is_blank,
    label,
    nested,
    shown,
    text,
)
from replay.errors import setting

# What is sent of a bare body. Its other keys may be a dataset's notes.
BODY_FIELDS = (
    *("model", "messages", "input", "system", "instructions", "query", "documents"),
    *("max_tokens", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "previous_response_id"),
    *("temperature", "top_p", "top_k", "stop_sequences", "reasoning", "text", "thinking"),
    *("output_config", "cache_control"),
    *("encoding_format", "dimensions", "top_n", "return_documents"),
)
_ROUTES = {"completions": "chat", "responses": "responses", "messages": "messages", "embeddings": "embeddings"}


def read_request(row: SourceRow, reading: Reading) -> Call:
    if not isinstance(given := nested(row.get("body"), "body"), dict):
        raise BadRow(f"has {shown(given)} as its body, which is not a request")
    route = text(row.get("route"), "URL").partition("?")[0].rstrip("/").rpartition("/")[2]
    body = read_body(given, reading.translation, _ROUTES.get(route) or reading.traffic.endpoint)
    response, api = row.get("reply"), api_of(given)
    usage = read_usage(first(response, "usage body.usage"))
    if body.lacks_history and not usage.input_tokens:
        raise BadRow("continues a response that the server stored, so the file lacks its history")
    if body.endpoint is None and api in ("messages", "responses"):
        reading.tally.say(
            f"Requests to {api.title()} are stored as chats; run with {setting('endpoint', api)} to send them so."
        )
    if body.model and "tag" in row and "model" not in row and not reading.traffic.model:
        reading.tally.say(f"Each request's model is its tag; {column('model', 'body.model')} would send it.")
    call = Call(
        id=label(first(response, "id")) if api == "responses" else None,
        wait=IN_TURN,
        continues=body.continues,
        messages=body.parts,
        adds=body.lacks_history,
        is_exact=not usage.input_tokens,
        is_verbatim=body.is_complete,
        input_tokens=usage.input_tokens,
        cached_tokens=usage.cached_tokens,
        extra=body.extra,
        endpoint=body.endpoint,
    )
    if not call.generates:
        reading.tally.remarks[f"Requests to {body.endpoint}, which generate nothing: {{}}."] += 1
    elif is_blank(row.get("output_tokens")):
        call.output_tokens, call.total_tokens = usage.output_tokens or None, usage.total_tokens
        said = reply_in(response)
        call.reply = [Part("assistant", said)] if said else read_reply(response)
    else:
        call.output_tokens = count(row["output_tokens"], "output length") or None
    if call.generates and body.cap and not (call.output_tokens or call.reply):
        cap = next(name for name in CAPS if given.get(name) is not None)
        call.output_tokens = cap_as_length(body.cap, ".".join([*reading.binding.get("body", ()), cap]), reading) or None
    check_request(body.parts, bool(call.output_tokens or call.reply or not call.generates), reading)
    return call


def _body_in(row: SourceRow) -> SourceRecord:
    return {role[5:]: value for role, value in row.items() if role.startswith("body.") and value is not None}


def read_bare_request(row: SourceRow, reading: Reading) -> Call:
    return read_request(row | {"body": _body_in(row)}, reading)


def is_bare_request(row: SourceRow) -> bool:
    """Of an API other than chat. Datasets have `input`, `query` and `messages` too, but with replies."""
    body = _body_in(row)
    match api_of(body):
        case "responses":
            has_items = isinstance(body["input"], list) and bool(body["input"])
            return has_items or "max_output_tokens" in body or body.keys() >= {"model", "instructions"}
        case "messages":
            is_request = "max_tokens" in body and isinstance(body["messages"], list) and bool(body["messages"])
            is_chat_too = (
                isinstance(body.get("system"), str)
                and api_of({key: body[key] for key in body.keys() - {"system"}}) == "chat"
            )
            return is_request and inside(body["messages"][-1], "role") == "user" and not is_chat_too
        case "embeddings" | "rerank":
            return "reply" not in row and isinstance(body.get("documents", []), list)
    return False
