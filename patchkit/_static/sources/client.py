"""HTTP for package indexes: certificates, credentials, and errors that name their cause."""

from __future__ import annotations

import base64
import netrc
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPSHandler, Request, build_opener

from patchkit._errors import UsageError

_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 2.0)
_PASSING_TROUBLE = (429, 502, 503, 504)


class NotFound(UsageError):
    """The server has no such page."""


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


class Client:
    def __init__(self, certificate: str | None) -> None:
        self._certificate = certificate
        self._context: ssl.SSLContext | None = None
        self._credentials: dict[tuple[str, str], str] = {}

    @contextmanager
    def get(self, url: str, **headers: str) -> Iterator[HTTPResponse]:
        shown = without_credentials(url)
        try:
            with self._open(self._request(url, headers)) as response:
                yield response
        except HTTPError as error:
            error.close()
            kind = NotFound if error.code == 404 else UsageError
            raise kind(f"{shown} answered {error.code} {error.reason}") from None
        except (URLError, HTTPException, ConnectionError, TimeoutError, ssl.SSLError) as error:
            raise UsageError(f"cannot reach {shown}: {getattr(error, 'reason', error)}") from None

    def _open(self, request: Request) -> HTTPResponse:
        opener = build_opener(HTTPSHandler(context=self._trust()))
        pauses = list(_PAUSES_SECONDS)
        while True:
            try:
                response: HTTPResponse = opener.open(request, timeout=_TIMEOUT_SECONDS)
                return response
            except HTTPError as error:
                if error.code not in _PASSING_TROUBLE or not pauses:
                    raise
                error.close()
                time.sleep(pauses.pop(0))

    def _trust(self) -> ssl.SSLContext:
        if self._context is None:
            bundle = self._certificate
            file, folder = (None, bundle) if os.path.isdir(bundle or "") else (bundle, None)
            try:
                self._context = ssl.create_default_context(cafile=file, capath=folder)
            except OSError as error:
                raise UsageError(f"cannot load the certificate {bundle}: {error}") from error
        return self._context

    def _request(self, url: str, headers: dict[str, str]) -> Request:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise UsageError(f"{without_credentials(url)} is neither a web address nor a folder")
        stated, _, server = parts.netloc.rpartition("@")
        origin = parts.scheme, server
        if stated:
            self._credentials[origin] = unquote(stated if ":" in stated else f"{stated}:")
        request = Request(without_credentials(url), headers={"User-Agent": "patchkit", **headers})
        # Credentials go to the server that they were given for, and follow no redirect.
        if credentials := self._credentials.get(origin) or _from_netrc(parts.hostname or ""):
            token = base64.b64encode(credentials.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return request


def _from_netrc(server: str) -> str | None:
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(server):
            return f"{entry[0]}:{entry[2]}"
    return None
