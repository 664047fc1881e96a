"""A plain GET, for what is asked of a server outside the measurement. It loads far quicker than aiohttp."""

import http.client
import urllib.request
from dataclasses import dataclass

from replay.net.transport import describe, tls_context
from replay.run.shard.messages import Route

_MOST_BYTES = 16 << 20


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    status: int
    location: str | None
    body: bytes


def get(route: Route, path: str, timeout_s: float) -> Answer:
    """Gives any status as it is: this opener has no handler for redirects or errors."""
    target = route.target
    opener = urllib.request.OpenerDirector()
    opener.add_handler(
        urllib.request.HTTPSHandler(context=tls_context(route)) if target.tls else urllib.request.HTTPHandler()
    )
    if route.proxy:
        opener.add_handler(urllib.request.ProxyHandler({"https" if target.tls else "http": route.proxy}))
    request = urllib.request.Request(target.origin + path, headers=target.headers | {"Accept": "*/*"})
    try:
        with opener.open(request, timeout=timeout_s) as response:
            return Answer(response.status, response.headers.get("Location"), response.read(_MOST_BYTES))
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        words = describe(cause) if isinstance(cause, BaseException) else cause
        if isinstance(cause, http.client.BadStatusLine) and not isinstance(cause, OSError):
            words = "its answer is not HTTP"
        raise Unreachable(target.scrub(words)) from None
