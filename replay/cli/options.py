"""The flags that `run`, `ab` and `sweep` share."""

import json
from typing import Annotated, Any

from replay.cli.flags import option
from replay.errors import InputError
from replay.settings import DEFAULT_TIMEOUT_S, Load, Settings
from replay.wire.engines import ENGINES

_LOAD, _REQUESTS, _SERVER, _CLIENT = "Load (default: the trace's own times)", "Requests", "Server", "Client"


def load_flags(
    rate: Annotated[
        float | None, option(_LOAD, "R", "Rescale arrivals to R requests a second.", "--rate", "--request-rate")
    ] = None,
    speed: Annotated[float | None, option(_LOAD, "X", "Play arrivals X times as fast.")] = None,
    max_in_flight: Annotated[int | None, option(_LOAD, "N", "Hold requests back while N are in flight.")] = None,
    concurrency: Annotated[int | None, option(_LOAD, "N", "A closed loop of N users; arrivals are ignored.")] = None,
    duration: Annotated[float | None, option(_LOAD, "S", "Stop sending after S seconds.")] = None,
) -> Load:
    return Load(concurrency, max_in_flight, rate, speed, duration)


def settings_flags(
    model: Annotated[str | None, option(_REQUESTS, "NAME", "Default: the server's only model.")] = None,
    endpoint: Annotated[str | None, option(_REQUESTS, "API", "chat or completions. Default: each row's.")] = None,
    force_length: Annotated[bool, option(_REQUESTS, "", "Make replies as long as the trace says.")] = True,
    extra_body: Annotated[str | None, option(_REQUESTS, "JSON", "More body fields; null removes one.")] = None,
    header: Annotated[list[str] | None, option(_REQUESTS, "'NAME: VALUE'", "One more header; repeatable.")] = None,
    salt: Annotated[str | None, option(_REQUESTS, "TEXT", "Put TEXT before each conversation.")] = None,
    warmup: Annotated[int, option(_REQUESTS, "N", "First send N other prompts, outside all figures.")] = 0,
    save_text: Annotated[bool, option(_REQUESTS, "", "Store the generated text.", "--save-text")] = False,
    engine: Annotated[str | None, option(_SERVER, "NAME", f"{', '.join(ENGINES)}. Default: detected.")] = None,
    wait: Annotated[float, option(_SERVER, "S", "Wait up to S seconds for it to start.")] = 0,
    timeout: Annotated[
        float, option(_SERVER, "S", "The longest wait for a request's next token.", show_default=True)
    ] = DEFAULT_TIMEOUT_S,
    no_check: Annotated[bool, option(_SERVER, "", "Skip the checks of the model and context.", "--no-check")] = False,
    server_metrics: Annotated[bool, option(_SERVER, "", "Store its Prometheus gauges.", "--server-metrics")] = False,
    ca_cert: Annotated[str | None, option(_SERVER, "FILE", "Trust this certificate authority (PEM).")] = None,
    insecure: Annotated[bool, option(_SERVER, "", "Do not verify its certificate.", "--insecure")] = False,
    workers: Annotated[int | None, option(_CLIENT, "N", "Processes that send. Default: as the load needs.")] = None,
    ray: Annotated[str | None, option(_CLIENT, "ADDRESS", "Run them on a Ray cluster; `local` starts one.")] = None,
    transport: Annotated[str, option(_CLIENT, "NAME", "auto, kernel (Linux; exact) or aiohttp.")] = "auto",
) -> Settings:
    return Settings(
        model=model,
        endpoint=endpoint,
        engine=engine,
        force_length=force_length,
        extra_body=_json_object(extra_body) if extra_body else {},
        headers=dict(map(_header, header or ())),
        salt=salt,
        warmup=warmup,
        timeout_s=timeout,
        wait_s=wait,
        check=not no_check,
        save_text=save_text,
        server_metrics=server_metrics,
        transport=transport,
        ca_cert=ca_cert,
        insecure=insecure,
        workers=workers,
        ray=ray,
    )


# Neither message repeats its input, which may hold a key.


def _json_object(text: str) -> dict[str, Any]:
    example = """Write it like --extra-body '{"top_p": 0.9}'."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not JSON ({error}). {example}") from None
    if not isinstance(value, dict):
        raise InputError(f"--extra-body is not a JSON object. {example}")
    return value


def _header(text: str) -> tuple[str, str]:
    at = min((index for index in map(text.find, ":=") if index > 0), default=0)
    if not at:
        raise InputError("A --header lacks its name or its colon. Write it like --header 'X-Team: search'.")
    return text[:at].strip(), text[at + 1 :].strip()
