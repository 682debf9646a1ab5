"""A made-up day for the inspector. Providers' answers go through the gateway's own diagnosis."""

import math
import random
import secrets
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tellwhy import Cause, Code, Diagnosis, Reason, Scope, diagnose
from tellwhy._internal import (
    CapExhausted,
    ConnectionFailure,
    Plan,
    RequestRecord,
    entry_for,
    render_sentence,
    to_wire,
    wait_in_words,
)
from tellwhy._internal import attributes as names
from tellwhy.testing import Reply
from tellwhy_services.demo.stage import MISROUTED_MODEL, MODEL
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.accounts import Accounts, Status
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.rows import SERVICE
from tellwhy_services.store.writes import append_events, insert_own_spans
from tellwhy_services.times import iso

_HOUR = 3600
_REFUSED = Diagnosis(
    Cause.OUTAGE, Reason.UNREACHABLE, Scope.UNKNOWN, None, "cannot connect (ECONNREFUSED)", ""
)


@dataclass(frozen=True)
class _Customer:
    name: str
    per_hour: int
    capped_for_h: float = 0
    unpaid_for_h: float = 0
    id: str = ""


_CUSTOMERS = (
    _Customer("Harbour Analytics", 70),
    _Customer("Quill Editor", 55),
    _Customer("Fern Helpdesk", 40),
    _Customer("Tidewater Legal", 22, capped_for_h=7.2),
    _Customer("Larkspur Search", 30, capped_for_h=3.4),
    _Customer("Oakline Tutors", 14, capped_for_h=1.1),
    _Customer("Pebble Notes", 12, unpaid_for_h=5.3),
)


def fill(settings: Settings, store: Store, now: float) -> None:
    """Needs TELLWHY_SECRET_KEY, because some of its accounts have upstream keys."""
    chance, accounts = random.Random(0), Accounts(store, settings)
    records = []
    for customer in _CUSTOMERS:
        status = Status.PAST_DUE if customer.unpaid_for_h else Status.ACTIVE
        known = replace(customer, id=accounts.add(name=customer.name, status=status)[0].id)
        if customer.capped_for_h:
            key = secrets.token_hex(16)
            accounts.change(known.id, connection="provider", upstream_key=key, limit_usd=30)
        records += [_request(settings, known, at, now, chance) for at in _times(known, now, chance)]
    records.sort(key=lambda record: record.time)
    with store.write() as db:
        insert_own_spans(db, [span for record in records for span in _spans(record)])
        append_events(db, [_event(one) for one in records if one.code == Code.ALLOWANCE_EXHAUSTED])
        add_requests(db, records)


def _times(customer: _Customer, now: float, chance: random.Random) -> Iterator[float]:
    at = now - 24 * _HOUR
    while at < now - 10:
        yield at
        busy = 1 + 0.6 * math.sin((at - now) / (24 * _HOUR) * math.tau + 2.4)
        at += chance.expovariate(customer.per_hour * busy / _HOUR)


def _request(
    settings: Settings, customer: _Customer, at: float, now: float, chance: random.Random
) -> RequestRecord:
    hours_ago = (now - at) / _HOUR
    request_id, model = str(uuid.uuid4()), chance.choice([MODEL, f"{MODEL}-large"])
    known: dict[str, Any] = {"duration_s": 0.002, "account_id": customer.id, "model": model}
    entry, facts = None, dict[str, object]()
    if hours_ago < customer.unpaid_for_h:
        entry = known["reason"] = "subscription_past_due"
        known.update(source="gateway", detail="the account's status is past_due")
    elif diagnosis := _call(known, customer, hours_ago, chance):
        entry, facts = entry_for(
            diagnosis, "own" if known["own_key"] else "shared", Plan(False, 30)
        )
        known.update(cause=diagnosis.cause, reason=diagnosis.reason, detail=diagnosis.detail)
        known["basis"] = diagnosis.basis if known["source"] == "response" else None
        facts["wait"] = wait_in_words(diagnosis.retry_after)
    if entry:
        words = settings.wording().word(entry, facts)
        sentence = render_sentence(words.message, words.action, words.url, request_id)
        known.update(code=words.code, status=words.code.status, sentence=sentence)
    route = "/v1/chat/completions"
    return RequestRecord(request_id, at, trace_id=uuid.uuid4().hex, route=route, **known)


def _call(
    known: dict[str, Any], customer: _Customer, hours_ago: float, chance: random.Random
) -> Diagnosis | None:
    known.update(connection="provider", own_key=bool(customer.capped_for_h))
    known["duration_s"], luck = chance.uniform(0.08, 0.3), chance.random()
    if hours_ago < customer.capped_for_h:
        reply = Reply.capped_key()
    elif 15.1 < hours_ago < 16 and luck < 0.6:
        reply = Reply.overloaded()
    elif luck < (0.12 if 9 < hours_ago < 11 else 0.005):
        reply = Reply.throttled(chance.randint(2, 20))
    elif luck > 0.99:
        reply = Reply.context_too_long()
    elif 0.97 < luck < 0.98 and 2 < hours_ago < 12:
        reply = Reply.error(400, f"Lane {chance.randint(10, 99)} did not pick up this job.")
    elif 0.5 < luck < 0.503:
        known.update(cancelled=True, duration_s=10.0, unanswered_s=9.99)
        return None
    elif luck > 0.95 and 0.3 < hours_ago < 2:
        known.update(connection="local", model=MISROUTED_MODEL, own_key=False)
        known.update(source="transport", transport_code="ECONNREFUSED")
        known["connection_failures"] = (ConnectionFailure("local", Reason.UNREACHABLE),)
        return _REFUSED
    else:
        known["duration_s"] += chance.lognormvariate(0.3, 0.6)
        known.update(status=200, upstream_status=200)
        known.update(input_tokens=chance.randint(40, 6000), output_tokens=chance.randint(9, 900))
        return None
    known.update(source="response", upstream_status=reply.status)
    return diagnose(reply.status or 0, str(reply.body), reply.headers)


def _spans(record: RequestRecord) -> Iterator[dict[str, Any]]:
    known = {
        names.REQUEST_ID: record.id,
        names.ACCOUNT_ID: record.account_id,
        names.CONNECTION: record.connection,
        names.CANCELLED: record.cancelled,
        names.ERROR_CODE: record.code,
        names.ERROR_DETAIL: record.detail,
    }
    parts = [("server", f"POST {record.route}", record.status, 0.0)]
    if record.connection:
        parts.append(("client", f"chat {record.model}", record.upstream_status, 0.001))
    for depth, (kind, name, status, margin_s) in enumerate(parts):
        attributes = known | {"http.response.status_code": status}
        yield {
            "trace_id": record.trace_id,
            "span_id": f"{depth + 1:016x}",
            "parent_id": f"{depth:016x}" if depth else None,
            "request_id": record.id,
            "own": True,
            "failed": bool(record.code),
            "service": SERVICE,
            "name": name,
            "kind": kind,
            "time": record.time + margin_s,
            "duration_s": record.duration_s - 2 * margin_s,
            "status": "error" if record.code and (depth or record.status == 503) else "unset",
            "attributes": {key: value for key, value in attributes.items() if value},
        }


def _event(record: RequestRecord) -> dict[str, Any]:
    event = CapExhausted(limit_usd=30, trialing=False)
    wire = to_wire(event, account_id=record.account_id, request_id=record.id)
    return wire | {"time": iso(record.time)}
