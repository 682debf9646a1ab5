"""The gateway's routes, and the order in which a request passes its checks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from loguru import logger
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tellwhy import Cause, Code, Failure, Middleware
from tellwhy._internal import RequestContext, RequestRecord, callers_text
from tellwhy_services.gateway.admission import check_rate, check_subscription, presented_key
from tellwhy_services.gateway.body import Order, parse_order, read_body
from tellwhy_services.gateway.caller import KEEP_ALIVE_S, Caller
from tellwhy_services.gateway.capacity import Capacity
from tellwhy_services.gateway.directory import AccountDirectory
from tellwhy_services.gateway.dispatch import Dispatcher
from tellwhy_services.gateway.own_keys import unusable_keys
from tellwhy_services.gateway.rate_limit import LocalLimit, RateLimit, SharedLimit
from tellwhy_services.gateway.recording import close_record, open_record
from tellwhy_services.gateway.refusal import Refusal, bad_request, refusal
from tellwhy_services.gateway.upstream import open_session
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Account, Accounts
from tellwhy_services.store.recorder import Recorder

_MAX_BODY_BYTES = 512 << 20
# Refusals ahead of the rate limit cost their sender nothing. Past this rate they are only counted.
_STORED_REFUSALS = Rate(1000, 100)
_PROBES = ("/healthz", "/readyz")


class _Route(NamedTuple):
    method: str
    path: str


_ROUTES = {
    route: route
    for route in (
        _Route("POST", "/v1/chat/completions"),
        _Route("POST", "/v1/embeddings"),
        _Route("GET", "/v1/models"),
    )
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
        self._limits = settings.gateway
        self._recorder = recorder
        self._keep_alive_s = keep_alive_s
        self._dispatcher = Dispatcher(settings, store, clock)
        self._directory = AccountDirectory(Accounts(store, settings), clock)
        self._settings = settings
        self._rate_limit = RateLimit(settings, shared_limit)
        self._stored_refusals = LocalLimit(_STORED_REFUSALS)
        self._requests = Capacity("requests at once", settings.gateway.max_requests)
        self._body_bytes = Capacity("bytes of requests at once", _MAX_BODY_BYTES)
        self.app = Middleware(
            self._serve,
            catalogue=settings.wording(),
            fold_message=settings.gateway.fold_message,
            untraced=_PROBES,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        board = self._dispatcher.board
        async with open_session() as self._dispatcher.session:
            upkeep = asyncio.gather(
                self._directory.keep_fresh(), board.keep_in_sync(), self._warn_of_unusable_keys()
            )
            try:
                yield
            finally:
                upkeep.cancel()
                await asyncio.gather(upkeep, return_exceptions=True)
                await board.sync()

    async def _warn_of_unusable_keys(self) -> None:
        accounts = self._directory.known()
        for problem in await asyncio.to_thread(unusable_keys, accounts, self._settings):
            logger.warning("{}", problem)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBES and scope["method"] in ("GET", "HEAD"):
            return await self._answer_probe(scope, receive, send)
        request: RequestContext = scope["tellwhy.request"]
        headers = dict(scope["headers"])
        record = open_record(request.id, headers)
        error = None
        try:
            account = await self._admit(scope, headers, request, record)
            await self._serve_account(account, scope["route"], headers, receive, send, record)
        except BaseException as raised:
            error = raised
            if self.draining and isinstance(raised, asyncio.CancelledError):
                detail = "the gateway stopped before this request ended"
                error = refusal(
                    "upstream_unavailable", detail, reason="shutdown", cause=Cause.OUTAGE
                )
                raise error from None
            raise
        finally:
            close_record(record, error)
            self._recorder.add_request(record)
            # The traceback refers to this frame, which would keep the body until a collection.
            del error

    async def _admit(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        request: RequestContext,
        record: RequestRecord,
    ) -> Account:
        try:
            if not (route := _ROUTES.get(_Route(scope["method"], scope["path"]))):
                asked = callers_text(f"{scope['method']} {scope['path']}")
                raise bad_request("unknown_route", f"there is no route {asked}")
            scope["route"], record.route = route, route.path
            account = await self._directory.find(presented_key(headers))
            request.account_id = record.account_id = account.id
            check_subscription(account)
            check_rate(await self._rate_limit.wait_for(account.id))
            self._requests.take(account.id, 1)
        except Refusal:
            request.stored = self._stored_refusals.wait_for(record.account_id or "nobody") is None
            raise
        return account

    async def _serve_account(
        self,
        account: Account,
        route: _Route,
        headers: dict[bytes, bytes],
        receive: Receive,
        send: Send,
        record: RequestRecord,
    ) -> None:
        def hold(size: int) -> None:
            self._body_bytes.take(account.id, size)
            record.body_bytes = (record.body_bytes or 0) + size

        caller = None
        try:
            order = Order()
            if route.method == "POST":
                timeout_s = self._limits.client_timeout_s
                order = parse_order(await read_body(receive, headers, timeout_s, hold))
                record.model, record.stream = callers_text(order.model or ""), order.stream
            keep_alive_s = self._keep_alive_s if order.stream else None
            with Caller(receive, send, keep_alive_s=keep_alive_s) as caller:
                path = route.path.removeprefix("/v1/")
                await self._dispatcher.dispatch(account, path, order, caller, record)
        finally:
            record.status = caller.status if caller else None
            self._requests.give_back(account.id, 1)
            self._body_bytes.give_back(account.id, record.body_bytes or 0)

    async def _answer_probe(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/readyz" and (self.draining or not self._directory.trusted):
            raise Failure(Code.UPSTREAM_UNAVAILABLE)
        await JSONResponse({"status": "ok"})(scope, receive, send)
