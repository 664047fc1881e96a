"""Reads the TOML files that people write: recipes, settings and studies."""

import json
import tomllib
from pathlib import Path
from typing import Any

from replay.errors import InputError

_MOST_BYTES = 1 << 20  # nobody types more, so a larger file was named by mistake


def read_toml(path: Path, *, if_unreadable: str, kind: str, if_malformed: str) -> dict[str, Any]:
    """`kind` is what the file should have been, and the other two are the cures that its errors name."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {if_unreadable}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {kind}: {error}. {if_malformed}") from None
