"""The store of the inspector benchmark. PostgreSQL is filled in SQL, as Python would take hours."""

import random
import time
import uuid

from sqlalchemy import text

from tellwhy._internal import Call, CapExhausted, Evidence, RequestRecord, judge
from tellwhy_services.alerts import watch
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, schema
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.writes import append_events, insert_new

ACCOUNTS = [f"acct_{number:016x}" for number in range(3000)]
# The incident's half hour, and as long before it.
INCIDENT_S = 3600
MODELS = 200
# The oldest day is past `retention.successes`, so retention has work while pages are timed.
_DAYS = 8
_COUNTED_DAYS = 30
_SENTENCE = "This request failed. — Try again."

_REQUESTS = """
INSERT INTO requests (
    id, time, duration_s, trace_id, span_id, route, operation, account_id, connection, own_key,
    model, stream, body_bytes, upstream_request_id, status, upstream_status, cancelled,
    input_tokens, output_tokens, code, cause, reason, fault, source, sentence, detail
)
SELECT id, :start + n * :step, 2.5, md5('t' || n), left(md5('s' || n), 16), '/v1/chat/completions',
    'chat', 'acct_' || lpad(to_hex(n * 7919 % :accounts), 16, '0'), 'primary', false,
    'model-' || n * 31 % :models, true, 1000, 'req_' || md5('u' || n), coalesce(status, 200),
    coalesce(status, 200), n % 211 = 0 AND code IS NULL, 250, 200, code, cause, reason, fault,
    CASE WHEN code IS NOT NULL THEN 'response' END,
    CASE WHEN code IS NOT NULL THEN 'This request failed. — Try again. (req ' || id || ')' END,
    'status ' || status || ': the provider says ' || reason
FROM generate_series(1::bigint, :count) n
CROSS JOIN LATERAL (SELECT md5('r' || n)::uuid::text AS id) made
LEFT JOIN (VALUES
    (0, 'allowance_exhausted', 402, 'quota', 'key_cap', 'customer'),
    (101, 'rate_limited', 429, 'rate', 'throttled', 'upstream'),
    (202, 'upstream_unavailable', 503, 'outage', 'overloaded', 'upstream'),
    (303, 'bad_request', 400, 'request', 'context_too_long', 'customer')
) failure (slot, code, status, cause, reason, fault) ON slot = n % 401
"""
_FAILED_CALLS = """
INSERT INTO failed_calls
SELECT id, 0, time + duration_s, connection, model, account_id, 'failed', false, status, fault,
    cause, reason, detail
FROM requests WHERE code IS NOT NULL
"""
_REQUEST_COUNTS = """
INSERT INTO request_counts
SELECT minute, code, cause, reason, connection, CASE code WHEN '' THEN 430 ELSE 1 END
FROM generate_series(:first_minute ::bigint, :last_minute, 60) minute,
    (SELECT DISTINCT coalesce(code, '') code, coalesce(cause, '') cause, coalesce(reason, '') reason
        FROM (SELECT * FROM requests LIMIT 1000) some_requests) kinds,
    unnest(ARRAY['primary', 'backup']) connection
"""
_CALL_COUNTS = """
INSERT INTO call_counts
SELECT minute, 'primary', 'model-' || model, minute, 4, 0, 0, 4, 80, :counts
FROM generate_series(:first_call_minute ::bigint, :last_minute, 60) minute,
    generate_series(0, :models - 1) model
"""


def fill_postgres(store: Store, count: int, until: float) -> None:
    """One request in a hundred has failed."""
    start, last_minute = until - _DAYS * 86_400, int(until // 60 * 60) - 60
    values = {
        "start": start,
        "step": (until - start) / count,
        "count": count,
        "accounts": len(ACCOUNTS),
        "models": MODELS,
        "counts": schema.compressed('[[[["acct_0000000000000000",false,0,20],4]],[],0]'),
        "first_minute": last_minute - _COUNTED_DAYS * 86_400,
        "first_call_minute": last_minute - _DAYS * 86_400,
        "last_minute": last_minute,
    }
    began = time.monotonic()
    with store.write(patient=True) as db:
        db.execute(text("SET LOCAL maintenance_work_mem = '1GB'; SET LOCAL work_mem = '256MB'"))
        # Building an index afterwards is several times as quick.
        for index in schema.requests.indexes:
            index.drop(db)
        for statement in (_REQUESTS, _FAILED_CALLS, _REQUEST_COUNTS, _CALL_COUNTS):
            db.execute(text(statement), values)
        for index in schema.requests.indexes:
            index.create(db)
    with store.read(patient=True) as db:
        db.execution_options(isolation_level="AUTOCOMMIT").execute(text("VACUUM ANALYZE"))
    print(f"Stored {count:,} requests in {time.monotonic() - began:.0f} s.\n")


def add_incident(store: Store, per_minute: int = 3000) -> None:
    """The accounts, and an hour of traffic in whose second half 35% of all calls fail."""
    chance, now = random.Random(1), time.time()
    verdict = judge(Evidence("service", reason="overloaded"))
    accounts = [
        {"id": id_, "name": f"Customer {n}", "status": "active", "created_at": now, "revision": n}
        for n, id_ in enumerate(ACCOUNTS)
    ]
    cap = CapExhausted(limit_usd=30, trialing=False)
    with store.write(patient=True) as db:
        insert_new(db, schema.accounts, accounts)
        append_events(db, [cap.to_wire(account_id=id_, request_id=None) for id_ in ACCOUNTS * 5])
    for ago_s in range(INCIDENT_S, 0, -60):
        records = []
        for _ in range(per_minute):
            at, model = now - ago_s + chance.uniform(0, 58), int(MODELS * chance.random() ** 3)
            shared = {"connection": "primary", "model": f"model-{model}", "operation": "chat"}
            call, outcome = {"first_output_s": chance.lognormvariate(-0.5, 0.4)}, {}
            if ago_s <= INCIDENT_S / 2 and chance.random() < 0.35:
                shared["detail"] = f"status 529: Overloaded in region {chance.randrange(5)}"
                call = {"outcome": "failed", "verdict": verdict, "status": 529}
                outcome = RequestRecord.verdict_fields(verdict) | {"sentence": _SENTENCE}
            shared |= {"stream": True}
            calls, account = (Call(at, 2, **shared, **call),), chance.choice(ACCOUNTS)
            records.append(
                RequestRecord(
                    str(uuid.uuid4()), at, 2, account_id=account, calls=calls, **shared, **outcome
                )
            )
        with store.write(patient=True) as db:
            add_requests(db, records)
        watch.check(Settings(), store, now - ago_s + 60)
