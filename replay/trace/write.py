"""Writes traces and results as Parquet, in bounded memory."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replay.trace.hashes import Hashes
from replay.trace.output import Sources, atomic_output
from replay.trace.schema import COPIES, FEATURES, FORMAT_VERSION, METADATA_KEY
from replay.trace.seal import SEAL_KEY, blank_seal, seal_file

_ROW_GROUP_BYTES = 8 << 20  # a writer holds two groups at once, and a reader one. Smaller ones would compress worse
_ROLES = ("messages.list.element.role", "added.list.element.role")
_PAGE_BYTES = 64 << 10  # a run reads a page between two sends, so each must be quick to unpack


def write_file(
    path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    metadata: Mapping[str, Any],
    hashes: Mapping[str, str] | None = None,
    features: Collection[str] = (),
    sources: Sources = (),
) -> dict[str, Any]:
    """Writes the rows, atomically, and returns the metadata as stored: `metadata` plus the version and both hashes.

    `metadata` is read after the last batch, so whatever makes the batches may still add to it. Unless `hashes` are
    given, compact batches need a column `request_hash`, which is stored only if the schema has it. It `requires`
    the `features` besides those of its columns, and its mode is no wider than that of its `sources`.
    """
    sums, groups = Hashes(), _row_groups(batches)
    requires = sorted({FEATURES[name] for name in schema.names if name in FEATURES} | set(features))
    with atomic_output(path, sources) as temporary:
        first = list(islice(groups, 1))
        with (
            _writer(temporary, schema, first[0] if first else [], COPIES in features) as writer,
            ThreadPoolExecutor(1) as thread,
        ):
            writing = thread.submit(lambda: None)  # each group is compressed while the next is made
            for group in chain(first, groups):
                if not hashes:
                    for batch in group:
                        sums.add(batch)
                table = pa.Table.from_batches([batch.select(schema.names) for batch in group], schema)
                writing.result()
                writing = thread.submit(writer.write_table, table)
            writing.result()
            stored = {**metadata, "format_version": FORMAT_VERSION, "requires": requires, **(hashes or sums.as_dict())}
            writer.add_key_value_metadata({METADATA_KEY: json.dumps(stored), SEAL_KEY: blank_seal(schema)})
        seal_file(temporary, schema)
    return stored


def _writer(path: Path, schema: pa.Schema, sample: list[pa.RecordBatch], has_copies: bool) -> pq.ParquetWriter:
    rows_a_page = _PAGE_BYTES * sum(map(len, sample)) // max(1, sum(batch.nbytes for batch in sample))
    repetitive = ["model", "tag", "endpoint", "status", "finish_reason", "agent", "url", "phase", *_ROLES]
    repetitive += ["tenant_headers", "cancel_reason"]
    if has_copies:
        repetitive.append("extra")  # each pass has the same tools
    return pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        write_page_checksum=True,
        data_page_size=_PAGE_BYTES,
        write_batch_size=max(8, rows_a_page // 2),  # values between checks of the page's size
        use_dictionary=repetitive,
        write_statistics=[field.name for field in schema if pa.types.is_integer(field.type)],
        store_schema=False,  # a stored Arrow schema would hide the metadata that is added at the end
    )


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
