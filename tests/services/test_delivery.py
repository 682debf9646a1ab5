"""The delivery job on a real store, with consumers on loopback."""

import json
import re
import sqlite3
import threading
import time
import uuid
from contextlib import ExitStack, closing

import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services import delivery
from tellwhy_services.alerts import watch
from tellwhy_services.delivery import watchdog
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.writes import append_events
from tellwhy_services.times import iso
from tests.support.calls import traffic
from tests.support.processes import eventually

CAP = "pro_inference_cap_exhausted"
ENV = {"HOOK": "whsec_" + "QUJD" * 8, "HOG": "phc_project_token_0001", "PAGER": "0123abcd" * 4}
SECRETS = {"webhook": "HOOK", "posthog": "HOG", "pagerduty": "PAGER"}
INCIDENT = {
    "incident_id": "inc_1",
    "kind": "errors",
    "connection": "main",
    "model": "big-1",
    "fault": "upstream",
    "since": "2026-03-01T09:30:00Z",
    "requests": 900,
    "accounts": 310,
    "share": 0.35,
    "usual_share": 0.004,
    "summary": "The provider is overloaded",
    "what_to_check": "Check the provider's status page.",
}


def event(name, account=None, age_s=0, **properties):
    return {
        "id": str(uuid.uuid4()),
        "event": name,
        "time": iso(time.time() - age_s),
        "account_id": account,
        "request_id": None,
        "properties": properties,
    }


def an_incident(**more):
    """As the alert job raises it: the incident, and each account that it darkens."""
    accounts = [f"acct_{number}" for number in range(310)]
    explained = {"incident_id": "inc_1", "fault": "upstream", **more}
    opening = [event("incident_opened", **INCIDENT, **more)]
    opening += [event("account_dark", one, **explained) for one in accounts]
    opening.append(event("connection_dark", connection="main", **explained))
    closing = [event("account_recovered", one, **explained) for one in accounts]
    return opening, [*closing, event("incident_resolved", **INCIDENT, duration_s=1800, **more)]


class Delivery:
    def __init__(self, cli, stack):
        self.cli, self._stack = cli, stack
        self.consumer = stack.enter_context(ScriptedUpstream())

    def open(self, kind, reply, more=""):
        self.consumer.script(reply)
        keys = f'name = "out"\ntype = "{kind}"\n{more}\n'
        keys += "" if kind == "apprise" else f'url = "{self.consumer.url.removesuffix("/v1")}"\n'
        keys += f'secret_env = "{SECRETS[kind]}"' if kind in SECRETS else ""
        path = self.cli.folder / "tellwhy.toml"
        inspector = '[inspector]\npublic_url = "https://tellwhy.example"'
        path.write_text(f"{inspector}\n[[analytics.sinks]]\n{keys}")
        self.settings = load_settings(path)
        self.store = self._stack.enter_context(open_store(self.settings))
        return self

    def start(self):
        stop = threading.Event()
        thread = threading.Thread(target=delivery.job(self.settings, self.store), args=(stop,))
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(stop.set)
        return self

    def add(self, *events):
        with self.store.write() as db:
            append_events(db, events)

    def status(self):
        return list_sinks(self.settings, self.store)[0]

    def drain(self):
        eventually(lambda: self.status().backlog == 0)
        return [request.json() for request in self.consumer.requests]


@pytest.fixture
def sink(cli, monkeypatch):
    cli.env |= ENV
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        yield Delivery(cli, stack)


def test_a_refused_event_is_set_aside_and_the_rest_flow(sink, cli):
    poison, *rest = (event("account_dark", account) for account in "abc")
    taken = []

    def consume(request):
        if request.json() == poison:
            return Reply(400, "no such account")
        taken.append(request.json())
        return Reply(204)

    sink.open("webhook", consume).start().add(poison, *rest)
    eventually(lambda: taken == rest and sink.status().state == "up_to_date")
    (shown,) = cli.json("sinks")[0]["set_aside_events"]
    assert shown["id"] == poison["id"]
    assert shown["error"] == "It answered with status 400: no such account"
    assert cli("sinks", "replay", "out", "--set-aside").returncode == 1

    sink.consumer.script(Reply(204))
    assert cli.json("sinks", "replay", "out", "--set-aside")["sent"] == 1
    assert (sink.consumer.requests[-1].json(), sink.status().set_aside) == (poison, 0)


def test_a_sink_that_refuses_everything_loses_nothing_and_a_test_clears_its_alarm(sink, cli):
    events = [event(CAP, str(number)) for number in range(20)]
    sink.open("webhook", Reply(400, "bad signature")).start().add(*events)
    eventually(lambda: sink.status().set_aside == 20 and sink.status().state == "failing")

    taken = []
    sink.consumer.script(lambda request: taken.append(request.json()) or Reply(204))
    assert cli("sinks", "test").returncode == 0
    eventually(lambda: sink.status().set_aside == 0)
    assert [one for one in taken if one["event"] == CAP] == events
    assert sink.status().state == "up_to_date"


def test_what_posthog_drops_is_set_aside(sink):
    dropped, kept, later = (event(CAP, account) for account in "abc")

    def judge(request):
        ids = [one["uuid"] for one in request.json()["batch"]]
        results = {one: {"result": "drop" if one == dropped["id"] else "ok"} for one in ids}
        return Reply.json(200, {"results": results})

    sink.open("posthog", judge).add(dropped, kept)
    sink.start().drain()
    sink.add(later)
    sent = [one["uuid"] for body in sink.drain() for one in body["batch"]]
    assert (sent.count(kept["id"]), sent.count(later["id"])) == (1, 1)
    assert [one.id for one in sink.status().set_aside_events] == [dropped["id"]]


def test_an_alert_does_not_wait_behind_analytics(sink):
    alerted = threading.Event()

    def consume(request):
        if request.json()["event"] == CAP:
            alerted.wait(30)
        alerted.set()
        return Reply(204)

    sink.open("webhook", consume).add(*(event(CAP, "a") for _ in range(40)))
    sink.start().add(event("account_dark", "b"))
    names = [body["event"] for body in sink.drain()]
    assert (names.index("account_dark") <= 1, names.count(CAP)) == (True, 40)


def test_alerts_go_on_from_where_an_older_release_left_the_sink(sink):
    old, new = event("account_dark", "a"), event("account_dark", "b")
    sink.open("webhook", Reply(204)).add(old, new)
    with closing(sqlite3.connect(sink.store.path)) as db, db:
        db.execute("INSERT INTO sinks (name, cursor, attempts) VALUES ('out', 1, 0)")
    assert sink.start().drain() == [new]


def test_one_incident_is_one_message_with_its_cause_and_its_link(sink):
    opening, closing = an_incident()
    sink.open("slack", Reply(200, "ok")).start().add(*opening)
    sink.drain()
    sink.add(event("incident_updated", **INCIDENT, change="worse"), *closing)
    opened, resolved = (body["text"] for body in sink.drain())
    for words in (
        "big-1 on connection main",
        "35% of calls",
        "310 accounts",
        "overloaded",
        "status page",
    ):
        assert words in opened
    assert opened.endswith("https://tellwhy.example/incidents/inc_1")
    assert resolved.startswith("Resolved, after 30")
    assert "acct_" not in opened + resolved


def test_a_recovery_never_comes_without_its_opening(sink):
    dark = event("account_dark", "<!here>", reason="key_cap", fault="customer", failures=4)
    sink.open("slack", Reply(200, "ok")).add(dark, event("account_recovered", "<!here>"))
    (message,) = sink.start().drain()
    text = message["text"]
    assert text.index("is dark") < text.index("spending limit") < text.index("works again")
    assert text.endswith("https://tellwhy.example/accounts/%3C%21here%3E")
    assert "<!here>" not in json.dumps(message)


def test_a_pager_opens_and_resolves_under_one_key_and_only_for_its_faults(sink):
    last_month = [one for part in an_incident(age_s=3e6) for one in part]
    opening, closing = an_incident()
    sink.open("pagerduty", Reply(202, "{}"), 'faults = ["upstream", "operator"]').add(*last_month)
    assert sink.start().drain() == []
    sink.add(event("account_dark", "capped", fault="customer"), *opening)
    sink.drain()
    sink.add(*closing)
    trigger, resolve = sink.drain()
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert (trigger["dedup_key"], trigger["routing_key"]) == (resolve["dedup_key"], ENV["PAGER"])
    assert "310 accounts" in trigger["payload"]["summary"]
    assert trigger["links"][0]["href"] == "https://tellwhy.example/incidents/inc_1"


@pytest.mark.parametrize("kind", ["pagerduty", "slack"])
@pytest.mark.parametrize(
    ("faults", "reasons", "told"),
    [
        ([], ["overloaded", "no_balance"], ["the provider's", "ours", "over"]),
        (["upstream"], ["overloaded", "no_balance"], ["the provider's", "ours", "over"]),
        (["operator"], ["overloaded", "no_balance"], ["ours", "over"]),
        (["operator"], ["overloaded", "wrong_path"], ["ours", "over"]),
        (["upstream"], ["no_balance", "overloaded"], ["the provider's", "over"]),
        (["operator"], ["overloaded", "overloaded"], []),
        (["customer"], ["overloaded", "no_balance"], []),
    ],
)
def test_a_sink_hears_of_an_incident_from_when_it_has_its_fault(
    sink, monkeypatch, kind, faults, reasons, told
):
    monkeypatch.setattr("tellwhy_services.delivery.notices._MAX_PAUSE_S", 0)
    sink.open(kind, Reply(202, "{}"), f"faults = {json.dumps(faults)}").start()
    start = int(time.time() - 1800) // 60 * 60
    for reason, minutes in (*((one, 4) for one in reasons), (None, 15)):
        end = start + minutes * 60
        with sink.store.write() as db:
            add_requests(db, traffic(start, end, 30, share=bool(reason), reason=reason))
        watch.check(sink.settings, sink.store, (start := end) + 10)
        sent = map(json.dumps, sink.drain())
    ended = ("Resolved", '"resolve"')
    assert [
        "over" if any(map(body.__contains__, ended)) else re.search("fault is (.+?)[.]", body)[1]
        for body in sent
    ] == told


def test_the_command_prints_events_in_words_and_their_json_as_it_is(sink, cli):
    recovered = event("account_recovered", "a", dark_for_s=137.865, served=True, incident_id=None)
    recovered["time"] = "2026-03-01T09:45:02.113Z"
    sink.open("webhook", Reply(204)).add(recovered)
    assert cli("events").stdout == (
        "2026-03-01 09:45:02 UTC  account_recovered  a  "
        "dark for: 2 minutes 17 seconds  served: yes\n"
    )
    assert cli.json("events") == recovered


def test_the_real_apprise_delivers(sink, monkeypatch):
    monkeypatch.setenv("NOTIFY", sink.consumer.url.replace("http", "json"))
    sink.open("apprise", Reply(200, "ok"), 'url_env = "NOTIFY"').start()
    sink.add(event("account_dark", "@everyone", reason="no_balance", fault="operator"))
    (body,) = sink.drain()
    assert (body["type"], "balance at the provider" in body["message"]) == ("failure", True)
    assert "@everyone" not in body["title"] + body["message"]


def test_the_sinks_are_told_once_that_the_store_cannot_be_written(sink):
    sink.open("webhook", Reply(204)).start()
    for _ in range(2):
        sink.store.note_write(time.monotonic() - watchdog.BLIND_AFTER_S, failed=True)
        eventually(lambda: sink.consumer.requests)
    sink.store.note_write(time.monotonic(), failed=False)
    eventually(lambda: len(sink.consumer.requests) > 1)
    assert [body["event"] for body in sink.drain()] == ["store_unavailable", "store_recovered"]
