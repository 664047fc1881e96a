"""Recipes as TOML files."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from replay.errors import InputError, Value, as_flag

_MOST_RECIPE_BYTES = 1 << 20


def as_key(name: str, value: Value = None) -> str:
    """A setting as the author of a recipe writes it."""
    if name == "trust_remote_code":  # no recipe may have it
        return as_flag(name, value)
    return f"`{name}`" if value is None else f"`{name} = {json.dumps(value)}`"


def read_recipe(path: Path) -> dict[str, Any]:
    """The mapping in a TOML file, with its paths taken from the file's folder."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_RECIPE_BYTES + 1)
        if len(data) > _MOST_RECIPE_BYTES:
            raise ValueError("it is over 1 MiB")
        recipe = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a recipe file.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML recipe: {error}. Mend it; a dataset needs `replay convert`.") from None
    if "trust_remote_code" in recipe:  # a recipe may be a stranger's
        raise InputError(f"{path} cannot allow code to run. Remove that key, and pass --trust-remote-code yourself.")
    classes = recipe.get("traffic")
    for table in [recipe, *(classes if isinstance(classes, list) else [])]:
        for key in ("tokenizer", "source", "text"):
            if isinstance(table, dict) and isinstance(name := table.get(key), str) and name:
                table[key] = _beside(path, name, always=key != "tokenizer")
    return recipe


def _beside(recipe: Path, name: str, always: bool) -> str:
    if name.startswith("hf:"):
        return "hf:" + _beside(recipe, name[3:], always=False)
    path = os.path.join(recipe.parent, os.path.expanduser(name))
    return path if always or (name != "words" and os.path.exists(path)) else name
