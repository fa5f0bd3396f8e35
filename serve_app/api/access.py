"""Access control. A server with API keys requires one; a server with none answers locally.

Without keys, it checks the caller's address and the Host and Origin headers, so that neither
another machine nor another site's web page can use the server.
"""

import ipaddress
import re
import socket
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.call import Call
from serve_app.api.errors import HttpError
from serve_app.api.keys import Key, Keys
from serve_app.api.site import HEALTH_PATH
from serve_app.settings.api import WAYS_TO_OPEN, ApiSettings

FROM_HANDLE = "gptj.from_handle"
"""The key that marks the ASGI scope of a request from a Serve handle. HTTP cannot set it."""

_THIS_MACHINE = {"localhost", "0.0.0.0", "::", "host.docker.internal", socket.gethostname().lower()}
_PRIVATE_DOMAINS = (".local", ".internal", ".svc")
"""Suffixes under which nobody can register a public domain name."""
_FORWARDED_FOR = re.compile(r'\bfor="?([^",;]*)', re.IGNORECASE)


async def check_access(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """The middleware layer that raises a 401 or a 403 for a caller who may not use the server."""
    call = Call.of(scope)
    headers = Headers(scope=scope)
    settings = call.service.settings
    call.has_internals = bool(settings.internals or scope.get(FROM_HANDLE))
    if scope.get(FROM_HANDLE):
        pass  # Whoever holds a handle can already run code on the cluster.
    elif settings.guarded:
        if call.dialect.needs_key:
            call.key = _require_key(call.service.keys, headers)
    elif call.route != HEALTH_PATH:  # Health probes come from other machines, with any Host.
        _require_local_caller(settings, scope, headers)
        _require_own_host(settings, headers)
        _require_own_origin(settings, headers)
    await app(scope, receive, send)


def _require_key(keys: Keys, headers: Headers) -> Key:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        message = "an API key is needed: send the header Authorization: Bearer KEY"
    elif key := keys.identify(token.strip()):
        return key
    else:
        message = "the API key is not valid for this server"
    raise HttpError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _require_local_caller(settings: ApiSettings, scope: Scope, headers: Headers) -> None:
    """Raise a 403 unless every address of the connection and its forwarding headers is loopback.

    A forwarding header can show that a caller is remote, but never that it is local. Serve's proxy
    may rewrite `client` from such a header. Nothing rewrites `server`, the address that the
    connection reached, so both ends count. A call within the process has neither.
    """
    if settings.allow_anonymous:
        return
    addresses = [scope[end][0] for end in ("client", "server") if scope.get(end)]
    for value in headers.getlist("x-forwarded-for") + headers.getlist("x-real-ip"):
        addresses += value.split(",")
    for value in headers.getlist("forwarded"):
        addresses += _FORWARDED_FOR.findall(value)
    if not all(is_loopback(_hostname(address)) for address in addresses):
        message = f"this server has no API key, so it answers only its own machine. {WAYS_TO_OPEN}"
        raise HttpError(403, message, "not_open")


def _require_own_host(settings: ApiSettings, headers: Headers) -> None:
    """Raise a 403 if the Host header is not one of this server's names.

    This stops DNS rebinding, in which a web page points its own domain at this server.
    """
    host = headers.get("host", "localhost")
    name = _hostname(host)
    if name in _THIS_MACHINE or is_loopback(name) or name.endswith(".localhost"):
        return
    if name in settings.allowed_hosts or "*" in settings.allowed_hosts:
        return
    if settings.allow_anonymous and _is_private_name(name):
        return
    message = (
        f"this server has no API key, and does not answer to the name {host[:100]!a}. "
        "Add the name to allowed_hosts, or set GPTJ_API_KEY"
    )
    raise HttpError(403, message, "foreign_host")


def _require_own_origin(settings: ApiSettings, headers: Headers) -> None:
    """Raise a 403 if the request comes from a web page of an origin that is not allowed.

    CORS alone only hides the reply: a browser still sends any page's plain POST.
    """
    origin = headers.get("origin")
    if origin is None or origin in settings.cors_origins or "*" in settings.cors_origins:
        return
    authority = origin.partition("://")[2]
    # A reverse proxy may replace Host, so an origin in allowed_hosts passes too.
    if authority == headers.get("host") or _hostname(authority) in settings.allowed_hosts:
        return
    message = (
        f"this server has no API key, and does not answer pages from {origin[:100]!a}. "
        "Add that origin to cors_origins"
    )
    raise HttpError(403, message, "foreign_origin")


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _is_private_name(name: str) -> bool:
    """Return whether `name` is an IP address, or a name that only a local network resolves."""
    is_one_label = bool(name) and "." not in name
    return is_one_label or name.endswith(_PRIVATE_DOMAINS) or _ip_address(name) is not None


def _hostname(authority: str) -> str:
    """Return the host of `host:port` in lower case with no brackets, or "" if it is malformed."""
    authority = authority.strip()
    if _ip_address(authority):
        return authority
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


@lru_cache(maxsize=256)  # Parsing is slow, and the same few addresses keep coming.
def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
