"""What an incident's page adds to its report: the calls over time, and what the provider said."""

from functools import cache

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from tellwhy import Reason
from tellwhy._internal import GatewayReason
from tellwhy_services.advice import summarise
from tellwhy_services.queries.calls import CallsInPeriod, calls_by_period
from tellwhy_services.queries.incidents import IncidentReport, incident_report
from tellwhy_services.queries.overview import period_for
from tellwhy_services.queries.requests import RECORDS, name_covered_failures, summary_of
from tellwhy_services.queries.unrecognised import without_variables
from tellwhy_services.queries.views import RequestSummary
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.database import is_among
from tellwhy_services.store.schema import failed_calls, requests

# Only the latest are read, so that the page costs the same at any load.
_MAX_READ = 5000
_MAX_MESSAGES = 5
_MAX_SAMPLES = 8
_MAX_PERIODS = 120
_MIN_MARGIN_S = 20 * 60


class ProviderMessage(Struct):
    """Failed calls whose `detail` differs only in ids and numbers. `request_id` is the latest."""

    detail: str
    calls: int
    request_id: str


class IncidentDetails(IncidentReport, kw_only=True):
    """`periods` reach from before it until after it. `messages` has the commonest first, and is
    counted over its latest `calls_read` failed calls.
    """

    period_s: int
    periods: list[CallsInPeriod]
    calls_read: int
    messages: list[ProviderMessage]
    samples: list[RequestSummary]


def incident_details(
    settings: Settings, store: Store, incident_id: str, now: float
) -> IncidentDetails:
    report = incident_report(settings, store, incident_id)
    end = report.last_harm_at if report.resolved_at else now
    margin_s = max((end - report.started_at) / 2, _MIN_MARGIN_S)
    since, until = report.started_at - margin_s, min(end + margin_s, now)
    period_s = period_for(until - since, _MAX_PERIODS)
    with store.read() as db:
        if report.kind == "slow":
            calls_read, messages, samples = 0, list[ProviderMessage](), _slow_requests(db, report)
        else:
            calls_read, messages, samples = _failures(db, report, end)
    return IncidentDetails(
        **asdict(report),
        period_s=period_s,
        periods=calls_by_period(store, report.connection, report.models, since, until, period_s),
        calls_read=calls_read,
        messages=messages,
        samples=samples,
    )


def _failures(
    db: Connection, report: IncidentReport, end: float
) -> tuple[int, list[ProviderMessage], list[RequestSummary]]:
    calls = failed_calls.c
    conditions = [
        calls.connection == report.connection,
        calls.time.between(report.started_at, end),
        calls.reason == Reason.UNKNOWN_MODEL
        if report.kind == "model_gone"
        else calls.fault.is_distinct_from("customer"),
        # As literals, so that the planner knows how many match and reads only the latest.
        *([calls.model.in_(report.models)] if report.models else []),
    ]
    query = select(calls.request_id, calls.detail, calls.reason, calls.cause).where(*conditions)
    rows = db.execute(query.order_by(calls.time.desc()).limit(_MAX_READ)).all()
    groups: dict[str, ProviderMessage] = {}
    kind_of = cache(without_variables)
    for request_id, detail, reason, cause in rows:
        # A call that hung has neither words nor a verdict.
        said = detail or summarise(reason if cause else GatewayReason.NOT_ANSWERING, cause)
        groups.setdefault(kind_of(said), ProviderMessage(said, 0, request_id)).calls += 1
    messages = sorted(groups.values(), key=lambda one: -one.calls)[:_MAX_MESSAGES]
    spread = [row.request_id for row in rows[:: max(len(rows) // _MAX_SAMPLES, 1)]]
    found = db.execute(RECORDS.where(requests.c.id.in_(spread[:_MAX_SAMPLES])))
    samples = sorted(map(summary_of, found), key=lambda one: -one.time)
    name_covered_failures(db, samples, conditions)
    return len(rows), messages, samples


def _slow_requests(db: Connection, report: IncidentReport) -> list[RequestSummary]:
    """The slowest of those that began while it lasted."""
    until = max(report.last_harm_at - (report.first_output_s or 0), report.started_at)
    during = select(requests.c.seq).where(requests.c.time.between(report.started_at, until))
    latest = during.order_by(requests.c.time.desc()).limit(_MAX_READ).correlate(None)
    query = RECORDS.where(requests.c.seq.in_(latest), requests.c.connection == report.connection)
    if report.models:
        query = query.where(is_among(db, requests.c.model, report.models))
    slowest = query.order_by(requests.c.duration_s.desc()).limit(_MAX_SAMPLES)
    return list(map(summary_of, db.execute(slowest)))
