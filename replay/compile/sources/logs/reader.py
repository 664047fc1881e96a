"""What a reader of a log is, and the loop that feeds it."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from replay.compile.conversation import Part
from replay.compile.sources.call import Call, Found
from replay.compile.sources.dialects import Body, LoggedUsage, Translation, read_body, read_reply
from replay.compile.sources.files import SourceTable
from replay.compile.sources.reading import ROW_ERRORS, Reading
from replay.compile.sources.values import BadRow, SourceRecord, is_blank, is_number, plain, time_ns, unit_of_date


class Options(NamedTuple):
    """What the user has said of a log, where it does not say so itself."""

    time_unit: str | None
    date_order: str | None
    block_tokens: int | None
    lengths: str | None


class LogReader:
    """A format of log. A subclass has `name`, `shows` and `read`; the rest is there for those that need it.

    It sees only records, and yields what it finds in them: calls, and notes for the user. It raises `BadRow` or `Skip`
    for a record that gives none.
    """

    name: ClassVar[str]
    keys: ClassVar[str] = ""  # of its records, which are found in any letter case, as a spreadsheet may leave them
    has_clock: ClassVar[bool] = True  # whether its conversations' times count from one start
    is_verbatim: ClassVar[bool] = False  # whether its requests are the very bytes that were sent

    def __init__(self, options: Options, translation: Translation) -> None:
        self.options, self.translation = options, translation
        self.place = ""  # of the record that is being read
        self._messages: dict[tuple[str | None, ...], Part] = {}  # each is held once, however many prompts repeat it
        self._extras: dict[str | None, str | None] = {}

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        """Asked of a file's first records, and of a table's header with empty values."""
        raise NotImplementedError

    def pieces(self, record: SourceRecord) -> Iterable[tuple[str, SourceRecord]]:
        """For a record that holds many, each with the words to add to its place."""
        return [("", record)]

    def read(self, record: SourceRecord) -> Iterable[Found]:
        raise NotImplementedError

    def end_file(self) -> Iterable[Found]:
        return ()

    def end(self) -> Iterable[Found]:
        """After the last file: whatever could not be told from one record."""
        return ()

    @classmethod
    def recognises(cls, record: SourceRecord) -> bool:
        return cls.shows(cls.respelled(record))

    @classmethod
    def respelled(cls, record: SourceRecord) -> SourceRecord:
        keys = _respelled(tuple(record), cls.keys)
        return dict(zip(keys, record.values(), strict=True)) if keys else record

    def instant_ns(self, value: Any, unit: str) -> int:
        """A date, or a number in `unit`. A number that is a date of our times in another unit is taken as that."""
        if is_number(value) and (other := unit_of_date(value)) and (other != "s" or "." in str(value)):
            unit = other
        return time_ns(value, self.options.time_unit or unit, self.options.date_order)

    def take_request(self, call: Call, request: SourceRecord, api: str | None = None) -> bool:
        """Gives the call the prompt and fields of a logged body. False if it cannot be read, as when it was cut."""
        try:
            given = {key: value for key, value in request.items() if not is_blank(value)}
            body = read_body(given, self.translation, api)
        except BadRow:
            return False
        if not (body.parts or (body.extra and "tools" in json.loads(body.extra))):
            return False
        self.take_body(call, body)
        return True

    def take_body(self, call: Call, body: Body) -> None:
        call.messages = [part if part.passages else self.held_once(part) for part in body.parts]
        call.extra, call.endpoint = self._extras.setdefault(body.extra, body.extra), body.endpoint
        call.continues, call.adds, call.cap = body.continues, body.lacks_history, body.cap
        call.is_verbatim = self.is_verbatim and body.is_complete

    def reply_in(self, value: Any) -> list[Part]:
        return [self.held_once(part) for part in read_reply(value)]

    def held_once(self, part: Part) -> Part:
        return self._messages.setdefault((part.role, part.content, part.extra), part)


def take_usage(call: Call, usage: LoggedUsage) -> Call:
    call.input_tokens, call.output_tokens, call.cached_tokens, call.total_tokens = usage
    return call


def read_log(tables: Iterable[SourceTable], kind: type[LogReader], reading: Reading) -> Iterator[Found]:
    traffic = reading.traffic
    reading.translation.is_log = True
    options = Options(traffic.time_unit, traffic.date_order, traffic.block_tokens, traffic.lengths)
    reader = kind(options, reading.translation)
    for table in tables:
        for place, record in reading.records(table):
            pieces: list[tuple[str, SourceRecord]] = []
            with reading.at(place):
                pieces = list(reader.pieces(kind.respelled(record)))
            for more, piece in pieces:
                reader.place = place + more
                try:
                    yield from list(reader.read(piece))
                except ROW_ERRORS as error:
                    reading.account_for(reader.place, error)
        yield from reader.end_file()
    yield from reader.end()


@functools.lru_cache(256)
def _respelled(keys: tuple[str, ...], known: str) -> tuple[str, ...] | None:
    """None if no key changes."""
    names = known.split()
    by_letters = {plain(name): name for name in reversed(names)}
    respelled = tuple(key if key in names else by_letters.get(plain(key), key) for key in keys)
    return respelled if respelled != keys and len(set(respelled)) == len(keys) else None
