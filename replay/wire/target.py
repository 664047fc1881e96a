"""Where requests go, with which headers, and which parts of that must never be shown."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from replay.errors import InputError, setting
from replay.secrets import HIDDEN, is_secret, spellings_of
from replay.version import __version__
from replay.wire.apis import APIS

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_OWN_HEADERS = {"content-length", "transfer-encoding", "accept-encoding", "x-request-id"}
_USUAL_HEADERS = {
    "User-Agent": f"replay/{__version__}",
    "Accept": "text/event-stream, application/json",
    "Accept-Encoding": "identity",  # a compressor would hold tokens back
    "Content-Type": "application/json",
}
_API_ROOT = re.compile(r"/v\d+((alpha|beta)\d*)?(/|$)|/openai/deployments/[^/]+$")
_URL_CHARACTERS = "/%:@!$&'()*+,;=?"


@dataclass(frozen=True)
class Target:
    tls: bool
    host: str
    port: int
    prefix: str  # the path before an endpoint's, such as /v1
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(
        cls, url: str, headers: Mapping[str, str], api_key: str | None = None, secrets: Iterable[str] = ()
    ) -> Self:
        # The message must not repeat the URL: a password in one that does not parse cannot be found and hidden.
        bad = InputError("The URL is not valid. Write it like http://localhost:8000, and percent-encode any password.")
        try:
            url.encode()  # an argument that was not UTF-8 fails here
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise bad from None
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host):
            raise bad
        if re.search("[^/]@", parts.path):  # the rest of a password with a slash in it
            raise bad
        hidden = [*secrets, api_key or "", parts.password or "", unquote(parts.password or "")]
        sent = dict(_USUAL_HEADERS)
        if parts.username is not None:
            login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            sent["Authorization"] = f"Basic {login}"
            hidden += [login, "" if parts.password else parts.username]
        elif api_key:
            sent["Authorization"] = f"Bearer {api_key}"
        for name, value in headers.items():
            if name.lower() in _OWN_HEADERS:
                raise InputError(f"replay sets the header {name} itself. Leave it out of {setting('headers')}.")
            sent = {n: v for n, v in sent.items() if n.lower() != name.lower()} | {name: value}
            if is_secret(name):
                hidden += [value, value.rpartition(" ")[2]]
        _check_headers(sent)
        for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
            if is_secret(name):
                hidden += [value, unquote(value)]
        tls = parts.scheme == "https"
        query = quote(parts.query, _URL_CHARACTERS)
        return cls(tls, host, port or (443 if tls else 80), _prefix(parts.path), query, sent, spellings_of(hidden))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    @property
    def shown(self) -> str:
        """The URL for files and messages."""
        pairs = (pair.partition("=") for pair in self.query.split("&") if pair)
        query = "&".join(name + is_ + (HIDDEN if is_secret(name) else value) for name, is_, value in pairs)
        return self.origin + self.prefix + (f"?{query}" if query else "")

    def path(self, route: str) -> str:
        return self.prefix + route + (f"?{self.query}" if self.query else "")

    def scrub(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


def _prefix(path: str) -> str:
    """/v1 is added unless the path says where the API is: by a whole endpoint, a version, or an Azure deployment."""
    path = quote(path.rstrip("/"), _URL_CHARACTERS)
    if endpoint := max((api.path for api in APIS.values() if path.endswith(api.path)), key=len, default=""):
        return path.removesuffix(endpoint)
    return path if _API_ROOT.search(path) else path + "/v1"


def check_session_header(name: str, others: Iterable[str]) -> None:
    taken = {*_OWN_HEADERS, *map(str.lower, [*others, *_USUAL_HEADERS]), "host", "authorization", "connection"}
    if not _HEADER_NAME.fullmatch(name) or name.lower() in taken:
        raise InputError(
            f"{setting('session_header')} must name a header that is not sent otherwise, such as X-Session-Id."
        )


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise InputError("A header's name has a space or another odd character. Write it like 'X-Team'.")
        if not _HEADER_VALUE.fullmatch(value):
            source = f" (from the key's variable or {setting('headers')})" if is_secret(name) else ""
            raise InputError(f"The header {name}{source} holds a line break or a non-ASCII character. Remove it.")
