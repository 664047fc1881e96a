"""A proxy before a real server that crosses, cuts or loops some of its streamed replies, and says nothing of it.

It also keeps a *tape* of the server's true answers. Given a tape in the server's place, it answers from that. So one
slow trial on a real server can be played again, byte for byte, with other faults.
"""

import json
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from servers import HOST

Answer = tuple[int, str, str]  # the status, the content type and the body
Tape = dict[str, list[Answer]]  # for each request, the answers that it got, in order


@dataclass
class Stream:
    """A reply's events: those up to its last text, and those that end it."""

    text: list[str]
    ending: list[str]

    @classmethod
    def read(cls, body: str) -> "Stream":
        events = body.strip().split("\n\n")
        last = max((at for at, event in enumerate(events) if has_text(event)), default=-1)
        return cls(events[: last + 1], events[last + 1 :])

    def body(self) -> str:
        return "".join(f"{event}\n\n" for event in self.text + self.ending)


def has_text(event: str) -> bool:
    data = event.removeprefix("data: ")
    choices = json.loads(data).get("choices") if data.startswith("{") else None
    return bool(choices and choices[0]["delta"].get("content"))


def ended_like(stream: Stream, kept: list[str]) -> Stream:
    """Some servers put the finish reason on the last token. It is kept, so that the stream still looks whole."""
    last = json.loads(stream.text[-1].removeprefix("data: "))
    if not last["choices"][0].get("finish_reason"):
        return Stream(kept, stream.ending)
    last["choices"][0] |= {"delta": {}, "logprobs": None}
    return Stream(kept, [f"data: {json.dumps(last)}", *stream.ending])


def cross(stream: Stream, earlier: list[Stream], chance: random.Random) -> Stream:
    return chance.choice(earlier[-8:] or [stream])


def cut(stream: Stream, earlier: list[Stream], chance: random.Random) -> Stream:
    return ended_like(stream, stream.text[: chance.randrange(2, len(stream.text))])


def loop(stream: Stream, earlier: list[Stream], chance: random.Random) -> Stream:
    kept = stream.text[: chance.randrange(2, len(stream.text) // 2 + 2)]
    return ended_like(stream, kept + kept[-1:] * (24 - len(kept)))


FAULTS = {"cross": cross, "cut": cut, "loop": loop}


@dataclass
class Proxy:
    upstream: str | None  # None answers from the tape
    tape: Tape = field(default_factory=dict)
    fault: Callable[[Stream, list[Stream], random.Random], Stream] | None = None
    one_in: int = 10
    only_repeats: bool = False  # damages only replies to a prompt that it has seen before
    seed: str = ""
    damaged: int = 0

    def __post_init__(self) -> None:
        self._asked: Counter[str] = Counter()
        self._earlier: list[Stream] = []
        self._chance = random.Random(self.seed)
        self._lock = threading.Lock()

    def answer(self, method: str, path: str, body: bytes) -> Answer:
        key = f"{method} {path} {body.decode()}"
        fresh = self._forward(method, path, body) if self.upstream else None
        with self._lock:
            if fresh:
                self.tape.setdefault(key, []).append(fresh)
            answers = self.tape.get(key, [(502, "text/plain", "not on the tape")])
            asked = self._asked[key]
            self._asked[key] += 1
            status, kind, text = fresh or answers[min(asked, len(answers) - 1)]
            if self.fault and "event-stream" in kind:
                text = self._damage(Stream.read(text), repeated=asked > 0).body()
        return status, kind, text

    def _damage(self, stream: Stream, repeated: bool) -> Stream:
        sent = stream
        exposed = (repeated or not self.only_repeats) and len(stream.text) > 2
        if exposed and self._chance.random() < 1 / self.one_in:
            sent = self.fault(stream, self._earlier, self._chance)
            self.damaged += 1
        self._earlier.append(stream)
        return sent

    def _forward(self, method: str, path: str, body: bytes) -> Answer:
        with closing(HTTPConnection(urlsplit(self.upstream).netloc, timeout=3600)) as connection:
            connection.request(method, path, body or None, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.getheader("Content-Type", ""), response.read().decode(errors="replace")

    @contextmanager
    def serving(self) -> Iterator[str]:
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, kind, text = proxy.answer(self.command, self.path, body)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *arguments: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        with Server((HOST, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield f"http://{HOST}:{server.server_port}"
            finally:
                server.shutdown()
