"""A capped key behind gunicorn, Flask, Django and Celery, as a real inspector reports it."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx2

from tellwhy.testing import Reply
from tests.support.gateway import config
from tests.support.processes import eventually
from tests.support.servers import Redis

SHOP = """
import os
import celery, flask, openai
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.urls import path
import tellwhy

tellwhy.configure("shop")
sdk = openai.OpenAI(api_key="provider-key-0001", max_retries=0)

def summarise(account):
    tellwhy.set_account(account, own_key=True, limit_usd=30)
    sdk.chat.completions.create(model="small", messages=[])

queue = celery.Celery(broker=os.environ["BROKER_URL"])

@queue.task(autoretry_for=[openai.APIError], max_retries=2, default_retry_delay=0)
@tellwhy.job("digest")
def digest():
    summarise("of-celery")

on_flask = tellwhy.instrument(flask.Flask("shop"))

@on_flask.post("/summary")
def summary():
    summarise("of-flask")

@on_flask.post("/digest")
def queue_digest():
    digest.delay()
    return "", 202

urlpatterns = [path("django/summary", lambda request: summarise("of-django"))]
settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=["tellwhy.DjangoMiddleware"]
)
on_django = get_wsgi_application()

def app(environ, start_response):
    door = on_django if environ["PATH_INFO"].startswith("/django/") else on_flask
    return door(environ, start_response)
"""
SINK = '[alerts]\ndark_after = "0"\n[[analytics.sinks]]\ntype = "jsonl"\npath = "events.jsonl"'


def test_each_door_ends_in_one_cap_event_and_a_dark_account(serve, cli, upstream):
    inspector = serve(config("", rest=SINK), "--only", "inspector")
    upstream.script(Reply.capped_key())
    (cli.folder / "shop.py").write_text(SHOP)

    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        env = cli.env | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": inspector.inspector_url,
            "OPENAI_BASE_URL": upstream.url,
            "BROKER_URL": redis.url,
        }
        for command in (
            f"gunicorn --preload --bind fd://{listener.fileno()} shop:app",
            "celery -A shop.queue worker -c 1 --without-mingle --without-gossip",
        ):
            process = subprocess.Popen(
                [sys.executable, "-m", *command.split()],
                cwd=cli.folder,
                env=env,
                pass_fds=[listener.fileno()],
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        paths = {"of-flask": "/summary", "of-django": "/django/summary", "of-celery": "/digest"}
        answers = {
            account: httpx2.post(url + path, trust_env=False, timeout=120)
            for account, path in paths.items()
        }
        eventually(lambda: len(upstream.requests) == 2 + 3, 120)

    assert [answer.status_code for answer in answers.values()] == [402, 402, 202]
    assert answers["of-django"].json()["error"]["reason"] == "key_cap"
    ids = {account: answer.headers["x-request-id"] for account, answer in answers.items()}

    def delivered(name):
        path = cli.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    eventually(lambda: {one["account_id"] for one in delivered("account_dark")} == set(paths), 90)
    capped = delivered("pro_inference_cap_exhausted")
    assert sorted((one["account_id"], one["request_id"]) for one in capped) == sorted(ids.items())

    def story_has_each_try():
        said = cli("explain", ids["of-celery"]).stdout
        return sum("of-celery" in line for line in said.splitlines()) >= 3

    eventually(story_has_each_try)
