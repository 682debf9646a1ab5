"""Which threads belong to a request, and for how long."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from loguru import logger
from opentelemetry import trace
from starlette.responses import Response
from starlette.testclient import TestClient

import tellwhy
from tellwhy._internal import current_request
from tellwhy._runtime import propagation

KEY = "correct-horse-battery-staple"


class Worked(tellwhy.Event, name="test_worked"):
    pass


def work():
    with trace.get_tracer("t").start_as_current_span("work"):
        logger.info("worked with {}", KEY)
        tellwhy.emit(Worked())


def serve(action):
    async def app(scope, receive, send):
        current_request.get().account_id = "acme"
        action()
        await Response()(scope, receive, send)

    response = TestClient(tellwhy.Middleware(app)).get("/", headers={"x-api-key": KEY})
    return response.headers["x-request-id"]


def assert_work_belongs_to(request_id, recorded):
    (span,) = (span for span in recorded.spans if span.name == "work")
    (line,) = (line for line in recorded.logs if line["message"].startswith("worked"))
    (event,) = recorded.events
    ids = [span.attributes.get("tellwhy.request_id"), line.get("request_id"), event["request_id"]]
    assert ids == [request_id] * 3
    assert event["account_id"] == (request_id and "acme")
    assert bool(span.parent) == bool(request_id)
    recorded.assert_no_secrets(KEY)


@pytest.fixture
def responded():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize(("short_s", "belongs"), [(600, True), (0, False)])
def test_a_thread_outlives_its_request_only_for_a_short_while(
    recorded, responded, monkeypatch, short_s, belongs
):
    monkeypatch.setattr(propagation, "MAX_SHORT_THREAD_S", short_s)
    thread = threading.Thread(target=lambda: responded.wait() and work())
    request_id = serve(thread.start)
    responded.set()
    thread.join()
    assert_work_belongs_to(request_id if belongs else None, recorded)


def test_a_thread_of_any_age_belongs_to_a_request_that_is_being_served(recorded, monkeypatch):
    monkeypatch.setattr(propagation, "MAX_SHORT_THREAD_S", 0)
    thread = threading.Thread(target=work)
    assert_work_belongs_to(serve(lambda: thread.start() or thread.join()), recorded)


def test_the_consumer_of_a_queue_is_nobodys_once_its_request_has_ended(recorded, monkeypatch):
    monkeypatch.setattr(propagation, "MAX_SHORT_THREAD_S", 600)
    jobs = queue.Queue()
    thread = threading.Thread(target=lambda: jobs.get()(), daemon=True)
    serve(thread.start)
    jobs.put(work)
    thread.join()
    assert_work_belongs_to(None, recorded)


def test_a_job_keeps_its_request_and_its_pool_does_not(recorded, responded, monkeypatch):
    monkeypatch.setattr(propagation, "MAX_SHORT_THREAD_S", 0)
    with ThreadPoolExecutor(1) as pool:
        request_id = serve(lambda: pool.submit(lambda: responded.wait(60) and work()))
        responded.set()
        assert pool.submit(current_request.get).result() is None
    assert_work_belongs_to(request_id, recorded)
