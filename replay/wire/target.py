"""Where requests go, with which headers, and which parts of that must never be shown."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from replay.errors import InputError, setting
from replay.secrets import HIDDEN, SHORTEST_SECRET, is_plain, is_secret, masked, scrubbed, spellings_of
from replay.version import __version__
from replay.wire.apis import APIS

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
OWN_HEADERS = {"content-length", "transfer-encoding", "accept-encoding", "x-request-id"}
_USUAL_HEADERS = {
    "User-Agent": f"replay/{__version__}",
    "Accept": "text/event-stream, application/json",
    "Accept-Encoding": "identity",  # a compressor would hold tokens back
    "Content-Type": "application/json",
}
_API_ROOT = re.compile(r"/v\d+((alpha|beta)\d*)?(/|$)|/openai/deployments/[^/]+$")
_PUBLIC_HEADERS = {"accept", "content-type", "host", "user-agent", "anthropic-version", "anthropic-beta", "openai-beta"}
_PUBLIC_PARAMETERS = {"api-version", "version", "model"}
_VERSION = re.compile(r"v\d+((alpha|beta)\d*)?")
_BEFORE_NAMES = {"deployments", "models", "endpoints"}  # the segment after one of these is a model's name
_URL_CHARACTERS = "/%:@!$&'()*+,;=?"


@dataclass(frozen=True)
class Target:
    tls: bool
    host: str
    port: int
    prefix: str = field(repr=False)  # the path before an endpoint's, such as /v1
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    shown_path: str  # the prefix and the query, with only what is known to be harmless

    @classmethod
    def parse(
        cls,
        url: str,
        headers: Mapping[str, str],
        api_key: str | None = None,
        secrets: Iterable[str] = (),
        is_api: bool = True,
    ) -> Self:
        """A URL that is of no API is of a page of metrics, and its path stays as it is."""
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
            if name.lower() in OWN_HEADERS:
                raise InputError(f"replay sets the header {name} itself. Leave it out of {setting('headers')}.")
            sent = {n: v for n, v in sent.items() if n.lower() != name.lower()} | {name: value}
            if is_secret(name) or not (name.lower() in _PUBLIC_HEADERS or is_plain(value)):
                hidden += [value, value.rpartition(" ")[2]]
        _check_headers(sent)
        tls, query = parts.scheme == "https", quote(parts.query, _URL_CHARACTERS)
        prefix = _prefix(parts.path) if is_api else _page_path(parts.path)
        in_url: list[str] = []
        shown = _shown_path(prefix, in_url) + _shown_query(query, in_url)
        hidden += [*in_url, *map(unquote, in_url)]
        return cls(tls, host, port or (443 if tls else 80), prefix, query, sent, spellings_of(hidden), shown)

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
        return self.origin + self.shown_path

    def path(self, route: str) -> str:
        return self.prefix + route + (f"?{self.query}" if self.query else "")

    def path_outside_api(self, route: str) -> str:
        """For what a server has beside /v1, such as /metrics."""
        return replace(self, prefix=self.prefix.removesuffix("/v1")).path(route)

    def scrub(self, text: str) -> str:
        return scrubbed(text, self.secrets)


def _prefix(path: str) -> str:
    """/v1 is added unless the path says where the API is: by a whole endpoint, a version, or an Azure deployment."""
    path = quote(path.rstrip("/"), _URL_CHARACTERS)
    if endpoint := max((api.path for api in APIS.values() if path.endswith(api.path)), key=len, default=""):
        return path.removesuffix(endpoint)
    return path if _API_ROOT.search(path) else path + "/v1"


def _page_path(path: str) -> str:
    return quote(path, _URL_CHARACTERS) if path.strip("/") else "/metrics"


def _shown_path(path: str, found: list[str]) -> str:
    shown = []
    for before, segment in pairwise(["", *path.split("/")]):
        if is_plain(segment) or _VERSION.fullmatch(segment) or before in _BEFORE_NAMES:
            shown.append(segment)
        else:
            shown.append(masked(segment))
            found.append(segment)
    return "/".join(shown)


def _shown_query(query: str, found: list[str]) -> str:
    shown = []
    for pair in filter(None, query.split("&")):
        name, equals, value = pair.partition("=")
        if not equals:
            name, value = "", name
        if is_secret(name):
            found.append(value)
            value = HIDDEN
        elif name not in _PUBLIC_PARAMETERS and len(value) >= SHORTEST_SECRET:
            if not is_plain(value):
                found.append(value)
            value = masked(value)
        shown.append(name + equals + value)
    return f"?{'&'.join(shown)}" if shown else ""


def check_session_header(name: str, others: Iterable[str]) -> None:
    taken = {*OWN_HEADERS, *map(str.lower, [*others, *_USUAL_HEADERS]), "host", "authorization", "connection"}
    taken.add("traceparent")
    if not HEADER_NAME.fullmatch(name) or name.lower() in taken:
        raise InputError(
            f"{setting('session_header')} must name a header that is not sent otherwise, such as X-Session-Id."
        )


def check_replica_header(name: str) -> None:
    if not HEADER_NAME.fullmatch(name):
        raise InputError(f"{setting('replica_header')} must be a header's name alone, such as X-Served-By.")


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise InputError("A header's name has a space or another odd character. Write it like 'X-Team'.")
        if not HEADER_VALUE.fullmatch(value):
            source = f" (from the key's variable or {setting('headers')})" if is_secret(name) else ""
            raise InputError(f"The header {name}{source} holds a line break or a non-ASCII character. Remove it.")
