import json
import time

import pytest
from sqlalchemy import select

from tellwhy_services.ingest.loading import Loader
from tellwhy_services.ingest.otlp import read_json
from tellwhy_services.ingest.settling import settle
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.search import explain
from tellwhy_services.settings import Settings
from tellwhy_services.store import schema
from tellwhy_services.store.events import read_page
from tellwhy_services.store.requests import read_requests
from tellwhy_services.store.tally import REQUESTS
from tests.support.otlp import export_request


class Inspector:
    """Ingest on a real store, and what can then be read from it."""

    def __init__(self, store, **settings):
        self.store, self.settings = store, Settings(**settings)
        self.loader = Loader(self.settings, store)

    def send(self, *spans_or_logs):
        return self.load(export_request(*spans_or_logs))

    def load(self, request):
        return self.loader.load(read_json(json.dumps(request).encode()))

    def settle(self):
        settle(self.store, 0, time.time())

    def records(self):
        with self.store.read() as db:
            found = read_requests(db, db.scalars(select(schema.requests.c.id)).all())
        return sorted(found.values(), key=lambda record: (record.time, record.id))

    def counted(self):
        """Requests in the overview, and in the metrics."""
        totals = schema.totals.c
        with self.store.read() as db:
            return (
                sum(db.scalars(select(schema.request_counts.c["count"]))),
                sum(db.scalars(select(totals.value).where(totals.metric == REQUESTS))),
            )

    def dark(self):
        page = dark_accounts(self.settings, self.store, time.time(), for_s=0)
        return {one.account_id: (one.code, one.failures) for one in page.accounts}

    def events(self):
        return read_page(self.store).events

    def explain(self, text):
        return explain(self.store, text)


@pytest.fixture
def inspector(sqlite_store):
    return Inspector(sqlite_store)


@pytest.fixture
def on_each_database(store):
    return Inspector(store)


@pytest.fixture
def configured(sqlite_store):
    return lambda **settings: Inspector(sqlite_store, **settings)
