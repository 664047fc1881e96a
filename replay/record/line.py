"""From the bytes of one call to its line in a recording. docs/recording.md describes the format."""

import contextlib
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import sha256
from typing import Any

import msgspec

from replay.secrets import is_secret, scrubbed, spellings_of, without_secrets
from replay.wire import Api, BodyOptions, StreamError

VERSION_KEY, VERSION = "replay_recording", 1
MOST_BYTES = 128 << 20  # of a request or a reply; a larger one passes unrecorded

_SESSION_HEADER = re.compile(r"(session|conversation)[-_]?(id|affinity)$", re.I)
_UNFINISHED = ("queued", "in_progress")  # of a response that is made in the background
_MOST_IN_BACKGROUND = 1000  # calls whose end is still looked out for
_PROMPT_FIELDS = {"messages", "prompt", "input", "query", "documents", "texts", "system", "instructions", "tools"}
_SHORTEST_KEY = 12  # a placeholder such as `ollama` may well be a word of a prompt


class ProxyFailure(StrEnum):
    CLIENT_LEFT = "client_left"
    UPSTREAM_FAILED = "upstream_failed"
    REPLY_FAILED = "reply_failed"


@dataclass
class BodyCopy:
    """A copy of bytes that passed."""

    headers: Mapping[str, str] = field(default_factory=dict)
    data: bytearray = field(default_factory=bytearray)

    def add(self, chunk: bytes) -> None:
        if len(self.data) <= MOST_BYTES:
            self.data += chunk

    def decoded(self) -> bytes:
        """Raises ValueError if it is too large, or cannot be unpacked."""
        data, coding = bytes(self.data), self.headers.get("Content-Encoding", "identity").lower()
        try:
            if coding in ("gzip", "deflate"):
                data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_BYTES + 1)
            elif coding != "identity":
                data = _unpacked(data, {"br": "brotli"}.get(coding, coding))
        except (zlib.error, OSError, ValueError):
            raise ValueError("its Content-Encoding cannot be unpacked") from None
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
        return data


def _unpacked(data: bytes, codec: str) -> bytes:
    """As far as it goes: a client that has the last event need not wait for the end of the packing."""
    import pyarrow as pa

    unpacked = bytearray()
    for step in (1 << 20, 1 << 10, 1):  # a read that meets a cut gives nothing, so the last stretch takes smaller ones
        stream = pa.CompressedInputStream(pa.BufferReader(data), codec)
        with contextlib.suppress(OSError):
            stream.read(len(unpacked))
            while len(unpacked) <= MOST_BYTES and (more := stream.read(step)):
                unpacked += more
            return bytes(unpacked)
    if not unpacked:
        raise ValueError(codec)
    return bytes(unpacked)


@dataclass
class RecordedExchange:
    """One request and its reply, as the proxy saw them."""

    api: Api
    request: BodyCopy
    start_unix_ns: int
    reply: BodyCopy = field(default_factory=BodyCopy)
    status: int | None = None
    first_byte_unix_ns: int | None = None
    end_unix_ns: int = 0
    failure: ProxyFailure | None = None
    asks_after: str | None = None  # it is no call, but asks how the response of this id is coming along

    @property
    def size(self) -> int:
        return len(self.request.data) + len(self.reply.data)


class Lines:
    """Of one run of the recorder.

    A call in the background gets a line when it is accepted, and another with the same `response_id` when the
    application learns that it has ended.
    """

    def __init__(self) -> None:
        self._recorder = os.urandom(4).hex()
        self._in_background: dict[str, RecordedExchange] = {}

    def of(self, exchange: RecordedExchange) -> bytes | None:
        """None for an exchange that tells of no call. Raises ValueError, with the cause, if it cannot be recorded."""
        if exchange.asks_after:
            is_over = exchange.status == 200 and _response_in(exchange.reply).get("status") not in _UNFINISHED
            if not is_over or exchange.asks_after not in self._in_background:
                return None
            call = self._in_background.pop(exchange.asks_after)
            exchange = dataclasses.replace(call, reply=exchange.reply, end_unix_ns=exchange.end_unix_ns)
        line: dict[str, Any] = {VERSION_KEY: VERSION, "recorder": self._recorder} | _fields(exchange)
        if line["finish_reason"] == "queued" and line["response_id"]:
            self._in_background[line["response_id"]] = exchange
            if len(self._in_background) > _MOST_IN_BACKGROUND:
                oldest = next(iter(self._in_background))
                del self._in_background[oldest]
        return f"{json.dumps(line)}\n".encode()


def _fields(exchange: RecordedExchange) -> dict[str, Any]:
    request, headers = _object_in(exchange.request.decoded()), exchange.request.headers
    if request is None:
        raise ValueError("its body is not a JSON object")
    kind = exchange.reply.headers.get("Content-Type", "")
    streamed = "event-stream" in kind or (request.get("stream") is True and "application/json" not in kind)
    reply, failure = exchange.api.reply(BodyOptions(stream=streamed)), exchange.failure
    is_response = exchange.status == 200 and exchange.api.name == "responses"
    response = _response_in(exchange.reply) if is_response else {}
    is_queued = bool(request.get("background")) and response.get("status") in _UNFINISHED
    if is_queued:
        failure = None
    elif exchange.status == 200:
        try:
            reply.feed(exchange.reply.decoded(), 1)
            reply.close(1)
            failure = None  # clients hang up once they have the last event
        except StreamError:
            failure = failure or ProxyFailure.REPLY_FAILED
    session = next((value for name, value in headers.items() if _SESSION_HEADER.search(name)), None)
    retry, response_id = headers.get("X-Stainless-Retry-Count", ""), response.get("id")
    said = {
        "request": _without_cookies(without_secrets(request)[0], headers),
        "output_text": None if reply.usage.output_tokens or is_queued else reply.whole_text() or None,
        # The server keeps it, so a later request may go on from it without holding it.
        "output": response.get("output") if request.get("store") is not False and not is_queued else None,
    }
    return {
        "api": exchange.api.name,
        "start_unix_ns": exchange.start_unix_ns,
        "first_byte_unix_ns": exchange.first_byte_unix_ns,
        "end_unix_ns": exchange.end_unix_ns,
        "status": exchange.status,
        "error": failure,
        "retry": int(retry) if re.fullmatch("[0-9]{1,6}", retry) else None,
        "session": session and sha256(session.encode(errors="replace")).hexdigest()[:16],
        "response_id": response_id if isinstance(response_id, str) else None,
        "usage": msgspec.to_builtins(reply.usage),
        "finish_reason": "queued" if is_queued else reply.finish_reason,
        **_hiding(said, _keys_in(headers, cookies=False)),
    }


def _object_in(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _response_in(reply: BodyCopy) -> dict[str, Any]:
    """Of the Responses API: the whole body, or what the latest event of a stream to hold the response has."""
    data = reply.decoded()
    if data.lstrip().startswith(b"{"):
        return _object_in(data) or {}
    events = (line[5:] for line in reversed(data.splitlines()) if line.startswith(b"data:") and b'"response"' in line)
    responses = ((_object_in(event) or {}).get("response") for event in events)
    return next((each for each in responses if isinstance(each, dict)), {})


def _without_cookies(request: dict[str, Any], headers: Mapping[str, str]) -> dict[str, Any]:
    """A cookie may as well hold a language or a page's name, so a prompt that has its value stays as it is."""
    others = {name: value for name, value in request.items() if name not in _PROMPT_FIELDS}
    return request | _hiding(others, _keys_in(headers, cookies=True))


def _hiding(fields: dict[str, Any], secrets: list[str]) -> dict[str, Any]:
    if not secrets:
        return fields
    spelled = json.dumps(fields)
    hidden = scrubbed(spelled, spellings_of(secrets))
    if hidden == spelled:
        return fields
    rest = _object_in(hidden.encode())
    if rest is None:
        raise ValueError("it holds a credential that cannot be taken out")
    return rest


def _keys_in(headers: Mapping[str, str], *, cookies: bool) -> list[str]:
    """A request's cookies, or else its other credentials, which its body or the reply might repeat."""
    words = (
        word
        for name, value in headers.items()
        if is_secret(name) and cookies == (name.lower() == "cookie")
        for word in re.split(r"^\w+ |(?:^|; *)\w+=(?=[^=])", value)
    )
    return [word for word in words if len(word) >= _SHORTEST_KEY]
