"""Checksums of what Parquet's own leave out. One flipped bit in a page's header or the footer can change values.

The seal is text in the footer: the file's size, then a checksum of the footer and one of each column. A tool that
rewrites the file may copy the seal, but not the size, and a seal for another size is ignored.
"""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

SEAL_KEY = "replay_seal"
_WORD = 16  # hexadecimal digits


def blank_seal(schema: pa.Schema) -> str:
    """Holds the seal's place until the file is complete."""
    return "-" * _WORD * (2 + len(schema))


def seal_file(path: Path, schema: pa.Schema) -> None:
    blank = blank_seal(schema).encode()
    with pa.OSFile(str(path)) as file:
        footer, size = _footer(file), file.size()
        chunks = _chunks(pq.read_metadata(file))
        words = [size, xxhash.xxh3_64_intdigest(footer), *(_checksum(file, spans) for spans in chunks.values())]
    with path.open("rb+") as writable:
        writable.seek(size - len(footer) + footer.rindex(blank))
        writable.write(b"".join(b"%016x" % word for word in words).ljust(len(blank), b"-"))


class Seal:
    """Raises ValueError at damage. A column is checked when it is first wanted, so that others are never read."""

    def __init__(self, file: pa.OSFile, metadata: pq.FileMetaData) -> None:
        self._file = file
        self._unchecked: dict[str, tuple[list[range], bytes]] = {}
        text = (metadata.metadata or {}).get(SEAL_KEY.encode(), b"")
        words = [text[at : at + _WORD] for at in range(0, len(text), _WORD)]
        self.applies = words[:1] == [b"%016x" % file.size()]
        if not self.applies:
            return
        if xxhash.xxh3_64_hexdigest(_footer(file).replace(text, b"-" * len(text))).encode() != words[1]:
            raise ValueError("its footer fails its checksum")
        chunks = _chunks(metadata)
        self._unchecked = {name: (chunks[name], word) for name, word in zip(chunks, words[2:], strict=False)}

    def check(self, columns: Iterable[str]) -> None:
        for name in columns:
            if name in self._unchecked:
                spans, word = self._unchecked[name]
                if b"%016x" % _checksum(self._file, spans) != word:
                    raise ValueError(f"its column {name} fails its checksum")
                del self._unchecked[name]


def _footer(file: pa.OSFile) -> bytes:
    length = 8 + int.from_bytes(file.read_at(4, file.size() - 8), "little")
    footer: bytes = file.read_at(length, file.size() - length)
    return footer


def _chunks(metadata: pq.FileMetaData) -> dict[str, list[range]]:
    """Where each column's bytes lie."""
    spans: dict[str, list[range]] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            name = chunk.path_in_schema.partition(".")[0]
            spans.setdefault(name, []).append(range(start, start + chunk.total_compressed_size, 1 << 20))
    return spans


def _checksum(file: pa.OSFile, spans: list[range]) -> int:
    digest = xxhash.xxh3_64()
    for span in spans:
        for at in span:
            digest.update(file.read_at(min(span.step, span.stop - at), at))
    return digest.intdigest()
