"""The web pages, rendered on the server."""

import re
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from tellwhy import scrub
from tellwhy_services.errors import InputError
from tellwhy_services.inspector import incident_pages, parameters
from tellwhy_services.inspector.access import COOKIE, SESSION_S, Access, Right
from tellwhy_services.inspector.charts import chart, waterfall
from tellwhy_services.inspector.parameters import (
    read_form,
    read_query,
    seconds_in,
    time_range,
)
from tellwhy_services.inspector.rendering import (
    address_of,
    pager_by_cursor,
    pager_by_offset,
    render,
)
from tellwhy_services.queries import accounts
from tellwhy_services.queries.calls import calls_by_model
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.events import latest_events
from tellwhy_services.queries.incidents import ID as INCIDENT_ID
from tellwhy_services.queries.names import names_of
from tellwhy_services.queries.overview import overview, thinning
from tellwhy_services.queries.pastes import MAX_PASTE_LENGTH
from tellwhy_services.queries.requests import list_failures
from tellwhy_services.queries.search import PAGE_SIZE, Certainty, explain, oldest
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.queries.unrecognised import list_unrecognised
from tellwhy_services.queries.views import Matches, Story
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store

_MAX_NAMES = 8
_MAX_UNRECOGNISED = 1000
_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]{0,2000}")


def routes(settings: Settings, store: Store, access: Access) -> list[BaseRoute]:
    pages = _Pages(settings, store, access)
    return [
        Route("/", pages.overview),
        Route("/search", pages.search),
        Route("/search", pages.paste, methods=["POST"]),
        Route("/requests/{id:path}", pages.request),
        *incident_pages.routes(settings, store, access),
        Route("/failures", pages.failures),
        Route("/dark", pages.dark),
        Route("/accounts", pages.accounts),
        Route("/accounts/{id:path}", pages.account),
        Route("/connections", pages.connections),
        Route("/events", pages.events),
        Route("/unrecognised", pages.unrecognised),
        Route("/sinks", pages.sinks),
        Route("/sign-in", pages.sign_in_form),
        Route("/sign-in", pages.sign_in, methods=["POST"]),
        Route("/sign-out", pages.sign_out, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]


async def error_page(request: Request, status: int, why: str) -> Response:
    if status != 401:
        return render(request, "error", status, why=why)
    if (request.method, request.scope["path"]) == ("POST", "/search"):
        with suppress(HTTPException):
            return _sign_in_page(request, status, await read_form(request))
    query = request.scope["query_string"].decode("latin-1")
    address = f"{quote(request.scope['path'])}?{query}".removesuffix("?")
    return _sign_in_page(request, status, {"then": address if request.method == "GET" else "/"})


class _Pages:
    def __init__(self, settings: Settings, store: Store, access: Access) -> None:
        self._settings = settings
        self._store = store
        self._access = access
        # An empty page says how to fill it, which depends on the set-up.
        forwards = any(one.forward_keys for one in settings.connections)
        self._way_in = "forwarded" if forwards else "accounts" if settings.connections else "spans"

    def overview(self, request: Request) -> Response:
        since = read_query(parameters.LastDay, request.query_params).since
        found = overview(self._settings, self._store, seconds_in(since), time.time())
        with self._store.read() as db:
            is_empty = not found.requests and oldest(db) is None
        return render(
            request,
            "overview",
            it=found,
            chart=chart(found),
            since=since,
            empty=is_empty,
            way_in=self._way_in,
            origin=str(request.base_url).rstrip("/"),
            gateway=self._settings.gateway.listen,
        )

    def dark(self, request: Request) -> Response:
        window = read_query(parameters.Window, request.query_params)
        found = dark_accounts(self._settings, self._store, time.time())
        listed = found.accounts + found.not_yet + found.ended
        return render(
            request,
            "dark",
            it=found,
            listed=listed[window.offset :][: window.limit],
            pager=pager_by_offset("/dark", request.query_params, window, len(listed)),
            not_yet={one.account_id for one in found.not_yet},
            dark_after=self._settings.alerts.dark_after.total_seconds(),
        )

    async def paste(self, request: Request) -> Response:
        # POST, because a paste can hold a key, and URLs end up in history and logs.
        pasted = (await read_form(request)).get("q", "")
        return await run_in_threadpool(self._search, request, pasted)

    def search(self, request: Request) -> Response:
        query = read_query(parameters.Search, request.query_params)
        return self._search(request, query.q, query.offset, as_list=query.list)

    def _search(
        self, request: Request, pasted: str, offset: int = 0, *, as_list: bool = False
    ) -> Response:
        if not pasted.strip():
            return render(request, "matches", it=None)
        try:
            at_least = None if as_list else Certainty.CERTAIN
            found = explain(self._store, pasted, self._settings, at_least=at_least, offset=offset)
        except InputError as error:
            return render(
                request, "matches", 400, it=None, error=error, pasted=_for_search_box(pasted)
            )
        if isinstance(found, Story):
            address = address_of("/requests", found.request_id or found.trace_id or "")
            # What was not found may be a secret, so it stays out of the address.
            if found.not_found:
                return _story(request, found, address)
            return RedirectResponse(address, 303)
        if not found.total and (incident := INCIDENT_ID.search(pasted)):
            return RedirectResponse(address_of("/incidents", incident[0]), 303)
        if found.total_accounts == 1 and not found.total:
            return RedirectResponse(address_of("/accounts", found.accounts[0].id), 303)
        if found.query and request.method == "POST" and not (found.total and found.not_found):
            page = "/search?list=1&" if found.total else "/accounts?"
            return RedirectResponse(f"{page}{urlencode({'q': found.query})}", 303)
        return self._matches(request, found, pasted)

    def request(self, request: Request) -> Response:
        given = request.path_params["id"]
        found = explain(self._store, given, self._settings, at_least=Certainty.CERTAIN)
        if isinstance(found, Matches):
            return self._matches(request, found, given)
        return _story(request, found)

    def _matches(self, request: Request, found: Matches, pasted: str) -> Response:
        window = parameters.Window(offset=found.offset, limit=PAGE_SIZE)
        kept = {"list": "1", "q": found.query or ""}
        pager = pager_by_offset("/search", kept, window, found.total)
        status = 200 if found.total or found.accounts else 404
        address = f"/search?{urlencode(kept)}" if found.total else None
        shown = {"pager": pager, "pasted": _for_search_box(pasted), "address": address}
        return render(request, "matches", status, it=found, thinned=thinning(self._store), **shown)

    def failures(self, request: Request) -> Response:
        wanted = {name: value for name, value in request.query_params.items() if value}
        connections = [one.name for one in self._settings.connections]
        shown: dict[str, object] = {"wanted": wanted, "connections": connections}
        try:
            query = read_query(parameters.Failures, wanted)
            page = list_failures(self._store, found := query.as_filter(), query.limit, query.cursor)
        except InputError as error:
            return render(request, "failures", 400, it=None, error=error, **shown)
        pager = pager_by_cursor(request, page, len(page.failures))
        shown["thinned"] = thinning(self._store)
        return render(request, "failures", it=page, pager=pager, filter=found, **shown)

    def accounts(self, request: Request) -> Response:
        query = read_query(parameters.Listing, request.query_params)
        listed, total = accounts.find_accounts(
            self._settings, self._store, query.q, query.offset, query.limit
        )
        pager = pager_by_offset(request.url.path, request.query_params, query, total)
        return render(
            request, "accounts", it=listed, pager=pager, part=query.q, way_in=self._way_in
        )

    def account(self, request: Request) -> Response:
        cursor = read_query(parameters.Paged, request.query_params).cursor
        found = accounts.history_of(self._settings, self._store, request.path_params["id"], cursor)
        pager = pager_by_cursor(request, found.requests, len(found.requests.failures))
        return render(
            request,
            "account",
            it=found,
            pager=pager,
            thinned=thinning(self._store),
            has_admin_token=self._access.has_token(Right.ADMIN),
        )

    def connections(self, request: Request) -> Response:
        since, now = read_query(parameters.LastHour, request.query_params).since, time.time()
        return render(
            request,
            "connections",
            it=list_connections(self._settings, self._store, now),
            models=calls_by_model(self._store, now - seconds_in(since), now),
            since=since,
        )

    def events(self, request: Request) -> Response:
        query = read_query(parameters.LatestEventsQuery, request.query_params)
        found = latest_events(self._store, query.event, query.limit, query.cursor)
        pager = pager_by_cursor(request, found.page, len(found.events))
        return render(request, "events", it=found, pager=pager, wanted=query.event)

    def sinks(self, request: Request) -> Response:
        return render(request, "sinks", it=list_sinks(self._settings, self._store))

    def unrecognised(self, request: Request) -> Response:
        query = read_query(parameters.Unrecognised, request.query_params)
        since, _ = time_range(query.since, None)
        rules = self._settings.diagnosis.as_rules()
        found = list_unrecognised(self._store, rules, since=since, limit=_MAX_UNRECOGNISED)
        listed = found[query.offset :][: query.limit]
        with self._store.read() as db:
            names = names_of(db, {id_ for one in listed for id_ in one.accounts[:_MAX_NAMES]})
        shown = {"names": names, "max_names": _MAX_NAMES, "since": query.since or ""}
        pager = pager_by_offset("/unrecognised", request.query_params, query, len(found))
        return render(request, "unrecognised", it=listed, pager=pager, **shown)

    def sign_in_form(self, request: Request) -> Response:
        access = self._access
        if access.has_token(Right.READ) and not access.is_signed_in(
            request, self._store, time.time()
        ):
            return _sign_in_page(request, 200, {})
        return RedirectResponse("/", 303)

    async def sign_in(self, request: Request) -> Response:
        form = await read_form(request)
        if not self._access.is_token(Right.READ, form.get("token", "")):
            return _sign_in_page(request, 401, form, wrong=True)
        if pasted := form.get("q"):
            response = await run_in_threadpool(self._search, request, pasted)
        else:
            response = RedirectResponse(_own_address(form), 303)
        over_tls = request.headers.get("origin", "").startswith("https://")
        session = self._access.new_session(time.time())
        response.set_cookie(COOKIE, session, SESSION_S, httponly=True, secure=over_tls)
        return response

    def sign_out(self, request: Request) -> Response:
        self._access.sign_out(request, self._store, time.time())
        response = RedirectResponse("/sign-in", 303)
        response.delete_cookie(COOKIE)
        return response


def _story(request: Request, story: Story, address: str | None = None) -> Response:
    own, others = waterfall(story.spans, story.other_spans)
    return render(request, "request", it=story, waterfall=own, others=others, address=address)


def _sign_in_page(
    request: Request, status: int, form: dict[str, str], wrong: bool = False
) -> Response:
    pasted = _for_search_box(form.get("q", ""))
    then = _own_address(form)
    return render(request, "sign_in", status, then=then, address=then, pasted=pasted, wrong=wrong)


def _for_search_box(pasted: str) -> str:
    """The paste, scrubbed, to refill the search box."""
    return " ".join(scrub(pasted[: MAX_PASTE_LENGTH + 1]).split())


def _own_address(form: dict[str, str]) -> str:
    return form["then"] if _OWN_ADDRESS.fullmatch(form.get("then", "")) else "/"
