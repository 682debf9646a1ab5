"""Incidents, as the commands, the pages, the API and the events show them."""

import re
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import Connection, select

from tellwhy_services.advice import summarise
from tellwhy_services.alerts.counts import NO_ACCOUNT, SLOT_S
from tellwhy_services.alerts.detector import HOLD_PER_WAIT
from tellwhy_services.alerts.incident import Change, Incident, Kind
from tellwhy_services.alerts.replay import replay
from tellwhy_services.errors import NotFound
from tellwhy_services.queries import advice
from tellwhy_services.queries.dark import account_names, served_since
from tellwhy_services.queries.notes import acknowledgements, save_note
from tellwhy_services.queries.views import Acknowledgement, Moment
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.activity import read_activities
from tellwhy_services.store.call_counts import read_all_minutes
from tellwhy_services.store.incidents import count_incidents, read_incident, read_incidents
from tellwhy_services.store.schema import failed_calls

ID = re.compile(r"inc_[0-9a-f]{12}")

_SLOW = (
    "The first output takes much longer than usual",
    "Check the provider's status page, or the server's load. Another model may be quicker.",
)
_GONE = (
    "A model that was served is now unknown",
    "The provider may have retired or renamed it. Move the callers to another model.",
)


class IncidentSummary(Struct, kw_only=True):
    """`model` is null once it has reached several, and `models` lists them.

    `requests` failed or were slow, for `accounts` accounts. `covered` more calls failed, and a
    retry or a backup made up for them. `share` of the calls were hit when it was last announced,
    and `overall_share` since it began, against `usual_share`, which is null for a new model.
    `first_output_s` is what the slow calls typically took, and null unless `kind` is `slow`.
    """

    id: str
    kind: Kind
    connection: str
    model: str | None
    cause: str
    started_at: Moment
    opened_at: Moment
    resolved_at: Moment | None
    requests: int
    accounts: int
    models: list[str]
    reason: str | None
    fault: str
    summary: str
    what_to_check: str | None
    last_harm_at: Moment
    covered: int
    share: float
    overall_share: float
    usual_share: float | None
    usual_failure_share: float | None
    first_output_s: float | None
    usual_first_output_s: float | None
    acknowledged: Acknowledgement | None


class IncidentPage(Struct):
    """The open ones first, and then the latest."""

    incidents: list[IncidentSummary]
    total: int
    offset: int


class Milestone(Struct):
    time: Moment
    change: Change


class HarmedAccount(Struct, kw_only=True):
    """`served_at` is its latest success, if it has been `served_since`."""

    account_id: str
    account_name: str
    requests: int
    last_harm_at: Moment
    served_since: bool
    served_at: Moment | None


class IncidentReport(IncidentSummary, kw_only=True):
    """`harmed` has first those that have not been served since, and then the worst hit."""

    timeline: list[Milestone]
    harmed: list[HarmedAccount]


_View = TypeVar("_View", bound=IncidentSummary)


def list_incidents(
    settings: Settings,
    store: Store,
    *,
    only_open: bool = False,
    since: float = 0,
    offset: int = 0,
    limit: int | None = None,
) -> IncidentPage:
    """With `since`, those that were still open then."""
    with store.read() as db:
        found = read_incidents(db, only_open=only_open, since=since, offset=offset, limit=limit)
        total = count_incidents(db, only_open=only_open, since=since)
        notes = acknowledgements(db, "incident", [one.id for one in found])
    return IncidentPage(
        [summary_of(settings, one, notes.get(one.id)) for one in found], total, offset
    )


def incident_report(settings: Settings, store: Store, incident_id: str) -> IncidentReport:
    with store.read() as db:
        return report_of(settings, db, _find(db, incident_id))


def acknowledge_incident(
    settings: Settings, store: Store, incident_id: str, note: str, now: float
) -> IncidentSummary:
    with store.read() as db:
        incident = _find(db, incident_id)
    return summary_of(settings, incident, save_note(store, "incident", incident.id, note, now))


def replay_incidents(settings: Settings, store: Store, now: float) -> list[Incident]:
    """What the present rules raise on every minute that is stored, the latest first."""
    hold_s = HOLD_PER_WAIT * settings.alerts.recovered_after.total_seconds()
    ended = (one for one in read_all_minutes(store) if one[0] + 60 <= now)
    found = replay(ended, now, hold_s)
    return sorted(found, key=lambda one: (one.resolved_at is None, one.opened_at), reverse=True)


def sample_request_id(db: Connection, incident: Incident) -> str | None:
    """Its latest failure with its commonest reason."""
    calls = failed_calls.c
    query = select(calls.request_id).where(
        calls.connection == incident.connection,
        calls.time.between(incident.started_at, incident.last_harm_at),
        calls.model.in_(incident.models),
        calls.reason == incident.why.reason,
    )
    return db.scalar(query.order_by(calls.time.desc()).limit(1)) if incident.why.reason else None


def summary_of(
    settings: Settings, incident: Incident, note: Acknowledgement | None = None
) -> IncidentSummary:
    return _view(IncidentSummary, settings, incident, acknowledged=note)


def report_of(settings: Settings, db: Connection, incident: Incident) -> IncidentReport:
    counted = {
        name: harm
        for name, harm in incident.harm.accounts.items()
        if name != NO_ACCOUNT and harm[0] > 0
    }
    names = account_names(db, [*counted])
    activities = read_activities(db, {("account", account_id) for account_id in counted})
    harmed = []
    for account_id, (requests, at) in counted.items():
        served_at = served_since(activities["account", account_id], at, at + SLOT_S)
        harmed.append(
            HarmedAccount(
                account_id=account_id,
                account_name=names.get(account_id) or account_id,
                requests=requests,
                last_harm_at=Moment(at),
                served_since=served_at is not None,
                served_at=served_at,
            )
        )
    harmed.sort(key=lambda one: (one.served_since, -one.requests, one.account_name))
    return _view(
        IncidentReport,
        settings,
        incident,
        acknowledged=acknowledgements(db, "incident", [incident.id]).get(incident.id),
        timeline=[Milestone(Moment(at), change) for at, change in incident.timeline],
        harmed=harmed,
    )


def _find(db: Connection, incident_id: str) -> Incident:
    incident_id = incident_id.strip()
    if not (incident := read_incident(db, incident_id) if ID.fullmatch(incident_id) else None):
        raise NotFound(
            f'No incident has the id "{incident_id[:80]}". `tellwhy incidents` lists them.'
        )
    return incident


def _view(view: type[_View], settings: Settings, incident: Incident, **more: Any) -> _View:
    why = incident.why
    summary, what_to_check = {"slow": _SLOW, "model_gone": _GONE}.get(incident.kind) or (
        summarise(why.reason, why.cause, why.transport_code),
        advice.for_connection(settings, incident.connection, why.reason, why.transport_code),
    )
    return view(
        id=incident.id,
        kind=incident.kind,
        connection=incident.connection,
        model=incident.model,
        cause=why.cause,
        started_at=Moment(incident.started_at),
        opened_at=Moment(incident.opened_at),
        resolved_at=Moment.of(incident.resolved_at),
        requests=incident.requests,
        accounts=incident.accounts,
        models=[name for name in incident.models if name],
        reason=why.reason,
        fault=why.fault,
        summary=summary,
        what_to_check=what_to_check,
        last_harm_at=Moment(max(incident.last_harm_at, incident.started_at)),
        covered=incident.harm.covered,
        share=incident.share,
        overall_share=incident.overall_share,
        usual_share=incident.usual_share,
        usual_failure_share=incident.usual_failure_share,
        first_output_s=incident.first_output_s,
        usual_first_output_s=incident.usual_first_output_s,
        **more,
    )
