"""The headers that a trace gives some of its rows, with the values of the variables that they name."""

import os
from dataclasses import dataclass

import msgspec

from replay.errors import InputError
from replay.trace.read import TraceFile
from replay.trace.schema import TENANT_HEADERS
from replay.wire.target import HEADER_VALUE
from replay.wire.tenants import check_headers, filled_in, variables_in

_MOST_TENANTS = 10_000  # every worker gets all their headers before the run


@dataclass(frozen=True, repr=False)
class Tenants:
    numbers: dict[str | None, int]  # by a row's `tenant_headers`; 0 for one that has none
    headers: list[dict[str, str]]  # by number, as they are sent
    variables: dict[str, str]


def tenants_of(trace: TraceFile) -> Tenants:
    texts: dict[str | None, None] = {None: None}
    for batch in trace.batches([TENANT_HEADERS.name]) if TENANT_HEADERS.name in trace.columns else ():
        texts |= dict.fromkeys(batch[TENANT_HEADERS.name].unique().to_pylist())
        if len(texts) > _MOST_TENANTS:
            raise InputError(f"{trace.path} has over {_MOST_TENANTS:,} sets of `{TENANT_HEADERS.name}`. Use fewer.")
    stored = [_checked(trace, text) for text in texts]
    variables = {name: _value_of(trace, name) for headers in stored for name in variables_in(headers)}
    numbers = {text: number for number, text in enumerate(texts)}
    return Tenants(numbers, [filled_in(headers, variables) for headers in stored], variables)


def _checked(trace: TraceFile, text: str | None) -> dict[str, str]:
    place = f"{trace.path}, column `{TENANT_HEADERS.name}`"
    try:
        headers = msgspec.json.decode(text or "{}", type=dict[str, str])
        check_headers(headers)
    except msgspec.DecodeError:
        raise InputError(f"{place}: a value is not a JSON object of strings. Mend it, or make it null.") from None
    except InputError as error:
        raise InputError(f"{place}: {error.message}") from None
    return headers


def _value_of(trace: TraceFile, name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise InputError(f"The headers of {trace.path} need the variable {name}, which is not set. Set it.")
    if not HEADER_VALUE.fullmatch(value):
        raise InputError(f"The variable {name} holds a line break or a non-ASCII character. Remove it.")
    return value
