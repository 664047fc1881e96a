"""Builds a result from a trace and a journal: at the end of a run, or after a crash."""

import contextlib
import mmap
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from replay.errors import InputError, ReplayError, setting
from replay.trace.journal import JOURNAL_VERSION, MAGIC, Journal, Kind, decode_record, frames, journal_path
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import Record, Status, StopReason
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.schema import OUTCOME_SCHEMA, OUTPUT_TEXT, PASS, URL
from replay.trace.write import write_file

_BATCH_ROWS = 2048
_BATCH_BYTES = 2 << 20  # of records
_CRASHED = {
    "reason": StopReason.RECOVERED,
    "message": "the client died, and this result was recovered from its journal",
}
_CRASHES = (StopReason.RECOVERED, StopReason.WORKER_LOST, StopReason.JOURNAL_FAILED)


class _Contents:
    """A journal's metadata, and where the last record of each row lies."""

    def __init__(self, data: bytes | mmap.mmap, rows: int) -> None:
        self.metadata: dict[str, Any] = {"stopped": _CRASHED}
        self._data, self._starts, self._sizes = data, array("q", [0]) * rows, array("I", [0]) * rows
        for kind, row, start, end in frames(data, len(MAGIC)):
            if kind == Kind.RECORD:
                while row >= len(self._starts):  # a further pass of a loop
                    self._starts += array("q", [0]) * rows
                    self._sizes += array("I", [0]) * rows
                self._starts[row], self._sizes[row] = start, end - start
            elif kind == Kind.METADATA:
                self.metadata |= msgspec.msgpack.decode(data[start:end])
        self.passes = len(self._starts) // rows
        reason = (self.metadata["stopped"] or _CRASHED)["reason"]
        unsure = "; if it was due in the last moments, it may have been sent" if reason in _CRASHES else ""
        self._unsent = Record(Status.UNSENT, f"the run stopped first ({reason}){unsure}")

    def records(self, first: int, most: int) -> list[Record]:
        """Those of the rows from `first` on: fewer than `most` if they are large."""
        while most > 1 and sum(self._sizes[first : first + most]) > _BATCH_BYTES:
            most //= 2
        data, spans = (
            self._data,
            zip(self._starts[first : first + most], self._sizes[first : first + most], strict=True),
        )
        return [decode_record(data[start : start + size]) if size else self._unsent for start, size in spans]


def finish_result(trace: TraceFile, journal: Journal) -> Path:
    """Writes the result and empties the journal. Returns where the result is."""
    contents, output = _Contents(journal.contents(), trace.num_rows), journal.result
    settings = RunMetadata.read(contents.metadata).settings
    optional = {OUTPUT_TEXT: settings.save_text, URL: len(settings.urls) > 1, PASS: settings.load.loop}
    outcome = [*OUTCOME_SCHEMA, *(field for field, used in optional.items() if used)]
    schema = pa.schema([*trace.schema(trace.trace_columns), *outcome])
    with contextlib.suppress(OSError):
        output.parent.mkdir(parents=True, exist_ok=True)  # it may have been deleted during the run
    try:
        write_file(output, schema, _joined(trace, contents, schema), contents.metadata, trace.hashes())
    except ReplayError as error:
        kept = f"The journal keeps what was measured: when that is mended, run `replay recover {output}`."
        raise type(error)(f"{error.message} {kept}") from None
    journal.discard()
    return output


def recover(output: Path, trace_path: Path | None = None, force: bool = False) -> None:
    path = journal_path(output)
    if not path.is_file():
        whole = f"{output} is whole, and needs no recovery" if output.exists() else "Name the run's -o file"
        raise InputError(f"There is no journal {path}. {whole}.")
    with contextlib.closing(Journal(output)) as journal:
        check_output(output, force)
        header = _header(journal.contents(), path)
        stored = Path(header["trace"])
        trace_path = trace_path or next((p for p in (stored, path.parent / stored.name) if p.exists()), None)
        if trace_path is None:
            raise InputError(f"The run's trace, {stored}, is no longer there. Name it with {setting('trace')}.")
        trace = TraceFile(trace_path).first_pass()
        if trace.fingerprint() != header["fingerprint"]:
            raise InputError(
                f"{trace_path} has changed since the run, or is another trace, so its rows do not match the journal. "
                f"Name the original with {setting('trace')}, or compile it again."
            )
        finish_result(trace, journal)


def _header(data: bytes | mmap.mmap, path: Path) -> dict[str, Any]:
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise InputError(f"{path} is not a journal of replay. Move it out of the way.")
    payloads = (data[start:end] for _, _, start, end in frames(data, len(MAGIC)))
    header: dict[str, Any] = msgspec.msgpack.decode(next(payloads, b"\x80"))
    if header.get("version", 0) > JOURNAL_VERSION:
        raise InputError(f"{path} was written by a newer replay. Upgrade replay.")
    if next(payloads, None) is None:
        raise InputError(f"{path} ends within its header, so it holds no request. Remove it and run again.")
    return header


def _joined(trace: TraceFile, contents: _Contents, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    position = 0
    for batch in _passes(trace, contents.passes):
        while len(batch):
            records = contents.records(position, len(batch))
            columns = zip(*map(msgspec.structs.astuple, records), strict=True)
            values: dict[str, Any] = dict(zip(Record.__struct_fields__, columns, strict=True))
            values[PASS.name] = np.arange(position, position + len(records), dtype=np.int64) // trace.num_rows
            rows = batch.slice(0, len(records))
            yield pa.RecordBatch.from_arrays(
                [pa.array(values[each.name], each.type) if each.name in values else rows[each.name] for each in schema],
                schema=schema,
            )
            batch, position = batch.slice(len(records)), position + len(records)


def _passes(trace: TraceFile, passes: int) -> Iterator[pa.RecordBatch]:
    """The trace's rows with their hashes, so many times over."""
    if passes == 1 or trace.unpacked_bytes() > _BATCH_BYTES:
        for _ in range(passes):
            yield from trace.hashed_batches(_BATCH_ROWS)
        return
    table = pa.Table.from_batches(trace.hashed_batches(_BATCH_ROWS))
    copies = max(1, min(_BATCH_ROWS // len(table), _BATCH_BYTES // table.nbytes))
    for first in range(0, passes, copies):
        yield from pa.concat_tables([table] * min(copies, passes - first)).combine_chunks().to_batches()
