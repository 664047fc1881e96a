"""The contract that both transports keep, judged by the server's record."""

import asyncio
import itertools
import socket
import ssl
import time

import pytest
import trustme

import replay
from tests.mock import DONE, HEAD, delta, event, usage
from tests.support import cli, every, metadata_of, warnings_of

MS = 1_000_000
END = delta("stop") + DONE


@pytest.fixture
def one(serve, trace_of, run, transport):
    """The row that one request leaves, when the server answers by a script, or plays these steps."""

    def one(*steps, output_tokens=3, **options):
        server = serve(steps[0] if steps and callable(steps[0]) else lambda x: x.play(*steps))
        [row] = run(trace_of(1, output_tokens=output_tokens), server, transport=transport, save_text=True, **options)
        assert len(server.requests) == 1
        return row

    return one


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_each_row_is_sent_once_and_its_times_are_in_order(serve, trace_of, run, transport, endpoint):
    server = serve(lambda x: x.stream(0.02, 0.01))
    rows = run(trace_of(arrival_ns=every(0.01, 10)), server, transport=transport, endpoint=endpoint)
    assert server.ids == list(range(10))
    assert {r.path for r in server.requests} == {"/v1/chat/completions" if endpoint == "chat" else "/v1/completions"}
    assert {r.headers["accept-encoding"] for r in server.requests} == {"identity"}
    assert f"{metadata_of(run.path)['run_id']}-0" in {r.headers["x-request-id"] for r in server.requests}
    assert metadata_of(run.path)["client"]["transport"] == transport
    for row in rows:
        stages = [
            row[f"{n}_ns"] for n in ("scheduled", "released", "started", "sent", "first_token", "last_token", "end")
        ]
        assert stages == sorted(stages)
        assert row["scheduled_ns"] == row["arrival_ns"]
        assert row["first_token_ns"] - row["sent_ns"] >= 20 * MS
        assert (row["status"], row["server_output_tokens"], len(row["chunk_ns"])) == ("ok", 3, 3)


def test_both_transports_send_the_same_bytes(serve, trace_of, run):
    servers = {name: serve() for name in ("kernel", "aiohttp")}
    for name, server in servers.items():
        run(trace_of(messages=[[{"role": "user", "content": 'é "q"\n😀'}]]), server, transport=name, fresh_cache=False)
    assert servers["kernel"].requests[0].raw == servers["aiohttp"].requests[0].raw


def test_a_stream_sent_byte_by_byte_gives_the_same_reply(one):
    stream = (delta(content="héllo ") + delta(content="😀") + usage(2) + END).replace(b"\n", b"\r\n")
    row = one(*itertools.chain.from_iterable((bytes([byte]), 0.0005) for byte in stream))
    assert (row["status"], row["output_text"], len(row["chunk_ns"])) == ("ok", "héllo 😀", 2)


def test_an_event_of_two_megabytes_parses(one):
    assert one(delta(content="x" * 2_000_000), END)["output_text"] == "x" * 2_000_000


def test_a_prompt_of_several_megabytes_arrives_whole(serve, trace_of, run, transport):
    server, text = serve(), "word " * 2_000_000
    [row] = run(trace_of(messages=[[{"role": "user", "content": text}]]), server, transport=transport)
    assert row["status"] == "ok"
    assert server.requests[0].body["messages"][0]["content"].endswith(text)


def test_an_endless_line_fails_at_the_stated_cap(one):
    row = one(b"data: ", *[b"x" * (1 << 20)] * 64)
    assert row["status"] == "stream_error"
    assert "16 MiB" in row["error"]


@pytest.mark.parametrize(
    "first",
    [{"reasoning": "hm"}, {"reasoning_content": "hm"}, {"tool_calls": [{"function": {"name": "f", "arguments": ""}}]}],
)
def test_the_first_token_is_the_first_output_of_any_kind_but_not_a_role(one, first):
    row = one(delta(role="assistant", content=""), 0.1, delta(**first), 0.05, delta(content="hi"), END)
    assert len(row["chunk_ns"]) == 2
    assert row["first_token_ns"] == row["chunk_ns"][0] >= row["sent_ns"] + 100 * MS


def test_tokens_are_the_servers_count_not_the_events(one, run):
    one(*itertools.chain(*[(delta(content="a b c d"), 0.02)] * 10), usage(40), END, output_tokens=40)
    assert replay.summarize(run.path)["total_output_tokens"] == 40


def test_a_short_reply_without_usage_is_never_given_the_length_asked(one, run):
    row = one(*[delta(content="a")] * 24, END, output_tokens=512)
    assert row["server_output_tokens"] is None
    assert replay.summarize(run.path)["total_output_tokens"] == 24
    assert "no_usage" in warnings_of(run.path)


async def cut_off(x):
    await x.write(HEAD)
    await x.chunk(delta(content="a"))
    await asyncio.sleep(0.05)
    x.hang_up()


async def say_nothing(x):
    x.hang_up()


@pytest.mark.parametrize(
    ("script", "status", "kept"),
    [
        (lambda x: x.play(delta(content="a"), event({"error": {"message": "OOM"}}), DONE), "stream_error", "OOM"),
        (lambda x: x.play(END[: -len(DONE)], b"event: error\ndata: late\n\n"), "stream_error", "late"),
        (lambda x: x.answer(200, b"<html>Sign in</html>"), "stream_error", "Sign in"),
        (lambda x: x.answer(200, {"error": "quota"}), "stream_error", "quota"),
        (lambda x: x.answer(200, b""), "stream_error", "no finish reason"),
        (lambda x: x.play(delta(content="a")), "stream_error", "no finish reason"),
        (lambda x: x.play(b"data: {broken\n\n", END), "stream_error", "{broken"),
        (cut_off, "stream_error", "no finish reason"),
        (say_nothing, "stream_error", "no HTTP answer"),
        (lambda x: x.write(b"SSH-2.0-OpenSSH\r\n"), "stream_error", "no HTTP answer"),
        (lambda x: x.answer(500, {"error": {"message": "boom"}}), "http_error", "HTTP 500: boom"),
        (lambda x: x.answer(502, b"x" * 1_000_000), "http_error", "HTTP 502: xxx"),
        (lambda x: x.answer(302, b"", "Location: /elsewhere\r\n"), "http_error", "redirect to /elsewhere"),
    ],
)  # fmt: skip
def test_a_bad_answer_fails_and_keeps_its_message(one, script, status, kept):
    row = one(script)
    assert row["status"] == status
    assert kept in row["error"]
    assert len(row["error"]) <= 1000


async def until_close(x):
    await x.write(b"HTTP/1.0 200 OK\r\n\r\n" + delta(content="a") + delta("stop"))
    x.hang_up()


async def interim_answer(x):
    await x.write(b"HTTP/1.1 103 Early Hints\r\n\r\n")
    await x.play(delta(content="a"), END)


async def cut_after_finishing(x):
    await x.write(HEAD)
    await x.chunk(delta("stop", content="a"))
    await asyncio.sleep(0.05)
    x.hang_up()


@pytest.mark.parametrize(
    "script",
    [
        until_close,
        interim_answer,
        cut_after_finishing,
        lambda x: x.answer(200, delta(content="a") + b"data: [DONE]"),
        lambda x: x.play(delta(content="a"), DONE, 600),
    ],
)
def test_a_reply_with_a_finish_reason_or_done_is_ok_however_it_ends(one, script):
    row = one(script)
    assert (row["status"], row["output_text"]) == ("ok", "a")


def test_pings_do_not_reset_the_timeout(one):
    row = one(*[b": ping\n\n", delta(role="assistant"), 0.05] * 400, timeout_s=0.3)
    assert row["status"] == "timeout"
    assert row["end_ns"] - row["started_ns"] >= 300 * MS


def test_a_stream_far_longer_than_the_timeout_meets_none(one):
    assert one(*[delta(content="a"), 0.1] * 17, END, timeout_s=0.8)["status"] == "ok"


@pytest.mark.slow
def test_a_keep_alive_server_needs_few_connections_and_gets_no_cookies(serve, trace_of, run, transport):
    async def script(x):
        await asyncio.sleep(0.003)
        await x.answer(200, delta(content="a") + END, "Set-Cookie: a=b\r\n")

    server = serve(script)
    run(trace_of(1000), server, transport=transport, concurrency=1)
    assert server.ids == list(range(1000))
    assert len({r.connection for r in server.requests}) <= 48
    assert not any("cookie" in r.headers for r in server.requests)


@pytest.mark.parametrize("delay_s", [0, 0.02])
@pytest.mark.timed  # a server that closes late is taken for one that keeps connections open
def test_a_server_that_closes_after_each_stream_costs_no_request(serve, trace_of, run, transport, delay_s):
    async def script(x):
        await x.stream(0.002)
        await asyncio.sleep(delay_s)
        x.hang_up()

    server = serve(script)
    rows = run(trace_of(200), server, transport=transport, concurrency=2)
    assert {row["status"] for row in rows} == {"ok"}
    assert server.ids == list(range(200))


@pytest.mark.slow
@pytest.mark.timed
def test_idle_connections_are_retired_before_a_server_would_close_them(serve, trace_of, run, transport):
    server = serve(idle=5)
    rows = run(trace_of(arrival_ns=[0, 600 * MS, 3200 * MS]), server, transport=transport)
    assert {row["status"] for row in rows} == {"ok"}
    first, second, third = (r.connection for r in server.requests)
    assert first == second != third


def test_three_hundred_streams_can_be_open_at_once(serve, trace_of, run, transport):
    async def script(x):
        while len(server.requests) < 300:
            await asyncio.sleep(0.05)
        await x.stream()

    server = serve(script)
    assert {row["status"] for row in run(trace_of(300), server, transport=transport, timeout_s=30)} == {"ok"}


@pytest.mark.timed
def test_a_server_that_dies_and_returns_costs_only_what_it_dropped(serve, trace_of, run, transport):
    async def script(x):
        if x.request_id == 5:
            asyncio.get_running_loop().run_in_executor(None, restart)
        await x.stream(0.1)

    def restart():
        server.die()
        time.sleep(0.4)
        server.start()

    server = serve(script)
    rows = run(trace_of(arrival_ns=every(0.05, 26)), server, transport=transport)
    answered = {r.request_id for r in server.requests if r.ended_ns}
    assert {row["request_id"] for row in rows if row["status"] == "ok"} == answered >= {0, *range(20, 26)}
    assert "connect_error" in {row["status"] for row in rows}
    assert len(set(server.ids)) == len(server.ids)
    assert all(row["started_ns"] - row["arrival_ns"] < 300 * MS for row in rows)


@pytest.fixture
def https(serve, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return serve(lambda x: x.stream(0.02, 0.02), tls=context), str(tmp_path / "ca.pem")


def test_https_works_with_an_authority_or_without_checks(https, trace_of, run, transport):
    server, authority = https
    long = [[{"role": "user", "content": "word " * 50_000}]] * 8
    for options in ({"ca_cert": authority}, {"insecure": True}):
        rows = run(trace_of(messages=long), server, transport=transport, concurrency=2, **options)
        assert {(row["status"], row["server_input_tokens"]) for row in rows} == {("ok", 50_004)}  # with the salt
    assert len({r.connection for r in server.requests}) < 16
    with pytest.raises(replay.ReplayError, match="--ca-cert"):
        run(trace_of(1), server, transport=transport)


def test_ipv6_works(serve, trace_of, run, transport):
    try:
        server = serve(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert run(trace_of(1), server, transport=transport)[0]["status"] == "ok"
    assert server.requests[0].headers["host"] == f"[::1]:{server.port}"


def test_a_name_whose_first_address_is_dead_reaches_the_next(serve, trace_of, tmp_path, monkeypatch):
    def lookup(_, *args, real=socket.getaddrinfo, **options):
        return real("127.0.0.2", *args, **options) + real("127.0.0.1", *args, **options)

    server = serve()
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    url, env = f"http://two.test:{server.port}", {"no_proxy": "*"}
    with socket.socket() as dead:
        dead.bind(("127.0.0.2", server.port))
        cli("run", trace_of(5), "--url", url, "-o", tmp_path / "r.parquet", "--transport", "kernel", env=env)
    assert server.ids == list(range(5))


def test_with_a_proxy_auto_picks_aiohttp_and_records_it(serve, trace_of, tmp_path):
    proxy, server, result = serve(), serve(), tmp_path / "r.parquet"
    env = {"http_proxy": proxy.url.replace("//", "//user:proxy-secret@"), "no_proxy": ""}
    done = cli("run", trace_of(2), "--url", server.url, "-o", result, env=env)
    assert [r.path for r in proxy.requests] == [f"{server.url}/v1/chat/completions"] * 2
    assert "proxy-authorization" in proxy.requests[0].headers
    assert not server.requests + server.gets
    assert metadata_of(result)["client"]["transport"] == "aiohttp"
    assert "proxy-secret" not in done.stderr + done.stdout + str(metadata_of(result))
