"""Makes each call that standard input lists, behind our library and under a stock instrumentation.

A call's account is WAY/MODEL.
"""

import json
import os
import sys

import openai
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry import trace

CALLS = json.load(sys.stdin)
client = openai.OpenAI(api_key="fake-key", max_retries=0)
app = FastAPI()


def call(model, url, api, stream, **_):
    sdk = client.with_options(base_url=url)
    if api == "responses":
        answer = sdk.responses.create(model=model, input="Say hello.", stream=stream)
    else:
        messages = [{"role": "user", "content": "Say hello."}]
        answer = sdk.chat.completions.create(model=model, messages=messages, stream=stream)
    if stream:
        list(answer)


def library():
    import tellwhy

    @app.post("/ask")
    def ask(asked: dict):
        tellwhy.set_account(f"library/{asked['model']}", own_key=asked["own_key"])
        call(**asked)

    tellwhy.configure("assistant")
    tellwhy.instrument(app)
    return lambda: tellwhy.flush(60)


def spans():
    from openinference.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    @app.post("/ask")
    def ask(asked: dict):
        who = {"user.id": f"spans/{asked['model']}", "tellwhy.own_key": asked["own_key"]}
        trace.get_current_span().set_attributes(who)
        call(**asked)

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    OpenAIInstrumentor().instrument()
    FastAPIInstrumentor.instrument_app(app)
    return provider.shutdown


# Each way gets a process of its own. Forking imports the SDK only once.
client.chat.completions, client.responses  # noqa: B018
for way in (library, spans):
    if not (child := os.fork()):
        flush = way()
        http = TestClient(app, raise_server_exceptions=False)
        for one in CALLS:
            http.post("/ask", json=one)
        flush()
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(f"{way.__name__} failed")
