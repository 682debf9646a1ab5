"""The gateway's ASGI app: the order in which a request passes its checks."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from functools import partial
from itertools import chain
from urllib.parse import quote

from loguru import logger
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tellwhy import Code, Failure, Middleware, error_response, set_account
from tellwhy._internal import (
    GatewayReason,
    References,
    Route,
    Work,
    scrubbed_excerpt,
)
from tellwhy_services.gateway.body import read_body
from tellwhy_services.gateway.callers import (
    Identity,
    StoredAccounts,
    check_subscription,
    unusable_keys,
)
from tellwhy_services.gateway.capacity import Capacity, Reservation
from tellwhy_services.gateway.credentials import KeyHeaders, move_key_out_of_query
from tellwhy_services.gateway.downstream import Downstream
from tellwhy_services.gateway.proxy import Proxy
from tellwhy_services.gateway.rate_limit import LocalLimit, RateLimit, SharedLimit
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.gateway.relay import STREAM_HEADERS, AdmittedRequest
from tellwhy_services.gateway.request import ClientRequest, RawHeaders, parse_request
from tellwhy_services.gateway.routes import OTHER, STATUS, Routes, is_passed_through, with_version
from tellwhy_services.gateway.status import Statuses
from tellwhy_services.gateway.tracer import server_tracer
from tellwhy_services.network import PROBE_OF_ALIAS
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Account, Accounts, Status, hash_key
from tellwhy_services.store.recorder import Recorder

# Refusals ahead of the rate limit cost their sender nothing. Past this rate they are only counted.
_STORED_REFUSALS = Rate(1000, 100)
# What Python adds to each header in memory.
_HEADER_OVERHEAD_BYTES = 128
_STATUS_RATE = Rate(600, 60)
_PROBES = ("/healthz", "/readyz")


class _Generation:
    """What one version of the config gives. A request keeps the generation that admitted it."""

    def __init__(self, settings: Settings, proxy: Proxy) -> None:
        self.settings = settings
        self.proxy = proxy
        self.routes = Routes(settings.connections)
        named = (one.key_header for one in settings.connections if one.key_header)
        self.key_headers = KeyHeaders(next(named, None))
        self.rules = settings.diagnosis.as_rules()
        self.requests = 0
        self.replaced = asyncio.Event()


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
        keep_alive_s: float = Work.DEFAULT_KEEP_ALIVE_S,
    ) -> None:
        self.draining = False
        self._store = store
        self._recorder = recorder
        self._clock = clock
        self._keep_alive_s = keep_alive_s
        self._accounts = StoredAccounts(Accounts(store, settings), clock)
        self._rate_limit = RateLimit(settings, shared_limit)
        self._side_limits = LocalLimit()
        self._statuses = Statuses(store, clock)
        self._capacity = Capacity(settings.gateway.max_requests)
        self._tasks: set[asyncio.Task[None]] = set()
        self._use(_Generation(settings, self._new_proxy(settings)))

    def app(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] == "GET" and _asks_for_websocket(scope):
            return _decline_websocket(scope, receive, send)
        if not (path := scope["path"]).startswith("/v1/"):
            scope["path"] = PROBE_OF_ALIAS.get(path) or with_version(scope["method"], path)
        if scope["query_string"]:
            move_key_out_of_query(scope)
        return self._app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            self._spawn(self._accounts.keep_in_sync())
            self._spawn(self._statuses.keep_fresh())
            await self._start(self._generation)
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def check(self, settings: Settings) -> None:
        """Raises the `SetupError` that `reload` would."""
        self._new_proxy(settings)

    async def reload(self, settings: Settings) -> None:
        """Serve new requests by `settings`. Those under way finish as they began."""
        old = self._generation
        new = _Generation(settings, self._new_proxy(settings, old.proxy))
        await self._start(new)
        self._use(new)
        old.replaced.set()

    def _new_proxy(self, settings: Settings, previous: Proxy | None = None) -> Proxy:
        return Proxy(
            *(settings, self._store, self._accounts, self._clock),
            incident_since=self._statuses.incident_since,
            previous=previous,
        )

    def _use(self, generation: _Generation) -> None:
        self._generation, self._proxy = generation, generation.proxy
        settings = generation.settings
        app = Middleware(
            partial(self._serve, generation),
            catalogue=settings.wording(),
            fold_message=settings.gateway.fold_message,
            untraced=_PROBES,
        )
        app.tracer = server_tracer(
            self._recorder.add_span if settings.gateway.store_spans else None
        )
        origins = settings.gateway.cors_origins
        self._app = _with_cors(app, origins) if origins else app

    async def _start(self, generation: _Generation) -> None:
        stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(generation.proxy.running())

        async def stop_when_unused() -> None:
            async with stack:
                await generation.replaced.wait()
                while generation.requests:
                    await asyncio.sleep(1)

        self._spawn(stop_when_unused())
        self._spawn(self._warn_of_unusable_keys(generation.settings))
        # A task that is cancelled before its first step would not close the stack.
        await asyncio.sleep(0)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _warn_of_unusable_keys(self, settings: Settings) -> None:
        for problem in await asyncio.to_thread(unusable_keys, self._accounts.known(), settings):
            logger.warning("{}", problem)

    async def _serve(
        self, generation: _Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if scope["path"] in _PROBES and scope["method"] in ("GET", "HEAD"):
            return await self._answer_probe(scope, receive, send)
        context: Work = scope["tellwhy.request"]
        context.on_record = self._recorder.add_request
        context.protocol = context.protocol or OTHER
        generation.requests += 1
        try:
            request, named_id, identity, reservation = await self._admit(generation, scope)
            with Downstream(scope, receive, send, reservation) as downstream:
                limits = generation.settings.gateway
                reservation.hold(_size_in_memory(scope["headers"]))
                if request.route.method != "GET":
                    headers = dict(scope["headers"])
                    body = await read_body(receive, headers, reservation, limits.client_timeout_s)
                    request = _with_body(request, body, context, identity.is_forwarded)
                admitted = AdmittedRequest(
                    context, request, downstream, generation.rules, limits.timeout_s
                )
                admitted.is_forwarded = identity.is_forwarded
                downstream.watch()
                if request.route.protocol.name == "models":
                    listing = await generation.proxy.models_for(admitted, identity, named_id)
                    return await downstream.send_json(listing)
                if request.route is STATUS:
                    status = await self._statuses.of(admitted, identity, generation.proxy)
                    return await downstream.send_json(status)
                if request.stream:
                    # The headers are held until the first event, or the first keep-alive.
                    context.keep_alive_s = self._keep_alive_s
                    start = {"status": 200, "headers": STREAM_HEADERS}
                    await send({"type": "http.response.start", **start})
                await generation.proxy.serve(admitted, identity)
        except asyncio.CancelledError:
            if not self.draining:
                raise
            detail = "the gateway stopped before this request ended"
            raise refusal(GatewayReason.SHUTDOWN, detail) from None
        finally:
            generation.requests -= 1

    async def _admit(
        self, generation: _Generation, scope: Scope
    ) -> tuple[ClientRequest, str | None, Identity, Reservation]:
        """The route, the key, the subscription, the rate limit, and then the gateway's capacity."""
        context: Work = scope["tellwhy.request"]
        secrets = generation.key_headers.presented_keys(scope["headers"])
        try:
            route, named_id = generation.routes.find(scope["method"], scope["path"])
            if not route:
                raise _unknown_route(generation.routes, scope)
            if route is STATUS:
                context.route = route
            scope["route"] = route
            identity = await self._identify(generation.routes, scope, secrets)
            context.key_id = identity.key_id
            if identity.account:
                await self._check_account(identity.account, route, generation.settings)
            reservation = Reservation(self._capacity, context.account_id)
        except Failure:
            # A refusal belongs to its account wherever we can know it.
            if secrets and (known := self._accounts.choose(secrets)).account and known.key:
                context.account_id, context.key_id = known.account.id, known.key.id
            context.stored = self._may_store_refusal(context.account_id)
            raise
        if not identity.account:
            context.stored = self._may_store_refusal(None)
        headers = scope["headers"]
        if identity.is_forwarded:
            judged = next(one for one in secrets if hash_key(one) == identity.key_hash)
            headers = generation.key_headers.with_only(judged, headers)
        path = scope["path"].removeprefix("/v1/")
        if named_id or route.protocol is OTHER:
            path = quote(path, safe="/:@=+,", errors="replace")
        named = [named_id] if named_id and route.protocol.is_optional else []
        # A background response shows the ids of its items only when it is read.
        references = References(named, stores=bool(named))
        request = ClientRequest(route, path, scope["query_string"], headers, references=references)
        return request, named_id, identity, reservation

    async def _identify(self, routes: Routes, scope: Scope, secrets: list[bytes]) -> Identity:
        """To any but a forwarded key, a route that is only passed through does not exist."""
        only_forwarded = is_passed_through(scope["route"])
        try:
            if not secrets:
                raise refusal(GatewayReason.MISSING_KEY, "the request has no key")
            identity = await self._accounts.identify(secrets, may_forward=routes.forwards_keys)
            if identity.is_forwarded or not only_forwarded:
                return identity
        except Failure:
            if not only_forwarded:
                raise
        raise _unknown_route(routes, scope)

    async def _check_account(self, account: Account, route: Route, settings: Settings) -> None:
        trialing = account.status is Status.TRIALING
        set_account(account.id, trialing=trialing, limit_usd=account.limit_usd)
        if route is STATUS:
            # It must answer an account that is refused, and not use up the account's rate.
            wait_s = self._side_limits.wait_for(f"status {account.id}", _STATUS_RATE)
            limit = "the rate for its status"
        else:
            check_subscription(account)
            rate = account.rate_limit or settings.gateway.rate_limit
            wait_s = await self._rate_limit.wait_for(account.id, rate)
            limit = "its own rate_limit" if account.rate_limit else "gateway.rate_limit"
        if wait_s:
            detail = f"the account is over {limit}"
            raise refusal(GatewayReason.ACCOUNT_RATE_LIMIT, detail, retry_after=wait_s)

    def _may_store_refusal(self, account_id: str | None) -> bool:
        return self._side_limits.wait_for(f"refused {account_id}", _STORED_REFUSALS) is None

    async def _answer_probe(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/readyz" and (self.draining or not self._accounts.trusted):
            raise Failure(Code.UPSTREAM_UNAVAILABLE)
        await JSONResponse({"status": "ok"})(scope, receive, send)


def _unknown_route(routes: Routes, scope: Scope) -> Failure:
    # Without a route it is recorded as a side call, which says nothing of the account's service.
    scope["tellwhy.request"].route = None
    return routes.unknown(scope["method"], scope["path"])


def _size_in_memory(headers: RawHeaders) -> int:
    return sum(map(len, chain.from_iterable(headers))) + len(headers) * _HEADER_OVERHEAD_BYTES


def _with_body(
    request: ClientRequest, body: bytes, context: Work, is_forwarded: bool
) -> ClientRequest:
    context.body_bytes = len(body)
    if not request.route.names_model:
        return request._replace(body=body or None)
    request = parse_request(request, body, is_forwarded)
    context.model = request.model and scrubbed_excerpt(request.model)
    context.asks_for_stream = request.stream
    return request


def _asks_for_websocket(scope: Scope) -> bool:
    # A proxy in front may drop `Upgrade`, which is hop-by-hop, and pass the other header on.
    headers: Mapping[bytes, bytes] = dict(scope["headers"])
    return b"sec-websocket-key" in headers or headers.get(b"upgrade", b"").lower() == b"websocket"


async def _decline_websocket(scope: Scope, receive: Receive, send: Send) -> None:
    """Codex falls back to HTTP on a 426. That is no failure, so it leaves no record."""
    failure = Failure(Code.BAD_REQUEST, "WebSockets are not served here.", "Use HTTP.")
    response = error_response(failure)
    response.status_code = 426
    await response(scope, receive, send)


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Other origins bypass the CORS middleware, so their preflights get our envelope."""
    shown = ["x-request-id", "request-id", "retry-after", "x-should-retry", "*"]
    allowing = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=shown, max_age=3600)
    allowed = {origin.encode() for origin in origins}

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = b"*" in allowed or dict(scope["headers"]).get(b"origin") in allowed
        await (allowing if is_allowed else app)(scope, receive, send)

    return choose
