"""Results go to stdout; progress, notes and errors go to stderr."""

import json
import sys
from typing import Any

from replay.errors import as_flag, spell
from replay.printable import printable


def say(message: str) -> None:
    print(printable(spell(message, as_flag)), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
