"""The blocks of a message's content, in any API's spelling, as the chat API has them."""

from typing import Any

from replay.compile.sources.images import image_url
from replay.compile.sources.reading import Reading, Record
from replay.compile.sources.values import as_json, inside, text

Said = tuple[str, Any, Record]  # a speaker, the content, and the other fields

CONTENT = ("content", "value", "text", "parts")  # the keys that it goes by
_IMAGE = {"image_url", "input_image", "image"}
CALLS = {"tool_use", "tool_call", "function_call", "custom_tool_call", "functionCall"}
_RESULT = {"tool_result", "tool_call_response", "function_call_output", "custom_tool_call_output", "functionResponse"}
_REASONING = {"thinking", "reasoning"}
_CHATS_OWN = {"input_audio", "audio_url", "video_url", "image_embeds", "file", "refusal"}


def as_blocks(content: Any) -> list[Any]:
    return list(content) if isinstance(content, list) else [content] if content else []


def from_blocks(role: str, blocks: list[Any], fields: Record, reading: Reading) -> list[Said]:
    """A chat has a message for each tool result, and calls and reasoning beside the content."""
    said: list[Said] = []
    content: list[Record] = []
    blocks = [_unmarked(block) for block in blocks]
    for block in blocks:
        kind = str(block.get("type") or next((key for key in block if key in CALLS | _RESULT | _IMAGE), "text"))
        inner = block[kind] if kind in CALLS | _RESULT and isinstance(block.get(kind), dict) else block
        if kind in _CHATS_OWN or (block.get("type") == "text" and "text" in block):
            content.append(block)
        elif kind in _IMAGE and (image := image_in(block)):
            given = block["image_url"] if isinstance(block.get("image_url"), dict) else {}
            detail = {"detail": block["detail"]} if "detail" in block else {}
            spelled = {"type": "image_url", "image_url": given | detail | {"url": image_url(image, reading.folder)}}
            content.append(block | spelled if given and kind == "image_url" else spelled)
        elif kind in CALLS:
            fields.setdefault("calls", []).append(inner)
        elif kind in _RESULT:
            said += _result(inner, reading)
        elif kind in _REASONING:
            thoughts = as_blocks(
                first_of(block, "thinking", "text", "value") or block.get("content") or block.get("summary")
            )
            if thought := "\n".join(text(_unmarked(each).get("text"), "reasoning") for each in thoughts):
                fields["reasoning_content"] = fields.get("reasoning_content", "") + thought
        elif inside(block, "source", "type") == "text":  # a document
            content.append({"type": "text", "text": block["source"].get("data")})
        elif isinstance(spoken := first_of(block, *CONTENT), str):
            content.append({"type": "text", "text": spoken})
        else:
            reading.unsent_parts.add(kind)
    is_blank = all("text" in each and not text(each["text"], "text").strip() for each in content)
    if content == blocks and not (is_blank and role == "user"):  # it was in the chat's form
        return [(role, content, fields)]
    if content or fields or not said:
        content = [] if is_blank else content
        plain = len(content) == 1 and "text" in content[0]
        said.append((role, content[0]["text"] if plain else content or None, fields))
    return said


def _unmarked(block: Any) -> Record:
    """Where to cache is the run's choice, and a client moves the mark with each turn."""
    if isinstance(block, dict):
        return {key: value for key, value in block.items() if key != "cache_control"}
    return {"text": text(block, "content")}


def first_of(block: Record, *keys: str) -> Any:
    return next((block[key] for key in keys if block.get(key) is not None), None)


def image_in(block: Record) -> Any:
    source = block.get("source")
    if isinstance(source, dict):
        return f"data:{source.get('media_type')};base64,{source['data']}" if "data" in source else source.get("url")
    return first_of(block, "image_url", "image", "url", "path", "value")


def is_data(output: Any) -> bool:
    """Whether a tool's output is a value of its own, and not text or blocks."""
    is_blocks = isinstance(output, list) and all(isinstance(each, dict) and "type" in each for each in output)
    return isinstance(output, list | dict) and not is_blocks


def _result(block: Record, reading: Reading) -> list[Said]:
    call = first_of(block, "tool_use_id", "call_id", "tool_call_id", "id")
    fields = {} if call is None else {"tool_call_id": call}
    output = first_of(block, "content", "output", "response", "result")
    if is_data(output):
        output = as_json(output)
    elif isinstance(output, list):
        _, output, _ = from_blocks("tool", output, {}, reading)[-1]
        if isinstance(output, list) and all("text" in each for each in output):
            output = "\n".join(text(each["text"], "tool result") for each in output)
    return [("tool", "" if output is None else output, fields)]
