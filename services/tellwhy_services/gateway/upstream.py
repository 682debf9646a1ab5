"""A configured connection: its address, its key, the headers that travel, and its sockets."""

import asyncio
import base64
import hashlib
import itertools
import re
import socket
import urllib.request
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Self

import aiohttp
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from tellwhy import Diagnosis, register_secret
from tellwhy._internal import Protocol, diagnose_transport, transport_code
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.request import ClientRequest, RawHeaders
from tellwhy_services.keys import key_from_env, value_from_env
from tellwhy_services.network import KEEP_ALIVE_OPTIONS, MAX_REDIRECTS, redirect_target
from tellwhy_services.settings.base import is_loopback
from tellwhy_services.settings.gateway import ConnectionSection
from tellwhy_services.store.accounts import MINTED_PREFIX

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
_SENDABLE = re.compile(rb"[\t\x20-\x7e\x80-\xff]*")

_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-*", "te", "trailer", "transfer-encoding", "upgrade"),
    *("http2-settings", "content-length", "content-encoding"),
)
# A forwarded key's headers all travel, but for these.
_NEVER_UP = (
    *_HOP_BY_HOP,
    *("host", "expect", "accept-encoding", "cookie", "x-request-id"),
    *("traceparent", "tracestate", "baggage"),
)
_NEVER_DOWN = (
    *_HOP_BY_HOP,
    *("date", "server", "alt-svc", "set-cookie", "access-control-*", "strict-transport-security"),
    # The operator's account at the provider behind that gateway.
    *("llm_provider-*", "openai-organization", "openai-project", "anthropic-organization-id"),
)
_ALWAYS_DOWN = ("content-type", "content-language", "content-disposition", "openai-poll-after-ms")
_LIMITS = ("x-ratelimit-*", "anthropic-ratelimit-*")

_new_sockets: ContextVar[list[int] | None] = ContextVar("tellwhy.new_sockets", default=None)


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
        # Enough to notice a change, and too little to confirm a guess at a password.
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
        headers = CIMultiDict(_headers_up(request, forwarded))
        if request.route.names_model:
            headers["content-type"] = "application/json"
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

    def headers_down(
        self,
        response: aiohttp.ClientResponse,
        protocol: Protocol,
        *,
        own_key: bool,
        forwarded: bool,
    ) -> list[tuple[bytes, bytes]]:
        """Those of a success. The limits of a shared key, or a shared balance, are not shown."""
        if forwarded:
            names = _matcher(_NEVER_DOWN)
        else:
            limits = _LIMITS if own_key and not self.section.shared_balance else ()
            names = _matcher((*_ALWAYS_DOWN, *protocol.response_headers, *limits))
        return [
            (name.lower(), value)
            for name, value in response.raw_headers
            if bool(names.fullmatch(name)) is not forwarded and _SENDABLE.fullmatch(value)
        ]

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
        self.pooled, self.fresh = open_session(), open_session(force_close=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.pooled.close()
        await self.fresh.close()


class _AbortingHandler(ResponseHandler):
    """A plain close waits until all is sent. If the upstream has stopped reading, that would keep
    an abandoned request in memory, and deliver it when nobody wants the answer any more.
    """

    def close(self) -> None:
        self.abort()


def open_session(*, force_close: bool = False) -> aiohttp.ClientSession:
    # The gateway's own capacity is the limit. A smaller pool would queue streams unseen.
    connector = aiohttp.TCPConnector(limit=0, force_close=force_close, socket_factory=_socket)
    loop = asyncio.get_running_loop()
    connector._factory = partial(_AbortingHandler, loop=loop)  # type: ignore[assignment]
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
        # One customer's cookies must not ride on another's request.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "tellwhy"},
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
        max_headers=_MAX_HEADERS,
    )


def watch_new_sockets() -> list[int]:
    """A list that stays empty if this task's next call goes out on a socket from the pool."""
    opened: list[int] = []
    _new_sockets.set(opened)
    return opened


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or a little more than `limit` bytes of it."""
    pieces, size = [], 0
    while size <= limit and not response.content.at_eof():
        pieces.append(piece := await response.content.readany())
        size += len(piece)
    return b"".join(pieces)


def wake_if_garbled(response: aiohttp.ClientResponse) -> None:
    """aiohttp drops a connection whose chunks it cannot parse, and lets the reader wait on."""
    protocol = response.connection.protocol if response.connection else None
    error, body = None if protocol is None else protocol.exception(), response.content
    if error and not (body.is_eof() or body.exception()):
        body.set_exception(error)


def diagnose_aiohttp(error: BaseException, timeout_s: float) -> tuple[Diagnosis, str | None]:
    """The diagnosis of a call that got no whole answer, and its transport code."""
    code, detail = transport_code(error), None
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
    return diagnose_transport(error, detail), code


def forget_frames(error: BaseException) -> None:
    """aiohttp keeps an error where its own traceback reaches it, and with it the request's body."""
    chain = [error]
    for link in chain:
        link.__traceback__ = None
        chain += (one for one in (link.__cause__, link.__context__) if one and one not in chain)


def _socket(address: tuple[Any, ...]) -> socket.socket:
    if (opened := _new_sockets.get()) is not None:
        opened.append(1)
    made = socket.socket(*address[:3])
    for option in KEEP_ALIVE_OPTIONS:
        made.setsockopt(*option)
    return made


def _headers_up(request: ClientRequest, forwarded: bool) -> list[tuple[str, str]]:
    chosen: RawHeaders
    if forwarded:
        names = _matcher(_NEVER_UP)
        chosen = [
            (name, value)
            for name, value in request.headers
            if not names.fullmatch(name)
            and not value.removeprefix(b"Bearer ").startswith(MINTED_PREFIX)
        ]
    else:
        names = _matcher(tuple(request.route.protocol.request_headers))
        chosen = [(name, value) for name, value in request.headers if names.fullmatch(name)]
    return [
        (name.decode(), value.decode(errors="replace"))
        for name, value in chosen
        if _SENDABLE.fullmatch(value)
    ]


@cache
def _matcher(names: Iterable[str]) -> re.Pattern[bytes]:
    patterns = (re.escape(name).replace(r"\*", ".*") for name in names)
    return re.compile("|".join(patterns).encode(), re.IGNORECASE)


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
