"""The application must not notice the recorder, and the recording must hold the calls and no credential."""

import asyncio
import gzip
import json
import resource
import socket
import threading
from http.client import IncompleteRead
from pathlib import Path

import pyarrow as pa
import pytest

import replay
from tests.mock import DONE, HEAD, Exchange, Server, delta, event, usage
from tests.record.recorder import CHAT, recorder
from tests.support import cli

WHOLE = {"choices": [{"message": {"content": "a b"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 2}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    upstream = Server()
    with recorder(f"{upstream.url}/gateway", tmp_path_factory.mktemp("record") / "calls.jsonl") as proxy:
        yield upstream, proxy
    upstream.close()


@pytest.fixture
def upstream(pair):
    pair[0].script, pair[0].on_get, pair[0].requests, pair[0].gets = Exchange.stream, None, [], []
    return pair[0]


@pytest.fixture
def proxy(pair):
    return pair[1]


def test_bytes_and_headers_pass_unchanged_and_the_call_is_one_line(upstream, proxy):
    reply = b"HTTP/1.1 200 Fine\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nX-Odd: y\r\nTransfer-Encoding: chunked\r\n\r\n"
    events = b": ping\r\n\r\n" + delta(content="é") + delta("stop") + usage(7, 9) + DONE

    async def script(exchange):
        await exchange.write(reply)
        await exchange.end(events)

    upstream.script, body = script, json.dumps(CHAT, indent=3).encode()
    for _ in range(2):
        response = proxy.send(body, "/v1/chat/completions?a=%2F+b", {"X-Mine": "1", "X-Session-Id": "alice"})
        assert (response.reason, response.read()) == ("Fine", events)
    headers = [pair for pair in response.getheaders() if pair[0] not in ("Connection", "Transfer-Encoding")]
    assert headers == [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("X-Odd", "y")]
    seen = upstream.requests[1]
    assert (seen.raw, seen.path) == (body, "/gateway/v1/chat/completions?a=%2F+b")
    assert seen.headers.keys() == {"host", "content-length", "accept-encoding", "x-mine", "x-session-id"}
    first, line = proxy.take(2)
    assert (line["api"], line["request"], line["status"], line["error"]) == ("chat", CHAT, 200, None)
    assert (line["usage"]["input_tokens"], line["usage"]["output_tokens"], line["output_text"]) == (9, 7, None)
    assert line["start_unix_ns"] < line["first_byte_unix_ns"] <= line["end_unix_ns"]
    assert line["session"] == first["session"] not in (None, "alice")
    sample = json.loads(Path(__file__).with_name("recording-1-with-ids.jsonl").read_text().splitlines()[0])
    assert (sample.keys(), sample["usage"].keys()) == (line.keys(), line["usage"].keys())


def test_a_token_passes_before_the_next_is_made_and_a_client_that_leaves_cancels_the_call(upstream, proxy):
    cancelled = threading.Event()

    async def script(exchange):
        await exchange.write(HEAD)
        await exchange.chunk(delta(content="first"))
        while not exchange.writer.transport.get_protocol()._stream_reader.at_eof():
            await asyncio.sleep(0.01)
        cancelled.set()

    upstream.script = script
    with proxy.send() as response:
        assert b"first" in response.readline()
        assert not cancelled.is_set()
    assert cancelled.wait(60)
    [line] = proxy.take()
    assert (line["error"], line["output_text"]) == ("client_left", "first")


def test_errors_and_cut_replies_pass_as_such_and_nothing_is_retried(upstream, proxy):
    async def cut(exchange):
        await exchange.write(HEAD)
        await exchange.chunk(delta(content="x"))
        exchange.hang_up()

    async def drop(exchange):
        exchange.hang_up()

    upstream.script = lambda exchange: exchange.answer(429, b"slow down", "Retry-After: 3\r\n")
    response = proxy.send()
    assert (response.status, response.headers["Retry-After"], response.read()) == (429, "3", b"slow down")
    upstream.script = lambda exchange: exchange.play(event({"error": {"message": "oops"}}))
    assert b"oops" in proxy.send().read()
    upstream.script = cut
    with pytest.raises(IncompleteRead):
        proxy.send().read()
    upstream.script = upstream.on_get = drop
    assert proxy.send().status == proxy.send(None, "/v1/models", method="GET").status == 502
    assert (len(upstream.requests), len(upstream.gets)) == (4, 1)
    outcomes = [(line["status"], line["error"]) for line in proxy.take(4)]
    assert outcomes == [(429, None), (200, "reply_failed"), (200, "upstream_failed"), (None, "upstream_failed")]


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("br", "brotli"), ("zstd", "zstd")])
def test_compressed_bodies_pass_packed_and_are_recorded_unpacked(upstream, proxy, coding, pack):
    request = CHAT | {"stream": False}
    packed = [json.dumps(each).encode() for each in (request, WHOLE)]
    sent, reply = (pack(each) if callable(pack) else pa.compress(each, pack, asbytes=True) for each in packed)
    upstream.script = lambda exchange: exchange.answer(200, reply, f"Content-Encoding: {coding}\r\n")
    assert proxy.send(sent, headers={"Content-Encoding": coding}).read() == reply
    [line] = proxy.take()
    assert (upstream.requests[0].raw, line["request"], line["usage"]["output_tokens"]) == (sent, request, 2)


@pytest.mark.timed
def test_a_server_that_closes_after_each_stream_loses_no_call(upstream, proxy):
    async def script(exchange):
        await exchange.stream()
        await asyncio.sleep(0.01)
        exchange.hang_up()

    upstream.script = script
    assert all(proxy.send().read().endswith(DONE) for _ in range(10))
    assert [line["error"] for line in proxy.take(10)] == [None] * len(upstream.requests)


def test_other_routes_pass_unrecorded_and_only_to_the_upstream(upstream, proxy, serve):
    other, large = serve(), CHAT | {"user": "x" * 3_000_000}
    upstream.on_get = lambda exchange: exchange.answer(307, b"", f"Location: {other.url}/\r\n")
    for path in ("/health", "/gateway/health", f"{other.url}/health", "/v1/models"):
        assert proxy.send(None, path, {"Host": other.url.removeprefix("http://")}, "GET").status == 307
    assert [get.path for get in upstream.gets] == ["/gateway/health"] * 3 + ["/gateway/v1/models"]
    assert not other.gets
    proxy.send(path="/v1/messages/count_tokens").read()
    proxy.send(large, headers={"Expect": "100-continue"}).read()
    assert [line["request"] for line in proxy.take()] == [large] == [upstream.requests[1].body]


def test_no_credential_is_stored_and_a_schema_keeps_its_keys(upstream, proxy):
    key, cookie = "bearer-0123456789", "cookie-0123456789"
    tool = {"type": "function", "function": {"name": "get", "parameters": {"properties": {"key": {"enum": ["a"]}}}}}
    mcp = {"type": "mcp", "headers": {"Authorization": "mcp-secret"}}
    body = CHAT | {"api_key": "body-secret", "metadata": {"note": f"{key} {cookie}"}, "tools": [tool, mcp]}
    headers = {"Authorization": f"Bearer {key}", "Cookie": f"a=1; id={cookie}", "X-Api-Key": "header-secret"}
    proxy.send(body, "/v1/chat/completions?key=query-secret", headers).read()
    [line] = proxy.take()
    assert upstream.requests[0].body == body and upstream.requests[0].headers["cookie"] == headers["Cookie"]
    assert "-secret" not in json.dumps(line) and "0123456789" not in json.dumps(line)
    assert line["request"]["tools"][0] == tool and "api_key" not in line["request"]
    assert proxy.path.stat().st_mode & 0o777 == 0o600


def test_a_restart_goes_on_after_a_cut_line_and_a_full_disk_stops_only_the_recording(serve, tmp_path):
    server, path = serve(), tmp_path / "calls.jsonl"
    path.write_text('{"replay_recording": 1, "api": "ch')
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))}
    with recorder(server.url, path, **full) as proxy:
        assert all(proxy.send().read().endswith(DONE) for _ in range(4))
        said = proxy.stop()
    _, line, rest = path.read_text().split("\n")
    assert (json.loads(line)["request"], rest, path.stat().st_mode & 0o777) == (CHAT, "", 0o600)
    assert said.count("Recording has stopped") == 1 and "Not recorded (3)" in said and "Recorded 1 call " in said
    assert proxy.process.returncode == 1


def test_bad_usage_is_refused_and_touches_no_file(tmp_path):
    path = tmp_path / "notes.jsonl"
    path.write_text("precious")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = ["record", "--url", f"http://127.0.0.1:{port}", "--port"]
        assert "not a recording" in cli(*command, 0, "-o", path, expect=2).stderr
        assert "in use" in cli(*command, port, "-o", tmp_path / "new.jsonl", expect=2).stderr
    assert "own address" in cli(*command, port, "-o", tmp_path / "new.jsonl", expect=2).stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["precious"]


def converted(lines, folder, **keys):
    source = folder / "taken.jsonl"
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    recipe = {"tokenizer": "words", "traffic": [{"source": source} | keys]}
    return replay.load(replay.compile_trace(recipe, folder / "trace.parquet")).to_pylist()


def answering(*bodies):
    """A script that gives these bodies in turn."""
    left = list(bodies)
    return lambda exchange: exchange.answer(200, json.dumps(left.pop(0)).encode(), "Content-Type: application/json\r\n")


def response(id_, input_tokens, said="so it is"):
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]}]
    usage = {"input_tokens": input_tokens, "output_tokens": 3}
    return {"id": id_, "status": "completed", "output": output, "usage": usage}


def test_calls_that_go_on_from_a_stored_response_are_one_conversation_with_its_text(upstream, proxy, tmp_path):
    upstream.script = answering(response("r1", 2), response("r2", 7))
    proxy.send({"input": "is it"}, "/v1/responses").read()
    proxy.send({"input": "why so", "previous_response_id": "r1"}, "/v1/responses").read()
    first, second = converted(proxy.take(2), tmp_path)
    assert [message["content"] for message in second["messages"]] == ["is it", "so it is", "why so"]
    assert (first["session_id"], second["turn"]) == (second["session_id"], 1)


def test_a_call_in_the_background_lasts_until_it_is_seen_to_have_ended(upstream, proxy, tmp_path):
    queued = {"id": "r1", "status": "queued", "output": []}
    upstream.script, upstream.on_get = answering(queued), answering(queued, response("r1", 2))
    proxy.send({"input": "is it", "background": True}, "/v1/responses").read()
    [accepted] = proxy.take()
    for _ in range(2):
        proxy.send(None, "/v1/responses/r1", method="GET").read()
    [ended] = proxy.take()
    assert (accepted["error"], ended["error"], ended["start_unix_ns"]) == (None, None, accepted["start_unix_ns"])
    assert [row["output_tokens"] for row in converted([accepted, ended], tmp_path)] == [3]


def test_a_compaction_is_a_call(upstream, proxy):
    upstream.script = answering({"id": "c", "output": [], "usage": {"input_tokens": 9, "output_tokens": 5}})
    proxy.send({"input": "all so far"}, "/v1/responses/compact").read()
    [line] = proxy.take()
    assert (line["api"], line["error"], line["usage"]["output_tokens"]) == ("responses", None, 5)


def test_a_refusal_and_its_retry_can_be_told(upstream, proxy):
    upstream.script = lambda exchange: exchange.answer(429, b"slow down")
    for attempt in "01":
        proxy.send(headers={"X-Stainless-Retry-Count": attempt}).read()
    assert sorted((line["status"], line["retry"]) for line in proxy.take(2)) == [(429, 0), (429, 1)]


def test_a_prompt_that_holds_a_cookies_value_stays_as_it_is(upstream, proxy):
    body = CHAT | {"messages": [{"role": "user", "content": "open the quarterly-report"}]}
    proxy.send(body, headers={"Cookie": "page=quarterly-report"}).read()
    assert proxy.take()[0]["request"] == body


@pytest.mark.parametrize(("coding", "codec"), [("gzip", "gzip"), ("br", "brotli"), ("zstd", "zstd")])
def test_a_packed_stream_that_its_client_leaves_at_the_last_event_is_recorded(upstream, proxy, coding, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as packer:
        packer.write(delta(content="a") + delta("stop") + usage(7, 9) + DONE)
        packer.flush()
        flushed = sink.tell()
    unfinished = sink.getvalue().to_pybytes()[:flushed]

    async def script(exchange):
        await exchange.write(HEAD.replace(b"\r\n\r\n", f"\r\nContent-Encoding: {coding}\r\n\r\n".encode()))
        await exchange.chunk(unfinished)
        while not exchange.writer.transport.get_protocol()._stream_reader.at_eof():
            await asyncio.sleep(0.01)

    upstream.script = script
    with proxy.send() as reply:
        assert reply.read(len(unfinished)) == unfinished
    [line] = proxy.take()
    assert (line["error"], line["usage"]["output_tokens"]) == (None, 7)


def test_an_old_client_sees_a_stream_end_and_a_websocket_is_turned_away_at_once(upstream, proxy):
    body, port = json.dumps(CHAT), int(proxy.url.rpartition(":")[2])
    head = f"POST /v1/chat/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client, client.makefile("rb") as reply:
        client.sendall((head + body).encode())
        assert reply.read().endswith(DONE)
    proxy.take()
    assert proxy.send(None, "/v1/responses", {"Upgrade": "websocket", "Connection": "Upgrade"}, "GET").status == 426
    assert not upstream.gets


def test_a_file_that_was_deleted_is_no_recording_and_other_work_is_mentioned(serve, tmp_path):
    with recorder(serve().url, tmp_path / "calls.jsonl") as proxy:
        proxy.send().read()
        proxy.take()
        proxy.send(path="/v1/images/generations").read()
        proxy.path.unlink()
        said = proxy.stop()
    assert "was deleted" in said and "Recorded 0 calls" in said and "POST to /images/generations" in said
    assert proxy.process.returncode == 1


@pytest.mark.slow
def test_large_calls_that_end_together_are_all_recorded_and_read(serve, tmp_path):
    def with_image(megabytes):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * megabytes * 10**6}}
        return json.dumps(CHAT | {"messages": [{"role": "user", "content": [image]}]}).encode()

    with recorder(serve().url, tmp_path / "calls.jsonl") as proxy:
        replies = [proxy.send(body) for body in [with_image(36), *[with_image(10)] * 30]]
        assert all(reply.read().endswith(DONE) for reply in replies)
        assert "Recorded 31 calls" in proxy.stop()
    with proxy.path.open() as file:
        largest = max(file, key=len)
    assert len(converted([json.loads(largest)], tmp_path)) == 1
