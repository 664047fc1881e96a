"""Opens traces and results, and refuses what is damaged, foreign or too new."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from replay.errors import InputError, one_line
from replay.secrets import without_secrets
from replay.trace.conform import Unusable, conform, source_of
from replay.trace.graph import whole_requests
from replay.trace.hashes import Hashes
from replay.trace.journal import journal_path
from replay.trace.rows import Base, Request, columns_of, request_hash, requests_in
from replay.trace.schema import (
    COMPACT_FIELDS,
    COPIES,
    ESSENTIAL_COLUMNS,
    FEATURES,
    FIRST_OUTCOMES,
    FORMAT_VERSION,
    KNOWN_FIELDS,
    METADATA_KEY,
    OPTIONAL_OUTCOMES,
    OUTCOME_SCHEMA,
    PASS,
    PHASES,
    TRACE_SCHEMA,
    USER_FIELDS,
)
from replay.trace.seal import Seal

_COMPACT = [field.name for field in COMPACT_FIELDS]
_BYTES_A_TOKEN = 4  # about that of English. It only sizes a batch
_MOST_WHOLE_TOKENS = 10**9  # about 7 GB


class TraceFile:
    """An open trace or result. Reads verify page checksums and give the schema's types, whatever was stored."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._file = _open(self.path)  # kept open, so a file renamed over this one changes nothing here
        with self._refusing():
            self._parquet = pq.ParquetFile(
                self._file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 16
            )
            self._stored = self._parquet.schema_arrow
            self._footer = self._parquet.metadata
            self._seal = Seal(self._file, self._footer)
            self.metadata: dict[str, Any] = json.loads((self._footer.metadata or {}).get(METADATA_KEY.encode(), "{}"))
            self._check_version()
            self._present = set(self._stored.names)
        self.num_rows: int = self._footer.num_rows
        if missing := [name for name in ESSENTIAL_COLUMNS if name not in self._present]:
            raise InputError(
                f"{self.path} is not a trace: it has no column {', '.join(missing)}. "
                f"If it is a dataset, make a trace of it with `replay convert {self.path}`."
            )
        self.is_result = {"status", "sent_ns"} <= self._present
        self.is_looped = self.is_result and PASS.name in self._present
        self.is_compact = len(self._present.intersection(_COMPACT)) > 1  # one alone is a column of the user's
        self._first_pass_only = False
        self.secret_fields: list[str] = []  # of `extra`, which this view leaves out
        if self.is_compact and (missing := [name for name in _COMPACT if name not in self._present]):
            raise InputError(f"{self.path} has lost the column {', '.join(missing)}. Keep all columns when editing.")

    def require_result(self) -> None:
        if not self.is_result:
            raise InputError(f"{self.path} is a trace that has not been run. Make a result of it with `replay run`.")
        if missing := [name for name in FIRST_OUTCOMES if name not in self._present]:
            raise InputError(f"{self.path} has lost the column {', '.join(missing)}. Keep all columns when editing.")

    @property
    def columns(self) -> list[str]:
        """The trace's columns, then any others that the file has."""
        stored = (name for name in self._stored.names if not name.startswith("__index_level_"))
        return list(dict.fromkeys([*TRACE_SCHEMA.names, *stored]))

    def schema(self, columns: Sequence[str] | None = None) -> pa.Schema:
        if unknown := [name for name in columns or () if name not in KNOWN_FIELDS and name not in self._present]:
            raise InputError(f"{self.path} has no column {unknown[0]}. It has {', '.join(self.columns)}.")
        return pa.schema([KNOWN_FIELDS.get(name) or self._stored.field(name) for name in columns or self.columns])

    @property
    def trace_columns(self) -> list[str]:
        """Those that a result of it carries over."""
        outcomes = {field.name for field in [*OUTCOME_SCHEMA, *OPTIONAL_OUTCOMES]}
        return [name for name in self.columns if name not in outcomes]

    @property
    def request_columns(self) -> list[str]:
        prompt = _COMPACT if self.is_compact else ["messages"]
        return [*prompt, "output_tokens", "model", "endpoint", "extra"]

    def first_pass(self) -> "TraceFile":
        """The same file, but of a looped result only the rows of pass 0."""
        if not self.is_looped or self._first_pass_only:
            return self
        view = copy.copy(self)
        view.num_rows, view._first_pass_only = int((self.integers(PASS.name) == 0).sum()), True
        return view

    def without_secrets(self) -> "TraceFile":
        """The same file, less any keys in `extra`: a trace that was edited, or is old, may have some."""
        names = set()
        for batch in self._stored_batches(self.schema(["extra"]), 2 << 20, 8192):
            with self._refusing():
                names |= {name for extra in batch["extra"].unique().to_pylist() for name in _scrubbed(extra)[1]}
        view = copy.copy(self)
        view.secret_fields = sorted(names)
        return view

    def batches(
        self, columns: Sequence[str] | None = None, batch_bytes: int = 2 << 20, most_rows: int = 8192
    ) -> Iterator[pa.RecordBatch]:
        """The rows in file order, about `batch_bytes` at a time. Only the columns named are read.

        A compact file's rows come as stored, unless `messages` or `extra` is named without `added`.
        """
        schema = self.schema(columns)
        if not self.is_compact or "added" in schema.names or {"messages", "extra"}.isdisjoint(schema.names):
            return self._stored_batches(schema, batch_bytes, most_rows)
        longest = self.prompt_tokens() if "messages" in schema.names else self.integers("tool_tokens")
        longest_bytes = _BYTES_A_TOKEN * int(longest.max(initial=1))
        return self._spelled_out(schema, max(1, min(most_rows, batch_bytes // longest_bytes)))

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """With whole prompts, unless the compact columns are named."""
        columns = columns or [name for name in self.columns if not (self.is_compact and name in _COMPACT)]
        spells_out = self.is_compact and "messages" in columns and "added" not in columns
        if spells_out and (tokens := self.first_pass().prompt_tokens().sum()) > _MOST_WHOLE_TOKENS:
            raise InputError(
                f"{self.path} has {tokens:,} tokens of whole prompts, and at most {_MOST_WHOLE_TOKENS:,} are loaded. "
                "Ask for columns other than `messages`, or take fewer conversations with `replay convert -n`."
            )
        return pa.Table.from_batches(self.batches(columns), self.schema(columns))

    def requests(self) -> Iterator[Request]:
        """Each row's whole request. Those of a compact file share their strings."""
        stored = chain.from_iterable(map(requests_in, self.batches(self.request_columns)))
        return whole_requests(self, stored) if self.is_compact else stored

    def hashed_batches(self, most_rows: int = 8192) -> Iterator[pa.RecordBatch]:
        """The trace's columns as stored, and `request_hash`."""
        wholes = self.requests() if self.is_compact else None
        for batch in self.batches(self.trace_columns, most_rows=most_rows):
            hashes = list(map(request_hash, islice(wholes, len(batch)) if wholes else requests_in(batch)))
            yield batch.append_column(KNOWN_FIELDS["request_hash"], pa.array(hashes, pa.string()))

    def prompt_tokens(self) -> npt.NDArray[np.int64]:
        """The size of each prompt, with its tool definitions and calls."""
        return self.integers("input_tokens") + (self.integers("tool_tokens") if "tool_tokens" in self._present else 0)

    def integers(self, name: str) -> npt.NDArray[np.int64]:
        """One integer column, with 0 for null. `to_numpy` would import pandas, which takes longer than a launch."""
        values, at = np.zeros(self.num_rows, np.int64), 0
        for batch in self.batches([name]):
            column = batch[name].fill_null(0) if batch[name].null_count else batch[name]
            values[at : at + len(column)] = np.from_dlpack(column)
            at += len(column)
        return values

    def values(self, name: str) -> Iterator[Any]:
        """One column, row by row."""
        for batch in self.batches([name]):
            yield from batch[name].to_pylist()

    def distinct(self, name: str) -> Iterator[Any]:
        """The values in a column of few different ones. Each comes once for each batch that has it."""
        for batch in self.batches([name]):
            yield from batch[name].unique().to_pylist()

    def hashes(self) -> dict[str, str]:
        """Both hashes. The metadata's are stale once someone has edited the file, which breaks its seal."""
        stored = {name: self.metadata.get(name, "") for name in Hashes().as_dict()}
        return stored if self._seal.applies and all(stored.values()) else self.count_hashes()

    def count_hashes(self) -> dict[str, str]:
        optional = {"after", *(field.name for field in USER_FIELDS)} & self._present
        keys = ["session_id", "turn", "arrival_ns", "think_ns", *optional, "request_hash"]
        hashes, rows = Hashes(), self.first_pass()
        has_hashes = self.is_result and "request_hash" in self._present
        for batch in rows.batches(keys) if has_hashes else rows.hashed_batches():
            hashes.add(batch)
        return hashes.as_dict()

    def verify(self) -> None:
        """Finds any damage to a file that replay wrote, far quicker than reading it would."""
        with self._refusing():
            self._seal.check(self.columns)

    def unpacked_bytes(self) -> int:
        stored = self._sources([*TRACE_SCHEMA.names, "added"])
        return sum(self._group_bytes(index, stored) for index in range(self._footer.num_row_groups))

    def fingerprint(self) -> str:
        """A hash of the file's bytes."""
        digest = xxhash.xxh3_128()
        for offset in range(0, self._file.size(), 1 << 20):
            digest.update(self._file.read_at(1 << 20, offset))
        return digest.hexdigest()

    def _stored_batches(self, schema: pa.Schema, batch_bytes: int, most_rows: int) -> Iterator[pa.RecordBatch]:
        names = [*schema.names, PASS.name] if self._first_pass_only else schema.names
        stored = self._sources(names)
        with self._refusing():
            self._seal.check(stored)
            seen = 0
            for index in range(self._footer.num_row_groups):
                rows = self._footer.row_group(index).num_rows
                size = max(1, min(most_rows, batch_bytes * rows // max(1, self._group_bytes(index, stored))))
                for batch in self._parquet.iter_batches(size, [index], stored, use_threads=False):
                    if self._first_pass_only:
                        batch = batch.filter(pc.equal(batch[PASS.name], 0))
                    seen += len(batch)
                    if len(batch):
                        batch = conform(batch, schema, self.is_compact, self.is_looped and not self._first_pass_only)
                        yield _without_secrets(batch) if self.secret_fields and "extra" in schema.names else batch
            if seen != self.num_rows:
                raise ValueError(f"{seen} of its {self.num_rows} rows can be read")

    def _spelled_out(self, schema: pa.Schema, rows: int) -> Iterator[pa.RecordBatch]:
        wholes = self.requests() if "messages" in schema.names else whole_requests(self, self._without_prompts())
        for batch in self._stored_batches(schema, 2 << 20, rows):
            spelled = columns_of(list(islice(wholes, len(batch))), compact=False)
            own = {name: spelled[name] for name in ("messages", "extra")}
            yield pa.RecordBatch.from_arrays([own.get(name, batch[name]) for name in schema.names], schema=schema)

    def _without_prompts(self) -> Iterator[Request]:
        for batch in self._stored_batches(self.schema(["extra", "base_extra"]), 2 << 20, 8192):
            for extra, shared in zip(*batch.to_pydict().values(), strict=True):
                yield Request([], 0, extra=extra, base=Base(0, 0, 0, bool(shared)))

    def _sources(self, names: Sequence[str]) -> list[str]:
        wanted = dict.fromkeys(source_of(name, self._present) for name in names)
        return [name for name in wanted if name in self._present] or ["request_id"]

    def _group_bytes(self, index: int, names: Sequence[str]) -> int:
        group = self._footer.row_group(index)
        if not self._seal.applies:  # at a damaged footer, pyarrow's `group.column` aborts the process
            return int(group.total_byte_size)
        chunks = (group.column(i) for i in range(group.num_columns))
        return sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.partition(".")[0] in names)

    def _check_version(self) -> None:
        version = self.metadata.get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise Unusable(f"is in format {version}, newer than this replay's {FORMAT_VERSION}. Upgrade replay.")
        if unknown := sorted(set(self.metadata.get("requires", ())) - {*FEATURES.values(), COPIES, PHASES}):
            raise Unusable(f"requires {', '.join(unknown)}, which only a newer replay knows. Upgrade replay.")

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            raise InputError(f"{self.path} {error}") from None
        except (pa.ArrowException, OSError, ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
            cause = one_line(error)
            raise InputError(f"{self.path} is damaged or truncated ({cause}). Copy it or make it again.") from None


def _without_secrets(batch: pa.RecordBatch) -> pa.RecordBatch:
    extras = pa.array([_scrubbed(extra)[0] for extra in batch["extra"].to_pylist()], pa.string())
    return batch.set_column(batch.schema.get_field_index("extra"), KNOWN_FIELDS["extra"], extras)


@functools.lru_cache(256)
def _scrubbed(extra: str | None) -> tuple[str | None, list[str]]:
    """The text without its secrets, and the names of the fields that had some."""
    kept, names = without_secrets(json.loads(extra or "{}"))
    if not names:
        return extra, []
    return json.dumps(kept, separators=(",", ":")) if kept else None, names


def _open(path: Path) -> pa.OSFile:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        if journal_path(path).exists():
            raise InputError(
                f"{path} does not exist, but its run left a journal. If that run has ended, "
                f"`replay recover {path}` finishes the result."
            ) from None
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a trace or a result file.") from None
    if not magic:
        raise InputError(f"{path} is empty. Copy it or make it again.")
    if magic != b"PAR1":
        raise InputError(f"{path} is not a Parquet file. If it is a dataset, `replay convert {path}` makes a trace.")
    return pa.OSFile(str(path))
