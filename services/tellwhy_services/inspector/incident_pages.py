"""The pages of incidents, and the form that acknowledges one or a dark account."""

import csv
import io
import time
import unicodedata
from collections.abc import Callable
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tellwhy._internal import one_line, printable
from tellwhy_services.errors import InputError
from tellwhy_services.inspector import parameters
from tellwhy_services.inspector.access import Access, Right
from tellwhy_services.inspector.charts import incident_charts
from tellwhy_services.inspector.parameters import read_form, read_query
from tellwhy_services.inspector.rendering import address_of, pager_by_offset, render
from tellwhy_services.queries.dark import acknowledge_account
from tellwhy_services.queries.incident_details import incident_details
from tellwhy_services.queries.incidents import acknowledge_incident, incident_report, list_incidents
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.times import iso

_CSV_HEADER = (
    "account_id",
    "account_name",
    "requests",
    "last_harm_at",
    "served_since",
    "served_at",
)
_FORMULA_STARTS = ("=", "+", "-", "@")
_MAX_CELL_LENGTH = 1000


def routes(settings: Settings, store: Store, access: Access) -> list[Route]:
    pages = _IncidentPages(settings, store, access)
    of_incident = partial(pages.acknowledge, "/incidents", acknowledge_incident)
    of_account = partial(pages.acknowledge, "/accounts", acknowledge_account)
    return [
        Route("/incidents", pages.incidents),
        Route("/incidents/{id}", pages.incident),
        Route("/incidents/{id}/accounts.csv", pages.harmed_accounts),
        Route("/incidents/{id}/acknowledge", of_incident, methods=["POST"]),
        Route("/accounts/{id:path}/acknowledge", of_account, methods=["POST"]),
    ]


class _IncidentPages:
    def __init__(self, settings: Settings, store: Store, access: Access) -> None:
        self._settings = settings
        self._store = store
        self._access = access

    def incidents(self, request: Request) -> Response:
        query = read_query(parameters.Incidents, request.query_params)
        found = list_incidents(self._settings, self._store, **query.as_options())
        pager = pager_by_offset("/incidents", request.query_params, query, found.total)
        return render(request, "incidents", it=found.incidents, pager=pager)

    def incident(self, request: Request) -> Response:
        window, now = read_query(parameters.Window, request.query_params), time.time()
        found = incident_details(self._settings, self._store, request.path_params["id"], now)
        return render(
            request,
            "incident",
            it=found,
            charts=incident_charts(found),
            harmed=found.harmed[window.offset :][: window.limit],
            pager=pager_by_offset("", request.query_params, window, len(found.harmed)),
            has_admin_token=self._access.has_token(Right.ADMIN),
        )

    def harmed_accounts(self, request: Request) -> Response:
        report = incident_report(self._settings, self._store, request.path_params["id"])
        text = io.StringIO()
        rows = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        rows.writerow(_CSV_HEADER)
        rows.writerows(
            (
                *map(_text_cell, (one.account_id, one.account_name)),
                one.requests,
                iso(one.last_harm_at),
                "yes" if one.served_since else "no",
                iso(one.served_at) if one.served_at else "",
            )
            for one in report.harmed
        )
        saved_as = {"content-disposition": f'attachment; filename="{report.id}-accounts.csv"'}
        # Excel reads a file as UTF-8 only if it has a byte order mark.
        return Response(text.getvalue().encode("utf-8-sig"), 200, saved_as, "text/csv")

    async def acknowledge(
        self,
        page: str,
        save: Callable[[Settings, Store, str, str, float], object],
        request: Request,
    ) -> Response:
        """A session can only read, so the form carries the admin token."""
        form, subject = await read_form(request), request.path_params["id"]
        note, address = form.get("note", ""), address_of(page, subject)
        if denial := self._access.check_closed(request, Right.ADMIN):
            status, why = denial
        elif not self._access.is_token(Right.ADMIN, form.get("token", "")):
            status, why = 403, "That is not the admin token."
        else:
            try:
                now = time.time()
                await run_in_threadpool(save, self._settings, self._store, subject, note, now)
                return RedirectResponse(address, 303)
            except InputError as error:
                status, why = 400, error.args[0]
        return render(request, "acknowledge", status, why=why, note=note, address=address)


def _text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    text = one_line(printable(text), _MAX_CELL_LENGTH)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
