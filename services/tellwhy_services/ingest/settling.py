"""What is decided about a received request only once the rest of its news has had time to come.

Our gateway may turn out to have a record of it, and its service may send the cap event itself.
"""

import threading
import time
import uuid
from collections.abc import Callable

from tellwhy._internal import CapExhausted, RequestRecord, to_wire
from tellwhy_services.background import repeat
from tellwhy_services.ingest.loading import Loader
from tellwhy_services.ingest.traces import RequestSpans, is_true, requests_in, span_reference
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, received
from tellwhy_services.store.requests import HISTORY_AFTER_S, read_requests
from tellwhy_services.store.rows import Row
from tellwhy_services.times import iso

# OpenTelemetry's SDKs export every five seconds.
SETTLES_AFTER_S = 6
_INTERVAL_S = 1
_PER_TRANSACTION = 200
_LIMIT_ATTRIBUTES = ("tellwhy.limit_usd", "metadata.user_api_key_max_budget")
_TRIALING_ATTRIBUTE = "tellwhy.trialing"


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    # It begins far back, for what came just before a restart or was imported meanwhile.
    loader, after = Loader(settings, store), time.time() - HISTORY_AFTER_S

    def step() -> None:
        nonlocal after
        until = time.time() - SETTLES_AFTER_S
        settle(loader, store, after, until)
        after = until

    return lambda stop: repeat("Settling received requests", step, _INTERVAL_S, stop)


def settle(loader: Loader, store: Store, after: float, until: float) -> None:
    """For the records that were received in that time. Doing it again changes nothing."""
    with store.read() as db:
        shared = received.traces_shared_with_gateway(db, after, until)
    for at in range(0, len(shared), _PER_TRANSACTION):
        loader.review(shared[at : at + _PER_TRANSACTION])
    with store.read() as db:
        capped = received.capped_without_event(db, after, until)
    for at in range(0, len(capped), _PER_TRANSACTION):
        _send_cap_events(store, capped[at : at + _PER_TRANSACTION], until)


def _send_cap_events(store: Store, request_ids: list[str], now: float) -> None:
    with store.read() as db:
        records = [
            record
            for record in read_requests(db, request_ids).values()
            # A bare 402 is a guess, and an event is taken as a fact.
            if record.basis != "status" and now - _ended(record) < HISTORY_AFTER_S
        ]
        traces = received.read_traces(db, {record.trace_id or "" for record in records})
    requests = {trace_id: list(requests_in(spans)) for trace_id, spans in traces.items()}
    events = [
        _cap_event(record, requests.get(record.trace_id or "", []))
        for record in sorted(records, key=_ended)
    ]
    if events:
        with store.write() as db:
            received.add_events(db, events)


def _cap_event(record: RequestRecord, of_its_trace: list[RequestSpans]) -> Row:
    request = next((one for one in of_its_trace if one.gave(record)), None)
    known = request.attributes if request else {}
    limit_usd = next(filter(_is_amount, map(known.get, _LIMIT_ATTRIBUTES)), None)
    event = CapExhausted(limit_usd=limit_usd, trialing=is_true(known.get(_TRIALING_ATTRIBUTE)))
    # A late span can still change the request's id, but not this.
    event_id = uuid.uuid5(
        uuid.NAMESPACE_OID, span_reference(request.root) if request else record.id
    )
    wire = to_wire(event, account_id=record.account_id, request_id=record.id)
    return wire | {"id": str(event_id), "time": iso(_ended(record))}


def _is_amount(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15  # type: ignore[operator]


def _ended(record: RequestRecord) -> float:
    return record.time + record.duration_s
