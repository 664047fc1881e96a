"""Passes each request to the one upstream, and its reply back, byte for byte and as it comes."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from yarl import URL

from replay.record.line import BodyCopy, ProxyFailure, RecordedExchange
from replay.record.recording import Recording
from replay.wire import APIS, Api
from replay.wire.target import Target

LONGEST_HEADER = 1 << 17  # far above what servers take, so that the proxy is never the one to refuse
_OF_ONE_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
_OF_ONE_HOP |= {"proxy-authorization", "proxy-authenticate", "proxy-connection"}
_SENT_WHOLE_BYTES = 1 << 20  # a larger body is passed on while it comes
_APIS = sorted(APIS.values(), key=lambda api: -len(api.path))  # /chat/completions ends in /completions
_A_RESPONSE = re.compile(r"/responses/([^/]+)$")
_SETTLE_S, _KEPT_S = 0.25, 3  # servers commonly close an idle connection after 5 s
_LOST = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Proxy:
    def __init__(self, url: str, recording: Recording) -> None:
        self._upstream, self._recording = Target.parse(url, {}), recording
        self._base = urlsplit(url.strip() if "://" in url else f"//{url.strip()}").path.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=_WaryConnector(limit=0, keepalive_timeout=_KEPT_S),
            timeout=aiohttp.ClientTimeout(),  # the application decides how long to wait
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
            auto_decompress=False,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        self._session._retry_connection = False  # it would repeat a GET or a DELETE, and has no public switch

    async def close(self) -> None:
        await self._session.close()

    async def forward(self, request: web.BaseRequest) -> web.StreamResponse:
        if "websocket" in request.headers.get("Upgrade", "").lower():  # on this status, clients fall back at once
            message = "replay record passes no WebSockets. Use HTTP."
            return web.json_response({"error": {"message": message, "type": "upgrade_required"}}, status=426)
        exchange = _exchange_of(request)
        if exchange is None and request.method == "POST":
            self._recording.pass_over(_route_of(request))
        try:
            return await self._relay(request, exchange)
        except (asyncio.CancelledError, ConnectionError):
            if exchange:
                exchange.failure = ProxyFailure.CLIENT_LEFT
            raise
        finally:
            if exchange:
                exchange.end_unix_ns = time.time_ns()
                self._recording.add(exchange)

    async def _relay(self, request: web.BaseRequest, exchange: RecordedExchange | None) -> web.StreamResponse:
        headers = _end_to_end(request.headers)
        login = self._upstream.headers.get("Authorization")
        if login and "Authorization" not in request.headers:
            headers.append(("Authorization", login))  # from the URL
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = await _body_of(request, exchange)
        response = _Verbatim()
        try:
            url = self._url_for(request)
            async with self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as answer:
                response.set_status(answer.status, answer.reason)
                response.headers.extend(_end_to_end(answer.headers))
                if exchange:
                    exchange.status, exchange.reply.headers = answer.status, answer.headers
                if request.version < aiohttp.HttpVersion11 and "Content-Length" not in answer.headers:
                    response.force_close()  # it has no chunks, so only a close can end the body
                await response.prepare(request)
                while chunk := await answer.content.readany():
                    if exchange:
                        exchange.first_byte_unix_ns = exchange.first_byte_unix_ns or time.time_ns()
                        exchange.reply.add(chunk)
                    await response.write(chunk)
        except _LOST as error:
            client = request.transport
            client_left = client is None or client.is_closing()
            if exchange:
                exchange.failure = ProxyFailure.CLIENT_LEFT if client_left else ProxyFailure.UPSTREAM_FAILED
            if not response.prepared:
                message = self._upstream.scrub(f"replay record got no answer from {self._upstream.origin}: {error}")
                return web.json_response({"error": {"message": message, "type": "bad_gateway"}}, status=502)
            if client:
                client.close()  # so that a cut reply does not look whole
        return response

    def _url_for(self, request: web.BaseRequest) -> URL:
        """The application's new base URL may be ours alone, ours with /v1, or ours with the upstream's path."""
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        path, _, query = target.partition("?")
        if not f"{path}/".startswith(f"{self._base}/"):
            path = self._upstream.prefix + path.removeprefix("/v1") if path.startswith("/v1/") else self._base + path
        query = "&".join(filter(None, (self._upstream.query, query)))
        return URL(self._upstream.origin + path + (query and f"?{query}"), encoded=True)


class _WaryConnector(aiohttp.TCPConnector):
    """llama.cpp offers to keep a connection, then closes it after the stream. A request that met that close would be
    lost, since none is retried. So a connection is used again only once it has stayed open for a moment."""

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        if should_close:
            super()._release(key, protocol, should_close=True)
        else:
            asyncio.get_running_loop().call_later(_SETTLE_S, super()._release, key, protocol)


class _Verbatim(web.StreamResponse):
    async def _prepare_headers(self) -> None:
        """Without those that aiohttp makes up where the upstream sent none."""
        absent = [name for name in ("Content-Type", "Date", "Server") if name not in self.headers]
        await super()._prepare_headers()
        for name in absent:
            self.headers.popall(name, None)


def _exchange_of(request: web.BaseRequest) -> RecordedExchange | None:
    """None for a request that tells nothing of a call."""
    path = request.path.rstrip("/")
    if request.method == "GET" and (response := _A_RESPONSE.search(path)):
        return RecordedExchange(APIS["responses"], BodyCopy(), time.time_ns(), asks_after=response[1])
    api = _api_of(path) if request.method == "POST" else None
    return RecordedExchange(api, BodyCopy(request.headers), time.time_ns()) if api else None


def _api_of(path: str) -> Api | None:
    if path.endswith("/responses/compact"):  # a model reads the history, and writes its summary
        return APIS["responses"]
    is_of_assistants = "/threads/" in path  # whose /messages is another API's
    return next((api for api in _APIS if path.endswith(api.path) and not is_of_assistants), None)


def _route_of(request: web.BaseRequest) -> str:
    """The last of its path that is plain words. The rest may hold an id or a key."""
    route = re.search(r"(/[a-z_]{1,20}){1,2}$", request.path.rstrip("/"))
    return route[0] if route else "another route"


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    dropped = _OF_ONE_HOP | set(headers.get("Connection", "").lower().replace(" ", "").split(","))
    spelt = {name.lower(): name for name in headers}  # of one name in two spellings, aiohttp would send only one
    return [(spelt[name.lower()], value) for name, value in headers.items() if name.lower() not in dropped]


async def _body_of(request: web.BaseRequest, exchange: RecordedExchange | None) -> bytes | AsyncIterator[bytes] | None:
    def copied(chunk: bytes) -> bytes:
        if exchange:
            exchange.request.add(chunk)
        return chunk

    if not request.body_exists:
        return None
    if request.content_length is not None and request.content_length <= _SENT_WHOLE_BYTES:
        return copied(await request.content.read())
    return (copied(chunk) async for chunk in request.content.iter_any())
