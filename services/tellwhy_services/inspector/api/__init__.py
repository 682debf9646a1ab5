"""The JSON API. Its routes and its OpenAPI document both come from one table."""

from functools import partial
from http import HTTPStatus

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tellwhy_services.errors import SetupError
from tellwhy_services.inspector.api.openapi import PROBLEM, document
from tellwhy_services.inspector.api.operations import OPERATIONS, Api, Operation
from tellwhy_services.inspector.bodies import read_small_body
from tellwhy_services.inspector.parameters import read_query
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.times import iso


def routes(settings: Settings, store: Store) -> list[Route]:
    api = Api(settings, store)
    return [
        Route("/openapi.json", lambda _: JSONResponse(document(OPERATIONS))),
        *(
            Route(one.path, partial(_answer, api, one), methods=[one.method], name=one.name)
            for one in OPERATIONS
        ),
    ]


def problem(status: int, why: str) -> Response:
    """RFC 9457. The six codes are for the gateway's customers, and none of them fits here."""
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": why}
    return JSONResponse(body, status, media_type=PROBLEM)


async def _answer(api: Api, operation: Operation, request: Request) -> Response:
    if operation.has_body:
        given = _decode(await read_small_body(request), operation.given)
    else:
        given = read_query(operation.given, request.query_params)
    result = await run_in_threadpool(operation.run, api, given, **request.path_params)
    return Response(
        msgspec.json.encode(result, enc_hook=iso), operation.status, None, "application/json"
    )


def _decode(body: bytes, kind: type[msgspec.Struct]) -> msgspec.Struct:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"The body cannot be used: {error}.") from None
