"""`replay record` in a process of its own."""

import contextlib
import json
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from subprocess import Popen

from tests.support import start_cli

CHAT = {"model": "m", "messages": [{"role": "user", "content": "two words"}], "max_tokens": 3, "stream": True}


@dataclass
class Recorder:
    process: Popen
    url: str
    path: Path
    read: int = 0  # lines that `take` has given

    def send(self, body=CHAT, path="/v1/chat/completions", headers=None, method="POST"):
        """The response, with its body yet to be read."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, {"Connection": "close"} | (headers or {}))
        return connection.getresponse()

    def take(self, count=1):
        """The next lines of the recording, once they are there, in the order in which their calls began."""
        deadline = time.monotonic() + 60
        while len(lines := self.path.read_text().split("\n")[self.read : -1]) < count:
            assert time.monotonic() < deadline, f"only {len(lines)} of {count} lines came"
            time.sleep(0.005)
        self.read += len(lines)
        return sorted(map(json.loads, lines), key=lambda line: line["start_unix_ns"])

    def stop(self):
        self.process.terminate()
        return self.process.communicate(timeout=60)[1]


@contextlib.contextmanager
def recorder(url, path, **options):
    with start_cli("record", "--url", url, "-o", path, "--port", 0, **options) as process:
        try:
            yield Recorder(process, process.stdout.readline().strip(), path)
        finally:
            process.kill()
