"""The aiohttp transport: any system, and proxies. It reads the clock when its event loop reaches the bytes."""

import asyncio
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import aiohttp
import uvloop
import yarl
from aiohttp.connector import Connection

from replay.net.transport import (
    LONGEST_SLEEP_NS,
    MOST_IDLE_NS,
    PROOF_OF_KEEP_ALIVE_NS,
    describe,
    fail_to_connect,
    tls_context,
)
from replay.run.shard.call import Call
from replay.run.shard.messages import Route
from replay.wire.body import PATHS


@dataclass
class _Lease:
    """The connection that carries a call."""

    socket: asyncio.Transport | None = None
    reused: bool = False


_lease: ContextVar[_Lease] = ContextVar("lease")


class _Connector(aiohttp.TCPConnector):
    """aiohttp's pool, but it reuses a connection only once the server has been seen to leave one open."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, keepalive_timeout=MOST_IDLE_NS / 1e9, **options)
        self._keeps_alive = False

    async def connect(self, *args: Any, **options: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **options)
            reused = getattr(connection.protocol, "has_served", False)
            if self._keeps_alive or not reused:
                vars(connection.protocol)["has_served"] = True
                lease = _lease.get()
                lease.socket, lease.reused = connection.transport, reused
                return connection
            asyncio.get_running_loop().call_later(PROOF_OF_KEEP_ALIVE_NS / 1e9, connection.release)

    def put_on_trial(self, socket: asyncio.Transport) -> None:
        def judge() -> None:
            self._keeps_alive = not socket.is_closing()

        asyncio.get_running_loop().call_later(PROOF_OF_KEEP_ALIVE_NS / 1e9, judge)


class AiohttpTransport:
    unstamped_reads = 0  # no read has a stamp, as the transport's name in the result says
    lead_ns = 0

    def __init__(self, route: Route) -> None:
        self.ended: deque[Call] = deque()
        self._route = route
        self._urls = {p: yarl.URL(route.target.origin + route.target.path(p), encoded=True) for p in PATHS.values()}
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._looks_ns = deque([monotonic_ns()] * 3, maxlen=3)
        self._polling = self._has_read = False
        self._loop = uvloop.new_event_loop()
        self._loop.run_until_complete(self._open())

    async def _open(self) -> None:
        self._connector = _Connector(ssl=tls_context(self._route) if self._route.target.tls else True)
        tracing = aiohttp.TraceConfig()
        tracing.on_request_headers_sent.append(_note_sending)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            headers=self._route.target.headers,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trace_configs=[tracing],
        )

    def encode(self, call: Call) -> None:
        pass

    def prepare(self, upcoming: int) -> bool:
        return False  # aiohttp cannot connect ahead: connecting counts as wait

    def connecting(self) -> bool:
        return False

    def send(self, call: Call) -> None:
        self._tasks[call] = self._loop.create_task(self._exchange(call))

    def poll(self, send_ns: int, wake_ns: int) -> bool:
        now_ns = monotonic_ns()
        self._looks_ns.append(now_ns)
        # libuv's timers count whole milliseconds, so the last of a wait is spent awake.
        sleeps = min(send_ns - 2 * LONGEST_SLEEP_NS, wake_ns) > now_ns
        timer = self._loop.call_later(LONGEST_SLEEP_NS / 1e9 if sleeps else 0, self._return)
        self._polling, self._has_read = True, False
        self._loop.run_forever()
        timer.cancel()
        return not (sleeps or self._has_read)

    def catch_up(self) -> None:
        for _ in self._looks_ns.copy():
            self.poll(0, 0)

    def abort(self, call: Call) -> None:
        if task := self._tasks.pop(call, None):
            task.cancel()
            self.ended.append(call)

    def close(self) -> None:
        async def finish() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._session.close()

        self._loop.set_exception_handler(lambda loop, context: None)  # connections on trial are "unclosed" now
        self._loop.run_until_complete(finish())
        self._loop.close()

    def _return(self) -> None:
        """Ends `poll`. A second stop would stay queued, and cut the loop's next run short."""
        if self._polling:
            self._polling = False
            self._loop.stop()

    async def _exchange(self, call: Call) -> None:
        _lease.set(lease := _Lease())
        body, call.body = call.body, b""
        try:
            async with self._session.post(
                self._urls[call.route],
                data=body,
                headers={"X-Request-Id": call.header_id},
                proxy=self._route.proxy,
                allow_redirects=False,
                trace_request_ctx={"call": call},
            ) as response:
                call.answered(response.status, response.headers.get("Location"))
                await self._read(call, response.content)
            if call.status == "ok" and lease.socket:
                self._connector.put_on_trial(lease.socket)
        except aiohttp.ClientConnectorCertificateError as error:
            fail_to_connect(call, error.certificate_error, monotonic_ns())
        except aiohttp.ClientConnectorError as error:
            fail_to_connect(call, error.os_error, monotonic_ns())
        except aiohttp.ClientHttpProxyError as error:
            call.fail("connect_error", f"the proxy answered HTTP {error.status}", monotonic_ns())
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else describe(error)
            call.lose(monotonic_ns(), " ".join(cause.split()), lease.reused)
        if self._tasks.pop(call, None):
            self.ended.append(call)
            self._return()

    async def _read(self, call: Call, content: aiohttp.StreamReader) -> None:
        while not call.status:
            chunk, now_ns = await content.readany(), monotonic_ns()
            if not chunk:
                return call.finish(now_ns)
            self._has_read = True
            call.receive(chunk, now_ns)
            # Bytes that one turn of the loop finds reach this task in the next.
            call.doubt(now_ns - max(self._looks_ns[0], call.sent_ns))


async def _note_sending(session: aiohttp.ClientSession, context: Any, params: Any) -> None:
    context.trace_request_ctx["call"].sent_ns = monotonic_ns()
