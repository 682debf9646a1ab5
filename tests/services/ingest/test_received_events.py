"""Events that other services send, and the cap event of those that send none."""

import uuid

import pytest

from tests.support.otlp import Trace, log_record

CAP = "pro_inference_cap_exhausted"
PLAN = {"limit_usd": 30, "trialing": False}
IDS = {"tellwhy.account_id": "ann", "tellwhy.request_id": "r-0001"}
SPENT = IDS | {"tellwhy.error.code": "allowance_exhausted"}


def event(name, properties, event_id=None, **more):
    attributes = IDS | {"tellwhy.event.id": event_id or str(uuid.uuid4())}
    return log_record(properties, attributes, event_name=name, **more)


def test_a_services_own_event_is_scrubbed_and_stored_once(on_each_database):
    inspector = on_each_database
    sent = event("report_exported", {"pages": 3, "by": "ann@example.com", "api_key": "a1B2" * 8})
    for _ in range(2):
        assert not inspector.send(sent, sent).rejected
    (stored,) = inspector.events()
    assert (stored["account_id"], stored["request_id"]) == ("ann", "r-0001")
    assert stored["properties"] == {"pages": 3, "by": "[redacted]", "api_key": "[redacted]"}


def test_what_a_consumer_could_not_read_is_rejected_alone(inspector):
    bad = [
        event(CAP, {"limit_usd": 30}),
        event(CAP, PLAN | {"more": 1}),
        event(CAP, PLAN | {"limit_usd": "30"}),
        event(CAP, PLAN | {"limit_usd": float("nan")}),
        event(CAP, PLAN | {"trialing": 0}),
        event(CAP, "text"),
        event(CAP, PLAN, event_id="1"),
        event("account_dark", {"code": "key_invalid", "failures": 1, "since": "never"}),
        event("Not a name", {}),
        event("large", {"text": "x" * 20_000}),
    ]
    loaded = inspector.send(*bad, event(CAP, PLAN | {"limit_usd": None}))
    assert loaded.rejected.total() == len(bad)
    assert [one["properties"] for one in inspector.events()] == [PLAN | {"limit_usd": None}]


def test_a_late_event_is_delivered_and_a_named_log_record_is_not(inspector):
    inspector.send(event(CAP, PLAN, ago=7200), log_record({}, IDS, event_name="page.view"))
    assert [one["event"] for one in inspector.events()] == [CAP]
    assert len(inspector.explain("r-0001").logs) == 1


@pytest.mark.parametrize(
    ("steps", "limit_usd"),
    [
        ("span settle settle", 5),
        ("span event settle", 30),
        ("event span settle", 30),
        ("span settle event", 5),
    ],
)
def test_a_capped_request_has_one_cap_event(on_each_database, steps, limit_usd):
    inspector = on_each_database
    span = Trace().server(402, SPENT | {"tellwhy.limit_usd": 5})
    sent = {"span": span, "event": event(CAP, PLAN)}
    for step in steps.split():
        inspector.send(sent[step]) if step in sent else inspector.settle()
    (stored,) = inspector.events()
    assert (stored["account_id"], stored["request_id"]) == ("ann", "r-0001")
    assert stored["properties"] == {"limit_usd": limit_usd, "trialing": False}


def test_a_bare_402_is_only_a_guess_and_has_no_event(inspector):
    inspector.send(Trace().server(402, IDS))
    inspector.settle()
    assert (inspector.dark(), inspector.events()) == ({"ann": ("allowance_exhausted", 1)}, [])
