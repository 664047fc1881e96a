"""How servers differ in what they must be sent. docs/engines.md says how each row is known."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Engine:
    name: str
    owners: tuple[str, ...] = ()  # its `owned_by` in GET /v1/models
    force: tuple[str, ...] = ()  # the fields that make a reply as long as asked
    fresh_cache: Literal["cache_salt", "cache_prompt"] | None = None  # the field that avoids its prefix cache
    chat_limit: str = "max_tokens"
    takes_temperature: bool = True
    any_model: bool = False  # it answers to names that it does not list
    base_model: str | None = None  # the name to send for the model that it lists


_BOTH = ("ignore_eos", "min_tokens")

ENGINES = {
    engine.name: engine
    for engine in (
        Engine("vllm", ("vllm",), _BOTH, "cache_salt"),
        Engine("sglang", ("sglang",), _BOTH, "cache_salt"),
        Engine("llamacpp", ("llamacpp",), ("ignore_eos",), "cache_prompt"),
        Engine("ollama", ("library", "ollama")),
        Engine("trtllm", ("tensorrt_llm",), _BOTH),
        Engine("tgi", ("tgi", "text-generation-inference"), any_model=True, base_model="tgi"),
        Engine("transformers", ("local",)),
        Engine(
            "openai",
            ("openai", "system", "openai-internal"),
            chat_limit="max_completion_tokens",
            takes_temperature=False,
        ),
        Engine("sim", ("replay-sim",), _BOTH, "cache_salt"),
        Engine("generic", (), _BOTH),
    )
}


def engine_named(name: str) -> Engine | None:
    """The engine, however its name is spelt: `llama.cpp`, `TensorRT-LLM`."""
    plain = "".join(filter(str.isalnum, name.lower()))
    return ENGINES.get({"tensorrtllm": "trtllm"}.get(plain, plain))


def engine_of(model: Mapping[str, Any]) -> Engine:
    """The engine that listed this entry in GET /v1/models."""
    owner = str(model.get("owned_by", "")).lower()
    for engine in ENGINES.values():
        if owner in engine.owners:
            return engine
    if "/" in owner and model["owned_by"] == model["id"]:  # TGI gives the model's own name as its owner
        return ENGINES["tgi"]
    return ENGINES["generic"]


def context_of(model: Mapping[str, Any]) -> int | None:
    """The most tokens that one request may hold, where the entry says."""
    meta = model.get("meta")
    tokens = model.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return tokens if isinstance(tokens, int) and tokens > 0 else None
