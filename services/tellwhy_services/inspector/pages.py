"""The web pages, rendered on the server."""

import re
import time
from pathlib import Path
from urllib.parse import parse_qsl, quote

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from tellwhy._internal import declared_events
from tellwhy_services.errors import StoreUnavailable, TellwhyError
from tellwhy_services.inspector import parameters
from tellwhy_services.inspector.access import COOKIE, SESSION_S, Access, Right
from tellwhy_services.inspector.charts import chart, waterfall
from tellwhy_services.inspector.parameters import read_query, read_small_body, seconds_in
from tellwhy_services.inspector.rendering import render
from tellwhy_services.queries import accounts
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.events import latest_events
from tellwhy_services.queries.overview import overview
from tellwhy_services.queries.requests import list_failures
from tellwhy_services.queries.search import explain, oldest
from tellwhy_services.queries.views import Matches, Story
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store

_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]{0,2000}")


def routes(settings: Settings, store: Store, access: Access) -> list[BaseRoute]:
    pages = _Pages(settings, store, access)
    return [
        Route("/", pages.overview),
        Route("/search", pages.search, methods=["GET", "POST"]),
        Route("/requests/{id:path}", pages.request),
        Route("/failures", pages.failures),
        Route("/accounts", pages.accounts),
        Route("/accounts/{id}", pages.account),
        Route("/connections", pages.connections),
        Route("/events", pages.events),
        Route("/sign-in", pages.sign_in, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]


def refusal(request: Request, status: int, why: str) -> Response:
    if status != 401:
        return render("refusal", status, why=why)
    query = request.scope["query_string"].decode("latin-1")
    address = f"{quote(request.scope['path'])}?{query}".removesuffix("?")
    return render("sign_in", status, then=address if request.method == "GET" else "/")


class _Pages:
    def __init__(self, settings: Settings, store: Store, access: Access) -> None:
        self._settings = settings
        self._store = store
        self._access = access

    def overview(self, request: Request) -> Response:
        since = read_query(parameters.Recent, request.query_params).since
        found = overview(self._settings, self._store, seconds_in(since), time.time())
        with self._store.read() as db:
            is_empty = not found.requests and oldest(db) is None
        gateway = self._settings.gateway.listen
        return render(
            "overview", it=found, chart=chart(found), since=since, empty=is_empty, gateway=gateway
        )

    async def search(self, request: Request) -> Response:
        # The form posts, because what people paste can hold a key, and addresses are kept.
        given = await _form(request) if request.method == "POST" else request.query_params
        found = await run_in_threadpool(explain, self._store, given.get("q", ""))
        if isinstance(found, Story):
            found_id = quote(found.request_id or found.trace_id or "", safe="")
            return RedirectResponse(f"/requests/{found_id}", 303)
        return _matches(found)

    def request(self, request: Request) -> Response:
        found = explain(self._store, request.path_params["id"])
        if isinstance(found, Matches):
            return _matches(found)
        return render("request", it=found, waterfall=waterfall(found.spans))

    def failures(self, request: Request) -> Response:
        wanted = {name: value for name, value in request.query_params.items() if value}
        connections = [one.name for one in self._settings.connections]
        shown = {"wanted": wanted, "connections": connections}
        try:
            query = read_query(parameters.Failures, wanted)
            page = list_failures(self._store, query.as_filter(), query.limit)
        except StoreUnavailable:
            raise
        except TellwhyError as mistake:
            return render("failures", 400, it=None, mistake=mistake.args[0], **shown)
        return render("failures", 200, it=page, **shown)

    def accounts(self, request: Request) -> Response:
        query = read_query(parameters.Accounts, request.query_params)
        page = accounts.list_accounts(self._settings, self._store, query.after, query.limit)
        return render("accounts", it=page)

    def account(self, request: Request) -> Response:
        who = request.path_params["id"]
        return render("account", it=accounts.account_story(self._settings, self._store, who))

    def connections(self, request: Request) -> Response:
        return render("connections", it=list_connections(self._settings, self._store))

    def events(self, request: Request) -> Response:
        query = read_query(parameters.Events, request.query_params)
        found = latest_events(self._store, query.limit, query.event)
        return render("events", it=found, wanted=query.event, names=sorted(declared_events()))

    async def sign_in(self, request: Request) -> Response:
        form = await _form(request)
        then = form["then"] if _OWN_ADDRESS.fullmatch(form.get("then", "")) else "/"
        if not self._access.is_token(Right.READ, form.get("token", "")):
            return render("sign_in", 401, then=then, wrong=True)
        response = RedirectResponse(then, 303)
        over_tls = request.headers.get("origin", "").startswith("https://")
        session = self._access.new_session(time.time())
        response.set_cookie(COOKIE, session, SESSION_S, httponly=True, secure=over_tls)
        return response


def _matches(found: Matches) -> Response:
    return render("matches", 200 if found.matches else 404, it=found)


async def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await read_small_body(request)).decode(errors="replace")))
