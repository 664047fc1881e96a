"""Tells a secret by its name, and keeps it out of files and messages."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"auth|key|token(?!s|iz)|secret|passw|cookie|credential|signature|^sig$|^code$", re.I)


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def split_secrets(value: Any, found: list[str]) -> Any:
    """A copy of a JSON value with the strings under secret names hidden; they are added to `found`."""
    if isinstance(value, list):
        return [split_secrets(item, found) for item in value]
    if not isinstance(value, dict):
        return value
    secret = {name for name, item in value.items() if isinstance(item, str) and is_secret(name)}
    found += (value[name] for name in secret)
    return {name: HIDDEN if name in secret else split_secrets(item, found) for name, item in value.items()}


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
