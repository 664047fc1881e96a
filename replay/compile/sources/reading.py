"""What a reader is given, and how it accounts for a row that gives no request."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from replay.compile.conversation import Conversation, Skip, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.values import BadRow, Broken
from replay.errors import InputError, setting

Record = dict[str, Any]  # a row as the file has it
Row = dict[str, Any]  # a record's values by their role, such as `prompt`, whatever the file calls them

LATER_CALLS = f"Later turns that {setting('turns', 'first')} left out: {{}}."
_BAD_ROWS_SHOWN = 3


@dataclass
class Reading:
    traffic: Traffic
    tally: Tally
    block_tokens: int | None = None
    folder: Path | None = None  # of the dataset that is being read, where the images that it names are
    unsent_fields: set[str] = field(default_factory=set)  # of messages and requests
    unsent_parts: set[str] = field(default_factory=set)  # kinds of content that a chat has no form for

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Around the work on one row: counts a `Skip`, and gives a fault its place."""
        try:
            yield
        except Skip as skip:
            self.tally.skip(skip)
        except Broken as fault:
            raise InputError(f"{place} {fault}. Mend the file; the rows after this one cannot be found.") from None
        except BadRow as fault:
            if not self.traffic.skip_bad_rows:
                raise InputError(f"{place} {fault}. Mend it, or pass {setting('skip_bad_rows', True)}.") from None
            self.tally.skipped["bad rows"] += 1
            if self.tally.skipped["bad rows"] <= _BAD_ROWS_SHOWN:
                self.tally.say(f"Skipped: {place} {fault}.")
        except InputError as error:
            raise InputError(f"{place} {error.message}") from None


class File(NamedTuple):
    path: Path | None  # None for a dataset from the hub
    records: Iterator[tuple[str, Record]]  # each with its place, such as "a.jsonl, line 7"


@dataclass(frozen=True)
class StreamFormat:
    """A format whose rows mean something only together. Its reader gets all the files of a source, one at a time."""

    name: str
    recognises: Callable[[Record], bool]  # asked of a file's first records, and of a table's header with empty values
    read: Callable[[Iterator[File], Reading], Iterator[Conversation]]
