"""The library leaves its host as it found it."""

import io
import json
import logging
import re
from collections import Counter, OrderedDict, namedtuple

import pytest
import structlog
from celery.utils.log import LoggingProxy
from gunicorn.glogging import SafeAtoms
from loguru import logger
from opentelemetry import environment_variables as api_variables
from opentelemetry.sdk import environment_variables as sdk_variables
from uvicorn.logging import AccessFormatter

import tellwhy
from tellwhy.testing import Reply, record

KEY = "correct-horse-battery-staple"


class Ticked(tellwhy.Event, name="test_ticked"):
    pass


UNCONFIGURED = """
import os
from starlette.testclient import TestClient
import tellwhy

async def app(scope, receive, send):
    key = dict(scope["headers"])[b"x-api-key"].decode()
    raise LookupError(key)

TestClient(tellwhy.Middleware(app)).get("/", headers={"x-api-key": os.environ["KEY"]})
"""


def test_a_crash_without_configure_shows_its_traceback_and_not_the_callers_key(host):
    said = host(UNCONFIGURED, KEY=KEY)
    assert "raise LookupError(key)" in said
    assert KEY[:12] not in said


UNDONE = """
import logging, os, queue, threading
from concurrent.futures import ThreadPoolExecutor
import httpx, httpx2
from loguru import logger
from opentelemetry import trace
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
import tellwhy, tellwhy.testing

def snapshot(*owners):
    return [dict(vars(owner)) for owner in owners], dict(os.environ)

untouched = [threading.Thread, queue.Queue, os]
restored = [ThreadPoolExecutor, logging.Logger, type(logger)]
for module in (httpx, httpx2):
    restored += [module.Client, module.AsyncClient, module.HTTPTransport, module.AsyncHTTPTransport]
logging.basicConfig()
early, handlers = trace.get_tracer("early"), logging.root.handlers[:]
before = snapshot(*untouched), snapshot(*restored)
for _ in range(2):
    tellwhy.configure("one")
    tellwhy.configure("two")
    assert snapshot(*untouched) == before[0] and snapshot(*restored) != before[1]
    tellwhy.unconfigure()
    assert not early.start_span("dropped").is_recording()
    with tellwhy.testing.record() as recording:
        early.start_span("kept").end()
        tellwhy.configure("inside")
    assert len(recording.spans) == 1
    assert (snapshot(*untouched), snapshot(*restored)) == before
    assert logging.root.handlers == handlers

trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
early.start_span("their span").end()
logger.debug("their line")
"""


def test_every_patch_is_undone(host):
    said = host(UNDONE)
    assert said.count("| DEBUG    | __main__") == 1
    assert '"name": "their span"' in said


def test_a_recording_puts_back_the_configuration_that_it_found(recorded):
    events = []
    tellwhy.configure("before", event_sinks=[events.append])
    with record():
        tellwhy.configure("inside")
    tellwhy.emit(Ticked())
    assert len(events) == 1


MISSPELT = """
import tellwhy
from opentelemetry import propagate, trace
tellwhy.configure("misspelt")
tellwhy.Middleware
print(trace.get_tracer("t").start_span("s").is_recording(), propagate.get_global_textmap().fields)
"""


def test_what_opentelemetry_would_raise_at_on_import_is_a_warning(host):
    bad = {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many", "OTEL_PYTHON_TRACER_PROVIDER": "none_such"}
    printed, *logged = host(MISSPELT, OTEL_PROPAGATORS="none_such, baggage", **bad).splitlines()
    assert printed == "True {'baggage'}"
    named = {line["message"].split()[0]: line["level"] for line in map(json.loads, logged)}
    assert named == dict.fromkeys([*bad, "OTEL_PROPAGATORS"], "WARNING")


# Without an endpoint of their own, these would have telemetry sent to the default port.
_NOT_TRIED = ("ENDPOINT", "OTEL_TRACES_EXPORTER", "OTEL_LOGS_EXPORTER")
VARIABLES = [
    name
    for module in (api_variables, sdk_variables)
    for name in vars(module).values()
    if isinstance(name, str) and re.fullmatch(r"OTEL_\w+", name) and not name.endswith(_NOT_TRIED)
]


@pytest.mark.filterwarnings("ignore:Log record attributes were dropped.*")
@pytest.mark.parametrize("value", ["0", "-1", "", "nonsense, é", "1e400", "1.5"])
def test_no_value_of_any_variable_stops_the_host(recorded, upstream, monkeypatch, value):
    upstream.script(Reply(200))
    assert len(VARIABLES) > 60
    for name in (*VARIABLES, "TELLWHY_LOG_LEVEL"):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", upstream.url)
    tellwhy.configure("shop")
    with tellwhy.job("digest"):
        tellwhy.emit(Ticked())
    tellwhy.flush(60)
    assert [span.name for span in recorded.spans] == ["digest"]


def test_logs_go_on_after_a_dependency_has_removed_every_sink(recorded, monkeypatch):
    logger.remove()
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.info("still here")
    logging.getLogger("host").warning("and here")
    assert [line["message"] for line in recorded.logs] == ["still here", "and here"]


def test_a_line_is_logged_once_where_celery_has_turned_stderr_into_a_logger(recorded, monkeypatch):
    monkeypatch.setattr("sys.stderr", LoggingProxy(logging.getLogger("redirected"), "WARNING"))
    logger.info("once")
    assert [line["message"] for line in recorded.logs] == ["once"]


THEIR_LOGURU = """
import sys
from loguru import logger
import tellwhy

logger.remove()
logger.configure(patcher=lambda record: record["extra"].update(tenant="acme"))
logger.add(sys.stdout, format="{extra[tenant]} {function}:{message}", diagnose=True)
tellwhy.configure("shop")

@logger.catch
def connect(key):
    logger.info("with {}", key)
    raise ValueError(key)

connect("sk-" + "a1B2c3D4" * 6)
"""


def test_the_apps_loguru_patcher_and_sinks_go_on_with_scrubbed_records(host):
    said = host(THEIR_LOGURU)
    assert "acme connect:with [redacted]" in said
    assert "ValueError: [redacted]" in said and "a1B2c3D4" not in said


def formatted(formatter, log):
    handler, app_logger = logging.StreamHandler(io.StringIO()), logging.getLogger("formatted")
    handler.setFormatter(formatter)
    app_logger.addHandler(handler)
    try:
        log(app_logger)
    finally:
        app_logger.removeHandler(handler)
    return handler.stream.getvalue()


@pytest.mark.parametrize("query", ["token=", f"token={KEY}", f"a=100%&password={KEY}"])
def test_uvicorns_access_line_is_written_and_scrubbed(recorded, query):
    formatter = AccessFormatter("%(request_line)s %(status_code)s", use_colors=False)
    arguments = ("127.0.0.1:1", "GET", f"/report?{query}", "1.1", 200)
    line = formatted(formatter, lambda log: log.warning('%s - "%s %s HTTP/%s" %d', *arguments))
    assert line.startswith("GET /report?") and line.endswith("200 OK\n") and KEY not in line


def test_gunicorns_access_line_is_written_and_scrubbed(recorded):
    atoms = SafeAtoms({"r": "GET /report", "{x-api-key}i": KEY})
    pattern = "%(r)s %({x-api-key}i)s %({x-missing}i)s"
    line = formatted(logging.Formatter(), lambda log: log.warning(pattern, atoms))
    assert line == "GET /report [redacted] -\n"


def test_structlogs_events_are_written_and_scrubbed(recorded):
    def log(standard):
        processors = [structlog.stdlib.ProcessorFormatter.wrap_for_formatter]
        structlog.wrap_logger(standard, processors).warning("signed in", password=KEY, seat=7)

    formatter = structlog.stdlib.ProcessorFormatter(processor=structlog.processors.JSONRenderer())
    wanted = {"password": "[redacted]", "seat": 7}
    assert json.loads(formatted(formatter, log)) == {"event": "signed in", **wanted}
    assert recorded.logs[0].items() > {"message": "signed in", **wanted}.items()


def test_a_secret_that_shows_only_in_the_whole_message_leaves_the_arguments_too(recorded, caplog):
    logging.getLogger("host").warning("%d%% done for %s, password=%s", 50, "ann", KEY)
    assert caplog.messages == ["50% done for ann, password=[redacted]"]
    assert caplog.records[0].args == (50, "ann", "[redacted]")


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "value", [Point(1, "a"), {1}, frozenset("a"), OrderedDict(a=[Point(1, 2)]), Counter("aab")]
)
def test_the_hosts_log_arguments_are_its_own(recorded, caplog, value):
    logging.getLogger("host").warning("%s %r", value, value, extra={"value": value})
    (seen,) = caplog.records
    assert seen.getMessage() == f"{value} {value!r}"
    assert seen.args[0] is seen.value is value


def test_an_argument_that_holds_a_key_loses_only_that(recorded, caplog):
    logging.getLogger("host").warning("%s %s", Point(1, "sk-a1B2c3D4e5F6"), {"sk-a1B2c3D4e5F6"})
    assert caplog.messages == ["Point(x=1, y='[redacted]') {'[redacted]'}"]


CAUGHT_EARLY = """
import sys
from loguru import logger
import tellwhy

def set_patcher(when):
    if when == sys.argv[1]:
        logger.configure(patcher=lambda record: record["extra"].update(region="north"))

set_patcher("before")
logger.add(sys.stdout, format="{extra[region]} {message}")

@logger.catch
def main(key):
    tellwhy.configure("shop")
    set_patcher("after")
    raise RuntimeError(key)

main("sk-" + "Zq8vLm3Tx7Rb" * 3)
tellwhy.unconfigure()
logger.info("Undone")
"""


@pytest.mark.parametrize("patcher", ["before", "after"])
def test_a_catch_applied_before_configure_is_scrubbed_and_the_apps_patcher_stays(host, patcher):
    said = host(CAUGHT_EARLY, patcher)
    assert "north An error has been caught" in said
    assert "north Undone" in said
    assert "RuntimeError: [redacted]" in said
    assert "Zq8vLm3Tx7Rb" * 2 not in said


OWN_PROVIDER = """
import gc, sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SynchronousMultiSpanProcessor, TracerProvider, export
import tellwhy

provider, another, theirs = TracerProvider(), TracerProvider(), sys.argv[1]
exporter = export.ConsoleSpanExporter() if theirs == "console" else OTLPSpanExporter()
processor = export.BatchSpanProcessor(exporter)
if theirs == "wrapped":
    inner, processor = processor, SynchronousMultiSpanProcessor()
    processor.add_span_processor(inner)
(another if theirs == "on another provider" else provider).add_span_processor(processor)
trace.set_tracer_provider(provider)
if theirs == "frozen":
    gc.freeze()
for name in ("first-job", "second-job"):
    tellwhy.configure("shop")
    with tellwhy.job(name):
        pass
"""


@pytest.mark.parametrize("theirs", ["otlp", "console", "wrapped", "on another provider", "frozen"])
def test_each_span_arrives_once_beside_a_provider_of_the_hosts(host, upstream, theirs):
    upstream.script(Reply(200))
    host(OWN_PROVIDER, theirs, OTEL_EXPORTER_OTLP_ENDPOINT=upstream.url)
    sent = b"".join(one.body for one in upstream.requests if one.path.endswith("/traces"))
    assert (sent.count(b"first-job"), sent.count(b"second-job")) == (1, 1)
