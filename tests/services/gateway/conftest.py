"""A gateway on a real socket inside the test's process, so that its clock can be moved."""

import asyncio
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from opentelemetry.instrumentation.utils import suppress_http_instrumentation
from sqlalchemy import select

import tellwhy
from tellwhy.testing import ScriptedUpstream
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.serving.http import HttpServer, listen
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store, schema
from tellwhy_services.store.health import read_health, troubles_of
from tellwhy_services.store.packed_spans import read_packed_spans
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.requests import read_requests
from tests.support.gateway import SECRET, SHARED_KEY, Calls, add_account, config, connection
from tests.support.processes import eventually


class Clock:
    def __init__(self):
        self.ahead_s = 0

    def __call__(self):
        return time.time() + self.ahead_s

    def advance(self, seconds):
        self.ahead_s += seconds


class LiveGateway(Calls):
    """`key` is that of an active account on the shared upstream key."""

    def __init__(self, path, clock, run, **options):
        self.settings, self.clock = load_settings(path), clock
        self.store = open_store(self.settings)
        self.recorder = recorder = Recorder(self.store)
        tellwhy.configure(
            "tellwhy-gateway",
            span_processors=[recorder],
            log_sinks=[recorder.add_log],
            event_sinks=[recorder.add_event],
        )
        self.account, self.key = self.add_account()
        self.gateway = Gateway(self.settings, self.store, recorder, clock=clock, **options)
        limits = self.settings.gateway
        listener = listen("gateway", limits.listen, limits.client_timeout_s)
        self.server = HttpServer("gateway", self.gateway.app, listener, limits)
        self.url, self.http = self.server.url, httpx2.Client(trust_env=False, timeout=60)
        self.thread = threading.Thread(target=lambda: run(self._run()), daemon=True)
        self.thread.start()

    async def _run(self):
        async with self.gateway.running():
            await self.server.run_until_stopped()

    def stop(self):
        self.http.close()
        self.server.stop()
        self.thread.join(30)
        self.store.close()
        tellwhy.configure("tests")

    def add_account(self, **values):
        return add_account(self.settings, self.store, **values)

    def keys(self, count):
        """Those of new accounts on the shared upstream key."""
        return [self.add_account()[1] for _ in range(count)]

    def calls(self, response):
        (record,) = eventually(lambda: self.rows("requests", id=response.headers["x-request-id"]))
        with self.store.read() as db:
            return read_requests(db, [record.id])[record.id].calls

    def sdk(self, key=None, **options):
        http = httpx2.Client(trust_env=False)
        base_url = f"{self.url}/v1"
        return openai.OpenAI(
            base_url=base_url, api_key=key or self.key, http_client=http, **options
        )

    def anthropic(self, key=None, **options):
        http = httpx2.Client(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key or self.key, http_client=http, **options
        )

    def ask(self, method, path, key=None, headers=None, **request):
        headers = {"authorization": f"Bearer {key or self.key}", **(headers or {})}
        return self.http.request(method, self.url + path, headers=headers, **request)

    def rows(self, table, **equal):
        self.recorder.write_waiting()
        with self.store.read() as db:
            return db.execute(select(getattr(schema, table)).filter_by(**equal)).all()

    def spans(self, request_id):
        """A failure's are rows of their own, and a success's are packed into its record."""
        rows = self.rows("spans", request_id=request_id)
        with self.store.read() as db:
            return [*rows, *(SimpleNamespace(**one) for one in read_packed_spans(db, [request_id]))]

    def story(self, response=None):
        """The stored record, spans by kind and log lines of a request; by default, the only one."""
        which = {} if response is None else {"id": response.headers["x-request-id"]}
        (record,) = eventually(lambda: self.rows("requests", **which))
        eventually(lambda: any(span.kind == "server" for span in self.spans(record.id)))
        spans = {span.kind: span for span in self.spans(record.id)}
        return record, spans, self.rows("logs", request_id=record.id)

    def troubles(self, name="main"):
        """What is stored of a connection, once all that the gateway knows is saved."""
        eventually(lambda: not self.gateway._proxy.breaker._unsaved)
        return troubles_of(name, read_health(self.store, self.clock()))


@pytest.fixture
def start(tmp_path, upstream, monkeypatch):
    """Takes the arguments of `config`. Gateways of one test share a store and a clock."""
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    monkeypatch.setenv("UPSTREAM_KEY", SHARED_KEY)
    clock, path = Clock(), tmp_path / "tellwhy.toml"
    # The test's own calls are not the gateway's spans.
    with suppress_http_instrumentation(), ExitStack() as stack:

        def start(connections=None, keep_alive_s=15, run=asyncio.run, **toml):
            path.write_text(config(connections or connection("main", upstream.url), **toml))
            live = LiveGateway(path, clock, run, keep_alive_s=keep_alive_s)
            stack.callback(live.stop)
            return live

        yield start


@pytest.fixture
def gateway(start):
    return start()


@pytest.fixture
def spare():
    with ScriptedUpstream() as server:
        yield server


@pytest.fixture
def pair(start, upstream, spare):
    return start(connection("main", upstream.url) + connection("spare", spare.url))
