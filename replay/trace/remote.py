"""Traces and results in object stores: `s3://` and `gs://` URLs, through pyarrow's file systems.

Every command works on local files. So a URL stands for a copy in the user's cache folder, which is fetched before the
work and, if it is an output, uploaded after it. The journal thus stays local, and what could not be uploaded is still
there. Credentials, regions and endpoints come from each store's usual variables and files.
"""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from replay.errors import InputError, ReplayError, one_line, setting
from replay.printable import URLS_OF_COPIES

_URL = re.compile(r"(s3|gs):/+(.*)", re.IGNORECASE | re.DOTALL)  # a Path keeps only one of the two slashes


def is_remote(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def check_apart(output: str | os.PathLike[str], inputs: Iterable[object]) -> None:
    """Their local copies differ, so nothing later would notice that the upload replaces an input."""
    paths = (each for each in inputs if isinstance(each, str | os.PathLike))
    if is_remote(output) and any(Path(each) == Path(output) for each in paths):
        raise InputError("The output's URL is also the input, which would be lost. Choose another name.")


@contextlib.contextmanager
def fetched(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A local file or folder with the contents of an input."""
    if not is_remote(path):
        yield Path(path)
        return
    remote = _Remote(path)
    with tempfile.TemporaryDirectory(prefix="replay-") as folder:
        local = Path(folder, remote.key.rpartition("/")[2])
        if not remote.download(local):
            raise InputError(f"{remote.url} does not exist. Check the bucket and the name.")
        URLS_OF_COPIES[str(local)] = remote.url
        yield local


@contextlib.contextmanager
def uploaded(path: str | os.PathLike[str], force: bool, folder: bool = False) -> Iterator[Path]:
    """A local path to write an output to. What is there when the block ends is uploaded, however it ends.

    A `folder` starts with what the store has under its name, so that a study can go on.
    """
    if not is_remote(path):
        yield Path(path)
        return
    remote = _Remote(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    local = cache / "replay" / "uploads" / remote.scheme / remote.key
    try:
        local.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {local.parent}: {error.strerror}. Set XDG_CACHE_HOME to a folder.") from None
    remote.check_writable()
    if not folder and remote.exists() and not force:
        raise InputError(f"{remote.url} already exists. Pass {setting('force', True)}, or choose another name.")
    if not folder and local.exists() and not force:
        raise InputError(
            f"An earlier {remote.url} was never uploaded, and is still in {local}. Move that, or pass "
            f"{setting('force', True)} to replace it."
        )
    if folder and not local.exists():
        remote.download(local)
    before = _stamps(local)
    URLS_OF_COPIES[str(local)] = remote.url
    try:
        yield local
    finally:
        after = _stamps(local)
        if folder or after != before:
            remote.upload(local, list(after), deleted=[name for name in before if name not in after])
            _tidy(local)


def _stamps(local: Path) -> dict[Path, int]:
    files = [local] if local.is_file() else sorted(local.rglob("*"))
    return {each: each.stat().st_mtime_ns for each in files if each.is_file() and each.suffix != ".journal"}


def _tidy(local: Path) -> None:
    """Unless a run in it died: `replay recover` needs the journal."""
    if local.is_file():
        local.unlink()
    elif not any(local.rglob("*.journal")):
        shutil.rmtree(local, ignore_errors=True)


class _Remote:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        match = _URL.match(os.fspath(path))
        assert match
        self.scheme, self.key = match[1].lower(), match[2].rstrip("/")
        self.url = f"{self.scheme}://{self.key}"
        if "@" in self.key.partition("/")[0] or "?" in self.key:  # not repeated: it may hold a key
            raise InputError(f"A {self.scheme}:// URL holds only a bucket and a name. Give the rest in variables.")
        if "/" not in self.key or {"", ".", ".."} & set(self.key.split("/")):
            raise InputError(f"{self.url} must name a bucket and something in it: {self.scheme}://bucket/name.")
        with self._failing("reach"):
            self._store = self._open()

    def exists(self) -> bool:
        from pyarrow import fs

        with self._failing("read"):
            return bool(self._store.get_file_info(self.key).type != fs.FileType.NotFound)

    def check_writable(self) -> None:
        probe = f"{self.key}.{uuid.uuid4().hex}.tmp"
        with self._failing("write to"):
            self._store.open_output_stream(probe).close()
        with contextlib.suppress(OSError):  # many buckets let a job write, and not delete
            self._store.delete_file(probe)

    def download(self, local: Path) -> bool:
        """False if there is nothing of that name."""
        from pyarrow import fs

        with self._failing("read"):
            found = self._store.get_file_info(self.key)
            if found.type == fs.FileType.Directory:
                listed = self._store.get_file_info(fs.FileSelector(self.key, recursive=True))
            else:
                listed = [found]
            files = [each.path for each in listed if each.is_file and ".." not in each.path.split("/")]
            for key in files:
                target = Path(f"{local}{key.removeprefix(self.key)}")
                target.parent.mkdir(parents=True, exist_ok=True)
                with self._store.open_input_stream(key, compression=None) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
        return bool(files)

    def upload(self, local: Path, files: list[Path], deleted: list[Path]) -> None:
        from pyarrow import fs

        def key_of(file: Path) -> str:
            return self.key + str(file).removeprefix(str(local))

        try:
            for file in files:
                fs.copy_files(str(file), key_of(file), fs.LocalFileSystem(), self._store)
            for file in deleted:
                with contextlib.suppress(FileNotFoundError):
                    self._store.delete_file(key_of(file))
        except OSError as error:
            del URLS_OF_COPIES[str(local)]
            raise ReplayError(
                f"Cannot upload {self.url}: {_cause(error)}. Nothing is lost: it is in {local}."
            ) from None

    def _open(self) -> Any:
        from pyarrow import fs

        if self.scheme == "gs":
            return fs.GcsFileSystem()
        # With an endpoint or a region given, nothing but that endpoint is asked where the bucket is.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not region:
            region = "us-east-1" if endpoint else fs.resolve_s3_region(self.key.partition("/")[0])
        return fs.S3FileSystem(region=region, endpoint_override=endpoint)

    @contextlib.contextmanager
    def _failing(self, to: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cure = "Check that the bucket exists, and the credentials in the environment."
            raise InputError(f"Cannot {to} {self.url}: {_cause(error)}. {cure}") from None


def _cause(error: Exception) -> str:
    return one_line(error, 300).rstrip(".")
