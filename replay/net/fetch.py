"""A plain GET, for what is asked of a server outside the measurement. It loads far quicker than aiohttp."""

import http.client
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass

from replay.net.origin import Origin, describe

_MOST_BYTES = 16 << 20


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    status: int
    location: str | None
    body: bytes


def get(origin: Origin, path: str, headers: Mapping[str, str], timeout_s: float) -> Answer:
    """Gives any status as it is: this opener has no handler for redirects or errors."""
    opener, tls = urllib.request.OpenerDirector(), origin.tls_context()
    opener.add_handler(urllib.request.HTTPSHandler(context=tls) if tls else urllib.request.HTTPHandler())
    if origin.proxy:
        opener.add_handler(urllib.request.ProxyHandler({"https" if tls else "http": origin.proxy}))
    request = urllib.request.Request(origin.url + path, headers={**headers, "Accept": "*/*"})
    try:
        with opener.open(request, timeout=timeout_s) as response:
            return Answer(response.status, response.headers.get("Location"), response.read(_MOST_BYTES))
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, http.client.BadStatusLine) and not isinstance(cause, OSError):
            cause = "its answer is not HTTP"
        raise Unreachable(describe(cause) if isinstance(cause, BaseException) else cause) from None
