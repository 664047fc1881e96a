"""What a format's reader is given."""

from dataclasses import dataclass, field
from typing import Any

from replay.compile.conversation import Tally
from replay.compile.recipe import Traffic

Row = dict[str, Any]  # a row's values by their role, such as `prompt`, whatever the file calls them


@dataclass
class Reading:
    traffic: Traffic
    tally: Tally
    block_tokens: int | None = None
    unsent_fields: set[str] = field(default_factory=set)  # of messages
