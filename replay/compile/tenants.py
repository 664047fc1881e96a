"""What a class of traffic adds to each of its requests: headers, and fields of the body."""

import json
from collections.abc import Mapping
from typing import Any

from replay.errors import InputError, setting
from replay.secrets import without_secrets
from replay.settings import Settings
from replay.wire.tenants import VARIABLE_NAME, check_headers

_OWN_KEYS = {  # fields that a key of the class sets
    "model": "model",
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"), "output_tokens"),
}


def check_tenant(headers: Mapping[str, str | int], api_key_env: str | None, extra_body: Mapping[str, Any]) -> None:
    if api_key_env is not None:
        if not (VARIABLE_NAME.fullmatch(api_key_env) and api_key_env.isupper()):  # else it may be the key itself
            raise InputError(f"{setting('api_key_env')} must be a variable's name in capitals, not the key itself.")
        if "authorization" in map(str.lower, headers):
            raise InputError(f"{setting('api_key_env')} and the header Authorization both give the key. Keep one.")
    check_headers(_as_text(headers))
    Settings(extra_body=extra_body)  # for its refusals
    for field, key in _OWN_KEYS.items():
        if field in extra_body:
            raise InputError(f"{setting('extra_body')} cannot set `{field}`. Use the class's {setting(key)}.")
    _, doubted = without_secrets(extra_body)
    doubted += [name for name, value in extra_body.items() if "${" in json.dumps(value)]
    if doubted:
        raise InputError(
            f"`{doubted[0]}` in {setting('extra_body')} may be a secret, which a trace must not store, and only "
            "headers can name a variable. Send it in a header, or give it to the run with --extra-body."
        )


def stored_headers(headers: Mapping[str, str | int], api_key_env: str | None) -> str | None:
    """As a trace holds them."""
    key = {"Authorization": f"Bearer ${{{api_key_env}}}"} if api_key_env else {}
    return _as_json(_as_text(headers) | key) if headers or key else None


def with_fields(extra: str | None, extra_body: Mapping[str, Any]) -> str:
    """A row's further fields, with those of its class laid over them."""
    return _as_json(json.loads(extra or "{}") | dict(extra_body))


def _as_text(headers: Mapping[str, str | int]) -> dict[str, str]:
    return {name: str(value) for name, value in headers.items()}


def _as_json(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
