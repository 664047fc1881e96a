"""How a reply fails, and what the server said about it."""

import json
import re
from typing import Any

_BINARY = re.compile(rb"[\x00-\x06]|^\x1f\x8b")


class StreamError(Exception):
    """The stream cannot be read any further. It holds the server's own words, if there were any."""

    def __init__(self, cause: str, said: bytes = b"") -> None:
        super().__init__(cause)
        self.said = said


def message_in(body: bytes) -> str:
    """The message of an error's body, out of whichever JSON shape holds it; else the body itself."""
    if _BINARY.search(body):
        return "bytes that are not text, perhaps compressed although `Accept-Encoding: identity` was sent"
    value: Any = body.decode(errors="replace").strip()
    while True:
        if isinstance(value, dict) and (inner := value.get("error") or value.get("message") or value.get("detail")):
            value = value["message"] if isinstance(inner, str) and value.get("message") else inner
        elif isinstance(value, str):
            try:
                parsed = json.loads(value) if value.startswith("{") else None
            except (ValueError, RecursionError):
                parsed = None
            if parsed is None:
                return value.encode(errors="replace").decode()
            value = parsed
        else:
            return json.dumps(value)
