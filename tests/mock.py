"""A server on real sockets that plays a test's script, and keeps its own record of what it saw."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(document):
    return b"data: " + json.dumps(document, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def usage(output, prompt=4, **more):
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output, **more}})


async def until(condition):
    """For a script that holds its reply. Unlike a pause, that lasts long enough on any machine."""
    while not condition():
        await asyncio.sleep(0.002)


def reserve_port(host="127.0.0.1"):
    """A socket that keeps a free port from the tests that run beside this one, though a server may listen on it."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


@dataclass
class Exchange:
    """One request, and the means to answer it."""

    method: str
    path: str
    headers: dict
    raw: bytes
    connection: int
    arrived_ns: int
    writer: asyncio.StreamWriter
    reader: asyncio.StreamReader
    ended_ns: int | None = None
    hung_up: bool = False  # for a script to note

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def request_id(self):
        return int(self.headers["x-request-id"].rpartition("-")[2])

    async def write(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def chunk(self, data):
        await self.write(b"%x\r\n%s\r\n" % (len(data), data))

    async def end(self, data=b""):
        self.ended_ns = time.monotonic_ns()
        await self.write((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n")

    async def answer(self, status, body, headers=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self.write(f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    async def play(self, *steps):
        """A stream: bytes are sent, and a number is a pause in seconds."""
        await self.write(HEAD)
        for step in steps:
            await (self.chunk(step) if isinstance(step, bytes) else asyncio.sleep(step))
        await self.end()

    async def stream(self, ttft=0.0, gap=0.0, tokens=None):
        """A well-behaved reply."""
        body = self.body
        tokens = tokens or body.get("max_tokens") or body["max_completion_tokens"]
        contents = [m.get("content") for m in body.get("messages", [{"content": body.get("prompt")}])]
        token = delta(content=" x") if "messages" in body else event({"choices": [{"text": " x"}]})
        await self.write(HEAD)
        for index in range(tokens):
            await asyncio.sleep(gap if index else ttft)
            await self.chunk(token)
        await self.end(delta("length") + usage(tokens, sum(len(str(each).split()) for each in contents)) + DONE)

    def hang_up(self):
        self.writer.close()


class Server:
    def __init__(
        self, script=Exchange.stream, models=({"id": "m"},), on_get=None, host="127.0.0.1", tls=None, idle=None
    ):
        self.script, self.models, self.on_get, self.idle_s = script, models, on_get, idle
        self.requests, self.gets = [], []
        self.in_flight = self.most_in_flight = 0
        self._reserved = reserve_port(host)  # for while it is dead
        self.port = self._reserved.getsockname()[1]
        self._host, self._tls, self._connections, self._writers = host, tls, 0, set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def start(self):
        self._server = self._call(asyncio.start_server(self._serve, self._host, self.port, ssl=self._tls, backlog=4096))

    def die(self):
        async def die():
            self._server.close()
            for writer in self._writers:
                writer.transport.abort()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._call(die())

    def close(self):
        self.die()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._reserved.close()

    def wait_for(self, count):
        deadline = time.monotonic() + 90
        while len(self.requests) < count:
            assert time.monotonic() < deadline, f"only {len(self.requests)} of {count} requests came"
            time.sleep(0.005)

    @property
    def ids(self):
        return sorted(request.request_id for request in self.requests)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, reader, writer):
        self._connections += 1
        connection = self._connections
        self._writers.add(writer)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while not writer.is_closing():
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.idle_s)
                first, *lines = head.decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                raw = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._answer(
                    Exchange(*first.split()[:2], headers, raw, connection, time.monotonic_ns(), writer, reader)
                )
        self._writers.discard(writer)
        writer.close()

    async def _answer(self, exchange):
        if exchange.method == "GET":
            self.gets.append(exchange)
            if self.on_get:
                await self.on_get(exchange)
            else:
                await exchange.answer(200, {"data": list(self.models)})
            return
        self.requests.append(exchange)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await self.script(exchange)
        finally:
            self.in_flight -= 1
