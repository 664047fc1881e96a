"""The file that `replay record` writes: a line a call. docs/recording.md describes it."""

from collections.abc import Iterator

from replay.compile.conversation import Skip
from replay.compile.sources.agents.fields import instant_ns, name, records_in, tokens, whole_body
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record
from replay.compile.sources.values import BadRow, text
from replay.errors import InputError

_VERSION_KEY, _VERSION = "replay_recording", 1


def recognises(record: Record) -> bool:
    return _VERSION_KEY in record


def calls(files: Iterator[File], reading: Reading) -> Iterator[LoggedCall]:
    for place, line in records_in(files):
        with reading.at(place):
            yield _call(line, reading)


def _call(line: Record, reading: Reading) -> LoggedCall:
    request, version = line.get("request"), tokens(line, _VERSION_KEY)
    if not (version and isinstance(request, dict)):
        raise BadRow("is not a recorded call")
    if version > _VERSION:
        raise InputError(f"is of version {version}, and we read {_VERSION}. Upgrade replay.")
    if tokens(line, "status") != 200 or line.get("error") not in (None, "client_left"):
        raise Skip("failed calls")
    if line.get("error"):
        reading.tally.remarks["Calls whose client left, which ask for as much as it had received: {}."] += 1
    return LoggedCall(
        start_ns=instant_ns(line.get("start_unix_ns"), "ns", reading),
        end_ns=instant_ns(line.get("end_unix_ns"), "ns", reading),
        model=name(request, "model"),
        thread=name(line, "session"),
        body=whole_body(request, 0, reading, name(line, "api")),  # we cut nothing, so no count can show a cut
        input_tokens=tokens(line, "usage.input_tokens") or 0,
        cached_tokens=tokens(line, "usage.cached_tokens"),
        output_tokens=tokens(line, "usage.output_tokens") or (None if line.get("output_text") else 0),
        reply=text(line.get("output_text"), "output_text") or None,
    )
