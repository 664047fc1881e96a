"""Opens a file, a folder or a Hugging Face dataset, and tells from the content how its rows are stored."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from replay.compile.conversation import OnStep, Tally
from replay.compile.recipe import Traffic
from replay.compile.sources.advice import Cure, Refusal
from replay.compile.sources.files.csv_rows import HEADER_LINES, bare_column, csv_rows, is_bare_column, possible_headers
from replay.compile.sources.files.json_rows import json_rows
from replay.compile.sources.values import MOST_ROW_CHARACTERS, TOO_LARGE, shown
from replay.compile.text.tokenizer import quiet_libraries
from replay.errors import InputError, one_line, setting

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_DATA_SUFFIXES = {*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".traj", ".parquet", ".arrow"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\b.*|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{"\]]|\Z))')
_MOST_BLANK_LINES = 1 << 20  # the rows of a spreadsheet
AS_TEXT = Cure("for one prompt a line, pass {}", {"format": "text"})
_LFS_POINTER = "version https://git-lfs"


class Hints(NamedTuple):
    """What only someone who knows the formats can say."""

    is_header: Callable[[list[str], bool], bool]  # takes names, and whether they might be a line of prose
    is_piece: Callable[[Any], bool]  # whether a value is only a piece of a row, as a message is of a chat


class SourceTable(NamedTuple):
    name: str
    path: Path | None  # None for a dataset from the hub
    rows: Iterator[tuple[str, Any]]  # each row's place, and its value or a `BadRow`
    unwrapped: bool = False  # whether the rows were a list inside the file's only object


def source_files(traffic: Traffic, tally: Tally) -> list[Path]:
    """None for a dataset that Hugging Face's library reads."""
    source = traffic.source or ""
    path = Path(source)
    try:
        if source.startswith("hf:") or (path.is_dir() and (traffic.split or traffic.config)):
            return []
        paths = _data_files(path, tally) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    if traffic.split or traffic.config:
        raise InputError(f"{setting('split')} and {setting('config')} need a folder or hf:NAME, not {source}.")
    return paths


def tables(paths: list[Path], traffic: Traffic, hints: Hints, tally: Tally, on_step: OnStep) -> Iterator[SourceTable]:
    """The rows of each file. Each must be read before the next is asked for."""
    if not paths:
        rows = ((f"{traffic.source}, row {number}", row) for number, row in _hub_rows(traffic, tally, on_step))
        yield SourceTable(traffic.source or "", None, rows)
    for path in paths:
        with _refusing(path), path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as borrowed:
            unit, numbered = _rows(path, borrowed, traffic, hints, tally)  # whose wrappers close it when done
            yield SourceTable(str(path), path, _watched(numbered, f"{path}, {unit}", path, file, on_step))


def listed(paths: list[Path]) -> str:
    names = ", ".join(path.name for path in paths[:5])
    return f"{names}, ..." if len(paths) > 5 else names


def _data_files(folder: Path, tally: Tally) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    files = [path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    files = [path for path in files if not _NOT_DATA.fullmatch(path.name)]
    data = [path for path in files if _DATA_SUFFIXES & _suffixes(path)]
    if not data:
        raise InputError(f"{folder} has no file that ends in {', '.join(sorted(_DATA_SUFFIXES))}. Name a file.")
    for verb, some in (("read", data), ("not read", sorted(set(files) - set(data)))):
        tally.remarks[f"Files {verb} ({{}}): {listed(some)}."] = len(some)
    return data


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes[-2:]}


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not in the encoding expected ({error}). Pass {setting('encoding')}.") from None
    except (OSError, EOFError, ValueError, OverflowError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {cause}. Check the path and its permissions.") from None
        cause = one_line(error)
        raise InputError(f"{path} is damaged or truncated ({cause}). Copy or download it again.") from None


def _watched(rows: Iterable[Any], place: str, path: Path, file: io.BufferedReader, on_step: OnStep) -> Iterator[Any]:
    size = path.stat().st_size if file.seekable() else None
    with _refusing(path):
        for index, (number, row) in enumerate(rows):
            if index % 256 == 0:
                on_step("Reading", file.raw.tell() if size else index, size)
            yield f"{place} {number}", row


def _rows(
    path: Path, file: io.BufferedReader, traffic: Traffic, hints: Hints, tally: Tally
) -> tuple[str, Iterable[Any]]:
    head = file.peek(8)
    if head.startswith(b"PAR1"):
        parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)
        return "row", _arrow_rows(parquet.iter_batches(256, use_threads=False))
    if head.startswith((b"\xff\xff\xff\xff", b"ARROW1")):
        file.read(8 if head.startswith(b"ARROW1") else 0)  # the file format is the stream format in a wrapper
        return "row", _arrow_rows(pa.ipc.open_stream(file))
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            file = io.BufferedReader(unpack(file))
            head = file.peek(8)
            break
    try:
        text = io.TextIOWrapper(file, traffic.encoding or json.detect_encoding(head), "surrogateescape")
    except LookupError:
        raise InputError(f"{setting('encoding', traffic.encoding)} is not known. Try cp1252 or gb18030.") from None
    start = text.read(1 << 16).lstrip("\ufeff")
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`.")
    if start.count("\0") > 8 or head.startswith((b"PAR1", b"PK\3\4")):
        raise InputError(
            f"{path} is not text, Parquet or Arrow. Unpack it if it is an archive, or save it as CSV if a spreadsheet."
        )
    return "line", _text_rows(path, start, text, traffic, hints, tally)


def _text_rows(
    path: Path, start: str, text: io.TextIOBase, traffic: Traffic, hints: Hints, tally: Tally
) -> Iterable[Any]:
    suffixes = _suffixes(path)
    if traffic.format != "text" and _JSON_START.match(start):
        pending = [start]
        return json_rows(lambda size: pending.pop() if pending else text.read(size), hints.is_piece)
    lines = _lines(path, start, text)
    top = list(itertools.islice(lines, HEADER_LINES))
    if traffic.format != "text" and suffixes & _JSON_SUFFIXES and any(map(_JSON_START.match, top)):
        rest = itertools.chain(top, lines)  # JSON whose first row is a bad one
        return json_rows(lambda _: next(rest, ""), hints.is_piece)
    tabular = bool(suffixes & {".csv", ".tsv"} or traffic.columns or traffic.format not in (None, "text"))
    headers = list(possible_headers(top))
    header = next((each for each in headers if hints.is_header(each.names, not tabular)), None)
    if tabular and not header:
        if not (traffic.format or traffic.columns) and is_bare_column(headers):
            return bare_column(itertools.chain(top, lines))
        header = max(headers, key=lambda each: len(each.names), default=None)
    if traffic.format != "text" and header:
        above = sum(bool(line.strip(f"{header.delimiter} \n")) for line in top[: header.line - 1])
        as_text = setting("format", "text")
        tally.remarks[f"Lines above the header, which were left out: {{}}. {as_text} takes each as a prompt."] += above
        return csv_rows(itertools.chain(top[header.line :], lines), header)
    if traffic.format != "text" and suffixes & _JSON_SUFFIXES and start.strip():
        raise Refusal(f"{path} is not JSON: it begins {shown(start)}", AS_TEXT)
    numbered = enumerate(itertools.chain(top, lines), 1)
    return ((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def _lines(path: Path, start: str, text: io.TextIOBase) -> Iterator[str]:
    blank = 0
    first = io.StringIO(start + text.readline(MOST_ROW_CHARACTERS))
    for number, line in enumerate(itertools.chain(first, iter(lambda: text.readline(MOST_ROW_CHARACTERS), "")), 1):
        if len(line) >= MOST_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number} {TOO_LARGE}. Remove it.")
        if line.isspace():
            blank += 1
        if blank > _MOST_BLANK_LINES and blank > 100 * (number - blank):
            raise InputError(f"{path} has over {_MOST_BLANK_LINES:,} blank lines and little else. Check it.")
        yield line


def _arrow_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    return enumerate((_unpadded(row) for batch in batches for row in _in_python(batch)), 1)


def _in_python(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    schema = pa.schema([field.with_type(_without_nanoseconds(field.type)) for field in batch.schema])
    return list((batch if schema == batch.schema else batch.cast(schema, safe=False)).to_pylist())


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
    """Arrow needs pandas for those. As text, a date keeps them."""
    if getattr(kind, "unit", None) == "ns":
        return pa.duration("us") if pa.types.is_duration(kind) else pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_nanoseconds(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_without_nanoseconds(kind.value_type)))
    return kind


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the fields of all the others, as nulls."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return {name: strip(value) for name, value in row.items()}


def _hub_rows(traffic: Traffic, tally: Tally, on_step: OnStep) -> Iterator[tuple[int, Any]]:
    name = (traffic.source or "").removeprefix("hf:")
    try:
        with quiet_libraries():
            import datasets

            datasets.disable_progress_bars()
            splits = datasets.load_dataset(name, traffic.config, streaming=True)
        split = traffic.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(f"{name} has no split {split!r}. Give {setting('split')} one of {', '.join(splits)}.")
        if len(splits) > 1:
            tally.say(f"The split {split} was read, of {', '.join(splits)}.")
        for number, row in enumerate(splits[split], 1):
            on_step("Reading", number, None)
            yield number, _unpadded(row)
    except InputError:
        raise
    except Exception as error:  # the library raises every kind
        cause = one_line(error, 300).rstrip(".")
        raise InputError(f"Cannot load {name} ({cause}). Check its name, {setting('config')} and HF_TOKEN.") from None
