"""A configured connection: its address, its key and its sockets."""

import base64
import hashlib
import itertools
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import aiohttp
from loguru import logger
from multidict import CIMultiDict
from yarl import URL

from tellwhy import Diagnosis, register_secret
from tellwhy._internal import diagnose_transport
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.headers import headers_up
from tellwhy_services.gateway.request import ClientRequest
from tellwhy_services.gateway.sockets import Connector
from tellwhy_services.internals import aiohttp_client
from tellwhy_services.keys import key_from_env, value_from_env
from tellwhy_services.network import MAX_REDIRECTS, redirect_target
from tellwhy_services.settings.base import is_loopback
from tellwhy_services.settings.gateway import ConnectionSection

# What aiohttp raises when the network, and not our code, is at fault.
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
# Those of them that come before any byte of the request has left.
CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)

_CONNECT_TIMEOUT_S = 10
_MAX_HEADER_BYTES = 128 << 10
_MAX_HEADERS = 1024
_SECRET_PARAMETER = re.compile("key|token|secret|sig|pass|auth|code", re.IGNORECASE)


class Upstream:
    """Raises `SetupError` if its key or a header's secret is missing or cannot be sent."""

    def __init__(self, section: ConnectionSection) -> None:
        self.name = section.name
        self.section = section
        given = URL(section.base_url)
        _register_secrets_of(given)
        base = given.with_user(None)
        self.host, self.port = base.host or "", base.port or 0
        self.shown_url = str(base.with_query(None).with_fragment(None)).rstrip("/")
        self._query = base.raw_query_string
        self._fixed_names = {name.encode() for name in base.query}
        self._proxy = _proxy_for(base)
        self._headers = section.headers | _secret_headers(section)
        self._key = key_from_env(section.api_key_env) if section.api_key_env else None
        self._basic = _basic_credentials(given)
        identity = f"{section.base_url} {self._credentials(None)} {self._headers}".encode()
        # Truncated to 16 bits, so that the stored digest cannot confirm a guessed password.
        self.config_digest = hashlib.sha256(identity).hexdigest()[:4]

    @property
    def has_shared_key(self) -> bool:
        """False where the only keys that work are the callers' own."""
        return bool(self._key) or not self.section.forward_keys

    async def send(
        self,
        session: aiohttp.ClientSession,
        request: ClientRequest,
        own_key: str | None = None,
        *,
        forwarded: bool = False,
        trace_headers: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        """With `forwarded`, the caller's own key goes up among its headers, and ours does not."""
        is_own = bool(own_key) and not self.section.shared_balance
        headers = CIMultiDict(headers_up(request, own_key=is_own, forwarded=forwarded))
        if request.route.names_model:
            headers["content-type"] = "application/json"
        if request.stream:
            # Compressed events cannot be spliced, and a compressor may hold them back.
            headers["accept-encoding"] = "identity"
        if request.route.protocol.name == "models" and self.section.auth == "x-api-key":
            # Anthropic lists nothing without a version, and OpenAI's clients send none.
            headers.setdefault("anthropic-version", "2023-06-01")
        headers.update(self._headers)
        headers.update(trace_headers or {})
        if not forwarded:
            headers.update(self._credentials(own_key))
        method, url, body = request.route.method, self._url(request), request.body
        for redirects in itertools.count():
            try:
                response = await session.request(
                    method,
                    url,
                    data=body,
                    headers=headers,
                    proxy=self._proxy,
                    allow_redirects=False,
                )
            except TRANSPORT_ERRORS as error:
                if method == request.route.method:
                    raise
                # After a 303 the upstream has the request, so it must not be sent again.
                raise aiohttp.ClientError("cannot fetch the answer") from error
            target = redirect_target(method, url, response.status, response.headers.get("location"))
            if not target or redirects == MAX_REDIRECTS:
                break
            response.release()
            url = target
            if response.status == 303:
                method, body = "GET", None
        return response

    def url_of(self, path: str) -> str:
        """A path that starts with a slash is outside `/v1`, as LiteLLM's `/key/info` is."""
        if path.startswith("/"):
            return self.shown_url.removesuffix("/v1") + path
        return f"{self.shown_url}/{path}"

    def _url(self, request: ClientRequest) -> URL:
        query = self._query
        if request.query:
            pairs = request.query.split(b"&")
            theirs = (one for one in pairs if one.partition(b"=")[0] not in self._fixed_names)
            query = "&".join(filter(None, (query, b"&".join(theirs).decode("latin-1"))))
        return URL(f"{self.url_of(request.path)}{'?' if query else ''}{query}", encoded=True)

    def _credentials(self, own_key: str | None) -> dict[str, str]:
        key, auth = own_key or self._key, self.section.auth
        basic = {"authorization": self._basic} if self._basic else {}
        if not key:
            return basic
        return {"authorization": f"Bearer {key}"} if auth == "bearer" else basic | {auth: key}


class Sessions:
    """`pooled` keeps sockets for the next call. `fresh` opens one for each. Use `async with`."""

    async def __aenter__(self) -> Self:
        if problem := await aiohttp_client.self_check():
            logger.warning(
                "aiohttp {} does not work as expected, so streams take more CPU: {}",
                aiohttp.__version__,
                problem,
            )
        self.uses_internals = not problem
        connectors = Connector(), Connector(force_close=True)
        for connector in connectors if self.uses_internals else ():
            aiohttp_client.abort_on_close(connector)
        self.pooled, self.fresh = map(open_session, connectors)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.pooled.close()
        await self.fresh.close()


def open_session(connector: Connector | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector or Connector(),
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
        # One customer's cookies must not ride on another's request.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "tellwhy"},
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
        max_headers=_MAX_HEADERS,
    )


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or a little more than `limit` bytes of it."""
    pieces, size = [], 0
    while size <= limit and not response.content.at_eof():
        pieces.append(piece := await response.content.readany())
        size += len(piece)
    return b"".join(pieces)


def diagnose_aiohttp(error: BaseException, timeout_s: float) -> Diagnosis:
    """For a call that got no whole answer."""
    diagnosis = diagnose_transport(error)
    code, detail = diagnosis.transport_code, diagnosis.detail
    if type(error) is TimeoutError:
        detail = f"the upstream did not answer within {timeout_s:g} s (ETIMEDOUT)"
    elif type(error) is aiohttp.ClientConnectorError and code:
        detail = f"cannot connect to {error.host}:{error.port} ({code})"
    # aiohttp's own words for these quote the bytes, and speak of a status 400 that nobody sent.
    elif isinstance(error, aiohttp.ClientPayloadError):
        detail = f"the connection closed in the middle of the answer, or garbled it ({code})"
    elif isinstance(error, aiohttp.ServerDisconnectedError):
        detail = f"the upstream closed the connection without an answer ({code})"
    elif type(error) is aiohttp.ClientResponseError or not isinstance(
        error, aiohttp.ClientError | OSError
    ):
        detail = "the upstream's answer is not valid HTTP"
    return replace(diagnosis, detail=detail)


def forget_frames(error: BaseException) -> None:
    """Breaks the cycle between an error and its traceback, which would keep the request's body."""
    chain = [error]
    for link in chain:
        link.__traceback__ = None
        chain += (one for one in (link.__cause__, link.__context__) if one and one not in chain)


def _secret_headers(section: ConnectionSection) -> dict[str, str]:
    headers = {name: value_from_env(variable) for name, variable in section.headers_env.items()}
    for name, value in headers.items():
        register_secret(value.rpartition(" ")[2])
        if not (value.isascii() and value.isprintable()):
            raise SetupError(
                f"The environment variable {section.headers_env[name]} holds a line break or a "
                "character outside ASCII, so it cannot be sent in a header."
            )
    return headers


def _basic_credentials(url: URL) -> str | None:
    if not (url.user or url.password):
        return None
    return "Basic " + base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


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
