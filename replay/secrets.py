"""Tells a secret by its name or its look, and keeps it out of files and messages."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"auth(?!or(?!i[sz]))|key(?!word)|token(?!s|iz)|(access|api|auth|refresh).?tokens|secret|passw|passphrase|pwd|bearer"
    r"|jwt|cookie|credential|signature|^sig$|^code$",
    re.I,
)
_PLAIN_NAME = re.compile(r"(cache|routing|idempotency).?key|(eos|bos|pad|stop|end|start).?token", re.I)
_SECRET_NUMBER_NAME = re.compile(r"secret|passw|api.?key", re.I)  # other numbers are budgets and token ids
_SECRET_VALUE = re.compile(
    r"(Bearer|Basic) \S{8,}$|(sk-|hf_|ghp_|AIza)[\w-]{16,}$|\w+://([^/@\s]*:[^/@\s]+@|\S*[?&](api.?key|key|token)=)"
)


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(_PLAIN_NAME.sub("", name)))


def split_secrets(value: Any, found: list[str], scrub: Callable[[str], str] = str, under: str = "") -> Any:
    """A copy of a JSON value with its secrets hidden; they are added to `found`. Other text goes through `scrub`.

    A secret is any text below a secret name, however deep, or that has the look of a key. `under` is that name.
    """
    if isinstance(value, list | tuple):
        return [split_secrets(item, found, scrub, under) for item in value]
    if isinstance(value, dict):
        return {
            name: split_secrets(item, found, scrub, under or _secret_name(name, value)) for name, item in value.items()
        }
    is_secret_text = isinstance(value, str) and (under or _SECRET_VALUE.match(value))
    if is_secret_text or (type(value) is int and _SECRET_NUMBER_NAME.search(under)):
        found += [str(value), str(value).rpartition(" ")[2]]
        return HIDDEN
    return scrub(value) if isinstance(value, str) else value


def _secret_name(name: Any, within: dict[Any, Any]) -> str:
    item = within[name]
    if isinstance(item, dict) and item.get("type") in ("string", "integer", "number", "boolean", "array", "object"):
        return ""  # a property of a JSON schema, which has no value
    label = str(within.get("name", name) if name == "value" else name)  # as in {"name": "X-Api-Key", "value": ...}
    return label if is_secret(label) else ""


def spellings_of(secrets: Iterable[str]) -> tuple[str, ...]:
    """Each secret as a server might echo it, longest first. Hiding one of a few letters would garble every message."""
    spellings = {
        spelling
        for secret in secrets
        if len(secret) >= 4
        for escaped in [json.dumps(secret)[1:-1]]
        for spelling in (secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe=""))
    }
    return tuple(sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))
