"""Keeps keys and prompts out of files and messages, for the recorder, the compiler and the run alike.

No list of what looks secret is ever whole, so text is kept only where it is known to be harmless:

    the work        prompts, tools and schemas       kept as it is: a `key` there is a part of the work
    a known field   `stop`, `reasoning_effort`       kept, unless it has the look of a key
    a secret name   `api_key`, `license`             never kept, nor anything below it
    any other       `tenant`                         numbers are kept; text only if it is a few plain words

`without_secrets` leaves the rest out of a body that will be sent again. `hide_secrets` masks it in one that is only
shown, where nothing is lost by masking plain words too.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any
from urllib.parse import quote

HIDDEN, PROMPT = "[hidden]", "[prompt]"
SHORTEST_SECRET = 4  # hiding one of fewer letters would garble every message

_WORK = {
    *("messages", "prompt", "input", "query", "documents", "texts", "system", "instructions", "prediction", "suffix"),
    *("tools", "functions", "response_format", "text", "output_config", "output_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema", "grammar", "regex", "ebnf"),
    *("structural_tag", "chat_template"),
}
_KNOWN_NAME = re.compile(
    r"model|user|id|type|stop|stop_sequences|bad_words|tool_choice|function_call|conversation|include|modalities|audio"
    r"|reasoning|reasoning_effort|reasoning_format|thinking|verbosity|truncation|truncate|service_tier|cache_control"
    r"|context_management|chat_template_kwargs|encoding_format|input_type|instruction|samplers|lora_path|nvext"
    r"|cache_salt|prompt_cache_retention|safety_identifier|anthropic_version|anthropic_beta|betas|tags|provider"
    r"|\w+_id|\w+_tokens|\w*(cache|routing)_key|(eos|bos|pad|stop|end|start)_token"
)
_SECRET_NAME = re.compile(
    r"auth(?!or(?!i[sz]))|key(?!word)|token(?!s|iz)|(access|api|auth|refresh).?tokens|secret|passw|passphrase|pwd|bearer"
    r"|jwt|cookie|credential|signature|licen[cs]e|headers$|^(sig|code|pass|pin|otp|sas)$",
    re.I,
)
_NOT_SECRET_NAME = re.compile(r"(cache|routing|idempotency).?key|(eos|bos|pad|stop|end|start).?token", re.I)
_SECRET_NUMBER_NAME = re.compile(r"secret|passw|api.?key|licen|^(pass|pin|otp)$", re.I)  # others are budgets and ids
_KEY = re.compile(
    r"(Bearer|Basic) \S{8,}$|(sk-|hf_|ghp_|AIza|AKIA|eyJ)[\w.-]{16,}$"
    r"|\w+://([^/@\s]*:[^/@\s]+@|\S*[?&](api.?key|key|token)=)"
)
_PLAIN_WORD = re.compile(r"(?!sk-|hf_)[A-Za-z]?[a-z_-]*\.?\d{0,2}\W?")
_LONGEST_PLAIN_WORD = 12  # keys are longer, so that they cannot be guessed

_WORD = re.compile(r"\\[nrt]|(\w+)")  # an escaped line break parts two words
_ECHO_CHARACTERS = 20  # an error and a long prompt share fewer by chance
_SHORTEST_PROMPT = 6  # a shorter one, such as "hi", is in any message by chance


class _Standing(Enum):
    """What the names above a value say of it."""

    WORK = auto()
    KNOWN = auto()
    UNKNOWN = auto()
    SECRET = auto()


class _Gone(Enum):
    GONE = auto()


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(_NOT_SECRET_NAME.sub("", name)))


def looks_like_key(text: str) -> bool:
    return bool(_KEY.match(text))


def is_plain(text: str) -> bool:
    """Whether it is short, ordinary words, such as `gateway` or `replica-2`."""
    return len(text) < SHORTEST_SECRET or all(
        len(word) <= _LONGEST_PLAIN_WORD and _PLAIN_WORD.fullmatch(word) and not is_secret(word)
        for word in text.split()
    )


def masked(text: str) -> str:
    """Stands for text that may be a secret. It tells two values apart, and is too short to give one away."""
    return f"[hidden-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}]"


def without_secrets(body: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The fields of a request that may be stored and sent again, and the names of those that lost anything."""

    def judge(value: str | int, standing: _Standing) -> Any:
        if standing is _Standing.SECRET or looks_like_key(str(value)):
            return _Gone.GONE
        return value if standing is _Standing.KNOWN or is_plain(str(value)) else _Gone.GONE

    kept = _walk_body(body, judge, lambda work: work)
    # In a list, a NaN equals itself.
    return kept, [name for name in body if name not in kept or [kept[name]] != [body[name]]]


def hide_secrets(body: Mapping[str, Any], found: list[str], scrub: Callable[[str], str] = str) -> dict[str, Any]:
    """A copy to show. What is hidden is added to `found`, to be looked for elsewhere; the rest goes through `scrub`."""

    def judge(value: str | int, standing: _Standing) -> str:
        text = str(value)
        if standing is _Standing.SECRET or looks_like_key(text):
            found.extend([text, text.rpartition(" ")[2]])
            return HIDDEN
        if standing is not _Standing.UNKNOWN or len(text) < SHORTEST_SECRET:
            return scrub(text)
        if not is_plain(text):
            found.append(text)
        return masked(text)

    return _walk_body(body, judge, lambda work: _walk(work, judge, _Standing.WORK))


def spellings_of(secrets: Iterable[str]) -> tuple[str, ...]:
    """Each secret as a server might echo it, longest first."""
    spellings: set[str] = set()
    for secret in secrets:
        if len(secret) >= SHORTEST_SECRET:
            in_json = json.dumps(secret)[1:-1]
            spellings |= {secret, in_json, in_json.replace("/", "\\/"), quote(secret, safe="")}
    return tuple(sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))


def scrubbed(text: str, spellings: Iterable[str]) -> str:
    """The text with each of these secrets hidden."""
    for spelling in spellings:
        text = text.replace(spelling, HIDDEN)
    return text


def without_echo(message: str, texts: Sequence[str]) -> str:
    """A server's message, less all from the first to the last place where it quotes one of a prompt's texts."""
    prompt = "\n".join(texts)
    if "\\" in message:
        prompt += json.dumps(prompt)
    words = [word for word in _WORD.finditer(message) if word[1]]
    windows = ((word.start(), message[word.start() : word.start() + _ECHO_CHARACTERS]) for word in words)
    spans = [(at, at + len(window)) for at, window in windows if len(window) == _ECHO_CHARACTERS and window in prompt]
    for text in texts:
        if len(text) >= _SHORTEST_PROMPT and text in message:
            spans.append((message.index(text), message.rindex(text) + len(text)))
    if not spans:
        return message
    start, end = min(spans)[0], max(end for _, end in spans)
    # Around escapes and cuts, a quotation has pieces that are too short to be found alone.
    for word in (word for word in words if word.end() > end):
        if word[0] not in prompt:
            break
        end = word.end()
    for word in (word for word in reversed(words) if word.start() < start):
        if word[0] not in prompt:
            break
        start = word.start()
    return message[:start] + PROMPT + message[end:]


_Judge = Callable[[str | int, _Standing], Any]  # what stands in place of a text, or of a secret number


def _walk_body(body: Mapping[str, Any], judge: _Judge, keep_work: Callable[[Any], Any]) -> dict[str, Any]:
    def tool(value: Any) -> Any:
        has_login = isinstance(value, dict) and value.get("type") == "mcp"  # the server calls such a tool itself
        return _walk(value, judge, _Standing.UNKNOWN) if has_login else keep_work(value)

    walked = {}
    for name, value in body.items():
        if name == "tools" and isinstance(value, list):
            walked[name] = list(map(tool, value))
        elif name in _WORK:
            walked[name] = keep_work(value)
        else:
            walked |= _walk_fields({name: value}, judge, _Standing.UNKNOWN, "")
    return walked


def _walk(value: Any, judge: _Judge, standing: _Standing, secret_name: str = "") -> Any:
    """A list or an object that loses all it held is gone too."""
    if isinstance(value, list | tuple):
        items = [_walk(item, judge, standing, secret_name) for item in value]
        kept = [item for item in items if item is not _Gone.GONE]
        return kept if kept or not value else _Gone.GONE
    if isinstance(value, dict):
        fields = _walk_fields(value, judge, standing, secret_name)
        return fields if fields or not value else _Gone.GONE
    if isinstance(value, str) or (type(value) is int and _SECRET_NUMBER_NAME.search(secret_name)):
        return judge(value, standing)
    return value


def _walk_fields(fields: dict[Any, Any], judge: _Judge, standing: _Standing, secret_name: str) -> dict[Any, Any]:
    walked = {}
    for name, value in fields.items():
        label = str(fields.get("name", name) if name == "value" else name)  # as in {"name": "X-Key", "value": ...}
        if standing in (_Standing.WORK, _Standing.SECRET):
            walked[name] = _walk(value, judge, standing, secret_name)
        elif is_secret(label):
            walked[name] = _walk(value, judge, _Standing.SECRET, label)
        else:
            walked[name] = _walk(value, judge, _Standing.KNOWN if _KNOWN_NAME.fullmatch(label) else standing)
    return {name: value for name, value in walked.items() if value is not _Gone.GONE}
