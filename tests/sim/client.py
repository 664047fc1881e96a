"""A plain client of the standard library's, so that the server is not judged by our own."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FREE = {"step_ms": 0, "decode_ms": 0, "prefill_ms": 0}


def words(count, stem="w"):
    return " ".join(f"{stem}{i}" for i in range(count))


@contextmanager
def exchange(url, path, body=None):
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body
        )
        with connection.getresponse() as response:
            yield response


def post(url, path=COMPLETIONS, expect=200, **body):
    with exchange(url, path, body) as response:
        assert response.status == expect
        return json.load(response)


def endless_stream(url):
    return exchange(url, COMPLETIONS, {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True})


def metrics(url):
    with exchange(url, "/metrics") as response:
        lines = [line.split() for line in response.read().decode().splitlines() if not line.startswith("#")]
    return {name.removeprefix("vllm:"): float(value) for name, value in lines}
