"""Stores what was received, and keeps one record for each piece of work in it.

A trace arrives in pieces and in any order. Each piece is read together with what is stored of its
trace, and the records follow: one is added, revised, or withdrawn because it turns out to be part
of other work.
"""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace
from sqlalchemy import Connection

from tellwhy._internal import RequestRecord
from tellwhy._internal import attributes as names
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.ingest.cleaning import Cleaner, remove_quoted_prompts
from tellwhy_services.ingest.otlp import Batch, Span
from tellwhy_services.ingest.records import RecordMaker
from tellwhy_services.ingest.rows import Invalid, RowMaker, is_event
from tellwhy_services.ingest.work import Work, work_in
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, received, recorder
from tellwhy_services.store.content import ContentFilter
from tellwhy_services.store.requests import (
    add_requests,
    read_requests,
    revise_requests,
    withdraw_requests,
)
from tellwhy_services.store.rows import SERVICE, Row

# An SDK's whole batch. On PostgreSQL each trace takes a lock, and the server has about 6,400.
_ROWS_PER_TRANSACTION = 512
_LOCKED_TRACE_WAITS_S = (0.02, 0.05, 0.1, 0.3, 0.5)
_CLOCK_SKEW_S = 5
# By then our gateway has stored its record of a request that has ended.
_GATEWAY_WRITES_WITHIN_S = 3 * recorder.INTERVAL_S

# A trace's spans by their ids.
_Trace = dict[str, Row]
# A record, and whether its service chose its id. A caller may have chosen any other.
_Made = tuple[RequestRecord, bool]


@dataclass
class Loaded:
    """The counts include repeats, and events are log records. `rejected` says what is wrong.

    `latest` has the time at which each service's latest span ended, by its own clock.
    """

    spans: int = 0
    logs: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    dropped_values: int = 0
    latest: dict[str | None, float] = field(default_factory=dict)

    def problems(self) -> list[str]:
        found = [f"Rejected {count}, because {why}." for why, count in self.rejected.items()]
        if self.dropped_values:
            found.append(f"Left out {self.dropped_values} wrongly typed attributes or events.")
        return found


class Loader:
    """What is `imported` is history: its records raise no alert, and its events reach no sink."""

    def __init__(self, settings: Settings, store: Store, *, imported: bool = False) -> None:
        self._store = store
        # SQLite has one writer, and a thread that found it busy would sleep and poll.
        self._writing = threading.Lock() if store.path else nullcontext()
        self._imported = imported
        self._has_gateway = bool(settings.connections) and not imported
        self._content = ContentFilter(settings.ingest)
        self._maker = RecordMaker(settings.ingest, settings.diagnosis.as_rules(), imported=imported)

    def load(self, batch: Batch) -> Loaded:
        """Raises `StoreUnavailable`. Loading the batch again then adds only what is missing."""
        loaded, now = Loaded(0, 0, Counter(batch.rejected), batch.dropped_values), time.time()
        locked: dict[str, _Trace] = {}
        while some := list(islice(batch.records, _ROWS_PER_TRANSACTION)):
            traces: dict[str, _Trace] = defaultdict(dict)
            logs, events = [], []
            remove_quoted_prompts(one for one in some if isinstance(one, Span))
            cleaner = Cleaner(self._content, map(attrgetter("attributes"), some))
            row_maker = RowMaker({}, now, cleaner)
            for one in some:
                if one.resource is not row_maker.resource:
                    row_maker = RowMaker(one.resource, now, cleaner)
                try:
                    if isinstance(one, Span):
                        row = row_maker.span_row(one)
                        traces[one.trace_id].setdefault(one.span_id, row)
                        loaded.spans += 1
                        if one.end_ns / 1e9 > loaded.latest.get(row["service"], 0):
                            loaded.latest[row["service"]] = one.end_ns / 1e9
                    elif is_event(one) and not self._imported:
                        events.append(row_maker.wire_event(one))
                    else:
                        logs.append(row_maker.log_row(one))
                except Invalid as error:
                    loaded.rejected[str(error)] += 1
            if traces or logs or events:
                for trace_id, spans in self._write(traces, logs, events).items():
                    locked.setdefault(trace_id, {}).update(spans)
            loaded.logs += len(logs) + len(events)
        self._write_locked(locked)
        return loaded

    def _write_locked(self, traces: dict[str, _Trace]) -> None:
        """Traces that another replica was writing. If it has frozen, only their sender waits."""
        for wait_s in _LOCKED_TRACE_WAITS_S if traces else ():
            time.sleep(wait_s)
            pending, traces = iter(traces.items()), {}
            while some := dict(islice(pending, _ROWS_PER_TRANSACTION)):
                traces |= self._write(some)
            if not traces:
                break
        if traces:
            raise StoreUnavailable("Another inspector is still writing a trace of this batch.")

    def _write(
        self, traces: dict[str, _Trace], logs: Sequence[Row] = (), events: Sequence[Row] = ()
    ) -> dict[str, _Trace]:
        """One transaction. Returns the traces that another replica has locked, unwritten."""
        # Most traces arrive whole, so their records are made before any lock is taken.
        found = list(map(self._work_in, traces.values()))
        whole = dict(zip(traces, map(self._records, found), strict=True))
        if self._has_gateway:
            _wait_for_gateway(record for made in whole.values() for record, _ in made)
        with self._writing, self._store.write() as db:
            locked = {one: traces.pop(one) for one in received.try_lock_traces(db, traces)}
            if traces:
                self._add_traces(db, traces, whole)
            received.add_logs(db, logs)
            received.add_events(db, events)
        return locked

    def _add_traces(
        self, db: Connection, traces: dict[str, _Trace], whole: dict[str, list[_Made]]
    ) -> None:
        stored = received.read_traces(db, traces)
        recorded = received.records_of_spans(db, stored)
        gateways = received.traces_of_gateway(db, traces)
        received.add_spans(db, [span for spans in traces.values() for span in spans.values()])
        changes = _Changes()
        for trace_id, spans in traces.items():
            if trace_id in gateways:
                continue
            made = whole[trace_id]
            earlier: dict[str | None, str] = {}
            if trace_id in stored:
                made, earlier = self._reread(spans, stored[trace_id], recorded.get(trace_id, ()))
            for record, has_own_id in made:
                if record.service != SERVICE or not received.gateway_skips_records(db):
                    changes.put(record, has_own_id, earlier.pop(record.span_id, None))
            changes.withdrawn += earlier.values()
        changes.write(db)

    def _reread(
        self, arrived: _Trace, stored: Sequence[Row], recorded: Sequence[received.Recorded]
    ) -> tuple[list[_Made], dict[str | None, str]]:
        """The records that the new spans affect: as they should be, and the stored ids by root."""
        if any(span["own"] for span in stored):
            return [], {}
        known = {span["span_id"]: span for span in stored}
        spans = arrived | known
        changed = _with_ancestors(arrived.keys() - known.keys(), spans)
        found = [work for work in self._work_in(spans) if _is_changed(work, changed)]
        changed.update(span["span_id"] for work in found for span in work.spans)
        roots = ((_root_of(one, spans), one.id) for one in recorded)
        return self._records(found), {
            root: stored_id for root, stored_id in roots if root in changed
        }

    def _work_in(self, spans: _Trace) -> list[Work]:
        return work_in(spans, self._maker.account_keys)

    def _records(self, found: list[Work]) -> list[_Made]:
        return [
            (record, names.REQUEST_ID in work.attributes)
            for work in found
            if (record := self._maker.record_to_store(work))
        ]


class _Changes:
    """What one transaction does to the stored records."""

    def __init__(self) -> None:
        self.withdrawn: list[str] = []
        self._revised: list[RequestRecord] = []
        self._added: list[RequestRecord] = []
        self._trusted_ids: set[str] = set()

    def put(self, record: RequestRecord, has_own_id: bool, stored_id: str | None) -> None:
        """`stored_id` is that of the record which the same root span has already."""
        if stored_id == record.id:
            self._revised.append(record)
            return
        self._added.append(record)
        if stored_id:
            self.withdrawn.append(stored_id)
        if has_own_id:
            self._trusted_ids.add(record.id)

    def write(self, db: Connection) -> None:
        withdraw_requests(db, self.withdrawn)
        revise_requests(db, self._revised)
        gateways = received.upstream_ids_of_gateway(db, [one.id for one in self._added])
        wanted = [one for one in self._added if one.id not in gateways]
        added = add_requests(db, wanted)
        if len(added) < len(wanted):
            spans = {(one.trace_id, one.span_id) for one in added}
            self._add_again(db, [one for one in wanted if (one.trace_id, one.span_id) not in spans])

    def _add_again(self, db: Connection, refused: list[RequestRecord]) -> None:
        """For records whose ids are taken. Callers choose ids, so one proves nothing."""
        holders = read_requests(db, {one.id for one in refused})
        renamed, outer = [], {}
        for record in refused:
            holder = holders.get(record.id)
            # Retention may have left the record of work whose spans are now sent again.
            if holder and (holder.service is None or _is_same_work(record, holder)):
                continue
            if not (holder and record.id in self._trusted_ids and _are_one_request(record, holder)):
                own_id = f"{record.trace_id}-{record.span_id}"
                renamed.append(replace(record, id=own_id, client_request_id=record.id))
            elif record.duration_s > holder.duration_s:
                outer[record.id] = holders[record.id] = record
        revise_requests(db, list(outer.values()))
        add_requests(db, renamed)


def _wait_for_gateway(records: Iterable[RequestRecord]) -> None:
    """A caller's spans must not overtake the gateway's record, or the gateway counts as a provider.

    A sender with a backlog is not slowed, because its spans are older than this wait.
    """
    now = time.time()
    ages = (now - call.time - call.duration_s for record in records for call in record.calls)
    # A clock that is far ahead says nothing of a call's age.
    youngest = min((age for age in ages if age > -_GATEWAY_WRITES_WITHIN_S), default=math.inf)
    if youngest < _GATEWAY_WRITES_WITHIN_S:
        time.sleep(_GATEWAY_WRITES_WITHIN_S - max(youngest, 0))


def _is_same_work(record: RequestRecord, stored: RequestRecord) -> bool:
    return stored.trace_id == record.trace_id and stored.span_id in (None, record.span_id)


def _are_one_request(one: RequestRecord, other: RequestRecord) -> bool:
    """Two services saw it in different traces, because the outer one forwarded only its id."""
    inner, outer = sorted((one, other), key=lambda record: record.duration_s)
    return (
        one.service != other.service
        and one.trace_id != other.trace_id
        and None not in (one.status, other.status)
        and len({one.account_id, other.account_id} - {None}) < 2
        and -_CLOCK_SKEW_S <= inner.time - outer.time <= outer.duration_s + _CLOCK_SKEW_S
    )


def _with_ancestors(span_ids: Collection[str], spans: _Trace) -> set[str]:
    found: set[str] = set()
    for span_id in span_ids:
        while span_id in spans and span_id not in found:
            found.add(span_id)
            span_id = spans[span_id]["parent_id"]
    return found


def _is_changed(work: Work, changed: set[str]) -> bool:
    # A branch of a batch becomes work of its own when a sibling turns out to be another account's.
    is_branch = work.root["kind"] != "server" and work.root["parent_id"] in changed
    return is_branch or work.root["span_id"] in changed


def _root_of(recorded: received.Recorded, spans: _Trace) -> str | None:
    """A record of release 0.1 does not name its span, but it has that span's duration."""
    alike = (key for key, span in spans.items() if span["duration_s"] == recorded.duration_s)
    return recorded.span_id or next((key for key in alike if spans[key]["kind"] == "server"), None)
