"""Messages in any dialect (chat, ShareGPT, Anthropic's blocks, Responses' items, `parts`), in the chat API's form."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from replay.compile.conversation import Part
from replay.compile.sources.dialects.blocks import (
    CALLS,
    CONTENT,
    Said,
    Translation,
    as_blocks,
    first_of,
    from_blocks,
    full_name,
    image_in,
    is_block,
    is_data,
)
from replay.compile.sources.values import BadRow, SourceRecord, as_json, inside, nested, shown, text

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
PLAIN_SPEAKERS = {speaker: role for speaker, role in _ROLES.items() if speaker not in _CALLERS}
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


def has_speaker(message: SourceRecord) -> bool:
    return any(key.lower() in _SPEAKER or key.lower() in _PAIRED for key in message)


def unsent_beside(messages: Any) -> Iterator[tuple[str, Any]]:
    """The fields that a dataset has on its users' messages, and that are no part of the API."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and _ROLES.get(_speaker(message)) == "user":
            yield from ((key, value) for key, value in message.items() if key.lower() not in _SENT)


def instructions_in(messages: Sequence[Part]) -> list[Part]:
    """The system prompts that open a chat."""
    return list(itertools.takewhile(lambda part: part.role in INSTRUCTING, messages))


def says_something(part: Part) -> bool:
    return bool(part.extra or part.passages or (part.content and not part.content.isspace()))


def read_messages(
    value: Any, translation: Translation, verbatim: bool = False, images: Sequence[Any] = ()
) -> list[Part]:
    """`verbatim` keeps fields that are not the API's. `images` are those of the row, in the order of their places."""
    messages = nested(value, "messages")
    if not isinstance(messages, list):
        raise BadRow(f"has {shown(value)} as its messages, which is not a list")
    if not images and (plain := _plain_messages(messages)):
        return plain
    parts: list[Part] = []
    unanswered: list[Any] = []  # the ids of the latest calls, for results that name none
    for speaker, content, fields in _with_images(list(_spoken(messages)), list(images)):
        role = _role(speaker, fields, unanswered, translation)
        if not verbatim:
            translation.unsent_fields |= fields.keys() - _FIELDS
            fields = {key: item for key, item in fields.items() if key in _FIELDS}
        if speaker in _CALLERS:
            calls = nested(content, "function call")
            content = [_call_block(call) for call in (calls if isinstance(calls, list) else [calls])]
        if (role == "tool" and is_data(content)) or (isinstance(content, dict) and not is_block(content)):
            content = as_json(content)
        if not isinstance(content, list | dict):
            said = [(role, content, fields)]
        else:
            said = from_blocks(role, content if isinstance(content, list) else [content], fields, translation)
        for role, content, fields in said:
            if role == "tool" and unanswered:
                _pair(fields, unanswered, translation)
            if calls := fields.pop("calls", None):
                fields["tool_calls"] = [_call(call, len(parts), index) for index, call in enumerate(calls)]
            if calls or (translation.is_log and isinstance(fields.get("tool_calls"), list)):
                earlier = unanswered if translation.is_log and parts and parts[-1].role == role else []
                unanswered = earlier + [inside(call, "id") for call in fields["tool_calls"]]
            if isinstance(content, list):
                fields["content"] = content
                content = "\n".join(text(each["text"], "text") for each in content if "text" in each)
            part = Part(role, None if content is None and fields else text(content, "message"), as_json(fields))
            if translation.is_log and role == "assistant" and not verbatim:
                _add_to_reply(parts, part)
            else:
                parts.append(part)
    return parts


def _plain_messages(messages: list[Any]) -> list[Part] | None:
    """The short way, for messages that are each a usual role and a text, as nearly all of a dataset's are."""
    parts = []
    for message in messages:
        if type(message) is not dict or len(message) != 2:
            return None
        speaker, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if type(speaker) is not str or type(content) is not str or speaker not in PLAIN_SPEAKERS:
            return None
        parts.append(Part(_ROLES[speaker], text(content, "message")))
    return parts


def _add_to_reply(parts: list[Part], said: Part) -> None:
    """Loggers make a message of each item of a reply, such as a tool call. A server wants the calls in one."""
    if not says_something(said):
        return
    if not parts or parts[-1].role != "assistant" or not (said.extra or parts[-1].extra):
        parts.append(said)
        return
    earlier = parts.pop()
    fields, more = (json.loads(each.extra or "{}") for each in (earlier, said))
    if isinstance(fields.get("tool_calls"), list) and isinstance(more.get("tool_calls"), list):
        more["tool_calls"] = fields["tool_calls"] + more["tool_calls"]
    content = "\n".join(filter(None, (earlier.content, said.content)))
    fields = {name: value for name, value in (fields | more).items() if name != "content"}
    parts.append(Part("assistant", content or None, as_json(fields)))


def _role(speaker: str, fields: SourceRecord, unanswered: list[Any], translation: Translation) -> str:
    """Some loggers give a tool's result the tool's name as its role."""
    if speaker in _ROLES:
        return _ROLES[speaker]
    if not translation.is_log or speaker == "none":
        raise BadRow(f"has a message whose role, {shown(speaker)}, is not user, assistant, system or tool")
    return "tool" if unanswered or "tool_call_id" in fields else "user"


def _pair(result: SourceRecord, unanswered: list[Any], translation: Translation) -> None:
    """Gives a result that names no call the next one. So too if a logger gave the call another id."""
    if not translation.is_log:
        result.setdefault("tool_call_id", unanswered.pop(0))
        return
    if result.get("tool_call_id") not in unanswered:
        result["tool_call_id"] = unanswered[0]
    unanswered.remove(result["tool_call_id"])


def _speaker(message: SourceRecord) -> str:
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
        elif kind == "agent_message":  # from another agent, so it is input
            joined.append({"role": "user", "content": message.get("content")})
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


def _call_block(call: Any) -> SourceRecord:
    if not isinstance(call, dict):
        raise BadRow(f"has {shown(call)} as a function call, which has no name")
    return {"type": "tool_call", "name": call.get("name"), "arguments": call.get("arguments")}


def _call(call: SourceRecord, position: int, index: int) -> SourceRecord:
    if not (function := first_of(call, "name", "toolName")):
        raise BadRow(f"has {shown(call)} as a function call, which has no name")
    arguments = first_of(call, "arguments", "input", "args") or {}
    if call.get("type") == "custom_tool_call":  # its input is free text, and a function's must be JSON
        arguments = {"input": arguments}
    arguments = (as_json(arguments) or "{}") if isinstance(arguments, dict) else text(arguments, "arguments")
    # Nine letters and digits, the only ids that Mistral's templates take.
    name = first_of(call, "call_id", "id", "toolUseId", "toolCallId") or f"c{position:05}{index:03}"
    called = {"name": full_name(call.get("namespace"), function), "arguments": arguments}
    return {"id": name, "type": "function", "function": called}
