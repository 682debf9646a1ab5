"""Puts a batch's records in the store."""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from tellwhy_services.ingest.otlp import Batch, Span
from tellwhy_services.ingest.rows import Invalid, Source
from tellwhy_services.store import Store, schema
from tellwhy_services.store.rows import Row
from tellwhy_services.store.writes import insert_new

# Few enough that the gateway's own writes never wait long for the lock.
_ROWS_PER_TRANSACTION = 1000


@dataclass
class Loaded:
    """`spans` and `logs` include repeats. `rejected` counts records by what is wrong with them."""

    spans: int = 0
    logs: int = 0
    rejected: Counter[str] = field(default_factory=Counter)

    def why_rejected(self) -> str:
        return " ".join(f"Rejected {count}, because {why}." for why, count in self.rejected.items())


def load(store: Store, batch: Batch) -> Loaded:
    """Raises `StoreUnavailable`. Loading the batch again then adds only what is missing."""
    loaded, now = Loaded(), time.time()
    source = Source({}, now)
    while records := list(islice(batch.records, _ROWS_PER_TRANSACTION)):
        spans: list[Row] = []
        logs: list[Row] = []
        for record in records:
            if record.resource is not source.resource:
                source = Source(record.resource, now)
            try:
                if isinstance(record, Span):
                    spans.append(source.span_row(record))
                else:
                    logs.append(source.log_row(record))
            except Invalid as error:
                loaded.rejected[str(error)] += 1
        if spans or logs:
            with store.write() as db:
                insert_new(db, schema.spans, spans)
                insert_new(db, schema.logs, logs)
        loaded.spans += len(spans)
        loaded.logs += len(logs)
    return loaded
