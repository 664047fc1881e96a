"""A recipe: everything that decides a trace. docs/recipes.md says what each key means."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from replay import units
from replay.compile import draws
from replay.compile.conversation import WITHOUT_OUTPUT
from replay.compile.tenants import check_tenant
from replay.errors import InputError, setting
from replay.wire import APIS

MOST_CONVERSATIONS = 100_000_000  # far above real use: their times alone take 800 MB

Count = Annotated[int, Meta(ge=1, le=MOST_CONVERSATIONS)]
Limit = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Stage(_Table, frozen=True):
    seconds: Positive
    rate: float | tuple[float, float]  # constant, or a ramp's start and end

    @property
    def rates(self) -> tuple[float, float]:
        return self.rate if isinstance(self.rate, tuple) else (self.rate, self.rate)

    def __post_init__(self) -> None:
        # Not a `Meta`: one on a float in a union with a tuple corrupts memory in msgspec 0.23.
        if not all(0 <= rate <= 1e9 for rate in self.rates):
            raise ValueError("A rate must be from 0 to 1e9")


class Traffic(_Table, frozen=True):
    """One class of traffic: read from `source`, or else generated."""

    share: Positive | None = None
    tag: str | None = None
    model: str | None = None
    endpoint: str | None = None
    headers: dict[str, str | int] = {}
    api_key_env: str | None = None
    extra_body: dict[str, Any] = {}

    source: str | None = None
    format: str | None = None
    split: str | None = None
    config: str | None = None
    columns: dict[str, str] = {}
    encoding: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    block_tokens: Count | None = None
    lengths: Literal["whole", "added"] | None = None
    window: str | None = None
    skip_bad_rows: bool = False
    repeat: bool = False
    spread: bool = False
    anonymize: bool = False

    input_tokens: int | str | None = None
    output_tokens: int | str | None = None
    default_output_tokens: int | str | None = None
    with_template: bool = False
    fit_context: Annotated[int, Meta(ge=16, le=draws.MOST_TOKENS)] | None = None
    turns: int | str | None = None
    think_time: float | str | None = None
    max_pause: float | str | None = None
    prefix_tokens: int | str | None = None
    prefixes: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    prefix_pick: str | None = None
    text: str | None = None

    tool_steps: int | str | None = None
    tool_result_tokens: int | str | None = None
    tool_time: float | str | None = None
    subagents: int | str | None = None

    batch: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    images: Annotated[int, Meta(ge=1, le=64)] | None = None
    image_size: str | None = None
    image_pool: Count | None = None

    min_input_tokens: Limit | None = None
    max_input_tokens: Limit | None = None
    min_output_tokens: Limit | None = None
    max_output_tokens: Limit | None = None
    max_total_tokens: Limit | None = None

    @property
    def supplies_lengths(self) -> bool:
        """Whether a row that records no reply can be kept."""
        return bool(self.output_tokens or self.default_output_tokens)


class Recipe(_Table, frozen=True):
    traffic: Annotated[list[Traffic], Meta(min_length=1)]
    tokenizer: str | None = None
    seed: int = 0
    n: Count | None = None
    rate: Positive | None = None
    arrival: str | None = None
    stages: list[Stage] = []
    compact: bool | None = None  # None: as the sources' formats have it
    trust_remote_code: bool = False


_KEYS = {*Recipe.__struct_fields__, *Traffic.__struct_fields__, *Stage.__struct_fields__}
_READING = ("format", "split", "config", "columns", "encoding", "time_unit", "date_order", "block_tokens", "window")
_NEEDS = {  # keys that mean nothing without another
    **dict.fromkeys((*_READING, "lengths", "spread", "anonymize", "default_output_tokens"), "source"),
    **dict.fromkeys(("prefixes", "prefix_pick"), "prefix_tokens"),
    **dict.fromkeys(("tool_result_tokens", "tool_time", "subagents"), "tool_steps"),
    **dict.fromkeys(("image_size", "image_pool"), "images"),
    "tool_steps": "tool_result_tokens",
}
_CLASHES = (
    *(("source", key) for key in ("with_template", "tool_steps", "images")),
    *(("with_template", key) for key in ("tool_steps", "fit_context")),
    ("output_tokens", "default_output_tokens"),
)
_FILTER_INSTEAD = f"Remove {setting('input_tokens')}, or filter with {setting('max_input_tokens')}."
_DIST = "512, uniform:128,1024, normal:2048,1024 or lognormal:MEAN,SD, with an optional ,min=N,max=N"


_SYNTAX: dict[str, tuple[Callable[[Any], object], str]] = {
    "input_tokens": (draws.lengths, _DIST),
    "output_tokens": (draws.lengths, _DIST),
    "default_output_tokens": (draws.lengths, _DIST),
    "tool_result_tokens": (draws.lengths, _DIST),
    "tool_steps": (draws.counts, "a number, such as 3 or uniform:0,10"),
    "subagents": (draws.counts, "a number, such as 2 or uniform:0,3"),
    "tool_time": (draws.pauses_ms, "up to a day, such as 500ms or lognormal:1,2"),
    "max_pause": (lambda value: units.seconds(str(value)), "the longest think time, such as 10 or 1min"),
    "prefix_tokens": (draws.lengths, _DIST),
    "turns": (draws.lengths, "a number of turns, such as 3 or uniform:2,6"),
    "think_time": (draws.pauses_ms, "up to a day, such as 2, 500ms, uniform:1,5 or lognormal:10,5"),
    "prefix_pick": (draws.zipf_exponent, "even, zipf or zipf:EXPONENT"),
    "arrival": (draws.gap_variation, "poisson, constant or gamma:CV"),
    "window": (units.span_s, "START,END from the first request, such as 600,900 or 2h,3h"),
}


def checked_recipe(mapping: Mapping[str, Any]) -> Recipe:
    try:
        plain = json.dumps(dict(mapping), default=_plain, ensure_ascii=False).encode()
        recipe = msgspec.convert(json.loads(plain), Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(_explained(str(error))) from None
    except (ValueError, TypeError) as error:
        raise InputError(f"A name or value cannot be stored in the trace ({error}). Use plain UTF-8 text.") from None
    if recipe.rate and recipe.stages:
        raise InputError(f"{setting('rate')} and stages both set the rate. Keep one of them.")
    if recipe.arrival and not (recipe.rate or recipe.stages):
        raise InputError(f"{setting('arrival')} shapes the gaps at a rate, but there is none. Add {setting('rate')}.")
    _check_syntax(recipe, "arrival")
    for traffic in recipe.traffic:
        _check_traffic(traffic, counted=bool(recipe.n or recipe.stages))
    if len({traffic.share is None for traffic in recipe.traffic}) > 1:
        raise InputError("Only some classes of traffic have a `share`. Give one to each, or to none for equal parts.")
    return recipe


def _plain(value: Any) -> Any:
    """Paths and NumPy's numbers, which a caller in Python may well pass."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.item() if hasattr(value, "item") else str(value)


def _explained(error: str) -> str:
    problem, _, place = error.partition(" - at ")
    place = place.strip("`$.")
    if unknown := re.fullmatch("Object contains unknown field `(.*)`", problem, re.DOTALL):
        if unknown[1] in _KEYS:
            table = Traffic if unknown[1] in Traffic.__struct_fields__ else Recipe
            cure = "Move it under [[traffic]]." if table is Traffic else "Move it to the top, above any [[table]]."
        else:
            close = difflib.get_close_matches(unknown[1].lower(), sorted(_KEYS), 1)
            cure = f"Did you mean `{close[0]}`?" if close else "docs/recipes.md lists the keys."
        return f"`{unknown[1]}` is not a key of {place or 'a recipe'}. {cure}"
    key = place.rpartition(".")[2]
    if key in ("", "traffic", "stages"):
        return f"{problem}. A recipe has one or more [[traffic]] tables, and may have [[stages]]."
    if problem.startswith("Invalid enum"):
        choices = next(field.type for field in msgspec.structs.fields(Traffic) if field.name == key)
        return f"{setting(key)} is not valid. Use one of {', '.join(get_args(get_args(choices)[0]))}."
    return f"{setting(key) if key in _KEYS and 'stages' not in place else place} is not valid. {problem}."


def _check_traffic(traffic: Traffic, counted: bool) -> None:
    given = msgspec.to_builtins(traffic)
    for key, needed in _NEEDS.items():
        if given.get(key) and needed not in given:
            raise InputError(f"{setting(key)} means nothing without {setting(needed)}. Add that, or remove it.")
    for one, other in _CLASHES:
        if one in given and other in given:
            raise InputError(f"{setting(one)} and {setting(other)} do not go together. Remove one of them.")
    if traffic.endpoint not in (None, *APIS):
        raise InputError(f"{setting('endpoint')} is not valid. Use one of {', '.join(APIS)}.")
    check_tenant(traffic.headers, traffic.api_key_env, traffic.extra_body)
    if traffic.with_template and traffic.endpoint == "completions":
        raise InputError(f"Completions have no chat template. Remove {setting('with_template')}.")
    if traffic.source is None:
        for key in ("input_tokens",) if traffic.endpoint in WITHOUT_OUTPUT else ("input_tokens", "output_tokens"):
            if getattr(traffic, key) is None:
                raise InputError(f"Traffic with no source needs {setting(key)}: {_DIST}.")
        if not counted:
            raise InputError(f"Generated traffic has no end of its own. Set {setting('n')}, or stages.")
    elif not (traffic.source.startswith("hf:") or os.path.exists(traffic.source)):
        raise InputError(f"{traffic.source} does not exist. Check the path; a Hugging Face dataset is hf:NAME.")
    elif traffic.input_tokens is not None:
        raise InputError(f"A source has its own prompts. {_FILTER_INSTEAD}")
    elif traffic.turns not in (None, "first", "all", "calls"):
        raise InputError(f"{setting('turns')} {traffic.turns} is not valid for a source. Use first, all or calls.")
    for low, high in (("min_input_tokens", "max_input_tokens"), ("min_output_tokens", "max_output_tokens")):
        least, most = getattr(traffic, low), getattr(traffic, high)
        if most is not None and (least or 0) > most:
            raise InputError(f"{setting(low)} is above {setting(high)}, so nothing can pass. Swap them.")
    if traffic.think_time is not None and traffic.source is None and traffic.turns is None:
        raise InputError(
            f"{setting('think_time')} is the pause between turns, but there are none. Add {setting('turns')}."
        )
    if traffic.share and not counted:
        raise InputError(f"A `share` needs a whole to be a share of. Set {setting('n')}, or stages.")
    for key in Traffic.__struct_fields__:
        if key in _SYNTAX and (key != "turns" or traffic.source is None):
            _check_syntax(traffic, key)


def _check_syntax(table: Recipe | Traffic, key: str) -> None:
    parse, forms = _SYNTAX[key]
    value = getattr(table, key)
    if value is not None:
        try:
            parse(value)
        except ValueError as error:
            raise InputError(f"{setting(key)} {value} is not valid: {error}. Write {forms}.") from None
