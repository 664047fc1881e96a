"""One pass over a source, and how it accounts for a row that gives no request."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from replay.compile.conversation import Skip, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.advice import SKIP_BAD_ROWS, Cure, Refusal
from replay.compile.sources.dialects import Translation
from replay.compile.sources.files import SourceTable
from replay.compile.sources.values import BadRow, Broken, CutShort, SourceRecord, shown
from replay.errors import InputError

Binding = dict[str, tuple[str, ...]]  # for each role, such as `prompt`, the keys that lead to its value
RowError = Skip | BadRow | InputError
ROW_ERRORS = (Skip, BadRow, InputError)

_BAD_ROWS_SHOWN = 3  # enough to see what they have in common; the rest are counted


@dataclass
class Reading:
    traffic: Traffic
    tally: Tally
    translation: Translation = field(default_factory=Translation)
    block_tokens: int | None = None
    binding: Binding = field(default_factory=dict)  # of the dataset's row that is being read

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Around the work on one row."""
        try:
            yield
        except ROW_ERRORS as error:
            self.account_for(place, error)

    def account_for(self, place: str, error: RowError) -> None:
        """Counts a `Skip`, and gives a fault its place."""
        match error:
            case Skip():
                self.tally.skip(error)
            case Broken():
                raise InputError(f"{place} {error}. Mend the file; the rows after this one cannot be found.") from None
            case BadRow() if self.traffic.skip_bad_rows:
                self.tally.skipped["bad rows"] += 1
                if self.tally.skipped["bad rows"] <= _BAD_ROWS_SHOWN:
                    self.tally.say(f"Skipped: {place} {error}.")
            case BadRow():
                raise Refusal(f"{place} {error}", *error.cures, Cure("mend it"), SKIP_BAD_ROWS) from None
            case Refusal():
                raise Refusal(f"{place} {error.problem}", *error.cures) from None
            case InputError():
                raise InputError(f"{place} {error.message}") from None

    def records(self, table: SourceTable) -> Iterator[tuple[str, SourceRecord]]:
        """Of a file that is written a line at a time, and whose writer may be at work still, or have been killed."""
        for place, value in table.rows:
            if isinstance(value, dict):
                yield place, value
            elif isinstance(value, CutShort):
                self.tally.remarks[f"Lines of {table.name} that are cut short, and were left out: {{}}."] += 1
            else:
                fault = value if isinstance(value, BadRow) else BadRow(f"is {shown(value)}, not an object")
                self.account_for(place, fault)

    def tell_what_is_unsent(self) -> None:
        unsent = (self.translation.unsent_fields, self.translation.unsent_parts)
        fields, parts = (", ".join(sorted(names)[:12]) for names in unsent)
        if fields:
            self.tally.say(f"Fields that a chat does not have, or that may hold a secret, are not sent: {fields}.")
        if parts:
            self.tally.warnings[f"Kinds of content or tool that a chat cannot hold are not sent: {parts}."] = 1
