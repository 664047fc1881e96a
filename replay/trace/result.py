"""Builds a result from a trace and a journal: at the end of a run, or after a crash."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.errors import InputError, ReplayError
from replay.trace.hashes import request_hashes
from replay.trace.journal import JOURNAL_VERSION, Kind, Record, frames, journal_path, open_locked, payload_at
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.schema import OUTCOME_SCHEMA, OUTPUT_TEXT
from replay.trace.write import write_file

_BATCH_ROWS = 2048
_BATCH_STAMPS = 200_000
_CRASHED = {"reason": "recovered", "message": "the client died, and this result was recovered from its journal"}
_CRASHES = ("recovered", "worker_lost", "journal_failed")

_decode_record = msgspec.msgpack.Decoder(Record).decode


@dataclass
class _Contents:
    metadata: dict[str, Any]
    offsets: npt.NDArray[np.int64]  # of each row's last record; 0 for none


def finish_result(trace: TraceFile, journal: BinaryIO, output: Path) -> dict[str, Any]:
    """Writes the result and removes the journal. Returns the result's metadata."""
    contents = _scan(journal, trace.num_rows)
    outcome = [*OUTCOME_SCHEMA, *([OUTPUT_TEXT] if contents.metadata["settings"]["save_text"] else [])]
    carried = [name for name in trace.columns if name not in (*OUTCOME_SCHEMA.names, OUTPUT_TEXT.name)]
    schema = pa.schema([*trace.schema(carried), *outcome])
    try:
        metadata = write_file(output, schema, _joined(trace, carried, journal, contents, schema), contents.metadata)
    except ReplayError as error:
        kept = f"The journal keeps what was measured: when that is mended, run `replay recover {output}`."
        raise type(error)(f"{error} {kept}") from None
    journal_path(output).unlink(missing_ok=True)
    return metadata


def recover(output: Path, trace_path: Path | None = None, force: bool = False) -> dict[str, Any]:
    path = journal_path(output)
    if not path.is_file():
        whole = f"{output} is whole, and needs no recovery" if output.exists() else "Name the run's -o file"
        raise InputError(f"There is no journal {path}. {whole}.")
    with open_locked(path, "rb") as journal:
        check_output(output, force)
        header = _header(journal)
        stored = Path(header["trace"])
        trace_path = trace_path or next((p for p in (stored, path.parent / stored.name) if p.exists()), None)
        if trace_path is None:
            raise InputError(f"The run's trace, {stored}, is no longer there. Name it with --trace.")
        trace = TraceFile(trace_path)
        if trace.fingerprint() != header["fingerprint"]:
            raise InputError(
                f"{trace_path} has changed since the run, or is another trace, so its rows do not match the journal. "
                "Name the original with --trace, or compile it again."
            )
        return finish_result(trace, journal, output)


def _header(journal: BinaryIO) -> dict[str, Any]:
    payloads = (payload for _, _, _, payload in frames(journal))
    header: dict[str, Any] = msgspec.msgpack.decode(next(payloads, b"\x80"))
    if header.get("version", 0) > JOURNAL_VERSION:
        raise InputError(f"{journal.name} was written by a newer replay. Upgrade replay.")
    if next(payloads, None) is None:
        raise InputError(f"{journal.name} ends within its header, so it holds no request. Remove it and run again.")
    return header


def _scan(journal: BinaryIO, rows: int) -> _Contents:
    contents = _Contents({"stopped": _CRASHED}, np.zeros(rows, np.int64))
    for offset, kind, row, payload in frames(journal):
        if kind == Kind.RECORD:
            contents.offsets[row] = offset
        elif kind == Kind.METADATA:
            contents.metadata |= msgspec.msgpack.decode(payload)
    return contents


def _joined(
    trace: TraceFile, carried: list[str], journal: BinaryIO, contents: _Contents, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    stopped = contents.metadata["stopped"] or _CRASHED
    unsure = "; if it was due in the last moments, it may have been sent" if stopped["reason"] in _CRASHES else ""
    unsent = Record("unsent", f"the run stopped first ({stopped['reason']}){unsure}")
    position = 0
    for batch in trace.batches(carried, most_rows=_BATCH_ROWS):
        records: list[Record] = []
        stamps = done = 0
        for offset in contents.offsets[position : (position := position + len(batch))].tolist():
            records.append(record := _decode_record(payload_at(journal, offset)) if offset else unsent)
            stamps += len(record.chunk_ns or ())
            if stamps > _BATCH_STAMPS or done + len(records) == len(batch):
                yield _with_outcomes(batch.slice(done, len(records)), records, schema)
                records, stamps, done = [], 0, done + len(records)


def _with_outcomes(rows: pa.RecordBatch, records: list[Record], schema: pa.Schema) -> pa.RecordBatch:
    values = dict(zip(Record.__struct_fields__, zip(*map(msgspec.structs.astuple, records), strict=True), strict=True))
    values["request_hash"] = tuple(request_hashes(rows))
    outcomes = [pa.array(values[field.name], field.type) for field in list(schema)[rows.num_columns :]]
    return pa.RecordBatch.from_arrays([*rows.columns, *outcomes], schema=schema)
