"""What the customer, the span and the record get for each answer of an upstream."""

import email.utils
import json
import socket
import time

import pytest

from tellwhy.testing import Reply
from tests.support.gateway import CHAT, SHARED_KEY, connection
from tests.support.processes import free_port

OWN_KEY = "fake-own-upstream-key-0002"


def verdict(response):
    code = response.json()["error"]["code"]
    return response.status_code, code, response.headers["x-should-retry"]


def test_a_success_passes_through_unchanged_and_is_traced_without_its_text(gateway, upstream):
    reply = Reply.completion("Your quota is exceeded: error 402.")
    upstream.script(Reply(200, reply.body, {**reply.headers, "x-request-id": "theirs-1"}))

    response = gateway.chat(gateway.key)

    assert (response.status_code, response.text) == (200, reply.body)
    (received,) = upstream.requests
    assert (received.json(), received.key) == (CHAT, SHARED_KEY)
    record, spans, lines = gateway.story(response)
    assert (record.code, record.output_tokens, record.upstream_request_id) == (None, 3, "theirs-1")
    assert spans["client"].parent_id == spans["server"].span_id
    assert spans["client"].attributes["gen_ai.usage.input_tokens"] == 5
    assert spans["server"].attributes["http.route"] == "/v1/chat/completions"
    assert lines == []
    assert "Say hello" not in str(spans)
    assert "exceeded" not in str(spans)


def test_the_stock_sdk_gets_embeddings_and_models(gateway):
    vectors = gateway.sdk().embeddings.create(model="test-model", input="a")

    assert vectors.data[0].embedding == [0.25, -0.5]
    assert [model.id for model in gateway.sdk().models.list()] == ["test-model"]


@pytest.mark.parametrize(
    ("reply", "on_own_key", "on_shared_key"),
    [
        (Reply.capped_key(), (402, "allowance_exhausted", "false"), None),
        (Reply.no_credit(), (402, "allowance_exhausted", "false"), None),
        (Reply.dead_key(), (503, "upstream_unavailable", "false"), None),
        (Reply(403), (503, "upstream_unavailable", "false"), None),
        (Reply.throttled(), (429, "rate_limited", "true"), "same"),
        (Reply(429, "<html><h1>429</h1></html>"), (429, "rate_limited", "true"), "same"),
        (Reply(429, b"\xff\xfe\x80"), (429, "rate_limited", "true"), "same"),
        (Reply(429, ["half"], ending="cut"), (429, "rate_limited", "true"), "same"),
        (Reply(400, [b"x" * 2**20], ending="stall"), (400, "bad_request", "false"), "same"),
        (Reply(502, "Bad Gateway"), (503, "upstream_unavailable", "true"), "same"),
        (Reply(307), (503, "upstream_unavailable", "true"), "same"),
        (Reply(200, ""), (503, "upstream_unavailable", "true"), "same"),
        (Reply(200, "<html>Sign in</html>"), (503, "upstream_unavailable", "true"), "same"),
    ],
)
def test_the_code_follows_the_cause_and_whose_key_it_is(
    gateway, upstream, reply, on_own_key, on_shared_key
):
    upstream.script(reply)
    _, key = gateway.add_account(upstream_key=OWN_KEY)
    ours = (503, "upstream_unavailable", "false")

    assert verdict(gateway.chat(key)) == on_own_key
    assert verdict(gateway.chat(gateway.key)) == (on_own_key if on_shared_key else ours)
    assert [request.key for request in upstream.requests] == [OWN_KEY, SHARED_KEY]
    assert len(gateway.rows("events")) == (on_own_key[0] == 402)


@pytest.mark.parametrize(
    ("account", "upstream_says", "message", "action"),
    [
        ({"limit_usd": 30}, "total", "your $30 Acme allowance", "next billing cycle"),
        ({"limit_usd": 2.33}, "monthly", "your $2.33 Acme allowance", "next billing cycle"),
        ({}, "total", "your Acme allowance", "next billing cycle"),
        ({"limit_usd": 5, "status": "trialing"}, "total", "$5 Acme trial", "does not reset"),
        ({"limit_usd": 1}, "daily", "$1 daily", "resets daily"),
        ({"limit_usd": 7}, "weekly", "$7 weekly", "resets weekly"),
    ],
)
def test_the_allowance_is_worded_by_plan_and_period(
    gateway, upstream, account, upstream_says, message, action
):
    upstream.script(Reply.error(403, f"Key limit exceeded ({upstream_says} limit)"))

    error = gateway.chat(gateway.add_account(upstream_key=OWN_KEY, **account)[1]).json()["error"]

    assert message in error["message"]
    assert action in error["action"]
    (event,) = gateway.rows("events")
    trialing = "status" in account
    assert event.properties == {"limit_usd": account.get("limit_usd"), "trialing": trialing}


def test_the_operators_empty_balance_is_not_the_customers_allowance(start, upstream):
    gateway = start(connection("main", upstream.url, "shared_balance = true"))
    _, key = gateway.add_account(upstream_key=OWN_KEY)
    upstream.script(Reply.no_credit(), Reply.capped_key())

    assert verdict(gateway.chat(key)) == (503, "upstream_unavailable", "false")
    assert gateway.rows("events") == []
    assert verdict(gateway.chat(key)) == (402, "allowance_exhausted", "false")


def test_token_counts_reach_the_customer_and_the_upstreams_words_do_not(gateway, upstream):
    upstream.script(Reply.context_too_long())

    message = gateway.chat(gateway.key).json()["error"]["message"]

    assert message.endswith("context length: it needs 9000 tokens (the limit is 8192).")


def test_the_wait_hint_is_passed_on_within_bounds(gateway, upstream):
    def told(message="Rate limit exceeded", header=None):
        upstream.script(Reply.error(429, message, header and {"retry-after": header}))
        return int(gateway.chat(key).headers["retry-after"])

    _, key = gateway.add_account(upstream_key=OWN_KEY)

    assert told(header="7") == 7
    assert told("Rate limit reached. Please try again in 11.2s.") == 12
    assert 60 < told(header=email.utils.formatdate(time.time() + 100, usegmt=True)) <= 100
    assert told(header="86400") == 120
    assert told(header="-1") in (1, 60)
    assert told(header="soon") == told() == 60


@pytest.mark.parametrize(
    "reply", [Reply.capped_key(), Reply.throttled(), Reply.context_too_long(), Reply.dead_key()]
)
def test_an_error_has_one_code_wherever_it_shows(gateway, upstream, reply):
    _, key = gateway.add_account(upstream_key=OWN_KEY)
    event = f"data: {reply.body}\n\n"
    upstream.script(
        reply,
        Reply(200, reply.body, reply.headers),
        Reply.stream(reply.body),
        Reply.stream(event),
        Reply.stream(Reply.chunk("Hi"), event),
    )

    plain, *others = [gateway.chat(key, stream=stream) for stream in (False, False, True, True)]
    late = json.loads(gateway.chat(key, stream=True).text.rpartition("data: ")[2])

    assert [verdict(response) for response in others] == [verdict(plain)] * 3
    assert late["error"]["code"] == plain.json()["error"]["code"]


def test_transport_failures_differ_for_the_operator_only(start, upstream, monkeypatch):
    def resolve(host, *args, real=socket.getaddrinfo, **kwargs):
        if host == "typo.invalid":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")
    upstream.script(Reply.silent())
    urls = {
        "ECONNREFUSED": f"http://127.0.0.1:{free_port()}/v1",
        "ENOTFOUND": "http://typo.invalid/v1",
        "ETIMEDOUT": upstream.url,
    }
    connections = (connection(name, url, f'models = ["{name}"]') for name, url in urls.items())
    gateway = start("".join(connections), gateway="timeout_s = 2")
    customers_words = set()

    for code in urls:
        response = gateway.chat(gateway.key, model=code)
        assert verdict(response) == (503, "upstream_unavailable", "true")
        customers_words.add(response.text.replace(response.headers["x-request-id"], ""))
        record, spans, (line,) = gateway.story(response)
        assert code in record.detail
        assert record.detail == line.attributes["detail"] == gateway.troubles(code)[0].last_error
        assert record.detail == spans["client"].attributes["tellwhy.error.detail"]
        assert gateway.troubles(code)[0].last_error_source == "transport"
    assert len(customers_words) == 1


def test_the_providers_request_id_is_kept_but_is_never_the_key(gateway, upstream):
    names = ("x-request-id", "request-id", "x-generation-id", "x-amzn-requestid")
    for name, value in [*((name, "same-each-time") for name in names), ("x-request-id", "null")]:
        upstream.script(Reply.error(400, "No.", {name: value}))
        response = gateway.chat(gateway.key)

        record, spans, _ = gateway.story(response)
        kept = None if value == "null" else value
        assert record.upstream_request_id == kept
        assert spans["server"].attributes.get("tellwhy.upstream_request_id") == kept
        assert value not in [*response.headers.values(), record.id]


@pytest.mark.parametrize("propagate", [False, True])
def test_the_callers_trace_is_continued_even_unsampled(start, upstream, propagate):
    gateway = start(connection("main", upstream.url, f"propagate = {json.dumps(propagate)}"))
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00", "baggage": "tenant=7"}

    _, spans, _ = gateway.story(gateway.chat(gateway.key, headers))

    assert (spans["client"].trace_id, spans["server"].parent_id) == ("ab" * 16, "cd" * 8)
    sent = upstream.requests[0].headers
    assert ("traceparent" in sent, "baggage" in sent) == (propagate, propagate)


@pytest.mark.parametrize(
    ("setting", "folded"),
    [("sdk", [False, True]), ("always", [True, True]), ("never", [False, False])],
)
def test_the_sentence_is_folded_for_sdks(start, setting, folded):
    gateway = start(gateway=f'fold_message = "{setting}"')

    errors = [gateway.chat("no", h).json()["error"] for h in ({}, {"x-stainless-lang": "python"})]

    assert [error["message"].endswith(f"(req {error['request_id']})") for error in errors] == folded
