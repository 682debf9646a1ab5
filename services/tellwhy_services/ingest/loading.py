"""Puts what was received in the store, and keeps one record for each request in it.

A trace arrives in pieces and in any order. Each piece is read together with what is stored of its
trace, and the records follow: one is added, revised, or withdrawn because it turns out to be part
of another request.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from tellwhy._internal import REQUEST_ID, RequestRecord
from tellwhy_services.ingest.otlp import Batch, Log, Span
from tellwhy_services.ingest.rows import Invalid, RowMaker, is_event
from tellwhy_services.ingest.traces import RecordMaker, RequestSpans, requests_in, span_reference
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, received
from tellwhy_services.store.requests import (
    HISTORY_AFTER_S,
    add_requests,
    read_requests,
    revise_requests,
    withdraw_requests,
)
from tellwhy_services.store.rows import SERVICE, Row

# Few enough that the gateway's own writes never wait long for the lock.
_ROWS_PER_TRANSACTION = 1000


@dataclass
class Loaded:
    """The counts include repeats, and events are log records. `rejected` says what is wrong."""

    spans: int = 0
    logs: int = 0
    rejected: Counter[str] = field(default_factory=Counter)

    def why_rejected(self) -> str:
        return " ".join(f"Rejected {count}, because {why}." for why, count in self.rejected.items())


class _Candidate(NamedTuple):
    """`earlier_ids` are those under which part of the request may be stored already."""

    request: RequestSpans
    record: RequestRecord
    is_wanted: bool
    earlier_ids: Collection[str]


class Loader:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._maker = RecordMaker(settings.ingest, settings.diagnosis.as_rules())

    def load(self, batch: Batch) -> Loaded:
        """Raises `StoreUnavailable`. Loading the batch again then adds only what is missing."""
        loaded, now = Loaded(), time.time()
        row_maker = RowMaker({}, now)
        while some := list(islice(batch.records, _ROWS_PER_TRANSACTION)):
            spans, logs, events = [], [], []
            for one in some:
                if one.resource is not row_maker.resource:
                    row_maker = RowMaker(one.resource, now)
                try:
                    if isinstance(one, Span):
                        spans.append(row_maker.span_row(one))
                    elif is_event(one) and not _is_history(one, now):
                        events.append(row_maker.wire_event(one))
                    else:
                        logs.append(row_maker.log_row(one))
                except Invalid as error:
                    loaded.rejected[str(error)] += 1
            if spans or logs or events:
                with self._store.write() as db:
                    self._add_spans(db, spans)
                    received.add_logs(db, logs)
                    received.add_events(db, events)
            loaded.spans += len(spans)
            loaded.logs += len(logs) + len(events)
        return loaded

    def review(self, trace_ids: Collection[str]) -> None:
        """Read stored traces again, because the gateway has recorded a request of them since."""
        with self._store.write() as db:
            received.lock_ingest(db)
            traces = received.read_traces(db, trace_ids)
            whole = {trace_id: _by_id(spans) for trace_id, spans in traces.items()}
            self._update_records(db, whole, traces)

    def _add_spans(self, db: Connection, rows: list[Row]) -> None:
        if not rows:
            return
        arrived: dict[str, dict[str, Row]] = defaultdict(dict)
        for row in rows:
            arrived[row["trace_id"]].setdefault(row["span_id"], row)
        received.lock_ingest(db)
        stored = received.read_traces(db, arrived)
        received.add_spans(db, rows)
        self._update_records(db, arrived, stored)

    def _update_records(
        self, db: Connection, arrived: dict[str, dict[str, Row]], stored: dict[str, list[Row]]
    ) -> None:
        candidates = [
            candidate
            for trace_id, spans in arrived.items()
            for candidate in self._candidates(db, spans, stored.get(trace_id))
        ]
        if not candidates:
            return
        ids = {one.record.id for one in candidates}
        gateways = received.known_to_gateway(db, arrived, ids)
        records = _Records(read_requests(db, ids.union(*(one.earlier_ids for one in candidates))))
        for one in candidates:
            is_gateways = one.record.trace_id in gateways or one.record.id in gateways
            records.put(one._replace(is_wanted=False) if is_gateways else one)
        records.write(db)

    def _candidates(
        self, db: Connection, arrived: dict[str, Row], stored: list[Row] | None
    ) -> Iterator[_Candidate]:
        """The requests of one trace that have any of the spans that `arrived`."""
        spans = (arrived | _by_id(stored)).values() if stored else arrived.values()
        is_gateways = stored and any(span["own"] for span in stored)
        for request in requests_in(spans):
            if stored and not any(span["span_id"] in arrived for span in request.spans):
                continue
            is_wanted = not (
                is_gateways
                or self._maker.is_noise(request)
                or (request.root["service"] == SERVICE and received.gateway_skips_records(db))
            )
            if is_wanted or stored:
                earlier_ids = self._maker.possible_ids(request) if stored else ()
                yield _Candidate(request, self._maker.record(request), is_wanted, earlier_ids)


class _Records:
    """The stored records that a batch can touch, as the batch changes them."""

    def __init__(self, stored: dict[str, RequestRecord]) -> None:
        self._stored = stored
        self._current = dict(stored)
        # For a current id, the stored record that it carries on.
        self._origins = {request_id: request_id for request_id in stored}

    def put(self, candidate: _Candidate) -> None:
        request, record, is_wanted, earlier_ids = candidate
        found = (self._current.get(one) for one in sorted(earlier_ids))
        origins = [self._remove(one.id) for one in list(found) if one and request.gave(one)]
        if is_wanted and (other := self._current.get(record.id)):
            if other.service == record.service and REQUEST_ID not in request.attributes:
                # A caller chose this id, and has used it again for a retry.
                record = replace(
                    record, id=span_reference(request.root), client_request_id=record.id
                )
            elif other.service and record.duration_s > other.duration_s:
                # Two services saw one request, in different traces. The outer one took longer.
                origins.insert(0, self._remove(other.id))
            else:
                is_wanted = False
        if is_wanted:
            self._current[record.id] = record
            if origin := record.id if record.id in origins else next(filter(None, origins), None):
                self._origins[record.id] = origin

    def write(self, db: Connection) -> None:
        withdraw_requests(db, self._stored.keys() - self._origins.values())
        carried_on = (self._current[request_id] for request_id in self._origins)
        changed = [one for one in carried_on if one != self._stored[self._origins[one.id]]]
        revise_requests(db, changed, self._origins)
        add_requests(db, [one for one in self._current.values() if one.id not in self._origins])

    def _remove(self, request_id: str) -> str | None:
        del self._current[request_id]
        return self._origins.pop(request_id, None)


def _by_id(spans: Iterable[Row]) -> dict[str, Row]:
    return {span["span_id"]: span for span in spans}


def _is_history(event: Log, now: float) -> bool:
    """To store an event is to deliver it, and last week's must not reach anyone today."""
    return 0 < event.time_ns < (now - HISTORY_AFTER_S) * 1e9
