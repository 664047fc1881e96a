"""Messages in any dialect (chat, ShareGPT, Anthropic's blocks, Responses' items, `parts`), in the chat API's form."""

from collections.abc import Iterator, Sequence
from typing import Any

from replay.compile.conversation import Part
from replay.compile.sources.blocks import CALLS, CONTENT, Said, as_blocks, first_of, from_blocks, image_in, is_data
from replay.compile.sources.reading import Reading, Record
from replay.compile.sources.values import BadRow, as_json, nested, shown, text

INSTRUCTING = ("system", "developer")
CONVERSATION_IDS = ("conversation_id", "session_id", "thread_id", "chat_id", "dialogue_id", "conv_id")
_CALLERS = ("function_call", "tool_call")  # speakers whose text is a call, in JSON
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "ipython"), "tool"),
    **{role: role for role in (*INSTRUCTING, "function")},
}
_SPEAKER = ("role", "from")
_PAIRED = {  # the keys of an exchange such as {"human": ..., "assistant": ...}
    **{key: role for key, role in _ROLES.items() if key != "model"},
    **dict.fromkeys(("input", "question", "prompt"), "user"),
    **dict.fromkeys(("output", "answer", "response"), "assistant"),
}
# Datasets hang their own notes on messages (WildChat: country, hashed_ip), so only the API's fields are sent.
_FIELDS = {"name", "tool_calls", "tool_call_id", "function_call", "refusal", "reasoning_content", "reasoning"}
_SENT = {*_SPEAKER, *CONTENT, *_FIELDS}


def is_message(value: Any) -> bool:
    keys = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    return _speaker(keys) in _ROLES and bool(keys.keys() & {*CONTENT, "tool_calls", "tool_results"})


def is_lone_message(value: Any) -> bool:
    """One that does not say which conversation it is of, so that a list of them is one."""
    return is_message(value) and not value.keys() & {*CONVERSATION_IDS, "message_tree_id", "prompt"}


def has_speaker(message: Record) -> bool:
    return any(key.lower() in _SPEAKER or key.lower() in _PAIRED for key in message)


def unsent_beside(messages: Any) -> Iterator[tuple[str, Any]]:
    """The fields that a dataset has on its users' messages, and that are no part of the API."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and _ROLES.get(_speaker(message)) == "user":
            yield from ((key, value) for key, value in message.items() if key.lower() not in _SENT)


def says_something(part: Part) -> bool:
    return bool(part.extra or (part.content and not part.content.isspace()))


def read_messages(value: Any, reading: Reading, verbatim: bool = False, images: Sequence[Any] = ()) -> list[Part]:
    """`verbatim` keeps fields that are not the API's. `images` are those of the row, in the order of their places."""
    messages = nested(value, "messages")
    if not isinstance(messages, list):
        raise BadRow(f"has {shown(value)} as its messages, which is not a list")
    parts: list[Part] = []
    unanswered: list[str] = []  # the ids of the latest calls, for results that name none
    for speaker, content, fields in _with_images(list(_spoken(messages)), list(images)):
        if (role := _ROLES.get(speaker)) is None:
            raise BadRow(f"has a message whose role, {shown(speaker)}, is not user, assistant, system or tool")
        if not verbatim:
            reading.unsent_fields |= fields.keys() - _FIELDS
            fields = {key: item for key, item in fields.items() if key in _FIELDS}
        if speaker in _CALLERS:
            calls = nested(content, "function call")
            content = [_call_block(call) for call in (calls if isinstance(calls, list) else [calls])]
        if role == "tool" and is_data(content):
            content = as_json(content)
        if not isinstance(content, list | dict):
            said = [(role, content, fields)]
        else:
            said = from_blocks(role, content if isinstance(content, list) else [content], fields, reading)
        for role, content, fields in said:
            if role == "tool" and unanswered:
                fields.setdefault("tool_call_id", unanswered.pop(0))
            if calls := fields.pop("calls", None):
                fields["tool_calls"] = [_call(call, len(parts), index) for index, call in enumerate(calls)]
                unanswered = [call["id"] for call in fields["tool_calls"]]
            if isinstance(content, list):
                fields["content"] = content
                content = "\n".join(text(each["text"], "text") for each in content if "text" in each)
            parts.append(Part(role, None if content is None and fields else text(content, "message"), as_json(fields)))
    return parts


def _speaker(message: Record) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _spoken(messages: list[Any]) -> Iterator[Said]:
    for message in _joined_items(messages):
        if isinstance(message, str):  # MT-Bench lists its questions alone
            yield "user", message, {}
        elif not isinstance(message, dict):
            raise BadRow(f"has {shown(message)} as a message")
        elif not any(map(message.get, _SPEAKER)) and (pair := [key for key in message if key in _PAIRED]):
            pair.sort(key=lambda key: (_PAIRED[key] not in INSTRUCTING, _PAIRED[key] != "user"))
            yield from ((_PAIRED[key], message[key], {}) for key in pair)
        elif isinstance(results := nested(message.get("tool_results"), "tool results"), list) and results:
            yield from _spoken([{"role": "tool"} | each if isinstance(each, dict) else each for each in results])
        else:
            content = next((message[key] for key in CONTENT if message.get(key) is not None), None)
            others = {key: item for key, item in message.items() if key not in (*_SPEAKER, *CONTENT)}
            yield _speaker(message), content, {key: item for key, item in others.items() if item not in (None, [])}


def _joined_items(messages: list[Any]) -> list[Any]:
    """Responses gives one reply's reasoning, text and calls as items of their own, where a chat has one message."""
    joined: list[Any] = []
    reply: list[Any] | None = None  # the blocks of the reply that the next item may belong to
    for item in messages:
        message = {key.lower(): value for key, value in item.items()} if isinstance(item, dict) else item
        kind = message.get("type") if isinstance(message, dict) else None
        is_item = isinstance(kind, str) and (kind in CALLS or kind not in _ROLES)  # LangChain's type is the role
        if not is_item or (kind != "message" and _speaker(message) in _ROLES):
            joined.append({"role": kind} | message if isinstance(kind, str) and "from" not in message else message)
            reply = None
        elif str(kind).endswith("_output") or (kind == "message" and _speaker(message) != "assistant"):
            joined.append({"role": message.get("role", "user"), "content": message.get("content", [message])})
            reply = None
        else:
            if reply is None:
                continues = joined and is_message(joined[-1]) and _speaker(joined[-1]) == "assistant"
                reply = as_blocks(joined.pop().get("content")) if continues and kind != "message" else []
                joined.append({"role": "assistant", "content": reply})
            reply += as_blocks(message.get("content")) if kind == "message" else [message]
    return joined


def _with_images(said: list[Said], images: list[Any]) -> Iterator[Said]:
    """A row's images go where its messages mark them, and failing that at the start of the first user turn."""

    def is_mark(block: Any) -> bool:
        return isinstance(block, dict) and block.get("type") == "image" and not image_in(block)

    def marks(content: Any) -> int:
        return content.count("<image>") if isinstance(content, str) else sum(map(is_mark, as_blocks(content)))

    unmarked = len(images) and max(0, len(images) - sum(marks(content) for _, content, _ in said))
    for speaker, content, fields in said:
        if images and _ROLES.get(speaker) == "user" and (count := unmarked + marks(content)):
            blocks = [content.replace("<image>", "").strip()] if isinstance(content, str) else as_blocks(content)
            content = [{"type": "image", "image": each} for each in images[:count]]
            content += [block for block in blocks if block and not is_mark(block)]
            images, unmarked = images[count:], 0
        yield speaker, content, fields


def _call_block(call: Any) -> Record:
    if not isinstance(call, dict):
        raise BadRow(f"has {shown(call)} as a function call, which has no name")
    return {"type": "tool_call", "name": call.get("name"), "arguments": call.get("arguments")}


def _call(call: Record, position: int, index: int) -> Record:
    if not call.get("name"):
        raise BadRow(f"has {shown(call)} as a function call, which has no name")
    arguments = first_of(call, "arguments", "input", "args") or {}
    if call.get("type") == "custom_tool_call":  # its input is free text, and a function's must be JSON
        arguments = {"input": arguments}
    arguments = (as_json(arguments) or "{}") if isinstance(arguments, dict) else text(arguments, "arguments")
    # Nine letters and digits, the only ids that Mistral's templates take.
    name = first_of(call, "call_id", "id") or f"c{position:05}{index:03}"
    return {"id": name, "type": "function", "function": {"name": call["name"], "arguments": arguments}}
