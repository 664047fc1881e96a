"""From the settings and the environment to the way a server is reached."""

import os
import ssl
import sys
import urllib.request
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from replay.errors import InputError, setting
from replay.run.shard.messages import Route
from replay.secrets import hide_secrets
from replay.settings import Settings
from replay.wire import Api
from replay.wire.target import Target, check_replica_header, check_session_header


def routes_of(settings: Settings, apis: Sequence[Api], secrets: Sequence[str] = ()) -> list[Route]:
    """One for each replica, with the key and headers of the APIs that will be spoken. Further `secrets` are hidden."""
    urls = settings.urls or [os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE") or ""]
    if urls == [""]:
        raise InputError(
            f"No server is named. Pass {setting('url')}, such as http://localhost:8000, or set OPENAI_BASE_URL."
        )
    if settings.api_key_env and not os.environ.get(settings.api_key_env, "").strip():
        # The name is not repeated: it may be the key itself.
        raise InputError(f"The variable that {setting('api_key_env')} names is not set. Give its name, not the key.")
    keys = [os.environ.get(settings.api_key_env or api.key_variable, "").strip() for api in apis]
    headers = {api.key_header: key for api, key in zip(apis, keys, strict=True) if api.key_header and key}
    headers |= {name: value for api in apis for name, value in api.headers.items()}
    if settings.session_header is not None:
        check_session_header(settings.session_header, [*headers, *settings.headers])
    if settings.replica_header is not None:
        check_replica_header(settings.replica_header)
    headers = {name: value for name, value in headers.items() if name not in settings.headers} | dict(settings.headers)
    routes = [_route(url, headers, next(filter(None, keys), None), settings, secrets) for url in urls]
    if len({route.transport for route in routes}) > 1:  # a proxy is named for only some
        return [replace(route, transport="aiohttp") for route in routes]
    return routes


def metrics_routes(settings: Settings, servers: Sequence[Route]) -> list[Route]:
    """To the pages that the user named. A server's key and headers go only to a page at that server's own origin."""
    routes = []
    for url in settings.metrics_urls:
        try:
            route = _route(url, {}, None, replace(settings, transport="aiohttp"), is_api=False)
        except InputError as error:
            raise InputError(f"{setting('metrics_url')}: {error.message}") from None
        target = route.target
        if beside := next((each.target for each in servers if each.target.origin == target.origin), None):
            target = replace(target, headers=beside.headers | target.headers, secrets=beside.secrets + target.secrets)
        routes.append(replace(route, target=target, metrics_paths=(target.path(""),)))
    return routes


def _route(
    url: str,
    headers: dict[str, str],
    key: str | None,
    settings: Settings,
    hidden: Sequence[str] = (),
    is_api: bool = True,
) -> Route:
    secrets = list(hidden)
    hide_secrets(dict(settings.extra_body), secrets)
    proxy = _proxy_for(Target.parse(url, {}))
    if proxy and (password := urlsplit(proxy).password):
        secrets += [password, unquote(password)]
    target = Target.parse(url, headers, key, secrets, is_api)
    transport = settings.transport
    if transport == "auto":
        transport = "kernel" if sys.platform == "linux" and not proxy else "aiohttp"
    if transport == "kernel" and sys.platform != "linux":
        raise InputError(f"The kernel transport needs Linux. Use {setting('transport', 'auto')}.")
    if transport == "kernel" and proxy:
        raise InputError(
            f"The kernel transport cannot use the proxy that the environment names. Add {target.host} to NO_PROXY, "
            f"or use {setting('transport', 'auto')}."
        )
    return Route(target, transport, proxy, _certificates(settings.ca_cert), settings.insecure)


def _proxy_for(target: Target) -> str | None:
    proxy = urllib.request.getproxies().get("https" if target.tls else "http")
    if not proxy or urllib.request.proxy_bypass(f"{target.host}:{target.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        parts = urlsplit(proxy)
        usable = parts.scheme in ("http", "https") and parts.port != 0  # reading a bad port raises
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"The environment's proxy is not an HTTP proxy. Mend it, or add {target.host} to NO_PROXY.")
    return proxy


def _certificates(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        pem = Path(path).read_bytes().decode("ascii", "ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{setting('ca_cert', path)} holds no certificate. Name a file in PEM format.") from None
    except OSError as error:
        raise InputError(f"Cannot read {setting('ca_cert', path)}: {error.strerror}. Check the path.") from None
    return pem
