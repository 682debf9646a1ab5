"""Neighbours that make spans of their own. What counts is what reaches the backend."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tellwhy.testing import Reply

VIEW = """
import sys
import openai
import tellwhy

order, provider = sys.argv[1:]
sdk = openai.OpenAI(base_url=provider, api_key="provider-key-0001", max_retries=0)

def view(*_):
    tellwhy.set_account("customer-17", own_key=True)
    sdk.chat.completions.create(model="small", messages=[])

def in_order(theirs, ours):
    for set_up in [theirs, ours][:: 1 if order == "theirs first" else -1]:
        set_up()
"""

LOGFIRE = """
import logfire
from fastapi import FastAPI
from fastapi.testclient import TestClient

app = FastAPI()
app.get("/report")(lambda: view())

def theirs():
    logfire.configure(send_to_logfire=False, console=False)
    logfire.instrument_fastapi(app)
    logfire.instrument_httpx()

in_order(theirs, lambda: (tellwhy.configure("shop"), tellwhy.instrument(app)))
assert TestClient(app).get("/report").status_code == 402
"""

FASTAPI = """
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

app = FastAPI()
app.get("/report")(lambda: view())
tellwhy.configure("shop")
in_order(lambda: FastAPIInstrumentor.instrument_app(app), lambda: tellwhy.instrument(app))
assert TestClient(app).get("/report").status_code == 402
"""

FLASK = """
import flask
from opentelemetry.instrumentation.flask import FlaskInstrumentor

app = flask.Flask("shop")
app.get("/report")(view)
tellwhy.configure("shop")
in_order(lambda: FlaskInstrumentor().instrument_app(app), lambda: tellwhy.instrument(app))
with app.test_client().get("/report") as answer:
    assert answer.json["error"]["code"] == "allowance_exhausted"
"""

DJANGO = """
import django
from django.conf import settings
from django.test import Client
from django.urls import path
from opentelemetry.instrumentation.django import DjangoInstrumentor

urlpatterns = [path("report", view)]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=[])
tellwhy.configure("shop")
ours = lambda: settings.MIDDLEWARE.insert(0, "tellwhy.DjangoMiddleware")
in_order(DjangoInstrumentor().instrument, ours)
django.setup()
assert Client().get("/report").status_code == 402
"""

CELERY = """
import celery
from opentelemetry.instrumentation.celery import CeleryInstrumentor

in_order(CeleryInstrumentor().instrument, lambda: tellwhy.configure("shop"))
task = celery.Celery().task(tellwhy.job("digest")(view))
assert task.apply().failed()
"""

HOSTS = {"logfire": LOGFIRE, "FastAPI": FASTAPI, "Flask": FLASK, "Django": DJANGO, "Celery": CELERY}


@pytest.mark.parametrize("order", ["theirs first", "ours first"])
@pytest.mark.parametrize("neighbour", HOSTS)
def test_a_capped_key_arrives_as_one_piece_of_work_with_one_call(host, upstream, neighbour, order):
    upstream.script(lambda one: Reply.capped_key() if "/chat/" in one.path else Reply(200))
    said = host(
        VIEW + HOSTS[neighbour], order, upstream.url, OTEL_EXPORTER_OTLP_ENDPOINT=upstream.url
    )

    spans = [
        (span, {pair.key: pair.value.string_value for pair in span.attributes})
        for request in upstream.requests
        if request.path.endswith("/traces")
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    (work,), (call,) = (
        [(span, known) for span, known in spans if mark in known]
        for mark in ("tellwhy.work", "tellwhy.call.outcome")
    )
    for _, known in (work, call):
        assert known["tellwhy.error.code"] == "allowance_exhausted"
        assert known["tellwhy.account_id"] == "customer-17"
    assert work[0].trace_id == call[0].trace_id
    assert sum(span.kind == span.SPAN_KIND_SERVER for span, _ in spans) == (neighbour != "Celery")
    assert said.count('"event": "pro_inference_cap_exhausted"') == 1
    assert "Failed to detach" not in said
