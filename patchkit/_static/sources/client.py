"""HTTP for package indexes: unearth's session set up as pip's, and errors that name their cause."""

from __future__ import annotations

import ssl
from typing import Any
from urllib.parse import urlsplit

import truststore
from requests import Response
from requests.adapters import HTTPAdapter
from requests.exceptions import InvalidHeader, ProxyError, SSLError
from unearth.auth import MultiDomainBasicAuth

# unearth's other client, on httpx, retries nothing and reaches trusted hosts past the proxy.
from unearth.fetchers.legacy import PyPISession
from unearth.utils import get_netrc_auth, split_auth_from_url
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from patchkit._errors import UsageError
from patchkit._static.sources.configuration import IndexSettings, without_credentials

_CONNECT_SECONDS, _READ_SECONDS = 15, 60
_PASSING_TROUBLE = (429, 500, 502, 503, 504, 520, 527)


class ErrorStatus(UsageError):
    """An HTTP error status."""

    def __init__(self, url: str, response: Response) -> None:
        super().__init__(f"{url} answered {response.status_code} {response.reason}")
        self.status = response.status_code


class Client(PyPISession):
    """An HTTP session with pip's certificates, proxy, credentials and retries."""

    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        try:
            super().__init__(
                trusted_hosts=settings.trusted_hosts,
                timeout=settings.timeout or (_CONNECT_SECONDS, _READ_SECONDS),
            )
        except ValueError as error:
            raise UsageError(f"pip's trusted-host must be HOST or HOST:PORT: {error}") from None
        del self.adapters["file://"]  # or a server could redirect to it
        self.mount("https://", _SystemTrust())
        for adapter in self.adapters.values():
            assert isinstance(adapter, HTTPAdapter)
            adapter.max_retries = Retry(
                total=settings.retries,
                status_forcelist=_PASSING_TROUBLE,
                backoff_factor=0.25,
                raise_on_status=False,
            )
        places = filter(_is_web_address, settings.indexes + settings.find_links)
        self.auth = MultiDomainBasicAuth(prompting=False, index_urls=places)
        self.headers["User-Agent"] = "patchkit"
        self.cert = settings.client_certificate
        self.trust_env = settings.proxy_variables and not settings.proxy
        if settings.proxy:
            self.proxies = {"http": settings.proxy, "https": settings.proxy}

    def ask(self, url: str, headers: dict[str, str], *, stream: bool = False) -> Response:
        """A good answer to a GET, or else a UsageError that shows no credentials."""
        shown = without_credentials(url)
        if not _is_web_address(url):
            raise UsageError(f"{shown} is neither a valid web address nor a folder")
        # Pass the certificate per request: on the session, REQUESTS_CA_BUNDLE would override it.
        verify = self.settings.certificate or True
        try:
            response = self.get(_with_password(url), headers=headers, stream=stream, verify=verify)
        except (HTTPError, OSError, ValueError) as error:
            raise UsageError(f"cannot reach {shown}: {self._cause(error)}") from None
        if not response.ok:
            response.close()
            raise ErrorStatus(shown, response)
        return response

    def _cause(self, error: BaseException) -> str:
        """The innermost error, since those around it only list pools and counts of retries."""
        hint = ""
        if isinstance(error, ProxyError):
            hint = " (at the proxy)"
        elif isinstance(error, SSLError):
            given = filter(None, (self.settings.certificate, self.settings.client_certificate))
            hint = f" (certificates: {', '.join(given) or 'those of the system'})"
        elif isinstance(error, ValueError) and not isinstance(error, InvalidHeader):
            # Its text may quote the address, password and all.
            return "the address of a proxy or of a redirect is not valid, or not supported"
        while inner := error.__cause__ or error.__context__:
            error = inner
        return without_credentials(str(error)) + hint


class _SystemTrust(HTTPAdapter):
    """Trusts the system's certificates too, as pip does. requests alone knows only certifi's."""

    def __init__(self) -> None:
        super().__init__()
        self._context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _with_password(url: str) -> str:
    """Add an empty password to ``https://TOKEN@host``, as pip does and unearth does not."""
    stated, _ = split_auth_from_url(url)
    if stated and stated[1] is None and not get_netrc_auth(url):
        user = urlsplit(url).username
        return url.replace(f"//{user}@", f"//{user}:@", 1)
    return url
