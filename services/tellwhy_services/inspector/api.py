"""The JSON API. A method's docstring and types are its entry in the OpenAPI document."""

import time
from functools import partial
from http import HTTPStatus
from typing import cast

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.inspector import parameters
from tellwhy_services.inspector.openapi import PROBLEM, Operation, document
from tellwhy_services.inspector.parameters import Nothing, read_query, read_small_body, seconds_in
from tellwhy_services.queries import accounts, incidents, views
from tellwhy_services.queries.calls import ModelCalls, calls_by_model
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import acknowledge_account, dark_accounts
from tellwhy_services.queries.events import events_after
from tellwhy_services.queries.incident_details import IncidentDetails, incident_details
from tellwhy_services.queries.overview import Overview, overview
from tellwhy_services.queries.requests import list_failures, summary_of_story
from tellwhy_services.queries.search import Certainty, explain
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.queries.unrecognised import UnrecognisedError, list_unrecognised
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Accounts, Changes, Status, read_rate_limit
from tellwhy_services.times import iso


class AccountChange(Struct, kw_only=True, forbid_unknown_fields=True):
    """What is left out stays as it is, and null removes a value.

    `key` is a key that the customer already has, and `key_sha256` its hash. It replaces the
    account's keys that have the same `key_name`. `rate_limit` is written like `60/minute`.
    """

    name: str | UnsetType = UNSET
    key: str | UnsetType = UNSET
    key_sha256: str | UnsetType = UNSET
    key_name: str | UnsetType = UNSET
    status: Status | UnsetType = UNSET
    rate_limit: str | UnsetType | None = UNSET
    limit_usd: float | UnsetType | None = UNSET
    connection: str | UnsetType | None = UNSET
    upstream_key: str | UnsetType | None = UNSET
    allow_shared_keys: bool | UnsetType = UNSET

    def as_changes(self) -> Changes:
        given = {name: value for name, value in asdict(self).items() if value is not UNSET}
        if isinstance(self.rate_limit, str):
            given["rate_limit"] = read_rate_limit(self.rate_limit)
        return cast(Changes, given)


class NewAccount(AccountChange, kw_only=True):
    """`id` is your own id for the customer. An id and a key are made unless you give them."""

    name: str
    id: str | UnsetType = UNSET


class NewKey(Struct, kw_only=True, forbid_unknown_fields=True):
    """A key is made unless you give one that the customer already has, or its hash."""

    name: str | None = None
    key: str | None = None
    key_sha256: str | None = None


class Note(Struct, forbid_unknown_fields=True):
    """What others should know, such as who is on it. It replaces the note before."""

    note: str = ""


class Api:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._accounts = Accounts(store, settings)

    def overview(self, given: parameters.LastDay) -> Overview:
        """Open incidents, counts over time, dark accounts, connections and causes."""
        return overview(self._settings, self._store, seconds_in(given.since), time.time())

    def search(self, given: parameters.Pasted) -> views.Matches:
        """The requests that a pasted id, sentence or log line could mean."""
        found = explain(
            self._store, given.q, self._settings, at_least=Certainty.CERTAIN, offset=given.offset
        )
        if isinstance(found, views.Matches):
            return found
        matches = [summary_of_story(found)]
        return views.Matches(
            matches=matches, more=False, oldest=None, total=1, not_found=found.not_found
        )

    def request(self, given: Nothing, id: str) -> views.Story:
        """One request's whole story."""
        if isinstance(found := explain(self._store, id, self._settings), views.Story):
            return found
        raise NotFound("No single request has this id. /api/search lists the matches.")

    def failures(self, given: parameters.Failures) -> views.FailurePage:
        """Failed requests, the latest first."""
        return list_failures(self._store, given.as_filter(), given.limit, given.cursor)

    def dark(self, given: parameters.Dark) -> list[views.DarkAccount]:
        """Accounts that cannot get what they keep asking for."""
        usual = self._settings.alerts.dark_after.total_seconds()
        at_least = usual if given.at_least is None else seconds_in(given.at_least)
        found = dark_accounts(self._settings, self._store, time.time(), for_s=at_least)
        return found.ended if given.ended else found.accounts

    def acknowledge_account(self, given: Note, id: str) -> views.DarkAccount:
        """Say that a dark account is being dealt with."""
        return acknowledge_account(self._settings, self._store, id, given.note, time.time())

    def list_incidents(self, given: parameters.Incidents) -> incidents.IncidentPage:
        """The open incidents, and then the latest."""
        return incidents.list_incidents(self._settings, self._store, **given.as_options())

    def incident(self, given: Nothing, id: str) -> IncidentDetails:
        """One incident: its calls over time, timeline, messages, samples and harmed accounts."""
        return incident_details(self._settings, self._store, id, time.time())

    def acknowledge_incident(self, given: Note, id: str) -> incidents.IncidentSummary:
        """Say that an incident is being dealt with."""
        now = time.time()
        return incidents.acknowledge_incident(self._settings, self._store, id, given.note, now)

    def models(self, given: parameters.LastHour) -> dict[str, list[ModelCalls]]:
        """Each connection's calls by model, beside what is usual for it."""
        now = time.time()
        return calls_by_model(self._store, now - seconds_in(given.since), now)

    def connections(self, given: Nothing) -> list[views.Connection]:
        """Each upstream, its troubles and what to check."""
        return list_connections(self._settings, self._store)

    def events(self, given: parameters.Events) -> views.EventPage:
        """The analytics events, by cursor."""
        return events_after(self._store, given.after, given.limit, given.event)

    def sinks(self, given: Nothing) -> list[views.Sink]:
        """Each sink's backlog and last error."""
        return list_sinks(self._settings, self._store)

    def unrecognised(self, given: parameters.Unrecognised) -> list[UnrecognisedError]:
        """Upstream errors whose cause is a guess, grouped, each with a rule to paste."""
        since, _ = parameters.time_range(given.since, None)
        rules, end = self._settings.diagnosis.as_rules(), given.offset + given.limit
        return list_unrecognised(self._store, rules, since=since, limit=end)[given.offset :]

    def list_accounts(self, given: parameters.AccountsQuery) -> views.AccountPage:
        """The accounts, in alphabetical order."""
        return accounts.list_accounts(
            self._settings, self._store, given.q, given.after, given.limit
        )

    def account(self, given: Nothing, id: str) -> views.AccountStory:
        """One account, by its id or name, and its latest requests."""
        return accounts.account_story(self._settings, self._store, id)

    def add_account(self, given: NewAccount) -> views.AccountWithKey:
        """Create an account. A repeat gets 409, because names are unique."""
        account, key = self._accounts.add(**given.as_changes())
        return views.AccountWithKey(**accounts.shown(account), key=key)

    def change_account(self, given: AccountChange, id: str) -> views.Account:
        """Set an account's name, key, status, limits or upstream key. It applies within 2 s."""
        return views.Account(**accounts.shown(self._accounts.change(id, **given.as_changes())))

    def rotate_key(self, given: Nothing, id: str) -> views.AccountWithKey:
        """Replace an account's only key. The old one stops working."""
        account, key = self._accounts.rotate(id)
        return views.AccountWithKey(**accounts.shown(account), key=key)

    def add_key(self, given: NewKey, id: str) -> views.AccountWithNewKey:
        """Give an account one more key. Its other keys go on working."""
        account, key, secret = self._accounts.add_key(id, **asdict(given))
        return views.AccountWithNewKey(**accounts.shown(account), key_id=key.id, key=secret)

    def revoke_key(self, given: Nothing, id: str, key_id: str) -> views.Account:
        """End one of an account's keys for good."""
        return views.Account(**accounts.shown(self._accounts.revoke_key(id, key_id)))

    def remove_account(self, given: Nothing, id: str) -> views.Account:
        """Remove an account. Its requests stay, under its id."""
        return views.Account(**accounts.shown(self._accounts.remove(id)))


OPERATIONS = (
    Operation("GET", "/api/overview", Api.overview),
    Operation("GET", "/api/search", Api.search),
    Operation("GET", "/api/requests/{id}", Api.request),
    Operation("GET", "/api/failures", Api.failures),
    Operation("GET", "/api/dark", Api.dark),
    Operation("GET", "/api/incidents", Api.list_incidents),
    Operation("GET", "/api/incidents/{id}", Api.incident),
    Operation("POST", "/api/incidents/{id}/acknowledge", Api.acknowledge_incident),
    Operation("POST", "/api/accounts/{id}/acknowledge", Api.acknowledge_account),
    Operation("GET", "/api/connections", Api.connections),
    Operation("GET", "/api/models", Api.models),
    Operation("GET", "/api/events", Api.events),
    Operation("GET", "/api/unrecognised", Api.unrecognised),
    Operation("GET", "/api/sinks", Api.sinks),
    Operation("GET", "/api/accounts", Api.list_accounts),
    Operation("GET", "/api/accounts/{id}", Api.account),
    Operation("POST", "/api/accounts", Api.add_account, 201),
    Operation("PATCH", "/api/accounts/{id}", Api.change_account),
    Operation("POST", "/api/accounts/{id}/rotate", Api.rotate_key),
    Operation("POST", "/api/accounts/{id}/keys", Api.add_key, 201),
    # Before the next route, whose `{id:path}` would match this one too.
    Operation("DELETE", "/api/accounts/{id}/keys/{key_id}", Api.revoke_key),
    Operation("DELETE", "/api/accounts/{id}", Api.remove_account),
)


def routes(settings: Settings, store: Store) -> list[Route]:
    api = Api(settings, store)
    return [
        Route("/openapi.json", lambda _: JSONResponse(document(OPERATIONS))),
        *(
            Route(
                _with_slashes(one.path),
                partial(_answer, api, one),
                methods=[one.method],
                name=one.name,
            )
            for one in OPERATIONS
        ),
    ]


def _with_slashes(path: str) -> str:
    """An operator's own id for an account, or another service's for a request, may hold slashes."""
    return path.replace("{id}", "{id:path}")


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
        return msgspec.json.decode(body or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body cannot be used: {error}.") from None
