"""Writes traces and results as Parquet, in bounded memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replay.trace.hashes import Hashes
from replay.trace.output import atomic_output
from replay.trace.schema import FORMAT_VERSION, METADATA_KEY
from replay.trace.seal import SEAL_KEY, blank_seal, seal_file

_ROW_GROUP_BYTES = 8 << 20
_PAGE_BYTES = 64 << 10  # a run reads a page between two sends, so each must be quick to unpack


def write_file(
    path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Writes the rows, atomically, and returns the metadata as stored: `metadata` plus the version and both hashes.

    `metadata` is read after the last batch, so whatever makes the batches may still add to it.
    """
    hashes = Hashes()
    with atomic_output(path) as temporary:
        with _writer(temporary, schema) as writer:
            for group in _row_groups(batches):
                for batch in group:
                    hashes.add(batch)
                writer.write_table(pa.Table.from_batches(group, schema))
            stored = {**metadata, "format_version": FORMAT_VERSION, "requires": [], **hashes.as_dict()}
            writer.add_key_value_metadata({METADATA_KEY: json.dumps(stored), SEAL_KEY: blank_seal(schema)})
        seal_file(temporary, schema)
    return stored


def _writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        write_page_checksum=True,
        data_page_size=_PAGE_BYTES,
        write_batch_size=8,  # values between checks of the page's size, and one prompt can be a megabyte
        use_dictionary=["model", "tag", "endpoint", "status", "finish_reason", "messages.list.element.role"],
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
