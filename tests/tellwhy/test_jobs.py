"""Work outside a request."""

import asyncio
import contextlib

import httpx2
import pytest
from opentelemetry.trace import SpanKind, StatusCode

import tellwhy
from tellwhy.testing import Reply


def call_model():
    transport = httpx2.MockTransport(lambda _: httpx2.Response(403, text=Reply.capped_key().body))
    client = httpx2.Client(transport=transport)
    client.post("http://provider.test/v1/chat/completions", json={}).raise_for_status()


def as_block(body):
    with tellwhy.job("digest", account="customer-17"):
        return body()


def as_decorator(body):
    return tellwhy.job("digest", account="customer-17")(body)()


def as_coroutine(body):
    @tellwhy.job("digest", account="customer-17")
    async def digest():
        return body()

    return asyncio.run(digest())


every_form = pytest.mark.parametrize("run", [as_block, as_decorator, as_coroutine])


def jobs_in(recorded):
    return [span for span in recorded.spans if span.kind is SpanKind.CONSUMER]


@every_form
def test_each_run_is_work_with_an_id_of_its_own(recorded, run):
    ids = [run(tellwhy.request_id) for _ in range(2)]
    assert [span.attributes["tellwhy.request_id"] for span in jobs_in(recorded)] == ids
    assert len(set(ids)) == 2 and tellwhy.request_id() is None
    assert {(one.name, one.attributes["tellwhy.account_id"]) for one in jobs_in(recorded)} == {
        ("digest", "customer-17")
    }


@every_form
@pytest.mark.parametrize(
    ("body", "raised", "reason"),
    [(call_model, httpx2.HTTPStatusError, "key_cap"), (lambda: 1 / 0, ZeroDivisionError, "crash")],
)
def test_its_exception_is_recorded_and_goes_on(recorded, run, body, raised, reason):
    with pytest.raises(raised):
        run(body)
    (span,), (line,) = jobs_in(recorded), recorded.logs
    assert (span.attributes["tellwhy.error.reason"], span.status.status_code) == (
        reason,
        StatusCode.ERROR,
    )
    assert "http.response.status_code" not in span.attributes
    assert line["request_id"] == span.attributes["tellwhy.request_id"]


def test_a_job_inside_other_work_has_its_id_and_account_and_they_emit_one_cap_event(recorded):
    with contextlib.suppress(httpx2.HTTPError), tellwhy.job("outer", request_id="order-1"):
        tellwhy.set_account("customer-17", own_key=True)
        with tellwhy.job("inner"):
            call_model()
    assert [span.attributes["tellwhy.error.code"] for span in jobs_in(recorded)] == [
        "allowance_exhausted"
    ] * 2
    assert [(one["request_id"], one["account_id"]) for one in recorded.events] == [
        ("order-1", "customer-17")
    ]


def test_accounts_named_by_address_stay_apart_and_no_address_is_recorded(recorded):
    for address in ("ann@example.com", "Ann@example.com", "bob@example.com"):
        with tellwhy.job("digest", account=address):
            pass
    ann, same, bob = (span.attributes["tellwhy.account_id"] for span in jobs_in(recorded))
    assert ann == same != bob and "example" not in ann + bob


def test_an_interrupted_job_is_cancelled_and_an_unusable_id_is_kept_beside_a_new_one(recorded):
    with pytest.raises(KeyboardInterrupt), tellwhy.job("digest", request_id="row 7\n"):
        raise KeyboardInterrupt
    known = jobs_in(recorded)[0].attributes
    assert (known["tellwhy.cancelled"], known["tellwhy.client_request_id"]) == (True, "row 7")
    assert len(known["tellwhy.request_id"]) == 36


def test_a_job_without_a_name_or_around_a_generator_is_refused():
    with pytest.raises(TypeError, match="needs a name"):
        tellwhy.job(call_model)
    with pytest.raises(TypeError, match="generator"):
        tellwhy.job("digest")(lambda: (yield))
