"""The inspector as one ASGI app: its routes, and the access check."""

import time

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy import scrub
from tellwhy_services.errors import Conflict, InputError, NotFound, StoreUnavailable, TellwhyError
from tellwhy_services.ingest import receiver
from tellwhy_services.inspector import api, metrics, pages
from tellwhy_services.inspector.access import COOKIE, Access, Denial, Right
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store

# The narrowest first.
_STATUS_OF_ERROR: dict[type, int] = {
    NotFound: 404,
    Conflict: 409,
    InputError: 400,
    StoreUnavailable: 503,
    TellwhyError: 500,
}
_PUBLIC = ("/healthz", "/static/")
_BEFORE_SIGN_IN = ("/sign-in", "/sign-out")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def create_app(settings: Settings, store: Store) -> ASGIApp:
    access = Access(settings.inspector)
    return Starlette(
        routes=[
            Route("/healthz", _healthz),
            *receiver.routes(settings, store),
            *metrics.routes(store, settings),
            *api.routes(settings, store),
            *pages.routes(settings, store, access),
        ],
        middleware=[Middleware(_AccessMiddleware, access, store)],
        exception_handlers={TellwhyError: _answer_error, HTTPException: _answer_error},
    )


class _AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access, store: Store) -> None:
        self._app = app
        self._access = access
        self._store = store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope, receive)
        denial = None if scope["path"].startswith(_PUBLIC) else await self._check(request)
        answer = await _error_response(request, *denial) if denial else self._app
        await answer(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Denial | None:
        access, right = self._access, _right_for(request.scope)
        denial = access.check_closed(request, right) or access.check_address(request)
        if denial or request.scope["path"] in _BEFORE_SIGN_IN:
            return denial
        denial = access.check_token(request, right)
        if denial and right is Right.READ and COOKIE in request.cookies:
            try:
                if await run_in_threadpool(access.is_signed_in, request, self._store, time.time()):
                    return None
            except StoreUnavailable as error:
                return Denial(503, scrub(error.args[0]))
        return denial


def _right_for(scope: Scope) -> Right:
    if scope["path"].startswith("/v1/"):
        return Right.INGEST
    changes = scope["path"].startswith("/api/") and scope["method"] not in ("GET", "HEAD")
    return Right.ADMIN if changes else Right.READ


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return await _error_response(request, error.status_code, error.detail)
    status = next(status for kind, status in _STATUS_OF_ERROR.items() if isinstance(error, kind))
    return await _error_response(request, status, scrub(error.args[0]))


async def _error_response(request: Request, status: int, why: str) -> Response:
    """In the form that each kind of client expects."""
    path = request.scope["path"]
    if path.startswith("/v1/"):
        response = receiver.status_response(request, status, why)
    elif path.startswith(("/api/", "/metrics", "/openapi.json")):
        response = api.problem(status, why)
    else:
        response = await pages.error_page(request, status, why)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


async def _healthz(request: Request) -> Response:
    return JSONResponse({"status": "ok"})
