"""A configured connection, ready to be called."""

import base64
import hashlib
import re
import urllib.request
from collections.abc import Mapping

import aiohttp
from yarl import URL

from tellwhy import Cause, Diagnosis, Reason, Scope, describe_failure, register_secret
from tellwhy._internal import transport_code
from tellwhy_services.keys import key_from_env
from tellwhy_services.settings.base import is_loopback
from tellwhy_services.settings.gateway import ConnectionSection

PATHS = ("chat/completions", "embeddings", "models")
# What aiohttp raises when the network, and not our code, is at fault.
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_CONNECT_TIMEOUT_S = 10
_SECRET_PARAMETER = re.compile("key|token|secret|sig|pass|auth|code", re.IGNORECASE)


class Upstream:
    """Raises `SetupError` if its key is missing or cannot be sent."""

    def __init__(self, section: ConnectionSection) -> None:
        self.name = section.name
        self.section = section
        given = URL(section.base_url)
        _register_secrets_of(given)
        base = given.with_user(None)
        self.host, self.port = base.host or "", base.port or 0
        self._urls = {path: (base / path).with_query(base.query) for path in PATHS}
        self.shown_urls = {path: str(url.with_query(None)) for path, url in self._urls.items()}
        self._proxy = _proxy_for(base)
        self._authorization = _authorization(section, given)
        identity = f"{section.base_url} {self._authorization}".encode()
        # Enough to notice a change, and too little to confirm a guess at a password.
        self.config_digest = hashlib.sha256(identity).hexdigest()[:4]

    async def send(
        self,
        session: aiohttp.ClientSession,
        path: str,
        body: bytes | None,
        own_key: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        headers = {"content-type": "application/json", **(trace_headers or {})}
        if authorization := f"Bearer {own_key}" if own_key else self._authorization:
            headers["authorization"] = authorization
        return await session.request(
            "GET" if body is None else "POST",
            self._urls[path],
            data=body,
            headers=headers,
            proxy=self._proxy,
            allow_redirects=False,
        )


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # The gateway's own capacity is the limit. A smaller pool would queue streams unseen.
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
        # One customer's cookies must not ride on another's request.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "tellwhy"},
    )


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or a little more than `limit` bytes of it."""
    pieces, size = [], 0
    while size <= limit and not response.content.at_eof():
        pieces.append(piece := await response.content.readany())
        size += len(piece)
    return b"".join(pieces)


def diagnose_transport(error: BaseException, timeout_s: float) -> tuple[Diagnosis, str | None]:
    """The diagnosis of a call that got no whole answer, and its transport code."""
    code = transport_code(error)
    if type(error) is TimeoutError:
        detail = f"the upstream did not answer within {timeout_s:g} s (ETIMEDOUT)"
    elif isinstance(error, aiohttp.ClientPayloadError) and code:
        # aiohttp's own words for this speak of a status 400 that nobody sent.
        detail = f"the connection closed in the middle of the answer ({code})"
    elif type(error) is aiohttp.ClientConnectorError and code:
        detail = f"cannot connect to {error.host}:{error.port} ({code})"
    else:
        detail = describe_failure(error, type(error).__name__, 300)
    reason = Reason.TIMEOUT if code == "ETIMEDOUT" else Reason.UNREACHABLE
    return Diagnosis(Cause.OUTAGE, reason, Scope.UNKNOWN, None, detail, "transport"), code


def _authorization(section: ConnectionSection, url: URL) -> str | None:
    if section.api_key_env:
        return f"Bearer {key_from_env(section.api_key_env)}"
    if url.user or url.password:
        credentials = f"{url.user or ''}:{url.password or ''}".encode()
        return f"Basic {base64.b64encode(credentials).decode()}"
    return None


def _register_secrets_of(url: URL) -> None:
    in_query = [value for name, value in url.query.items() if _SECRET_PARAMETER.search(name)]
    for secret in filter(None, [url.password or url.user, *in_query]):
        register_secret(secret)


def _proxy_for(url: URL) -> URL | None:
    """Looked up once, because aiohttp would read the environment and a file for each request."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or is_loopback(url.host or "") or urllib.request.proxy_bypass(url.authority):
        return None
    found = URL(proxy if "://" in proxy else f"http://{proxy}")
    _register_secrets_of(found)
    return found
