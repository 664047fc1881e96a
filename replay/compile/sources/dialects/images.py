"""An image, however a dataset holds or names it, as the URL of a chat's image part."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from replay.compile.sources.advice import Cure
from replay.compile.sources.values import BadRow, shown

_MOST_BYTES = 20 << 20  # of one image: it must fit a row once it is in base64
_SENT_AS_THEY_ARE = ("JPEG", "PNG", "GIF", "WEBP")
_URL = re.compile(r"(https?://|data:)", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?)$", re.IGNORECASE)
_ONLY_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]+=*")
_BASE64 = ("/9j/", "iVBORw0KGgo")  # how a JPEG and a PNG begin


def is_image(value: Any) -> bool:
    """A column called `image` may as well name a container's."""
    if isinstance(value, str):
        return bool(_URL.match(value) or _FILE_NAME.search(value[-8:].strip()) or value.startswith(_BASE64))
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "path", "url"})
    return isinstance(value, bytes | Image.Image)


def image_url(value: Any, folder: Path | None) -> str:
    """A link stays one, and is never fetched. Files are read only for a dataset on this machine, in `folder`."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path")
    if isinstance(value, str):
        if value.startswith(_BASE64):
            return f"data:image/{'jpeg' if value[0] == '/' else 'png'};base64,{value}"
        if _URL.match(value) or folder is None:
            return value
        return _data_url(_contents(value, folder), value)
    if isinstance(value, bytes | Image.Image):
        return _data_url(value, "bytes")
    raise BadRow(f"has {shown(value)} as an image")


def is_sendable(url: str) -> bool:
    """A logger may put a mark or a reference of its own in the place of an image's bytes."""
    _, is_packed, packed = url.partition(";base64,")
    return bool(_URL.match(url) and (not is_packed or _ONLY_BASE64.fullmatch(packed)))


def _contents(name: str, folder: Path) -> bytes:
    local = name.strip().removeprefix("file://").replace("\\", "/")
    try:
        path = next(each for each in (folder / local, folder / "images" / local, Path(local)) if each.is_file())
        if path.stat().st_size > _MOST_BYTES:
            raise BadRow(f"names the image {shown(name)}, which is over the limit of {_MOST_BYTES >> 20} MiB")
        return path.read_bytes()
    except (StopIteration, OSError, ValueError):
        cure = Cure.naming("to leave out a column of images, pass {}", images="")
        raise BadRow(f"names the image {shown(name)}, which cannot be read in {folder.resolve()}", cure) from None


def _data_url(content: bytes | Image.Image, name: str) -> str:
    """Only what Pillow knows as an image gets into a trace, so a dataset cannot make us send any other file."""
    try:
        image = Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content
        kind = image.format
        if not isinstance(content, bytes) or kind not in _SENT_AS_THEY_ARE:
            saved, kind = io.BytesIO(), "PNG"
            image.convert("RGB").save(saved, kind)
            content = saved.getvalue()
    except (OSError, ValueError, Image.DecompressionBombError):
        raise BadRow(f"has {shown(name)} as an image, which it is not") from None
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"
