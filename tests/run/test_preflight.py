"""What is found out before the first request, and what each engine is then sent."""

import json
import resource
import shlex
import socket
import threading

import pytest

import replay
from tests.support import cli, every, metadata_of


@pytest.fixture
def command(tmp_path):
    def command(trace, server, *flags, **options):
        return cli(
            "run", trace, "--url", getattr(server, "url", server), "-o", tmp_path / "r.parquet", *flags, **options
        )

    return command


def leftovers(folder):
    return [path.name for path in folder.iterdir() if not path.name.startswith("trace")]


def test_an_unreachable_server_gets_one_message_and_leaves_no_file(command, trace_of, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = command(trace_of(1), f"http://me:hunter22@127.0.0.1:{closed.getsockname()[1]}", expect=1)
    assert "Connection refused" in done.stderr and "--wait" in done.stderr
    assert "hunter22" not in done.stderr
    assert not leftovers(tmp_path)


def test_wait_waits_for_a_server_that_is_starting_and_then_for_its_model(serve, trace_of, run):
    dynamo = {"id": "m", "owned_by": "nvidia", "context_window": 0}
    answers = [(503, b"loading"), (200, {"data": []}), (200, {"data": [dynamo]})]
    server = serve(on_get=lambda x: x.answer(*answers.pop(0)))
    server.die()
    threading.Timer(0.5, server.start).start()
    assert run(trace_of(1), server, wait_s=30, server_metrics=False)[0]["status"] == "ok"
    assert (server.requests[0].body["model"], metadata_of(run.path)["server"]["engine"]) == ("m", "dynamo")


def test_a_server_that_never_lists_a_model_is_not_taken_for_ready(serve, trace_of, run):
    server = serve(models=[])
    with pytest.raises(replay.ReplayError, match=r"lists no model after 0\.1 s"):
        run(trace_of(1), server, wait_s=0.1, model="m")
    assert not server.requests


def test_a_gateway_that_speaks_only_http2_is_not_said_to_be_down(serve, trace_of, run):
    async def settings_frame(x):
        await x.write(b"\0\0\x06\x04\0\0\0\0\0\0\x03\0\0\0\x80")
        x.hang_up()

    with pytest.raises(replay.ReplayError, match=r"only HTTP/2\. replay speaks HTTP/1\.1"):
        run(trace_of(1), serve(on_get=settings_frame), wait_s=5)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--concurrency", "0"], "--concurrency is 0"),
        (["--rate", "nan"], "--rate is nan"),
        (["--rate", "1e-30"], "decades"),
        (["--rate", "1", "--speed", "2"], "one of them"),
        (["--rate", "1", "--concurrency", "2"], "closed loop"),
        (["--extra-body", "{a"], "not JSON"),
        (["--extra-body", '{"a": NaN}'], "as JSON"),
        (["--extra-body", '{"stream": false}'], "`stream`"),
        (["--header", "nonsense"], "colon"),
        (["--header", "A: b\r\nC: d"], "line break"),
        (["--engine", "v8"], "vllm, sglang"),
        (["--max-error-rate", "5"], "5%"),
        (["--ca-cert", "missing.pem"], "missing.pem"),
        (["--url", "ftp://x"], "URL is not valid"),
        (["--url", "http://127.0.0.1:1/?\udcff"], "URL is not valid"),
        (["--model", "nope"], "only m"),
        (["-o", "/dev/null/r.parquet"], "Cannot write"),
    ],
)
def test_bad_usage_is_refused_before_any_request(command, serve, trace_of, tmp_path, flags, said):
    server = serve()
    assert said in command(trace_of(2), server, *flags, expect=2).stderr
    assert not server.requests + leftovers(tmp_path)


def test_not_even_force_puts_a_result_in_its_traces_place(command, serve, trace_of):
    server, trace = serve(), trace_of(1)
    before = trace.read_bytes()
    assert "is also the input" in command(trace, server, "-o", trace, "--force", expect=2).stderr
    assert trace.read_bytes() == before and not server.requests


def test_a_result_is_replaced_only_with_force(command, serve, trace_of, tmp_path):
    server = serve()
    (tmp_path / "r.parquet").write_text("precious")
    assert "--force" in command(trace_of(1), server, expect=2).stderr
    assert (tmp_path / "r.parquet").read_text() == "precious"
    command(trace_of(1), server, "--force")
    assert len(server.requests) == 1
    assert leftovers(tmp_path) == ["r.parquet"]


def test_the_model_is_the_only_one_or_must_be_chosen(serve, trace_of, run):
    with pytest.raises(replay.InputError, match="several models: a, b"):
        run(trace_of(1), serve(models=[{"id": "a"}, {"id": "b"}]))
    server = serve(models=[{"id": "base"}, {"id": "lora", "parent": "base"}])
    run(trace_of(model=[None, "lora"]), server, concurrency=1)
    assert [r.body["model"] for r in server.requests] == ["base", "lora"]
    with pytest.raises(replay.InputError, match="no model 'gone'"):
        run(trace_of(model=["gone"]), server)
    assert run(trace_of(model=["gone"]), server, check=False)[0]["status"] == "ok"


@pytest.mark.parametrize("answer", [(404, b"no"), (200, b"<html>"), (200, {"data": [1, {"id": None}]})])
def test_a_server_without_a_model_list_works(serve, trace_of, run, answer):
    server = serve(on_get=lambda x: x.answer(*answer))
    assert run(trace_of(1), server, model="mine")[0]["status"] == "ok"
    assert server.requests[0].body["model"] == "mine"


def test_a_prefix_and_a_query_are_kept(serve, trace_of, run, transport):
    server = serve()
    run(trace_of(1), f"{server.url}/gateway/v1/?x=1", engine="vllm", transport=transport)
    assert [r.path for r in server.gets + server.requests] == [
        "/gateway/v1/models?x=1",
        "/gateway/metrics?x=1",
        "/gateway/v1/metrics?x=1",
        "/gateway/v1/chat/completions?x=1",
    ]


def test_a_redirect_is_not_followed(serve, trace_of, run):
    other = serve()
    with pytest.raises(replay.ReplayError, match="not followed"):
        run(trace_of(1), serve(on_get=lambda x: x.answer(307, b"", f"Location: {other.url}/v1/models\r\n")))
    assert not other.gets


def test_a_trace_beyond_the_context_is_refused_with_a_command_that_mends_it(command, serve, trace_of, tmp_path):
    server = serve(models=[{"id": "m", "max_model_len": 100}])
    said = command(trace_of(output_tokens=[5, 97, 200, 5]), server, expect=2).stderr
    assert "2 of the 4 requests" in said
    assert not server.requests
    _, *arguments = shlex.split(said.strip().splitlines()[-1])
    cli(*arguments)
    command(arguments[arguments.index("-o") + 1], server)
    assert [r.body["max_tokens"] for r in server.requests] == [5, 5]


@pytest.mark.slow
def test_a_soft_file_limit_is_raised_and_a_hard_one_is_blamed_on_the_client(command, serve, trace_of, transport):
    def limited(hard):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))}

    server, flags = serve(lambda x: x.stream(1.5)), ["--force", "--transport", transport]
    command(trace_of(300), server, *flags, **limited(1024))
    assert server.ids == list(range(300))
    assert "the client may open only 256" in command(trace_of(300), server, *flags, **limited(256), expect=2).stderr
    done = command(trace_of(arrival_ns=every(0.001, 300)), server, *flags, "--json", **limited(256), expect=1)
    assert set(json.loads(done.stdout)["statuses"]) == {"ok", "client_error"}


def test_a_server_that_refuses_the_first_requests_stops_the_run(command, serve, trace_of, tmp_path, transport):
    server = serve(lambda x: x.answer(422, {"detail": "Unexpected fields in the request: {'ignore_eos'}"}))
    done = command(trace_of(arrival_ns=every(0.01, 10) + [10**12] * 90), server, "--transport", transport, expect=1)
    assert "Unexpected fields" in done.stderr and "--no-force-length" in done.stderr
    statuses = replay.load(tmp_path / "r.parquet")["status"].to_pylist()
    assert statuses == ["http_error"] * 10 + ["unsent"] * 90 and len(server.requests) == 10


def test_when_every_request_fails_there_is_a_result_without_latencies(command, serve, trace_of):
    summary = json.loads(command(trace_of(5), serve(lambda x: x.answer(500, b"boom")), "--json", expect=1).stdout)
    assert (summary["completed"], summary["failed"], summary["mean_ttft_ms"]) == (0, 5, None)


def test_the_error_rate_sets_the_exit_code(command, serve, trace_of):
    server = serve(lambda x: x.answer(429, b"slow down") if x.request_id < 12 else x.stream())
    command(trace_of(40), server, "--concurrency", 1, expect=1)
    assert server.ids == list(range(40))
    command(trace_of(40), server, "--max-error-rate", "30%", "--force")


ALWAYS = {"model", "messages", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("model", "engine", "fields"),
    [
        ({"owned_by": "vllm"}, "vllm", "max_tokens temperature ignore_eos min_tokens cache_salt"),
        ({"owned_by": "sglang"}, "sglang", "max_tokens temperature ignore_eos min_tokens cache_salt"),
        ({"owned_by": "llamacpp"}, "llamacpp", "max_tokens temperature ignore_eos"),
        ({"owned_by": "tensorrt_llm"}, "trtllm", "max_tokens temperature ignore_eos min_tokens cache_salt"),
        ({"owned_by": "library"}, "ollama", "max_tokens temperature"),
        ({"owned_by": "local", "status": {"value": "loaded"}}, "transformers", "max_tokens temperature"),
        ({"owned_by": "org/m"}, "tgi", "max_tokens temperature"),
        ({"owned_by": "system", "id": "gpt-5"}, "openai", "max_completion_tokens"),
        ({}, "generic", "max_tokens temperature ignore_eos min_tokens"),
    ],
)
def test_each_engine_gets_its_own_fields_and_the_user_hears_what_it_cannot_do(
    serve, trace_of, run, caplog, model, engine, fields
):
    server = serve(models=[{"id": "org/m", **model}])
    run(trace_of(1), server)
    body = server.requests[0].body
    assert set(body) == ALWAYS | set(fields.split())
    assert body["model"] == ("tgi" if engine == "tgi" else model.get("id", "org/m"))
    assert metadata_of(run.path)["server"]["engine"] == engine
    assert ("cannot be forced" in caplog.text) == ("ignore_eos" not in fields)


def test_fresh_cache_salts_each_run_afresh_and_changes_nothing_else(serve, trace_of, run):
    server, trace = serve(models=[{"id": "m", "owned_by": "vllm"}]), trace_of(2)
    for fresh in (False, True, True):
        run(trace, server, engine="vLLM", fresh_cache=fresh, concurrency=1)
    bodies = [r.body for r in server.requests]
    salts = [body.pop("cache_salt", None) for body in bodies]
    assert bodies == bodies[:2] * 3
    assert salts[0] is None and salts[2] == salts[3] != salts[4] == salts[5]
    assert metadata_of(run.path)["server"]["fresh_cache"] == "cache_salt"


def test_secrets_reach_the_server_and_no_file_or_message(command, serve, trace_of, tmp_path, transport):
    def echo(x):
        message = f"\x1b[2J[red]bad {x.headers} {x.path} {x.raw}"
        return x.answer(400, {"error": {"message": message}}) if x.request_id else x.play(f"{message}\n".encode())

    server, secrets = serve(echo), ["sk-key/0123456789", "header-secret", "query-secret", "body-secret"]
    flags = ["--header", f"X-Api-Key: {secrets[1]}", "--extra-body", json.dumps({"api_key": secrets[3]})]
    url, env = f"{server.url}?key={secrets[2]}", {"OPENAI_API_KEY": secrets[0]}
    done = command(trace_of(2), url, *flags, "--transport", transport, env=env, expect=1)
    assert server.requests[0].headers["authorization"] == f"Bearer {secrets[0]}"
    table = replay.load(tmp_path / "r.parquet")
    everything = done.stdout + done.stderr + str(table.to_pylist()) + str(table.schema.metadata)
    assert "[red]bad" in done.stdout + done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    assert [secret for secret in secrets if secret in everything] == []


def test_a_refused_key_is_named_but_not_shown(command, serve, trace_of):
    server = serve(on_get=lambda x: x.answer(401, {"error": f"wrong: {x.headers['authorization']}"}))
    said = command(trace_of(1), server, env={"OPENAI_API_KEY": "sk-0123456789"}, expect=1).stderr
    assert "OPENAI_API_KEY" in said and "sk-0123456789" not in said


def test_a_key_that_is_a_common_word_changes_no_model_or_engine(command, serve, trace_of, tmp_path):
    server = serve(models=[{"id": "my-vllm-model", "owned_by": "vllm"}])
    done = command(trace_of(1), server, env={"OPENAI_API_KEY": "vllm"})
    assert server.requests[0].body["model"] == "my-vllm-model" and "cache_salt" in server.requests[0].body
    assert "my-vllm" not in done.stdout + done.stderr + json.dumps(metadata_of(tmp_path / "r.parquet"))


def test_a_model_flag_that_no_row_needs_is_not_reported_as_the_model(command, serve, trace_of, tmp_path):
    done = command(trace_of(2, model="m"), serve(), "--model", "nonesuch")
    assert "every row" in done.stderr and "nonesuch" not in done.stdout


def test_each_row_is_held_against_its_own_models_context(serve, trace_of, run):
    server = serve(models=[{"id": "small", "max_model_len": 100}, {"id": "large", "max_model_len": 1000}])
    with pytest.raises(replay.InputError, match=r"1 of the 2 requests .* 100 tokens"):
        run(trace_of(model=["small", "large"], input_tokens=500), server)
    assert not server.requests
    assert len(run(trace_of(model=["small", "large"], input_tokens=[50, 500]), server)) == 2


@pytest.mark.parametrize(("lengths", "some_fit"), [([50, 500], True), ([400, 500], False)])
def test_a_filter_is_offered_only_if_it_would_keep_a_request(serve, trace_of, run, lengths, some_fit):
    server = serve(models=[{"id": "m", "max_model_len": 200}])
    with pytest.raises(replay.InputError, match="--fit-context 200") as refusal:
        run(trace_of(input_tokens=lengths), server)
    assert ("--max-total-tokens" in str(refusal.value)) == some_fit


def test_an_overflow_that_names_the_limits_field_gets_the_cure_for_an_overflow(command, serve, trace_of):
    said = "'max_completion_tokens' is too large for a context of 64 tokens"
    server = serve(lambda exchange: exchange.answer(400, {"error": {"message": said}}))
    assert "--max-total-tokens" in command(trace_of(arrival_ns=[0] * 10 + [10**12]), server, expect=1).stderr
