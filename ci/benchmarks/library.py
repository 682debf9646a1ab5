"""CPU of a FastAPI request with one model call: our library beside OpenTelemetry's own.

Each app runs in uvicorn and exports over OTLP. The apps take turns, and each figure is the median
of the rounds. The call is made with httpx2 itself, so that no SDK's cost hides the difference.

usage: python ci/benchmarks/library.py [REQUESTS_PER_ROUND]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from processes import cpu_s, first_success, free_port, http, print_head, print_row, running
from tellwhy.testing import Reply, ScriptedUpstream

ROUNDS = 5
# Longer than the exporters' delay, so that a round pays for its own export.
EXPORT_WAIT_S = 0.3

APP = """
import os
import httpx2
from fastapi import FastAPI, Response

app, client = FastAPI(), httpx2.AsyncClient(base_url=os.environ["PROVIDER_URL"], trust_env=False)
CHAT = {"model": "small", "messages": [{"role": "user", "content": "Summarise this. " * 60}]}

@app.post("/summary")
async def summary():
    async with client.stream("POST", "/chat/completions", json=CHAT) as answer:
        body = b"".join([chunk async for chunk in answer.aiter_bytes()])
    return Response(body, 200 if answer.is_success else 502)
"""
STOCK = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
HTTPX2ClientInstrumentor().instrument()
FastAPIInstrumentor.instrument_app(app)
"""
SET_UPS = {
    "No telemetry": "",
    "Stock": STOCK,
    "tellwhy": "import tellwhy\ntellwhy.configure('shop')\ntellwhy.instrument(app)",
}
ANSWERS = {
    "a completion": Reply.completion("A word. " * 120),
    "a stream of 100 events": Reply.streamed_completion(" ".join(["word"] * 100)),
    "a spent quota": Reply.no_credit(),
}


def main(requests: int) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        provider, backend = (stack.enter_context(ScriptedUpstream()) for _ in range(2))
        backend.script(Reply(200))
        env = {
            "PROVIDER_URL": provider.url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
            "OTEL_BSP_SCHEDULE_DELAY": "250",
            "OTEL_BLRP_SCHEDULE_DELAY": "250",
        }
        servers = {}
        for number, (name, set_up) in enumerate(SET_UPS.items()):
            (folder / f"app{number}.py").write_text(APP + set_up)
            port = str(free_port())
            command = [sys.executable, "-m", "uvicorn", f"app{number}:app", "--no-access-log"]
            process = stack.enter_context(running([*command, "--port", port], folder, **env))
            servers[name] = process, f"http://127.0.0.1:{port}/summary"
        for process, url in servers.values():
            first_success(process, "POST", url)

        print_head("The provider gives", *(f"{name}, µs" for name in servers), "tellwhy / stock")
        for answer, reply in ANSWERS.items():
            provider.script(reply)
            costs = {name: [] for name in servers}
            for _ in range(ROUNDS):
                for name, (process, url) in servers.items():
                    before = cpu_s(process)
                    for _ in range(requests):
                        http.post(url)
                    time.sleep(EXPORT_WAIT_S)
                    costs[name].append((cpu_s(process) - before) / requests * 1e6)
            cost = {name: statistics.median(rounds) for name, rounds in costs.items()}
            ratio = cost["tellwhy"] / cost["Stock"]
            print_row(answer, *(f"{one:,.0f}" for one in cost.values()), f"{ratio:.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
