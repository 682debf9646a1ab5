"""The gateway's routes, and the order in which a request passes its checks."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from urllib.parse import quote

from loguru import logger
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tellwhy import Code, Failure, Middleware, Reason, set_account
from tellwhy._internal import (
    KEEP_ALIVE_S,
    PROTOCOLS,
    GatewayReason,
    Payload,
    References,
    RequestContext,
    Route,
    find_route,
    refusal,
    scrubbed_excerpt,
)
from tellwhy_services.gateway.call import STREAM_HEADERS, AdmittedRequest
from tellwhy_services.gateway.callers import (
    Authenticator,
    ForwardedKeys,
    Identity,
    StoredAccounts,
    unusable_keys,
)
from tellwhy_services.gateway.downstream import SERVERS_SEND, Capacity, Downstream
from tellwhy_services.gateway.proxy import Proxy
from tellwhy_services.gateway.rate_limit import LocalLimit, RateLimit, SharedLimit
from tellwhy_services.gateway.request import ClientRequest, parse_request
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import SERVED, Accounts, Status, hash_key
from tellwhy_services.store.recorder import Recorder

_MAX_BYTES_HELD = 512 << 20
# Refusals ahead of the rate limit cost their sender nothing. Past this rate they are only counted.
_STORED_REFUSALS = Rate(1000, 100)
_PROBES = ("/healthz", "/readyz")
# All keys that no upstream has yet accepted share one account's room.
_STRANGERS = "strangers"
_OTHER = PROTOCOLS["other"]
_PASSED_THROUGH = {
    method: Route(_OTHER, method, "/v1/*") for method in ("GET", "POST", "PUT", "PATCH", "DELETE")
}
# No dots, escapes or empty parts by which the upstream could reach another path than we saw.
_PLAIN_PATH = re.compile(r"/v1(?:/(?!\.\.?(?:/|$))[^/\\%;?#\x00-\x20]{1,2048}){1,12}/?")
# What LiteLLM and its like serve under /v1/ for the operator, and not for customers.
_ADMIN_PATH = re.compile(
    r"/v1/(?:admin|keys?|users?|teams?|customers?|organizations?|budgets?|spend|config|credentials"
    r"|(?:unified_)?access_group|tool|workflows|mcp/(?:server|toolset|access_groups|make_public)"
    r"|model/(?:new|update|delete))(?:/|$)",
    re.IGNORECASE,
)
_REASON_OF_STATUS = {
    Status.PAST_DUE: GatewayReason.SUBSCRIPTION_PAST_DUE,
    Status.CANCELLED: GatewayReason.SUBSCRIPTION_CANCELLED,
}


class Gateway:
    """Serve `app` inside `running()`. Set `draining` to fail the readiness route."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        recorder: Recorder,
        *,
        shared_limit: SharedLimit | None = None,
        clock: Callable[[], float] = time.time,
        keep_alive_s: float = KEEP_ALIVE_S,
    ) -> None:
        self.draining = False
        self._settings = settings
        self._recorder = recorder
        self._keep_alive_s = keep_alive_s
        self._rules = settings.diagnosis.as_rules()
        self._accounts = StoredAccounts(Accounts(store, settings), clock)
        self._forwards = any(connection.forward_keys for connection in settings.connections)
        self._authenticator: Authenticator = (
            ForwardedKeys(self._accounts) if self._forwards else self._accounts
        )
        self._proxy = Proxy(settings, store, self._accounts, clock)
        self._protocols = [
            protocol
            for protocol in PROTOCOLS.values()
            if any(connection.speaks(protocol) for connection in settings.connections)
        ]
        self._rate_limit = RateLimit(settings, shared_limit)
        self._stored_refusals = LocalLimit(_STORED_REFUSALS)
        self._requests = Capacity("requests at once", settings.gateway.max_requests)
        self._bytes = Capacity("bytes at once", _MAX_BYTES_HELD)
        app = Middleware(
            self._serve,
            catalogue=settings.wording(),
            fold_message=settings.gateway.fold_message,
            untraced=_PROBES,
        )
        origins = settings.gateway.cors_origins
        self._app = _open_to_browsers(app, origins) if origins else app

    def app(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[SERVERS_SEND] = send
        return self._app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._proxy.running():
            upkeep = asyncio.gather(
                self._accounts.keep_fresh(),
                self._warn_of_unusable_keys(),
                *([self._accounts.keep_saving()] if self._forwards else []),
            )
            try:
                yield
            finally:
                upkeep.cancel()
                await asyncio.gather(upkeep, return_exceptions=True)

    async def _warn_of_unusable_keys(self) -> None:
        accounts = self._accounts.known()
        for problem in await asyncio.to_thread(unusable_keys, accounts, self._settings):
            logger.warning("{}", problem)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        # It refers back to the scope, so left there it would keep the request until a collection.
        servers_send = scope.pop(SERVERS_SEND)
        if scope["path"] in _PROBES and scope["method"] in ("GET", "HEAD"):
            return await self._answer_probe(scope, receive, send)
        context: RequestContext = scope["tellwhy.request"]
        context.on_record = self._recorder.add_request
        context.protocol = context.protocol or _OTHER
        headers = dict(scope["headers"])
        key = self._authenticator.presented_key(headers)
        try:
            route, named_id = self._route(scope, key)
            identity = await self._admit(scope, route, key)
            holder = context.account_id or _STRANGERS
            self._requests.take(holder, 1)
        except Failure:
            # A refusal belongs to its account wherever we can know it.
            if key and (owner := self._accounts.owner(hash_key(key))):
                context.account_id = owner.id
            context.stored = self._stored_refusals.wait_for(context.account_id or "") is None
            raise
        if not context.account_id:
            context.stored = self._stored_refusals.wait_for("") is None
        try:
            with Downstream(scope, receive, send, servers_send, self._bytes, holder) as downstream:
                request = await self._read(scope, headers, route, named_id, downstream)
                timeout_s = self._settings.gateway.timeout_s
                admitted = AdmittedRequest(context, request, downstream, self._rules, timeout_s)
                admitted.is_forwarded = identity.is_forwarded
                downstream.watch()
                if route.protocol.name == "models":
                    return await self._proxy.list_models(admitted, identity, named_id)
                if request.stream:
                    # These wait for the first event, and go out alone only if that is late.
                    context.keep_alive_s = self._keep_alive_s
                    start = {"status": 200, "headers": STREAM_HEADERS}
                    await send({"type": "http.response.start", **start})
                await self._proxy.serve(admitted, identity)
        except asyncio.CancelledError:
            if not self.draining:
                raise
            detail = "the gateway stopped before this request ended"
            raise refusal(GatewayReason.SHUTDOWN, detail) from None
        finally:
            self._requests.give_back(holder, 1)

    def _route(self, scope: Scope, key: bytes) -> tuple[Route, str | None]:
        path = scope["path"]
        route, named_id = find_route(scope["method"], path)
        if route and route.protocol in self._protocols:
            # Only a model's id may hold a slash, and no other id goes upstream unchecked.
            if not named_id or not route.protocol.is_optional or _PLAIN_PATH.fullmatch(path):
                scope["route"] = route
                return route, named_id
        elif not route and self._forwards and key and _PLAIN_PATH.fullmatch(path):
            if scope["method"] in _PASSED_THROUGH and not _ADMIN_PATH.match(path):
                scope["route"] = route = _PASSED_THROUGH[scope["method"]]
                return route, None
        raise self._unknown_route(scope)

    def _unknown_route(self, scope: Scope) -> Failure:
        main = (protocol.routes[0] for protocol in self._protocols if protocol.routes)
        served = ", ".join(f"{route.method} {route.path}" for route in main)
        asked = scrubbed_excerpt(f"{scope['method']} {scope['path']}")
        return refusal(Reason.UNKNOWN_ROUTE, f"there is no route {asked}", routes=served)

    async def _admit(self, scope: Scope, route: Route, key: bytes) -> Identity:
        """The key, then the subscription, then the rate limit."""
        if not key:
            raise refusal(GatewayReason.MISSING_KEY, "the request has no key")
        try:
            identity = await self._authenticator.identify(key)
        except Failure:
            if route.protocol is not _OTHER:
                raise
            raise self._unknown_route(scope) from None
        if route.protocol is _OTHER and not identity.is_forwarded:
            raise self._unknown_route(scope)
        if account := identity.account:
            trialing = account.status is Status.TRIALING
            set_account(account.id, trialing=trialing, limit_usd=account.limit_usd)
            if account.status not in SERVED:
                reason = _REASON_OF_STATUS.get(account.status, GatewayReason.SUBSCRIPTION_INACTIVE)
                raise refusal(reason, f"the account's status is {account.status}")
            if wait_s := await self._rate_limit.wait_for(account.id, account.rate_limit):
                limit = "its own rate_limit" if account.rate_limit else "gateway.rate_limit"
                detail = f"the account is over {limit}"
                raise refusal(GatewayReason.ACCOUNT_RATE_LIMIT, detail, retry_after=wait_s)
        return identity

    async def _read(
        self,
        scope: Scope,
        headers: Mapping[bytes, bytes],
        route: Route,
        named_id: str | None,
        downstream: Downstream,
    ) -> ClientRequest:
        context: RequestContext = scope["tellwhy.request"]
        path = scope["path"].removeprefix("/v1/")
        if named_id or route.protocol is _OTHER:
            path = quote(path, safe="/:@=+,", errors="replace")
        # A background response shows the ids of its items only when it is read.
        named = [named_id] if named_id and route.protocol.is_optional else []
        references = References(named, stores=bool(named))
        request = ClientRequest(
            route, path, scope["query_string"], scope["headers"], references=references
        )
        if route.method == "GET":
            return request
        body = await downstream.read_body(headers, self._settings.gateway.client_timeout_s)
        context.payload = Payload(None, False, len(body))
        if not route.names_model:
            return request._replace(body=body or None)
        request = parse_request(request, body)
        context.payload = Payload(scrubbed_excerpt(request.model or ""), request.stream, len(body))
        return request

    async def _answer_probe(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/readyz" and (self.draining or not self._accounts.trusted):
            raise Failure(Code.UPSTREAM_UNAVAILABLE)
        await JSONResponse({"status": "ok"})(scope, receive, send)


def _open_to_browsers(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Any other origin meets no CORS at all, so its preflight gets our envelope and not a page."""
    shown = ["x-request-id", "request-id", "retry-after", "x-should-retry", "*"]
    allowing = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=shown, max_age=3600)
    allowed = {origin.encode() for origin in origins}

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = b"*" in allowed or dict(scope["headers"]).get(b"origin") in allowed
        await (allowing if is_allowed else app)(scope, receive, send)

    return choose
