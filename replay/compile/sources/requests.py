"""Reads rows that are whole requests: those of a batch, of a gateway's log, or bare bodies."""

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, Turn
from replay.compile.sources.bodies import api_of, read_body
from replay.compile.sources.chats import reply_in, request
from replay.compile.sources.reading import Reading, Record, Row
from replay.compile.sources.values import BadRow, column, count, inside, is_blank, nested, shown, text
from replay.errors import setting

# What is sent of a bare body. Its other keys may be a dataset's notes.
BODY_FIELDS = (
    *("model", "messages", "input", "system", "instructions", "query", "documents"),
    *("max_tokens", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "previous_response_id"),
    *("temperature", "top_p", "top_k", "stop_sequences", "reasoning", "text", "thinking"),
    *("encoding_format", "dimensions", "top_n", "return_documents"),
)
_ROUTES = {"completions": "chat", "responses": "responses", "messages": "messages", "embeddings": "embeddings"}


def read_request(row: Row, reading: Reading) -> Conversation:
    if not isinstance(given := nested(row.get("body"), "body"), dict):
        raise BadRow(f"has {shown(given)} as its body, which is not a request")
    if given.get("previous_response_id"):
        raise BadRow("continues a response that the server stored, so the file lacks its history")
    route = text(row.get("route"), "URL").partition("?")[0].rstrip("/").rpartition("/")[2]
    body = read_body(given, reading, _ROUTES.get(route) or reading.traffic.endpoint)
    if body.endpoint is None and (api := api_of(given)) in ("messages", "responses"):
        reading.tally.say(
            f"Requests to {api.title()} are stored as chats; run with {setting('endpoint', api)} to send them so."
        )
    turn = Turn(len(body.parts), endpoint=body.endpoint, extra=body.extra)
    if body.endpoint not in WITHOUT_OUTPUT:
        lengths = [
            row.get("output_tokens"),
            *(inside(row.get("reply"), "usage", name) for name in ("completion_tokens", "output_tokens")),
        ]
        turn.output_tokens = next((count(each, "output length") for each in lengths if not is_blank(each)), 0)
        turn.reply = None if turn.output_tokens else reply_in(row.get("reply")) or None
    else:
        reading.tally.remarks[f"Requests to {body.endpoint}, which generate nothing: {{}}."] += 1
    is_capped = not (turn.output_tokens or turn.reply)
    turn.output_tokens = turn.output_tokens or (is_capped and body.cap) or 0
    if body.model and "tag" in row and "model" not in row and not reading.traffic.model:
        reading.tally.say(f"Each request's model is its tag; {column('model', 'body.model')} would send it.")
    return request(body.parts, turn, reading, is_capped)


def _body_in(row: Row) -> Record:
    return {role[5:]: value for role, value in row.items() if role.startswith("body.") and value is not None}


def read_bare_request(row: Row, reading: Reading) -> Conversation:
    return read_request(row | {"body": _body_in(row)}, reading)


def is_bare_request(row: Row) -> bool:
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
