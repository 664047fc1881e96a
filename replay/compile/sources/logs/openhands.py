"""OpenHands' histories: a list of events, in which each action that a model chose holds that model's response."""

from collections.abc import Iterator

from replay.compile.conversation import Note
from replay.compile.sources.call import Call, Found
from replay.compile.sources.dialects import Translation, read_usage
from replay.compile.sources.logs.fields import name, objects
from replay.compile.sources.logs.reader import LogReader, Options, take_usage
from replay.compile.sources.values import SourceRecord, first

_RESPONSE = "tool_call_metadata.model_response"


class OpenHands(LogReader):
    name = "openhands"
    has_clock = False  # the runs of a benchmark were made whenever a machine was free

    def __init__(self, options: Options, translation: Translation) -> None:
        super().__init__(options, translation)
        self._runs = 0
        self._last_ns: int | None = None  # of the run's latest event
        self._responses: set[str | None] = set()  # each of a response's actions and their results has a copy of it

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        events = record["history"] if isinstance(record.get("history"), list) else [record]
        return any(isinstance(event, dict) and "source" in event and first(event, _RESPONSE) for event in events)

    def pieces(self, record: SourceRecord) -> Iterator[tuple[str, SourceRecord]]:
        if "history" not in record:
            yield "", record
            return
        self.end_file()
        for number, event in enumerate(objects(record["history"], "history"), 1):
            yield f", event {number}", event

    def read(self, record: SourceRecord) -> Iterator[Found]:
        time_ns, response = self.instant_ns(record.get("timestamp"), "s"), first(record, _RESPONSE)
        fed_ns, self._last_ns = self._last_ns, time_ns
        if response is None and (record.get("source"), record.get("action")) == ("agent", "message"):
            yield Note("Replies with no tool call, whose counts the log does not have, and which were left out: {}.")
        if response is None or "action" not in record or (id_ := name(response, "id")) in self._responses:
            return
        if id_:
            self._responses.add(id_)
        call = Call(start_ns=min(time_ns, fed_ns or time_ns), end_ns=time_ns, session=str(self._runs))
        call.tag, call.reply, call.resends_history = name(response, "model"), self.reply_in(response), True
        yield take_usage(call, read_usage(first(response, "usage")))

    def end_file(self) -> list[Found]:
        self._runs, self._last_ns, self._responses = self._runs + 1, None, set()
        return []
