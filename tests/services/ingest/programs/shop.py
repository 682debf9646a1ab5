"""An ordinary FastAPI product that knows nothing of tellwhy, under each stock instrumentation.

It does each piece of work once for each instrumentation that is named on the command line, for the
account INSTRUMENTATION/WORK. The provider at PROVIDER_URL answers by the model's name.
"""

import os
import sys
from contextlib import nullcontext, suppress

import openai
from fastapi import BackgroundTasks, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = "gen_ai_latest_experimental"
os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "span_only"
PROMPT = os.environ["PROMPT"]
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")
client = openai.OpenAI(base_url=os.environ["PROVIDER_URL"], api_key="fake-key", max_retries=0)
# The SDK imports its resources on first use.
client.chat.completions, client.embeddings  # noqa: B018
app = FastAPI()


def chat(model, retries=0, **more):
    return client.with_options(max_retries=retries).chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": PROMPT}],
        prediction={"type": "content", "content": PROMPT},
        **more,
    )


def chat_quietly(model):
    with suppress(openai.APIError):
        chat(model)


@app.post("/wrap")
def wrap(model: str, retries: int = 0):
    try:
        chat(model, retries)
    except openai.APIError:
        raise HTTPException(502, "The assistant is unavailable.") from None


@app.post("/stream")
def stream(model: str):
    def events():
        try:
            for _ in chat(model, stream=True, stream_options={"include_usage": True}):
                yield "data: {}\n\n"
        except openai.APIError:
            yield "event: error\ndata: {}\n\n"

    return StreamingResponse(events())


@app.post("/later")
def later(tasks: BackgroundTasks):
    tasks.add_task(chat_quietly, "broke")


@app.post("/fallback")
def fallback():
    chat_quietly("broke")
    chat("good")


@app.post("/search")
def search():
    client.embeddings.create(model="embedder", input=PROMPT)
    chat_quietly("broke")


@app.post("/admin")
def admin():
    raise HTTPException(403, "Only an admin may do this")


@app.post("/crash")
def crash(denied: bool = False):
    chat("good")
    if denied:
        raise PermissionError(13, "Permission denied", "/var/reports")
    return PROMPT.count("a") + None


FastAPIInstrumentor.instrument_app(
    app,
    server_request_hook=lambda span, scope: span.set_attribute(
        "user.id", dict(scope["headers"])[b"x-account"].decode()
    ),
)
REQUESTS = {
    "served": "/wrap?model=good",
    "streamed": "/stream?model=good",
    "wrapped": "/wrap?model=broke",
    "retried": "/wrap?model=flaky&retries=1",
    "bare 404": "/wrap?model=lost",
    "in a stream": "/stream?model=broke",
    "late in a stream": "/stream?model=cut",
    "background": "/later",
    "fallback": "/fallback",
    "after an embedding": "/search",
    "quoted": "/wrap?model=parrot",
    "admin": "/admin",
    "type error": "/crash",
    "permission error": "/crash?denied=true",
}


def work(name, as_user):
    http = TestClient(app, raise_server_exceptions=False)
    for case, path in REQUESTS.items():
        http.post(path, headers={"x-account": f"{name}/{case}"})
    who = {"user.id": f"{name}/consumer"}
    with tracer.start_as_current_span("run", kind=trace.SpanKind.CONSUMER, attributes=who):
        chat_quietly("broke")
    with as_user(f"{name}/only a call"), suppress(openai.APIError):
        chat("broke", user=f"{name}/only a call")


def openllmetry():
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()


def openinference():
    from openinference.instrumentation import using_user
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    return using_user


def opentelemetry():
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()


def httpx():
    HTTPX2ClientInstrumentor().instrument()


def langfuse():
    import langfuse.openai

    nowhere = {"base_url": os.environ["PROVIDER_URL"], "should_export_span": lambda _: False}
    langfuse.Langfuse(public_key="pk", secret_key="sk", tracer_provider=provider, **nowhere)
    return lambda user: langfuse.propagate_attributes(user_id=user)


def stacked():
    httpx()
    openllmetry()
    return langfuse()


# No instrumentation can be undone, so each gets a process. Forking imports the SDK only once.
for name in sys.argv[1:]:
    if not (child := os.fork()):
        work(name, globals()[name]() or nullcontext)
        provider.shutdown()
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(f"{name} failed")
