"""Sentry patches threads, logging, httpx and the frameworks, and so must be tried for real."""

import json

import pytest

from tellwhy.testing import Reply

HOST = """
import json, sys, threading
from concurrent.futures import ThreadPoolExecutor
import flask, httpx, sentry_sdk
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sentry_sdk.integrations.loguru import LoguruIntegration
import tellwhy

order, provider = sys.argv[1:]
seen, events = [], []

class Keeping(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            events.append([one["type"] for one in event["exception"]["values"]][-1])

def set_up_sentry():
    # With an event level, each error in the log would be an event too.
    loguru = LoguruIntegration(event_level=40)
    sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Keeping, integrations=[loguru])

def set_up_tellwhy():
    tellwhy.configure("shop", event_sinks=[lambda event: seen.append(event["event"])])

for set_up in [set_up_sentry, set_up_tellwhy][:: 1 if order == "sentry first" else -1]:
    set_up()

def view(what: str):
    tellwhy.set_account("customer-17", own_key=True)
    if what == "crash":
        raise KeyError("none such")
    if what == "refuse":
        raise tellwhy.Failure("bad_request")
    httpx.post(f"{provider}/chat/completions", json={})
    thread = threading.Thread(target=seen.append, args=["thread"])
    thread.start()
    thread.join()
    with ThreadPoolExecutor() as pool:
        return {"same": pool.submit(tellwhy.request_id).result() == tellwhy.request_id()}

asgi, wsgi = tellwhy.instrument(FastAPI()), tellwhy.instrument(flask.Flask("shop"))
asgi.get("/{what}")(view)
wsgi.get("/<what>")(view)
answers = [
    [client.get(f"/{what}").text for what in ("work", "crash", "refuse")]
    for client in (TestClient(asgi), wsgi.test_client())
]
print(json.dumps({"answers": answers, "seen": seen, "events": events}))
"""


@pytest.mark.parametrize("order", ["sentry first", "tellwhy first"])
def test_either_order_works_and_sentry_sees_each_crash_once(host, upstream, order):
    upstream.script(Reply.capped_key())
    result = json.loads(host(HOST, order, upstream.url).splitlines()[0])
    for worked, *failed in result["answers"]:
        assert json.loads(worked) == {"same": True}
        codes = [json.loads(text)["error"]["code"] for text in failed]
        assert codes == ["upstream_unavailable", "bad_request"]
    assert result["seen"] == ["thread", "pro_inference_cap_exhausted"] * 2
    assert result["events"] == ["KeyError"] * 2
