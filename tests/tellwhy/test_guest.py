"""The library leaves its host as it found it."""

import json
import logging
import subprocess
import sys
from collections import Counter, OrderedDict, namedtuple

import pytest

import tellwhy
from tellwhy.testing import record

KEY = "correct-horse-battery-staple"


class Ticked(tellwhy.Event, name="test_ticked"):
    pass


@pytest.fixture
def host(cli):
    """Run a program in a process of its own, and give all that it printed."""

    def run(source, **env):
        (cli.folder / "host.py").write_text(source)
        ran = subprocess.run(
            [sys.executable, "host.py"],
            cwd=cli.folder,
            env=cli.env | env,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout + ran.stderr

    return run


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
import atexit, logging, os, queue, sys, threading
from concurrent.futures import ThreadPoolExecutor
import httpx, httpx2
from loguru import logger
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
import tellwhy, tellwhy.testing

def snapshot():
    classes = [threading.Thread, ThreadPoolExecutor, queue.Queue, logging.Logger]
    classes += [one for m in (httpx, httpx2) for one in (m.HTTPTransport, m.AsyncHTTPTransport)]
    return {
        **{(one, name): id(value) for one in classes for name, value in vars(one).items()},
        "environment": dict(os.environ),
        "logging": logging.root.handlers[:],
        "loguru": (dict(logger._core.handlers), logger._core.patcher, logger._core.min_level),
        "provider": trace.get_tracer_provider(),
    }

logging.basicConfig()
logger.configure(patcher=lambda record: None)
early = trace.get_tracer("early")
before = snapshot()
for _ in range(2):
    tellwhy.configure("one")
    tellwhy.configure("two")
    assert sum(value != before[name] for name, value in snapshot().items()) == 12
    tellwhy.unconfigure()
    assert snapshot() == before
    with tellwhy.testing.record() as recording:
        early.start_span("kept").end()
        tellwhy.configure("inside")
    assert len(recording.spans) == 1 and snapshot() == before

theirs = TracerProvider()
theirs.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
trace.set_tracer_provider(theirs)
early.start_span("their span").end()
with tellwhy.testing.record():
    pass
assert len(theirs._active_span_processor._span_processors) == 1
logger.debug("their line")
"""


def test_every_patch_is_undone(host):
    said = host(UNDONE)
    assert "| DEBUG    | __main__" in said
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


def test_an_unknown_propagator_or_sampler_is_a_warning(host):
    said = host(MISSPELT, OTEL_PROPAGATORS="b3multi, baggage", OTEL_TRACES_SAMPLER="xray")
    printed, *logged = said.splitlines()
    assert printed == "True {'baggage'}"
    first, second = map(json.loads, logged)
    assert first["level"] == second["level"] == "WARNING"
    assert "'b3multi'" in first["message"] and "'xray'" in second["message"]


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
