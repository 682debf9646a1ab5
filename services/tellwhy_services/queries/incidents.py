"""Accounts that fail for one shared cause, seen as one thing."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from tellwhy import Reason
from tellwhy._internal import whose_fault
from tellwhy_services.queries import advice
from tellwhy_services.queries.views import DarkAccount, Incident
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.database import is_among
from tellwhy_services.store.schema import requests

_MIN_ACCOUNTS = 3


def incidents_among(
    settings: Settings, store: Store, failing: Sequence[DarkAccount]
) -> list[Incident]:
    """The widest first. What is each customer's own matter, such as a cap, is never one."""
    shared = [one for one in failing if whose_fault(one.code, None, one.reason) != "customer"]
    if len(shared) < _MIN_ACCOUNTS:
        return []
    with store.read() as db:
        query = select(*requests.c["id", "service", "connection", "transport_code", "own_key"])
        query = query.where(is_among(db, requests.c.id, [one.request_id for one in shared]))
        records = {id_: rest for id_, *rest in db.execute(query)}
    groups = defaultdict(list)
    for one in shared:
        service, connection, transport, own_key = records.get(one.request_id, [None] * 4)
        # Keys that accounts brought are refused one by one.
        if not (own_key and one.reason == Reason.BAD_KEY):
            groups[one.reason, one.code, service, connection, transport].append(one)
    found = [
        Incident(
            service=service,
            connection=connection,
            code=code,
            reason=reason,
            summary=group[0].summary,
            what_to_check=advice.for_service(service, reason, transport)
            if service
            else advice.for_connection(settings, connection, reason, transport),
            since=min(one.since for one in group),
            failures=sum(one.failures for one in group),
            last_failure_at=max(one.last_failure_at for one in group),
            request_id=max(group, key=lambda one: one.last_failure_at).request_id,
            account_ids=[one.account_id for one in group],
        )
        for (reason, code, service, connection, transport), group in groups.items()
        if len(group) >= _MIN_ACCOUNTS
    ]
    return sorted(found, key=lambda incident: len(incident.account_ids), reverse=True)
