"""Builds a result from a trace and a journal: at the end of a run, or after a crash."""

import contextlib
import gc
import mmap
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from replay.errors import InputError, ReplayError, setting
from replay.trace.copies import opening_tokens
from replay.trace.journal import JOURNAL_VERSION, MAGIC, Journal, Kind, frames, journal_path
from replay.trace.metadata import RunMetadata
from replay.trace.outcome import Phase, Record, Status, StopReason
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.schema import (
    COPIES,
    KNOWN_FIELDS,
    LEAVING,
    OUTCOME_SCHEMA,
    OUTPUT_LOGPROBS,
    OUTPUT_TEXT,
    PASS,
    PHASE,
    PHASES,
    URL,
)
from replay.trace.write import write_file
from replay.wire import SchemaChecker, Structured

_BATCH_ROWS = 4096  # enough to share the cost of each call into Arrow, and few enough to keep the memory flat
_PROMPTS = ("messages", "added")
_FIRST_WITH_COPIES = 3  # of the journal's versions; before it, passes shared nothing
_BATCH_BYTES = 2 << 20  # of records
_CRASHED = {
    "reason": StopReason.RECOVERED,
    "message": "the client died, and this result was recovered from its journal",
}
_CRASHES = (StopReason.RECOVERED, StopReason.WORKER_LOST, StopReason.JOURNAL_FAILED)
_SKIPPED = msgspec.msgpack.encode(Record(Status.UNSENT, "the steady start began after it", attempts=0))
_decode_list = msgspec.msgpack.Decoder(list[tuple[Any, ...]]).decode


class _Schemas:
    """Checks replies against the schemas in their rows. The trace's are read only if a reply needs one."""

    def __init__(self, trace: TraceFile, extra_body: Mapping[str, Any]) -> None:
        self._trace, self._checker = trace, SchemaChecker(extra_body)

    @cached_property
    def _extras(self) -> list[str | None]:
        distinct: dict[str | None, str | None] = {}
        batches = self._trace.batches(["extra"])
        return [distinct.setdefault(extra, extra) for batch in batches for extra in batch["extra"].to_pylist()]

    def faults(self, first: int, replies: tuple[Any, ...], of_text: tuple[Any, ...]) -> tuple[Any, ...]:
        """For the rows from `first` on. A failed schema says more than a fault of the text."""
        faults = list(of_text)
        for index, reply in enumerate(replies):
            if reply:
                extra = self._extras[(first + index) % self._trace.num_rows]
                faults[index] = self._checker.fault(msgspec.convert(reply, Structured), extra) or faults[index]
        return tuple(faults)


class _Contents:
    """A journal's metadata, and where the last record of each row lies."""

    def __init__(self, data: bytes | mmap.mmap, path: Path, rows: int) -> None:
        self.metadata: dict[str, Any] = {"stopped": _CRASHED}
        self.version: int = _header(data, path)["version"]
        self._data, self._spans = data, np.zeros((rows, 2), np.int64)
        self.unmeasured: dict[Phase, npt.NDArray[np.int64]] = {}  # the rows of each such phase, in order
        found = frames(data, len(MAGIC))
        while len(some := _next_frames(found)):
            for start, end in some[some[:, 0] == Kind.METADATA, 2:].tolist():
                self.metadata |= msgspec.msgpack.decode(data[start:end])
            for start, end in some[some[:, 0] == Kind.PHASES, 2:].tolist():
                phases = msgspec.msgpack.decode(data[start:end], type=dict[Phase, bytes])
                self.unmeasured = {phase: np.frombuffer(each, "<i8") for phase, each in phases.items() if each}
            records = some[some[:, 0] == Kind.RECORD]
            last_row = max([records[:, 1].max(initial=0), *(each[-1] for each in self.unmeasured.values())])
            if last_row >= len(self._spans):  # in a further pass of a loop
                self._spans.resize(((last_row // rows + 1) * rows, 2), refcheck=False)
            self._spans[records[:, 1]] = records[:, 2:]  # of two for one row, the later stands
            self._let_go()
        self.passes = len(self._spans) // rows
        reason = (self.metadata["stopped"] or _CRASHED)["reason"]
        unsure = "; if it was due in the last moments, it may have been sent" if reason in _CRASHES else ""
        self._unsent = msgspec.msgpack.encode(
            Record(Status.UNSENT, f"the run stopped first ({reason}){unsure}", attempts=0)
        )

    def outcomes(self, first: int, most: int, schemas: _Schemas) -> dict[str, pa.Array]:
        """The columns of the rows from `first` on: of fewer than `most` if their records are large."""
        spans, data = self._spans[first : first + most], self._data
        fitting = 1 + np.searchsorted(np.diff(spans).cumsum(), _BATCH_BYTES)
        starts, ends = spans[:fitting].T.tolist()
        payloads = [data[start:end] or self._unsent for start, end in zip(starts, ends, strict=True)]
        self._let_go()
        phases = [Phase.MEASURED.value] * len(payloads)
        for phase, rows in self.unmeasured.items():
            for row in rows[slice(*rows.searchsorted([first, first + len(payloads)]))].tolist():
                phases[row - first] = phase.value
                if phase is Phase.SKIPPED:
                    payloads[row - first] = _SKIPPED
        records = _decode_list(b"".join([b"\xdd", len(payloads).to_bytes(4), *payloads]))  # as one MessagePack array
        values = dict(zip(Record.__struct_fields__, zip_longest(*records), strict=False))
        if any(replies := values.get("structured", ())):
            values["output_fault"] = schemas.faults(first, replies, values["output_fault"])
        stored = (name for name in Record.__struct_fields__ if name in KNOWN_FIELDS)
        columns = {name: _column(values.get(name, ()), len(records), name) for name in stored}
        return columns | {PHASE.name: pa.array(phases, PHASE.type)}

    def _let_go(self) -> None:
        """Of the pages that have been read, which would otherwise count as this process's memory."""
        if isinstance(self._data, mmap.mmap):
            self._data.madvise(mmap.MADV_DONTNEED)


def _next_frames(found: Iterator[tuple[int, int, int, int]]) -> npt.NDArray[np.int64]:
    """A batch of them. The columns are a frame's kind, its row, and its payload's start and end."""
    return np.fromiter(chain.from_iterable(islice(found, _BATCH_ROWS)), np.int64).reshape(-1, 4)


def _column(values: tuple[Any, ...], rows: int, name: str) -> pa.Array:
    all_null = not values or (values[0] is None and values.count(None) == rows)
    return pa.nulls(rows, KNOWN_FIELDS[name].type) if all_null else pa.array(values, KNOWN_FIELDS[name].type)


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Millions of values that form no cycle would set it off again and again, for half of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collector()
def finish_result(trace: TraceFile, journal: Journal, force: bool) -> Path:
    """Writes the result and empties the journal. Returns where the result is."""
    output = journal.result
    contents = _Contents(journal.contents(), journal_path(output), trace.num_rows)
    settings = RunMetadata.read(contents.metadata).settings
    optional = {
        OUTPUT_TEXT: settings.save_text,
        OUTPUT_LOGPROBS: settings.save_text,
        URL: len(settings.urls) > 1,
        PASS: settings.load.loop,
        PHASE: True,
    }
    outcome = [*OUTCOME_SCHEMA, *(field for field, used in optional.items() if used)]
    schema = pa.schema([*trace.schema(trace.trace_columns), *outcome])
    uses = {
        COPIES: contents.passes > 1,
        PHASES: bool(contents.unmeasured),
        LEAVING: bool(settings.cancel or settings.patience_s) or settings.retry != "none",
    }
    features = [name for name, used in uses.items() if used]
    with contextlib.suppress(OSError):
        output.parent.mkdir(parents=True, exist_ok=True)  # it may have been deleted during the run
    try:
        check_output(output, force)  # a file may have appeared there during the run
        rows = _joined(trace, contents, schema, _Schemas(trace, settings.extra_body))
        sources = [trace.path, journal_path(output)]
        write_file(output, schema, rows, contents.metadata, trace.hashes(), features, sources)
    except ReplayError as error:
        kept = f"The journal keeps what was measured: when that is mended, run `replay recover {output}`."
        raise type(error)(f"{error.message} {kept}") from None
    journal.discard()
    return output


def recover(output: Path, trace_path: Path | None = None, force: bool = False) -> None:
    path = journal_path(output)
    if not path.is_file():
        cure = f"{output} has all that was measured, and needs no recovery"
        if not output.exists():
            cure = "Name the run's -o file"
        raise InputError(f"There is no journal {path}. {cure}.")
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
        finish_result(trace.without_secrets(), journal, force)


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


def _joined(trace: TraceFile, contents: _Contents, schema: pa.Schema, schemas: _Schemas) -> Iterator[pa.RecordBatch]:
    position = 0
    for batch in _passes(trace, contents):
        while len(batch):
            columns = contents.outcomes(position, len(batch), schemas)
            rows = len(columns["status"])
            columns[PASS.name] = pa.array(np.arange(position, position + rows) // trace.num_rows, PASS.type)
            arrays = [columns[name] if name in columns else batch[name][:rows] for name in schema.names]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)
            batch, position = batch.slice(rows), position + rows


def _passes(trace: TraceFile, contents: _Contents) -> Iterator[pa.RecordBatch]:
    """The trace's rows with their hashes, and then once more for each further pass, but without their prompts."""
    if contents.passes == 1 and not contents.unmeasured:
        yield from trace.hashed_batches(_BATCH_ROWS)
        return
    reused = opening_tokens(trace) if contents.version >= _FIRST_WITH_COPIES else {}
    copy, position = [], 0
    for batch in trace.hashed_batches(_BATCH_ROWS):
        reusing = _with_reuse(batch, position, reused)
        yield reusing if contents.unmeasured else batch  # a primer may have had any opening
        copy.append(_without_prompts(reusing))
        position += len(batch)
    table, left = pa.Table.from_batches(copy), contents.passes - 1
    at_once = max(1, min(_BATCH_ROWS // len(table), _BATCH_BYTES // table.nbytes))
    for first in range(0, left, at_once):
        some = pa.concat_tables([table] * min(at_once, left - first))
        yield from (some.combine_chunks() if at_once > 1 else some).to_batches()


def _with_reuse(batch: pa.RecordBatch, position: int, reused: dict[int, int]) -> pa.RecordBatch:
    """Counts in `prefix_tokens` the openings that an earlier request of the run has had."""
    if not reused or position > max(reused):
        return batch
    own = enumerate(batch["prefix_tokens"].to_pylist(), position)
    tokens = [None if each is None else max(each, reused.get(row, 0)) for row, each in own]
    return _with_column(batch, "prefix_tokens", pa.array(tokens, KNOWN_FIELDS["prefix_tokens"].type))


def _without_prompts(batch: pa.RecordBatch) -> pa.RecordBatch:
    for name in set(_PROMPTS).intersection(batch.schema.names):
        batch = _with_column(batch, name, pa.nulls(len(batch), batch[name].type))
    return batch


def _with_column(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), column)
