"""Decisions about a received record that wait a few seconds for data still in flight.

Our gateway may write its own record of the same work, and the service may send the cap event.
"""

import threading
import time
import uuid
from collections.abc import Callable, Sequence

from tellwhy._internal import CapExhausted, RequestRecord
from tellwhy._internal import attributes as names
from tellwhy_services.background import repeat
from tellwhy_services.ingest.values import is_true
from tellwhy_services.ingest.work import Work, children_of, with_descendants
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, received
from tellwhy_services.store.requests import read_requests, withdraw_requests
from tellwhy_services.store.rows import Row
from tellwhy_services.times import iso

# OpenTelemetry's SDKs export every five seconds.
SETTLES_AFTER_S = 6
_INTERVAL_S = 1
# For what was received just before a restart.
_LOOK_BACK_S = 3600
_PER_TRANSACTION = 200
_LIMIT_ATTRIBUTES = (names.LIMIT_USD, "metadata.user_api_key_max_budget")
_GUESSES = ("status", "conflict")


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    after = time.time() - _LOOK_BACK_S

    def step() -> None:
        nonlocal after
        until = time.time() - SETTLES_AFTER_S
        settle(store, after, until)
        after = until

    return lambda stop: repeat("Settling received requests", step, _INTERVAL_S, stop)


def settle(store: Store, after: float, until: float) -> None:
    """For the records that were received in that time. Doing it again changes nothing."""
    with store.read() as db:
        duplicates = received.also_recorded_by_gateway(db, after, until)
    for at in range(0, len(duplicates), _PER_TRANSACTION):
        with store.write() as db:
            withdraw_requests(db, duplicates[at : at + _PER_TRANSACTION])
    with store.read() as db:
        capped = received.capped_without_event(db, after, until)
    for at in range(0, len(capped), _PER_TRANSACTION):
        _send_cap_events(store, capped[at : at + _PER_TRANSACTION])


def _send_cap_events(store: Store, request_ids: list[str]) -> None:
    with store.read() as db:
        stored = read_requests(db, request_ids).values()
        # A bare 402 is a guess, and consumers take an event as a fact.
        records = [one for one in stored if one.basis not in _GUESSES and not one.imported]
        traces = received.read_traces(db, {record.trace_id or "" for record in records})
    events = [
        _cap_event(record, traces.get(record.trace_id or "", ()))
        for record in sorted(records, key=_ended)
    ]
    if events:
        with store.write() as db:
            received.add_events(db, events)


def _cap_event(record: RequestRecord, trace: Sequence[Row]) -> Row:
    root = next((span for span in trace if span["span_id"] == record.span_id), None)
    known = Work(with_descendants(root, children_of(trace))).attributes if root else {}
    limit_usd = next(filter(_is_amount, map(known.get, _LIMIT_ATTRIBUTES)), None)
    event = CapExhausted(limit_usd=limit_usd, trialing=is_true(known.get(names.TRIALING)))
    # A late span can change the record's id and its root, but not its failed call.
    source = record.calls[-1].time if record.calls else record.span_id or record.id
    event_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{record.trace_id}-{source}")
    # The record of a job's retry is stored under another id than the one that its service knows.
    is_retry = names.WORK in known and record.client_request_id == known.get(names.REQUEST_ID)
    request_id = record.client_request_id if is_retry else record.id
    wire = event.to_wire(account_id=record.account_id, request_id=request_id)
    return wire | {"id": str(event_id), "time": iso(_ended(record))}


def _is_amount(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15  # type: ignore[operator]


def _ended(record: RequestRecord) -> float:
    return record.time + record.duration_s
