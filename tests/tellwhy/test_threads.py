"""Which threads belong to a request."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context

import pytest
from loguru import logger
from opentelemetry import trace
from starlette.responses import Response
from starlette.testclient import TestClient

import tellwhy

KEY = "correct-horse-battery-staple"


class Worked(tellwhy.Event, name="test_worked"):
    pass


def work():
    with trace.get_tracer("t").start_as_current_span("work"):
        logger.info("worked with {}", KEY)
        tellwhy.emit(Worked())


@pytest.mark.parametrize("way", ["pool", "copied context", "bare thread"])
def test_work_in_another_thread_keeps_its_request_after_the_response(recorded, way):
    responded = threading.Event()

    def later():
        responded.wait(60)
        work()

    async def app(scope, receive, send):
        tellwhy.set_account("acme")
        if way == "pool":
            pool.submit(later)
        else:
            run = copy_context().run if way == "copied context" else Context().run
            threads.append(threading.Thread(target=run, args=[later]))
            threads[0].start()
        await Response()(scope, receive, send)

    threads = []
    with ThreadPoolExecutor(1) as pool:
        response = TestClient(tellwhy.Middleware(app)).get("/", headers={"x-api-key": KEY})
        responded.set()
        assert pool.submit(tellwhy.request_id).result() is None
    for thread in threads:
        thread.join()

    request_id = None if way == "bare thread" else response.headers["x-request-id"]
    (span,) = (span for span in recorded.spans if span.name == "work")
    (line,) = (line for line in recorded.logs if line["message"].startswith("worked with"))
    (event,) = recorded.events
    ids = [span.attributes.get("tellwhy.request_id"), line.get("request_id"), event["request_id"]]
    assert ids == [request_id] * 3
    assert (event["account_id"], bool(span.parent)) == (request_id and "acme", bool(request_id))
    if request_id:
        recorded.assert_no_secrets(KEY)
