"""The file that `replay record` writes: a line a call. docs/recording.md describes it."""

import functools
import json
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from replay.compile.conversation import Note
from replay.compile.sources.call import Call, Found, Outcome
from replay.compile.sources.logs.fields import name
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import BadRow, SourceRecord, text, tokens
from replay.errors import InputError

_VERSION_KEY, _VERSION = "replay_recording", 1
# No call at all for half an hour is the night between two sittings, and no part of the traffic.
_LONGEST_SILENCE_NS, _BREAK_NS = 1800 * 10**9, 10**9


class RecordedCalls(LogReader):
    name = "recording"
    keys = f"{_VERSION_KEY} api start_unix_ns first_byte_unix_ns end_unix_ns status error session request usage"
    is_verbatim = True

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return _VERSION_KEY in record

    @functools.cached_property
    def _calls(self) -> list[tuple[Call, str | None]]:
        """Each with the run of the recorder that wrote it."""
        return []

    def read(self, record: SourceRecord) -> list[Found]:
        request, version = record.get("request"), tokens(record, _VERSION_KEY)
        if not (version and isinstance(request, dict)):
            raise BadRow("is not a recorded call")
        if version > _VERSION:
            raise InputError(f"is of version {version}, and we read {_VERSION}. Upgrade replay.")
        first_byte = record.get("first_byte_unix_ns")
        call = Call(
            id=name(record, "response_id"),
            start_ns=self.instant_ns(record.get("start_unix_ns"), "ns"),
            first_byte_ns=self.instant_ns(first_byte, "ns") if first_byte else None,
            end_ns=self.instant_ns(record.get("end_unix_ns"), "ns"),
            outcome=_outcome(record),
            retry=tokens(record, "retry"),
            body_hash=xxh3_64_intdigest(json.dumps(request).encode()),
            session=name(record, "session"),
            tag=name(request, "model"),
            input_tokens=tokens(record, "usage.input_tokens") or 0,
            cached_tokens=tokens(record, "usage.cached_tokens"),
            output_tokens=tokens(record, "usage.output_tokens") or None,
            reply=self.reply_in(record.get("output") or [{"content": text(record.get("output_text"), "output_text")}]),
        )
        if not (call.output_tokens or call.reply or record.get("finish_reason") == "queued"):
            call.output_tokens = 0
        api = name(record, "api")
        if not self.take_request(call, request, api) and api in ("completions", "embeddings", "rerank"):
            call.endpoint = api
        self._calls.append((call, name(record, "recorder")))
        return []

    def end(self) -> Iterator[Found]:
        """Closes the gaps in which the recorder was not running, or nobody was at work."""
        self._calls.sort(key=lambda pair: pair[0].start_ns)
        closed_ns, busy_until_ns, last_recorder = 0, None, None
        for call, recorder in self._calls:
            silence_ns = 0 if busy_until_ns is None else call.start_ns - busy_until_ns
            if silence_ns > (_LONGEST_SILENCE_NS if recorder == last_recorder else _BREAK_NS):
                closed_ns += silence_ns - _BREAK_NS
                yield Note("Gaps between recordings, and silences of over 30 minutes, which became 1 s each: {}.")
            busy_until_ns, last_recorder = max(busy_until_ns or 0, call.until_ns), recorder
            call.start_ns, call.end_ns = call.start_ns - closed_ns, call.until_ns - closed_ns
            call.first_byte_ns = call.first_byte_ns and call.first_byte_ns - closed_ns
            yield call


def _outcome(record: SourceRecord) -> Outcome:
    status, error = tokens(record, "status"), record.get("error")
    if status == 429:
        return Outcome.RATE_LIMITED
    if error == "client_left" and status in (200, None):
        return Outcome.CLIENT_LEFT
    return Outcome.ANSWERED if status == 200 and not error else Outcome.FAILED
