"""The blocks of a message's content, in any API's spelling, as the chat API has them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.compile.sources.dialects.images import image_url, is_sendable
from replay.compile.sources.values import SourceRecord, as_json, inside, text, unpacked

Said = tuple[str, Any, SourceRecord]  # a speaker, the content, and the other fields

CONTENT = ("content", "value", "text", "parts")  # the keys that it goes by
_IMAGE = {"image_url", "input_image", "image"}
CALLS = {"tool_use", "tool_call", "function_call", "custom_tool_call", "functionCall", "toolUse", "tool-call"}
_RESULT = {
    *("tool_result", "tool_call_response", "function_call_output", "custom_tool_call_output", "functionResponse"),
    *("toolResult", "tool-result"),
}
_MEDIA = {"blob", "uri", "inline_data", "inlineData"}  # of any type, which the block states
_NAMED_BY_KEY = CALLS | _RESULT | _IMAGE | _MEDIA  # in a block that has no type
_REASONING = {"thinking", "reasoning"}
_CHATS_OWN = {"input_audio", "audio_url", "video_url", "image_embeds", "file", "refusal"}


@dataclass
class Translation:
    """What turning a source's messages into a chat's depends on, and what it has had to leave out."""

    # A log shows messages as its logger saw them. What is odd in one is the logger's doing, and the log's counts make
    # up for whatever is left out.
    is_log: bool = False
    folder: Path | None = None  # of a dataset, where the images that it names are
    unsent_fields: set[str] = field(default_factory=set)  # of messages and requests
    unsent_parts: set[str] = field(default_factory=set)  # kinds of content that a chat has no form for
    losses: int = 0  # how often content was left out

    def leave_out(self, kind: str) -> None:
        self.unsent_parts.add(kind)
        self.losses += 1


def full_name(namespace: Any, name: Any) -> Any:
    """Of a tool in one of Responses' namespaces, which a chat does not have."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def is_block(content: SourceRecord) -> bool:
    """Whether an object is a piece of content, and not what a model wrote as JSON."""
    kinds = CALLS | _RESULT | _IMAGE | _MEDIA | _REASONING | _CHATS_OWN
    has_text = isinstance(first_of(content, *CONTENT), str)
    return has_text or str(content.get("type")) in kinds or not kinds.isdisjoint(content.keys() - _REASONING)


def as_blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return list(content)
    return [content] if content else []


def from_blocks(role: str, blocks: list[Any], fields: SourceRecord, translation: Translation) -> list[Said]:
    """A chat has a message for each tool result, and calls and reasoning beside the content."""
    said: list[Said] = []
    content: list[SourceRecord] = []
    blocks = [_unmarked(block) for block in blocks]
    for block in blocks:
        kind = str(block.get("type") or next((key for key in block if key in _NAMED_BY_KEY), "text"))
        inner = block[kind] if kind in _NAMED_BY_KEY - _IMAGE and isinstance(block.get(kind), dict) else block
        is_own = kind in _CHATS_OWN and (kind in block or not translation.is_log)
        if is_own or (block.get("type") == "text" and "text" in block):
            content.append(block)
        elif image := _image_of(kind, block, inner):
            content += _image(block, image, translation)
        elif kind in _MEDIA or kind in _CHATS_OWN:
            translation.leave_out(str(first_of(inner, "modality", "mime_type", "mimeType") or kind))
        elif kind in CALLS:
            packed = None if "name" in inner else unpacked(first_of(inner, "value", "content", "function"))
            fields.setdefault("calls", []).append(inner | packed if isinstance(packed, dict) else inner)
        elif kind in _RESULT:
            said += _result(inner, translation)
        elif kind in _REASONING:
            thoughts = as_blocks(
                first_of(block, "thinking", "text", "value") or block.get("content") or block.get("summary")
            )
            if thought := "\n".join(text(_unmarked(each).get("text"), "reasoning") for each in thoughts):
                fields["reasoning_content"] = fields.get("reasoning_content", "") + thought
            if block.get("encrypted_content"):
                translation.losses += 1
        elif inside(block, "source", "type") == "text":  # a document
            content.append({"type": "text", "text": block["source"].get("data")})
        elif isinstance(spoken := first_of(block, *CONTENT), str):
            content.append({"type": "text", "text": spoken})
        else:
            translation.leave_out(kind)
    is_blank = all("text" in each and not text(each["text"], "text").strip() for each in content)
    if content == blocks and not (is_blank and role == "user"):  # it was in the chat's form
        return [(role, content, fields)]
    if content or fields or not said:
        content = [] if is_blank else content
        plain = len(content) == 1 and "text" in content[0]
        said.append((role, content[0]["text"] if plain else content or None, fields))
    return said


def _image(block: SourceRecord, image: Any, translation: Translation) -> list[SourceRecord]:
    url = image_url(image, translation.folder)
    if (translation.is_log or url.startswith("data:")) and not is_sendable(url):
        translation.leave_out("image without its data")
        return []
    given = block["image_url"] if isinstance(block.get("image_url"), dict) else {}
    detail = {"detail": block["detail"]} if "detail" in block else {}
    spelled = {"type": "image_url", "image_url": given | detail | {"url": url}}
    return [block | spelled if given and block.get("type", "image_url") == "image_url" else spelled]


def _image_of(kind: str, block: SourceRecord, inner: SourceRecord) -> Any:
    if kind in _IMAGE:
        return image_in(block)
    return _image_among_media(inner) if kind in _MEDIA else None


def _image_among_media(block: SourceRecord) -> str | None:
    """OpenTelemetry and Gemini have one kind of block for images, sound and documents."""
    media_type = str(first_of(block, "mime_type", "mimeType") or "")
    if not (media_type.startswith("image/") or block.get("modality") == "image"):
        return None
    data = str(first_of(block, "content", "data") or "")
    if uri := block.get("uri") or (data.startswith("data:") and data):
        return str(uri)
    return f"data:{media_type or 'image/png'};base64,{data}"


def _unmarked(block: Any) -> SourceRecord:
    """A client moves its mark for the cache with each turn, which would make each turn's history differ."""
    if isinstance(block, dict):
        return {key: value for key, value in block.items() if key != "cache_control"}
    return {"text": text(block, "content")}


def first_of(block: SourceRecord, *keys: str) -> Any:
    return next((block[key] for key in keys if block.get(key) is not None), None)


def image_in(block: SourceRecord) -> Any:
    source = block.get("source")
    if isinstance(source, dict):
        return f"data:{source.get('media_type')};base64,{source['data']}" if "data" in source else source.get("url")
    return first_of(block, "image_url", "image", "url", "path", "value")


def is_data(output: Any) -> bool:
    """Whether a tool's output is a value of its own, and not text or blocks."""
    is_blocks = isinstance(output, list) and all(isinstance(each, dict) and "type" in each for each in output)
    return isinstance(output, list | dict) and not is_blocks


def _result(block: SourceRecord, translation: Translation) -> list[Said]:
    call = first_of(block, "tool_use_id", "call_id", "tool_call_id", "toolUseId", "toolCallId", "id")
    fields = {} if call is None else {"tool_call_id": call}
    output = first_of(block, "content", "output", "response", "result")
    if is_data(output):
        output = as_json(output)
    elif isinstance(output, list):
        _, output, _ = from_blocks("tool", output, {}, translation)[-1]
        if isinstance(output, list) and all("text" in each for each in output):
            output = "\n".join(text(each["text"], "tool result") for each in output)
    return [("tool", "" if output is None else output, fields)]
