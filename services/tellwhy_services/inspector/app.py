"""The inspector as one ASGI app."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tellwhy_services.inspector import otlp
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store


def create_app(settings: Settings, store: Store) -> ASGIApp:
    return Starlette(routes=[Route("/healthz", _healthz), *otlp.routes(store)])


async def _healthz(request: Request) -> Response:
    return JSONResponse({"status": "ok"})
