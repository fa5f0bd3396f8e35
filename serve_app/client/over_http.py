"""A connection to a server's URL."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import requests
from yarl import URL

from serve_app.client.connection import Reply

_CONNECT_SECONDS = 10


class HttpConnection:
    """A pool of HTTP connections to one server, with no limit on the calls in flight."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        # aiohttp refuses to send a key beside a user name in the URL, or one from ~/.netrc. So it
        # is not told to trust the environment, and `requests` finds the proxy and the certificates.
        self._url = str(URL(url).with_user(None)).rstrip("/") if api_key else url
        found = requests.Session().merge_environment_settings(url, {}, None, None, None)
        self._proxy = requests.utils.select_proxy(url, found["proxies"])
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        is_secure = url.lower().startswith("https:")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=not is_secure or _trusting(found["verify"])
            ),
            headers=headers,
            timeout=aiohttp.ClientTimeout(
                sock_connect=min(timeout, _CONNECT_SECONDS), sock_read=timeout
            ),
        )

    @asynccontextmanager
    async def request(self, method: str, path: str, body: bytes) -> AsyncIterator[Reply]:
        try:
            async with self._session.request(
                method, self._url + path, data=body or None, proxy=self._proxy
            ) as reply:
                yield Reply(
                    reply.status, reply.headers.get("Retry-After"), reply.content.iter_any()
                )
        except aiohttp.SocketTimeoutError:
            raise  # It is a TimeoutError too.
        except aiohttp.ClientConnectorError as error:
            refused = isinstance(error.os_error, ConnectionRefusedError)
            raise ConnectionError("Connection refused" if refused else str(error)) from error
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error) or type(error).__name__) from error

    async def close(self) -> None:
        await self._session.close()


def _trusting(bundle: str | bool | None) -> ssl.SSLContext:
    """Return a TLS context that trusts the file or folder in REQUESTS_CA_BUNDLE, or certifi's."""
    path = bundle if isinstance(bundle, str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
    if Path(path).is_dir():
        return ssl.create_default_context(capath=path)
    return ssl.create_default_context(cafile=path)
